//! Casts and quantisation.

use graphc_ir::{DType, Element};

use super::math::{self, ROUNDER};
use super::{map, reduce};
use crate::abi::BlockArgs;
use crate::simd::Simd;

/// A mask as `bool` lanes.
#[inline(always)]
pub fn to_bool<S: Simd>(s: S, mask: S::Mask) -> S::Vector {
    s.select(mask, s.int_splat(1), s.zero())
}

/// `bool` lanes as a mask.
#[inline(always)]
pub fn to_mask<S: Simd>(s: S, truth: S::Vector) -> S::Mask {
    s.less(s.zero(), s.int_to_float(truth))
}

/// Rounds to bf16, ties to even. The result is in the low half of each lane.
#[inline(always)]
pub fn to_bf16_bits<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    let is_odd = s.and(s.shift_right(x, 16), s.int_splat(1));
    let rounded = s.int_add(s.int_add(x, s.int_splat(0x7fff)), is_odd);
    s.shift_right(s.select(s.is_nan(x), s.or(x, s.int_splat(0x40_0000)), rounded), 16)
}

#[inline(always)]
fn nan_to_zero<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    s.select(s.is_nan(x), s.zero(), x)
}

const fn byte_range<T: Element>() -> (f32, f32) {
    if matches!(T::DTYPE, DType::U8) { (0.0, 255.0) } else { (-128.0, 127.0) }
}

/// `Cast` from f32 to `u8` or `i8`.
#[inline(always)]
pub fn to_byte<S: Simd, T: Element>(s: S, x: S::Vector) -> S::Vector {
    let (low, high) = const { byte_range::<T>() };
    s.truncate_to_int(s.clamp(nan_to_zero(s, x), low, high))
}

/// `Cast` from f32 to i32.
#[inline(always)]
pub fn to_i32<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    const LIMIT: f32 = 2_147_483_648.0;
    let x = s.at_least(nan_to_zero(s, x), s.splat(-LIMIT));
    s.select(s.less(x, s.splat(LIMIT)), s.truncate_to_int(x), s.int_splat(i32::MAX))
}

/// A lane whose low byte is that of `round(x) + offset`, for a small `x` and an i32 `offset`.
#[inline(always)]
fn rounded_byte<S: Simd>(s: S, x: S::Vector, offset: S::Vector) -> S::Vector {
    s.int_add(s.add(x, s.splat(ROUNDER)), offset)
}

/// `Quantize` to `u8` or `i8`. The result is the low byte of each lane.
#[inline(always)]
pub fn quantize<S: Simd, T: Element>(
    s: S,
    x: S::Vector,
    scale: S::Vector,
    zero: S::Vector,
) -> S::Vector {
    let ((low, high), offset) = (const { byte_range::<T>() }, s.int_to_float(zero));
    let steps = s.at_least(nan_to_zero(s, s.div(x, scale)), s.sub(s.splat(low), offset));
    rounded_byte(s, s.at_most(steps, s.sub(s.splat(high), offset)), zero)
}

/// `Dequantize` from 8 bits.
#[inline(always)]
pub fn dequantize<S: Simd>(s: S, q: S::Vector, scale: S::Vector, zero: S::Vector) -> S::Vector {
    s.mul(s.int_to_float(s.int_sub(q, zero)), scale)
}

/// `AddQuantized`.
#[inline(always)]
pub unsafe fn add_quantized<S: Simd, T: Element>(s: S, arguments: &BlockArgs) {
    let mut parameters = [s.zero(); 6];
    unrolled!(for index in 0..6 => parameters[index] = s.int_splat(arguments.parameters[index]));
    let [a_scale, a_zero, b_scale, b_zero, scale, zero] = parameters;
    // SAFETY: the contract is a map's.
    unsafe {
        map::map::<S, (T, T), T, 2>(
            s,
            arguments,
            #[inline(always)]
            |[a, b]| {
                let (a, b) = (dequantize(s, a, a_scale, a_zero), dequantize(s, b, b_scale, b_zero));
                quantize::<S, T>(s, s.add(a, b), scale, zero)
            },
        );
    }
}

/// `QuantizeRows`.
#[inline(always)]
pub unsafe fn quantize_rows<S: Simd>(s: S, arguments: &BlockArgs) {
    let (levels, least_absmax, columns) =
        (arguments.float(0), arguments.float(1), arguments.columns);
    let [_, _, low, high, shift, nan] = arguments.parameters;
    let (x, [q, scales, ..]) = (arguments.inputs[0], arguments.outputs);
    let mut batch_scales = [0.0; reduce::BATCH];
    for batch in reduce::batches(arguments) {
        // SAFETY: by the contract, each row has these columns and a place for its scale.
        unsafe {
            for (row, scale) in batch.clone().zip(&mut batch_scales) {
                let magnitudes = reduce::fold::<S>(
                    columns,
                    s.zero(),
                    #[inline(always)]
                    |column, count| math::abs(s, s.load(x.row::<f32>(row).add(column), count)),
                    // Magnitudes are ordered as their bits are, with NaN above them all.
                    #[inline(always)]
                    |a, b| s.int_max(a, b),
                );
                let absmax = reduce::greatest_or_nan(s, magnitudes);
                *scale = if absmax < least_absmax { least_absmax } else { absmax } / levels;
            }
            for (row, &scale) in batch.zip(&batch_scales) {
                let (x, q) = (x.row::<f32>(row), q.row::<u8>(row));
                *scales.row(row) = scale;
                for_vectors!(S, (column, count) in 0..columns => {
                    let steps = s.div(s.load(x.add(column), count), s.splat(scale));
                    let kept = s.clamp(steps, low as f32, high as f32);
                    let byte = rounded_byte(s, kept, s.int_splat(shift));
                    s.store(q.add(column), count, s.select(s.is_nan(steps), s.int_splat(nan), byte));
                });
            }
        }
    }
}
