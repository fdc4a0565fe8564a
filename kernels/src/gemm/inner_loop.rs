//! What an instruction set supplies to make a microkernel: one step of its loop along K.

use graphc_ir::{DType, Element};
use graphc_plan::machine::MAX_MR;

use super::header::Header;
use super::walk::walk;
use crate::abi::GemmArgs;
use crate::simd::{Simd, Token};

/// A microkernel's accumulators. The rows that a shape does not use are compiled away.
pub type Accumulators<S, const VECTORS: usize> = [[<S as Simd>::Vector; VECTORS]; MAX_MR];

/// Where one step along K finds its operands.
#[derive(Clone, Copy)]
pub struct Cursor<S: Simd> {
    /// Where each row of activations starts.
    pub rows: [*const u8; MAX_MR],
    /// The bytes from there to this step's activations.
    pub offset: usize,
    /// This step's weights.
    pub weights: *const u8,
    /// The scales and zero points of this step's group.
    pub header: Header<S>,
}

impl<S: Simd> Cursor<S> {
    /// This step's activations in one row.
    #[inline(always)]
    pub fn activations<T>(&self, row: usize) -> *const T {
        self.rows[row].wrapping_add(self.offset).cast()
    }

    /// Moves on along K, in a panel of this many vectors.
    #[inline(always)]
    pub fn advance<L: InnerLoop>(&mut self, steps: usize, vectors: usize) {
        self.weights =
            self.weights.wrapping_add(steps * vectors * L::Simd::LANES * L::COLUMN_BYTES);
        self.offset = self.offset.wrapping_add(steps * L::ROW_BYTES);
    }
}

/// A microkernel's arithmetic: the body of its loop along K.
pub trait InnerLoop: Sized {
    /// What its instructions need.
    type Token: Token;
    /// Its vectors, which a CPU with `Token` has.
    type Simd: Simd;
    /// The type of the activations.
    type Activation: Element;
    /// The type of the accumulators.
    const ACCUMULATOR: DType = Self::Activation::DTYPE.accumulator();
    /// How far one step goes along K.
    const INTERLEAVE: usize;
    /// The bytes that one row of activations takes in one step.
    const ROW_BYTES: usize = Self::INTERLEAVE * size_of::<Self::Activation>();
    /// The bytes that one column takes in one step.
    const COLUMN_BYTES: usize;
    /// Whether each group starts with a header.
    const SCALED: bool = false;
    /// The steps in a [`burst`](Self::burst).
    const BURST: usize = 1;

    /// Adds one step's products to the accumulators.
    ///
    /// # Safety
    /// The CPU has `Token`, and the operands can be read for this shape.
    unsafe fn step<const ROWS: usize, const VECTORS: usize>(
        s: Self::Simd,
        acc: &mut Accumulators<Self::Simd, VECTORS>,
        cursor: &Cursor<Self::Simd>,
    );

    /// Takes several steps in fewer instructions, with the same result.
    ///
    /// # Safety
    /// As for that many of [`step`](Self::step).
    #[inline(always)]
    unsafe fn burst<const ROWS: usize, const VECTORS: usize>(
        s: Self::Simd,
        acc: &mut Accumulators<Self::Simd, VECTORS>,
        cursor: &Cursor<Self::Simd>,
    ) {
        let mut cursor = *cursor;
        unrolled!(for _step in 0..Self::BURST => {
            // SAFETY: the caller vouches for each step.
            unsafe { Self::step::<ROWS, VECTORS>(s, acc, &cursor) };
            cursor.advance::<Self>(1, VECTORS);
        });
    }

    /// Adds all of K to the accumulators.
    ///
    /// # Safety
    /// The CPU has `Token`, and the arguments are valid for this shape.
    #[inline(always)]
    unsafe fn accumulate<const ROWS: usize, const VECTORS: usize>(
        s: Self::Simd,
        acc: &mut Accumulators<Self::Simd, VECTORS>,
        arguments: &GemmArgs,
    ) {
        // SAFETY: the contract is the same.
        unsafe { walk::<Self, ROWS, VECTORS>(s, acc, arguments, 0) }
    }

    /// Turns accumulators from row order into the order that `step` keeps them in, and back again.
    #[inline(always)]
    fn rearrange<const ROWS: usize, const VECTORS: usize>(
        _: Self::Simd,
        _: &mut Accumulators<Self::Simd, VECTORS>,
    ) {
    }
}

/// Declares an [`InnerLoop`] whose step takes one instruction or so for each vector of
/// accumulators.
macro_rules! dot_product {
    (
        $(#[$doc:meta])*
        $name:ident: $token:ty, $simd:ty, [$activation:ty; $interleave:literal] * $weight:ty {
            $(burst: $burst:literal,)?
            activations: |$row:ident| $activations:expr,
            weights: |$s:pat_param, $columns:ident| $weights:expr,
            add: |$sum:ident, $a:ident, $b:ident| $add:expr,
        }
    ) => {
        $(#[$doc])*
        pub struct $name;

        impl $crate::gemm::inner_loop::InnerLoop for $name {
            type Token = $token;
            type Simd = $simd;
            type Activation = $activation;
            const INTERLEAVE: usize = $interleave;
            const COLUMN_BYTES: usize = $interleave * size_of::<$weight>();
            $(const BURST: usize = $burst;)?

            #[inline(always)]
            unsafe fn step<const ROWS: usize, const VECTORS: usize>(
                s: $simd,
                acc: &mut $crate::gemm::inner_loop::Accumulators<$simd, VECTORS>,
                cursor: &$crate::gemm::inner_loop::Cursor<$simd>,
            ) {
                let (mut weights, $s) = ([s.zero(); VECTORS], s);
                // SAFETY: the caller vouches for the instructions and the operands.
                unsafe {
                    unrolled!(for vector in 0..VECTORS => {
                        let skipped = vector * <$simd>::LANES * Self::COLUMN_BYTES;
                        let $columns = cursor.weights.add(skipped).cast::<$weight>();
                        weights[vector] = $weights;
                    });
                    unrolled!(for row in 0..ROWS => {
                        let $row = cursor.activations::<$activation>(row);
                        let $a = $activations;
                        for ($sum, $b) in acc[row].iter_mut().zip(weights) {
                            *$sum = {
                                let $sum = *$sum;
                                $add
                            };
                        }
                    });
                }
            }
        }
    };
}
pub(crate) use dot_product;
