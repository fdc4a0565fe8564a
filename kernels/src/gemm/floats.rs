//! f32 activations times weights that are, or are widened to, f32.

use std::marker::PhantomData;

use graphc_ir::Element;

use super::inner_loop::{Accumulators, Cursor, InnerLoop};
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

    /// One vector from `column` on, in `row` of a step of a panel that is `width` wide.
    ///
    /// # Safety
    /// The step, and the header if there is one, can be read.
    unsafe fn decode<S: Simd>(
        s: S,
        step_and_header: (*const u8, *const u8),
        width: usize,
        row: usize,
        column: usize,
    ) -> S::Vector;
}

impl<T: Element> Weights for T {
    const COLUMN_BYTES: usize = size_of::<T>();

    #[inline(always)]
    unsafe fn decode<S: Simd>(
        s: S,
        (step, _): (*const u8, *const u8),
        _: usize,
        _: usize,
        column: usize,
    ) -> S::Vector {
        // SAFETY: the caller vouches for the step.
        unsafe { s.load(step.cast::<T>().add(column), S::LANES) }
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
        (step, _): (*const u8, *const u8),
        _: usize,
        row: usize,
        column: usize,
    ) -> S::Vector {
        // A tall microkernel has no registers to keep the pairs in, so the second row loads them
        // again.
        let step = if row == 0 { step } else { disguised(step) };
        // SAFETY: the caller vouches for the step.
        let pairs = unsafe { s.load(step.cast::<u32>().add(column), S::LANES) };
        if row == 0 { s.shift_left(pairs, 16) } else { s.and(pairs, s.int_splat(-1 << 16)) }
    }
}

/// Quantised weights, `PER_BYTE` to a byte.
pub struct Scaled<const PER_BYTE: usize>;

impl<const PER_BYTE: usize> Weights for Scaled<PER_BYTE> {
    const INTERLEAVE: usize = PER_BYTE;
    const COLUMN_BYTES: usize = 1;
    const SCALED: bool = true;

    #[inline(always)]
    unsafe fn decode<S: Simd>(
        s: S,
        (step, header): (*const u8, *const u8),
        width: usize,
        row: usize,
        column: usize,
    ) -> S::Vector {
        // SAFETY: the caller vouches for the step and the header.
        let (bytes, scale, zero) = unsafe {
            let scales = header.cast::<f32>().add(column);
            let bytes = s.load(step.add(column), S::LANES);
            (bytes, s.load(scales, S::LANES), s.load(scales.add(width), S::LANES))
        };
        let level = match (PER_BYTE, row) {
            (1, _) => bytes,
            (_, 0) => s.and(bytes, s.int_splat(15)),
            _ => s.shift_right(bytes, 4),
        };
        s.mul(s.sub(s.int_to_float(level), zero), scale)
    }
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
        cursor: &Cursor,
    ) {
        let (panel, width) = ((cursor.weights, cursor.header), VECTORS * S::LANES);
        let mut weights = [s.zero(); VECTORS];
        // SAFETY: the caller vouches for the operands.
        unsafe {
            for inner in 0..W::INTERLEAVE {
                for (vector, weights) in weights.iter_mut().enumerate() {
                    *weights = W::decode(s, panel, width, inner, vector * S::LANES);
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
}

/// `Widen`.
#[inline(always)]
pub unsafe fn widen<S: Simd, W: Weights>(s: S, arguments: &BlockArgs) {
    let (width, mut left) = (arguments.columns.next_multiple_of(S::LANES), arguments.rows);
    let group = if W::SCALED { arguments.parameters[0] as usize } else { left };
    let (mut from, mut to) = (arguments.inputs[0].row::<u8>(0), arguments.outputs[0].row::<f32>(0));
    // SAFETY: by the contract, both panels have this width and K.
    unsafe {
        while left > 0 && width > 0 {
            let header = from;
            from = from.add(if W::SCALED { width * 8 } else { 0 });
            for _ in 0..group.min(left) / W::INTERLEAVE {
                let mut column = 0;
                while column < width {
                    for row in 0..W::INTERLEAVE {
                        let weights = W::decode(s, (from, header), width, row, column);
                        s.store(to.add(row * width + column), S::LANES, weights);
                    }
                    column += S::LANES;
                }
                (from, to) = (from.add(width * W::COLUMN_BYTES), to.add(width * W::INTERLEAVE));
            }
            left -= group.min(left);
        }
    }
}
