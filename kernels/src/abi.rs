//! How generated code calls a kernel.
//!
//! Every kernel takes one pointer to its arguments, which the caller keeps on its stack and updates
//! in place between calls. A kernel touches no byte outside the elements that its arguments
//! describe, needs no more than element alignment, never allocates and never panics. An element's
//! result does not depend on its row's position in a block or on the block's height, nor (in a
//! `Map` or a microkernel) on its column, so splitting work among threads changes no bit.

use graphc_ir::DType;
use graphc_plan::machine::{Groups, MAX_MR};

/// A kernel. Its argument points to [`GemmArgs`] for a GEMM microkernel, and to [`BlockArgs`]
/// otherwise.
pub type Entry = unsafe extern "C" fn(*const u8);

/// A strided matrix in memory.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Block {
    /// The first element, or null for a block that is absent.
    pub data: *mut u8,
    /// Bytes from one row to the next. It may be 0 in an input, and negative.
    pub row_stride: isize,
    /// Bytes from one column to the next.
    pub column_stride: isize,
}

impl Block {
    /// A block that is not there.
    pub const ABSENT: Self = Self { data: std::ptr::null_mut(), row_stride: 0, column_stride: 0 };
}

/// The arguments of a kernel that works on blocks.
///
/// [`Routine`](graphc_plan::machine::Routine) lists the blocks and parameters of each. Entries past
/// the end of those lists hold anything.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BlockArgs {
    /// May be 0.
    pub rows: usize,
    /// May be 0.
    pub columns: usize,
    /// What is read.
    pub inputs: [Block; 4],
    /// What is written.
    pub outputs: [Block; 4],
    /// Integers, and the bits of floats.
    pub parameters: [i32; 6],
}

/// The arguments of a GEMM microkernel.
///
/// Each accumulator goes along K in one fixed order, so cutting K into KC blocks that are chained
/// through `partial` changes no bit. An op of the epilogue whose block is absent is skipped.
/// Per-row blocks are read through their row stride, and per-column blocks through their column
/// stride, which is the element's size or 0.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GemmArgs {
    /// From 1 to MR.
    pub rows: usize,
    /// From 1 to NR: all that this panel has.
    pub columns: usize,
    /// Where each of the first `rows` rows of activations starts. Rows in a
    /// [format](graphc_plan::machine::RowFormat) are whole, and in one segment.
    pub activations: [*const u8; MAX_MR],
    /// A row is made of this many runs of adjacent elements: 1, or the taps of a conv.
    pub segments: usize,
    /// For each run, its distance in bytes from the row's start.
    pub segment_offsets: *const isize,
    /// The elements in each run: a multiple of the packing's interleave, and perhaps 0.
    pub k: usize,
    /// The weights, for `segments · k` rows.
    pub panel: *const u8,
    /// For a scaled encoding, its groups, whose size divides `k`.
    pub groups: Groups,
    /// Memory to fetch into cache during the call, at an even pace. It need not be valid.
    pub prefetch: *const u8,
    /// How much of it. A microkernel may fetch less where that would slow it.
    pub prefetch_bytes: usize,
    /// A power of two from [`IN_ORDER`](Self::IN_ORDER) up. Within aligned windows of so many bytes,
    /// it may be fetched in any order.
    pub prefetch_window: usize,
    /// The accumulators of earlier KC blocks to start from, in place of zeros. It may be the very
    /// block of `output`.
    pub partial: Block,
    /// Per row, i32.
    pub row_zero: Block,
    /// Per column, i32. Present if `row_zero` is, and beside rows that are `Split`.
    pub column_sums: Block,
    /// Per row, i32. Present exactly when `column_zero` is.
    pub row_sums: Block,
    /// Per column, i32.
    pub column_zero: Block,
    /// Per row, f32.
    pub row_scale: Block,
    /// Per column, f32.
    pub column_scale: Block,
    /// Per column, f32.
    pub bias: Block,
    /// Per element, f32, with adjacent columns. It may be the very block of `output`.
    pub residual: Block,
    /// Where the results go, with adjacent columns.
    pub output: Block,
    /// The lower bound of the clamp, or minus infinity.
    pub low: f32,
    /// The upper bound of the clamp, or infinity.
    pub high: f32,
    /// For an 8-bit output, the scale to divide by.
    pub output_scale: f32,
    /// For an 8-bit output, its zero point.
    pub output_zero: i32,
    /// The type of the results. With `I32`, the epilogue has no f32 op.
    pub output_type: DType,
}

impl GemmArgs {
    /// The least window to prefetch in.
    pub const IN_ORDER: usize = 256;

    /// M, N and K of 0, in one segment, with no epilogue and an f32 output.
    pub const EMPTY: Self = Self {
        rows: 0,
        columns: 0,
        activations: [std::ptr::null(); MAX_MR],
        segments: 1,
        segment_offsets: &0,
        k: 0,
        panel: std::ptr::null(),
        groups: Groups::NONE,
        prefetch: std::ptr::null(),
        prefetch_bytes: 0,
        prefetch_window: Self::IN_ORDER,
        partial: Block::ABSENT,
        row_zero: Block::ABSENT,
        column_sums: Block::ABSENT,
        row_sums: Block::ABSENT,
        column_zero: Block::ABSENT,
        row_scale: Block::ABSENT,
        column_scale: Block::ABSENT,
        bias: Block::ABSENT,
        residual: Block::ABSENT,
        output: Block::ABSENT,
        low: f32::NEG_INFINITY,
        high: f32::INFINITY,
        output_scale: 1.0,
        output_zero: 0,
        output_type: DType::F32,
    };
}
