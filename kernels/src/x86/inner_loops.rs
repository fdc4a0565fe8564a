//! Inner loops on dot-product instructions, for integers and bf16.
//!
//! Without VNNI, bytes are widened to 16 bits. `vpmaddubsw` is faster, but saturates unless the
//! weights are small.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use super::{Avx2, Avx512, Avx512Bf16};
use crate::gemm::inner_loop::dot_product;
use crate::simd::Simd;

token! {
    /// Proves AVX-VNNI.
    AvxVnni = "avx2,fma,f16c,avxvnni"
}
token! {
    /// Proves AVX-512 VNNI.
    Avx512Vnni = "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx512vnni"
}

/// Adds the products of pairs of i16 to i32 accumulators.
#[target_feature(enable = "avx2")]
#[inline]
fn add_products(sum: __m256, a: __m256i, b: __m256i) -> __m256 {
    _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sum), _mm256_madd_epi16(a, b)))
}

/// The same on 512 bits.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
fn add_products512(sum: __m512, a: __m512i, b: __m512i) -> __m512 {
    _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sum), _mm512_madd_epi16(a, b)))
}

dot_product! {
    /// `vpmaddwd` on 256 bits.
    WordPairs256: Avx2, Avx2, [i16; 2] * i8 {
        activations: |row| _mm256_set1_epi32(row.cast::<i32>().read_unaligned()),
        weights: |_, columns| _mm256_castsi256_ps(_mm256_cvtepi8_epi16(_mm_loadu_si128(columns.cast()))),
        add: |sum, a, b| add_products(sum, a, _mm256_castps_si256(b)),
    }
}

dot_product! {
    /// `vpmaddwd` on 256 bits, for weights that have 16 bits already.
    WideWordPairs256: Avx2, Avx2, [i16; 2] * i16 {
        activations: |row| _mm256_set1_epi32(row.cast::<i32>().read_unaligned()),
        weights: |_, columns| _mm256_loadu_ps(columns.cast()),
        add: |sum, a, b| add_products(sum, a, _mm256_castps_si256(b)),
    }
}

dot_product! {
    /// `vpmaddubsw` on 256 bits.
    SmallByteQuads256: Avx2, Avx2, [u8; 4] * i8 {
        activations: |row| _mm256_set1_epi32(row.cast::<i32>().read_unaligned()),
        weights: |_, columns| _mm256_loadu_ps(columns.cast()),
        add: |sum, a, b| {
            let pairs = _mm256_maddubs_epi16(a, _mm256_castps_si256(b));
            add_products(sum, pairs, _mm256_set1_epi16(1))
        },
    }
}

dot_product! {
    /// `vpdpbusd` on 256 bits.
    ByteQuads256: AvxVnni, Avx2, [u8; 4] * i8 {
        activations: |row| _mm256_set1_epi32(row.cast::<i32>().read_unaligned()),
        weights: |_, columns| _mm256_loadu_ps(columns.cast()),
        add: |sum, a, b| _mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(_mm256_castps_si256(sum), a, _mm256_castps_si256(b))),
    }
}

dot_product! {
    /// `vpmaddwd` on 512 bits.
    WordPairs512: Avx512, Avx512, [i16; 2] * i8 {
        activations: |row| _mm512_set1_epi32(row.cast::<i32>().read_unaligned()),
        weights: |_, columns| _mm512_castsi512_ps(_mm512_cvtepi8_epi16(_mm256_loadu_si256(columns.cast()))),
        add: |sum, a, b| add_products512(sum, a, _mm512_castps_si512(b)),
    }
}

dot_product! {
    /// `vpmaddwd` on 512 bits, for weights that have 16 bits already.
    WideWordPairs512: Avx512, Avx512, [i16; 2] * i16 {
        activations: |row| _mm512_set1_epi32(row.cast::<i32>().read_unaligned()),
        weights: |_, columns| _mm512_loadu_ps(columns.cast()),
        add: |sum, a, b| add_products512(sum, a, _mm512_castps_si512(b)),
    }
}

dot_product! {
    /// `vpmaddubsw` on 512 bits.
    SmallByteQuads512: Avx512, Avx512, [u8; 4] * i8 {
        activations: |row| _mm512_set1_epi32(row.cast::<i32>().read_unaligned()),
        weights: |_, columns| _mm512_loadu_ps(columns.cast()),
        add: |sum, a, b| {
            let pairs = _mm512_maddubs_epi16(a, _mm512_castps_si512(b));
            add_products512(sum, pairs, _mm512_set1_epi16(1))
        },
    }
}

dot_product! {
    /// `vpdpbusd` on 512 bits.
    ByteQuads512: Avx512Vnni, Avx512, [u8; 4] * i8 {
        activations: |row| _mm512_set1_epi32(row.cast::<i32>().read_unaligned()),
        weights: |_, columns| _mm512_loadu_ps(columns.cast()),
        add: |sum, a, b| _mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sum), a, _mm512_castps_si512(b))),
    }
}

dot_product! {
    /// `vdpbf16ps`, which takes denormal numbers for 0.
    Bf16Pairs512: Avx512Bf16, Avx512, [bf16; 2] * bf16 {
        activations: |row| transmute::<__m512i, __m512bh>(_mm512_set1_epi32(row.cast::<i32>().read_unaligned())),
        weights: |_, columns| _mm512_loadu_ps(columns.cast()),
        add: |sum, a, b| _mm512_dpbf16_ps(sum, a, transmute::<__m512, __m512bh>(b)),
    }
}
