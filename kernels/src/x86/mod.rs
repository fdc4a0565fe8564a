//! The rows for x86-64.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod inner_loops;
#[cfg(target_arch = "x86_64")]
mod quad_dots;

#[cfg(target_arch = "x86_64")]
use {
    crate::gemm::floats::Floats,
    crate::gemm::split::{self, Split},
    avx2::Avx2,
    avx512::*,
    inner_loops::*,
    quad_dots::*,
};

use graphc_plan::machine::{Routine, RowFormat};

use crate::table::Table;

/// Adds them to the table.
pub fn declare(table: &mut Table) {
    vector_rows!([table, Avx2, Avx2, target_arch = "x86_64"]);
    narrow_rows! { [table, Avx2, Avx2, target_arch = "x86_64"] Avx2, 4 or 3 x 2 x 8 }
    packs! { [table, Avx2, Avx2, target_arch = "x86_64"]
        F32 / 1, 2 x 8;
        F32 / 1, 4 x 8;
        I8 / 2, 2 x 8;
        I8 / 4, 2 x 8;
        I7 / 4, 2 x 8;
        U8 / 4, 2 x 8;
        I16 / 2, 2 x 8;
    }
    microkernels! { [table, Avx2, Avx2, target_arch = "x86_64"]
        F32 * F32 / 1, 6 x 2 x 8 => Floats<Avx2, f32>;
        F32 * F32 / 1, 2 x 4 x 8 => Floats<Avx2, f32>;
        I16 * I8 / 2, 6 x 2 x 8 => WordPairs256;
        I16 * I16 / 2, 6 x 2 x 8 => WideWordPairs256;
        U8 * I7 / 4, 5 x 2 x 8 => SmallByteQuads256;
        I8 * U8 / 4, 4 x 2 x 8 => Split<SplitDot256>;
    }
    rows! { [table, Avx2, Avx2, target_arch = "x86_64"]
        Routine::PackRows(RowFormat::Split) => split::pack_rows::<_, SplitDot256>;
    }
    block_microkernels! { [table, Avx2, Avx2, target_arch = "x86_64"] 4 x 2 x 8 => NibbleDot256, ByteDot256 }
    block_microkernels! { [table, AvxVnni, Avx2, target_arch = "x86_64"] 4 x 2 x 8 => VnniDot256, VnniDot256 }
    vector_maps! { [table, Avx2, Avx2, target_arch = "x86_64"]
        Shr(x: i32, bits: i32) -> i32 = |s| s.shift_each_right(x, bits);
    }
    microkernels! { [table, AvxVnni, Avx2, target_arch = "x86_64"]
        U8 * I8 / 4, 6 x 2 x 8 => ByteQuads256;
    }

    // With 8 rows, a short matrix makes fewer passes over weights that come from main memory.
    vector_rows!([table, Avx512, Avx512, target_arch = "x86_64"]);
    narrow_rows! { [table, Avx512, Avx512, target_arch = "x86_64"] Avx512, 6 or 3 x 4 x 16 }
    packs! { [table, Avx512, Avx512, target_arch = "x86_64"]
        F32 / 1, 4 x 16;
        F32 / 1, 3 x 16;
        I8 / 2, 4 x 16;
        I8 / 4, 4 x 16;
        I8 / 4, 3 x 16;
        I7 / 4, 4 x 16;
        U8 / 4, 4 x 16;
        I16 / 2, 4 x 16;
        Scaled8 / 4, 2 x 16;
        Scaled4 / 8, 2 x 16;
        Scaled2 / 16, 2 x 16;
    }
    microkernels! { [table, Avx512, Avx512, target_arch = "x86_64"]
        F32 * F32 / 1, 6 x 4 x 16 => Floats<Avx512, f32>;
        F32 * F32 / 1, 8 x 3 x 16 => Floats<Avx512, f32>;
        I16 * I8 / 2, 6 x 4 x 16 => WordPairs512;
        I16 * I16 / 2, 6 x 4 x 16 => WideWordPairs512;
        U8 * I7 / 4, 6 x 4 x 16 => SmallByteQuads512;
        I8 * U8 / 4, 4 x 4 x 16 => Split<SplitDot512>;
    }
    rows! { [table, Avx512, Avx512, target_arch = "x86_64"]
        Routine::PackRows(RowFormat::Split) => split::pack_rows::<_, SplitDot512>;
    }
    vector_maps! { [table, Avx512, Avx512, target_arch = "x86_64"]
        Shr(x: i32, bits: i32) -> i32 = |s| s.shift_each_right(x, bits);
    }
    block_microkernels! { [table, Avx512, Avx512, target_arch = "x86_64"] 8 x 2 x 16 => NibbleDot512, ByteDot512 }
    block_microkernels! { [table, Avx512Vnni, Avx512, target_arch = "x86_64"] 8 x 2 x 16 => VnniDot512, VnniDot512 }
    microkernels! { [table, Avx512Vnni, Avx512, target_arch = "x86_64"]
        U8 * I8 / 4, 6 x 4 x 16 => ByteQuads512;
        U8 * I8 / 4, 8 x 3 x 16 => ByteQuads512;
    }

    // The int8 microkernels share their loops with the two above, and differ in how they store
    // bf16.
    microkernels! { [table, Avx512Bf16, Avx512Bf16, target_arch = "x86_64"]
        U8 * I8 / 4, 6 x 4 x 16 => ByteQuads512;
        U8 * I8 / 4, 8 x 3 x 16 => ByteQuads512;
        BF16 * BF16 / 2, 6 x 4 x 16 => Bf16Pairs512;
    }
    vector_maps! { [table, Avx512Bf16, Avx512Bf16, target_arch = "x86_64"]
        Cast(x: f32) -> half::bf16 = |s| x;
    }
}
