//! Carrying out weights' recipes, and packing the results.

use graphc_ir::{Constant, Dim, Origin, Recipe, Result};
use graphc_kernels::abi::{Block, BlockArgs};
use graphc_plan::{Axis, Matrices, Packed, Weight};

use crate::Memory;
use crate::code::kernel_entry;

/// Writes the result of a recipe to bytes of its size, as [`Recipe::evaluate_into`] does.
pub type Evaluator<'a> = &'a mut dyn FnMut(&Recipe, &mut [u8]) -> Result<()>;

/// Writes weights. It reuses its buffers, which spares the page faults of new memory.
pub(crate) struct WeightMaker<'a> {
    evaluate: Evaluator<'a>,
    /// One for each input of a pack kernel.
    staging: [Memory; 3],
}

impl<'a> WeightMaker<'a> {
    pub fn new(evaluate: Evaluator<'a>) -> Self {
        Self { evaluate, staging: Default::default() }
    }

    /// Writes `weight` to `target`, which has its size.
    pub fn make(&mut self, weight: &Weight, target: &mut [u8]) -> Result<()> {
        assert_eq!(target.len(), weight.bytes());
        let packed = match weight {
            Weight::Plain(recipe) => return (self.evaluate)(recipe, target),
            Weight::Packed(packed) => packed,
        };
        let mut sources = Vec::new();
        for (Matrices { recipe, .. }, staging) in packed.sources.iter().zip(&mut self.staging) {
            if let Some(Origin::Memory(tensor)) = recipe.as_constant().map(Constant::origin) {
                sources.push(tensor.bytes());
                continue;
            }
            let bytes = staging.room(recipe.bytes())?;
            (self.evaluate)(recipe, bytes)?;
            sources.push(bytes);
        }
        pack(packed, &sources, target)
    }
}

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

fn pack(packed: &Packed, sources: &[&[u8]], target: &mut [u8]) -> Result<()> {
    let entry = kernel_entry(packed.kernel)?;
    let ([count, depth, columns], target) = (packed.extents(), target.as_mut_ptr());
    let at = |offset: usize, size| Block {
        data: target.wrapping_add(offset),
        row_stride: 0,
        column_stride: size,
    };
    for (matrix, first) in itertools::iproduct!(0..count, (0..columns).step_by(packed.packing.nr)) {
        let mut arguments = BlockArgs {
            rows: depth,
            columns: packed.packing.nr.min(columns - first),
            inputs: [Block::ABSENT; 4],
            outputs: [Block::ABSENT; 4],
            parameters: [packed.group as i32, 0, 0, 0, 0, 0],
        };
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
        // are, and `target` has the size that `Weight::bytes` derives from these same offsets.
        unsafe { entry((&raw const arguments).cast()) };
    }
    Ok(())
}
