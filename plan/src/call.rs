//! Kernel calls, and the programs that string them together.

use std::collections::BTreeMap;

use graphc_ir::{DType, Dim};

use crate::machine::{Argument, CACHE_LINE, Kernel, Scalars};

/// A block that a program keeps in the thread's scratch memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Temporary {
    pub dtype: DType,
    /// Whether it has one element per row.
    pub is_column: bool,
}

impl Temporary {
    /// The bytes from one row to the next in a block of at most `columns`.
    pub fn row_bytes(&self, columns: &Dim) -> Dim {
        if self.is_column {
            self.dtype.size().into()
        } else {
            (columns * self.dtype.size()).div_ceil(CACHE_LINE as i64) * CACHE_LINE
        }
    }
}

/// A block that a call reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// The current block of this operand.
    Operand(usize),
    /// This temporary.
    Temporary(usize),
    /// The byte offsets of this operand's window.
    Taps(usize),
    /// The current columns of this operand, with a row for each position of its one window axis.
    Table(usize),
    /// The extents of this operand's columns, and then those of its window.
    Extents(usize),
    /// The working memory that the call's routine asks for.
    Scratch,
}

/// Moves an operand along its window, by the i64 at the same position of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Indexed {
    pub operand: usize,
    pub indices: usize,
}

/// A call of a kernel on the current block.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct KernelCall {
    pub kernel: Kernel,
    pub blocks: BTreeMap<Argument, Place>,
    pub scalars: Scalars,
    /// Whether it works on one element per row.
    pub is_column: bool,
    /// Makes it a gather or scatter. Only a `Copy` may have indices that vary along a row.
    pub indexed: Option<Indexed>,
}

impl KernelCall {
    /// Whether it reads `place`.
    pub fn reads(&self, place: Place) -> bool {
        self.blocks.iter().any(|(argument, &own)| own == place && !argument.is_output())
    }

    /// Whether it writes `place`.
    pub fn writes(&self, place: Place) -> bool {
        self.blocks.iter().any(|(argument, &own)| own == place && argument.is_output())
    }
}

/// The calls that are made on each block, while it is in cache.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Program {
    pub temporaries: Vec<Temporary>,
    pub calls: Vec<KernelCall>,
}
