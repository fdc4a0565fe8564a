//! Matmuls of f64.
//!
//! They are too rare for microkernels and packed weights, so each call packs its own panels.

use crate::abi::{Block, BlockArgs};

/// A tile's accumulators take 12 of AVX2's 16 registers.
const MR: usize = 6;
const NR: usize = 8;
/// A panel takes half of the smallest L1.
const KC: usize = 256;

/// An instruction set's vectors of f64.
///
/// # Safety
/// A `Row` is laid out as NR f64.
pub unsafe trait Doubles: Copy {
    /// The vectors of one row of a tile.
    type Row: Copy;

    /// `a · weights + sums`.
    fn add_products(self, a: f64, weights: Self::Row, sums: Self::Row) -> Self::Row;
}

/// `DoubleMatMul`.
#[inline(always)]
pub unsafe fn multiply<S: Doubles>(s: S, arguments: &BlockArgs) {
    let &BlockArgs { rows, columns: k, inputs: [x, matrices, extents, _], .. } = arguments;
    let y = arguments.outputs[0];
    let sharing = if matrices.row_stride == 0 { rows.max(1) } else { 1 };
    // SAFETY: by the contract, each row has K activations, a matrix of K × N, and N results.
    unsafe {
        let mut panel = [read::<S>(std::ptr::null(), 0); KC];
        let n = *extents.row::<usize>(0);
        for first in (0..rows).step_by(sharing) {
            for column in (0..n).step_by(NR) {
                let width = NR.min(n - column);
                for start in (0..k.max(1)).step_by(KC) {
                    let panel = &mut panel[..KC.min(k - start)];
                    for (step, row) in (start..).zip(&mut *panel) {
                        *row = read::<S>(matrices.row::<f64>(first).add(step * n + column), width);
                    }
                    let from = |block: Block, row: usize, column: usize| Block {
                        data: block.row::<f64>(row).wrapping_add(column).cast(),
                        ..block
                    };
                    let (mut row, end, is_first) = (first, first + sharing, start == 0);
                    while row < end {
                        let blocks = [from(x, row, start), from(y, row, column)];
                        row += match end - row {
                            MR.. => tile::<S, MR>(s, blocks, panel, width, is_first),
                            _ => tile::<S, 1>(s, blocks, panel, width, is_first),
                        };
                    }
                }
            }
        }
    }
}

/// `width` numbers, and then zeros.
#[inline(always)]
unsafe fn read<S: Doubles>(from: *const f64, width: usize) -> S::Row {
    // SAFETY: the caller vouches for so many, and a row is NR of them.
    unsafe {
        if width == NR {
            return from.cast::<S::Row>().read_unaligned();
        }
        let padded: [f64; NR] =
            std::array::from_fn(|at| if at < width { *from.add(at) } else { 0.0 });
        padded.as_ptr().cast::<S::Row>().read_unaligned()
    }
}

/// Adds the products of `ROWS` rows of `x` and a panel to `y`, and gives `ROWS`.
#[inline(always)]
unsafe fn tile<S: Doubles, const ROWS: usize>(
    s: S,
    [x, y]: [Block; 2],
    panel: &[S::Row],
    width: usize,
    is_first: bool,
) -> usize {
    // SAFETY: the caller vouches for the blocks, and a row is NR numbers.
    unsafe {
        let mut sums = [read::<S>(std::ptr::null(), 0); ROWS];
        if !is_first {
            unrolled!(for row in 0..ROWS => sums[row] = read::<S>(y.row(row), width));
        }
        for (step, &weights) in panel.iter().enumerate() {
            unrolled!(for row in 0..ROWS => sums[row] = s.add_products(*x.row::<f64>(row).add(step), weights, sums[row]));
        }
        unrolled!(for row in 0..ROWS => {
            let sums = sums[row];
            match width {
                NR => y.row::<S::Row>(row).write_unaligned(sums),
                _ => y.row::<f64>(row).copy_from_nonoverlapping((&raw const sums).cast(), width),
            }
        });
    }
    ROWS
}
