//! 128-bit vectors.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::must_cast as cast;
use graphc_ir::{DType, Element};

use crate::gemm::doubles::Doubles;
use crate::memory::{read_bytes, write_bytes};
use crate::simd::{MAX_LANES, Simd};
use crate::vector::convert;

token! {
    /// Proves NEON.
    Neon = "neon"
}

/// Four lanes.
pub type Vector = float32x4_t;
type LaneMask = uint32x4_t;

impl Simd for Neon {
    const LANES: usize = 4;
    type Vector = Vector;
    type Mask = LaneMask;

    #[inline(always)]
    unsafe fn load<T: Element>(self, from: *const T, count: usize) -> Vector {
        // SAFETY: `self` proves the features, and only the caller's elements are read.
        unsafe {
            if const { size_of::<T>() == 4 } {
                let lane = |index| from.cast::<f32>().add(index).read_unaligned();
                return match count {
                    4.. => from.cast::<Vector>().read_unaligned(),
                    3 => cast([lane(0), lane(1), lane(2), 0.0]),
                    2 => cast([lane(0), lane(1), 0.0, 0.0]),
                    1 => cast([lane(0), 0.0, 0.0, 0.0]),
                    0 => self.zero(),
                };
            }
            let narrow = read_bytes(from.cast(), count * size_of::<T>()) as u64;
            match T::DTYPE {
                DType::F16 => {
                    let (halves, wide): (uint16x4_t, Vector);
                    halves = cast(narrow);
                    asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) halves, options(pure, nomem, nostack));
                    wide
                }
                DType::BF16 => cast(vshll_n_u16::<16>(cast(narrow))),
                DType::I16 => cast(vmovl_s16(cast(narrow))),
                DType::U16 => cast(vmovl_u16(cast(narrow))),
                DType::I8 => cast(vmovl_s16(vget_low_s16(vmovl_s8(cast(narrow))))),
                _ => cast(vmovl_u16(vget_low_u16(vmovl_u8(cast(narrow))))),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, to: *mut T, count: usize, x: Vector) {
        // SAFETY: `self` proves the features, and only the caller's elements are written.
        unsafe {
            if const { size_of::<T>() == 4 } {
                if count >= 4 {
                    return to.cast::<Vector>().write_unaligned(x);
                }
                let lanes: [f32; 4] = cast(x);
                return unrolled!(for lane in 0..3 => if lane < count {
                    to.cast::<f32>().add(lane).write_unaligned(lanes[lane]);
                });
            }
            let narrow: uint16x4_t = match T::DTYPE {
                DType::F16 => {
                    let halves;
                    asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) x, options(pure, nomem, nostack));
                    halves
                }
                DType::BF16 => vmovn_u32(cast(convert::to_bf16_bits(self, x))),
                DType::I16 | DType::U16 => vmovn_u32(cast(x)),
                _ => cast(vmovn_u16(vcombine_u16(vmovn_u32(cast(x)), vdup_n_u16(0)))),
            };
            write_bytes(to.cast(), count * size_of::<T>(), cast::<_, u64>(narrow).into());
        }
    }

    intrinsics! {
        fn splat(x: f32) -> Vector = vdupq_n_f32(x);
        fn add(a: Vector, b: Vector) -> Vector = vaddq_f32(a, b);
        fn sub(a: Vector, b: Vector) -> Vector = vsubq_f32(a, b);
        fn mul(a: Vector, b: Vector) -> Vector = vmulq_f32(a, b);
        fn div(a: Vector, b: Vector) -> Vector = vdivq_f32(a, b);
        fn mul_add(a: Vector, b: Vector, c: Vector) -> Vector = vfmaq_f32(c, a, b);
        fn sqrt(x: Vector) -> Vector = vsqrtq_f32(x);
        fn floor(x: Vector) -> Vector = vrndmq_f32(x);
        fn round(x: Vector) -> Vector = vrndnq_f32(x);
        fn at_least(x: Vector, low: Vector) -> Vector = vmaxq_f32(x, low);
        fn at_most(x: Vector, high: Vector) -> Vector = vminq_f32(x, high);
        fn max(a: Vector, b: Vector) -> Vector = vmaxq_f32(a, b);
        fn min(a: Vector, b: Vector) -> Vector = vminq_f32(a, b);
        fn and(a: Vector, b: Vector) -> Vector = cast(vandq_u32(cast(a), cast(b)));
        fn or(a: Vector, b: Vector) -> Vector = cast(vorrq_u32(cast(a), cast(b)));
        fn xor(a: Vector, b: Vector) -> Vector = cast(veorq_u32(cast(a), cast(b)));
        fn int_add(a: Vector, b: Vector) -> Vector = cast(vaddq_s32(cast(a), cast(b)));
        fn int_sub(a: Vector, b: Vector) -> Vector = cast(vsubq_s32(cast(a), cast(b)));
        fn int_mul(a: Vector, b: Vector) -> Vector = cast(vmulq_s32(cast(a), cast(b)));
        fn int_max(a: Vector, b: Vector) -> Vector = cast(vmaxq_s32(cast(a), cast(b)));
        fn shift_left(x: Vector, bits: i32) -> Vector = cast(vshlq_s32(cast(x), vdupq_n_s32(bits)));
        fn shift_right(x: Vector, bits: i32) -> Vector = cast(vshlq_s32(cast(x), vdupq_n_s32(-bits)));
        fn int_to_float(x: Vector) -> Vector = vcvtq_f32_s32(cast(x));
        fn truncate_to_int(x: Vector) -> Vector = cast(vcvtq_s32_f32(x));
        fn less(a: Vector, b: Vector) -> LaneMask = vcltq_f32(a, b);
        fn less_equal(a: Vector, b: Vector) -> LaneMask = vcleq_f32(a, b);
        fn equal(a: Vector, b: Vector) -> LaneMask = vceqq_f32(a, b);
        fn is_nan(x: Vector) -> LaneMask = vmvnq_u32(vceqq_f32(x, x));
        fn first(count: usize) -> LaneMask = vcltq_u32(cast([0, 1, 2, 3]), vdupq_n_u32(count as u32));
        fn select(mask: LaneMask, a: Vector, b: Vector) -> Vector = vbslq_f32(mask, a, b);
        fn bits(mask: LaneMask) -> u32 = vaddvq_u32(vandq_u32(mask, cast([1, 2, 4, 8])));
        fn total(x: Vector) -> f32 = vaddvq_f32(x);
        fn totals(x: [Vector; 4]) -> [f32; 4] = cast(vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3])));
        fn greatest(x: Vector) -> f32 = vmaxvq_f32(x);
        fn transpose(square: &mut [Vector; MAX_LANES]) -> () = {
            let (low, high) = (vzipq_f32(square[0], square[2]), vzipq_f32(square[1], square[3]));
            let (first, last) = (vzipq_f32(low.0, high.0), vzipq_f32(low.1, high.1));
            square[..4].copy_from_slice(&[first.0, first.1, last.0, last.1]);
        };
    }
}

// SAFETY: a row is eight f64.
unsafe impl Doubles for Neon {
    type Row = [float64x2_t; 4];

    #[inline(always)]
    fn add_products(self, a: f64, weights: Self::Row, sums: Self::Row) -> Self::Row {
        let mut sums = sums;
        // SAFETY: `self` proves the features.
        unrolled!(for at in 0..4 => sums[at] = unsafe { vfmaq_n_f64(sums[at], weights[at], a) });
        sums
    }
}
