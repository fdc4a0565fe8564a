//! The definition of attention. A causal or ragged one is defined by a plainer one.

use super::replace_nan;
use crate::Function::*;
use crate::{
    Attention, Builder, Causal, DType, Dim, Op, Reduction, Result, RowFunction, Span, Value,
};

pub(super) fn define(b: &mut Builder, attributes: &Attention, operands: &[Value]) -> Result<Value> {
    let (mask, mut operands) = (operands.get(3).copied(), operands.to_vec());
    if let Some(causal) = &attributes.causal {
        let keys = b.shape(*operands.get(4).map_or(&operands[1], |_| &operands[3]));
        let extents = match operands.len() {
            5 => [keys[3].clone(), keys[3].clone()],
            _ => [b.shape(operands[0]).remove(2), keys[2].clone()],
        };
        let mask = causal_mask(b, causal, extents, mask)?;
        operands.splice(3..operands.len().min(4), [mask]);
        return b.add(Op::Attention(Attention { causal: None, ..attributes.clone() }), &operands);
    }
    match operands[..] {
        [q, k, v, mask, spans] => ragged(b, attributes, [q, k, v], mask, spans),
        _ => plain(b, attributes, [operands[0], operands[1], operands[2]], mask),
    }
}

fn plain(
    b: &mut Builder,
    attributes: &Attention,
    [q, k, v]: [Value; 3],
    mask: Option<Value>,
) -> Result<Value> {
    let heads = b.shape(q)[1].clone();
    let (k, v) = (repeat_heads(b, k, &heads)?, repeat_heads(b, v, &heads)?);
    let k = b.transpose(k, &[0, 1, 3, 2])?;
    let scores = b.matmul(q, k)?;
    let mut scores = b.map_with(Mul, scores, attributes.scale.0.into())?;
    if let Some(mask) = mask {
        scores = if attributes.mask_replaces {
            let is_live = b.map_with(Equal, mask, 0.0)?;
            b.map(Select, &[is_live, scores, mask])?
        } else {
            b.map(Add, &[scores, mask])?
        };
    }
    let mut weights = b.add(Op::Row(RowFunction::Softmax), &[scores])?;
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

/// `mask` within the band, and the fill outside it.
fn causal_mask(
    b: &mut Builder,
    Causal { offset, window, fill }: &Causal,
    [queries, keys]: [Dim; 2],
    mask: Option<Value>,
) -> Result<Value> {
    let operands = [b.iota(&queries, 2, 4)?, b.extent(offset, DType::I64)?];
    let operands = [b.map(Add, &operands)?, b.iota(&keys, 3, 4)?];
    let (distance, zero) = (b.map(Sub, &operands)?, b.scalar(DType::I64, 0.0)?);
    let mut is_seen = b.map(LessEqual, &[zero, distance])?;
    if let Some(window) = *window {
        let is_near = b.map_with(Less, distance, window as f64)?;
        is_seen = b.map(And, &[is_seen, is_near])?;
    }
    let mask = mask.map_or_else(|| b.scalar(DType::F32, 0.0), Ok)?;
    let fill = b.scalar(DType::F32, fill.0.into())?;
    b.map(Select, &[is_seen, mask, fill])
}

/// Puts each sequence at its positions in a batch of zeros, and takes its result from there.
fn ragged(
    b: &mut Builder,
    attributes: &Attention,
    operands: [Value; 3],
    mask: Value,
    spans: Value,
) -> Result<Value> {
    let (tokens, batch) = (b.shape(operands[0]).remove(2), b.shape(spans).remove(0));
    let length = b.shape(mask).remove(3);
    let (ends, firsts) =
        (b.slice_axis(spans, 1, Span::new(0, 1))?, b.slice_axis(spans, 1, Span::new(1, 1))?);
    let zero = b.scalar(DType::I64, 0.0)?;
    let starts = b.pad(ends, vec![(Dim::ONE, Dim::ZERO), (Dim::ZERO, Dim::ZERO)], zero)?;
    let total = b.slice_axis(starts, 0, Span::new(&batch, 1))?;
    let starts = b.slice_axis(starts, 0, Span::whole(&batch))?;
    let counts = b.map(Sub, &[ends, starts])?;

    let positions = b.iota(&length, 1, 2)?;
    let within = b.map(Sub, &[positions, firsts])?;
    let bounds = [b.map(LessEqual, &[zero, within])?, b.map(Less, &[within, counts])?];
    let is_inside = b.map(And, &bounds)?;
    let rows = b.positions_of(is_inside, &tokens)?;

    // Spans that don't fit hold fewer positions than they say, which makes an index invalid.
    let held = b.cast(is_inside, DType::I64)?;
    let held = b.reduce(Reduction::Sum, held, &[1])?;
    let count = b.extent(&tokens, DType::I64)?;
    let are_fit = [b.map(Equal, &[held, counts])?, b.map(Equal, &[total, count])?];
    let (are_fit, invalid) = (b.map(And, &are_fit)?, b.extent(&(&batch * &length), DType::I64)?);
    let lowest = b.map(Select, &[are_fit, zero, invalid])?;
    let lowest = b.reduce(Reduction::Max, lowest, &[0])?;
    let lowest = b.reshape(lowest, &[])?;
    let rows = b.map(Max, &[rows, lowest])?;

    let mut padded = Vec::new();
    for x in operands {
        let [_, heads, _, width] = b.shape(x).try_into().expect("it has four axes");
        let x = b.transpose(x, &[2, 0, 1, 3])?;
        let x = b.spread(x, rows, &(&batch * &length))?;
        let x = b.reshape(x, &[batch.clone(), length.clone(), heads, width])?;
        padded.push(b.transpose(x, &[0, 2, 1, 3])?);
    }
    let is_key = b.reshape(is_inside, &[batch.clone(), Dim::ONE, Dim::ONE, length.clone()])?;
    let absent = b.scalar(DType::F32, f64::NEG_INFINITY)?;
    padded.push(b.map(Select, &[is_key, mask, absent])?);
    let result = b.add(Op::Attention(attributes.clone()), &padded)?;
    let [_, heads, _, width] = b.shape(result).try_into().expect("it has four axes");
    let result = b.transpose(result, &[1, 0, 2, 3])?;
    let result = b.reshape(result, &[Dim::ONE, heads, batch * length, width])?;
    b.add(Op::Gather { axis: 2 }, &[result, rows])
}
