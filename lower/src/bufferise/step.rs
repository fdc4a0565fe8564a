//! Steps whose memory is settled, and whose loops are not.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use graphc_ir::{Dim, Value};
use graphc_plan::machine::{Argument, Groups, Kernel};
use graphc_plan::{
    Address, AttentionKernels, Axis, Epilogue, HostWork, Indexed, Operand, Place, View, Widening,
};

use crate::select::Instruction;

pub(crate) struct Unscheduled {
    pub label: Option<Arc<str>>,
    pub parts: StepBuilder,
    pub loops: Loops,
}

/// The kind of a step's loop nest, and what only that kind needs.
pub(crate) enum Loops {
    /// In any order. If `keeps_columns`, the last axis stays last; if `whole`, no block splits it.
    Rows {
        whole: bool,
        keeps_columns: bool,
    },
    /// `[updates, columns]`, in that order.
    Scatter,
    /// `[batch.., K, N]`, a panel of this many columns at a time.
    Pack {
        nr: usize,
    },
    Gemm(Box<BoundGemm>),
    Attention {
        node: Value,
        are_rows_heads: bool,
        is_split: bool,
        spans: Option<usize>,
        kernels: Box<AttentionKernels>,
    },
    Iota(Dim),
    Host(HostWork),
}

/// The fields are those of [`GemmLoop`](graphc_plan::GemmLoop).
pub(crate) struct BoundGemm {
    pub root: Value,
    pub microkernel: Kernel,
    pub widening: Option<Widening>,
    pub groups: Groups,
    pub predicate: Option<usize>,
    pub epilogue: Epilogue,
    /// The value that the microkernel stores.
    pub stored: Value,
}

/// An instruction, with places for the arguments that are no values.
pub(crate) struct BoundCall {
    pub instruction: Instruction,
    pub places: BTreeMap<Argument, Place>,
    pub indexed: Option<Indexed>,
}

#[derive(Default)]
pub(crate) struct StepBuilder {
    /// The shape that its values broadcast to.
    pub domain: Vec<Dim>,
    pub nodes: Vec<Value>,
    pub operands: Vec<Operand>,
    pub addresses: Vec<Address>,
    /// The operand that holds each value, for those that are in memory.
    pub bound: HashMap<Value, usize>,
    pub results: Vec<(Value, View)>,
    pub calls: Vec<BoundCall>,
}

impl StepBuilder {
    pub(super) fn over(domain: Vec<Dim>, nodes: Vec<Value>) -> Self {
        Self { domain, nodes, ..Self::default() }
    }

    /// Adds an operand that is read through a window at each position.
    pub(super) fn read_window(&mut self, view: &View, window: Vec<Axis>) -> usize {
        let (dtype, axes) = (view.dtype, view.axes.clone());
        self.operands.push(Operand { dtype, axes, window, is_written: false });
        self.addresses.push(Address { buffer: view.buffer, offset: &view.offset * dtype.size() });
        self.operands.len() - 1
    }

    pub(super) fn read(&mut self, view: &View) -> usize {
        self.read_window(view, Vec::new())
    }

    pub(super) fn write(&mut self, view: &View) -> usize {
        let operand = self.read(view);
        self.operands[operand].is_written = true;
        operand
    }

    pub(super) fn call(
        &mut self,
        instruction: Instruction,
        places: impl IntoIterator<Item = (Argument, Place)>,
        indexed: Option<Indexed>,
    ) {
        self.calls.push(BoundCall { instruction, places: places.into_iter().collect(), indexed });
    }
}
