//! The definitions of the composite ops.

use crate::Function::*;
use crate::{
    Attention, Builder, DType, Dim, Norm, NormPart, Op, Reduction, Result, RowQuantization, Span,
    Value, bail,
};

/// Builds what a composite op means, on operands that suit it. The nodes may be composites too.
pub fn decompose(b: &mut Builder, op: &Op, operands: &[Value]) -> Result<Value> {
    let x = operands[0];
    let last = b.rank(x) - 1;
    match *op {
        Op::Norm(attributes) => norm(b, attributes, x),
        Op::Softmax => {
            let peak = b.reduce(Reduction::Max, x, &[last])?;
            let shifted = b.map(Sub, &[x, peak])?;
            let weights = b.map(Exp, &[shifted])?;
            let total = b.reduce(Reduction::Sum, weights, &[last])?;
            b.map(Div, &[weights, total])
        }
        Op::Rotary => {
            let half = b.shape(x)[last].div_floor(2);
            let first = b.slice_axis(x, last, Span::new(0, &half))?;
            let second = b.slice_axis(x, last, Span::new(&half, &half))?;
            let negated = b.map(Neg, &[second])?;
            let turned = b.concat(&[negated, first], last)?;
            let terms = [b.map(Mul, &[x, operands[1]])?, b.map(Mul, &[turned, operands[2]])?];
            b.map(Add, &terms)
        }
        Op::Attention(attributes) => attention(b, attributes, operands),
        Op::RowScale(RowQuantization { levels, least_peak, .. }) => {
            let magnitude = b.map(Abs, &[x])?;
            let peak = b.reduce(Reduction::Max, magnitude, &[last])?;
            let peak = b.map_with(Max, peak, least_peak.0.into())?;
            b.map_with(Div, peak, levels.0.into())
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

fn norm(b: &mut Builder, Norm { centered, epsilon, part }: Norm, mut x: Value) -> Result<Value> {
    let row = [b.rank(x) - 1];
    if centered {
        // In f64, so that the mean of equal elements is that element.
        let wide = b.cast(x, DType::F64)?;
        let mean = b.mean(wide, &row)?;
        if part == NormPart::Mean {
            return b.cast(mean, DType::F32);
        }
        let difference = b.map(Sub, &[wide, mean])?;
        x = b.cast(difference, DType::F32)?;
    }
    let squares = b.map(Mul, &[x, x])?;
    let variance = b.mean(squares, &row)?;
    let variance = b.map_with(Add, variance, epsilon.0.into())?;
    let deviation = b.map(Sqrt, &[variance])?;
    let dividend = if part == NormPart::Rows { x } else { b.scalar(DType::F32, 1.0)? };
    b.map(Div, &[dividend, deviation])
}

fn attention(b: &mut Builder, attributes: Attention, operands: &[Value]) -> Result<Value> {
    let q = operands[0];
    let heads = b.shape(q)[1].clone();
    let k = repeat_heads(b, operands[1], &heads)?;
    let v = repeat_heads(b, operands[2], &heads)?;
    let k = b.transpose(k, &[0, 1, 3, 2])?;
    let scores = b.matmul(q, k)?;
    let mut scores = b.map_with(Mul, scores, attributes.scale.0.into())?;
    if let Some(&mask) = operands.get(3) {
        scores = if attributes.mask_replaces {
            let is_live = b.map_with(Equal, mask, 0.0)?;
            b.map(Select, &[is_live, scores, mask])?
        } else {
            b.map(Add, &[scores, mask])?
        };
    }
    let mut weights = b.add(Op::Softmax, &[scores])?;
    if attributes.zero_nan {
        weights = replace_nan(b, weights, 0.0)?;
    }
    b.matmul(weights, v)
}

fn repeat_heads(b: &mut Builder, x: Value, heads: &Dim) -> Result<Value> {
    let groups = b.shape(x)[1].clone();
    let times = b.extents().divide(heads, &groups)?;
    b.repeat(x, 1, times)
}
