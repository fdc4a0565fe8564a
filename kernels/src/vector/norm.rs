//! Layer norm and RMS norm.
//!
//! A first pass estimates each row's mean. A second sums the differences from that estimate and
//! their squares, which gives the variance and what the estimate missed. Rows go in batches that
//! fit L1, with one row's statistics in each lane, so they share every division and square root.
//! Strategies differ only in how they sum.
//!
//! Each pass is a function of its own: inlined together, they run out of address registers.

use std::ops::Range;

use super::{copy, math};
use crate::abi::{Block, BlockArgs};
use crate::simd::{MAX_LANES, Simd};

/// The most rows in a batch.
const BATCH: usize = 64;
/// The most elements in a batch of more than one group.
const BATCH_ELEMENTS: usize = 6 << 10;
/// The rows that are walked side by side, to share loop control and hide latency.
const GROUP: usize = 4;

/// One number for each row of a batch.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct PerRow([f32; BATCH]);

impl PerRow {
    const ZEROS: Self = Self([0.0; BATCH]);

    /// The numbers of the rows from `first` on, which is a multiple of the lanes.
    #[inline(always)]
    fn get<S: Simd>(&self, s: S, first: usize) -> S::Vector {
        // SAFETY: the slice has that many.
        unsafe { s.load(self.0[first % BATCH..][..S::LANES].as_ptr(), S::LANES) }
    }

    #[inline(always)]
    fn set<S: Simd>(&mut self, s: S, first: usize, x: S::Vector) {
        // SAFETY: the slice has that many.
        unsafe { s.store(self.0[first % BATCH..][..S::LANES].as_mut_ptr(), S::LANES, x) }
    }

    #[inline(always)]
    fn splat<S: Simd>(&self, s: S, row: usize) -> S::Vector {
        s.splat(self.0[row % BATCH])
    }
}

/// Some rows of f32.
#[derive(Clone, Copy)]
struct RowBlock {
    block: Block,
    rows: usize,
    columns: usize,
}

impl RowBlock {
    #[inline(always)]
    fn cut(self, columns: Range<usize>) -> Self {
        let data = self.block.data.wrapping_add(columns.start * size_of::<f32>());
        Self { block: Block { data, ..self.block }, rows: self.rows, columns: columns.len() }
    }
}

/// A pass that needs only `Σx`.
const MEAN: u8 = 0;
/// A pass that needs only `Σx²`.
const POWER: u8 = 1;
/// A pass that needs `Σd` and `Σd²`, where `d` is `x` less its row's centre.
const SPREAD: u8 = 2;

/// What a pass reads and writes.
struct Sums {
    centres: PerRow,
    plain: PerRow,
    squares: PerRow,
}

/// Adds `count` lanes of `x` to a plain sum and a sum of squares.
#[inline(always)]
fn tally<S: Simd, const PASS: u8>(
    s: S,
    (plain, squares): (&mut S::Vector, &mut S::Vector),
    x: S::Vector,
    centre: S::Vector,
    count: usize,
) {
    let term = if PASS == SPREAD { s.keep(count, s.sub(x, centre), s.zero()) } else { x };
    if PASS != POWER {
        *plain = s.add(*plain, term);
    }
    if PASS != MEAN {
        *squares = s.mul_add(term, term, *squares);
    }
}

/// A way to sum rows.
trait Strategy {
    /// A row is measured in chunks of this many elements per lane, to bound the error of a sum.
    const CHUNK: usize;

    /// How many rows to take at once.
    #[inline(always)]
    fn batch(columns: usize) -> usize {
        (BATCH_ELEMENTS / columns.max(1)).clamp(GROUP, BATCH) / GROUP * GROUP
    }

    /// Makes one pass over a batch.
    unsafe fn sum<S: Simd, const PASS: u8>(s: S, x: RowBlock, sums: &mut Sums);
}

struct AlongRow;

impl AlongRow {
    #[inline(always)]
    unsafe fn totals<S: Simd, const PASS: u8, const ROWS: usize>(
        s: S,
        x: RowBlock,
        first: usize,
        centres: &PerRow,
    ) -> [[f32; GROUP]; 2] {
        let (mut plain, mut squares) = ([s.zero(); GROUP], [s.zero(); GROUP]);
        let group = Block { data: x.block.row(first), ..x.block };
        for_vectors!(S, (column, count) in 0..x.columns => unrolled!(for row in 0..ROWS => {
            // SAFETY: the caller vouches for the rows.
            let x = unsafe { s.load(group.row::<f32>(row).add(column), count) };
            let centre = centres.splat(s, first + row);
            tally::<S, PASS>(s, (&mut plain[row], &mut squares[row]), x, centre, count);
        }));
        [s.totals(plain), s.totals(squares)]
    }
}

impl Strategy for AlongRow {
    const CHUNK: usize = 512;

    #[inline(always)]
    unsafe fn sum<S: Simd, const PASS: u8>(s: S, x: RowBlock, sums: &mut Sums) {
        let (plain, squares) = (sums.plain.0.as_chunks_mut(), sums.squares.0.as_chunks_mut());
        for (group, totals) in plain.0.iter_mut().zip(squares.0).take(x.rows / GROUP).enumerate() {
            // SAFETY: the caller vouches for the rows.
            [*totals.0, *totals.1] =
                unsafe { Self::totals::<S, PASS, GROUP>(s, x, group * GROUP, &sums.centres) };
        }
        for row in x.rows / GROUP * GROUP..x.rows.min(BATCH) {
            // SAFETY: as above.
            let [plain, squares] = unsafe { Self::totals::<S, PASS, 1>(s, x, row, &sums.centres) };
            (sums.plain.0[row], sums.squares.0[row]) = (plain[0], squares[0]);
        }
    }
}

struct AcrossRows;

impl Strategy for AcrossRows {
    const CHUNK: usize = 64;

    #[inline(always)]
    fn batch(columns: usize) -> usize {
        AlongRow::batch(columns).next_multiple_of(MAX_LANES)
    }

    #[inline(always)]
    unsafe fn sum<S: Simd, const PASS: u8>(s: S, x: RowBlock, sums: &mut Sums) {
        for first in (0..x.rows).step_by(S::LANES) {
            let (rows, centre) = (S::LANES.min(x.rows - first), sums.centres.get(s, first));
            let (mut plain, mut squares) = (s.zero(), s.zero());
            for column in (0..x.columns).step_by(S::LANES) {
                let part = x.cut(column..x.columns).block.skip_rows(first);
                let count = S::LANES.min(x.columns - column);
                // SAFETY: the caller vouches for the rows.
                let square = unsafe { copy::load_transposed::<S, f32>(s, part, rows, count) };
                for x in square.into_iter().take(count) {
                    tally::<S, PASS>(s, (&mut plain, &mut squares), x, centre, S::LANES);
                }
            }
            sums.plain.set(s, first, plain);
            sums.squares.set(s, first, squares);
        }
    }
}

struct Blocked;

impl Strategy for Blocked {
    const CHUNK: usize = 256;

    #[inline(always)]
    fn batch(_: usize) -> usize {
        1
    }

    #[inline(always)]
    unsafe fn sum<S: Simd, const PASS: u8>(s: S, x: RowBlock, sums: &mut Sums) {
        let (row, centre) = (x.block.row::<f32>(0), sums.centres.splat(s, 0));
        let whole = x.columns - x.columns % (4 * S::LANES);
        let (mut plain, mut squares) = ([s.zero(); 4], [s.zero(); 4]);
        // SAFETY: the caller vouches for the row.
        unsafe {
            for column in (0..whole).step_by(4 * S::LANES) {
                unrolled!(for chain in 0..4 => {
                    let x = s.load(row.add(column + chain * S::LANES), S::LANES);
                    tally::<S, PASS>(s, (&mut plain[chain], &mut squares[chain]), x, centre, S::LANES);
                });
            }
            for_vectors!(S, (column, count) in whole..x.columns => {
                let x = s.load(row.add(column), count);
                tally::<S, PASS>(s, (&mut plain[0], &mut squares[0]), x, centre, count);
            });
        }
        for (sum, [a, b, c, d]) in [(&mut sums.plain, plain), (&mut sums.squares, squares)] {
            sum.set(s, 0, s.splat(s.total(s.add(s.add(a, b), s.add(c, d)))));
        }
    }
}

#[inline(always)]
unsafe fn pass<S: Simd, W: Strategy, const PASS: u8>(s: S, x: &RowBlock, sums: &mut Sums) {
    s.enabled(
        #[inline(always)]
        // SAFETY: the caller vouches for the rows.
        move || unsafe { W::sum::<S, PASS>(s, *x, sums) },
    );
}

/// The mean is `mean + rest`, as one f32 is too coarse for rows that lie far from 0.
struct Moments {
    mean: PerRow,
    rest: PerRow,
    /// The variance, until it gives way to the inverse deviation.
    spread: PerRow,
}

impl Moments {
    /// Takes in one more chunk of a batch, after `before` columns.
    #[inline(always)]
    unsafe fn absorb<S: Simd, W: Strategy, const CENTERED: bool>(
        &mut self,
        s: S,
        x: RowBlock,
        before: usize,
        sums: &mut Sums,
    ) {
        let count = s.splat(x.columns as f32);
        // SAFETY: the caller vouches for the rows.
        unsafe {
            if CENTERED {
                pass::<S, W, MEAN>(s, &x, sums);
                for row in (0..x.rows).step_by(S::LANES) {
                    let mean = s.mul(sums.plain.get(s, row), s.div(s.splat(1.0), count));
                    sums.centres.set(s, row, mean);
                }
                pass::<S, W, SPREAD>(s, &x, sums);
            } else {
                pass::<S, W, POWER>(s, &x, sums);
            }
        }
        for row in (0..x.rows).step_by(S::LANES) {
            let (mut mean, mut rest) = (s.zero(), s.zero());
            let mut variance = s.div(sums.squares.get(s, row), count);
            if CENTERED {
                let (centre, miss) =
                    (sums.centres.get(s, row), s.div(sums.plain.get(s, row), count));
                variance = s.at_least(s.sub(variance, s.mul(miss, miss)), s.zero());
                // Moving what fits into the mean leaves a constant row with no rest at all.
                mean = s.add(centre, s.select(s.is_nan(miss), s.zero(), miss));
                rest = s.sub(miss, s.sub(mean, centre));
            }
            if before > 0 {
                let share = x.columns as f32 / (before + x.columns) as f32;
                let (old_mean, old_rest) = (self.mean.get(s, row), self.rest.get(s, row));
                let gap = s.add(s.sub(mean, old_mean), s.sub(rest, old_rest));
                let old = s.scale_add(s.mul(gap, gap), share, self.spread.get(s, row));
                variance = s.scale_add(variance, share, s.mul(old, s.splat(1.0 - share)));
                // Where either mean is not finite, the whole row's is their sum.
                mean = s.select(s.is_nan(gap), s.add(old_mean, mean), old_mean);
                rest = s.scale_add(gap, share, old_rest);
            }
            self.mean.set(s, row, mean);
            self.rest.set(s, row, rest);
            self.spread.set(s, row, variance);
        }
    }
}

/// What the last pass needs. The weight and bias are read through their column strides.
struct Output<'a> {
    x: RowBlock,
    weight: Block,
    bias: Block,
    y: Block,
    moments: &'a Moments,
}

impl Output<'_> {
    #[inline(always)]
    unsafe fn write<S: Simd, const CENTERED: bool>(&self, s: S) {
        s.enabled(
            #[inline(always)]
            move || {
                let shares_weights = self.weight.row_stride == 0 && self.bias.row_stride == 0;
                let groups = if shares_weights { self.x.rows / GROUP } else { 0 };
                // SAFETY: the caller vouches for the blocks.
                unsafe {
                    for group in 0..groups {
                        self.write_rows::<S, CENTERED, GROUP>(s, group * GROUP);
                    }
                    for row in groups * GROUP..self.x.rows {
                        self.write_rows::<S, CENTERED, 1>(s, row);
                    }
                }
            },
        );
    }

    /// Writes `ROWS` rows that share their weight and bias.
    #[inline(always)]
    unsafe fn write_rows<S: Simd, const CENTERED: bool, const ROWS: usize>(
        &self,
        s: S,
        first: usize,
    ) {
        let &Self { x: RowBlock { block: x, columns, .. }, weight, bias, y, moments } = self;
        let mut rows = [(x.row::<f32>(0), y.row::<f32>(0), [s.zero(); 3]); ROWS];
        for (row, prepared) in (first..).zip(&mut rows) {
            let (mean, factor) = (moments.mean.splat(s, row), moments.spread.splat(s, row));
            let offset = s.mul(math::neg(s, moments.rest.splat(s, row)), factor);
            *prepared = (x.row(row), y.row(row), [mean, factor, offset]);
        }
        // SAFETY: the caller vouches for the blocks.
        unsafe {
            for_vectors!(S, (column, count) in 0..columns => {
                let weight = s.load(weight.at::<f32>(first, column), count);
                let bias = s.load(bias.at::<f32>(first, column), count);
                unrolled!(for row in 0..ROWS => {
                    let (x, y, [mean, factor, offset]) = rows[row];
                    let x = s.load(x.add(column), count);
                    let unit = match CENTERED {
                        true => s.mul_add(s.sub(x, mean), factor, offset),
                        false => s.mul(x, factor),
                    };
                    s.store(y.add(column), count, s.mul_add(unit, weight, bias));
                });
            });
        }
    }
}

/// The rows of a block from `first` on or, if it is absent, one vector for every position.
#[inline(always)]
fn or_neutral(block: Block, first: usize, neutral: &'static [f32; MAX_LANES]) -> Block {
    match block.is_present() {
        true => Block { data: block.row(first), column_stride: 4, ..block },
        false => Block { data: neutral.as_ptr().cast_mut().cast(), ..Block::ABSENT },
    }
}

#[inline(always)]
unsafe fn add_rows<S: Simd>(s: S, x: RowBlock, residual: Block, sum: Block) {
    for row in 0..x.rows {
        let (a, b, sum) = (x.block.row::<f32>(row), residual.row::<f32>(row), sum.row::<f32>(row));
        // SAFETY: the caller vouches for the rows.
        unsafe {
            for_vectors!(S, (column, count) in 0..x.columns => {
                let both = s.add(s.load(a.add(column), count), s.load(b.add(column), count));
                s.store(sum.add(column), count, both);
            });
        }
    }
}

#[inline(never)]
unsafe fn write_statistics(moments: &Moments, rows: Range<usize>, means: Block, factors: Block) {
    for (index, row) in (0..BATCH).zip(rows) {
        let (mean, rest) = (moments.mean.0[index], moments.rest.0[index]);
        // SAFETY: the caller vouches for each column that is present.
        unsafe {
            if means.is_present() {
                *means.row(row) = if mean.is_finite() { mean + rest } else { mean };
            }
            if factors.is_present() {
                *factors.row(row) = moments.spread.0[index];
            }
        }
    }
}

#[inline(always)]
unsafe fn norm<S: Simd, W: Strategy, const CENTERED: bool>(s: S, arguments: &BlockArgs) {
    let ([x, residual, weight, bias], [y, sum, means, factors]) =
        (&arguments.inputs, &arguments.outputs);
    let (columns, epsilon, zeros) = (arguments.columns, s.splat(arguments.float(0)), PerRow::ZEROS);
    let (batch, chunk) = (W::batch(columns), W::CHUNK * S::LANES);
    let mut sums = Sums { centres: zeros, plain: zeros, squares: zeros };
    let mut moments = Moments { mean: zeros, rest: zeros, spread: zeros };
    let mut first = 0;
    while first < arguments.rows {
        let rows = batch.min(arguments.rows - first);
        let mut x = RowBlock { block: x.skip_rows(first), rows, columns };
        // SAFETY: by the contract, each block that is present has these rows.
        unsafe {
            if residual.is_present() {
                add_rows(s, x, residual.skip_rows(first), sum.skip_rows(first));
                x.block = sum.skip_rows(first);
            }
            for start in (0..columns.max(1)).step_by(chunk) {
                let part = x.cut(start..columns.min(start + chunk));
                moments.absorb::<S, W, CENTERED>(s, part, start, &mut sums);
            }
            for row in (0..rows).step_by(S::LANES) {
                let deviation = s.sqrt(s.add(moments.spread.get(s, row), epsilon));
                moments.spread.set(s, row, s.div(s.splat(1.0), deviation));
            }
            let weight = or_neutral(*weight, first, &[1.0; MAX_LANES]);
            let bias = or_neutral(*bias, first, &[-0.0; MAX_LANES]);
            Output { x, weight, bias, y: y.skip_rows(first), moments: &moments }
                .write::<S, CENTERED>(s);
            if means.is_present() || factors.is_present() {
                write_statistics(&moments, first..first + rows, *means, *factors);
            }
        }
        first += rows;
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
