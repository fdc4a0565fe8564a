//! GroupQueryAttention, which ONNX Runtime's model builder writes for decoders.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{along, cut, extent_of, iota, shape_of, share};
use graphc_frontend::formula::{compute, of};
use graphc_ir::{DType, Dim, Result, Span, Value, bail};

use super::attention::{Attend, merge_heads, split_heads};
use super::indexing::take_along;
use super::kv_cache::{DecodeStep, QUERY_COUNTS};
use super::rotary::{angles_at, rotate};
use crate::call::{Call, Item};
use crate::replay::Replay;

/// The GroupQueryAttention operator.
pub fn group_query(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    call.refuse_input(14, "q_norm_weight")?;
    call.refuse_input(15, "k_norm_weight")?;
    let [mut q, mut k, v] = grouped_heads(replay.tracer, call)?;
    let (count, added) = (extent_of(replay.tracer, q, 2)?, extent_of(replay.tracer, k, 2)?);
    let step = DecodeStep::new(replay, call, [&count, &added])?;
    let b = &mut *replay.tracer;
    if call.flag("do_rotary")? {
        let positions = positions(b, call, &step, &count)?;
        let angles = angles_at(b, [call.input(7)?, call.input(8)?], positions)?;
        let is_interleaved = call.flag("rotary_interleaved")?;
        q = rotate(b, q, angles, is_interleaved)?;
        if b.extents().equal(&added, &count) {
            k = rotate(b, k, angles, is_interleaved)?;
        }
    }
    let ([present_k, k], [present_v, v]) = (step.store(b, call, 0, k)?, step.store(b, call, 1, v)?);
    let (y, scores) = attend(b, call, &step, [q, k, v])?;
    let outputs = [merge_heads(b, y)?, present_k, present_v].into_iter().chain(scores);
    Ok(outputs.map(Item::Tensor).collect())
}

/// Queries, keys and values `[B, heads, S, D]`, whether or not they come packed.
fn grouped_heads(b: &mut Tracer, call: &Call) -> Result<[Value; 3]> {
    let (heads, groups) = (call.require::<usize>("num_heads")?, call.require("kv_num_heads")?);
    let counts = [heads, groups, groups];
    let mut parts = [call.input(0)?; 3];
    if call.optional(1).is_some() {
        parts = call.inputs()?;
    } else {
        let head_size = share(b, &extent_of(b, parts[0], 2)?, counts.iter().copied().sum::<Dim>())?;
        let pieces = cut(b, parts[0], 2, &counts.map(|count| &head_size * count))?;
        parts.copy_from_slice(&pieces);
    }
    for (part, count) in parts.iter_mut().zip(counts) {
        *part = split_heads(b, *part, || Ok(count))?;
    }
    Ok(parts)
}

/// The rows `[B, S]` of the rotary tables that turn the step's `count` tokens.
fn positions(b: &mut Tracer, call: &Call, step: &DecodeStep, count: &Dim) -> Result<Value> {
    let (offsets, is_chunk) = (iota(b, count, 1, 2)?, call.optional(QUERY_COUNTS).is_some());
    let positions = match call.optional(9) {
        Some(given) => {
            let given = b.slice_axis(given, 1, Span::whole(count))?;
            // A first prompt counts on from the very first id, for all of the batch.
            let first = of(b.slice(given, vec![Span::new(0, 1); 2])?);
            let is_prompt = of(b.extent(count, DType::I64)?).equals(&step.total);
            if is_chunk { of(given) } else { is_prompt.select(first + offsets, given) }
        }
        None => {
            let counted = of(along(b, step.first_query, 0, 2)?) + offsets;
            // The padding of a chunk may lie beyond the tables.
            if is_chunk { counted.min(&step.total - 1) } else { counted }
        }
    };
    compute(b, positions)
}

/// Applies the masks and the bias. Returns whether a query might be left with no key.
fn mask(b: &mut Tracer, call: &Call, step: &DecodeStep, attend: &mut Attend) -> Result<bool> {
    let (keys, queries) = (step.keys, attend.queries(b, step.first_query)?);
    let window = call.get_or("local_window_size", -1_i64)?;
    let conditions = [
        call.get_or("causal", true)?.then(|| of(keys).at_most(queries)),
        (window >= 0).then(|| (of(queries) - keys).below(window)),
        step.is_ragged.then(|| of(keys).below(step.lengths)),
    ];
    if let Some(all) = conditions.into_iter().flatten().reduce(|all, one| all & one) {
        attend.allow(b, all)?;
    }
    let Some(mut bias) = call.optional(10) else {
        return Ok(window == 0 || (window > 0 && step.is_ragged));
    };
    if step.slides() {
        let ([batch, _, rows, columns], [_, heads, ..]) =
            (attend.score_shape(b), shape_of::<4>(b, bias)?);
        let shape = |last| [batch.clone(), heads.clone(), rows.clone(), last];
        let columns_held = compute(b, of(keys).min(&step.total - 1))?;
        let columns_held = b.broadcast(columns_held, &shape(columns))?;
        bias = b.broadcast(bias, &shape(step.total.clone()))?;
        bias = take_along(b, bias, 3, columns_held)?;
    }
    attend.add_bias(b, bias)?;
    Ok(true)
}

/// The result `[B, H, S, D]`, and the scores if the node gives them.
fn attend(
    b: &mut Tracer,
    call: &Call,
    step: &DecodeStep,
    operands: [Value; 3],
) -> Result<(Value, Option<Value>)> {
    let mut attend = Attend::new(b, call, operands)?;
    attend.sink = call.optional(11);
    if attend.sink.is_none() && call.get_or("smooth_softmax", 0_i64)? == 1 {
        attend.sink = Some(b.scalar(DType::F32, 0.0)?);
    }
    let may_be_blind = mask(b, call, step, &mut attend)?;
    let sighted = |b: &mut Tracer, x| match may_be_blind {
        true => attend.zero_blind_rows(b, x, f32::MIN.into()),
        false => Ok(x),
    };
    let y = attend.result(b)?;
    let y = sighted(b, y)?;
    if !call.wants(3) {
        return Ok((y, None));
    }
    let steps = attend.steps(b)?;
    let scores = match call.get_or("qk_output", 0_i64)? {
        _ if step.slides() => bail!(Unsupported, "it gives no scores with a sliding cache"),
        1 => compute(
            b,
            attend.allowed.map_or(of(steps.biased), |x| of(x).select(steps.biased, 0.0)),
        )?,
        2 => sighted(b, steps.weights)?,
        other => bail!(Invalid, "its scores are wanted, but qk_output is {other}, and not 1 or 2"),
    };
    Ok((y, Some(b.cast(scores, b.dtype(y))?)))
}
