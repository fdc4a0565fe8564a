//! Copies between strided blocks.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use graphc_ir::Element;

use crate::abi::{Block, BlockArgs};
use crate::simd::{MAX_LANES, Simd};

/// `Copy`.
#[inline(always)]
pub unsafe fn copy<S: Simd, T: Element>(s: S, arguments: &BlockArgs) {
    let size = size_of::<T>() as isize;
    let (mut x, mut y) = (arguments.inputs[0], arguments.outputs[0]);
    let (mut rows, mut columns) = (arguments.rows, arguments.columns);
    if rows == 0 || columns == 0 {
        return;
    }
    if columns == 1 || (y.column_stride != size && y.row_stride == size) {
        (x, y, rows, columns) = (x.transposed(), y.transposed(), columns, rows);
    }
    let bytes = columns * size_of::<T>();
    // SAFETY: by the contract, both blocks have these rows and columns.
    unsafe {
        let may_weave = const { matches!(size_of::<T>(), 1 | 4) } && y.column_stride == size;
        if may_weave && weave_few::<T>(x, y, rows, columns) {
            return;
        }
        if y.column_stride != size {
            copy_elements::<T>(x, y, rows, columns);
        } else if x.column_stride == size {
            by_pieces::<S, T, false>(x, y, rows, bytes);
        } else if x.column_stride == 0 {
            by_pieces::<S, T, true>(x, y, rows, bytes);
        } else if const { size_of::<T>() <= 4 } && x.row_stride == size && rows.min(columns) > 4 {
            transpose::<S, T>(s, x, y, rows, columns);
        } else {
            copy_elements::<T>(x, y, rows, columns);
        }
    }
}

/// Interleaves a few planes into pixels or the reverse, if that is what the copy does.
#[inline(always)]
unsafe fn weave_few<T: Element>(x: Block, y: Block, rows: usize, columns: usize) -> bool {
    let size = size_of::<T>() as isize;
    let joins = x.row_stride == size && y.row_stride == columns as isize * size;
    let splits = x.row_stride == size && x.column_stride == rows as isize * size;
    macro_rules! for_few {
        ($($few:literal)*) => {
            // SAFETY: the caller vouches for the blocks, which have these strides and don't overlap.
            unsafe {$(
                if joins && columns == $few {
                    let planes = std::array::from_fn(|plane| from_raw_parts(x.at(0, plane), rows));
                    join::<T, $few>(planes, from_raw_parts_mut(y.row(0), rows));
                    return true;
                }
                if splits && rows == $few {
                    unrolled!(for plane in 0..$few => {
                        let pixels = from_raw_parts(x.row::<[T; $few]>(0), columns);
                        pick(pixels, plane, from_raw_parts_mut(y.row(plane), columns));
                    });
                    return true;
                }
            )*}
        };
    }
    for_few!(2 3 4);
    false
}

/// Here and in [`pick`], plain loops are what the compiler turns into shuffles.
#[inline(always)]
fn join<T: Copy, const N: usize>(planes: [&[T]; N], pixels: &mut [[T; N]]) {
    for (index, pixel) in pixels.iter_mut().enumerate() {
        unrolled!(for plane in 0..N => pixel[plane] = planes[plane][index]);
    }
}

#[inline(always)]
fn pick<T: Copy, const N: usize>(pixels: &[[T; N]], channel: usize, plane: &mut [T]) {
    for (element, pixel) in plane.iter_mut().zip(pixels) {
        *element = pixel[channel];
    }
}

#[inline(never)]
unsafe fn copy_elements<T>(x: Block, y: Block, rows: usize, columns: usize) {
    if columns < rows.min(8) {
        // SAFETY: these are the same elements, with the long side in the inner loop.
        return unsafe { copy_elements::<T>(x.transposed(), y.transposed(), columns, rows) };
    }
    for row in 0..rows {
        for column in 0..columns {
            // SAFETY: the caller vouches for the blocks.
            unsafe { y.at::<T>(row, column).write(x.at::<T>(row, column).read_unaligned()) };
        }
    }
}

/// Copies rows of adjacent elements, or fills them, in the largest pieces that fit.
#[inline(always)]
unsafe fn by_pieces<S: Simd, T: Element, const FILL: bool>(
    x: Block,
    y: Block,
    rows: usize,
    bytes: usize,
) {
    // SAFETY: the caller vouches for the blocks, and no piece is longer than a row.
    unsafe {
        if bytes >= size_of::<S::Vector>() {
            copy_rows::<T, S::Vector, FILL>(x, y, rows, bytes);
        } else if bytes >= 16 {
            copy_rows::<T, [u64; 2], FILL>(x, y, rows, bytes);
        } else if bytes >= 8 {
            copy_rows::<T, u64, FILL>(x, y, rows, bytes);
        } else {
            copy_rows::<T, T, FILL>(x, y, rows, bytes);
        }
    }
}

/// The last piece of a row overlaps the one before, so there is no tail.
#[inline(always)]
unsafe fn copy_rows<T: Element, Piece: Copy, const FILL: bool>(
    x: Block,
    y: Block,
    rows: usize,
    bytes: usize,
) {
    let last = bytes - size_of::<Piece>();
    for row in 0..rows {
        let (from, to) = (x.row::<Piece>(row), y.row::<Piece>(row));
        // SAFETY: the caller vouches for the rows, and no piece is larger than `repeated`.
        unsafe {
            let element = from.cast::<T>().read_unaligned();
            let repeated = [element; 64];
            let filler = repeated.as_ptr().cast::<Piece>().read_unaligned();
            let mut offset = 0;
            while offset < last {
                let piece = if FILL { filler } else { from.byte_add(offset).read_unaligned() };
                to.byte_add(offset).write_unaligned(piece);
                offset += size_of::<Piece>();
            }
            let piece = if FILL { filler } else { from.byte_add(last).read_unaligned() };
            to.byte_add(last).write_unaligned(piece);
        }
    }
}

/// Reads `lines` runs of `count` elements, which are the rows of `x`, and transposes them:
/// lane `i` of vector `j` is element `j` of row `i`. All else is 0.
#[inline(always)]
pub unsafe fn load_transposed<S: Simd, T: Element>(
    s: S,
    x: Block,
    lines: usize,
    count: usize,
) -> [S::Vector; MAX_LANES] {
    let mut square = [s.zero(); MAX_LANES];
    // SAFETY: the caller vouches for the runs.
    unsafe {
        if lines == S::LANES && count == S::LANES {
            for (line, vector) in square.iter_mut().enumerate().take(S::LANES) {
                *vector = s.load(x.row::<T>(line), S::LANES);
            }
        } else {
            // An array of its own, as one that is indexed at run time cannot live in registers.
            let mut partial = [s.zero(); MAX_LANES];
            for (line, vector) in partial.iter_mut().enumerate().take(lines) {
                *vector = s.load(x.row::<T>(line), count);
            }
            square = partial;
        }
    }
    s.transpose(&mut square);
    square
}

/// Transposes `4 · LANES` rows of `LANES` bytes, four to a lane, in a quarter of the shuffles.
#[inline(always)]
unsafe fn transpose_quads<S: Simd>(s: S, x: Block, y: Block) {
    let mut square = [s.zero(); MAX_LANES];
    // SAFETY: the caller vouches for both blocks, and a store needs no alignment.
    unsafe {
        for (quad, vector) in square.iter_mut().enumerate().take(S::LANES) {
            unrolled!(for byte in 0..4 => {
                let line = s.load(x.row::<u8>(4 * quad + byte), S::LANES);
                *vector = s.or(*vector, s.shift_left(line, 8 * byte as i32));
            });
        }
        s.transpose(&mut square);
        for (line, &vector) in square.iter().enumerate().take(S::LANES) {
            s.store(y.row::<i32>(line), S::LANES, vector);
        }
    }
}

/// Copies from adjacent rows to adjacent columns.
#[inline(always)]
unsafe fn transpose<S: Simd, T: Element>(s: S, x: Block, y: Block, rows: usize, columns: usize) {
    for row in (0..rows).step_by(S::LANES) {
        let by_quads =
            cfg!(target_endian = "little") && size_of::<T>() == 1 && rows - row >= S::LANES;
        let quads_end = if by_quads { columns - columns % (4 * S::LANES) } else { 0 };
        for column in (0..quads_end).step_by(4 * S::LANES) {
            let [from, to] = [x, y].map(|block| Block { data: block.at(row, column), ..block });
            // SAFETY: the caller vouches for the blocks, which have this many rows and columns.
            unsafe { transpose_quads(s, from.transposed(), to) };
        }
        for column in (quads_end..columns).step_by(S::LANES) {
            let (height, width) = (S::LANES.min(rows - row), S::LANES.min(columns - column));
            let from = Block { data: x.at(row, column), ..x }.transposed();
            // SAFETY: the caller vouches for the blocks, and the square was cut to fit them.
            unsafe {
                let square = load_transposed::<S, T>(s, from, width, height);
                if height == S::LANES && width == S::LANES {
                    for (line, &vector) in square.iter().enumerate().take(S::LANES) {
                        s.store(y.row::<T>(row + line).add(column), S::LANES, vector);
                    }
                } else {
                    for (line, vector) in square.into_iter().enumerate().take(height) {
                        s.store(y.row::<T>(row + line).add(column), width, vector);
                    }
                }
            }
        }
    }
}
