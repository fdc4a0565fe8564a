//! 512-bit vectors.

use std::arch::x86_64::*;
use std::mem::transmute;

use graphc_ir::{DType, Element};

use super::avx2;
use crate::gemm::doubles::Doubles;
use crate::simd::{MAX_LANES, Simd, Token};
use crate::vector::coefficients::{EXP2_ABOVE, NORMAL_PIECES, NORMAL_STEPS};
use crate::vector::convert;
use crate::vector::math::{ROUNDER, polynomial};

token! {
    /// Proves AVX-512 F, BW, DQ and VL.
    Avx512 = "avx512f,avx512bw,avx512dq,avx512vl,bmi2"
}
token! {
    /// Proves AVX-512 with VNNI and BF16.
    Avx512Bf16 = "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx512vnni,avx512bf16"
}

/// A token that proves at least [`Avx512`].
pub trait HasAvx512: Token {
    /// Rounds to bf16, ties to even.
    fn round_to_bf16(self, x: __m512) -> __m256i;
}

impl HasAvx512 for Avx512 {
    #[inline(always)]
    fn round_to_bf16(self, x: __m512) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtepi32_epi16(int(convert::to_bf16_bits(self, x))) }
    }
}

impl HasAvx512 for Avx512Bf16 {
    #[inline(always)]
    fn round_to_bf16(self, x: __m512) -> __m256i {
        const DENORMAL: i32 = 0x20;
        // SAFETY: `self` proves the features.
        unsafe {
            // The instruction would flush a denormal number to 0.
            match _mm512_fpclass_ps_mask::<DENORMAL>(x) {
                0 => transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(x)),
                _ => Avx512::new().round_to_bf16(x),
            }
        }
    }
}

#[inline(always)]
fn int(x: __m512) -> __m512i {
    bytemuck::must_cast(x)
}

#[inline(always)]
fn float(x: __m512i) -> __m512 {
    bytemuck::must_cast(x)
}

/// Transposes each 128-bit quarter of four vectors.
#[inline(always)]
unsafe fn transpose_quarters([a, b, c, d]: [__m512; 4]) -> [__m512; 4] {
    // SAFETY: the caller has AVX-512.
    unsafe {
        let (low_ab, low_cd) = (_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d));
        let (high_ab, high_cd) = (_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d));
        [
            _mm512_shuffle_ps::<0x44>(low_ab, low_cd),
            _mm512_shuffle_ps::<0xee>(low_ab, low_cd),
            _mm512_shuffle_ps::<0x44>(high_ab, high_cd),
            _mm512_shuffle_ps::<0xee>(high_ab, high_cd),
        ]
    }
}

impl Avx512 {
    /// `Shr` of i32 lanes.
    #[inline(always)]
    pub fn shift_each_right(self, x: __m512, bits: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        float(unsafe { _mm512_srav_epi32(int(x), int(bits)) })
    }
}

impl<S: HasAvx512> Simd for S {
    const LANES: usize = 16;
    type Vector = __m512;
    type Mask = __mmask16;

    #[inline(always)]
    unsafe fn load<T: Element>(self, from: *const T, count: usize) -> __m512 {
        let mask = self.first(count);
        // SAFETY: `self` proves the features, and the mask keeps to the caller's elements.
        unsafe {
            if const { size_of::<T>() == 4 } {
                return _mm512_maskz_loadu_ps(mask, from.cast());
            }
            if const { size_of::<T>() == 1 } {
                let bytes = _mm_maskz_loadu_epi8(mask, from.cast());
                return float(match T::DTYPE {
                    DType::I8 => _mm512_cvtepi8_epi32(bytes),
                    _ => _mm512_cvtepu8_epi32(bytes),
                });
            }
            let words = _mm256_maskz_loadu_epi16(mask, from.cast());
            match T::DTYPE {
                DType::F16 => _mm512_cvtph_ps(words),
                DType::BF16 => self.shift_left(float(_mm512_cvtepu16_epi32(words)), 16),
                DType::I16 => float(_mm512_cvtepi16_epi32(words)),
                _ => float(_mm512_cvtepu16_epi32(words)),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, to: *mut T, count: usize, x: __m512) {
        let mask = self.first(count);
        // SAFETY: `self` proves the features, and the mask keeps to the caller's elements.
        unsafe {
            if const { size_of::<T>() == 4 } {
                return _mm512_mask_storeu_ps(to.cast(), mask, x);
            }
            if const { size_of::<T>() == 1 } {
                return _mm_mask_storeu_epi8(to.cast(), mask, _mm512_cvtepi32_epi8(int(x)));
            }
            let words = match T::DTYPE {
                DType::F16 => _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x),
                DType::BF16 => self.round_to_bf16(x),
                _ => _mm512_cvtepi32_epi16(int(x)),
            };
            _mm256_mask_storeu_epi16(to.cast(), mask, words);
        }
    }

    intrinsics! {
        fn splat(x: f32) -> __m512 = _mm512_set1_ps(x);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn sqrt(x: __m512) -> __m512 = _mm512_sqrt_ps(x);
        fn floor(x: __m512) -> __m512 = _mm512_roundscale_ps::<{ avx2::DOWN }>(x);
        fn round(x: __m512) -> __m512 = _mm512_roundscale_ps::<{ avx2::NEAREST }>(x);
        fn at_least(x: __m512, low: __m512) -> __m512 = _mm512_max_ps(low, x);
        fn at_most(x: __m512, high: __m512) -> __m512 = _mm512_min_ps(high, x);
        fn times_power_of_two(x: __m512, n: __m512) -> __m512 = _mm512_scalef_ps(x, n);
        fn and(a: __m512, b: __m512) -> __m512 = _mm512_and_ps(a, b);
        fn or(a: __m512, b: __m512) -> __m512 = _mm512_or_ps(a, b);
        fn xor(a: __m512, b: __m512) -> __m512 = _mm512_xor_ps(a, b);
        fn int_add(a: __m512, b: __m512) -> __m512 = float(_mm512_add_epi32(int(a), int(b)));
        fn int_sub(a: __m512, b: __m512) -> __m512 = float(_mm512_sub_epi32(int(a), int(b)));
        fn int_mul(a: __m512, b: __m512) -> __m512 = float(_mm512_mullo_epi32(int(a), int(b)));
        fn int_max(a: __m512, b: __m512) -> __m512 = float(_mm512_max_epi32(int(a), int(b)));
        fn shift_left(x: __m512, bits: i32) -> __m512 = float(_mm512_sllv_epi32(int(x), _mm512_set1_epi32(bits)));
        fn shift_right(x: __m512, bits: i32) -> __m512 = float(_mm512_srav_epi32(int(x), _mm512_set1_epi32(bits)));
        fn int_to_float(x: __m512) -> __m512 = _mm512_cvtepi32_ps(int(x));
        fn truncate_to_int(x: __m512) -> __m512 = float(_mm512_cvttps_epi32(x));
        fn less(a: __m512, b: __m512) -> u16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b);
        fn less_equal(a: __m512, b: __m512) -> u16 = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b);
        fn equal(a: __m512, b: __m512) -> u16 = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b);
        fn is_nan(x: __m512) -> u16 = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(x, x);
        fn select(mask: u16, a: __m512, b: __m512) -> __m512 = _mm512_mask_blend_ps(mask, b, a);
        fn total(x: __m512) -> f32 = _mm512_reduce_add_ps(x);
        fn greatest(x: __m512) -> f32 =
            avx2::greatest(_mm256_max_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps::<1>(x)));
    }

    #[inline(always)]
    fn first(self, count: usize) -> u16 {
        !(u32::MAX << count) as u16
    }

    #[inline(always)]
    fn bits(self, mask: u16) -> u32 {
        mask.into()
    }

    #[inline(always)]
    fn totals(self, [a, b, c, d]: [__m512; 4]) -> [f32; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let ab = self.add(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = self.add(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let all =
                self.add(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let (low, high) = (_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all));
            avx2::add_halves(_mm256_add_ps(low, high))
        }
    }

    #[inline(always)]
    fn transpose(self, square: &mut [__m512; MAX_LANES]) {
        // SAFETY: `self` proves the features.
        unsafe {
            let mut fours = [[self.zero(); 4]; 4];
            unrolled!(for index in 0..4 => fours[index] = transpose_quarters(square.as_chunks().0[index]));
            unrolled!(for index in 0..4 => {
                let [a, b, c, d] = [fours[0][index], fours[1][index], fours[2][index], fours[3][index]];
                let (even_ab, odd_ab) = (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b));
                let (even_cd, odd_cd) = (_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xdd>(c, d));
                square[index] = _mm512_shuffle_f32x4::<0x88>(even_ab, even_cd);
                square[index + 4] = _mm512_shuffle_f32x4::<0x88>(odd_ab, odd_cd);
                square[index + 8] = _mm512_shuffle_f32x4::<0xdd>(even_ab, even_cd);
                square[index + 12] = _mm512_shuffle_f32x4::<0xdd>(odd_ab, odd_cd);
            });
        }
    }

    #[inline(always)]
    fn decay(self, x: __m512, rate: f32) -> __m512 {
        let exponent = self.mul(x, self.splat(rate));
        // SAFETY: `self` proves the features.
        unsafe {
            let fraction = _mm512_reduce_ps::<{ avx2::DOWN }>(exponent);
            let power =
                self.mul_add(polynomial(self, fraction, EXP2_ABOVE), fraction, self.splat(1.0));
            // Denormal results would slow whatever uses them.
            let is_kept = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(exponent, self.splat(-126.0));
            _mm512_maskz_scalef_ps(is_kept, power, exponent)
        }
    }

    /// A quartic on each of 32 pieces, whose coefficients stay in registers.
    #[inline(always)]
    fn gelu(self, operand: __m512) -> __m512 {
        let x = self.clamp(operand, -16.0 / NORMAL_STEPS, 15.0 / NORMAL_STEPS);
        let piece = self.scale_add(x, NORMAL_STEPS, self.splat(ROUNDER));
        let within = self.scale_add(x, NORMAL_STEPS, self.sub(self.splat(ROUNDER), piece));
        let mut sum = self.zero();
        unrolled!(for turn in 0..5 => {
            let [low, high]: [__m512; 2] = bytemuck::must_cast(NORMAL_PIECES[4 - turn]);
            // SAFETY: `self` proves the features.
            let coefficient = unsafe { _mm512_permutex2var_ps(low, int(piece), high) };
            sum = if turn == 0 { coefficient } else { self.mul_add(sum, within, coefficient) };
        });
        self.mul(operand, sum)
    }
}

// SAFETY: a row is eight f64.
unsafe impl Doubles for Avx512 {
    type Row = __m512d;

    #[inline(always)]
    fn add_products(self, a: f64, weights: Self::Row, sums: Self::Row) -> Self::Row {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_fmadd_pd(_mm512_set1_pd(a), weights, sums) }
    }
}
