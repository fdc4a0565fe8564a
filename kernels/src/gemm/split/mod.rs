//! Exact int8 by an instruction that saturates where two large products meet.
//!
//! The weights are the unsigned operand, so any of them is safe beside two activations whose sum is
//! within ±128. Real activations seldom break that bound. Where four of them do, they keep what
//! fits, and the rest takes one more step along K, for that row alone.
//!
//! Most rows are *mild*: so small that two steps add up within 16 bits, which saves one
//! multiplication in four. The few steps that would spoil that become remainders too.
//!
//! A *wild* row, such as noise over the whole range, has so many remainders that 16-bit words are
//! faster. It holds both, since the rows of a tile must take their steps alike.
//!
//! A row is its K bytes, a [`Trailer`], room for K / 4 [`Remainder`]s, and any words.

mod pack;

use std::marker::PhantomData;

pub use self::pack::pack_rows;
use super::blocks::{Lanes, QuadDot};
use super::inner_loop::{Accumulators, Cursor, InnerLoop};
use super::walk::walk;
use crate::abi::GemmArgs;
use crate::simd::Simd;

/// Words are faster if fewer steps than this come to a remainder.
const STEPS_PER_REMAINDER: usize = 6;

#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
enum Kind {
    Plain,
    Mild,
    Wild,
}

#[repr(C)]
struct Trailer {
    /// Undoes the 128 that each weight was raised by.
    correction: i32,
    /// What was taken off each activation, to bring them near 0.
    centre: i32,
    /// At most K / 4.
    remainders: u32,
    kind: Kind,
}

#[repr(C)]
struct Remainder {
    step: u32,
    activations: [i8; 4],
}

const fn words_start(k: usize) -> usize {
    k + size_of::<Trailer>() + k / 4 * size_of::<Remainder>()
}

/// A dot product that is exact for such activations and gives i32.
pub trait SplitDot: QuadDot {
    /// [`add`](QuadDot::add) for two steps of a mild row.
    ///
    /// # Safety
    /// The CPU has `Token`.
    unsafe fn add_two(
        sums: Lanes<Self>,
        codes: [Lanes<Self>; 2],
        a: [Lanes<Self>; 2],
    ) -> Lanes<Self>;

    /// Positive in the lanes where two steps' activations are too large for that, and elsewhere 0.
    ///
    /// # Safety
    /// The CPU has `Token`.
    unsafe fn excess(a: [Lanes<Self>; 2]) -> Lanes<Self>;

    /// The even bytes of `codes` as words, or else the odd.
    ///
    /// # Safety
    /// The CPU has `Token`.
    unsafe fn words(codes: Lanes<Self>, are_odd: bool) -> Lanes<Self>;

    /// [`add`](QuadDot::add) for pairs of words.
    ///
    /// # Safety
    /// The CPU has `Token`.
    unsafe fn add_words(sums: Lanes<Self>, codes: Lanes<Self>, a: Lanes<Self>) -> Lanes<Self>;
}

/// The inner loop. It turns to the `MILD` one or to [`Words`] where a tile's rows suit those.
pub struct Split<D, const MILD: bool = false>(PhantomData<D>);

impl<D: SplitDot, const MILD: bool> InnerLoop for Split<D, MILD> {
    type Token = D::Token;
    type Simd = D::Simd;
    type Activation = i8;
    const INTERLEAVE: usize = 4;
    const COLUMN_BYTES: usize = 4;
    const BURST: usize = 2;

    #[inline(always)]
    unsafe fn step<const ROWS: usize, const VECTORS: usize>(
        s: D::Simd,
        acc: &mut Accumulators<D::Simd, VECTORS>,
        cursor: &Cursor<D::Simd>,
    ) {
        let (from, mut weights) = (cursor.weights.cast::<u32>(), [s.zero(); VECTORS]);
        // SAFETY: the caller vouches for the instructions and the operands.
        unsafe {
            unrolled!(for vector in 0..VECTORS => weights[vector] = s.load(from.add(vector * D::Simd::LANES), D::Simd::LANES));
            unrolled!(for row in 0..ROWS => {
                let four = s.int_splat(cursor.activations::<i32>(row).read_unaligned());
                unrolled!(for vector in 0..VECTORS => acc[row][vector] = D::add(acc[row][vector], weights[vector], four));
            });
        }
    }

    #[inline(always)]
    unsafe fn burst<const ROWS: usize, const VECTORS: usize>(
        s: D::Simd,
        acc: &mut Accumulators<D::Simd, VECTORS>,
        cursor: &Cursor<D::Simd>,
    ) {
        let (lanes, mut weights, mut next) = (D::Simd::LANES, [[s.zero(); 2]; VECTORS], *cursor);
        next.advance::<Self>(1, VECTORS);
        // SAFETY: the caller vouches for the instructions and for both steps.
        unsafe {
            if !MILD {
                Self::step::<ROWS, VECTORS>(s, acc, cursor);
                return Self::step::<ROWS, VECTORS>(s, acc, &next);
            }
            let steps = [cursor, &next];
            unrolled!(for vector in 0..VECTORS => unrolled!(for step in 0..2 => {
                weights[vector][step] = s.load(steps[step].weights.cast::<u32>().add(vector * lanes), lanes);
            }));
            unrolled!(for row in 0..ROWS => {
                let mut fours = [s.zero(); 2];
                unrolled!(for step in 0..2 => fours[step] = s.int_splat(steps[step].activations::<i32>(row).read_unaligned()));
                unrolled!(for vector in 0..VECTORS => acc[row][vector] = D::add_two(acc[row][vector], weights[vector], fours));
            });
        }
    }

    #[inline(always)]
    unsafe fn accumulate<const ROWS: usize, const VECTORS: usize>(
        s: D::Simd,
        acc: &mut Accumulators<D::Simd, VECTORS>,
        arguments: &GemmArgs,
    ) {
        let (k, lanes) = (arguments.k, D::Simd::LANES);
        let trailer = |row: usize| arguments.activations[row].wrapping_add(k).cast::<Trailer>();
        let (column_sums, mut are_mild, mut are_wild, mut total) =
            (arguments.column_sums.row::<i32>(0), true, true, 0);
        // SAFETY: by the contract, the rows are whole, and there is a sum for each column.
        unsafe {
            unrolled!(for row in 0..ROWS => {
                let Trailer { kind, remainders, .. } = trailer(row).read_unaligned();
                are_mild &= kind == Kind::Mild;
                are_wild &= kind == Kind::Wild;
                total += remainders as usize;
            });
            let takes_words = are_wild && total * STEPS_PER_REMAINDER > ROWS * (k / 4);
            if takes_words {
                walk::<Words<D>, ROWS, VECTORS>(s, acc, arguments, words_start(k));
            } else if are_mild {
                walk::<Split<D, true>, ROWS, VECTORS>(s, acc, arguments, 0);
            } else {
                walk::<Split<D>, ROWS, VECTORS>(s, acc, arguments, 0);
            }
            unrolled!(for row in 0..ROWS => {
                let (acc, trailer) = (&mut acc[row], trailer(row));
                let Trailer { correction, centre, remainders, .. } = trailer.read_unaligned();
                for index in 0..if takes_words { 0 } else { remainders as usize } {
                    let Remainder { step, activations } = trailer.add(1).cast::<Remainder>().add(index).read_unaligned();
                    let from = arguments.panel.cast::<u32>().add(step as usize * VECTORS * lanes);
                    let four = s.int_splat(bytemuck::must_cast(activations));
                    unrolled!(for vector in 0..VECTORS => acc[vector] = D::add(acc[vector], s.load(from.add(vector * lanes), lanes), four));
                }
                unrolled!(for vector in 0..VECTORS => acc[vector] = s.int_add(acc[vector], s.int_splat(correction)));
                if centre != 0 {
                    unrolled!(for vector in 0..VECTORS => {
                        let count = if vector + 1 == VECTORS { arguments.columns - vector * lanes } else { lanes };
                        let sums = s.load(column_sums.add(vector * lanes), count);
                        acc[vector] = s.int_add(acc[vector], s.int_mul(sums, s.int_splat(centre)));
                    });
                }
            });
        }
    }
}

/// The inner loop over the words of wild rows.
struct Words<D>(PhantomData<D>);

impl<D: SplitDot> InnerLoop for Words<D> {
    type Token = D::Token;
    type Simd = D::Simd;
    type Activation = i16;
    const INTERLEAVE: usize = 4;
    const COLUMN_BYTES: usize = 4;

    #[inline(always)]
    unsafe fn step<const ROWS: usize, const VECTORS: usize>(
        s: D::Simd,
        acc: &mut Accumulators<D::Simd, VECTORS>,
        cursor: &Cursor<D::Simd>,
    ) {
        let (from, lanes) = (cursor.weights.cast::<u32>(), D::Simd::LANES);
        // SAFETY: the caller vouches for the instructions and the operands.
        unsafe {
            unrolled!(for half in 0..2 => {
                let mut weights = [s.zero(); VECTORS];
                unrolled!(for vector in 0..VECTORS => weights[vector] = D::words(s.load(from.add(vector * lanes), lanes), half == 1));
                unrolled!(for row in 0..ROWS => {
                    let two = s.int_splat(cursor.activations::<i32>(row).add(half).read_unaligned());
                    unrolled!(for vector in 0..VECTORS => acc[row][vector] = D::add_words(acc[row][vector], weights[vector], two));
                });
            });
        }
    }
}
