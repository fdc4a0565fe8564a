//! f32 activations times weights that are, or are widened to, f32.

use std::marker::PhantomData;

use graphc_ir::Element;

use super::header::Header;
use super::inner_loop::{Accumulators, Cursor, InnerLoop};
use super::microkernel::MAX_VECTORS;
use crate::abi::BlockArgs;
use crate::memory::disguised;
use crate::simd::Simd;

/// An encoding that stands for f32 weights. A microkernel and `Widen` decode it alike, to the bit.
pub trait Weights {
    /// The rows in one step.
    const INTERLEAVE: usize = 1;
    /// The bytes that one column takes in one step.
    const COLUMN_BYTES: usize;
    /// Whether each group starts with a header.
    const SCALED: bool = false;

    /// One vector of weights, in `row` of a step.
    ///
    /// # Safety
    /// The step can be read.
    unsafe fn decode<S: Simd>(
        s: S,
        step: *const u8,
        header: &Header<S>,
        row: usize,
        vector: usize,
    ) -> S::Vector;
}

impl<T: Element> Weights for T {
    const COLUMN_BYTES: usize = size_of::<T>();

    #[inline(always)]
    unsafe fn decode<S: Simd>(
        s: S,
        step: *const u8,
        _: &Header<S>,
        _: usize,
        vector: usize,
    ) -> S::Vector {
        // SAFETY: the caller vouches for the step.
        unsafe { s.load(step.cast::<T>().add(vector * S::LANES), S::LANES) }
    }
}

/// Two rows of bf16 in each lane, so that one shift or one mask makes a vector of f32.
pub struct Bf16Pairs;

impl Weights for Bf16Pairs {
    const INTERLEAVE: usize = 2;
    const COLUMN_BYTES: usize = 4;

    #[inline(always)]
    unsafe fn decode<S: Simd>(
        s: S,
        step: *const u8,
        _: &Header<S>,
        row: usize,
        vector: usize,
    ) -> S::Vector {
        // A tall microkernel has no registers to keep the pairs in, so the second row loads them
        // again.
        let step = if row == 0 { step } else { disguised(step) };
        // SAFETY: the caller vouches for the step.
        let pairs = unsafe { s.load(step.cast::<u32>().add(vector * S::LANES), S::LANES) };
        if row == 0 { s.shift_left(pairs, 16) } else { s.and(pairs, s.int_splat(-1 << 16)) }
    }
}

/// Codes of `BITS` bits. A step has one word of each column.
pub struct Scaled<const BITS: usize>;

/// Where in a word the code of a step's `row` starts. Four rows take the same bits of its four
/// bytes, so that one shift and one mask suit them to a dot product.
#[inline(always)]
pub const fn position(bits: usize, row: usize) -> usize {
    row % 4 * 8 + row / 4 * bits
}

impl<const BITS: usize> Weights for Scaled<BITS> {
    const INTERLEAVE: usize = 32 / BITS;
    const COLUMN_BYTES: usize = 4;
    const SCALED: bool = true;

    #[inline(always)]
    unsafe fn decode<S: Simd>(
        s: S,
        step: *const u8,
        header: &Header<S>,
        row: usize,
        vector: usize,
    ) -> S::Vector {
        // SAFETY: the caller vouches for the step.
        let words = unsafe { s.load(step.cast::<u32>().add(vector * S::LANES), S::LANES) };
        // A code stays in its byte, and the multiply-add brings it down. Only a sign is in the way.
        let byte = if BITS == 8 && row % 4 == 3 { 0 } else { position(BITS, row % 4) };
        let words = s.shift_right(words, (position(BITS, row) - byte) as i32);
        let field = s.and(words, s.int_splat(((1 << BITS) - 1) << byte));
        let minus_zero = s.xor(header.zeros[vector], s.splat(-0.0));
        let level = s.scale_add(s.int_to_float(field), 1.0 / (1 << byte) as f32, minus_zero);
        s.mul(level, header.scales[vector])
    }
}

/// Runs a body for each row of a step. Four at a time are unrolled, so that where their codes lie
/// differs by constants.
macro_rules! for_rows {
    ($row:ident in $weights:ty => $body:expr) => {
        for quad in 0..<$weights>::INTERLEAVE.div_ceil(4) {
            unrolled!(for within in 0..(if <$weights>::INTERLEAVE < 4 { <$weights>::INTERLEAVE } else { 4 }) => {
                let $row = 4 * quad + within;
                $body
            })
        }
    };
}

/// The inner loop for f32 activations and weights in `W`, by multiply-add.
pub struct Floats<S, W>(PhantomData<(S, W)>);

impl<S: Simd, W: Weights> InnerLoop for Floats<S, W> {
    type Token = S;
    type Simd = S;
    type Activation = f32;
    const INTERLEAVE: usize = W::INTERLEAVE;
    const COLUMN_BYTES: usize = W::COLUMN_BYTES;
    const SCALED: bool = W::SCALED;

    #[inline(always)]
    unsafe fn step<const ROWS: usize, const VECTORS: usize>(
        s: S,
        acc: &mut Accumulators<S, VECTORS>,
        cursor: &Cursor<S>,
    ) {
        // SAFETY: the caller vouches for the operands.
        unsafe { for_rows!(inner in W => Self::add_row::<ROWS, VECTORS>(s, acc, cursor, inner)) }
    }
}

impl<S: Simd, W: Weights> Floats<S, W> {
    /// Adds the products with one row of a step's weights.
    #[inline(always)]
    unsafe fn add_row<const ROWS: usize, const VECTORS: usize>(
        s: S,
        acc: &mut Accumulators<S, VECTORS>,
        cursor: &Cursor<S>,
        inner: usize,
    ) {
        let mut weights = [s.zero(); VECTORS];
        // SAFETY: the caller vouches for the operands.
        unsafe {
            for (vector, weights) in weights.iter_mut().enumerate() {
                *weights = W::decode(s, cursor.weights, &cursor.header, inner, vector);
            }
            unrolled!(for row in 0..ROWS => {
                let activation = *cursor.activations::<f32>(row).add(inner);
                for (sum, &weights) in acc[row].iter_mut().zip(&weights) {
                    *sum = s.scale_add(weights, activation, *sum);
                }
            });
        }
    }
}

/// `Widen`.
#[inline(always)]
pub unsafe fn widen<S: Simd, W: Weights>(s: S, arguments: &BlockArgs) {
    let (vectors, mut left) = (arguments.columns.div_ceil(S::LANES), arguments.rows);
    let (width, mut header) = (vectors * S::LANES, Header::blank(s));
    let mut from = arguments.inputs[0].row::<u8>(0).cast_const();
    let mut to = arguments.outputs[0].row::<f32>(0);
    // SAFETY: by the contract, both panels have this width and K, and these groups.
    unsafe {
        let groups = arguments.groups();
        let group = if W::SCALED { groups.size as usize } else { left };
        while left > 0 && width > 0 {
            if W::SCALED {
                header = Header::read(s, groups, &mut from, vectors);
            }
            for _ in 0..group.min(left) / W::INTERLEAVE {
                for vector in 0..vectors.min(MAX_VECTORS) {
                    for_rows!(row in W => {
                        let weights = W::decode(s, from, &header, row, vector);
                        s.store(to.add(row * width + vector * S::LANES), S::LANES, weights);
                    });
                }
                (from, to) = (from.add(width * W::COLUMN_BYTES), to.add(width * W::INTERLEAVE));
            }
            left -= group.min(left);
        }
    }
}
