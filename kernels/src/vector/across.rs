//! Reductions with a row in each lane, for rows that lie side by side in memory.

use super::math;
use crate::abi::{Block, BlockArgs};
use crate::simd::{MAX_LANES, Simd};

/// A reduction of each lane on its own, with two vectors of state.
pub trait LaneFold {
    /// The first vector before any element. The second is 0.
    const START: f32;
    /// Whether the outcome is an i32 position, and not an f32.
    const IS_POSITION: bool = false;

    /// The state after the elements of `column`.
    fn next<S: Simd>(s: S, state: [S::Vector; 2], x: S::Vector, column: usize) -> [S::Vector; 2];
    /// What the state comes to.
    fn outcome<S: Simd>(s: S, state: [S::Vector; 2]) -> S::Vector;
}

/// `Sum`. Short sums feed a second one, so the error grows slowly with the row.
pub struct Sum;

impl LaneFold for Sum {
    const START: f32 = 0.0;

    #[inline(always)]
    fn next<S: Simd>(s: S, state: [S::Vector; 2], x: S::Vector, column: usize) -> [S::Vector; 2] {
        const CHUNK: usize = 128;
        let [chunk, earlier] = state;
        match column % CHUNK {
            0 => [x, s.add(earlier, chunk)],
            _ => [s.add(chunk, x), earlier],
        }
    }

    #[inline(always)]
    fn outcome<S: Simd>(s: S, [chunk, earlier]: [S::Vector; 2]) -> S::Vector {
        s.add(earlier, chunk)
    }
}

/// `Max` or `Min`.
pub struct LaneExtreme<const MAX: bool>;

impl<const MAX: bool> LaneFold for LaneExtreme<MAX> {
    const START: f32 = if MAX { f32::NEG_INFINITY } else { f32::INFINITY };

    #[inline(always)]
    fn next<S: Simd>(
        s: S,
        [best, unused]: [S::Vector; 2],
        x: S::Vector,
        _: usize,
    ) -> [S::Vector; 2] {
        [if MAX { s.max(best, x) } else { s.min(best, x) }, unused]
    }

    #[inline(always)]
    fn outcome<S: Simd>(_: S, [best, _]: [S::Vector; 2]) -> S::Vector {
        best
    }
}

/// `ArgMax`, or `ArgMin` as that of the negated row.
pub struct LanePosition<const MAX: bool>;

impl<const MAX: bool> LaneFold for LanePosition<MAX> {
    const START: f32 = f32::NEG_INFINITY;
    const IS_POSITION: bool = true;

    #[inline(always)]
    fn next<S: Simd>(
        s: S,
        [best, at]: [S::Vector; 2],
        x: S::Vector,
        column: usize,
    ) -> [S::Vector; 2] {
        let x = if MAX { x } else { math::neg(s, x) };
        let moved = s.select(s.less_equal(x, best), at, s.int_splat(column as i32));
        [s.max(best, x), s.select(s.is_nan(best), at, moved)]
    }

    #[inline(always)]
    fn outcome<S: Simd>(_: S, [_, at]: [S::Vector; 2]) -> S::Vector {
        at
    }
}

/// `ReduceAcross`.
#[inline(always)]
pub unsafe fn reduce<S: Simd, F: LaneFold>(s: S, arguments: &BlockArgs) {
    const SIDE_BY_SIDE: usize = 4;
    let &BlockArgs { rows, columns, inputs: [x, ..], outputs: [y, ..], .. } = arguments;
    let (wide, from) = (SIDE_BY_SIDE * S::LANES, |row| [x.skip_rows(row), y.skip_rows(row)]);
    // SAFETY: by the contract, both blocks have these rows.
    unsafe {
        for row in (0..rows - rows % wide).step_by(wide) {
            reduce_vectors::<S, F, SIDE_BY_SIDE>(s, from(row), S::LANES, columns);
        }
        for_vectors!(S, (row, count) in rows - rows % wide..rows => {
            reduce_vectors::<S, F, 1>(s, from(row), count, columns);
        });
    }
}

/// Reduces `VECTORS` runs of `count` rows, which start a vector apart.
#[inline(always)]
unsafe fn reduce_vectors<S: Simd, F: LaneFold, const VECTORS: usize>(
    s: S,
    [x, y]: [Block; 2],
    count: usize,
    columns: usize,
) {
    let mut states = [[s.splat(F::START), s.zero()]; VECTORS];
    // SAFETY: the caller vouches for the rows, and `lanes` holds a vector.
    unsafe {
        for column in 0..columns {
            unrolled!(for vector in 0..VECTORS => {
                let x = s.load(x.at::<f32>(0, column).add(vector * S::LANES), count);
                states[vector] = F::next(s, states[vector], x, column);
            });
        }
        unrolled!(for vector in 0..VECTORS => {
            let (y, mut lanes) = (y.skip_rows(vector * S::LANES), [0_u32; MAX_LANES]);
            s.store(lanes.as_mut_ptr(), S::LANES, F::outcome(s, states[vector]));
            for (row, &bits) in lanes.iter().enumerate().take(count) {
                if F::IS_POSITION { *y.row(row) = u64::from(bits) } else { *y.row(row) = bits }
            }
        });
    }
}
