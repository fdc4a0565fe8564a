//! The addresses of a nest's operands.

use graphc_plan::{Axis, Operand};

use crate::emit::{Emitter, Int, Strided};

/// The length of the block of `0..extent` that begins at `start`, a multiple of `most`.
pub(super) fn clipped<'e>(start: Int<'e>, most: usize, extent: Int<'e>) -> Int<'e> {
    match extent.known() {
        Some(extent) if extent % most as i64 == 0 => start.constant(most as i64),
        _ => (extent - start).min(most),
    }
}

pub(super) struct Operands<'e, 'a> {
    e: &'e Emitter<'a>,
    pub list: &'e [Operand],
}

impl<'e, 'a> Operands<'e, 'a> {
    pub fn new(e: &'e Emitter<'a>, list: &'e [Operand]) -> Self {
        Self { e, list }
    }

    pub fn extent(&self, operand: usize, axis: usize) -> Int<'e> {
        self.e.dim(&self.list[operand].axes[axis].extent)
    }

    /// The bytes between the elements of `operand` along one of its axes or of its window.
    pub fn stride(&self, operand: usize, axis: &Axis) -> Int<'e> {
        self.e.dim(&(&axis.stride * self.list[operand].dtype.size()))
    }

    /// The bytes from the start of `axes` to `position`.
    pub fn offset(&self, operand: usize, axes: &[Axis], position: &[Int<'e>]) -> Int<'e> {
        let along =
            axes.iter().zip(position).map(|(axis, &index)| index * self.stride(operand, axis));
        along.fold(self.e.int(0), |sum, bytes| sum + bytes)
    }

    /// The bytes from the start of `axes` to row-major position `flat`.
    pub fn flat_offset(&self, operand: usize, axes: &[Axis], flat: Int<'e>) -> Int<'e> {
        let extents: Vec<_> = axes.iter().map(|axis| axis.extent.clone()).collect();
        self.offset(operand, axes, &self.e.unravel(flat, &extents))
    }

    /// The address of the element at `position`, which is 0 along any axes that it lacks.
    pub fn element(&self, operand: usize, position: &[Int<'e>]) -> Int<'e> {
        self.e.address(operand) + self.offset(operand, &self.list[operand].axes, position)
    }

    /// The block of the last two axes that starts at `position`.
    pub fn block(&self, operand: usize, position: &[Int<'e>]) -> Strided<'e> {
        let Operand { dtype, axes, .. } = &self.list[operand];
        let [.., rows, columns] = &axes[..] else { unreachable!("a block has two axes") };
        let block = Strided::rows(
            self.element(operand, position),
            self.stride(operand, rows),
            dtype.size(),
        );
        if columns.is_adjacent() {
            block
        } else {
            Strided { column_stride: self.stride(operand, columns), ..block }
        }
    }

    /// Writes the extents of an operand's columns and of its window to scratch memory.
    pub fn extent_table(&self, operand: usize) -> Int<'e> {
        let (e, Operand { axes, window, .. }) = (self.e, &self.list[operand]);
        let table = e.scratch((8 * (1 + window.len())).into());
        for (index, axis) in axes.last().into_iter().chain(window).enumerate() {
            e.store(table + 8 * index, 8, e.dim(&axis.extent));
        }
        table
    }

    /// Writes the byte offset of each position of an operand's window to scratch memory.
    pub fn tap_table(&self, operand: usize) -> Int<'e> {
        let (e, taps) = (self.e, self.list[operand].taps());
        let table = e.scratch(&taps * 8);
        e.repeat(e.dim(&taps), |tap| {
            e.store(table + tap * 8, 8, self.flat_offset(operand, &self.list[operand].window, tap));
        });
        table
    }
}
