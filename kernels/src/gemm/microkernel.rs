//! What all microkernels share: the choice of a shape, and the epilogue.

use std::mem::MaybeUninit;

use graphc_ir::{DType, Element};
use graphc_plan::machine::MAX_MR;
use half::{bf16, f16};

use super::inner_loop::{Accumulators, InnerLoop};
use crate::abi::{Block, GemmArgs};
use crate::memory::{Cache, prefetch};
use crate::simd::{MAX_LANES, Simd, Token};
use crate::vector::convert;

/// No microkernel's NR is more vectors than this.
pub const MAX_VECTORS: usize = 4;

/// With a shorter K, the call is over before the lines arrive.
const LEAST_K_TO_PREFETCH_RESULTS: usize = 128;

/// A microkernel's code for one number of rows and vectors. It writes 32-bit results to the block.
type ShapeFn = unsafe fn(&GemmArgs, &Block);

/// A microkernel whose MR is `ROWS` and whose NR is `VECTORS` vectors. Results of another type than
/// the accumulators' are converted by `s`.
#[inline(always)]
pub unsafe fn run<S: Simd, L: InnerLoop, const ROWS: usize, const VECTORS: usize>(
    s: S,
    arguments: &GemmArgs,
) {
    let shapes = &const { shapes::<L, ROWS, VECTORS>() };
    let last_vector = (arguments.columns - 1) / S::LANES;
    let shape = shapes[(arguments.rows - 1) % MAX_MR][last_vector % MAX_VECTORS];
    // SAFETY: the contract is the same.
    unsafe {
        if arguments.output_type == DType::F32 || arguments.output_type == L::ACCUMULATOR {
            shape(arguments, &arguments.output);
        } else {
            converted(s, shape, arguments);
        }
    }
}

/// Each shape by its rows and vectors. One that is too large is never called, nor compiled.
const fn shapes<L: InnerLoop, const ROWS: usize, const VECTORS: usize>()
-> [[ShapeFn; MAX_VECTORS]; MAX_MR] {
    macro_rules! by_rows {
        ($($rows:literal)*) => { [$(by_vectors!($rows: 1 2 3 4)),*] };
    }
    macro_rules! by_vectors {
        ($rows:literal: $($vectors:literal)*) => {[$(
            match $rows <= ROWS && $vectors <= VECTORS {
                true => shape::<L, $rows, $vectors>,
                false => shape::<L, 1, 1>,
            }
        ),*]};
    }
    by_rows!(1 2 3 4 5 6 7 8)
}

unsafe fn shape<L: InnerLoop, const ROWS: usize, const VECTORS: usize>(
    arguments: &GemmArgs,
    output: &Block,
) {
    // SAFETY: a microkernel is entered only on a CPU that has its instructions, and with valid
    // arguments.
    unsafe {
        L::Token::new().enabled(
            #[inline(always)]
            move || {
                let s = L::Simd::new();
                let last = arguments.columns - (VECTORS - 1) * L::Simd::LANES;
                let acc = [[s.zero(); VECTORS]; MAX_MR];
                let mut tile = Tile::<_, ROWS, VECTORS> { s, acc, last };
                tile.multiply::<L>(arguments);
                tile.finish::<L>(arguments);
                tile.store(*output);
            },
        );
    }
}

/// A block of the result, in accumulators. Its methods are unsafe as they trust the blocks that
/// they are given.
struct Tile<S: Simd, const ROWS: usize, const VECTORS: usize> {
    s: S,
    acc: Accumulators<S, VECTORS>,
    /// The columns in the last vector.
    last: usize,
}

/// Replaces each accumulator with an expression of it, its row and its vector.
macro_rules! update {
    ($tile:ident, |$sum:pat_param, $row:ident, $vector:ident| $value:expr) => {
        unrolled!(for $row in 0..ROWS => for $vector in 0..VECTORS {
            let $sum = $tile.acc[$row][$vector];
            $tile.acc[$row][$vector] = $value;
        })
    };
}

// Rows and vectors index several arrays at once, which iterators would only obscure.
#[allow(clippy::needless_range_loop)]
impl<S: Simd, const ROWS: usize, const VECTORS: usize> Tile<S, ROWS, VECTORS> {
    #[inline(always)]
    fn count(&self, vector: usize) -> usize {
        if vector + 1 == VECTORS { self.last } else { S::LANES }
    }

    #[inline(always)]
    unsafe fn load(&self, block: Block, row: usize, vector: usize) -> S::Vector {
        // SAFETY: the caller vouches for the block.
        unsafe { self.s.load(block.row::<f32>(row).add(vector * S::LANES), self.count(vector)) }
    }

    #[inline(always)]
    unsafe fn store(&self, block: Block) {
        unrolled!(for row in 0..ROWS => unrolled!(for vector in 0..VECTORS => {
            let to = block.row::<f32>(row).wrapping_add(vector * S::LANES);
            // SAFETY: the caller vouches for the block.
            unsafe { self.s.store(to, self.count(vector), self.acc[row][vector]) };
        }));
    }

    #[inline(always)]
    unsafe fn per_row(&self, block: Block, row: usize) -> S::Vector {
        // SAFETY: the caller vouches for the block.
        self.s.splat(unsafe { *block.row(row) })
    }

    #[inline(always)]
    unsafe fn per_column(&self, block: Block) -> [S::Vector; VECTORS] {
        // SAFETY: the caller vouches for the block, which has one element if its stride is 0.
        unsafe {
            let mut values = [self.per_row(block, 0); VECTORS];
            if block.column_stride != 0 {
                unrolled!(for vector in 0..VECTORS => values[vector] = self.load(block, 0, vector));
            }
            values
        }
    }

    #[inline(always)]
    unsafe fn multiply<L: InnerLoop<Simd = S>>(&mut self, arguments: &GemmArgs) {
        // SAFETY: by the contract, any partial results have this shape.
        unsafe {
            if arguments.partial.is_present() {
                update!(self, |_, row, vector| self.load(arguments.partial, row, vector));
                L::rearrange::<ROWS, VECTORS>(self.s, &mut self.acc);
            }
            if arguments.prefetch_bytes > 0 && arguments.k >= LEAST_K_TO_PREFETCH_RESULTS {
                Self::prefetch_block(arguments.output, arguments.output_type.size());
                Self::prefetch_block(arguments.residual, 4);
            }
            L::accumulate::<ROWS, VECTORS>(self.s, &mut self.acc, arguments);
        }
        L::rearrange::<ROWS, VECTORS>(self.s, &mut self.acc);
    }

    /// Fetches what the epilogue will touch, which in a large matrix is rarely in cache.
    #[inline(always)]
    fn prefetch_block(block: Block, element_size: usize) {
        if block.is_present() {
            for line in (0..VECTORS * S::LANES * element_size).step_by(64) {
                unrolled!(for row in 0..ROWS => prefetch(block.row::<u8>(row).wrapping_add(line), Cache::L1));
            }
        }
    }

    /// Subtracts the product of an i32 per row and an i32 per column.
    #[inline(always)]
    unsafe fn correct(&mut self, by_row: Block, by_column: Block) {
        let s = self.s;
        // SAFETY: the caller vouches for the blocks.
        unsafe {
            let mut columns = self.per_column(by_column);
            if by_row.row_stride == 0 {
                for column in &mut columns {
                    *column = s.int_mul(*column, self.per_row(by_row, 0));
                }
                update!(self, |sum, row, vector| s.int_sub(sum, columns[vector]));
            } else {
                update!(self, |sum, row, vector| {
                    s.int_sub(sum, s.int_mul(columns[vector], self.per_row(by_row, row)))
                });
            }
        }
    }

    /// Applies the epilogue, up to the store.
    #[inline(always)]
    unsafe fn finish<L: InnerLoop>(&mut self, arguments: &GemmArgs) {
        let s = self.s;
        // SAFETY: by the contract, each block that is present has this shape.
        unsafe {
            if const { !L::ACCUMULATOR.is_float() } {
                if arguments.row_zero.is_present() {
                    self.correct(arguments.row_zero, arguments.column_sums);
                }
                if arguments.row_sums.is_present() {
                    self.correct(arguments.row_sums, arguments.column_zero);
                }
                if arguments.output_type == DType::I32 {
                    return;
                }
                update!(self, |sum, row, vector| s.int_to_float(sum));
            }
            if arguments.row_scale.is_present() {
                update!(self, |sum, row, vector| s
                    .mul(sum, self.per_row(arguments.row_scale, row)));
            }
            if arguments.column_scale.is_present() {
                let scales = self.per_column(arguments.column_scale);
                update!(self, |sum, row, vector| s.mul(sum, scales[vector]));
            }
            if arguments.bias.is_present() {
                let biases = self.per_column(arguments.bias);
                update!(self, |sum, row, vector| s.add(sum, biases[vector]));
            }
            if arguments.residual.is_present() {
                update!(self, |sum, row, vector| {
                    s.add(sum, self.load(arguments.residual, row, vector))
                });
            }
        }
        if arguments.low > f32::NEG_INFINITY {
            update!(self, |sum, row, vector| s.at_least(sum, s.splat(arguments.low)));
        }
        if arguments.high < f32::INFINITY {
            update!(self, |sum, row, vector| s.at_most(sum, s.splat(arguments.high)));
        }
    }
}

/// Runs a shape into a buffer on the stack, and converts from there. All shapes share this code.
#[inline(never)]
unsafe fn converted<S: Simd>(s: S, shape: ShapeFn, arguments: &GemmArgs) {
    #[repr(align(64))]
    struct Row(#[expect(dead_code)] [f32; MAX_VECTORS * MAX_LANES]);

    let mut rows = MaybeUninit::<[Row; MAX_MR]>::uninit();
    let row_stride = size_of::<Row>() as isize;
    let results = Block { data: rows.as_mut_ptr().cast(), row_stride, column_stride: 4 };
    // SAFETY: the buffer holds any shape, and the caller vouches for the arguments.
    unsafe {
        shape(arguments, &results);
        s.enabled(
            #[inline(always)]
            || match arguments.output_type {
                DType::BF16 => store_as::<S, bf16>(s, results, arguments),
                DType::F16 => store_as::<S, f16>(s, results, arguments),
                DType::U8 => store_as::<S, u8>(s, results, arguments),
                DType::I8 => store_as::<S, i8>(s, results, arguments),
                _ => store_as::<S, i32>(s, results, arguments),
            },
        );
    }
}

#[inline(always)]
unsafe fn store_as<S: Simd, T: Element>(s: S, results: Block, arguments: &GemmArgs) {
    let (scale, zero) = (s.splat(arguments.output_scale), s.int_splat(arguments.output_zero));
    let &GemmArgs { rows, columns, output, .. } = arguments;
    for row in 0..rows {
        // SAFETY: the caller vouches for both blocks.
        unsafe {
            for_vectors!(S, (column, count) in 0..columns => {
                let result = s.load(results.row::<f32>(row).add(column), count);
                let result = match T::DTYPE {
                    DType::U8 | DType::I8 => convert::quantize::<S, T>(s, result, scale, zero),
                    DType::I32 => convert::to_i32(s, result),
                    _ => result,
                };
                s.store(output.row::<T>(row).add(column), count, result);
            });
        }
    }
}
