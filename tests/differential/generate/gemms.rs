//! The moves that add a matmul or conv, and what may be fused with it.

use graphc_ir::Function::*;
use graphc_ir::{
    Constant, DType, Dim, Op, Origin, QuantizedMatMul, Result, Shape, Span, Value, ensure, error,
};

use super::Generator;

/// A matmul or conv that has yet to get its weights.
struct PendingGemm {
    op: Op,
    weights: Shape,
    /// The shape of what has one element for each output channel, beside the weights.
    per_output: Shape,
}

impl Generator {
    /// A matmul or conv that suits `x`.
    fn gemm_for(&mut self, x: Value) -> PendingGemm {
        let shape = self.b.shape(x);
        let (rank, k) = (shape.len(), shape[shape.len() - 1].clone());
        if let Some(channels) = k.as_usize().filter(|_| rank > 2 && self.rng.bool()) {
            let groups = self.pick(&[1, 1, 2, 3, channels.max(1), channels.max(1)]);
            let groups = if channels.is_multiple_of(groups) { groups } else { 1 };
            let each = if groups > 3 { self.pick(&[1, 1, 2]) } else { self.fixed_extent() };
            let (kernel, window) = self.window(rank - 2);
            let weights = [&[groups * each][..], &kernel, &[channels / groups]].concat();
            let mut per_output = vec![Dim::ONE; rank];
            per_output[0] = weights[0].into();
            let weights = weights.into_iter().map(Dim::from).collect();
            return PendingGemm { op: Op::Conv { window, groups }, weights, per_output };
        }
        let mut weights =
            if self.one_in(3) { self.part_of(&shape[..rank - 2]) } else { Vec::new() };
        let columns = self.extent();
        let per_output = [&weights[..], &[Dim::ONE, columns.clone()]].concat();
        weights.extend([k, columns]);
        PendingGemm { op: Op::MatMul, weights, per_output }
    }

    /// `x` with a border, which a conv may take over if it is of the right value.
    fn perhaps_padded(&mut self, x: Value) -> Result<Value> {
        let rank = self.b.rank(x);
        let mut widths = vec![(Dim::ZERO, Dim::ZERO); rank];
        if self.one_in(3) {
            widths[1..rank - 1].fill((Dim::ONE, self.rng.usize(..3).into()));
        }
        let fill = self.pick(&[0.0, 1.0]);
        let fill = self.b.scalar(self.b.dtype(x), fill)?;
        self.b.pad(x, widths, fill)
    }

    fn multiply(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        let y = self.b.add(op, operands)?;
        self.check_size(&self.b.shape(y))?;
        self.inner(y)
    }

    /// Weights that are often exactly bf16 or f16, and may then be packed narrow.
    fn float_weights(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        let stored = self.pick(&[dtype, dtype, DType::BF16, DType::F16]);
        let w = self.weight(if dtype == DType::F32 { stored } else { dtype }, shape)?;
        match self.b.graph()[w].op.clone() {
            Op::Constant(narrow) if dtype == DType::F32 && narrow.bytes() < 2000 => {
                let elements = narrow.load()?.to_floats()?;
                self.b.constant(graphc_ir::Tensor::from_floats(dtype, narrow.shape(), elements)?)
            }
            _ => self.b.cast(w, dtype),
        }
    }

    pub(super) fn float_gemm(&mut self) -> Result<Value> {
        let dtype = self.dtype();
        let x = self.subject(Some(dtype), 2..6)?;
        let x = self.perhaps_padded(x)?;
        let PendingGemm { op, weights, .. } = self.gemm_for(x);
        let w = self.float_weights(dtype, &weights)?;
        let y = self.multiply(op, &[x, w])?;
        self.epilogue(y)
    }

    /// A 3×3 conv with about the pixels and channels from which Winograd's method pays.
    pub(super) fn wide_conv(&mut self) -> Result<Value> {
        let [height, width] = [(); 2].map(|()| {
            let extent = self.extent();
            &extent - extent.div_floor(5) * 5 + 14
        });
        let dtype = self.pick(&[DType::F32, DType::F32, DType::U8, DType::I8]);
        let least = if dtype == DType::F32 { 36 } else { 56 };
        let [channels, outputs] = [(); 2].map(|()| self.rng.usize(least..least + 10));
        ensure!(self.one_in(3), Limit, "it is slow to check, so it is rare");
        let x = self.operand(dtype, &[Dim::ONE, height, width, channels.into()])?;
        let w_type = if dtype == DType::F32 || self.slips() { dtype } else { DType::I8 };
        let mut operands =
            vec![x, self.constant(w_type, &[outputs, 3, 3, channels].map(Dim::from))?];
        if dtype != DType::F32 && self.rng.bool() {
            let w_zero = f64::from(self.slips());
            operands.extend([self.zero_point(dtype, &[])?, self.b.scalar(w_type, w_zero)?]);
        }
        let (_, mut window) = self.window(2);
        if !self.slips() {
            (window.strides, window.dilations) = (vec![1; 2], vec![1; 2]);
        }
        let y = self.multiply(Op::Conv { window, groups: 1 }, &operands)?;
        let y = self.b.cast(y, DType::F32)?;
        self.epilogue(y)
    }

    pub(super) fn byte(&mut self) -> DType {
        self.pick(&[DType::U8, DType::I8])
    }

    fn scale(&mut self, shape: &[Dim]) -> Result<Value> {
        if self.slips() {
            return self.constant(DType::F32, shape);
        }
        let scale = self.drawn(DType::F32, shape, (0.004, 0.05))?;
        if !self.one_in(6) {
            return Ok(scale);
        }
        // Computed at run time, and finite.
        let factor = self.input(DType::U8, shape)?;
        let factor = self.b.cast(factor, DType::F32)?;
        self.b.map(Mul, &[factor, scale])
    }

    fn zero_point(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        match self.rng.u8(..4) {
            0 => self.b.scalar(dtype, 0.0),
            1 => self.b.scalar(dtype, if dtype == DType::U8 { 128.0 } else { -128.0 }),
            2 => self.weight(dtype, &[]),
            _ => self.weight(dtype, shape),
        }
    }

    pub(super) fn quantize(&mut self, x: Value) -> Result<Value> {
        let dtype = self.byte();
        let (scale, zero) = (self.scale(&[])?, self.zero_point(dtype, &[])?);
        self.map(Quantize, &[x, scale, zero])
    }

    pub(super) fn quantized_subject(&mut self) -> Result<Value> {
        if self.rng.bool() {
            let x = self.subject(Some(DType::F32), 2..5)?;
            return self.quantize(x);
        }
        let dtype = self.byte();
        self.subject(Some(dtype), 2..5)
    }

    /// The shape of what may vary from one row of `x` to the next, in this GEMM.
    fn per_row(&mut self, x: Value, op: &Op) -> Shape {
        let mut shape = self.b.shape(x);
        shape.splice(shape.len() - 1.., [Dim::ONE]);
        if *op == Op::MatMul && self.rng.bool() { shape } else { Shape::new() }
    }

    pub(super) fn integer_gemm(&mut self) -> Result<Value> {
        let (x, dtype) = (self.quantized_subject()?, self.byte());
        let x = self.perhaps_padded(x)?;
        let PendingGemm { op, weights, per_output } = self.gemm_for(x);
        let mut operands = vec![x, self.weight(dtype, &weights)?];
        if !self.one_in(3) {
            let per_row = self.per_row(x, &op);
            let x_type = if self.one_in(8) { DType::I32 } else { self.b.dtype(x) };
            operands
                .extend([self.zero_point(x_type, &per_row)?, self.zero_point(dtype, &per_output)?]);
        }
        let mut y = self.multiply(op, &operands)?;
        let columns = self.b.shape(y).split_off(self.b.rank(y) - 1);
        if self.one_in(4) {
            let bias = self.weight(DType::I32, &columns)?;
            y = self.map(Add, &[y, bias])?;
        }
        if self.one_in(6) {
            return Ok(y);
        }
        y = self.b.cast(y, DType::F32)?;
        let mut shapes = [self.per_row(y, &Op::MatMul), columns, Shape::new()];
        self.rng.shuffle(&mut shapes);
        let mut scale = self.scale(&shapes[0])?;
        for shape in &shapes[1..self.rng.usize(1..4)] {
            let next = self.scale(shape)?;
            if self.rng.bool() {
                scale = self.map(Mul, &[scale, next])?;
            } else {
                y = self.map(Mul, &[y, next])?;
            }
        }
        let y = self.map(Mul, &[y, scale])?;
        self.epilogue(y)
    }

    pub(super) fn dequantize(&mut self, q: Value, shape: &[Dim]) -> Result<Value> {
        let shape = if self.slips() { self.part_of(&self.b.shape(q)) } else { shape.to_vec() };
        let (scale, zero) = (self.scale(&shape)?, self.zero_point(self.b.dtype(q), &shape)?);
        if !self.one_in(4) {
            return self.map(Dequantize, &[q, scale, zero]);
        }
        let wide = [self.b.cast(q, DType::F32)?, self.b.cast(zero, DType::F32)?];
        let centred = self.map(Sub, &wide)?;
        self.map(Mul, &[centred, scale])
    }

    pub(super) fn dequantized_gemm(&mut self) -> Result<Value> {
        let q = self.quantized_subject()?;
        let per_row = if self.one_in(3) { self.per_row(q, &Op::MatMul) } else { Shape::new() };
        let mut x = self.dequantize(q, &per_row)?;
        if self.one_in(3) {
            self.pool.push(x);
            x = self.pick(&[Self::view, Self::pool, Self::pad, Self::gather, Self::concat])(self)?;
            if self.b.rank(x) < 2 || self.b.dtype(x) != DType::F32 || self.one_in(3) {
                return self.quantize(x);
            }
        }
        let (PendingGemm { op, weights, per_output }, dtype) = (self.gemm_for(x), self.byte());
        let w = self.weight(dtype, &weights)?;
        let shape = if self.rng.bool() { per_output } else { Shape::new() };
        let w = self.dequantize(w, &shape)?;
        let y = self.multiply(op, &[x, w])?;
        self.epilogue(y)
    }

    /// Dequantised constants `[K, N]` of 4 or 8 bits, in groups along K. The last may be short.
    fn grouped_weights(&mut self) -> Result<Value> {
        let (groups, group) = (self.pick(&[1, 1, 2, 3, 9]), self.pick(&[3, 4, 6, 16, 32, 40, 128]));
        let (shape, dtype) = ([groups, group, self.fixed_extent()], self.byte());
        let (dims, k) = (shape.map(Dim::from), Dim::from(groups * group));
        self.check_size(&dims)?;
        let q = if self.rng.bool() {
            let origin = Origin::Random { seed: self.rng.u64(..1000), low: 0.0, high: 256.0 };
            let pairs =
                Constant::new(DType::U8, &[shape.iter().product::<usize>().div_ceil(2)], origin)?;
            self.b.constant(Constant::new(dtype, &shape, Origin::Nibbles(pairs))?)?
        } else {
            self.viewed(dtype, &dims, Self::constant)?
        };
        let per_group = self.part_of(&[dims[0].clone(), Dim::ONE, dims[2].clone()]);
        let w = self.dequantize(q, &per_group)?;
        let w = self.b.reshape(w, &[k.clone(), dims[2].clone()])?;
        let missing = self.pick(&[0, 0, 0, 1, 2, group - 1]);
        self.b.slice_axis(w, 0, Span::whole(&(k - missing)))
    }

    /// Float activations, by dequantised weights.
    pub(super) fn quantized_weights(&mut self) -> Result<Value> {
        let (w, rows) = (self.grouped_weights()?, self.extent());
        let x = self.operand(DType::F32, &[rows, self.b.shape(w).remove(0)])?;
        let y = self.multiply(Op::MatMul, &[x, w])?;
        self.epilogue(y)
    }

    /// A lookup in a dequantised table.
    pub(super) fn quantized_table(&mut self) -> Result<Value> {
        let mut table = self.grouped_weights()?;
        if self.rng.bool() {
            table = self.b.transpose(table, &[1, 0])?;
        }
        let (axis, shape) = (self.rng.usize(..2), [self.extent()]);
        let extent = self.b.shape(table)[axis].as_usize().unwrap_or(1).max(1);
        let indices = self.operand(DType::I64, &shape)?;
        let indices = self.b.map_with(Rem, indices, extent as f64)?;
        let found = self.b.add(Op::Gather { axis }, &[table, indices])?;
        self.check_size(&self.b.shape(found))?;
        Ok(found)
    }

    pub(super) fn quantized_matmul(&mut self) -> Result<Value> {
        let (bits, dtype) = (self.pick(&[2, 4, 4, 8]), self.byte());
        let group = self.pick(&[1, 6, 16, 32, 32, 64, 96]);
        let k = (group * self.pick(&[1, 1, 2, 5]) - self.pick(&[0, 0, 1, group / 2])).into();
        let (n, rows) = (Dim::from(self.fixed_extent()), [self.extent(), self.extent()]);
        let shape = [&rows[self.rng.usize(..2)..], &[Dim::clone(&k)]].concat();
        let x = self.operand(DType::F32, &shape)?;
        let per_group = [k.div_ceil(group as i64), n.clone()];
        self.check_size(&[k.clone(), n.clone()])?;
        let codes = self.weight(dtype, &[k.clone(), n])?;
        let (shape, stored) =
            (self.part_of(&per_group), self.pick(&[DType::F32, DType::F16, DType::BF16]));
        let scales = self.drawn(stored, &shape, (-0.05, 0.05))?;
        let scales = self.b.cast(scales, DType::F32)?;
        let shape = if self.rng.bool() { self.part_of(&per_group) } else { Shape::new() };
        let zeros = match dtype == DType::U8 && self.one_in(4) {
            true => self.drawn(DType::F32, &shape, (0.0, 16.0))?,
            false => self.zero_point(dtype, &shape)?,
        };
        let exact = QuantizedMatMul { bits, group, int8_activations: false };
        let rounded = exact.with_int8_activations(&k, self.b.dtype(zeros)).ok();
        let op = rounded.filter(|_| !self.one_in(3)).unwrap_or(exact);
        let y = self.multiply(Op::QuantizedMatMul(op), &[x, codes, scales, zeros])?;
        self.epilogue(y)
    }

    /// Several matmuls of one input.
    pub(super) fn projections(&mut self) -> Result<Value> {
        let x = if self.one_in(3) {
            self.quantized_subject()?
        } else {
            self.subject(Some(DType::F32), 2..4)?
        };
        let (dtype, k) = (self.b.dtype(x), self.b.shape(x).remove(self.b.rank(x) - 1));
        let mut columns = self.fixed_extent();
        for _ in 0..self.rng.usize(2..4) {
            if self.one_in(3) {
                columns = self.fixed_extent();
            }
            let w = self.float_weights(dtype, &[k.clone(), columns.into()])?;
            let y = self.multiply(Op::MatMul, &[x, w])?;
            let y = self.b.cast(y, DType::F32)?;
            let y = self.epilogue(y)?;
            self.pool.push(y);
        }
        self.pool.pop().ok_or_else(|| error!(Internal, "there were several"))
    }

    /// Some of the ops that an epilogue has, mostly in its order.
    pub(super) fn epilogue(&mut self, mut y: Value) -> Result<Value> {
        let (dtype, shape) = (self.b.dtype(y), self.b.shape(y));
        let mut epilogue: Vec<_> = (0..8).filter(|_| self.one_in(3)).collect();
        if self.is_spoiled {
            self.rng.shuffle(&mut epilogue);
        }
        for position in epilogue {
            let (function, shape) = match position {
                0 => (Mul, self.per_row(y, &Op::MatMul)),
                1 => (self.pick(&[Mul, Mul, Div]), shape[shape.len() - 1..].to_vec()),
                2 => (self.pick(&[Sub, Sub, Mul]), shape[shape.len() - 1..].to_vec()),
                3 => (Add, shape[shape.len() - 1..].to_vec()),
                4 => (Add, shape.clone()),
                5 => (Max, Shape::new()),
                6 => (Min, Shape::new()),
                _ if dtype == DType::F32 && self.rng.bool() => {
                    let function = self.pick(&[Gelu, Silu, Tanh, Abs]);
                    y = self.map(function, &[y])?;
                    continue;
                }
                _ => continue,
            };
            let other = if position == 4 {
                self.operand(dtype, &shape)?
            } else {
                self.weight(dtype, &shape)?
            };
            y = self.map(function, &[y, other])?;
        }
        match self.rng.u8(..8) {
            0 => self.b.cast(y, DType::BF16),
            1 => self.b.cast(y, DType::F16),
            2 | 3 if dtype == DType::F32 => self.quantize(y),
            _ => Ok(y),
        }
    }
}
