//! Splits rows of activations.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::{Kind, Remainder, STEPS_PER_REMAINDER, SplitDot, Trailer, words_start};
use crate::abi::BlockArgs;
use crate::simd::{MAX_LANES, Simd};
use crate::vector::convert;

/// `PackRows` as `Split`.
#[inline(always)]
pub unsafe fn pack_rows<S: Simd, D: SplitDot<Simd = S>>(s: S, arguments: &BlockArgs) {
    /// A mean nearer to 0 saves too few remainders to pay for its own correction.
    const LEAST_CENTRE: u32 = 8;
    /// Half as many remainders as make words faster, so that a tile that gains from them has them in
    /// every row.
    const STEPS_PER_WILD_REMAINDER: usize = 2 * STEPS_PER_REMAINDER;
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
            let kind = if remainders * STEPS_PER_WILD_REMAINDER > k / 4 {
                let steps = from_raw_parts(x.cast(), k / 4);
                widen(steps, centre, from_raw_parts_mut(y.add(words_start(k)).cast(), k / 4));
                Kind::Wild
            } else if make_mild::<S, D>(s, y, k, &mut remainders) {
                Kind::Mild
            } else {
                Kind::Plain
            };
            let trailer = Trailer { correction, centre, remainders: remainders as u32, kind };
            y.add(k).cast::<Trailer>().write_unaligned(trailer);
        }
    }
}

/// Writes each step less the `centre` as words: the even activations, and then the odd.
#[inline(always)]
fn widen(steps: &[[i8; 4]], centre: i32, words: &mut [[[u8; 2]; 4]]) {
    for (words, step) in words.iter_mut().zip(steps) {
        unrolled!(for at in 0..4 => words[at] = (i16::from(step[at % 2 * 2 + at / 2]) - centre as i16).to_ne_bytes());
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
