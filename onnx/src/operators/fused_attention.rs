//! The attention operators that ONNX Runtime's optimiser and model builder write.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    along, cut, extent_of, insert_axis, merge_axes, pick, shape_of, share, stack,
};
use graphc_frontend::formula::{Formula, compute, of};
use graphc_ir::{DType, Dim, Result, Span, Value, bail, ensure};

use super::attention::{Attend, after_past, merge_heads, split_heads};
use super::group_query::group_query;
use super::matrix::matmul;
use super::quantization::{integer_matmul, rescale};
use crate::call::Call;
use crate::operator::{Operator, items, many};

const PROJECTED: &str = "do_rotary mask_filter_value num_heads past_present_share_buffer \
                         qkv_hidden_sizes rotary_embedding_dim scale unidirectional";
const NO_ROTARY: &str = "Not with rotary embedding or a shared past and present.";

pub const OPERATORS: &[Operator] = &[
    many("Attention", 6, PROJECTED, projected).microsoft().note(NO_ROTARY),
    many("QAttention", 9, PROJECTED, quantized).microsoft().note(NO_ROTARY),
    many("MultiHeadAttention", 8, "mask_filter_value num_heads scale unidirectional", multi_head)
        .microsoft()
        .note("Not with a shared past and present."),
    items(
        "GroupQueryAttention",
        17,
        "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads \
         local_window_size num_heads q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved \
         scale sliding_window_cache smooth_softmax softcap v_quant_type",
        group_query,
    )
    .microsoft()
    .note("Not with norms of queries and keys. A query whose keys are all masked gives zeros."),
];

/// Whether each key counts, by a mask in any of its forms.
fn live_keys(b: &mut Tracer, attend: &Attend, mask: Value) -> Result<Value> {
    let ([batch, _, queries, key_count], keys) = (attend.score_shape(b), attend.keys(b)?);
    let mut mask = b.cast(mask, DType::I64)?;
    match b.rank(mask) {
        1 => {
            // Each entry's end, and then perhaps each one's start, or offsets that add nothing.
            let count = extent_of(b, mask, 0)?;
            let mut holds = |size: Dim| b.extents().equal(&count, &size);
            let has_only_ends = holds(batch.clone()) || holds(&batch * 3 + 2);
            let rest = if has_only_ends { &count - &batch } else { batch.clone() };
            let bounds = cut(b, mask, 0, &[batch, rest])?;
            let mut is_live = of(keys).below(along(b, bounds[0], 0, 4)?);
            if !has_only_ends {
                is_live = is_live & of(keys).at_least(along(b, bounds[1], 0, 4)?);
            }
            return compute(b, is_live);
        }
        2 => mask = insert_axis(b, mask, 1)?,
        3 => {}
        _ => {
            mask = merge_axes(b, mask, 0..2)?;
            mask = b.slice_axis(mask, 1, Span::new(&key_count - &queries, &queries))?;
            mask = b.slice_axis(mask, 2, Span::whole(&key_count))?;
        }
    }
    let mask = insert_axis(b, mask, 1)?;
    compute(b, of(mask).above(0.0))
}

/// Whether a causal query sees each key: those up to its own place, but all if it is the last.
fn seen_keys(b: &mut Tracer, attend: &Attend, past: &Dim) -> Result<Formula> {
    let ([_, _, count, key_count], queries) = (attend.score_shape(b), attend.queries(b, past)?);
    let (is_earlier, end) = (of(attend.keys(b)?).at_most(queries), past + count);
    Ok(if key_count == end { is_earlier } else { is_earlier | of(queries).equals(end - 1) })
}

/// The optional operands of the multi-head operators.
struct Extras {
    past: [Option<Value>; 2],
    mask: Option<Value>,
    bias: Option<Value>,
}

/// The output `[B, S, H·E]`, the keys and values with their past, and the scores if wanted.
fn attend_heads(
    b: &mut Tracer,
    call: &Call,
    [q, k, v]: [Value; 3],
    extras: Extras,
) -> Result<Vec<Value>> {
    let heads = || call.require("num_heads");
    let (q, k, v) =
        (split_heads(b, q, heads)?, split_heads(b, k, heads)?, split_heads(b, v, heads)?);
    let (k, v) = (after_past(b, extras.past[0], k)?, after_past(b, extras.past[1], v)?);
    let mut attend = Attend::new(b, call, [q, k, v])?;
    let filter = call.get_or("mask_filter_value", -10_000.0)?;
    let is_live = extras.mask.map(|mask| live_keys(b, &attend, mask)).transpose()?;
    let mut mask = is_live.map(|is_live| of(is_live).select(0.0, filter));
    if call.flag("unidirectional")? {
        let past = extras.past[0].map_or(Ok(Dim::ZERO), |past| extent_of(b, past, 2))?;
        let is_seen = seen_keys(b, &attend, &past)?;
        // This takes the mask's place and is finite, so that no row of a padded batch is NaN.
        mask = Some(is_seen.select(mask.unwrap_or(of(0.0)), f64::from(f32::MIN)));
    }
    if let Some(mask) = mask {
        attend.add_bias(b, mask)?;
    }
    if let Some(bias) = extras.bias {
        attend.add_bias(b, bias)?;
    }
    let y = attend.result(b)?;
    let mut outputs = vec![merge_heads(b, y)?, k, v];
    if call.wants(3) {
        let scores = attend.steps(b)?.biased;
        outputs.push(b.cast(scores, b.dtype(y))?);
    }
    Ok(outputs)
}

/// Attention on queries, keys and values that one matmul has made side by side.
fn attend_projection(
    b: &mut Tracer,
    call: &Call,
    projection: Value,
    [mask, past, bias]: [Option<Value>; 3],
) -> Result<Vec<Value>> {
    call.refuse_flag("do_rotary")?;
    call.refuse_flag("past_present_share_buffer")?;
    let all = compute(b, of(projection).plus(call.optional(2)))?;
    let widths = match call.get::<Vec<usize>>("qkv_hidden_sizes")?.as_deref() {
        Some(&[q, k, v]) => vec![q.into(), k.into(), v.into()],
        None | Some([]) => vec![share(b, &extent_of(b, all, 2)?, 3)?; 3],
        Some(_) => bail!(Invalid, "qkv_hidden_sizes must have three entries"),
    };
    let parts = cut(b, all, 2, &widths)?;
    let mut half = |index| past.map(|past| pick(b, past, 0, index)).transpose();
    let extras = Extras { past: [half(0)?, half(1)?], mask, bias };
    let outputs = attend_heads(b, call, [parts[0], parts[1], parts[2]], extras)?;
    let present = call.wants(1).then(|| stack(b, &outputs[1..3], 0)).transpose()?;
    Ok([outputs[0]].into_iter().chain(present).collect())
}

fn projected(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let projection = matmul(b, call.input(0)?, call.input(1)?)?;
    attend_projection(b, call, projection, [3, 4, 5].map(|position| call.optional(position)))
}

fn quantized(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let accumulators = integer_matmul(b, call.inputs()?, [call.optional(6), call.optional(7)])?;
    let projection = rescale(b, accumulators, [call.input(3)?, call.input(4)?])?;
    let projection = b.cast(projection, b.dtype(call.input(3)?))?;
    attend_projection(b, call, projection, [call.optional(5), call.optional(8), None])
}

/// The parts of `[B, S, H, parts, D]`, each as `[B, S, H·D]`.
fn unpack_heads(b: &mut Tracer, packed: Value, parts: usize) -> Result<Vec<Value>> {
    let [.., count, _] = shape_of::<5>(b, packed)?;
    ensure!(
        b.extents().equal(&count, &parts.into()),
        Invalid,
        "{count} tensors are packed together, not {parts}"
    );
    let part = |index| {
        let part = pick(b, packed, 3, index)?;
        merge_axes(b, part, 2..4)
    };
    (0..parts).map(part).collect()
}

fn multi_head(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let mut parts = match (call.input(0)?, call.optional(1), call.optional(2)) {
        (q, Some(k), Some(v)) => vec![q, k, v],
        (q, Some(packed), None) => [vec![q], unpack_heads(b, packed, 2)?].concat(),
        (packed, None, _) => unpack_heads(b, packed, 3)?,
    };
    if let Some(bias) = call.optional(3) {
        let width = extent_of(b, parts[0], -1)?;
        let widths = [width.clone(), width.clone(), extent_of(b, bias, 0)? - width * 2];
        for (part, bias) in parts.iter_mut().zip(cut(b, bias, 0, &widths)?) {
            // Keys and values that are split into heads come from a cache, bias and all.
            if b.rank(*part) == 3 {
                *part = compute(b, of(*part) + bias)?;
            }
        }
    }
    let [mask, bias, past_keys, past_values] = [4, 5, 6, 7].map(|position| call.optional(position));
    let extras = Extras { past: [past_keys, past_values], mask, bias };
    attend_heads(b, call, [parts[0], parts[1], parts[2]], extras)
}
