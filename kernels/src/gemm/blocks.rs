//! Activations in int8 blocks times quantised weights.
//!
//! A block's products are added up exactly, as integers. Only their sum meets the scales.

use std::marker::PhantomData;

use graphc_ir::{DType, QuantizedMatMul, RowQuantization};
use graphc_plan::machine::RowFormat;

use super::header::Header;
use super::inner_loop::{Accumulators, Cursor, InnerLoop};
use crate::abi::BlockArgs;
use crate::simd::{Simd, Token};
use crate::vector::math::{self, ROUNDER};
use crate::vector::reduce;

const BLOCK: usize = QuantizedMatMul::BLOCK;

/// An instruction set's dot product of the four codes in each lane with four activations.
pub trait QuadDot {
    /// What its instructions need.
    type Token: Token;
    /// Its vectors.
    type Simd: Simd;
    /// Whether it takes codes as `i8`. Those of 8 bits are then lowered by 128.
    const IS_SIGNED: bool;

    /// Adds to sums in a form of its own, which start as zeros and hold a block.
    ///
    /// # Safety
    /// The CPU has `Token`.
    unsafe fn add(sums: Lanes<Self>, codes: Lanes<Self>, activations: Lanes<Self>) -> Lanes<Self>;

    /// Such sums as i32.
    ///
    /// # Safety
    /// The CPU has `Token`.
    unsafe fn total(sums: Lanes<Self>) -> Lanes<Self>;
}

/// A vector of a [`QuadDot`].
pub type Lanes<D> = <<D as QuadDot>::Simd as Simd>::Vector;

/// Declares a [`QuadDot`].
macro_rules! quad_dot {
    (
        $(#[$doc:meta])*
        $name:ident: $token:ty, $simd:ty, signed: $is_signed:literal {
            add: |$sums:ident, $codes:ident, $a:ident| $add:expr,
            $(total: $total:expr,)?
        }
    ) => {
        $(#[$doc])*
        pub struct $name;

        #[allow(unused_unsafe)]
        impl $crate::gemm::blocks::QuadDot for $name {
            type Token = $token;
            type Simd = $simd;
            const IS_SIGNED: bool = $is_signed;

            #[inline(always)]
            unsafe fn add(
                $sums: $crate::gemm::blocks::Lanes<Self>,
                $codes: $crate::gemm::blocks::Lanes<Self>,
                $a: $crate::gemm::blocks::Lanes<Self>,
            ) -> $crate::gemm::blocks::Lanes<Self> {
                use bytemuck::must_cast;
                let ($sums, $codes, $a) = (must_cast($sums), must_cast($codes), must_cast($a));
                // SAFETY: the caller vouches for the instructions.
                must_cast(unsafe { $add })
            }

            #[inline(always)]
            unsafe fn total(
                $sums: $crate::gemm::blocks::Lanes<Self>,
            ) -> $crate::gemm::blocks::Lanes<Self> {
                $(
                    let $sums = bytemuck::must_cast($sums);
                    // SAFETY: the caller vouches for the instructions.
                    let $sums = bytemuck::must_cast(unsafe { $total });
                )?
                $sums
            }
        }
    };
}
pub(crate) use quad_dot;

/// The inner loop for codes of `BITS` bits. A step is a block.
pub struct Blocks<D, const BITS: usize>(PhantomData<D>);

impl<D: QuadDot, const BITS: usize> Blocks<D, BITS> {
    const IS_LOWERED: bool = D::IS_SIGNED && BITS == 8;

    /// Adds the products with four of a block's activations.
    #[inline(always)]
    unsafe fn add_quad<const ROWS: usize, const VECTORS: usize>(
        s: D::Simd,
        sums: &mut [[Lanes<D>; VECTORS]; ROWS],
        cursor: &Cursor<D::Simd>,
        quad: usize,
    ) {
        let (word, shift) = (quad * BITS / 8, (quad * BITS % 8) as i32);
        let (lanes, mut codes) = (D::Simd::LANES, [s.zero(); VECTORS]);
        let in_each_byte = |byte: u8| i32::from_ne_bytes([byte; 4]);
        // SAFETY: the caller vouches for the instructions and the operands.
        unsafe {
            unrolled!(for vector in 0..VECTORS => {
                let words = s.load(cursor.weights.cast::<u32>().add((word * VECTORS + vector) * lanes), lanes);
                codes[vector] = match Self::IS_LOWERED {
                    true => s.xor(words, s.int_splat(in_each_byte(0x80))),
                    false => s.and(s.shift_right(words, shift), s.int_splat(in_each_byte(u8::MAX >> (8 - BITS)))),
                };
            });
            unrolled!(for row in 0..ROWS => {
                let four = s.int_splat(cursor.activations::<i32>(row).add(quad).read_unaligned());
                unrolled!(for vector in 0..VECTORS => sums[row][vector] = D::add(sums[row][vector], codes[vector], four));
            });
        }
    }
}

impl<D: QuadDot, const BITS: usize> InnerLoop for Blocks<D, BITS> {
    type Token = D::Token;
    type Simd = D::Simd;
    type Activation = i8;
    const ACCUMULATOR: DType = DType::F32;
    const INTERLEAVE: usize = BLOCK;
    const ROW_BYTES: usize = RowFormat::BLOCK_BYTES;
    const COLUMN_BYTES: usize = BLOCK * BITS / 8;
    const SCALED: bool = true;

    #[inline(always)]
    unsafe fn step<const ROWS: usize, const VECTORS: usize>(
        s: D::Simd,
        acc: &mut Accumulators<D::Simd, VECTORS>,
        cursor: &Cursor<D::Simd>,
    ) {
        let Header { scales, mut zeros } = cursor.header;
        let mut sums = [[s.zero(); VECTORS]; ROWS];
        // The sums of a large tile leave no registers for the accumulators. In memory of their own
        // those are aligned, as the compiler's spills are not.
        let acc = if const { ROWS * VECTORS > 4 } { std::hint::black_box(acc) } else { acc };
        // SAFETY: the caller vouches for the instructions and the operands.
        unsafe {
            // Unrolling saves the first addition. That pays for its code only in the usual format.
            if const { BITS == 4 } {
                unrolled!(for quad in 0..BLOCK / 4 => Self::add_quad(s, &mut sums, cursor, quad));
            } else {
                for quad in 0..BLOCK / 4 {
                    Self::add_quad(s, &mut sums, cursor, quad);
                }
            }
            if Self::IS_LOWERED {
                unrolled!(for vector in 0..VECTORS => zeros[vector] = s.sub(zeros[vector], s.splat(128.0)));
            }
            unrolled!(for row in 0..ROWS => {
                let trailer = cursor.activations::<f32>(row).add(BLOCK / 4);
                let (scale, negated_sum) = (trailer.read_unaligned(), trailer.add(1).read_unaligned());
                unrolled!(for vector in 0..VECTORS => {
                    // All of this is below 2²⁴, and so exact in f32.
                    let sum = s.int_to_float(D::total(sums[row][vector]));
                    let centred = s.scale_add(zeros[vector], negated_sum, sum);
                    acc[row][vector] = s.scale_add(s.mul(centred, scales[vector]), scale, acc[row][vector]);
                });
            });
        }
    }
}

/// `PackRows` as `Blocks`.
#[inline(always)]
pub unsafe fn pack_rows<S: Simd>(s: S, arguments: &BlockArgs) {
    let (levels, blocks) = (RowQuantization::INT8.levels.0, arguments.columns / BLOCK);
    for row in 0..arguments.rows {
        let (x, y) = (arguments.inputs[0].row::<f32>(row), arguments.outputs[0].row::<i8>(row));
        let block = |index: usize| {
            let to = y.wrapping_add(index * RowFormat::BLOCK_BYTES);
            (x.wrapping_add(index * BLOCK), to, to.wrapping_add(BLOCK).cast::<f32>())
        };
        // SAFETY: by the contract, both rows have so many blocks.
        unsafe {
            // All scales come first, so that no division waits for another.
            for (x, _, trailer) in (0..blocks).map(block) {
                let mut magnitudes = s.zero();
                for column in (0..BLOCK).step_by(S::LANES) {
                    // Magnitudes are ordered as their bits are, with NaN above them all.
                    magnitudes =
                        s.int_max(magnitudes, math::abs(s, s.load(x.add(column), S::LANES)));
                }
                trailer.write_unaligned(reduce::greatest_or_nan(s, magnitudes) / levels);
            }
            for (x, y, trailer) in (0..blocks).map(block) {
                let (scale, mut sum) = (s.splat(trailer.read_unaligned()), s.zero());
                for column in (0..BLOCK).step_by(S::LANES) {
                    let steps = s.div(s.load(x.add(column), S::LANES), scale);
                    let kept = s.select(s.is_nan(steps), s.zero(), s.clamp(steps, -levels, levels));
                    let rounded = s.add(kept, s.splat(ROUNDER));
                    s.store(y.add(column), S::LANES, rounded);
                    sum = s.add(sum, s.sub(s.splat(ROUNDER), rounded));
                }
                trailer.add(1).write_unaligned(s.total(sum));
            }
        }
    }
}
