//! The parts of attention between its two GEMMs.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use graphc_ir::Attention;

use super::reduce::{self, BATCH};
use super::softmax::{exponentiate, max_of, row_max};
use crate::abi::{Block, BlockArgs};
use crate::simd::Simd;

/// The columns that `row` sees.
#[inline(always)]
unsafe fn seen(band: Block, row: usize, columns: usize) -> Range<usize> {
    if !band.is_present() {
        return 0..columns;
    }
    // SAFETY: the caller vouches for the band.
    let [first, end, step] = unsafe { *band.row::<[i64; 3]>(0) };
    let moved =
        |edge: i64| edge.saturating_add(step * row as i64).clamp(0, columns as i64) as usize;
    moved(first.min(end))..moved(end)
}

/// Scales and masks some of a row's scores in place, and returns their maximum.
#[inline(always)]
unsafe fn adjust_scores<S: Simd>(
    s: S,
    arguments: &BlockArgs,
    row: usize,
    columns: Range<usize>,
) -> f32 {
    let (scores, masks) = (arguments.outputs[0].row::<f32>(row), arguments.inputs[1]);
    let (scale, mask_replaces) = (s.splat(arguments.float(0)), arguments.parameters[1] != 0);
    max_of(
        s,
        columns.len(),
        #[inline(always)]
        // SAFETY: by the contract, the scores and any mask have these columns.
        |column, count| unsafe {
            let column = columns.start + column;
            let mut score = s.mul(s.load(scores.add(column), count), scale);
            if masks.is_present() {
                let mask = s.load(masks.row::<f32>(row).add(column), count);
                score = match mask_replaces {
                    true => s.select(s.equal(mask, s.zero()), score, mask),
                    false => s.add(score, mask),
                };
            }
            s.store(scores.add(column), count, score);
            score
        },
    )
}

/// Masks the scores that a row does not see, which count if it has no live one.
#[cold]
unsafe fn fill_unseen(arguments: &BlockArgs, row: usize, seen: Range<usize>, scale: f32) {
    let (fill, mask_replaces) = (arguments.float(3), arguments.parameters[1] != 0);
    for column in (0..seen.start).chain(seen.end..arguments.columns) {
        // SAFETY: by the contract, the row has these columns.
        let score = unsafe { &mut *arguments.outputs[0].row::<f32>(row).add(column) };
        *score = if mask_replaces { fill } else { *score * scale + fill };
    }
}

/// `AttentionWeights`.
#[inline(always)]
pub unsafe fn attention_weights<S: Simd>(s: S, arguments: &BlockArgs) {
    let ([weights, factors, sums, ..], columns) = (arguments.outputs, arguments.columns);
    let (scale, zero_nan) = (arguments.float(0), arguments.parameters[2] != 0);
    // Such a scale keeps the scores' order and overflows none, so it can join the exponent's rate.
    let defers_scale = !arguments.inputs[1].is_present() && (1e-6..=1.0).contains(&scale);
    let rate = if defers_scale { scale * LOG2_E } else { LOG2_E };
    let mut found = [(0.0, 0, 0); BATCH];
    for batch in reduce::batches(arguments) {
        // SAFETY: by the contract, each row has these columns and a place for its factor.
        unsafe {
            for (row, found) in batch.clone().zip(&mut found) {
                let (scores, seen) =
                    (weights.row::<f32>(row), seen(arguments.inputs[2], row, columns));
                let max = match defers_scale {
                    true => row_max(s, scores.add(seen.start), seen.len()),
                    false => adjust_scores(s, arguments, row, seen.clone()),
                };
                *found = (max, seen.start, seen.end);
                if max <= Attention::LIVE && seen.len() < columns {
                    fill_unseen(arguments, row, seen, if defers_scale { 1.0 } else { scale });
                    *found = (row_max(s, scores, columns), 0, columns);
                }
            }
            for (row, &(max, start, end)) in batch.zip(&found) {
                let scores = weights.row::<f32>(row);
                let (live, max) =
                    (scores.add(start), if sums.is_present() { max.max(f32::MIN) } else { max });
                let sum = exponentiate(s, (live, live), end - start, max, rate);
                for unseen in [0..start, end..columns] {
                    for_vectors!(S, (column, count) in unseen.start..unseen.end => {
                        s.store(scores.add(column), count, s.zero());
                    });
                }
                if sums.is_present() {
                    *sums.row(row) = [if defers_scale { max * scale } else { max }, sum];
                } else if sum > 0.0 {
                    *factors.row(row) = 1.0 / sum;
                } else {
                    *factors.row(row) = void(scores, columns, zero_nan);
                }
            }
        }
    }
}

/// Fills a row of weights that has no softmax, and returns its factor.
#[cold]
unsafe fn void(weights: *mut f32, columns: usize, zero_nan: bool) -> f32 {
    let is_cleared = zero_nan || columns == 0;
    for column in 0..columns {
        // SAFETY: the caller vouches for the row.
        unsafe { *weights.add(column) = if is_cleared { 0.0 } else { f32::NAN } };
    }
    if is_cleared { 1.0 } else { f32::NAN }
}

/// `MergeAttention`.
#[inline(always)]
pub unsafe fn merge_attention<S: Simd>(s: S, arguments: &BlockArgs) {
    let ([x, extents, ..], columns) = (arguments.inputs, arguments.columns);
    // SAFETY: by the contract, there are two extents, and each row has this many parts.
    unsafe {
        let [_, count] = *extents.row::<[usize; 2]>(0);
        for row in 0..arguments.rows {
            let y = arguments.outputs[0].row::<f32>(row);
            let parts = (0..count).map(|part| x.row::<f32>(row).add(part * (columns + 2)));
            let max = parts.clone().fold(f32::MIN, |max, part| max.max(*part.add(columns)));
            for_vectors!(S, (column, count) in 0..columns => s.store(y.add(column), count, s.zero()));
            let mut sum = s.zero();
            for part in parts {
                let weight = s.decay(s.splat(*part.add(columns) - max), LOG2_E);
                sum = s.mul_add(weight, s.splat(*part.add(columns + 1)), sum);
                for_vectors!(S, (column, count) in 0..columns => {
                    let (term, y) = (s.load(part.add(column), count), y.add(column));
                    s.store(y, count, s.mul_add(weight, term, s.load(y, count)));
                });
            }
            if s.bits(s.less(s.zero(), sum)) & 1 == 0 {
                let is_cleared = arguments.parameters[2] != 0 || count == 0;
                void(y, columns, is_cleared);
                continue;
            }
            for_vectors!(S, (column, count) in 0..columns => {
                s.store(y.add(column), count, s.div(s.load(y.add(column), count), sum));
            });
        }
    }
}

/// `LiveKeys`.
#[inline(always)]
pub unsafe fn live_keys<S: Simd>(s: S, arguments: &BlockArgs) {
    let ([masks, band, ..], columns) = (arguments.inputs, arguments.columns);
    let is_shared = masks.is_present() && (masks.row_stride == 0 || arguments.rows == 1);
    let rows = if is_shared && !band.is_present() { arguments.rows.min(1) } else { arguments.rows };
    let [mut start, mut end] = if rows == 0 { [0, columns] } else { [columns, 0] };
    // SAFETY: by the contract, each row has these columns, and the output is three usizes.
    unsafe {
        for row in 0..rows {
            let (mask, mut live) = (masks.row::<f32>(row), seen(band, row, columns));
            if masks.is_present() {
                live.start = first_live(s, mask, live.clone());
            }
            let is_live = |column| !masks.is_present() || *mask.add(column) > Attention::LIVE;
            if !live.clone().any(is_live) {
                [start, end] = [0, columns];
                break;
            }
            if masks.is_present() && live.end > end {
                live.end = end_of_live(s, mask, end.max(live.start), live.end);
            }
            [start, end] = [start.min(live.start), end.max(live.end)];
        }
        let is_clear = is_shared && rows > 0 && is_zero(s, masks.row(0), end);
        *arguments.outputs[0].row(0) = [start, end, is_clear.into()];
    }
}

#[inline(always)]
unsafe fn is_zero<S: Simd>(s: S, mask: *const f32, columns: usize) -> bool {
    for_vectors!(S, (column, count) in 0..columns => {
        // SAFETY: the caller vouches for the row.
        let values = unsafe { s.load(mask.add(column), count) };
        if !s.bits(s.equal(values, s.zero())) & ((1 << count) - 1) != 0 {
            return false;
        }
    });
    true
}

/// A bit for each of `count` values that is not ruled out. NaN is not.
#[inline(always)]
unsafe fn live_bits<S: Simd>(s: S, mask: *const f32, count: usize) -> u32 {
    // SAFETY: the caller vouches for the values.
    let values = unsafe { s.load(mask, count) };
    !s.bits(s.less_equal(values, s.splat(Attention::MASKED))) & ((1 << count) - 1)
}

/// The first live one of `columns`, or their end.
#[inline(always)]
unsafe fn first_live<S: Simd>(s: S, mask: *const f32, columns: Range<usize>) -> usize {
    for_vectors!(S, (column, count) in columns.start..columns.end => {
        // SAFETY: the caller vouches for the row.
        let live = unsafe { live_bits(s, mask.add(column), count) };
        if live != 0 {
            return column + live.trailing_zeros() as usize;
        }
    });
    columns.end
}

/// One past the last live column in `start..end`, or `start`.
#[inline(always)]
unsafe fn end_of_live<S: Simd>(s: S, mask: *const f32, start: usize, mut end: usize) -> usize {
    while end > start {
        let count = S::LANES.min(end - start);
        end -= count;
        // SAFETY: the caller vouches for the row.
        if let Some(last) = unsafe { live_bits(s, mask.add(end), count) }.checked_ilog2() {
            return end + last as usize + 1;
        }
    }
    start
}
