//! How a plan updates the tensors of a state where they lie.

use graphc_ir::{DType, Symbol};

/// An output that is computed in the memory of an input. That memory is the output's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct InPlace {
    pub input: usize,
    pub output: usize,
    pub update: Update,
}

/// How an [`InPlace`] output differs from its input.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Update {
    /// It is a KV cache with more rows. Its memory is a table of the addresses of its pages, which
    /// has one more entry than it has full pages.
    Paged(PageFormat),
    /// It has more elements along an axis. It is dense but for that, which is allocated to
    /// `capacity`.
    Grown { axis: usize, capacity: Symbol },
    /// Some of its rows are overwritten. The executor keeps a journal of what they held.
    Scattered,
}

/// Which operand of attention a cache is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Side {
    Keys,
    Values,
}

/// The layout of a KV cache's pages.
///
/// A page holds [`tokens`](Self::tokens) rows of each head in turn, as the panels that a microkernel
/// reads. Keys are the columns of their panels, and values the rows of theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct PageFormat {
    pub side: Side,
    pub dtype: DType,
    /// As in [`Packing`](crate::machine::Packing).
    pub nr: usize,
    pub lanes: usize,
    /// A multiple of `nr`.
    pub tokens: usize,
}

impl PageFormat {
    /// The elements that one head of this width takes in a page.
    pub fn head_elements(&self, width: usize) -> usize {
        match self.side {
            Side::Keys => self.tokens * width,
            Side::Values => self.tokens * width.next_multiple_of(self.lanes),
        }
    }
}
