//! What a constant buffer holds: a recipe's result, plain or packed for a microkernel.

use graphc_ir::{Dim, Recipe};

use crate::Axis;
use crate::machine::{Argument, Groups, Kernel, Packing};

/// A recipe's result, seen as `[batch.., rows, columns]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Matrices {
    pub recipe: Recipe,
    /// Of the first element, in elements.
    pub offset: Dim,
    pub axes: Vec<Axis>,
}

/// Matrices laid out for a GEMM microkernel: all the panels of each in turn, then any column sums.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packed {
    /// The [`Pack`](crate::machine::Routine::Pack) kernel.
    pub kernel: Kernel,
    /// The layout that it gives.
    pub packing: Packing,
    /// Its inputs: the weights, then any scales and zero points for the headers.
    pub sources: Vec<Matrices>,
    /// The groups of a scaled encoding.
    pub groups: Groups,
}

impl Packed {
    /// The argument that each of the sources is.
    pub const SOURCES: [Argument; 3] = [Argument::X, Argument::Scale, Argument::Zero];

    /// The number of matrices, and the K and N of each.
    pub fn extents(&self) -> [usize; 3] {
        let extent = |axis: &Axis| axis.extent.as_usize().expect("weights have constant shapes");
        let [batch @ .., k, columns] = &self.sources[0].axes[..] else {
            unreachable!("matrices have two axes")
        };
        [batch.iter().map(extent).product(), extent(k), extent(columns)]
    }

    /// The bytes of one column of a panel.
    pub fn column_bytes(&self) -> usize {
        self.packing.column_bytes(self.extents()[1], self.groups)
    }

    /// The bytes of one matrix's panels.
    pub fn matrix_bytes(&self) -> usize {
        self.extents()[2].next_multiple_of(self.packing.lanes) * self.column_bytes()
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        let [count, _, columns] = self.extents();
        match self.sums_offset() {
            Some(offset) => offset + 4 * count * columns,
            None => count * self.matrix_bytes(),
        }
    }

    /// Where the i32 column sums start, if the encoding has them.
    pub fn sums_offset(&self) -> Option<usize> {
        let has_sums = self.packing.encoding.is_integer();
        has_sums.then(|| (self.extents()[0] * self.matrix_bytes()).next_multiple_of(64))
    }
}

/// The contents of a constant buffer, and its key in the weight store.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Weight {
    /// A dense tensor.
    Plain(Recipe),
    /// Panels for a GEMM microkernel.
    Packed(Packed),
}

impl Weight {
    /// The bytes of the largest tensor that is computed on the way to it.
    pub fn largest_step(&self) -> usize {
        let recipes = match self {
            Self::Plain(recipe) => vec![recipe],
            Self::Packed(packed) => packed.sources.iter().map(|source| &source.recipe).collect(),
        };
        recipes.into_iter().map(Recipe::largest_step).max().unwrap_or(0)
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Plain(recipe) => recipe.bytes(),
            Self::Packed(packed) => packed.bytes(),
        }
    }
}
