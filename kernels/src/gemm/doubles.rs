//! Matmuls of f64, in plain loops that the compiler vectorises for each instruction set.
//!
//! They are too rare for microkernels and packed weights, so each call packs its own panels.

use crate::abi::{Block, BlockArgs};
use crate::simd::Token;

/// A tile's accumulators take 12 of AVX2's 16 registers.
const MR: usize = 6;
const NR: usize = 8;
/// A panel takes half of the smallest L1.
const KC: usize = 256;

type Row = [f64; NR];

/// `DoubleMatMul`, with multiply-adds that round once if `FUSED`.
#[inline(always)]
pub unsafe fn multiply<S: Token, const FUSED: bool>(_: S, arguments: &BlockArgs) {
    let &BlockArgs { rows, columns: k, inputs: [x, matrices, extents, _], .. } = arguments;
    let y = arguments.outputs[0];
    let sharing = if matrices.row_stride == 0 { rows.max(1) } else { 1 };
    let mut panel = [[0.0; NR]; KC];
    // SAFETY: by the contract, each row has K activations, a matrix of K × N, and N results.
    unsafe {
        let n = *extents.row::<usize>(0);
        for first in (0..rows).step_by(sharing) {
            for column in (0..n).step_by(NR) {
                let width = NR.min(n - column);
                for start in (0..k.max(1)).step_by(KC) {
                    let panel = &mut panel[..KC.min(k - start)];
                    for (step, row) in (start..).zip(&mut *panel) {
                        *row = read(matrices.row::<f64>(first).add(step * n + column), width);
                    }
                    let from = |block: Block, row: usize, column: usize| Block {
                        data: block.row::<f64>(row).wrapping_add(column).cast(),
                        ..block
                    };
                    let (mut row, end, is_first) = (first, first + sharing, start == 0);
                    while row < end {
                        let blocks = [from(x, row, start), from(y, row, column)];
                        row += match end - row {
                            MR.. => tile::<MR, FUSED>(blocks, panel, width, is_first),
                            _ => tile::<1, FUSED>(blocks, panel, width, is_first),
                        };
                    }
                }
            }
        }
    }
}

/// `width` numbers, and then zeros.
#[inline(always)]
unsafe fn read(from: *const f64, width: usize) -> Row {
    // SAFETY: the caller vouches for so many.
    unsafe {
        match width {
            NR => from.cast::<Row>().read(),
            _ => std::array::from_fn(|at| if at < width { *from.add(at) } else { 0.0 }),
        }
    }
}

/// Adds the products of `ROWS` rows of `x` and a panel to `y`, and gives `ROWS`.
#[inline(always)]
unsafe fn tile<const ROWS: usize, const FUSED: bool>(
    [x, y]: [Block; 2],
    panel: &[Row],
    width: usize,
    is_first: bool,
) -> usize {
    let mut sums = [[0.0; NR]; ROWS];
    // SAFETY: the caller vouches for the blocks.
    unsafe {
        if !is_first {
            unrolled!(for row in 0..ROWS => sums[row] = read(y.row(row), width));
        }
        for (step, weights) in panel.iter().enumerate() {
            unrolled!(for row in 0..ROWS => {
                let a = *x.row::<f64>(row).add(step);
                for (sum, &weight) in sums[row].iter_mut().zip(weights) {
                    *sum = if FUSED { a.mul_add(weight, *sum) } else { a * weight + *sum };
                }
            });
        }
        unrolled!(for row in 0..ROWS => {
            let sums = sums[row];
            match width {
                NR => y.row::<Row>(row).write(sums),
                _ => y.row::<f64>(row).copy_from_nonoverlapping(sums.as_ptr(), width),
            }
        });
    }
    ROWS
}
