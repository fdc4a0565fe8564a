//! 256-bit vectors.

use std::arch::x86_64::*;

use bytemuck::must_cast;
use graphc_ir::{DType, Element};

use crate::gemm::doubles::Doubles;
use crate::memory::{read_bytes, write_bytes};
use crate::simd::{MAX_LANES, Simd};
use crate::vector::convert;

token! {
    /// Proves AVX2, FMA and F16C.
    Avx2 = "avx2,fma,f16c"
}

/// The rounding control for ties to even.
pub const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
/// The rounding control for rounding down.
pub const DOWN: i32 = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;

const LANE_NUMBERS: [i32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

#[inline(always)]
fn int(x: __m256) -> __m256i {
    must_cast(x)
}

#[inline(always)]
fn float(x: __m256i) -> __m256 {
    must_cast(x)
}

/// The sum of the two halves of a vector, on a CPU with AVX.
#[inline(always)]
pub unsafe fn add_halves(x: __m256) -> [f32; 4] {
    // SAFETY: the caller has AVX.
    must_cast(unsafe { _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x)) })
}

/// The greatest lane, on a CPU with AVX.
#[inline(always)]
pub unsafe fn greatest(x: __m256) -> f32 {
    // SAFETY: the caller has AVX.
    unsafe {
        let four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
        let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
    }
}

/// The low half of each lane.
#[inline(always)]
unsafe fn low_words(s: Avx2, x: __m256) -> __m128i {
    let x = int(s.and(x, s.int_splat(0xffff)));
    // SAFETY: `s` proves the features.
    unsafe { _mm_packus_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256::<1>(x)) }
}

/// Reads from 1 to 7 lanes.
///
/// No lane, even a masked one, lies in a page that holds none of them. If that page is unmapped,
/// a CPU takes a slow assist and an emulator may fault.
#[inline(always)]
unsafe fn load_first(s: Avx2, from: *const f32, count: usize) -> __m256 {
    const PAGE: usize = 4096;
    let skipped = if from.addr() % PAGE > PAGE - size_of::<__m256>() { 8 - count } else { 0 };
    // SAFETY: `s` proves the features, and the mask keeps to the caller's elements.
    unsafe {
        if skipped == 0 {
            return _mm256_maskload_ps(from, int(s.first(count)));
        }
        let last = s.xor(s.first(skipped), s.int_splat(-1));
        let rotation = s.int_add(must_cast(LANE_NUMBERS), s.int_splat(skipped as i32));
        _mm256_permutevar8x32_ps(
            _mm256_maskload_ps(from.wrapping_sub(skipped), int(last)),
            int(rotation),
        )
    }
}

/// Writes up to 7 lanes in pieces, since a masked store takes AMD's CPUs dozens of cycles.
#[inline(always)]
unsafe fn store_first(mut to: *mut f32, count: usize, x: __m256) {
    // SAFETY: the caller has AVX, and the pieces add up to its elements.
    unsafe {
        let mut rest = _mm256_castps256_ps128(x);
        if count & 4 != 0 {
            _mm_storeu_ps(to, rest);
            (to, rest) = (to.add(4), _mm256_extractf128_ps::<1>(x));
        }
        if count & 2 != 0 {
            _mm_storeu_si64(to.cast(), _mm_castps_si128(rest));
            (to, rest) = (to.add(2), _mm_movehl_ps(rest, rest));
        }
        if count & 1 != 0 {
            to.write_unaligned(_mm_cvtss_f32(rest));
        }
    }
}

impl Avx2 {
    /// `Shr` of i32 lanes.
    #[inline(always)]
    pub fn shift_each_right(self, x: __m256, bits: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        float(unsafe { _mm256_srav_epi32(int(x), int(bits)) })
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    type Vector = __m256;
    type Mask = __m256;

    #[inline(always)]
    unsafe fn load<T: Element>(self, from: *const T, count: usize) -> __m256 {
        // SAFETY: `self` proves the features, and only the caller's elements are read.
        unsafe {
            if const { size_of::<T>() == 4 } {
                return match count {
                    8 => _mm256_loadu_ps(from.cast()),
                    0 => self.zero(),
                    _ => load_first(self, from.cast(), count),
                };
            }
            let narrow: __m128i = must_cast(read_bytes(from.cast(), count * size_of::<T>()));
            match T::DTYPE {
                DType::F16 => _mm256_cvtph_ps(narrow),
                DType::BF16 => self.shift_left(float(_mm256_cvtepu16_epi32(narrow)), 16),
                DType::I16 => float(_mm256_cvtepi16_epi32(narrow)),
                DType::U16 => float(_mm256_cvtepu16_epi32(narrow)),
                DType::I8 => float(_mm256_cvtepi8_epi32(narrow)),
                _ => float(_mm256_cvtepu8_epi32(narrow)),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, to: *mut T, count: usize, x: __m256) {
        // SAFETY: `self` proves the features, and only the caller's elements are written.
        unsafe {
            if const { size_of::<T>() == 4 } {
                return match count {
                    8 => _mm256_storeu_ps(to.cast(), x),
                    _ => store_first(to.cast(), count, x),
                };
            }
            let narrow = match T::DTYPE {
                DType::F16 => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x),
                DType::BF16 => low_words(self, convert::to_bf16_bits(self, x)),
                DType::I16 | DType::U16 => low_words(self, x),
                _ => {
                    let words = low_words(self, self.and(x, self.int_splat(0xff)));
                    _mm_packus_epi16(words, words)
                }
            };
            write_bytes(to.cast(), count * size_of::<T>(), must_cast(narrow));
        }
    }

    intrinsics! {
        fn splat(x: f32) -> __m256 = _mm256_set1_ps(x);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn sqrt(x: __m256) -> __m256 = _mm256_sqrt_ps(x);
        fn floor(x: __m256) -> __m256 = _mm256_round_ps::<DOWN>(x);
        fn round(x: __m256) -> __m256 = _mm256_round_ps::<NEAREST>(x);
        fn at_least(x: __m256, low: __m256) -> __m256 = _mm256_max_ps(low, x);
        fn at_most(x: __m256, high: __m256) -> __m256 = _mm256_min_ps(high, x);
        fn and(a: __m256, b: __m256) -> __m256 = _mm256_and_ps(a, b);
        fn or(a: __m256, b: __m256) -> __m256 = _mm256_or_ps(a, b);
        fn xor(a: __m256, b: __m256) -> __m256 = _mm256_xor_ps(a, b);
        fn int_add(a: __m256, b: __m256) -> __m256 = float(_mm256_add_epi32(int(a), int(b)));
        fn int_sub(a: __m256, b: __m256) -> __m256 = float(_mm256_sub_epi32(int(a), int(b)));
        fn int_mul(a: __m256, b: __m256) -> __m256 = float(_mm256_mullo_epi32(int(a), int(b)));
        fn int_max(a: __m256, b: __m256) -> __m256 = float(_mm256_max_epi32(int(a), int(b)));
        fn shift_left(x: __m256, bits: i32) -> __m256 = float(_mm256_sllv_epi32(int(x), _mm256_set1_epi32(bits)));
        fn shift_right(x: __m256, bits: i32) -> __m256 = float(_mm256_srav_epi32(int(x), _mm256_set1_epi32(bits)));
        fn int_to_float(x: __m256) -> __m256 = _mm256_cvtepi32_ps(int(x));
        fn truncate_to_int(x: __m256) -> __m256 = float(_mm256_cvttps_epi32(x));
        fn less(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        fn less_equal(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LE_OQ>(a, b);
        fn equal(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b);
        fn is_nan(x: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_UNORD_Q>(x, x);
        fn first(count: usize) -> __m256 =
            float(_mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), must_cast(LANE_NUMBERS)));
        fn select(mask: __m256, a: __m256, b: __m256) -> __m256 = _mm256_blendv_ps(b, a, mask);
        fn bits(mask: __m256) -> u32 = _mm256_movemask_ps(mask) as u32;
        fn greatest(x: __m256) -> f32 = greatest(x);
        fn total(x: __m256) -> f32 = {
            let [a, b, c, d] = add_halves(x);
            (a + c) + (b + d)
        };
        fn totals(x: [__m256; 4]) -> [f32; 4] =
            add_halves(_mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3])));
    }

    #[inline(always)]
    fn transpose(self, square: &mut [__m256; MAX_LANES]) {
        // SAFETY: `self` proves the features.
        unsafe {
            let mut mixed = [self.zero(); 8];
            unrolled!(for pair in 0..4 => {
                mixed[2 * pair] = _mm256_unpacklo_ps(square[2 * pair], square[2 * pair + 1]);
                mixed[2 * pair + 1] = _mm256_unpackhi_ps(square[2 * pair], square[2 * pair + 1]);
            });
            unrolled!(for half in 0..2 => {
                let [a, b, c, d] = [mixed[half], mixed[half + 2], mixed[half + 4], mixed[half + 6]];
                let tops = [_mm256_shuffle_ps::<0x44>(a, b), _mm256_shuffle_ps::<0xee>(a, b)];
                let bottoms = [_mm256_shuffle_ps::<0x44>(c, d), _mm256_shuffle_ps::<0xee>(c, d)];
                for (index, (top, bottom)) in tops.into_iter().zip(bottoms).enumerate() {
                    square[2 * half + index] = _mm256_permute2f128_ps::<0x20>(top, bottom);
                    square[2 * half + index + 4] = _mm256_permute2f128_ps::<0x31>(top, bottom);
                }
            });
        }
    }
}

// SAFETY: a row is eight f64.
unsafe impl Doubles for Avx2 {
    type Row = [__m256d; 2];

    #[inline(always)]
    fn add_products(self, a: f64, weights: Self::Row, sums: Self::Row) -> Self::Row {
        // SAFETY: `self` proves the features.
        unsafe {
            let a = _mm256_set1_pd(a);
            [_mm256_fmadd_pd(a, weights[0], sums[0]), _mm256_fmadd_pd(a, weights[1], sums[1])]
        }
    }
}
