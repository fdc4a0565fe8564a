//! Addresses within a block, which are only computed here, and a kernel's parameters.

use graphc_plan::machine::Groups;

use crate::abi::{Block, BlockArgs};

impl Block {
    /// Whether the block was given.
    #[inline(always)]
    pub(crate) fn is_present(self) -> bool {
        !self.data.is_null()
    }

    /// The first element of a row.
    #[inline(always)]
    pub(crate) fn row<T>(self, row: usize) -> *mut T {
        self.data.wrapping_offset(self.row_stride.wrapping_mul(row as isize)).cast()
    }

    /// One element, through both strides.
    #[inline(always)]
    pub(crate) fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.row::<T>(row).wrapping_byte_offset(self.column_stride.wrapping_mul(column as isize))
    }

    /// The part from a row on. An absent block stays absent.
    #[inline(always)]
    pub(crate) fn skip_rows(self, rows: usize) -> Self {
        if self.is_present() { Self { data: self.row(rows), ..self } } else { self }
    }

    /// The same elements, with rows as columns.
    #[inline(always)]
    pub(crate) fn transposed(self) -> Self {
        Self { data: self.data, row_stride: self.column_stride, column_stride: self.row_stride }
    }
}

impl BlockArgs {
    /// The parameters of a routine that takes `Groups`.
    ///
    /// # Safety
    /// They are the words of one.
    #[inline(always)]
    pub(crate) unsafe fn groups(&self) -> Groups {
        // SAFETY: the caller vouches for the words, which are aligned as it is.
        unsafe { self.parameters.as_ptr().cast::<Groups>().read() }
    }

    /// A parameter that holds the bits of a float.
    #[inline(always)]
    pub(crate) fn float(&self, parameter: usize) -> f32 {
        f32::from_bits(self.parameters[parameter] as u32)
    }
}
