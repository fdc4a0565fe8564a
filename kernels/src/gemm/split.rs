//! Exact int8 by an instruction that saturates where two large products meet.
//!
//! The weights are the unsigned operand, so any of them is safe beside two activations whose sum is
//! within ±128. Real activations seldom break that bound. Where four of them do, they keep what
//! fits, and the rest takes one more step along K, for that row alone.
//!
//! Most rows are *mild*: so small that two steps add up within 16 bits, which saves one
//! multiplication in four. The few steps that would spoil that become remainders too.
//!
//! A row is its K bytes, a [`Trailer`], and then its [`Remainder`]s.

use std::marker::PhantomData;

use super::blocks::{Lanes, QuadDot};
use super::inner_loop::{Accumulators, Cursor, InnerLoop};
use crate::abi::{BlockArgs, GemmArgs};
use crate::simd::{MAX_LANES, Simd};
use crate::vector::convert;

#[repr(C)]
struct Trailer {
    /// Undoes the 128 that each weight was raised by.
    correction: i32,
    /// What was taken off each activation, to bring them near 0.
    centre: i32,
    /// At most K / 4.
    remainders: u32,
    /// 1 or 0.
    is_mild: u32,
}

#[repr(C)]
struct Remainder {
    step: u32,
    activations: [i8; 4],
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
}

/// The inner loop.
pub struct Split<D>(PhantomData<D>);

impl<D: SplitDot> InnerLoop for Split<D> {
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
            if !cursor.is_mild {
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
    unsafe fn is_mild<const ROWS: usize>(arguments: &GemmArgs) -> bool {
        // SAFETY: by the contract, the rows are whole.
        let trailer =
            |row: &*const u8| unsafe { row.add(arguments.k).cast::<Trailer>().read_unaligned() };
        arguments.activations[..ROWS].iter().fold(1, |all, row| all & trailer(row).is_mild) != 0
    }

    #[inline(always)]
    unsafe fn complete<const ROWS: usize, const VECTORS: usize>(
        s: D::Simd,
        acc: &mut Accumulators<D::Simd, VECTORS>,
        arguments: &GemmArgs,
    ) {
        let (lanes, column_sums) = (D::Simd::LANES, arguments.column_sums.row::<i32>(0));
        // SAFETY: by the contract, the rows are whole, and there is a sum for each column.
        unsafe {
            unrolled!(for row in 0..ROWS => {
                let (acc, trailer) = (&mut acc[row], arguments.activations[row].add(arguments.k).cast::<Trailer>());
                let Trailer { correction, centre, remainders, .. } = trailer.read_unaligned();
                for index in 0..remainders as usize {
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

/// `PackRows` as `Split`.
#[inline(always)]
pub unsafe fn pack_rows<S: Simd, D: SplitDot<Simd = S>>(s: S, arguments: &BlockArgs) {
    /// A mean nearer to 0 saves too few remainders to pay for its own correction.
    const LEAST_CENTRE: u32 = 8;
    let k = arguments.columns;
    for row in 0..arguments.rows {
        let (x, y) = (arguments.inputs[0].row::<i8>(row), arguments.outputs[0].row::<i8>(row));
        // SAFETY: by the contract, `x` has K bytes, and `y` room for a row of them.
        unsafe {
            let (mut sums, mut lanes) = (s.zero(), [0_i32; MAX_LANES]);
            for_vectors!(S, (column, count) in 0..k => sums = s.int_add(sums, s.load(x.add(column), count)));
            s.store(lanes.as_mut_ptr(), S::LANES, sums);
            let sum = lanes.into_iter().fold(0, i32::wrapping_add);
            let mean = (sum as f32 / k as f32) as i8;
            let mut centre =
                if u32::from(mean.unsigned_abs()) < LEAST_CENTRE { 0 } else { mean.into() };
            // Around 0, four activations never have more than one remainder.
            let mut remainders = loop {
                match split_row(s, x, y, k, centre) {
                    Some(remainders) => break remainders,
                    None => centre = 0,
                }
            };
            let correction = sum.wrapping_sub(centre.wrapping_mul(k as i32)).wrapping_mul(-128);
            let is_mild = make_mild::<S, D>(s, y, k, &mut remainders).into();
            let trailer = Trailer { correction, centre, remainders: remainders as u32, is_mild };
            y.add(k).cast::<Trailer>().write_unaligned(trailer);
        }
    }
}

/// Turns each second step that is too large beside the first into one more of a row's `remainders`,
/// unless there are too many.
#[inline(always)]
unsafe fn make_mild<S: Simd, D: SplitDot<Simd = S>>(
    s: S,
    y: *mut i8,
    k: usize,
    remainders: &mut usize,
) -> bool {
    /// A remainder takes the time that about so many pairs of steps save.
    const PAIRS_PER_REMAINDER: usize = 5;
    let (steps, pairs, mut count) = (y.cast::<[i8; 4]>(), k / 8, 0);
    let list = y.wrapping_add(k + size_of::<Trailer>()).cast::<Remainder>();
    // SAFETY: the caller vouches for the row. No load reaches past the last pair of steps, and no
    // more remainders are written than fit.
    unsafe {
        macro_rules! too_large {
            ($first:ident, $lanes:ident) => {{
                let from = steps.add($first).cast::<u32>();
                let excess = D::excess([s.load(from, $lanes), s.load(from.add(1), $lanes)]);
                s.bits(convert::to_mask(s, excess)) & 0x5555
            }};
        }
        let starts = 0..(2 * pairs).saturating_sub(1);
        for_vectors!(S, (first, lanes) in starts.clone() => count += too_large!(first, lanes).count_ones() as usize);
        if count * PAIRS_PER_REMAINDER > pairs || *remainders + count > k / 4 {
            return false;
        }
        for_vectors!(S, (first, lanes) in if count > 0 { starts } else { 0..0 } => {
            let mut found = too_large!(first, lanes);
            while found != 0 {
                let step = first + found.trailing_zeros() as usize + 1;
                let activations = steps.add(step).replace([0; 4]);
                list.add(*remainders).write_unaligned(Remainder { step: step as u32, activations });
                (*remainders, found) = (*remainders + 1, found & (found - 1));
            }
        });
    }
    true
}

/// Writes a row less its `centre`, and counts its remainders, unless there are more than K / 4.
#[inline(always)]
unsafe fn split_row<S: Simd>(
    s: S,
    x: *const i8,
    y: *mut i8,
    k: usize,
    centre: i32,
) -> Option<usize> {
    // Each half of a lane holds a value plus this, so its high byte shows if that is within −128..=127.
    const BIAS: i32 = 0x480;
    let halves = |half: i32| half.wrapping_mul(0x1_0001);
    let [signs, low, high, within] = [0x8080, 0xff, 0xff00, BIAS & 0xff00].map(halves);
    let (offset, mut count) = (s.int_splat(halves(BIAS - 128 - centre)), 0);
    let remainders = y.wrapping_add(k + size_of::<Trailer>()).cast::<Remainder>();
    // SAFETY: the caller vouches for the rows, and no more remainders are written than fit.
    unsafe {
        for_vectors!(S, (first, steps) in 0..k / 4 => {
            let raised = s.xor(s.load(x.cast::<u32>().add(first), steps), s.int_splat(signs));
            let even = s.int_add(s.and(raised, s.int_splat(low)), offset);
            let odd = s.int_add(s.and(s.shift_right(raised, 8), s.int_splat(low)), offset);
            let pairs = s.int_sub(s.int_add(even, odd), s.int_splat(halves(BIAS)));
            let bytes = s.or(s.and(even, s.int_splat(low)), s.shift_left(s.and(odd, s.int_splat(low)), 8));
            s.store(y.cast::<u32>().add(first), steps, s.xor(bytes, s.int_splat(signs)));

            let (within, high) = (s.int_splat(within), s.int_splat(high));
            let beyond = s.or(s.or(s.xor(even, within), s.xor(odd, within)), s.xor(pairs, within));
            let mut too_large = s.bits(convert::to_mask(s, s.and(beyond, high))) & !(u32::MAX << steps);
            while too_large != 0 {
                let step = first + too_large.trailing_zeros() as usize;
                too_large &= too_large - 1;
                let mut rest = x.cast::<[i8; 4]>().add(step).read().map(|x| i32::from(x) - centre);
                y.cast::<[i8; 4]>().add(step).write(take_part(&mut rest));
                while rest != [0; 4] {
                    if count == k / 4 {
                        return None;
                    }
                    let remainder = Remainder { step: step as u32, activations: take_part(&mut rest) };
                    remainders.add(count).write_unaligned(remainder);
                    count += 1;
                }
            }
        });
    }
    Some(count)
}

/// Takes up to 64 off each magnitude.
#[inline(always)]
fn take_part(rest: &mut [i32; 4]) -> [i8; 4] {
    rest.each_mut().map(|rest| {
        let part = (*rest).clamp(-64, 64);
        *rest -= part;
        part as i8
    })
}
