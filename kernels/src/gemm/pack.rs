//! Lays weights out as panels.
//!
//! Whatever its strides and type, the source is read in patches of [`PATCH_ROWS`] rows by one vector
//! of columns, and each encoding only says how the rows of one step become bytes.

use graphc_ir::{DType, Element};

use super::floats::position;
use super::header::Header;
use super::microkernel::MAX_VECTORS;
use crate::abi::{Block, BlockArgs};
use crate::memory::{Cache, prefetch};
use crate::simd::{MAX_LANES, Simd};
use crate::vector::{convert, copy};

/// The rows in a patch: a multiple of every interleave and of every count of lanes.
const PATCH_ROWS: usize = MAX_LANES;

type PackPatch<S> = [<S as Simd>::Vector; PATCH_ROWS];

/// Reads `rows × columns` of `b`, and fills the rest of the patch with zeros. It is out of line
/// so that all encodings share it.
#[inline(always)]
unsafe fn read_patch<S: Simd, T: Element>(
    s: S,
    b: &Block,
    (rows, columns): (usize, usize),
    patch: &mut PackPatch<S>,
) {
    let size = size_of::<T>() as isize;
    s.enabled(
        #[inline(always)]
        // SAFETY: the caller vouches for the block.
        move || unsafe {
            if b.column_stride == size {
                for (row, vector) in patch.iter_mut().enumerate().take(rows) {
                    *vector = s.load(b.row::<T>(row), columns);
                }
            } else if b.row_stride == size {
                for (index, part) in patch.chunks_exact_mut(S::LANES).enumerate() {
                    let (lines, first) = (b.skip_rows(index * S::LANES), index * S::LANES);
                    let count = rows.saturating_sub(first).min(S::LANES);
                    let square =
                        copy::load_transposed::<S, T>(s, lines.transposed(), columns, count);
                    part.copy_from_slice(&square[..S::LANES]);
                }
            } else {
                for (row, vector) in patch.iter_mut().enumerate().take(rows) {
                    let mut line = [b.row::<T>(row).read_unaligned(); MAX_LANES];
                    for (column, element) in line.iter_mut().enumerate().take(columns) {
                        *element = b.at::<T>(row, column).read_unaligned();
                    }
                    *vector = s.load(line.as_ptr(), columns);
                }
            }
            patch.iter_mut().skip(rows).for_each(|vector| *vector = s.zero());
        },
    );
}

/// Calls `write(rows, step, column)` for each step of `b` and each vector of its columns.
#[inline(always)]
unsafe fn for_steps<S: Simd, T: Element, const INTERLEAVE: usize>(
    s: S,
    b: Block,
    (rows, columns): (usize, usize),
    mut write: impl FnMut([S::Vector; INTERLEAVE], usize, usize),
) {
    // The inner loop follows the source's memory.
    let by_columns = b.row_stride.unsigned_abs() < b.column_stride.unsigned_abs();
    let (down, across) = (rows.div_ceil(PATCH_ROWS), columns.div_ceil(S::LANES));
    let mut patch = [s.zero(); PATCH_ROWS];
    for outer in 0..if by_columns { across } else { down } {
        for inner in 0..if by_columns { down } else { across } {
            let (row, column) = if by_columns { (inner, outer) } else { (outer, inner) };
            let (row, column) = (row * PATCH_ROWS, column * S::LANES);
            let shape = (PATCH_ROWS.min(rows - row), S::LANES.min(columns - column));
            let corner = Block { data: b.at(row, column), ..b };
            // The lines of a strided source are too far apart for the CPU to foresee.
            let lines = if by_columns { corner.transposed() } else { corner };
            (PATCH_ROWS..2 * PATCH_ROWS).for_each(|line| prefetch(lines.row(line), Cache::L1));
            // SAFETY: the caller vouches for the block, and the patch was cut to fit it.
            unsafe { read_patch::<S, T>(s, &corner, shape, &mut patch) };
            let steps = patch.as_chunks().0.iter().take(shape.0.div_ceil(INTERLEAVE));
            for (index, &step) in steps.enumerate() {
                write(step, row / INTERLEAVE + index, column);
            }
        }
    }
}

/// Writes the low `bits` of each lane, with the rows of each column side by side.
#[inline(always)]
unsafe fn write_interleaved<S: Simd, const INTERLEAVE: usize>(
    s: S,
    to: *mut u8,
    bits: usize,
    rows: [S::Vector; INTERLEAVE],
) {
    let mut words = [s.zero(); 2];
    unrolled!(for row in 0..INTERLEAVE => {
        let (word, shift) = (row * bits / 32, (row * bits % 32) as i32);
        let field = s.shift_left(s.and(rows[row], s.int_splat((1 << bits) - 1)), shift);
        words[word] = s.or(words[word], field);
    });
    // SAFETY: the caller vouches for a vector of columns.
    unsafe {
        match bits * INTERLEAVE {
            8 => s.store(to, S::LANES, words[0]),
            16 => s.store(to.cast::<u16>(), S::LANES, words[0]),
            32 => s.store(to.cast::<u32>(), S::LANES, words[0]),
            _ => {
                let (mut low, mut high) = ([0u32; MAX_LANES], [0u32; MAX_LANES]);
                s.store(low.as_mut_ptr(), S::LANES, words[0]);
                s.store(high.as_mut_ptr(), S::LANES, words[1]);
                for lane in 0..S::LANES {
                    to.cast::<[u32; 2]>().add(lane).write_unaligned([low[lane], high[lane]]);
                }
            }
        }
    }
}

/// `Pack` from floats `T` to floats `E`. Only bf16 is ever interleaved.
#[inline(always)]
pub unsafe fn floats<S: Simd, T: Element, E: Element, const INTERLEAVE: usize>(
    s: S,
    arguments: &BlockArgs,
) {
    const { assert!(INTERLEAVE == 1 || matches!(E::DTYPE, DType::BF16)) };
    let panel = arguments.outputs[0].row::<E>(0);
    let width = arguments.columns.next_multiple_of(S::LANES);
    // SAFETY: by the contract, the source has this shape, and the panel can hold it.
    unsafe {
        for_steps::<S, T, INTERLEAVE>(
            s,
            arguments.inputs[0],
            (arguments.rows, arguments.columns),
            #[inline(always)]
            |mut rows, step, column| {
                let to = panel.add((step * width + column) * INTERLEAVE);
                if INTERLEAVE == 1 {
                    return s.store(to, S::LANES, rows[0]);
                }
                for row in &mut rows {
                    *row = convert::to_bf16_bits(s, *row);
                }
                write_interleaved(s, to.cast(), 16, rows);
            },
        );
    }
}

/// `Pack` from integers `T` to integers `E`, with the sum of each column. A `u8` is raised by 128.
#[inline(always)]
pub unsafe fn integers<S: Simd, T: Element, E: Element, const INTERLEAVE: usize>(
    s: S,
    arguments: &BlockArgs,
) {
    let (panel, columns) = (arguments.outputs[0].row::<E>(0), arguments.columns);
    let (width, mut sums) = (columns.next_multiple_of(S::LANES), [s.zero(); 4]);
    // SAFETY: by the contract, the source has this shape, and the outputs can hold it.
    unsafe {
        for_steps::<S, T, INTERLEAVE>(
            s,
            arguments.inputs[0],
            (arguments.rows, columns),
            #[inline(always)]
            |rows, step, column| {
                let mut stored = rows;
                if E::DTYPE == DType::U8 {
                    unrolled!(for row in 0..INTERLEAVE => stored[row] = s.int_add(rows[row], s.int_splat(128)));
                }
                write_interleaved(
                    s,
                    panel.add((step * width + column) * INTERLEAVE).cast(),
                    8 * size_of::<E>(),
                    stored,
                );
                let sum = &mut sums[column / S::LANES % 4];
                unrolled!(for row in 0..INTERLEAVE => *sum = s.int_add(*sum, rows[row]));
            },
        );
        if arguments.outputs[1].is_present() {
            for_vectors!(S, (column, count) in 0..columns => {
                let to = arguments.outputs[1].row::<i32>(0).add(column);
                s.store(to, count, sums[column / S::LANES % 4]);
            });
        }
    }
}

/// `Pack` from bytes `T` to the scaled encoding that has `PER_WORD` codes in each word `E`.
#[inline(always)]
pub unsafe fn scaled<S: Simd, T: Element, E, const PER_WORD: usize>(s: S, arguments: &BlockArgs) {
    let ([b, scales, zeros, _], columns) = (arguments.inputs, arguments.columns);
    let (bits, vectors) = (32 / PER_WORD, columns.div_ceil(S::LANES));
    let offset = if T::DTYPE == DType::I8 { 1 << (bits - 1) } else { 0 };
    let (width, mut to) = (vectors * S::LANES, arguments.outputs[0].row::<u8>(0));
    // SAFETY: by the contract, each input that is present has these groups, and the panel can hold
    // them.
    unsafe {
        let groups = arguments.groups();
        let group = (groups.size as usize).max(1);
        for index in 0..arguments.rows / group {
            let (mut header, mut line) = (Header::blank(s), [s.zero(); PATCH_ROWS]);
            for (vector, column) in (0..columns).step_by(S::LANES).enumerate().take(MAX_VECTORS) {
                let shape = (1, S::LANES.min(columns - column));
                let part = |of: Block| Block { data: of.at(index, column), row_stride: 0, ..of };
                read_patch::<S, f32>(s, &part(scales), shape, &mut line);
                header.scales[vector] = line[0];
                if zeros.is_present() {
                    read_patch::<S, f32>(s, &part(zeros), shape, &mut line);
                    header.zeros[vector] = s.add(line[0], s.splat(offset as f32));
                }
            }
            header.write(s, groups, &mut to, vectors);
            let words = to.cast::<E>();
            for_steps::<S, T, PER_WORD>(
                s,
                b.skip_rows(index * group),
                (group, columns),
                #[inline(always)]
                |rows, step, column| {
                    let mut word = s.zero();
                    for (row, &codes) in rows.iter().enumerate() {
                        let raised = s.int_add(codes, s.int_splat(offset));
                        let field = s.and(raised, s.int_splat((1 << bits) - 1));
                        word = s.or(word, s.shift_left(field, position(bits, row) as i32));
                    }
                    s.store(words.add(step * width + column).cast::<u32>(), S::LANES, word);
                },
            );
            to = words.add(group / PER_WORD * width).cast();
        }
    }
}
