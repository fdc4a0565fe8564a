//! Reductions along rows of f32.

use std::ops::Range;

use super::math;
use crate::abi::BlockArgs;
use crate::simd::Simd;

/// Combines `term(column, count)` for each vector of a row, in four chains to hide the latency.
/// Lanes past the row's end must be neutral in a term.
#[inline(always)]
pub fn fold<S: Simd>(
    columns: usize,
    neutral: S::Vector,
    term: impl Fn(usize, usize) -> S::Vector,
    combine: impl Fn(S::Vector, S::Vector) -> S::Vector,
) -> S::Vector {
    let (mut all, mut start) = (neutral, 0);
    if columns >= 4 * S::LANES {
        let mut chains = [neutral; 4];
        while start + 4 * S::LANES <= columns {
            unrolled!(for chain in 0..4 => {
                chains[chain] = combine(chains[chain], term(start + chain * S::LANES, S::LANES));
            });
            start += 4 * S::LANES;
        }
        all = combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
    }
    for_vectors!(S, (column, count) in start..columns => all = combine(all, term(column, count)));
    all
}

/// The sum of `term(column, count)` over a row, of which lanes past the end must be 0.
#[inline(always)]
pub fn total<S: Simd>(s: S, columns: usize, term: impl Fn(usize, usize) -> S::Vector) -> f32 {
    // Short f32 sums feed one in f64, so the error does not grow with the row.
    let chunk = 256 * S::LANES;
    let (mut all, mut start) = (0.0, 0);
    loop {
        let sum = s.total(fold::<S>(
            chunk.min(columns - start),
            s.zero(),
            #[inline(always)]
            |column, count| term(start + column, count),
            #[inline(always)]
            |a, b| s.add(a, b),
        ));
        if columns <= chunk {
            return sum;
        }
        (all, start) = (all + f64::from(sum), start + chunk);
        if start >= columns {
            return all as f32;
        }
    }
}

/// The most rows in a batch.
pub const BATCH: usize = 16;

/// Cuts rows of f32 into batches that fit L1.
///
/// What follows a reduction has to wait for it. Reducing all of a batch first gives the CPU other
/// work in the meantime, which matters for short rows.
#[inline(always)]
pub fn batches(arguments: &BlockArgs) -> impl Iterator<Item = Range<usize>> {
    let (rows, size) =
        (arguments.rows, (4096 >> arguments.columns.max(1).ilog2().min(12)).min(BATCH));
    std::iter::successors(Some(0), move |first| Some(first + size))
        .take_while(move |&first| first < rows)
        .map(move |first| first..rows.min(first + size))
}

/// The greatest lane, or NaN if there is one.
#[inline(always)]
pub fn greatest_or_nan<S: Simd>(s: S, x: S::Vector) -> f32 {
    if s.bits(s.is_nan(x)) == 0 { s.greatest(x) } else { f32::NAN }
}

/// `Reduce` by `Sum`.
#[inline(always)]
pub unsafe fn sum<S: Simd>(s: S, arguments: &BlockArgs) {
    for row in 0..arguments.rows {
        let x = arguments.inputs[0].row::<f32>(row);
        // SAFETY: by the contract, the row has these columns and a place for its result.
        unsafe {
            *arguments.outputs[0].row(row) = total(
                s,
                arguments.columns,
                #[inline(always)]
                |column, count| s.load(x.add(column), count),
            );
        }
    }
}

/// The greatest of a row, or the least as the negated greatest of the negated row.
#[inline(always)]
unsafe fn row_extreme<S: Simd, const MAX: bool>(s: S, x: *const f32, columns: usize) -> f32 {
    let least = s.splat(f32::NEG_INFINITY);
    let lanes = fold::<S>(
        columns,
        least,
        #[inline(always)]
        |column, count| {
            // SAFETY: the caller vouches for the row.
            let x = unsafe { s.load(x.add(column), count) };
            s.keep(count, if MAX { x } else { math::neg(s, x) }, least)
        },
        #[inline(always)]
        |a, b| s.max(a, b),
    );
    let greatest = greatest_or_nan(s, lanes);
    if MAX { greatest } else { -greatest }
}

/// `Reduce` by `Max` or `Min`.
#[inline(always)]
pub unsafe fn extreme<S: Simd, const MAX: bool>(s: S, arguments: &BlockArgs) {
    let (x, y, columns) = (arguments.inputs[0], arguments.outputs[0], arguments.columns);
    for row in 0..arguments.rows {
        // SAFETY: by the contract, the row has these columns and a place for its result.
        unsafe { *y.row(row) = row_extreme::<S, MAX>(s, x.row(row), columns) };
    }
}

/// `Reduce` by `ArgMax` or `ArgMin`.
#[inline(always)]
pub unsafe fn position<S: Simd, const MAX: bool>(s: S, arguments: &BlockArgs) {
    let (x, y, columns) = (arguments.inputs[0], arguments.outputs[0], arguments.columns);
    for row in 0..arguments.rows {
        // SAFETY: by the contract, the row has these columns and a place for its result.
        unsafe {
            let best = row_extreme::<S, MAX>(s, x.row(row), columns);
            *y.row(row) = first_of(s, x.row(row), columns, best) as i64;
        }
    }
}

/// The first column that is `wanted` or NaN, and 0 if there is none.
#[inline(always)]
unsafe fn first_of<S: Simd>(s: S, x: *const f32, columns: usize, wanted: f32) -> usize {
    for_vectors!(S, (column, count) in 0..columns => {
        // SAFETY: the caller vouches for the row.
        let x = unsafe { s.load(x.add(column), count) };
        let found = (s.bits(s.equal(x, s.splat(wanted))) | s.bits(s.is_nan(x))) & ((1 << count) - 1);
        if found != 0 {
            return column + found.trailing_zeros() as usize;
        }
    });
    0
}
