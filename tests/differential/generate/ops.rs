//! The moves that add one op.

use graphc_ir::Function::{self, *};
use graphc_ir::{DType, Dim, Op, Reduction, Result, RoiAlign, Span, Value, Window};
use strum::VariantArray;

use super::Generator;

impl Generator {
    pub(super) fn any_map(&mut self) -> Result<Value> {
        let (function, x) = (self.pick(Function::VARIANTS), self.subject(None, 0..6)?);
        let mut subject = self.b.dtype(x);
        while !function.is_defined_for(subject) {
            subject = self.dtype();
        }
        let place = self.rng.usize(..function.arity());
        let mut operands = Vec::new();
        for (position, dtype) in function.operand_types(subject).into_iter().enumerate() {
            operands.push(if position == place {
                self.b.cast(x, dtype)?
            } else {
                self.beside(x, dtype)?
            });
        }
        self.b.map(function, &operands)
    }

    /// The functions that fuse with others, on values that are shared.
    pub(super) fn arithmetic(&mut self) -> Result<Value> {
        let mut x = self.subject(None, 0..6)?;
        for _ in 0..self.rng.usize(1..4) {
            let function = self.pick(&[Add, Add, Add, Mul, Mul, Mul, Sub, Div, Max, Min]);
            let other = self.beside(x, self.b.dtype(x))?;
            x = self.map(function, &[x, other])?;
        }
        Ok(x)
    }

    pub(super) fn conversion(&mut self) -> Result<Value> {
        let (x, dtype) = (self.subject(None, 0..6)?, self.pick(DType::VARIANTS));
        let function = if self.one_in(3) { Bitcast } else { Cast };
        self.b.add(Op::Map(function, dtype), &[x])
    }

    pub(super) fn view(&mut self) -> Result<Value> {
        let x = self.subject(None, 1..6)?;
        let mut shape = self.b.shape(x);
        let axis = self.rng.usize(..shape.len());
        match self.rng.u8(..6) {
            0 | 1 => {
                let permutation = self.permutation(shape.len());
                return self.b.transpose(x, &permutation);
            }
            2 => {
                let span = self.span(&shape[axis]);
                return self.b.slice_axis(x, axis, span);
            }
            3 => {
                shape.insert(axis, Dim::ONE);
                let x = self.b.reshape(x, &shape)?;
                shape[axis] = self.short_extent();
                return self.b.broadcast(x, &shape);
            }
            4 if axis > 0 => shape[axis - 1] = shape.remove(axis) * &shape[axis - 1],
            _ => {
                let factor = Dim::from(self.rng.usize(1..5));
                if let Some(rest) = shape[axis].div_exact(&factor) {
                    shape.splice(axis..=axis, [factor, rest]);
                }
            }
        }
        self.b.reshape(x, &shape)
    }

    fn span(&mut self, extent: &Dim) -> Span {
        match self.rng.u8(..5) {
            0 => Span { start: extent - 1, count: extent.clone(), step: -1 },
            1 => Span { start: Dim::ZERO, count: extent.div_ceil(2), step: 2 },
            2 => Span::new(extent.div_floor(2), extent - extent.div_floor(2)),
            3 => Span::new(extent - 1, 1),
            _ => Span::new(0, extent - self.rng.i64(0..3)),
        }
    }

    pub(super) fn along_axes(&mut self) -> Result<Value> {
        let (x, reduction) = (self.subject(None, 1..6)?, self.pick(Reduction::VARIANTS));
        let rank = self.b.rank(x);
        let axis = if self.rng.bool() { rank - 1 } else { self.rng.usize(..rank) };
        let op = match self.rng.u8(..7) {
            0 => {
                let count = self.rng.bool().then(|| self.short_extent());
                Op::Sort { axis, descending: self.rng.bool(), count }
            }
            1 | 2 => Op::Scan { reduction, axis },
            3 => Op::Reduce { reduction, axes: (0..rank).filter(|_| self.rng.bool()).collect() },
            _ => Op::Reduce { reduction, axes: vec![axis] },
        };
        let y = self.b.add(op, &[x])?;
        if self.b.dtype(y) == self.b.dtype(x) && self.one_in(3) {
            self.map(Sub, &[x, y])
        } else {
            Ok(y)
        }
    }

    pub(super) fn concat(&mut self) -> Result<Value> {
        let x = self.subject(None, 1..6)?;
        let (mut shape, mut parts) = (self.b.shape(x), vec![x]);
        let axis = self.rng.usize(..shape.len());
        for _ in 0..self.rng.usize(1..3) {
            if self.rng.bool() {
                shape[axis] = self.short_extent();
            }
            parts.push(self.operand(self.b.dtype(x), &shape)?);
        }
        self.rng.shuffle(&mut parts);
        self.b.add(Op::Concat { axis }, &parts)
    }

    pub(super) fn pad(&mut self) -> Result<Value> {
        let x = self.subject(None, 1..6)?;
        let fill = self.weight(self.b.dtype(x), &[])?;
        let rank = self.b.rank(x);
        let mut width = || if self.one_in(3) { self.short_extent() } else { Dim::ZERO };
        let widths = (0..rank).map(|_| (width(), width())).collect();
        self.b.pad(x, widths, fill)
    }

    /// Indices into `extent`, of either sign.
    fn indices(&mut self, shape: &[Dim], extent: &Dim) -> Result<Value> {
        let (any, extent) = (self.operand(DType::I64, shape)?, self.b.extent(extent, DType::I64)?);
        self.b.map(Rem, &[any, extent])
    }

    pub(super) fn gather(&mut self) -> Result<Value> {
        let x = self.subject(None, 1..5)?;
        let (axis, rank) = (self.rng.usize(..self.b.rank(x)), self.rng.usize(..3));
        let (shape, extent) = (self.shape(rank), self.b.shape(x).remove(axis));
        let indices = match &shape[..] {
            [length] if self.one_in(3) => {
                let (counted, extent) = (
                    self.b.add(Op::Iota(length.clone()), &[])?,
                    self.b.extent(&extent, DType::I64)?,
                );
                if self.rng.bool() { counted } else { self.b.map(Rem, &[counted, extent])? }
            }
            _ => self.indices(&shape, &extent)?,
        };
        self.b.add(Op::Gather { axis }, &[x, indices])
    }

    pub(super) fn scatter(&mut self) -> Result<Value> {
        let x = self.subject(None, 1..5)?;
        let mut shape = self.b.shape(x);
        let extent = std::mem::replace(&mut shape[0], self.extent());
        let (indices, updates) =
            (self.indices(&shape[..1], &extent)?, self.operand(self.b.dtype(x), &shape)?);
        let combine = (!self.one_in(3)).then(|| self.pick(Reduction::VARIANTS));
        self.b.add(Op::Scatter { combine }, &[x, indices, updates])
    }

    pub(super) fn counting(&mut self) -> Result<Value> {
        let op = if self.rng.bool() { Op::Iota(self.extent()) } else { Op::Extents(self.shape(3)) };
        self.b.add(op, &[])
    }

    pub(super) fn suppress(&mut self) -> Result<Value> {
        let wanted = self.subject(Some(DType::Bool), 1..3)?;
        let mut square = self.b.shape(wanted);
        square.extend(square.last().cloned());
        let overlaps = self.operand(DType::Bool, &square)?;
        self.b.add(Op::Suppress, &[overlaps, wanted])
    }

    pub(super) fn non_max_suppression(&mut self) -> Result<Value> {
        let scores = self.subject(Some(DType::F32), 3..4)?;
        let shape = self.b.shape(scores);
        let boxes = self.operand(DType::F32, &[shape[0].clone(), shape[2].clone(), 4.into()])?;
        let thresholds = match self.rng.bool() {
            true => self.drawn(DType::F32, &[2.into()], (0.0, 0.5))?,
            false => self.operand(DType::F32, &[2.into()])?,
        };
        let op = Op::NonMaxSuppression { centered: self.rng.bool(), count: self.extent() };
        self.b.add(op, &[boxes, scores, thresholds])
    }

    pub(super) fn roi_align(&mut self) -> Result<Value> {
        let dtype = self.pick(&[DType::F32, DType::F32, DType::F64]);
        let (x, count) = (self.subject(Some(dtype), 4..5)?, self.short_extent());
        let boxes = self.operand(dtype, &[count.clone(), 4.into()])?;
        // The interpreter visits every sample of a box, however large.
        let boxes = self.b.map_with(Function::Min, boxes, 64.0)?;
        let boxes = self.b.map_with(Function::Mul, boxes, 4.0)?;
        let images = self.indices(&[count], &self.b.shape(x)[0])?;
        let (bins, samples) = ([(); 2].map(|()| self.rng.usize(1..4)), self.pick(&[0, 0, 1, 2]));
        let op = Op::RoiAlign(RoiAlign { bins, samples, max: self.one_in(3) });
        self.b.add(op, &[x, boxes, images])
    }

    pub(super) fn fft(&mut self) -> Result<Value> {
        let dtype = self.pick(&[DType::F32, DType::F32, DType::F64]);
        let mut x = self.subject(Some(dtype), 1..4)?;
        let shape = [self.b.shape(x), vec![self.rng.usize(1..3).into()]].concat();
        x = if shape.ends_with(&[Dim::ONE]) {
            self.b.reshape(x, &shape)?
        } else {
            self.operand(dtype, &shape)?
        };
        self.b.add(Op::Fft { inverse: self.rng.bool(), one_sided: self.rng.bool() }, &[x])
    }

    /// A kernel, and how it slides over `axes` spatial axes.
    pub(super) fn window(&mut self, axes: usize) -> (Vec<usize>, Window) {
        let mut each =
            |choices: &[usize]| (0..axes).map(|_| self.pick(choices)).collect::<Vec<_>>();
        let (kernel, strides, dilations) =
            (each(&[1, 2, 3, 3]), each(&[1, 1, 2, 3]), each(&[1, 1, 1, 2]));
        let widths = each(&[0, 1, 2]).into_iter().zip(each(&[0, 0, 1]));
        let mut padding: Vec<_> =
            widths.map(|(before, after)| (before.into(), after.into())).collect();
        if let Some((before, _)) = padding.last_mut().filter(|_| self.one_in(4)) {
            let extent = self.extent();
            *before = &extent - extent.div_floor(2) * 2;
        }
        (kernel, Window { strides, dilations, padding })
    }

    pub(super) fn pool(&mut self) -> Result<Value> {
        let x = self.subject(None, 3..6)?;
        let (kernel, window) = self.window(self.b.rank(x) - 2);
        let reduction = self.pick(&[Reduction::Max, Reduction::Sum]);
        self.b.add(Op::Pool { reduction, kernel, window }, &[x])
    }
}
