//! The moves that add what comes between the convs of an image model.

use graphc_ir::Function::*;
use graphc_ir::{DType, Dim, Norm, NormPart, Op, Reduction, Result, RowFunction, Value, Window};

use super::Generator;

impl Generator {
    /// `[N, C, H, W]`, as a transposition of pixels with `channels`.
    fn channels_first(&mut self, channels: usize) -> Result<Value> {
        let shape = [self.short_extent(), self.short_extent(), self.extent(), channels.into()];
        self.check_size(&shape)?;
        let x = self.operand(DType::F32, &shape)?;
        let order = if self.slips() { self.permutation(4) } else { vec![0, 3, 1, 2] };
        self.b.transpose(x, &order)
    }

    /// A group norm, a pool or an enlargement, as exporters spell it with the channels first.
    pub(super) fn image_layer(&mut self) -> Result<Value> {
        let (groups, each) = (self.pick(&[1, 4, 17, 70]), self.pick(&[1, 1, 2, 5]));
        let x = self.channels_first(groups * each)?;
        let mut shape = self.b.shape(x);
        let y = match self.rng.u8(..4) {
            0 => {
                let reduction = self.pick(&[Reduction::Sum, Reduction::Max, Reduction::Min]);
                self.b.reduce(reduction, x, &[2, 3])?
            }
            1 => {
                let axis = self.rng.usize(2..4);
                let mut repeated = shape.clone();
                repeated.insert(axis + 1, Dim::ONE);
                let x = self.b.reshape(x, &repeated)?;
                repeated[axis + 1] = self.rng.usize(2..5).into();
                let x = self.b.broadcast(x, &repeated)?;
                shape[axis] = &shape[axis] * &repeated[axis + 1];
                self.b.reshape(x, &shape)?
            }
            _ => {
                let rows = [shape[0].clone(), groups.into(), &shape[2] * &shape[3] * each];
                let rows = self.b.reshape(x, &rows)?;
                let norm =
                    Norm { centered: self.rng.bool(), epsilon: 1e-3.into(), part: NormPart::Rows };
                let op =
                    self.pick(&[Op::Norm(norm), Op::Norm(norm), Op::Row(RowFunction::Softmax)]);
                let rows = self.b.add(op, &[rows])?;
                let rows = self.inner(rows)?;
                self.b.reshape(rows, &shape)?
            }
        };
        let y = self.epilogue(y)?;
        self.b.transpose(y, &[0, 2, 3, 1])
    }

    /// A first layer, which has few channels, a last one, which has few outputs, or a filter.
    pub(super) fn outer_conv(&mut self) -> Result<Value> {
        let (few, many) = (self.rng.usize(1..5), self.rng.usize(16..22));
        let (dtype, channels, outputs) =
            self.pick(&[(DType::I8, few, many), (DType::F32, many, few), (DType::F32, 1, 1)]);
        let (kernel, window): (_, Window) = self.window(2);
        let shape = [self.short_extent(), self.short_extent() + 4, self.extent(), channels.into()];
        self.check_size(&shape)?;
        let x = self.operand(dtype, &shape)?;
        let taps = kernel[1] + self.rng.usize(..5);
        let w = self.constant(dtype, &[outputs, kernel[0], taps, channels].map(Dim::from))?;
        self.b.add(Op::Conv { window, groups: 1 }, &[x, w])
    }

    /// A function of one byte, such as SiLU with a quantised sigmoid.
    pub(super) fn quantized_activation(&mut self) -> Result<Value> {
        let q = self.quantized_subject()?;
        let x = self.dequantize(q, &[])?;
        let function = self.pick(&[Sigmoid, Tanh, Gelu, Log, Abs]);
        let y = self.map(function, &[x])?;
        let y = self.quantize(y)?;
        if self.rng.bool() {
            return Ok(y);
        }
        let y = self.dequantize(y, &[])?;
        let y = self.map(Mul, &[x, y])?;
        self.quantize(y)
    }

    /// The residual of a quantised network.
    pub(super) fn quantized_sum(&mut self) -> Result<Value> {
        let (first, dtype) = (self.quantized_subject()?, self.byte());
        let second = self.beside(first, dtype)?;
        let terms = [self.dequantize(first, &[])?, self.dequantize(second, &[])?];
        let sum = self.map(Add, &terms)?;
        self.quantize(sum)
    }
}
