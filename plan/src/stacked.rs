//! One GEMM for a batch of runs, each of which has a single row.
//!
//! A tile of one row waits on its own multiply-adds, and decodes each weight for one use. So the
//! runs' rows are copied into a stack, and multiplied together. No row's bits depend on the others.

use graphc_ir::{Dim, Sizes, Symbol};

use crate::machine::CACHE_LINE;
use crate::{Axis, GemmLoop, Nest, Operand, Plan, Step, Storage, Work};

/// A step's nest with a row for each run.
pub struct Stacked {
    /// Its only symbol is the number of runs.
    pub nest: Nest,
    /// For each operand, how its rows are stacked, unless all runs share it.
    pub stacks: Vec<Option<Stack>>,
}

/// The layout of one operand's rows.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Stack {
    pub row_bytes: usize,
    pub row_stride: usize,
}

impl Stacked {
    /// The most runs in one call.
    pub const MOST_RUNS: usize = 64;

    /// The nest's symbol, at a number of runs.
    pub fn sizes(runs: usize) -> Sizes {
        Sizes::from([(symbol(), runs as i64)])
    }
}

fn symbol() -> Symbol {
    "runs".into()
}

impl Stack {
    fn of(operand: &Operand) -> Option<Self> {
        let ([_, columns], []) = (&operand.axes[..], &operand.window[..]) else { return None };
        let elements = match columns.stride.as_usize()? {
            0 => 1,
            1 => columns.extent.as_usize()?,
            _ => return None,
        };
        let row_bytes = elements * operand.dtype.size();
        // An odd number of lines keeps the rows out of each other's cache sets.
        Some(Self { row_bytes, row_stride: (row_bytes.div_ceil(CACHE_LINE) | 1) * CACHE_LINE })
    }
}

impl Plan {
    /// The stacked form of a step, if it has one. Only states are run in batches.
    pub fn stacked(&self, step: &Step) -> Option<Stacked> {
        let Work::Gemm(gemm) = &step.nest.work else { return None };
        let mut axes = step.nest.operands.iter().flat_map(|x| x.axes.iter().chain(&x.window));
        let is_fixed =
            |axis: &Axis| axis.extent.as_constant().and(axis.stride.as_constant()).is_some();
        let is_shared = |operand: usize| {
            let address = &step.addresses[operand];
            matches!(self.buffers[address.buffer].storage, Storage::Weight(_))
                && address.offset.as_constant().is_some()
        };
        let is_one_row = gemm.m == 1 && gemm.batch.is_empty() && gemm.predicate.is_none();
        if self.in_place.is_empty() || !is_one_row || !axes.all(is_fixed) {
            return None;
        }

        let mut epilogue = gemm.epilogue.clone();
        // One row's residual passes for a bias.
        let is_residual = |&x: &usize| !is_shared(x) && step.nest.operands[x].axes[1].stride == 1;
        if epilogue.residual.is_none() {
            epilogue.residual = epilogue.bias.take_if(|bias| is_residual(bias));
        }
        let by_column =
            [epilogue.column_sums, epilogue.column_zero, epilogue.column_scale, epilogue.bias];
        if !by_column.into_iter().flatten().chain([GemmLoop::PANELS]).all(is_shared) {
            return None;
        }

        let (runs, mut operands, mut stacks) =
            (Dim::symbol(symbol()), step.nest.operands.clone(), Vec::new());
        for (index, operand) in operands.iter_mut().enumerate() {
            let stack = if is_shared(index) { None } else { Some(Stack::of(operand)?) };
            operand.axes[0] =
                Axis::new(&runs, stack.map_or(0, |it| it.row_stride / operand.dtype.size()));
            stacks.push(stack);
        }
        let (m_blocks, mc) = (Dim::ONE, Stacked::MOST_RUNS);
        let gemm = GemmLoop { m: runs, m_blocks, mc, epilogue, ..(**gemm).clone() };
        Some(Stacked { nest: Nest { operands, work: Work::Gemm(Box::new(gemm)) }, stacks })
    }
}
