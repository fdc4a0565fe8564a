//! Carrying out weights' recipes, and packing the results.

use graphc_ir::plan::{Axis, Matrices, Packed, Recipe, Weight};
use graphc_ir::{Dim, Origin, Result, Tensor, error};
use graphc_kernels::abi::{Block, BlockArgs};
use graphc_runtime::Memory;

/// Writes weights. It reuses one buffer for those that it reads from a file.
#[derive(Default)]
pub(crate) struct WeightMaker {
    staging: Memory,
}

impl WeightMaker {
    /// Writes `weight` to `target`, which has its size.
    pub fn make(&mut self, weight: &Weight, target: &mut [u8]) -> Result<()> {
        assert_eq!(target.len(), weight.bytes());
        match weight {
            Weight::Plain(recipe) => match recipe.as_constant() {
                Some(constant) => constant.load_into(target),
                None => recipe.evaluate().map(|tensor| target.copy_from_slice(tensor.bytes())),
            },
            Weight::Packed(packed) => {
                let recipes = || packed.sources.iter().map(|source| &source.recipe);
                let staged = self.stage(&packed.sources[0].recipe)?;
                let tensors = recipes().skip(staged.iter().len()).map(Recipe::evaluate);
                let tensors = tensors.collect::<Result<Vec<_>>>()?;
                let sources: Vec<_> =
                    staged.into_iter().chain(tensors.iter().map(Tensor::bytes)).collect();
                pack(packed, &sources, target)
            }
        }
    }

    /// The result of a recipe that only reads a file, without the page faults of new memory.
    fn stage(&mut self, recipe: &Recipe) -> Result<Option<&[u8]>> {
        let Some(constant) =
            recipe.as_constant().filter(|x| matches!(x.origin(), Origin::File { .. }))
        else {
            return Ok(None);
        };
        self.staging.reserve(constant.bytes())?;
        let bytes = &mut self.staging.bytes_mut()[..constant.bytes()];
        constant.load_into(bytes)?;
        Ok(Some(bytes))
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
    let kernel = packed.kernel;
    let entry = graphc_kernels::entry(kernel)
        .ok_or_else(|| error!(Internal, "this CPU can't run {kernel}"))?;
    let ([count, depth, columns], target) = (packed.extents(), target.as_mut_ptr());
    let at = |offset: usize, size| Block {
        data: target.wrapping_add(offset),
        row_stride: 0,
        column_stride: size,
    };
    for (matrix, first) in
        itertools::iproduct!(0..count, (0..columns).step_by(packed.packing.columns))
    {
        let mut arguments = BlockArgs {
            rows: depth,
            columns: packed.packing.columns.min(columns - first),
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
