//! Softmax, and the parts of attention around it.

use std::f32::consts::LOG2_E;

use super::math;
use super::reduce::{self, BATCH};
use crate::abi::BlockArgs;
use crate::simd::Simd;

/// The greatest `term(column, count)` in a row. It may overlook a NaN, which the sum then finds.
#[inline(always)]
fn max_of<S: Simd>(s: S, columns: usize, term: impl Fn(usize, usize) -> S::Vector) -> f32 {
    let least = s.splat(f32::NEG_INFINITY);
    s.greatest(reduce::fold::<S>(
        columns,
        least,
        #[inline(always)]
        |column, count| s.keep(count, term(column, count), least),
        #[inline(always)]
        |a, b| s.at_least(a, b),
    ))
}

#[inline(always)]
unsafe fn row_max<S: Simd>(s: S, x: *const f32, columns: usize) -> f32 {
    max_of(
        s,
        columns,
        #[inline(always)]
        // SAFETY: the caller vouches for the row.
        |column, count| unsafe { s.load(x.add(column), count) },
    )
}

/// Writes `y = 2^((x − max) · rate)`, and returns its sum.
#[inline(always)]
unsafe fn exponentiate<S: Simd>(
    s: S,
    (x, y): (*const f32, *mut f32),
    columns: usize,
    max: f32,
    rate: f32,
) -> f32 {
    reduce::total(
        s,
        columns,
        #[inline(always)]
        // SAFETY: the caller vouches for both rows.
        |column, count| unsafe {
            let below = s.sub(s.load(x.add(column), count), s.splat(max));
            let weight = s.decay(s.keep(count, below, s.zero()), rate);
            s.store(y.add(column), count, weight);
            s.keep(count, weight, s.zero())
        },
    )
}

/// `Softmax`. A result below the least normal number may be 0.
#[inline(always)]
pub unsafe fn softmax<S: Simd>(s: S, arguments: &BlockArgs) {
    let (x, y, columns) = (arguments.inputs[0], arguments.outputs[0], arguments.columns);
    let mut numbers = [0.0; BATCH];
    for batch in reduce::batches(arguments) {
        // SAFETY: by the contract, both blocks have these rows and columns.
        unsafe {
            for (row, max) in batch.clone().zip(&mut numbers) {
                *max = row_max(s, x.row(row), columns);
            }
            for (row, number) in batch.clone().zip(&mut numbers) {
                *number = 1.0 / exponentiate(s, (x.row(row), y.row(row)), columns, *number, LOG2_E);
            }
            for (row, &factor) in batch.zip(&numbers) {
                for_vectors!(S, (column, count) in 0..columns => {
                    let y = y.row::<f32>(row).add(column);
                    s.store(y, count, s.mul(s.load(y, count), s.splat(factor)));
                });
            }
        }
    }
}

/// `LogSoftmax`. The exponentials pass through `y`, and only their sum is kept.
#[inline(always)]
pub unsafe fn log_softmax<S: Simd>(s: S, arguments: &BlockArgs) {
    let (x, y, columns) = (arguments.inputs[0], arguments.outputs[0], arguments.columns);
    let (mut maxima, mut logarithms) = ([0.0; BATCH], [1.0; BATCH]);
    for batch in reduce::batches(arguments) {
        // SAFETY: by the contract, both blocks have these rows and columns. `BATCH` is a whole
        // number of vectors.
        unsafe {
            for (row, max) in batch.clone().zip(&mut maxima) {
                *max = row_max(s, x.row(row), columns);
            }
            for ((row, &max), sum) in batch.clone().zip(&maxima).zip(&mut logarithms) {
                *sum = exponentiate(s, (x.row(row), y.row(row)), columns, max, LOG2_E);
            }
            for sums in logarithms.chunks_exact_mut(S::LANES).map(<[f32]>::as_mut_ptr) {
                s.store(sums, S::LANES, math::log(s, s.load(sums, S::LANES)));
            }
            for ((row, &max), &logarithm) in batch.zip(&maxima).zip(&logarithms) {
                for_vectors!(S, (column, count) in 0..columns => {
                    let shifted = s.sub(s.load(x.row::<f32>(row).add(column), count), s.splat(max));
                    s.store(y.row::<f32>(row).add(column), count, s.sub(shifted, s.splat(logarithm)));
                });
            }
        }
    }
}

/// Scales and masks a row of attention scores in place, and returns their maximum.
#[inline(always)]
unsafe fn adjust_scores<S: Simd>(s: S, arguments: &BlockArgs, row: usize) -> f32 {
    let (scores, masks) = (arguments.outputs[0].row::<f32>(row), arguments.inputs[1]);
    let (scale, mask_replaces) = (s.splat(arguments.float(0)), arguments.parameters[1] != 0);
    max_of(
        s,
        arguments.columns,
        #[inline(always)]
        // SAFETY: by the contract, the scores and any mask have these columns.
        |column, count| unsafe {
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

/// `AttentionWeights`.
#[inline(always)]
pub unsafe fn attention_weights<S: Simd>(s: S, arguments: &BlockArgs) {
    let ([weights, factors, ..], columns) = (arguments.outputs, arguments.columns);
    let (scale, zero_nan) = (arguments.float(0), arguments.parameters[2] != 0);
    // Such a scale keeps the scores' order and overflows none, so it can join the exponent's rate.
    let defers_scale = !arguments.inputs[1].is_present() && (1e-6..=1.0).contains(&scale);
    let rate = if defers_scale { scale * LOG2_E } else { LOG2_E };
    let mut maxima = [0.0; BATCH];
    for batch in reduce::batches(arguments) {
        // SAFETY: by the contract, each row has these columns and a place for its factor.
        unsafe {
            for (row, max) in batch.clone().zip(&mut maxima) {
                *max = match defers_scale {
                    true => row_max(s, weights.row(row), columns),
                    false => adjust_scores(s, arguments, row),
                };
            }
            for (row, &max) in batch.zip(&maxima) {
                let scores = weights.row::<f32>(row);
                let sum = exponentiate(s, (scores, scores), columns, max, rate);
                *factors.row(row) =
                    if sum > 0.0 { 1.0 / sum } else { void(scores, columns, zero_nan) };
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

/// `LiveKeys`.
#[inline(always)]
pub unsafe fn live_keys<S: Simd>(s: S, arguments: &BlockArgs) {
    let (masks, columns) = (arguments.inputs[0], arguments.columns);
    let rows = if masks.row_stride == 0 { arguments.rows.min(1) } else { arguments.rows };
    let mut range = if rows == 0 { [0, columns] } else { [columns, 0] };
    for row in 0..rows {
        let mask = masks.row::<f32>(row);
        // SAFETY: by the contract, the row has these columns.
        unsafe {
            let start = first_live(s, mask, columns);
            if !(start..columns).any(|column| *mask.add(column) > -1e30) {
                range = [0, columns];
                break;
            }
            range = [range[0].min(start), end_of_live(s, mask, range[1], columns)];
        }
    }
    // SAFETY: by the contract, the output is two usizes.
    unsafe { *arguments.outputs[0].row(0) = range };
}

/// A bit for each of `count` values that is not ruled out. NaN is not.
#[inline(always)]
unsafe fn live_bits<S: Simd>(s: S, mask: *const f32, count: usize) -> u32 {
    // SAFETY: the caller vouches for the values.
    let values = unsafe { s.load(mask, count) };
    !s.bits(s.less_equal(values, s.splat(-1e38))) & ((1 << count) - 1)
}

/// The first live column, or `columns`.
#[inline(always)]
unsafe fn first_live<S: Simd>(s: S, mask: *const f32, columns: usize) -> usize {
    for_vectors!(S, (column, count) in 0..columns => {
        // SAFETY: the caller vouches for the row.
        let live = unsafe { live_bits(s, mask.add(column), count) };
        if live != 0 {
            return column + live.trailing_zeros() as usize;
        }
    });
    columns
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
