//! Dot products of codes with int8 activations.
//!
//! `vpmaddubsw` saturates where two large products meet, so each says why none do.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::must_cast;

use super::inner_loops::{Avx512Vnni, AvxVnni};
use super::{Avx2, Avx512};
use crate::gemm::blocks::{Lanes, quad_dot};
use crate::gemm::split::SplitDot;

/// Defines a function that has a sum computed where it is written. The compiler would otherwise
/// do all of a block's multiplications first, and run out of registers.
macro_rules! in_order {
    ($name:ident, $feature:literal, $vector:ty, $class:ident) => {
        #[target_feature(enable = $feature)]
        #[inline]
        fn $name(mut sums: $vector) -> $vector {
            // SAFETY: there is no instruction.
            unsafe { asm!("/* {} */", inout($class) sums, options(nomem, nostack, preserves_flags)) };
            sums
        }
    };
}

in_order!(in_order256, "avx2", __m256i, ymm_reg);
in_order!(in_order512, "avx512f", __m512i, zmm_reg);

quad_dot! {
    /// For codes below 16, in 16-bit sums. Each takes 16 products of a block, at most 30,480.
    NibbleDot256: Avx2, Avx2, signed: false {
        add: |sums, codes, a| in_order256(_mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, a))),
        total: _mm256_madd_epi16(sums, _mm256_set1_epi16(1)),
    }
}

quad_dot! {
    /// The same on 512 bits.
    NibbleDot512: Avx512, Avx512, signed: false {
        add: |sums, codes, a| in_order512(_mm512_add_epi16(sums, _mm512_maddubs_epi16(codes, a))),
        total: _mm512_madd_epi16(sums, _mm512_set1_epi16(1)),
    }
}

quad_dot! {
    /// For whole bytes, whose signs move to the activations. Those are never −128.
    ByteDot256: Avx2, Avx2, signed: true {
        add: |sums, codes, a| {
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(a, codes));
            in_order256(_mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
        },
    }
}

quad_dot! {
    /// The same on 512 bits.
    ByteDot512: Avx512, Avx512, signed: true {
        add: |sums, codes, a| {
            let signed = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(codes), _mm512_setzero_si512(), a);
            let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(codes), signed);
            in_order512(_mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))))
        },
    }
}

quad_dot! {
    /// For whole bytes, beside activations that are `Split`.
    SplitDot256: Avx2, Avx2, signed: false {
        add: |sums, codes, a| {
            let pairs = _mm256_maddubs_epi16(codes, a);
            in_order256(_mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
        },
    }
}

quad_dot! {
    /// The same on 512 bits.
    SplitDot512: Avx512, Avx512, signed: false {
        add: |sums, codes, a| {
            let pairs = _mm512_maddubs_epi16(codes, a);
            in_order512(_mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))))
        },
    }
}

/// The sum of each lane's two i16. The ones stay in memory, since no register is left for them.
#[target_feature(enable = "avx2")]
#[inline]
fn add_halves256(mut x: __m256i) -> __m256i {
    static ONES: __m256i = must_cast([1_i16; 16]);
    // SAFETY: it only reads the static.
    unsafe {
        asm!("vpmaddwd {0}, {0}, [{1}]", inout(ymm_reg) x, in(reg) &ONES, options(pure, readonly, nostack, preserves_flags))
    };
    x
}

#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
fn add_halves512(x: __m512i) -> __m512i {
    _mm512_madd_epi16(x, _mm512_set1_epi16(1))
}

/// Implements [`SplitDot`] with one width's instructions.
macro_rules! split_dot {
    ($name:ident, $vector:ty: $in_order:ident $splat:ident $dot8:ident $widen:ident $add16:ident $add32:ident $abs8:ident $abs16:ident $less_floored:ident $and:ident $shift16:ident $dot16:ident) => {
        impl SplitDot for $name {
            #[inline(always)]
            unsafe fn add_two(
                sums: Lanes<Self>,
                codes: [Lanes<Self>; 2],
                a: [Lanes<Self>; 2],
            ) -> Lanes<Self> {
                let [codes, a]: [[$vector; 2]; 2] = must_cast([codes, a]);
                // SAFETY: the caller vouches for the instructions.
                must_cast(unsafe {
                    let fours = $add16($dot8(codes[0], a[0]), $dot8(codes[1], a[1]));
                    $in_order($add32(must_cast(sums), $widen(fours)))
                })
            }

            /// Four activations are safe if those of each sign add up to at most 128. The larger of
            /// those two sums is half of `Σ|a| + |Σa|`.
            #[inline(always)]
            unsafe fn excess(a: [Lanes<Self>; 2]) -> Lanes<Self> {
                let [a, b]: [$vector; 2] = must_cast(a);
                // SAFETY: the caller vouches for the instructions.
                must_cast(unsafe {
                    let ones = $splat(0x0101);
                    let magnitudes = $add16($dot8($abs8(a), ones), $dot8($abs8(b), ones));
                    let sum = $add16($dot8(ones, a), $dot8(ones, b));
                    $less_floored($add16(magnitudes, $abs16(sum)), $splat(256))
                })
            }

            #[inline(always)]
            unsafe fn words(codes: Lanes<Self>, are_odd: bool) -> Lanes<Self> {
                let codes = must_cast(codes);
                // SAFETY: the caller vouches for the instructions.
                must_cast(unsafe {
                    if are_odd { $shift16::<8>(codes) } else { $and(codes, $splat(0xff)) }
                })
            }

            #[inline(always)]
            unsafe fn add_words(
                sums: Lanes<Self>,
                codes: Lanes<Self>,
                a: Lanes<Self>,
            ) -> Lanes<Self> {
                let [sums, codes, a]: [$vector; 3] = must_cast([sums, codes, a]);
                // SAFETY: the caller vouches for the instructions.
                must_cast(unsafe { $in_order($add32(sums, $dot16(codes, a))) })
            }
        }
    };
}

split_dot! {
    SplitDot256, __m256i: in_order256 _mm256_set1_epi16 _mm256_maddubs_epi16 add_halves256
    _mm256_add_epi16 _mm256_add_epi32 _mm256_abs_epi8 _mm256_abs_epi16 _mm256_subs_epu16
    _mm256_and_si256 _mm256_srli_epi16 _mm256_madd_epi16
}
split_dot! {
    SplitDot512, __m512i: in_order512 _mm512_set1_epi16 _mm512_maddubs_epi16 add_halves512
    _mm512_add_epi16 _mm512_add_epi32 _mm512_abs_epi8 _mm512_abs_epi16 _mm512_subs_epu16
    _mm512_and_si512 _mm512_srli_epi16 _mm512_madd_epi16
}

quad_dot! {
    /// `vpdpbusd` on 256 bits.
    VnniDot256: AvxVnni, Avx2, signed: false {
        add: |sums, codes, a| in_order256(_mm256_dpbusd_avx_epi32(sums, codes, a)),
    }
}

quad_dot! {
    /// `vpdpbusd` on 512 bits.
    VnniDot512: Avx512Vnni, Avx512, signed: false {
        add: |sums, codes, a| in_order512(_mm512_dpbusd_epi32(sums, codes, a)),
    }
}
