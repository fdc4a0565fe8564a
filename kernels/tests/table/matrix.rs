//! Matrices that touch a guard page.

use std::cell::RefCell;

use graphc_ir::DType;
use graphc_kernels::abi::Block;
use graphc_plan::machine::Routine;
use itertools::iproduct;

use crate::value::{Float, Int, Sample};

/// A multiple of every page size.
const PAGE: usize = 64 << 10;
/// What lies around and between the elements. As a float it is NaN.
const FILLER: u8 = 0xff;
/// How much filler there is on the side that has no guard page.
const MARGIN: usize = 64;

thread_local! {
    /// Mappings that are free again, with their sizes. Making one is slow under emulation.
    static SPARE: RefCell<Vec<(*mut u8, usize)>> = const { RefCell::new(Vec::new()) };
}

/// Memory between two guard pages.
fn guarded(size: usize) -> *mut u8 {
    let spare = SPARE.with_borrow_mut(|spare| {
        spare.iter().position(|&(_, own)| own == size).map(|at| spare.swap_remove(at).0)
    });
    // SAFETY: this makes a new mapping, and opens only the inside of it.
    spare.unwrap_or_else(|| unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
        let all = libc::mmap(std::ptr::null_mut(), size + 2 * PAGE, libc::PROT_NONE, flags, -1, 0);
        assert_ne!(all, libc::MAP_FAILED);
        assert_eq!(libc::mprotect(all.add(PAGE), size, libc::PROT_READ | libc::PROT_WRITE), 0);
        all.add(PAGE).cast()
    })
}

/// A matrix whose first or last byte, at random, is next to a guard page.
pub struct Matrix {
    pub dtype: DType,
    pub shape: (usize, usize),
    pub block: Block,
    mapping: (*mut u8, usize),
    /// The elements, their gaps and the margin.
    watched: *mut [u8],
}

impl Matrix {
    /// With these strides, in elements.
    pub fn strided(dtype: DType, shape: (usize, usize), strides: (isize, isize)) -> Self {
        let size = dtype.size() as isize;
        let (row_stride, column_stride) = (strides.0 * size, strides.1 * size);
        let reaches = [(shape.0, row_stride), (shape.1, column_stride)]
            .map(|(count, stride)| count.saturating_sub(1) as isize * stride);
        let span = (reaches[0].abs() + reaches[1].abs() + size) as usize;
        let span = if shape.0 * shape.1 == 0 { 0 } else { span };
        let room = (span + MARGIN).next_multiple_of(PAGE);
        let base = guarded(room);
        let (start, margin) =
            if fastrand::bool() { (0, 0) } else { (room - span - MARGIN, MARGIN) };
        let watched = std::ptr::slice_from_raw_parts_mut(base.wrapping_add(start), span + MARGIN);
        // SAFETY: it lies within the mapping, which nothing else uses.
        unsafe { (*watched).fill(FILLER) };
        let data = base
            .wrapping_add(start + margin)
            .wrapping_offset(-reaches[0].min(0) - reaches[1].min(0));
        let block = Block { data, row_stride, column_stride };
        Self { dtype, shape, block, mapping: (base, room), watched }
    }

    /// With no gaps.
    pub fn dense(dtype: DType, shape: (usize, usize)) -> Self {
        Self::strided(dtype, shape, (shape.1 as isize, 1))
    }

    /// With adjacent columns, and rows that may have gaps or run backwards.
    pub fn new(dtype: DType, shape: (usize, usize)) -> Self {
        let stride = (shape.1 + fastrand::usize(..3)) as isize;
        Self::strided(dtype, shape, (if fastrand::u8(..4) == 0 { -stride } else { stride }, 1))
    }

    /// As [`new`](Self::new), or with one row that repeats.
    pub fn input(dtype: DType, shape: (usize, usize)) -> Self {
        if fastrand::bool() { Self::strided(dtype, shape, (0, 1)) } else { Self::new(dtype, shape) }
    }

    /// Sets each element from its row and column.
    pub fn with(self, mut value: impl FnMut(usize, usize) -> Sample) -> Self {
        self.positions().for_each(|(row, column)| self.set(row, column, value(row, column)));
        self
    }

    pub fn with_floats(self, mut value: impl FnMut(usize, usize) -> f64) -> Self {
        self.with(|row, column| Float(value(row, column)))
    }

    pub fn ordinary(self) -> Self {
        let dtype = self.dtype;
        self.with(|_, _| Sample::ordinary(dtype))
    }

    pub fn awkward(self) -> Self {
        let dtype = self.dtype;
        self.with(|_, _| Sample::awkward(dtype))
    }

    /// Puts an infinity or a NaN into one element, if there is one and it is a float.
    pub fn spoiled(self) -> Self {
        if self.shape.0 * self.shape.1 > 0 && self.dtype.is_float() {
            let special = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY][fastrand::usize(..3)];
            self.set(
                fastrand::usize(..self.shape.0),
                fastrand::usize(..self.shape.1),
                Float(special),
            );
        }
        self
    }

    pub fn positions(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        iproduct!(0..self.shape.0, 0..self.shape.1)
    }

    /// The block that starts at an element.
    pub fn from(&self, row: usize, column: usize) -> Block {
        let Block { data, row_stride, column_stride } = self.block;
        let offset = row as isize * row_stride + column as isize * column_stride;
        Block { data: data.wrapping_offset(offset), ..self.block }
    }

    fn element(&self, row: usize, column: usize) -> *mut u8 {
        assert!(row < self.shape.0 && column < self.shape.1);
        self.from(row, column).data
    }

    pub fn bits(&self, row: usize, column: usize) -> u64 {
        let mut bytes = [0; 8];
        // SAFETY: the element is in the mapping.
        unsafe { self.element(row, column).copy_to(bytes.as_mut_ptr(), self.dtype.size()) };
        u64::from_le_bytes(bytes)
    }

    fn set_bits(&self, row: usize, column: usize, bits: u64) {
        // SAFETY: the element is in the mapping.
        unsafe {
            self.element(row, column).copy_from(bits.to_le_bytes().as_ptr(), self.dtype.size())
        };
    }

    pub fn set(&self, row: usize, column: usize, value: Sample) {
        self.set_bits(row, column, value.to_bits(self.dtype));
    }

    pub fn get(&self, row: usize, column: usize) -> Sample {
        Sample::from_bits(self.dtype, self.bits(row, column))
    }

    pub fn float(&self, row: usize, column: usize) -> f64 {
        self.get(row, column).float()
    }

    pub fn row(&self, row: usize) -> Vec<Sample> {
        (0..self.shape.1).map(|column| self.get(row, column)).collect()
    }

    pub fn floats(&self, row: usize) -> Vec<f64> {
        self.row(row).into_iter().map(Sample::float).collect()
    }

    /// Asserts that it equals the part of `whole` that starts at an element.
    pub fn assert_part_of(&self, whole: &Self, (top, left): (usize, usize)) {
        for (row, column) in self.positions() {
            let (own, other) = (self.get(row, column), whole.get(top + row, left + column));
            assert!(
                own.is(other),
                "{own:?} is not {other:?} at {row}, {column} of {:?}",
                self.shape
            );
        }
    }
}

/// The block of a matrix that may be absent.
pub fn block(matrix: &Option<Matrix>) -> Block {
    matrix.as_ref().map_or(Block::ABSENT, |matrix| matrix.block)
}

/// The `extents` argument of a routine.
pub fn extents(extents: &[usize]) -> Matrix {
    Matrix::dense(DType::U64, (1, extents.len())).with(|_, at| Int(extents[at] as i128))
}

/// The scratch memory that a routine asks for.
pub fn scratch(routine: Routine, columns: usize) -> Matrix {
    let [per_column, more] = routine.scratch_bytes();
    Matrix::dense(DType::U8, (1, per_column * columns + more))
}

/// Makes something, half of the time.
pub fn maybe<T>(make: impl FnOnce() -> T) -> Option<T> {
    fastrand::bool().then(make)
}

impl Drop for Matrix {
    /// Asserts that nothing but the elements was written.
    fn drop(&mut self) {
        if self.shape.0 == 1 && self.block.column_stride == 1 {
            // SAFETY: these are its elements.
            unsafe { self.block.data.write_bytes(FILLER, self.shape.1) };
        } else {
            self.positions().for_each(|(row, column)| self.set_bits(row, column, u64::MAX));
        }
        // SAFETY: it lies within the mapping, which nothing else uses.
        let is_intact = unsafe { &*self.watched }.iter().all(|&byte| byte == FILLER);
        assert!(is_intact || std::thread::panicking(), "a write outside {:?}", self.shape);
        SPARE.with_borrow_mut(|spare| spare.push(self.mapping));
    }
}
