//! Rotary position embeddings.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    along, cut, extent_of, gather, insert_axis, iota, merge_axes, pinned, share, stack, widen,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::{DType, Dim, Op, Result, RowFunction, Span, Value, ensure};

use super::attention::{merge_heads, split_heads};
use crate::call::Call;
use crate::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("RotaryEmbedding", 4, "interleaved num_heads rotary_embedding_dim", standard),
    one(
        "RotaryEmbedding",
        4,
        "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
        microsoft,
    )
    .microsoft()
    .note("Not with packed batching."),
];

/// `x [B, H, S, D]` with the first pairs of each row turned by the angles `[B, S, pairs]`.
pub fn rotate(b: &mut Tracer, x: Value, angles: [Value; 2], is_interleaved: bool) -> Result<Value> {
    let pairs = Dim::from(pinned(b, &extent_of(b, angles[0], -1)?)?);
    let (wide, width) = (widen(b, x)?, &pairs * 2);
    let rest = extent_of(b, x, 3)? - &width;
    let parts = cut(b, wide, 3, &[width, rest])?;
    let mut prepare = |table| {
        let table = b.cast(table, b.dtype(wide))?;
        let table = b.with_rank(table, 3)?;
        insert_axis(b, table, 1)
    };
    let (cos, sin) = (prepare(angles[0])?, prepare(angles[1])?);

    let turned = if !is_interleaved && b.dtype(wide) == DType::F32 {
        let mut operands = vec![parts[0]];
        for table in [cos, sin] {
            let both_halves = b.concat(&[table, table], 3)?;
            operands.push(b.aligned_to(both_halves, &b.shape(parts[0]))?);
        }
        b.add(Op::Row(RowFunction::Rotary), &operands)?
    } else {
        let (second, step) = if is_interleaved { (Dim::ONE, 2) } else { (pairs.clone(), 1) };
        let mut half =
            |start| b.slice_axis(parts[0], 3, Span { start, count: pairs.clone(), step });
        let (real, imaginary) = (half(Dim::ZERO)?, half(second)?);
        let halves = [
            compute(b, of(real) * cos - of(imaginary) * sin)?,
            compute(b, of(real) * sin + of(imaginary) * cos)?,
        ];
        let joined = stack(b, &halves, if is_interleaved { 4 } else { 3 })?;
        merge_axes(b, joined, 3..5)?
    };
    let result = b.concat(&[turned, parts[1]], 3)?;
    b.cast(result, b.dtype(x))
}

/// The rows of the cosine and sine tables at some positions.
pub fn angles_at(b: &mut Tracer, [cos, sin]: [Value; 2], positions: Value) -> Result<[Value; 2]> {
    Ok([gather(b, cos, 0, positions)?, gather(b, sin, 0, positions)?])
}

/// The node's input 0, turned as its attributes say.
fn embed(
    b: &mut Tracer,
    call: &Call,
    mut angles: [Value; 2],
    heads: Option<usize>,
) -> Result<Value> {
    let x = call.input(0)?;
    let rows = split_heads(b, x, || heads.map_or_else(|| call.require("num_heads"), Ok))?;
    let pairs = match call.get_or("rotary_embedding_dim", 0_usize)? {
        0 => share(b, &extent_of(b, rows, 3)?, 2)?,
        width => share(b, &width.into(), 2)?,
    };
    for table in &mut angles {
        *table = b.slice_axis(*table, b.rank(*table).saturating_sub(1), Span::whole(&pairs))?;
    }
    let turned = rotate(b, rows, angles, call.flag("interleaved")?)?;
    if b.rank(x) == 3 { merge_heads(b, turned) } else { Ok(turned) }
}

fn standard(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [_, cos, sin] = call.inputs()?;
    let angles = call.optional(3).map_or(Ok([cos, sin]), |at| angles_at(b, [cos, sin], at))?;
    embed(b, call, angles, None)
}

fn microsoft(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, mut positions, cos, sin] = call.inputs()?;
    call.refuse_flag("is_packed_batching")?;
    ensure!(call.get_or("scale", 1.0)? == 1.0, Unsupported, "a scale is not supported");
    if b.rank(positions) < 2 {
        let first = along(b, positions, 0, 2)?;
        let steps = iota(b, extent_of(b, x, -2)?, 1, 2)?;
        positions = compute(b, of(first) + steps)?;
    }
    let mut heads = None;
    if b.rank(x) == 3 && call.get_or("num_heads", 0_usize)? == 0 {
        let count = share(b, &extent_of(b, x, 2)?, extent_of(b, cos, -1)? * 2)?;
        heads = Some(pinned(b, &count)?);
    }
    let angles = angles_at(b, [cos, sin], positions)?;
    embed(b, call, angles, heads)
}
