//! The loop nests that steps run.
//!
//! A nest is cut into *work items*, which are independent, so that threads can share them out.

use graphc_ir::{Attention, DType, Dim, Op, Real, Symbol, Type};

use crate::machine::{Groups, Kernel};
use crate::{Axis, PageFormat, Place, Program};

/// Memory that a nest reads or writes, relative to an address that the step supplies.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// The unit of its strides.
    pub dtype: DType,
    /// One for each loop of the nest, usually `[outer.., rows, columns]`.
    pub axes: Vec<Axis>,
    /// Further axes that are touched at each position: a conv's taps, or a gather's indexed axis.
    pub window: Vec<Axis>,
    /// Whether the nest writes to it.
    pub is_written: bool,
}

impl Operand {
    /// The number of positions in its window.
    pub fn taps(&self) -> Dim {
        self.window.iter().map(|axis| &axis.extent).product()
    }
}

/// A program run over blocks of `[outer.., rows, columns]`. A work item is a block.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct RowLoop {
    pub extents: Vec<Dim>,
    /// The most rows and columns of a block. `None` means all of them, even if there are none.
    pub block: [Option<usize>; 2],
    pub program: Program,
}

impl RowLoop {
    /// The most rows and columns of a block.
    pub fn block_extents(&self) -> [Dim; 2] {
        let outer = self.extents.len() - 2;
        [0, 1].map(|i| self.block[i].map_or_else(|| self.extents[outer + i].clone(), Dim::from))
    }

    /// The number of work items along each axis.
    pub fn counts(&self) -> Vec<Dim> {
        let (outer, inner) = self.extents.split_at(self.extents.len() - 2);
        let count =
            |i: usize| self.block[i].map_or(Dim::ONE, |size| inner[i].div_ceil(size as i64));
        [outer, &[count(0), count(1)]].concat()
    }
}

/// What a microkernel does to its accumulators in registers. The fields are named as in
/// `GemmArgs`. In a plan, each `T` is the position of an operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Epilogue<T = usize> {
    pub row_zero: Option<T>,
    pub column_sums: Option<T>,
    pub row_sums: Option<T>,
    pub column_zero: Option<T>,
    pub row_scale: Option<T>,
    pub column_scale: Option<T>,
    pub bias: Option<T>,
    pub residual: Option<T>,
    pub low: Option<Real>,
    pub high: Option<Real>,
    /// The scale and zero point of an 8-bit output.
    pub quantize: Option<(Real, i32)>,
}

impl<T> Epilogue<T> {
    /// The epilogue that only stores.
    pub const NONE: Self = Self {
        row_zero: None,
        column_sums: None,
        row_sums: None,
        column_zero: None,
        row_scale: None,
        column_scale: None,
        bias: None,
        residual: None,
        low: None,
        high: None,
        quantize: None,
    };

    /// The same epilogue on other operands.
    pub fn try_map<U, E>(self, mut map: impl FnMut(T) -> Result<U, E>) -> Result<Epilogue<U>, E> {
        let mut map = |operand: Option<T>| operand.map(&mut map).transpose();
        Ok(Epilogue {
            row_zero: map(self.row_zero)?,
            column_sums: map(self.column_sums)?,
            row_sums: map(self.row_sums)?,
            column_zero: map(self.column_zero)?,
            row_scale: map(self.row_scale)?,
            column_scale: map(self.column_scale)?,
            bias: map(self.bias)?,
            residual: map(self.residual)?,
            low: self.low,
            high: self.high,
            quantize: self.quantize,
        })
    }
}

/// For many rows, narrow weights are widened once per panel, and not in every microkernel call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Widening {
    pub kernel: Kernel,
    /// The microkernel that reads the widened panel.
    pub microkernel: Kernel,
    /// The rows of a block from which this is done.
    pub from_rows: usize,
}

/// A matmul, or a conv as an implicit GEMM. A work item is a block of rows times a panel of NR
/// columns.
///
/// The nest's operands are A at [`ACTIVATIONS`](Self::ACTIVATIONS), B at [`PANELS`](Self::PANELS),
/// and then those of the epilogue and the program, which have the result's axes `[batch.., M, N]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct GemmLoop {
    pub batch: Vec<Dim>,
    pub m: Dim,
    /// The length along K of one segment.
    pub k: Dim,
    pub n: Dim,
    pub microkernel: Kernel,
    pub widening: Option<Widening>,
    pub groups: Groups,
    /// M is shared evenly among this many blocks.
    pub m_blocks: Dim,
    /// Whether a block goes through the whole batch before the next begins.
    pub are_blocks_outermost: bool,
    /// MC: the most rows of a block.
    pub mc: usize,
    /// KC: the most of K in one call. No KC block spans two segments. `None` is all of K.
    pub kc: Option<usize>,
    /// For weights that come from memory, the window in which a few rows fetch them in streams, one
    /// window ahead: a power of two of bytes.
    pub prefetch_window: Option<usize>,
    /// An operand with a bool for each row. A tile in which none is set is skipped, program and all.
    pub predicate: Option<usize>,
    pub epilogue: Epilogue,
    /// Where the microkernel stores.
    pub output: Place,
    /// Runs on each MR × NR tile after that.
    pub program: Program,
}

impl GemmLoop {
    /// A, the left operand: `[batch.., M.., K]`. For a conv, M is the output's pixels and takes
    /// several axes. Its K is not adjacent in memory, but comes in *segments*: one run of channels
    /// for each position of the operand's window. In a row format, its last axis is a row's bytes.
    pub const ACTIVATIONS: usize = 0;
    /// B, the right operand, packed into panels and addressed as bytes. Its window covers the bytes
    /// that one column takes.
    pub const PANELS: usize = 1;

    /// The number of work items along each axis.
    pub fn counts(&self) -> Vec<Dim> {
        let panels = self.n.div_ceil(self.microkernel.gemm().packing.nr as i64);
        let mut counts = [&self.batch[..], &[panels]].concat();
        counts.insert(self.block_axis(), self.m_blocks.clone());
        counts
    }

    /// Which of the [`counts`](Self::counts) is that of the blocks.
    pub fn block_axis(&self) -> usize {
        if self.are_blocks_outermost { 0 } else { self.batch.len() }
    }
}

/// The kernels of an attention step.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct AttentionKernels {
    pub microkernel: Kernel,
    pub pack: Kernel,
    /// The pages of the keys and of the values, if those are a KV cache.
    pub pages: Option<[PageFormat; 2]>,
    /// For narrow pages.
    pub widening: Option<Widening>,
    /// A cast to bf16 and a copy, for a microkernel that takes bf16.
    pub narrow: Option<(Kernel, Kernel)>,
    pub softmax: Kernel,
    pub live_keys: Kernel,
}

/// Attention. A work item is a block of queries, for all the heads that share a key head.
///
/// Every operand has the axes `[batch, key heads, heads of each, rows, columns]`. Those after the
/// four named here make the mask, but for the spans. The keys and values of a KV cache are the
/// tables of their pages, which their windows cover.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct AttentionLoop {
    pub attributes: Attention,
    pub block_rows: usize,
    /// Whether a block's rows are the heads of a single query.
    pub are_rows_heads: bool,
    /// Whether each page of keys is a work item too. The result then has the pages as its third
    /// axis, and is what [`MergeAttention`](crate::machine::Routine::MergeAttention) takes.
    pub is_split: bool,
    /// The operand with the spans of a ragged attention. Its rows are the mask's positions.
    pub spans: Option<usize>,
    pub kernels: AttentionKernels,
    /// Where the mask of a block is, once `program` has run.
    pub mask: Option<Place>,
    pub program: Program,
}

#[allow(missing_docs)]
impl AttentionLoop {
    pub const QUERIES: usize = 0;
    pub const KEYS: usize = 1;
    pub const VALUES: usize = 2;
    pub const RESULT: usize = 3;

    /// Whether some keys may be skipped.
    pub fn is_masked(&self) -> bool {
        self.mask.is_some() || self.attributes.causal.is_some()
    }
}

/// What a nest does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Work {
    Rows(RowLoop),
    Gemm(Box<GemmLoop>),
    Attention(Box<AttentionLoop>),
    /// Fills an i64 vector with this number and those that follow it.
    Iota(Dim),
    Host(HostWork),
}

/// What the executor does itself, with no generated code. The operands are dense, and the last is
/// the result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum HostWork {
    /// Has the interpreter apply an op to operands of these types.
    Interpret(Op, Vec<Type>),
    /// Writes rows to the pages of the output at this position, whose table is the result.
    Append(usize),
    /// Notes in the journal of the output at this position the rows that these indices name. The
    /// result is that output, as it still is.
    Journal(usize),
    /// Defines a run-time symbol.
    Bind(Symbol),
    /// Runs the loop or branch at this position in the plan's table.
    Control(usize),
    /// Copies a result out of the memory of that.
    Result { control: usize, position: usize },
}

/// A step's loops, without the addresses that they are applied to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Nest {
    pub operands: Vec<Operand>,
    pub work: Work,
}

impl Nest {
    /// The number of work items along each axis, outermost first.
    pub fn counts(&self) -> Vec<Dim> {
        match &self.work {
            Work::Rows(rows) => rows.counts(),
            Work::Gemm(gemm) => gemm.counts(),
            Work::Attention(attention) => {
                let queries = &self.operands[attention.spans.unwrap_or(AttentionLoop::QUERIES)];
                let extent = |axis: usize| queries.axes[axis].extent.clone();
                let blocks = extent(3).div_ceil(attention.block_rows as i64);
                let pages = &self.operands[AttentionLoop::RESULT].axes[2].extent;
                vec![
                    extent(0),
                    extent(1),
                    blocks,
                    if attention.is_split { pages.clone() } else { Dim::ONE },
                ]
            }
            Work::Iota(_) | Work::Host(_) => Vec::new(),
        }
    }

    /// The number of work items.
    pub fn work_items(&self) -> Dim {
        self.counts().into_iter().product()
    }

    /// The program that runs on each block, if there is one.
    pub fn program(&self) -> Option<&Program> {
        match &self.work {
            Work::Rows(rows) => Some(&rows.program),
            Work::Gemm(gemm) => Some(&gemm.program),
            Work::Attention(attention) => Some(&attention.program),
            Work::Iota(_) | Work::Host(_) => None,
        }
    }

    /// Every kernel that it calls, the main one first.
    pub fn kernels(&self) -> Vec<Kernel> {
        let mut kernels = Vec::new();
        match &self.work {
            Work::Gemm(gemm) => {
                kernels.push(gemm.microkernel);
                kernels.extend(gemm.widening.iter().flat_map(|it| [it.kernel, it.microkernel]));
            }
            Work::Attention(attention) => {
                let own = &attention.kernels;
                kernels.extend([own.microkernel, own.softmax]);
                kernels.extend(own.pages.is_none().then_some(own.pack));
                kernels.extend(own.widening.iter().flat_map(|it| [it.kernel, it.microkernel]));
                kernels.extend(own.narrow.iter().flat_map(|&(cast, copy)| [cast, copy]));
                kernels.extend(attention.is_masked().then_some(own.live_keys));
            }
            Work::Rows(_) | Work::Iota(_) | Work::Host(_) => {}
        }
        kernels.extend(self.program().iter().flat_map(|p| &p.calls).map(|call| call.kernel));
        kernels
    }
}
