//! Inner loops on dot-product and matrix instructions, for int8 and bf16. Stable Rust has no
//! intrinsics for most of them.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::must_cast as cast;
use half::bf16;

use super::neon::{Neon, Vector};
use crate::gemm::blocks::quad_dot;
use crate::gemm::inner_loop::{Accumulators, Cursor, InnerLoop, dot_product};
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
///
/// Unless it is `pure` it stays in the order written, for loops that only just fit the registers.
macro_rules! instruction {
    ($name:ident $(<$lane:ident>)?, $feature:literal, $text:literal $(, $pure:ident)?) => {
        #[target_feature(enable = $feature)]
        #[inline]
        fn $name $(<const $lane: i32>)? (mut sum: Vector, a: Vector, b: Vector) -> Vector {
            // SAFETY: the function has the feature, and the instruction touches only registers.
            unsafe {
                asm!(
                    $text, inout(vreg) sum, in(vreg) a, in(vreg) b, $(const $lane,)?
                    options($($pure,)? nomem, nostack, preserves_flags),
                );
            }
            sum
        }
    };
}

instruction!(fmla<LANE>, "neon", "fmla {:v}.4s, {:v}.4s, {:v}.s[{}]", pure);
instruction!(sdot<LANE>, "dotprod", "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", pure);
instruction!(smmla, "i8mm", "smmla {:v}.4s, {:v}.16b, {:v}.16b");
instruction!(bfmmla, "bf16", "bfmmla {:v}.4s, {:v}.8h, {:v}.8h");

/// The vector of weights that is `index` vectors on from this step's first.
#[inline(always)]
unsafe fn weights(cursor: &Cursor<Neon>, index: usize) -> Vector {
    // SAFETY: the caller vouches for it.
    unsafe { cursor.weights.cast::<Vector>().add(index).read_unaligned() }
}

dot_product! {
    /// `smull`, then `sadalp`. No product of two `i8` overflows 16 bits.
    BytePairs: Neon, Neon, [i8; 2] * i8 {
        burst: 4,
        activations: |row| cast::<_, int8x8_t>(vdup_n_s16(row.cast::<i16>().read_unaligned())),
        weights: |_, columns| cast(vcombine_s8(vld1_s8(columns), vdup_n_s8(0))),
        add: |sum, a, b| cast(vpadalq_s16(cast(sum), vmull_s8(a, vget_low_s8(cast(b))))),
    }
}

quad_dot! {
    /// `smull`, `addp` and `sadalp`. Two products fit 16 bits, since no activation is −128.
    WidenedDot: Neon, Neon, signed: true {
        add: |sums, codes, a| {
            let low = vmull_s8(vget_low_s8(codes), vget_low_s8(a));
            vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(codes, a)))
        },
    }
}

quad_dot! {
    /// `sdot`.
    SignedDot: NeonDotprod, Neon, signed: true {
        add: |sums, codes, a| sdot::<0>(sums, codes, a),
    }
}

/// The items of an [`InnerLoop`] that has a function `steps`, and takes `bytes` of each row in a
/// step. A burst takes a whole vector of each.
macro_rules! by_steps {
    ($token:ty, $element:ty, $bytes:literal) => {
        type Token = $token;
        type Simd = Neon;
        type Activation = $element;
        const INTERLEAVE: usize = $bytes / size_of::<$element>();
        const COLUMN_BYTES: usize = $bytes;
        const BURST: usize = 16 / $bytes;

        #[inline(always)]
        unsafe fn step<const ROWS: usize, const VECTORS: usize>(
            s: Neon,
            acc: &mut Accumulators<Neon, VECTORS>,
            cursor: &Cursor<Neon>,
        ) {
            // SAFETY: the caller vouches for that many steps.
            unsafe { Self::steps::<1, ROWS, VECTORS>(s, acc, cursor) }
        }

        #[inline(always)]
        unsafe fn burst<const ROWS: usize, const VECTORS: usize>(
            s: Neon,
            acc: &mut Accumulators<Neon, VECTORS>,
            cursor: &Cursor<Neon>,
        ) {
            // SAFETY: the caller vouches for that many steps.
            unsafe { Self::steps::<{ 16 / $bytes }, ROWS, VECTORS>(s, acc, cursor) }
        }
    };
}

/// Declares an inner loop whose instruction takes one lane of activations, so that one load serves
/// four steps.
macro_rules! lane_loop {
    ($(#[$doc:meta])* $name:ident: $token:ty, $element:ty, $instruction:ident) => {
        $(#[$doc])*
        pub struct $name;

        impl $name {
            /// The step that is `LANE` steps on, with its activations in that lane.
            #[inline(always)]
            unsafe fn by_lane<const LANE: i32, const ROWS: usize, const VECTORS: usize>(
                acc: &mut Accumulators<Neon, VECTORS>,
                rows: [Vector; ROWS],
                cursor: &Cursor<Neon>,
            ) {
                // SAFETY: the caller vouches for the instruction and the operands.
                unsafe {
                    unrolled!(for vector in 0..VECTORS => {
                        let columns = weights(cursor, LANE as usize * VECTORS + vector);
                        for (acc, row) in acc.iter_mut().zip(rows) {
                            acc[vector] = $instruction::<LANE>(acc[vector], columns, row);
                        }
                    });
                }
            }

            #[inline(always)]
            unsafe fn steps<const STEPS: usize, const ROWS: usize, const VECTORS: usize>(
                s: Neon,
                acc: &mut Accumulators<Neon, VECTORS>,
                cursor: &Cursor<Neon>,
            ) {
                // SAFETY: the caller vouches for the instruction and the operands.
                unsafe {
                    let rows = load_rows(s, cursor, STEPS);
                    Self::by_lane::<0, ROWS, VECTORS>(acc, rows, cursor);
                    if const { STEPS == 4 } {
                        Self::by_lane::<1, ROWS, VECTORS>(acc, rows, cursor);
                        Self::by_lane::<2, ROWS, VECTORS>(acc, rows, cursor);
                        Self::by_lane::<3, ROWS, VECTORS>(acc, rows, cursor);
                    }
                }
            }
        }

        impl InnerLoop for $name {
            by_steps!($token, $element, 4);
        }
    };
}

/// The next `lanes` times 4 bytes of each row's activations.
#[inline(always)]
unsafe fn load_rows<const ROWS: usize>(
    s: Neon,
    cursor: &Cursor<Neon>,
    lanes: usize,
) -> [Vector; ROWS] {
    let mut rows = [s.zero(); ROWS];
    // SAFETY: the caller vouches for them.
    unsafe {
        unrolled!(for row in 0..ROWS => rows[row] = s.load(cursor.activations::<f32>(row), lanes))
    };
    rows
}

lane_loop! {
    /// `fmla`.
    FloatLanes: Neon, f32, fmla
}
lane_loop! {
    /// `sdot`.
    ByteQuads: NeonDotprod, i8, sdot
}

/// The low halves of two vectors, side by side, and then the high halves.
#[inline(always)]
fn zip_halves(_: Neon, a: Vector, mut b: Vector) -> [Vector; 2] {
    let low;
    // SAFETY: the token proves NEON, and the instructions touch only registers.
    unsafe {
        asm!(
            "zip1 {low:v}.2d, {a:v}.2d, {b:v}.2d",
            "zip2 {b:v}.2d, {a:v}.2d, {b:v}.2d",
            low = out(vreg) low, a = in(vreg) a, b = inout(vreg) b,
            options(nomem, nostack, preserves_flags),
        );
    }
    [low, b]
}

/// Declares an inner loop whose instruction takes 8 bytes from each of two rows and two columns.
///
/// The registers of two rows then hold 2 × 2 squares: the first those of each vector's first
/// two columns, and the second those of its last two. An odd row is paired with itself.
macro_rules! square_loop {
    ($(#[$doc:meta])* $name:ident: $token:ty, $element:ty, $instruction:ident) => {
        $(#[$doc])*
        pub struct $name;

        impl $name {
            #[inline(always)]
            unsafe fn steps<const STEPS: usize, const ROWS: usize, const VECTORS: usize>(
                s: Neon,
                acc: &mut Accumulators<Neon, VECTORS>,
                cursor: &Cursor<Neon>,
            ) {
                let mut pairs = [[s.zero(); 2]; ROWS];
                // SAFETY: the caller vouches for the instruction and the operands.
                unsafe {
                    let rows = load_rows::<ROWS>(s, cursor, 2 * STEPS);
                    for pair in 0..ROWS.div_ceil(2) {
                        pairs[pair] = zip_halves(s, rows[2 * pair], rows[(2 * pair + 1).min(ROWS - 1)]);
                    }
                    unrolled!(for step in 0..STEPS => unrolled!(for index in 0..2 * VECTORS => {
                        let columns = weights(cursor, step * 2 * VECTORS + index);
                        for pair in 0..ROWS.div_ceil(2) {
                            let sum = &mut acc[2 * pair + index % 2][index / 2];
                            *sum = $instruction(*sum, pairs[pair][step], columns);
                        }
                    }));
                }
            }
        }

        impl InnerLoop for $name {
            by_steps!($token, $element, 8);

            #[inline(always)]
            fn rearrange<const ROWS: usize, const VECTORS: usize>(s: Neon, acc: &mut Accumulators<Neon, VECTORS>) {
                for [upper, lower] in acc.as_chunks_mut().0.iter_mut().take(ROWS.div_ceil(2)) {
                    for (upper, lower) in upper.iter_mut().zip(lower) {
                        [*upper, *lower] = zip_halves(s, *upper, *lower);
                    }
                }
            }
        }
    };
}

square_loop! {
    /// `smmla`.
    ByteSquares: NeonI8mm, i8, smmla
}
square_loop! {
    /// `bfmmla`, which takes denormal numbers for 0 and rounds to odd.
    Bf16Squares: NeonBf16, bf16, bfmmla
}
