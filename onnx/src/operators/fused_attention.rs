//! The attention operators that ONNX Runtime's optimiser and model builder write.

use graphc_ir::{Builder, DType, Dim, Reduction, Result, Span, Value, bail, ensure};
use itertools::Itertools;

use super::attention::{Attend, after_past, merge_heads, split_heads};
use super::indexing::write_cache;
use super::matrix::product;
use super::quantization::{integer_product, rescale};
use super::rotary::{angles_at, rotate};
use super::{Operator, items, many};
use crate::call::Call;
use crate::emit::{
    along, cut, extent_of, insert_axis, iota, known_integer, merge_axes, pad_axis, pick, shape_of,
    share, stack,
};
use crate::formula::{compute, of};
use crate::replay::{Item, Replay};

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
        12,
        "causal do_rotary k_quant_type kv_cache_bit_width kv_num_heads local_window_size \
         num_heads qk_output rotary_interleaved scale sliding_window_cache smooth_softmax softcap \
         v_quant_type",
        group_query,
    )
    .microsoft()
    .note("Not with a quantised or sliding cache."),
];

/// Whether each key counts, by a mask in any of its forms.
fn live_keys(b: &mut Builder, attend: &Attend, mask: Value) -> Result<Value> {
    let ([batch, _, queries, key_count], keys) = (attend.score_shape(b), attend.keys(b)?);
    let mut mask = b.cast(mask, DType::I64)?;
    match b.rank(mask) {
        1 => {
            // Each entry's end, and then perhaps each one's start.
            let count = extent_of(b, mask, 0)?;
            let has_starts = !b.extents().equal(&count, &batch);
            let bounds = cut(b, mask, 0, &vec![batch; 1 + usize::from(has_starts)])?;
            let mut is_live = of(keys).below(along(b, bounds[0], 0, 4)?);
            if has_starts {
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

/// The optional operands of the multi-head operators.
struct Extras {
    past: [Option<Value>; 2],
    mask: Option<Value>,
    bias: Option<Value>,
}

/// The output `[B, S, H·E]`, and the keys and values with their past.
fn attend_heads(
    b: &mut Builder,
    call: &Call,
    [q, k, v]: [Value; 3],
    extras: Extras,
) -> Result<[Value; 3]> {
    let heads = || call.require("num_heads");
    let (q, k, v) =
        (split_heads(b, q, heads)?, split_heads(b, k, heads)?, split_heads(b, v, heads)?);
    let (k, v) = (after_past(b, extras.past[0], k)?, after_past(b, extras.past[1], v)?);
    let mut attend = Attend::new(b, call, [q, k, v])?;
    if let Some(mask) = extras.mask {
        let is_live = live_keys(b, &attend, mask)?;
        attend
            .add_bias(b, of(is_live).select(0.0, call.get_or("mask_filter_value", -10_000.0)?))?;
    }
    if call.flag("unidirectional")? {
        let past = extras.past[0].map_or(Ok(Dim::ZERO), |past| extent_of(b, past, 2))?;
        let is_earlier = of(attend.keys(b)?).at_most(attend.queries(b, past)?);
        attend.allow(b, is_earlier)?;
    }
    if let Some(bias) = extras.bias {
        attend.add_bias(b, bias)?;
    }
    let y = attend.result(b)?;
    Ok([merge_heads(b, y)?, k, v])
}

/// Attention on queries, keys and values that one product has made side by side.
fn attend_projection(
    b: &mut Builder,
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
    let [y, k, v] = attend_heads(b, call, [parts[0], parts[1], parts[2]], extras)?;
    Ok(if call.wants(1) { vec![y, stack(b, &[k, v], 0)?] } else { vec![y] })
}

fn projected(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let projection = product(b, call.input(0)?, call.input(1)?)?;
    attend_projection(b, call, projection, [3, 4, 5].map(|position| call.optional(position)))
}

fn quantized(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let sums = integer_product(b, call.inputs()?, [call.optional(6), call.optional(7)])?;
    let projection = rescale(b, sums, [call.input(3)?, call.input(4)?])?;
    let projection = b.cast(projection, b.dtype(call.input(3)?))?;
    attend_projection(b, call, projection, [call.optional(5), call.optional(8), None])
}

/// The parts of `[B, S, H, parts, D]`, each as `[B, S, H·D]`.
fn unpack_heads(b: &mut Builder, packed: Value, parts: usize) -> Result<Vec<Value>> {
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

fn multi_head(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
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
    Ok(attend_heads(b, call, [parts[0], parts[1], parts[2]], extras)?.into())
}

/// The longest sequence's length, and whether every sequence of the batch is that long.
///
/// Every layer asks this of the same two values, and a stage is run only for the first.
fn total_length(replay: &mut Replay, [last_positions, total]: [Value; 2]) -> Result<(Dim, bool)> {
    if let Some(found) = replay.total_lengths.get(&[last_positions, total]) {
        return Ok(found.clone());
    }
    let b = &mut *replay.builder;
    let count = b.reshape(total, &[])?;
    let count = b.cast(count, DType::I64)?;
    let length = b.data_extent(count)?;
    let is_full = (of(last_positions).cast(DType::I64) + 1.0).equals(&length);
    let is_full = compute(b, is_full.cast(DType::U8))?;
    let all = b.reduce(Reduction::Min, is_full, &(0..b.rank(is_full)).collect_vec())?;
    let found = (length, known_integer(b, all)? != 0);
    replay.total_lengths.insert([last_positions, total], found.clone());
    Ok(found)
}

/// Queries, keys and values `[B, heads, S, D]`, whether or not they come packed.
fn grouped_heads(b: &mut Builder, call: &Call) -> Result<[Value; 3]> {
    let (heads, groups) = (call.require::<usize>("num_heads")?, call.require("kv_num_heads")?);
    let counts = [heads, groups, groups];
    let mut parts = [call.input(0)?; 3];
    if call.optional(1).is_some() {
        parts = call.inputs()?;
    } else {
        let depth = share(b, &extent_of(b, parts[0], 2)?, counts.iter().copied().sum::<Dim>())?;
        let pieces = cut(b, parts[0], 2, &counts.map(|count| &depth * count))?;
        parts.copy_from_slice(&pieces);
    }
    for (part, count) in parts.iter_mut().zip(counts) {
        *part = split_heads(b, *part, || Ok(count))?;
    }
    Ok(parts)
}

/// The cache `past`, grown to at least `total`, with `new` written from each entry's start.
fn write_at(
    b: &mut Builder,
    past: Option<Value>,
    [new, starts]: [Value; 2],
    total: &Dim,
) -> Result<Value> {
    let past = past.map_or_else(|| b.slice_axis(new, 2, Span::new(0, 0)), Ok)?;
    let lacking = total - extent_of(b, past, 2)?;
    let lacking = b.extents().max(&lacking, &Dim::ZERO);
    let cache = pad_axis(b, past, 2, (Dim::ZERO, lacking), 0.0)?;
    write_cache(b, [cache, new, starts], 2, false)
}

fn group_query(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    call.refuse_flag("sliding_window_cache")?;
    for name in ["k_quant_type", "v_quant_type"] {
        call.choice(name, &[("NONE", ())])?;
    }
    let (total, is_full) = total_length(replay, [call.input(5)?, call.input(6)?])?;
    let b = &mut *replay.builder;
    let [mut q, mut k, mut v] = grouped_heads(b, call)?;
    let count = extent_of(b, q, 2)?;
    let past = call.optional(3).map_or(Ok(Dim::ZERO), |past| extent_of(b, past, 2))?;
    // The usual case, in which the cache is simply appended to.
    let appends = is_full && b.extents().equal(&(&past + &count), &total);

    let lengths = of(along(b, call.input(5)?, 0, 4)?).cast(DType::I64) + 1.0;
    let starts = match appends {
        true => b.extent(&past, DType::I64)?,
        false => compute(b, (lengths.clone() - &count).max(0.0))?,
    };
    if call.flag("do_rotary")? {
        let positions = match call.optional(9) {
            Some(positions) => of(positions),
            None => of(along(b, starts, 0, 2)?) + iota(b, &count, 1, 2)?,
        };
        let positions = compute(b, positions)?;
        let angles = angles_at(b, [call.input(7)?, call.input(8)?], positions)?;
        let is_interleaved = call.flag("rotary_interleaved")?;
        (q, k) = (rotate(b, q, angles, is_interleaved)?, rotate(b, k, angles, is_interleaved)?);
    }
    for (new, past) in [(&mut k, call.optional(3)), (&mut v, call.optional(4))] {
        *new = match appends {
            true => after_past(b, past, *new)?,
            false => write_at(b, past, [*new, starts], &total)?,
        };
    }

    let mut used =
        |cache| if appends { Ok(cache) } else { b.slice_axis(cache, 2, Span::whole(&total)) };
    let operands = [q, used(k)?, used(v)?];
    let mut attend = Attend::new(b, call, operands)?;
    let (keys, queries) = (attend.keys(b)?, attend.queries(b, starts)?);
    let window = call.get_or("local_window_size", -1_i64)?;
    let conditions = [
        call.get_or("causal", true)?.then(|| of(keys).at_most(queries)),
        (window >= 0).then(|| (of(queries) - keys).below(window)),
        // A query that is itself padding still sees itself, which keeps NaN out of later layers.
        (!appends).then(|| of(keys).below(lengths) | of(keys).equals(queries)),
    ];
    if let Some(all) = conditions.into_iter().flatten().reduce(|all, one| all & one) {
        attend.allow(b, all)?;
    }
    if let Some(bias) = call.optional(10) {
        attend.add_bias(b, bias)?;
    }
    attend.sink = call.optional(11);
    if attend.sink.is_none() && call.get_or("smooth_softmax", 0_i64)? == 1 {
        attend.sink = Some(b.scalar(DType::F32, 0.0)?);
    }
    let y = attend.result(b)?;
    Ok([merge_heads(b, y)?, k, v].map(Item::Tensor).into())
}
