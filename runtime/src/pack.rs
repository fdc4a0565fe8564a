//! Packing weights into panels.

use graphc_ir::{Dim, Result};
use graphc_kernels::abi::{Block, BlockArgs};
use graphc_plan::{Axis, Matrices, Packed};

use crate::kernel_entry;

/// The part of matrix number `matrix` from column `first` on. `bytes` is the recipe's result.
fn block(source: &Matrices, bytes: &[u8], mut matrix: usize, first: usize) -> Block {
    let size = source.recipe.ty().dtype.size() as isize;
    let constant = |dim: &Dim| dim.as_constant().expect("weights have constant shapes") as isize;
    let [batch @ .., rows, columns] = &source.axes[..] else {
        unreachable!("matrices have two axes")
    };
    let mut offset = constant(&source.offset) + first as isize * constant(&columns.stride);
    for Axis { extent, stride } in batch.iter().rev() {
        let extent = constant(extent) as usize;
        offset += (matrix % extent) as isize * constant(stride);
        matrix /= extent;
    }
    Block {
        data: bytes.as_ptr().wrapping_offset(offset * size).cast_mut(),
        row_stride: constant(&rows.stride) * size,
        column_stride: constant(&columns.stride) * size,
    }
}

/// Writes the panels of a verified plan's weight to `target`, from the result of each source.
pub fn pack(packed: &Packed, sources: &[&[u8]], target: &mut [u8]) -> Result<()> {
    let sizes = packed.sources.iter().map(|source| source.recipe.bytes());
    assert!(sizes.eq(sources.iter().map(|bytes| bytes.len())) && target.len() == packed.bytes());
    let entry = kernel_entry(packed.kernel)?;
    let ([count, k, columns], target) = (packed.extents(), target.as_mut_ptr());
    let at = |offset: usize, size| Block {
        data: target.wrapping_add(offset),
        row_stride: 0,
        column_stride: size,
    };
    for (matrix, first) in itertools::iproduct!(0..count, (0..columns).step_by(packed.packing.nr)) {
        let mut arguments = BlockArgs {
            rows: k,
            columns: packed.packing.nr.min(columns - first),
            inputs: [Block::ABSENT; 4],
            outputs: [Block::ABSENT; 4],
            parameters: [0; 6],
        };
        arguments.parameters[..4].copy_from_slice(&packed.groups.words());
        for (input, (source, bytes)) in
            arguments.inputs.iter_mut().zip(packed.sources.iter().zip(sources))
        {
            *input = block(source, bytes, matrix, first);
        }
        arguments.outputs[0] =
            at(matrix * packed.matrix_bytes() + first * packed.column_bytes(), 0);
        if let Some(sums) = packed.sums_offset() {
            arguments.outputs[1] = at(sums + 4 * (matrix * columns + first), 4);
        }
        // SAFETY: a verified plan's `Matrices` lie inside their recipes' results, which `sources`
        // are, and `target` has the size that `Packed::bytes` derives from these same offsets.
        unsafe { entry((&raw const arguments).cast()) };
    }
    Ok(())
}
