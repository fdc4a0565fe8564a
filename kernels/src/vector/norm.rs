//! Layer norm and RMS norm.
//!
//! A first pass estimates each row's mean. A second sums the differences from that estimate and
//! their squares, which gives the variance and what the estimate missed. Rows go in batches, with
//! one row's statistics in each lane, so they share every division and square root. Strategies
//! differ only in how they sum.

use super::{copy, math};
use crate::abi::{Block, BlockArgs};
use crate::simd::{MAX_LANES, Simd};

/// The rows that are walked side by side, to share loop control and hide latency.
const GROUP: usize = 4;

/// One number for each row of a batch.
type PerRow = [f32; MAX_LANES];

#[inline(always)]
fn spill<S: Simd>(s: S, x: S::Vector) -> PerRow {
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: no vector has more lanes.
    unsafe { s.store(lanes.as_mut_ptr(), S::LANES, x) };
    lanes
}

#[inline(always)]
fn gather<S: Simd>(s: S, lanes: &PerRow) -> S::Vector {
    // SAFETY: no vector has more lanes.
    unsafe { s.load(lanes.as_ptr(), S::LANES) }
}

/// A way to sum rows.
trait Strategy {
    /// A row is measured in pieces of this many elements per lane, to bound the error of a sum.
    const PIECE: usize;

    /// How many rows to take at once, before the limit of one per lane.
    fn batch(columns: usize) -> usize;

    /// `[Σd, Σd²]` with a lane per row, where `d` is `x`, less `centre` if `SHIFTED`.
    unsafe fn sums<S: Simd, const SHIFTED: bool>(
        s: S,
        x: Block,
        shape: (usize, usize),
        centre: S::Vector,
    ) -> [S::Vector; 2];
}

/// Adds `count` lanes of `x − centre`, and their squares, to two sums.
#[inline(always)]
fn tally<S: Simd, const SHIFTED: bool>(
    s: S,
    (sum, squares): (&mut S::Vector, &mut S::Vector),
    x: S::Vector,
    centre: S::Vector,
    count: usize,
) {
    let difference = if SHIFTED { s.keep(count, s.sub(x, centre), s.zero()) } else { x };
    *sum = s.add(*sum, difference);
    *squares = s.mul_add(difference, difference, *squares);
}

struct AlongRow;

impl Strategy for AlongRow {
    const PIECE: usize = 512;

    #[inline(always)]
    fn batch(columns: usize) -> usize {
        // A batch is read three times, so it should stay in L1.
        if columns <= 128 {
            4 * GROUP
        } else if columns <= 256 {
            2 * GROUP
        } else {
            GROUP
        }
    }

    #[inline(always)]
    unsafe fn sums<S: Simd, const SHIFTED: bool>(
        s: S,
        x: Block,
        (rows, columns): (usize, usize),
        centre: S::Vector,
    ) -> [S::Vector; 2] {
        let (centres, mut totals) = (spill(s, centre), [[0.0; MAX_LANES]; 2]);
        for first in (0..rows.min(MAX_LANES)).step_by(GROUP) {
            let group = x.four_rows(first, rows);
            let (mut sums, mut squares) = ([s.zero(); GROUP], [s.zero(); GROUP]);
            for_vectors!(S, (column, count) in 0..columns => unrolled!(for row in 0..GROUP => {
                // SAFETY: the caller vouches for the rows.
                let x = unsafe { s.load(group[row].add(column), count) };
                let centre = s.splat(centres[(first + row) % MAX_LANES]);
                tally::<S, SHIFTED>(s, (&mut sums[row], &mut squares[row]), x, centre, count);
            }));
            totals[0].as_chunks_mut().0[first / GROUP % 4] = s.totals(sums);
            totals[1].as_chunks_mut().0[first / GROUP % 4] = s.totals(squares);
        }
        [gather(s, &totals[0]), gather(s, &totals[1])]
    }
}

struct AcrossRows;

impl Strategy for AcrossRows {
    const PIECE: usize = 64;

    #[inline(always)]
    fn batch(_: usize) -> usize {
        MAX_LANES
    }

    #[inline(always)]
    unsafe fn sums<S: Simd, const SHIFTED: bool>(
        s: S,
        x: Block,
        (rows, columns): (usize, usize),
        centre: S::Vector,
    ) -> [S::Vector; 2] {
        let (mut sum, mut squares) = (s.zero(), s.zero());
        for column in (0..columns).step_by(S::LANES) {
            let (part, count) = (skip_columns(x, column), S::LANES.min(columns - column));
            // SAFETY: the caller vouches for the rows.
            let square = unsafe { copy::load_transposed::<S, f32>(s, part, rows, count) };
            for x in square.into_iter().take(count) {
                tally::<S, SHIFTED>(s, (&mut sum, &mut squares), x, centre, S::LANES);
            }
        }
        [sum, squares]
    }
}

struct Blocked;

impl Strategy for Blocked {
    const PIECE: usize = 256;

    #[inline(always)]
    fn batch(_: usize) -> usize {
        1
    }

    #[inline(always)]
    unsafe fn sums<S: Simd, const SHIFTED: bool>(
        s: S,
        x: Block,
        (_, columns): (usize, usize),
        centre: S::Vector,
    ) -> [S::Vector; 2] {
        let (x, whole) = (x.row::<f32>(0), columns - columns % (4 * S::LANES));
        let (mut sums, mut squares) = ([s.zero(); 4], [s.zero(); 4]);
        // SAFETY: the caller vouches for the row.
        unsafe {
            for column in (0..whole).step_by(4 * S::LANES) {
                unrolled!(for chain in 0..4 => {
                    let x = s.load(x.add(column + chain * S::LANES), S::LANES);
                    tally::<S, SHIFTED>(s, (&mut sums[chain], &mut squares[chain]), x, centre, S::LANES);
                });
            }
            for_vectors!(S, (column, count) in whole..columns => {
                let x = s.load(x.add(column), count);
                tally::<S, SHIFTED>(s, (&mut sums[0], &mut squares[0]), x, centre, count);
            });
        }
        [total_of_chains(s, sums), total_of_chains(s, squares)]
    }
}

#[inline(always)]
fn total_of_chains<S: Simd>(s: S, [a, b, c, d]: [S::Vector; 4]) -> S::Vector {
    s.splat(s.total(s.add(s.add(a, b), s.add(c, d))))
}

#[inline(always)]
fn skip_rows([a, b, c, d]: &[Block; 4], rows: usize) -> [Block; 4] {
    [a.skip_rows(rows), b.skip_rows(rows), c.skip_rows(rows), d.skip_rows(rows)]
}

#[inline(always)]
fn skip_columns(x: Block, columns: usize) -> Block {
    Block { data: x.data.wrapping_add(columns * size_of::<f32>()), ..x }
}

/// A lane per row. The mean is `mean + rest`, as one f32 is too coarse for rows far from 0.
struct Moments<S: Simd> {
    mean: S::Vector,
    rest: S::Vector,
    variance: S::Vector,
}

impl<S: Simd> Moments<S> {
    #[inline(always)]
    unsafe fn of_piece<W: Strategy, const CENTERED: bool>(
        s: S,
        x: Block,
        shape: (usize, usize),
    ) -> Self {
        let count = s.splat(shape.1 as f32);
        // SAFETY: the caller vouches for the rows.
        let [sum, squares] = unsafe { W::sums::<S, false>(s, x, shape, s.zero()) };
        if !CENTERED {
            return Self { mean: s.zero(), rest: s.zero(), variance: s.div(squares, count) };
        }
        let mean = s.div(sum, count);
        // SAFETY: as above.
        let [sum, squares] = unsafe { W::sums::<S, true>(s, x, shape, mean) };
        let rest = s.div(sum, count);
        let variance = s.at_least(s.sub(s.div(squares, count), s.mul(rest, rest)), s.zero());
        // Moving what fits into the mean leaves a constant row with no rest at all.
        let better = s.add(mean, s.select(s.is_nan(rest), s.zero(), rest));
        Self { mean: better, rest: s.sub(rest, s.sub(better, mean)), variance }
    }

    /// Takes in another piece, which is `share` of the two together.
    #[inline(always)]
    fn merge(&mut self, s: S, other: &Self, share: f32) {
        let gap = s.add(s.sub(other.mean, self.mean), s.sub(other.rest, self.rest));
        self.rest = s.scale_add(gap, share, self.rest);
        let own = s.mul(s.scale_add(s.mul(gap, gap), share, self.variance), s.splat(1.0 - share));
        self.variance = s.scale_add(other.variance, share, own);
    }

    #[inline(always)]
    unsafe fn of<W: Strategy, const CENTERED: bool>(
        s: S,
        x: Block,
        (rows, columns): (usize, usize),
    ) -> Self {
        let (mut all, mut done) = (Self { mean: s.zero(), rest: s.zero(), variance: s.zero() }, 0);
        loop {
            let count = (W::PIECE * S::LANES).min(columns - done);
            // SAFETY: the caller vouches for the rows.
            let piece =
                unsafe { Self::of_piece::<W, CENTERED>(s, skip_columns(x, done), (rows, count)) };
            match done {
                0 => all = piece,
                _ => all.merge(s, &piece, count as f32 / (done + count) as f32),
            }
            done += count;
            if done == columns {
                return all;
            }
        }
    }
}

/// Writes `((x − mean) · factor + offset) · weight + bias` for `ROWS` rows of a batch that share
/// their weight and bias.
#[inline(always)]
unsafe fn write_rows<S: Simd, const CENTERED: bool, const ROWS: usize>(
    s: S,
    [x, weight, bias, y]: [Block; 4],
    (first, columns): (usize, usize),
    statistics: &[PerRow; 3],
) {
    let (weights, biases) = (weight.row::<f32>(first), bias.row::<f32>(first));
    let mut splats = [[s.zero(); 3]; ROWS];
    unrolled!(for row in 0..ROWS => unrolled!(for index in 0..3 => {
        splats[row][index] = s.splat(statistics[index][(first + row) % MAX_LANES]);
    }));
    // SAFETY: the caller vouches for the rows of each block that is present.
    unsafe {
        for_vectors!(S, (column, count) in 0..columns => {
            let weight = if weight.is_present() { s.load(weights.add(column), count) } else { s.splat(1.0) };
            let bias = if bias.is_present() { s.load(biases.add(column), count) } else { s.splat(-0.0) };
            unrolled!(for row in 0..ROWS => {
                let [mean, factor, offset] = splats[row];
                let x = s.load(x.row::<f32>(first + row).add(column), count);
                let unit = if CENTERED { s.mul_add(s.sub(x, mean), factor, offset) } else { s.mul(x, factor) };
                s.store(y.row::<f32>(first + row).add(column), count, s.mul_add(unit, weight, bias));
            });
        });
    }
}

#[inline(always)]
unsafe fn add_rows<S: Simd>(s: S, [a, b, sum]: [Block; 3], (rows, columns): (usize, usize)) {
    for row in 0..rows {
        let (a, b, sum) = (a.row::<f32>(row), b.row::<f32>(row), sum.row::<f32>(row));
        // SAFETY: the caller vouches for the rows.
        unsafe {
            for_vectors!(S, (column, count) in 0..columns => {
                let both = s.add(s.load(a.add(column), count), s.load(b.add(column), count));
                s.store(sum.add(column), count, both);
            });
        }
    }
}

#[inline(always)]
unsafe fn norm<S: Simd, W: Strategy, const CENTERED: bool>(s: S, arguments: &BlockArgs) {
    let (columns, epsilon) = (arguments.columns, s.splat(arguments.float(0)));
    let batch = W::batch(columns).min(S::LANES);
    let shares_weights =
        arguments.inputs[2..].iter().all(|block| !block.is_present() || block.row_stride == 0);
    let mut first = 0;
    while first < arguments.rows {
        let rows = batch.min(arguments.rows - first);
        let [mut x, residual, weight, bias] = skip_rows(&arguments.inputs, first);
        let [y, sum, means, factors] = skip_rows(&arguments.outputs, first);
        // SAFETY: by the contract, each block that is present has these rows.
        unsafe {
            if residual.is_present() {
                add_rows(s, [x, residual, sum], (rows, columns));
                x = sum;
            }
            let Moments { mean, rest, variance } =
                Moments::<S>::of::<W, CENTERED>(s, x, (rows, columns));
            let factor = s.div(s.splat(1.0), s.sqrt(s.add(variance, epsilon)));
            let offset = s.mul(math::neg(s, rest), factor);
            let statistics = [spill(s, mean), spill(s, factor), spill(s, offset)];
            let grouped = if shares_weights { rows - rows % GROUP } else { 0 };
            for row in (0..grouped).step_by(GROUP) {
                write_rows::<S, CENTERED, GROUP>(
                    s,
                    [x, weight, bias, y],
                    (row, columns),
                    &statistics,
                );
            }
            for row in grouped..rows {
                write_rows::<S, CENTERED, 1>(s, [x, weight, bias, y], (row, columns), &statistics);
            }
            if means.is_present() {
                let whole = s.select(s.is_nan(rest), mean, s.add(mean, rest));
                write_column(means, rows, spill(s, whole));
            }
            if factors.is_present() {
                write_column(factors, rows, statistics[1]);
            }
        }
        first += rows;
    }
}

#[inline(always)]
unsafe fn write_column(column: Block, rows: usize, values: PerRow) {
    for (row, value) in values.into_iter().enumerate().take(rows) {
        // SAFETY: the caller vouches for the rows.
        unsafe { *column.row(row) = value };
    }
}

macro_rules! strategies {
    ($($name:ident = $strategy:ident;)*) => {$(
        #[doc = concat!("`Norm` by the strategy `", stringify!($strategy), "`.")]
        #[inline(always)]
        pub unsafe fn $name<S: Simd, const CENTERED: bool>(s: S, arguments: &BlockArgs) {
            // SAFETY: the contract is the same.
            unsafe { norm::<S, $strategy, CENTERED>(s, arguments) }
        }
    )*};
}

strategies! {
    along_row = AlongRow;
    across_rows = AcrossRows;
    blocked = Blocked;
}
