//! Dot products of codes with int8 activations.
//!
//! `vpmaddubsw` saturates where two large products meet, so each says why none do.

use std::arch::asm;
use std::arch::x86_64::*;

use super::inner_loops::{Avx512Vnni, AvxVnni};
use super::{Avx2, Avx512};
use crate::gemm::blocks::quad_dot;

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
            _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
        },
    }
}

quad_dot! {
    /// The same on 512 bits.
    SplitDot512: Avx512, Avx512, signed: false {
        add: |sums, codes, a| {
            let pairs = _mm512_maddubs_epi16(codes, a);
            _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
        },
    }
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
