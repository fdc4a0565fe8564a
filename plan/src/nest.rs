//! The loop nests that steps run.
//!
//! A nest is cut into *units*, which are independent, so that threads can share them out.

use graphc_ir::{DType, Dim, Op, Real, Type};

use crate::Axis;
use crate::machine::{CACHE_LINE, Kernel, Routine, Tile};

/// Memory that a nest reads or writes, relative to an address that the step supplies.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// The unit of its strides.
    pub dtype: DType,
    /// One for each loop of the nest, usually `[outer.., rows, columns]`.
    pub axes: Vec<Axis>,
    /// Further axes that each position reaches along: a window's taps, or an indexed axis.
    pub reach: Vec<Axis>,
    /// Whether the nest writes to it.
    pub is_written: bool,
}

impl Operand {
    /// The number of positions in its reach.
    pub fn taps(&self) -> Dim {
        self.reach.iter().map(|axis| &axis.extent).product()
    }
}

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
            whole_lines(columns * self.dtype.size())
        }
    }
}

fn whole_lines(bytes: Dim) -> Dim {
    bytes.div_ceil(CACHE_LINE as i64) * CACHE_LINE
}

/// A block that a call reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// The current block of this operand.
    Operand(usize),
    /// This temporary.
    Temporary(usize),
    /// The byte offsets of this operand's reach.
    Taps(usize),
    /// The current columns of this operand, with a row for each position of its one reach axis.
    Table(usize),
}

/// Moves an operand along its reach, by the i64 at the same position of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Indexed {
    pub operand: usize,
    pub indices: usize,
}

/// A call of a kernel on the current block. Its [`Routine`] gives the order of the lists.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Call {
    pub kernel: Kernel,
    pub inputs: Vec<Option<Place>>,
    pub outputs: Vec<Option<Place>>,
    pub parameters: Vec<i32>,
    /// Whether it works on one element per row.
    pub is_column: bool,
    /// Makes it a gather or scatter. Only a `Copy` may have indices that vary along a row.
    pub indexed: Option<Indexed>,
}

impl Call {
    /// A plain call on whole blocks, without parameters.
    pub fn new(kernel: Kernel, inputs: Vec<Option<Place>>, outputs: Vec<Option<Place>>) -> Self {
        Self { kernel, inputs, outputs, parameters: Vec::new(), is_column: false, indexed: None }
    }
}

/// The calls that are made on each block, while it is in cache.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Program {
    pub temporaries: Vec<Temporary>,
    pub calls: Vec<Call>,
}

impl From<Call> for Program {
    fn from(call: Call) -> Self {
        Self { temporaries: Vec::new(), calls: vec![call] }
    }
}

/// A program run over blocks of `[outer.., rows, columns]`. A unit is a block.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Rows {
    pub extents: Vec<Dim>,
    /// The most rows and columns of a block. `None` means all of them, even if there are none.
    pub block: [Option<usize>; 2],
    pub program: Program,
}

impl Rows {
    /// The most rows and columns of a block.
    pub fn block_extents(&self) -> [Dim; 2] {
        let outer = self.extents.len() - 2;
        [0, 1].map(|i| self.block[i].map_or_else(|| self.extents[outer + i].clone(), Dim::from))
    }

    /// The number of units along each axis.
    pub fn counts(&self) -> Vec<Dim> {
        let (outer, inner) = self.extents.split_at(self.extents.len() - 2);
        let count =
            |i: usize| self.block[i].map_or(Dim::ONE, |size| inner[i].div_ceil(size as i64));
        [outer, &[count(0), count(1)]].concat()
    }
}

/// What a tile does to its sums in registers. The fields are operands, named as in `TileArgs`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Epilogue {
    pub row_zero: Option<usize>,
    pub column_sums: Option<usize>,
    pub row_sums: Option<usize>,
    pub column_zero: Option<usize>,
    pub row_scale: Option<usize>,
    pub column_scale: Option<usize>,
    pub bias: Option<usize>,
    pub residual: Option<usize>,
    pub low: Option<Real>,
    pub high: Option<Real>,
    /// The scale and zero point of an 8-bit output.
    pub quantize: Option<(Real, i32)>,
}

/// For many rows, narrow weights are widened once per panel, and not once per tile.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Widening {
    pub kernel: Kernel,
    /// The tile that reads the widened panel.
    pub tile: Kernel,
    /// The rows of a block from which this is done.
    pub from_rows: usize,
}

/// A matmul or conv. A unit is a block of rows times a panel of weights.
///
/// Operand 0 is the activations, `[outer.., row axes.., depth]`, whose reach is the segments of a
/// row. The others are `[outer.., rows, columns]`. Operand 1 is the bytes of the panels, and
/// reaches over those of a column.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Product {
    pub outer: Vec<Dim>,
    pub rows: Dim,
    pub columns: Dim,
    pub tile: Kernel,
    pub widening: Option<Widening>,
    /// The rows that share a scale, for a scaled encoding.
    pub group: usize,
    /// The rows are shared evenly among this many blocks,
    pub row_blocks: Dim,
    /// none of which has more than this.
    pub block_rows: usize,
    /// If set, each segment is summed on its own, in pieces of this depth.
    pub block_depth: Option<usize>,
    /// An operand with a bool for each row. A tile in which none is set is skipped, program and all.
    pub predicate: Option<usize>,
    pub epilogue: Epilogue,
    /// Where a tile stores.
    pub output: Place,
    /// Runs on each tile's block after that.
    pub program: Program,
}

impl Product {
    /// The number of units along each axis.
    pub fn counts(&self) -> Vec<Dim> {
        let panels = self.columns.div_ceil(self.tile.tile().packing.columns as i64);
        [&self.outer[..], &[self.row_blocks.clone(), panels]].concat()
    }
}

/// Attention. A unit is a block of queries, for all the heads that share a key head.
///
/// Operands 0 to 3 are the queries, keys, values and result. They and the mask's operands have
/// the axes `[batch, key heads, heads of each, rows, columns]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Attention {
    pub attributes: graphc_ir::Attention,
    pub block_rows: usize,
    pub tile: Kernel,
    pub pack: Kernel,
    /// Narrows queries and weights, for a tile that takes bf16.
    pub narrow: Option<(Kernel, Kernel)>,
    pub weights: Kernel,
    pub live_keys: Kernel,
    /// Where the mask of a block is, once `program` has run.
    pub mask: Option<Place>,
    pub program: Program,
}

/// What a nest does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Work {
    Rows(Rows),
    Product(Box<Product>),
    Attention(Box<Attention>),
    /// Fills an i64 vector with this extent and those that follow it.
    Count(Dim),
    /// Has the interpreter apply an op to dense operands of these types. The last is the result.
    Interpret(Op, Vec<Type>),
}

/// A step's loops, without the addresses that they are applied to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Nest {
    pub operands: Vec<Operand>,
    pub work: Work,
}

impl Nest {
    /// The number of units along each axis, outermost first.
    pub fn counts(&self) -> Vec<Dim> {
        match &self.work {
            Work::Rows(rows) => rows.counts(),
            Work::Product(product) => product.counts(),
            Work::Attention(attention) => {
                let extent = |axis: usize| self.operands[0].axes[axis].extent.clone();
                vec![extent(0), extent(1), extent(3).div_ceil(attention.block_rows as i64)]
            }
            Work::Count(_) | Work::Interpret(..) => Vec::new(),
        }
    }

    /// The number of units.
    pub fn units(&self) -> Dim {
        self.counts().into_iter().product()
    }

    /// The program that runs on each block, if there is one.
    pub fn program(&self) -> Option<&Program> {
        match &self.work {
            Work::Rows(rows) => Some(&rows.program),
            Work::Product(product) => Some(&product.program),
            Work::Attention(attention) => Some(&attention.program),
            Work::Count(_) | Work::Interpret(..) => None,
        }
    }

    /// Every kernel that it calls, the main one first.
    pub fn kernels(&self) -> Vec<Kernel> {
        let mut kernels = Vec::new();
        match &self.work {
            Work::Product(product) => {
                kernels.push(product.tile);
                kernels.extend(product.widening.iter().flat_map(|wide| [wide.kernel, wide.tile]));
            }
            Work::Attention(attention) => {
                kernels.extend([attention.tile, attention.pack, attention.weights]);
                kernels.extend(attention.narrow.iter().flat_map(|&(cast, copy)| [cast, copy]));
                kernels.extend(attention.mask.map(|_| attention.live_keys));
            }
            _ => {}
        }
        kernels.extend(self.program().iter().flat_map(|p| &p.calls).map(|call| call.kernel));
        kernels
    }
}

impl Kernel {
    /// The description of a kernel that is known to be a tile.
    pub fn tile(&self) -> Tile {
        let Routine::Tile(tile) = self.routine else { panic!("{self} is no tile") };
        tile
    }
}
