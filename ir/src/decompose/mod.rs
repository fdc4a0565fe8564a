//! The definitions of the composite ops.

mod attention;

use crate::Function::*;
use crate::{
    Builder, DType, Dim, Norm, NormPart, Op, Reduction, Result, RowQuantization, Value, bail,
};

/// Builds what a composite op means, on operands that suit it. The nodes may be composites too.
pub fn decompose(b: &mut Builder, op: &Op, operands: &[Value]) -> Result<Value> {
    let x = operands[0];
    let last = b.rank(x) - 1;
    match *op {
        Op::Norm(attributes) => LastAxis.norm(b, attributes, x),
        Op::Row(function) => function.define(b, &LastAxis, operands),
        Op::Attention(ref attributes) => attention::define(b, attributes, operands),
        Op::Append => {
            let rows = b.cast(operands[1], b.dtype(x))?;
            b.concat(&[x, rows], 2)
        }
        Op::RangeEnd(reduction) => {
            let end = b.reduce(reduction, x, &Vec::from_iter(0..=last))?;
            b.reshape(end, &[])
        }
        Op::QuantizedMatMul(attributes) => attributes.define(b, operands),
        Op::RowScale(RowQuantization { levels, least_peak, .. }) => {
            let magnitude = b.map(Abs, &[x])?;
            let absmax = b.reduce(Reduction::Max, magnitude, &[last])?;
            let absmax = b.map_with(Max, absmax, least_peak.0.into())?;
            b.map_with(Div, absmax, levels.0.into())
        }
        Op::QuantizeRows(quantization, dtype) => {
            let scale = b.add(Op::RowScale(quantization), &[x])?;
            let q = b.map(Div, &[x, scale])?;
            let q = b.map(Round, &[q])?;
            let q = b.map_with(Max, q, quantization.low.into())?;
            let q = b.map_with(Min, q, quantization.high.into())?;
            let q = b.map_with(Add, q, quantization.shift.into())?;
            let q = replace_nan(b, q, quantization.nan.into())?;
            b.cast(q, dtype)
        }
        _ => bail!(Internal, "{} is no composite", op.name()),
    }
}

fn replace_nan(b: &mut Builder, x: Value, by: f64) -> Result<Value> {
    let operands = [b.map(IsNan, &[x])?, b.scalar(DType::F32, by)?, x];
    b.map(Select, &operands)
}

/// Where a tensor's rows lie. Norms and row functions are defined once, for any such layout.
pub trait RowAxes {
    /// The reduction of each row of `x`, in a shape that broadcasts to it.
    fn reduce(&self, b: &mut Builder, by: Reduction, x: Value) -> Result<Value>;

    /// The elements of a row of `x`.
    fn length(&self, b: &Builder, x: Value) -> Dim;

    /// The mean of each row.
    fn mean(&self, b: &mut Builder, x: Value) -> Result<Value> {
        let total = self.reduce(b, Reduction::Sum, x)?;
        let count = b.extent(&self.length(b, x), DType::F32)?;
        b.map(Div, &[total, count])
    }

    /// [`Op::Norm`], by the corrected two-pass algorithm, as in the kernels: the differences from
    /// a first mean show what that missed. So a row of equal elements gives zeros.
    fn norm(&self, b: &mut Builder, norm: Norm, mut x: Value) -> Result<Value> {
        let mut missed = None;
        if norm.centered {
            let estimate = self.mean(b, x)?;
            x = b.map(Sub, &[x, estimate])?;
            let missed = *missed.insert(self.mean(b, x)?);
            if norm.part == NormPart::Mean {
                // An infinite mean has missed nothing, though its differences are NaN.
                let is_beyond = b.map(IsNan, &[missed])?;
                let corrected = b.map(Add, &[estimate, missed])?;
                return b.map(Select, &[is_beyond, estimate, corrected]);
            }
        }
        let squares = b.map(Mul, &[x, x])?;
        let mut variance = self.mean(b, squares)?;
        if let Some(missed) = missed {
            let excess = b.map(Mul, &[missed, missed])?;
            let corrected = b.map(Sub, &[variance, excess])?;
            (x, variance) = (b.map(Sub, &[x, missed])?, b.map_with(Max, corrected, 0.0)?);
        }
        let variance = b.map_with(Add, variance, norm.epsilon.0.into())?;
        let deviation = b.map(Sqrt, &[variance])?;
        let dividend = if norm.part == NormPart::Rows { x } else { b.scalar(DType::F32, 1.0)? };
        b.map(Div, &[dividend, deviation])
    }
}

struct LastAxis;

impl RowAxes for LastAxis {
    fn reduce(&self, b: &mut Builder, by: Reduction, x: Value) -> Result<Value> {
        b.reduce(by, x, &[b.rank(x) - 1])
    }

    fn length(&self, b: &Builder, x: Value) -> Dim {
        b.shape(x).remove(b.rank(x) - 1)
    }
}
