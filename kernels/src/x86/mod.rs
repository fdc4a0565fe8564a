//! The rows for x86-64.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod products;

#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::*, products::*};

use crate::table::Rows;

/// Adds them to the table.
pub fn declare(table: &mut Rows) {
    vector_rows!([table, Avx2, Avx2, target_arch = "x86_64"]);
    float_gemm_rows! { [table, Avx2, Avx2, target_arch = "x86_64"] Avx2, 6 or 4 x 2 x 8 }
    packs! { [table, Avx2, Avx2, target_arch = "x86_64"]
        I8 / 2, 2 x 8;
        I8 / 4, 2 x 8;
    }
    tiles! { [table, Avx2, Avx2, target_arch = "x86_64"] I16 * I8 / 2, 6 x 2 x 8 => WordPairs256; }
    tiles! { [table, AvxVnni, Avx2, target_arch = "x86_64"] U8 * I8 / 4, 6 x 2 x 8 => ByteQuads256; }

    vector_rows!([table, Avx512, Avx512, target_arch = "x86_64"]);
    float_gemm_rows! { [table, Avx512, Avx512, target_arch = "x86_64"] Avx512, 6 or 4 x 4 x 16 }
    packs! { [table, Avx512, Avx512, target_arch = "x86_64"]
        I8 / 2, 4 x 16;
        I8 / 4, 4 x 16;
        BF16 / 2, 4 x 16;
    }
    tiles! { [table, Avx512, Avx512, target_arch = "x86_64"] I16 * I8 / 2, 6 x 4 x 16 => WordPairs512; }
    tiles! { [table, Avx512Vnni, Avx512, target_arch = "x86_64"] U8 * I8 / 4, 6 x 4 x 16 => ByteQuads512; }

    // The first shares its loops with the row above, and differs in how it stores bf16.
    tiles! { [table, Avx512Bf16, Avx512Bf16, target_arch = "x86_64"]
        U8 * I8 / 4, 6 x 4 x 16 => ByteQuads512;
        BF16 * BF16 / 2, 6 x 4 x 16 => Bf16Pairs512;
    }
    vector_maps! { [table, Avx512Bf16, Avx512Bf16, target_arch = "x86_64"]
        Cast(x: f32) -> half::bf16 = |s| x;
    }
}
