//! Dot and matrix products of int8 and bf16. Stable Rust has no intrinsics for most of them.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::must_cast as cast;
use half::bf16;

use super::Neon;
use crate::gemm::tile::{Operands, Product, Sums, dot_product};
use crate::simd::Simd;

token! {
    /// Proves `sdot`.
    NeonDotprod = "neon,dotprod"
}
token! {
    /// Proves `smmla`.
    NeonI8mm = "neon,i8mm"
}
token! {
    /// Proves `bfmmla`.
    NeonBf16 = "neon,bf16"
}

/// Defines a function for an instruction that adds to its first register.
macro_rules! instruction {
    ($name:ident($operand:ty), $feature:literal, $text:literal) => {
        #[target_feature(enable = $feature)]
        #[inline]
        fn $name(mut sum: float32x4_t, a: float32x4_t, b: $operand) -> float32x4_t {
            // SAFETY: the function has the feature, and the instruction touches only registers.
            unsafe {
                asm!($text, inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags));
            }
            sum
        }
    };
}

instruction!(sdot(f32), "dotprod", "sdot {:v}.4s, {:v}.16b, {:v}.4b[0]");
instruction!(smmla(float32x4_t), "i8mm", "smmla {:v}.4s, {:v}.16b, {:v}.16b");
instruction!(bfmmla(float32x4_t), "bf16", "bfmmla {:v}.4s, {:v}.8h, {:v}.8h");

dot_product! {
    /// `smull`, then `sadalp`. No product of two `i8` overflows 16 bits.
    BytePairs: Neon, Neon, [i8; 2] * i8 {
        activations: |row| cast::<_, int8x8_t>(vdup_n_s16(row.cast::<i16>().read_unaligned())),
        weights: |_, columns| cast(vcombine_s8(vld1_s8(columns), vdup_n_s8(0))),
        add: |sum, a, b| cast(vpadalq_s16(cast(sum), vmull_s8(a, vget_low_s8(cast(b))))),
    }
}

dot_product! {
    /// `sdot`.
    ByteQuads: NeonDotprod, Neon, [i8; 4] * i8 {
        activations: |row| row.cast::<f32>().read_unaligned(),
        weights: |_, columns| columns.cast::<float32x4_t>().read_unaligned(),
        add: |sum, a, b| sdot(sum, b, a),
    }
}

/// Declares a product whose instruction takes 8 bytes from each of two rows and two columns.
///
/// The registers of two rows then hold 2 × 2 squares: the first those of each vector's first
/// two columns, and the second those of its last two. An odd row is paired with itself.
macro_rules! square_product {
    ($(#[$doc:meta])* $name:ident: $token:ty, $element:ty, $instruction:ident) => {
        $(#[$doc])*
        pub struct $name;

        impl Product for $name {
            type Token = $token;
            type Simd = Neon;
            type Activation = $element;
            const INTERLEAVE: usize = 8 / size_of::<$element>();
            const COLUMN_BYTES: usize = 8;

            #[inline(always)]
            unsafe fn step<const ROWS: usize, const VECTORS: usize>(
                s: Neon,
                sums: &mut Sums<Neon, VECTORS>,
                operands: &Operands,
            ) {
                let mut pairs = [s.zero(); 4];
                // SAFETY: the caller vouches for the instruction and the operands.
                unsafe {
                    unrolled!(for pair in 0..ROWS.div_ceil(2) => {
                        let upper = vld1_u8(operands.activations(2 * pair));
                        let lower = vld1_u8(operands.activations((2 * pair + 1).min(ROWS - 1)));
                        pairs[pair % 4] = cast(vcombine_u8(upper, lower));
                    });
                    unrolled!(for index in 0..2 * VECTORS => {
                        let columns = s.load(operands.weights.add(16 * index).cast::<f32>(), 4);
                        for pair in 0..ROWS.div_ceil(2) {
                            let sum = &mut sums[2 * pair + index % 2][index / 2];
                            *sum = $instruction(*sum, pairs[pair], columns);
                        }
                    });
                }
            }

            #[inline(always)]
            fn rearrange<const ROWS: usize, const VECTORS: usize>(_: Neon, sums: &mut Sums<Neon, VECTORS>) {
                for [upper, lower] in sums.as_chunks_mut().0.iter_mut().take(ROWS.div_ceil(2)) {
                    for (upper, lower) in upper.iter_mut().zip(lower) {
                        let (a, b) = (cast(*upper), cast(*lower));
                        // SAFETY: the token proves NEON.
                        (*upper, *lower) = unsafe { (cast(vzip1q_u64(a, b)), cast(vzip2q_u64(a, b))) };
                    }
                }
            }
        }
    };
}

square_product! {
    /// `smmla`.
    ByteSquares: NeonI8mm, i8, smmla
}
square_product! {
    /// `bfmmla`, which takes denormal numbers for 0 and rounds to odd.
    Bf16Squares: NeonBf16, bf16, bfmmla
}
