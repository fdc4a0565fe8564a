//! The cache of GroupQueryAttention: where a step's keys and values go, and how they are stored.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    along, extent_of, gather, iota, known_integer, merge_axes, pad_axis, remove_axis, shape_of,
    share,
};
use graphc_frontend::formula::{Formula, compute, of};
use graphc_ir::Function::{Dequantize, Quantize};
use graphc_ir::{DType, Dim, Reduction, Result, Span, Value, ensure};
use itertools::Itertools;

use super::attention::after_past;
use super::block_quantization::{middle, unpack};
use super::indexing::{checked, write_cache};
use crate::call::Call;
use crate::replay::Replay;

// The node's inputs.
const PAST: usize = 3;
const LAST_POSITIONS: usize = 5;
const TOTAL: usize = 6;
const SCALES: usize = 12;
/// How many of each entry's queries are no padding.
pub const QUERY_COUNTS: usize = 16;

/// One call's place in the sequences of a batch. Its values are i64, and broadcast to the scores.
pub struct DecodeStep {
    /// No sequence is longer than this.
    pub total: Dim,
    /// Each sequence's length, with the new tokens.
    pub lengths: Value,
    /// The position of each sequence's first query.
    pub first_query: Value,
    /// The position of each key that attention reads.
    pub keys: Value,
    /// Whether some of those keys may lie beyond their sequence's end.
    pub is_ragged: bool,
    layout: CacheLayout,
}

/// How the cache takes new rows. Each kind but the first has a row for them to `start` at.
#[derive(Clone, Copy)]
enum CacheLayout {
    /// It has no spare capacity, and grows.
    Growing,
    /// Each position has the row of its number.
    Preallocated { start: Value },
    /// It keeps its size, by dropping some of the oldest rows after the step.
    Sliding { start: Value, dropped: Value },
}

/// The bound on the sequences' lengths, and whether all reach it without padding.
///
/// Every layer asks this of the same values, and only the first breaks the graph.
fn survey(replay: &mut Replay, call: &Call, queries: &Dim) -> Result<(Dim, bool)> {
    let asked = [LAST_POSITIONS, TOTAL, QUERY_COUNTS].map(|position| call.optional(position));
    if let Some(found) = replay.total_lengths.get(&(asked, queries.clone())) {
        return Ok(found.clone());
    }
    let b = &mut *replay.tracer;
    let total = b.reshape(call.input(TOTAL)?, &[])?;
    let total = b.data_extent(total)?;
    let (bound, lengths) = (of(b.extent(&total, DType::I64)?), of(lengths(b, call)?));
    let mut is_full = lengths.clone().equals(&total);
    let holds_queries = match call.optional(QUERY_COUNTS) {
        Some(counts) => {
            let counts = of(per_entry(b, counts)?);
            is_full = is_full & counts.clone().equals(queries);
            counts.clone().at_least(0.0) & counts.at_most(lengths.clone().min(queries))
        }
        // Only a first prompt may be padded.
        None => lengths.clone().at_least(queries) | bound.clone().equals(queries),
    };
    let is_valid = lengths.clone().clamp(1.0, bound).equals(lengths) & holds_queries;
    let grades = is_valid.select(is_full.cast(DType::I32) + 1.0, 0.0);
    let grades = compute(b, grades)?;
    let worst = b.reduce(Reduction::Min, grades, &(0..4).collect_vec())?;
    let worst = known_integer(b, worst)?;
    ensure!(worst > 0, Invalid, "seqlens_k does not fit {queries} new of {total} tokens");
    replay.total_lengths.insert((asked, queries.clone()), (total.clone(), worst > 1));
    Ok((total, worst > 1))
}

fn per_entry(b: &mut Tracer, integers: Value) -> Result<Value> {
    let integers = along(b, integers, 0, 4)?;
    b.cast(integers, DType::I64)
}

fn lengths(b: &mut Tracer, call: &Call) -> Result<Value> {
    let last = per_entry(b, call.input(LAST_POSITIONS)?)?;
    compute(b, of(last) + 1.0)
}

impl DecodeStep {
    /// The step that has this many queries, and adds this many keys: as many, or none.
    pub fn new(replay: &mut Replay, call: &Call, [queries, added]: [&Dim; 2]) -> Result<Self> {
        let (total, is_full) = survey(replay, call, queries)?;
        let b = &mut *replay.tracer;
        let adds = b.extents().equal(added, queries);
        let is_paired = adds || b.extents().equal(added, &Dim::ZERO);
        ensure!(is_paired, Invalid, "it has {queries} queries and {added} new keys");
        let held = call.optional(PAST).map_or(Ok(Dim::ZERO), |past| extent_of(b, past, 2))?;
        let (lengths, rows) = (lengths(b, call)?, &held + added);
        let slides = call.flag("sliding_window_cache")?;

        if !slides && is_full && b.extents().equal(&rows, &total) {
            let first_query = b.extent(&(&rows - queries), DType::I64)?;
            let (keys, layout) = (iota(b, rows, 3, 4)?, CacheLayout::Growing);
            return Ok(Self { total, lengths, first_query, keys, is_ragged: false, layout });
        }
        let counts = call.optional(QUERY_COUNTS).map(|counts| per_entry(b, counts)).transpose()?;
        let first_query = compute(b, (of(lengths) - counts.map_or(of(queries), of)).max(0.0))?;
        let earlier = if adds { first_query } else { lengths };
        let (keys, layout) = if slides {
            let window = call.get_or("local_window_size", -1_i64)?;
            let fits = window > 0 && b.extents().at_most(&window.into(), &held);
            ensure!(fits, Invalid, "a sliding cache of {held} rows has a window of {window}");
            let origin = compute(b, evicted(earlier, &held, window))?;
            let start = compute(b, of(earlier) - origin)?;
            let dropped = compute(b, evicted(lengths, &held, window) - origin)?;
            let keys = of(iota(b, rows, 3, 4)?) + origin;
            (compute(b, keys)?, CacheLayout::Sliding { start, dropped })
        } else {
            let fits = counts.is_some() || b.extents().at_most(&total, &rows);
            ensure!(fits, Invalid, "{held} cached and {added} new tokens are fewer than {total}");
            (
                iota(b, &total, 3, 4)?,
                CacheLayout::Preallocated { start: checked(b, earlier, &(held + 1))? },
            )
        };
        Ok(Self { total, lengths, first_query, keys, is_ragged: slides || !is_full, layout })
    }

    /// Whether a key's position may differ from its number.
    pub fn slides(&self) -> bool {
        matches!(self.layout, CacheLayout::Sliding { .. })
    }

    /// Adds the `new` keys (side 0) or values (side 1) to their cache. Returns the cache, and
    /// what attention reads.
    pub fn store(
        &self,
        b: &mut Tracer,
        call: &Call,
        side: usize,
        new: Value,
    ) -> Result<[Value; 2]> {
        let coding = Coding::of(b, call, side, new)?;
        let new = coding.map_or(Ok(new), |coding| coding.encode(b, new))?;
        let (past, read) = (call.optional(PAST + side), extent_of(b, self.keys, 3)?);
        let (all, present) = match self.layout {
            CacheLayout::Growing => after_past(b, past, new).map(|all| (all, all))?,
            CacheLayout::Preallocated { start } => {
                write(b, past, [new, start], &read).map(|all| (all, all))?
            }
            CacheLayout::Sliding { start, dropped } => {
                let all = write(b, past, [new, start], &read)?;
                (all, rows_from(b, all, dropped, &(&read - extent_of(b, new, 2)?))?)
            }
        };
        let used = b.slice_axis(all, 2, Span::whole(&read))?;
        let mut used = coding.map_or(Ok(used), |coding| coding.decode(b, call, used))?;
        if self.is_ragged {
            // A spare row may hold NaN, which no mask would hide.
            let positions = b.move_axis(self.keys, 3, 2)?;
            used = compute(b, of(positions).below(self.lengths).select(used, 0.0))?;
        }
        Ok([present, used])
    }
}

/// How many positions a sliding cache has dropped once it has seen `length`. Whenever it is full,
/// it drops all that have left the window.
fn evicted(length: Value, capacity: &Dim, window: i64) -> Formula {
    let at_once = capacity - window + 1;
    (of(length) - window).max(0.0) / &at_once * &at_once
}

/// The cache `past`, grown to at least `rows`, with `new` written from each entry's start.
fn write(
    b: &mut Tracer,
    past: Option<Value>,
    [new, starts]: [Value; 2],
    rows: &Dim,
) -> Result<Value> {
    let nothing = b.slice_axis(new, 2, Span::new(0, 0))?;
    let past = after_past(b, past, nothing)?;
    let lacking = rows - extent_of(b, past, 2)?;
    let lacking = b.extents().max(&lacking, &Dim::ZERO);
    let cache = pad_axis(b, past, 2, (Dim::ZERO, lacking), 0.0)?;
    write_cache(b, [cache, new, starts], 2, false)
}

/// `count` rows of a cache from each entry's start, the last repeated where they run out.
fn rows_from(b: &mut Tracer, cache: Value, starts: Value, count: &Dim) -> Result<Value> {
    let [batch, heads, rows, _] = shape_of(b, cache)?;
    let head = of(iota(b, batch, 0, 4)?) * &heads + iota(b, &heads, 1, 4)?;
    let row = (of(iota(b, count, 2, 4)?) + starts).min(&rows - 1);
    let positions = compute(b, head * rows + row)?;
    let (cache, positions) = (merge_axes(b, cache, 0..3)?, remove_axis(b, positions, 3)?);
    gather(b, cache, 0, positions)
}

/// How a quantised cache holds its rows: as i8, or as pairs of nibbles whose zero is 8.
#[derive(Clone, Copy)]
struct Coding {
    scale: Value,
    zero: Value,
    is_paired: bool,
}

impl Coding {
    fn of(b: &mut Tracer, call: &Call, side: usize, rows: Value) -> Result<Option<Self>> {
        let [_, heads, _, head_size] = shape_of(b, rows)?;
        let kinds = [("NONE", None), ("PER_TENSOR", Some(false)), ("PER_CHANNEL", Some(true))];
        let shape = match call.choice(["k_quant_type", "v_quant_type"][side], &kinds)? {
            None => return Ok(None),
            Some(false) => vec![],
            Some(true) => vec![heads, Dim::ONE, head_size],
        };
        let scale = b.reshape(call.input(SCALES + side)?, &shape)?;
        let bits = call.require("kv_cache_bit_width")?;
        ensure!(matches!(bits, 4 | 8), Invalid, "kv_cache_bit_width is {bits}, and not 4 or 8");
        let zero = if bits == 4 { middle(b, bits)? } else { b.scalar(DType::I8, 0.0)? };
        Ok(Some(Self { scale: b.cast(scale, DType::F32)?, zero, is_paired: bits == 4 }))
    }

    fn encode(self, b: &mut Tracer, rows: Value) -> Result<Value> {
        let rows = b.cast(rows, DType::F32)?;
        let codes = b.map(Quantize, &[rows, self.scale, self.zero])?;
        if !self.is_paired {
            return Ok(codes);
        }
        let count = share(b, &extent_of(b, codes, 3)?, 2)?;
        let mut half = |start: usize| {
            let span = Span { start: start.into(), count: count.clone(), step: 2 };
            b.slice_axis(codes, 3, span).map(|half| of(half).min(15.0))
        };
        let pairs = half(0)? + half(1)? * 16.0;
        compute(b, pairs)
    }

    fn decode(self, b: &mut Tracer, call: &Call, mut codes: Value) -> Result<Value> {
        if self.is_paired {
            codes = unpack(b, call, codes, 4, &(extent_of(b, codes, 3)? * 2))?;
        }
        b.map(Dequantize, &[codes, self.scale, self.zero])
    }
}
