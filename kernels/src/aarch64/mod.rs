//! The rows for AArch64.

#[cfg(target_arch = "aarch64")]
mod inner_loops;
#[cfg(target_arch = "aarch64")]
mod neon;

#[cfg(target_arch = "aarch64")]
use {inner_loops::*, neon::Neon};

use crate::table::Table;

/// Adds them to the table.
pub fn declare(table: &mut Table) {
    vector_rows!([table, Neon, Neon, target_arch = "aarch64"]);
    narrow_rows! { [table, Neon, Neon, target_arch = "aarch64"] Neon, 4 or 3 x 4 x 4 }
    packs! { [table, Neon, Neon, target_arch = "aarch64"]
        F32 / 1, 4 x 4;
        I8 / 2, 4 x 4;
        I8 / 4, 4 x 4;
        I8 / 8, 4 x 4;
        BF16 / 4, 4 x 4;
    }
    microkernels! { [table, Neon, Neon, target_arch = "aarch64"]
        F32 * F32 / 1, 6 x 4 x 4 => FloatLanes;
        I8 * I8 / 2, 5 x 4 x 4 => BytePairs;
    }
    block_microkernels! { [table, Neon, Neon, target_arch = "aarch64"] 4 x 4 x 4 => WidenedDot, WidenedDot }
    block_microkernels! { [table, NeonDotprod, Neon, target_arch = "aarch64"] 4 x 4 x 4 => SignedDot, SignedDot }
    microkernels! { [table, NeonDotprod, Neon, target_arch = "aarch64"] I8 * I8 / 4, 6 x 4 x 4 => ByteQuads; }
    microkernels! { [table, NeonI8mm, Neon, target_arch = "aarch64"] I8 * I8 / 8, 6 x 4 x 4 => ByteSquares; }
    microkernels! { [table, NeonBf16, Neon, target_arch = "aarch64"] BF16 * BF16 / 4, 6 x 4 x 4 => Bf16Squares; }
}
