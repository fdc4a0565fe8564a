//! Softmax.

use std::f32::consts::LOG2_E;

use super::math;
use super::reduce::{self, BATCH};
use crate::abi::BlockArgs;
use crate::simd::Simd;

/// The greatest `term(column, count)` in a row. It may overlook a NaN, which the sum then finds.
#[inline(always)]
pub(super) fn max_of<S: Simd>(
    s: S,
    columns: usize,
    term: impl Fn(usize, usize) -> S::Vector,
) -> f32 {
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
pub(super) unsafe fn row_max<S: Simd>(s: S, x: *const f32, columns: usize) -> f32 {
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
pub(super) unsafe fn exponentiate<S: Simd>(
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

/// `LogSoftmax`.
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
                let x = x.row::<f32>(row);
                *sum = reduce::total(
                    s,
                    columns,
                    #[inline(always)]
                    |column, count| {
                        let below = s.sub(s.load(x.add(column), count), s.splat(max));
                        s.keep(count, s.decay(s.keep(count, below, s.zero()), LOG2_E), s.zero())
                    },
                );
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
