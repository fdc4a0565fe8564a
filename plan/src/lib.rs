//! Plans: a graph as loop nests over strided memory, ready for code generation.

#![forbid(unsafe_code)]

mod call;
pub mod machine;
mod nest;
mod overwrite;
mod print;
mod stacked;
mod state;
mod types;
mod verify;
mod view;
mod weight;

use std::sync::Arc;

pub use call::{Indexed, KernelCall, Place, Program, Temporary};
use graphc_ir::{Control, DType, Dim, Extents, Symbol, Type, Value};
pub use nest::{
    AttentionKernels, AttentionLoop, Epilogue, GemmLoop, HostWork, Nest, Operand, RowLoop,
    Widening, Work,
};
pub use stacked::{Stack, Stacked};
pub use state::{InPlace, PageFormat, Side, Update};
pub use verify::Access;
pub use view::{Axis, View, coalesce};
pub use weight::{Matrices, Packed, Weight};

/// The position of a buffer in its plan.
pub type BufferId = usize;

/// Whose memory a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// The caller's, for the input at this position.
    Input(usize),
    /// The caller's, for the output at this position.
    Output(usize),
    /// This slot of the arena. A slot is as large as the largest of its buffers in each call, so
    /// slots never overlap, whatever the symbolic dimensions are.
    Arena(usize),
    /// The weight store's, for the weight at this position in the plan's table.
    Weight(usize),
}

/// A run of memory.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Buffer {
    pub storage: Storage,
    pub bytes: Dim,
}

/// Where a step's operand starts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Address {
    pub buffer: BufferId,
    /// In bytes.
    pub offset: Dim,
}

/// What a step computes, for those who judge its speed.
#[derive(Clone, Debug, Default)]
pub struct Cost {
    /// Multiplications and additions in GEMM microkernels, and the type of their activations.
    pub arithmetic: Option<(Dim, DType)>,
    /// A rough count of CPU cycles, times [`Cost::PER_CYCLE`].
    pub effort: Dim,
}

impl Cost {
    /// The effort that takes a cycle.
    pub const PER_CYCLE: i64 = 128;
}

/// One loop nest, run to its end before the next begins.
#[derive(Clone, Debug)]
pub struct Step {
    /// The loops. Steps with equal nests share their code.
    pub nest: Nest,
    /// Where each of the nest's operands starts.
    pub addresses: Vec<Address>,
    /// Its size.
    pub cost: Cost,
    /// The effort from which a call is spread over threads.
    pub threads_from: i64,
    /// The graph nodes that it computes. A step that only moves data may have none.
    pub nodes: Vec<Value>,
    /// The graph values that it leaves in memory.
    pub results: Vec<(Value, View)>,
    /// What the source model called its first node.
    pub label: Option<Arc<str>>,
}

/// A graph, lowered for one target.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Plan {
    pub inputs: Vec<(String, Type)>,
    pub outputs: Vec<(String, Type)>,
    pub in_place: Vec<InPlace>,
    /// The graph's extents, and the capacities of the outputs that grow.
    pub extents: Extents,
    pub buffers: Vec<Buffer>,
    /// In the order of their first use.
    pub weights: Vec<Weight>,
    pub steps: Vec<Step>,
    /// The graph's [loops and branches](graphc_ir::Graph::controls), with their bodies lowered.
    pub controls: Vec<Control<Arc<Plan>>>,
}

impl Plan {
    /// The run-time symbols that `step` defines.
    pub fn binds<'a>(&'a self, step: &'a Step) -> &'a [Symbol] {
        match &step.nest.work {
            Work::Host(HostWork::Bind(symbol)) => std::slice::from_ref(symbol),
            Work::Host(HostWork::Control(control)) => &self.controls[*control].binds,
            _ => &[],
        }
    }

    /// The pages of the output at this position, if it is a KV cache.
    pub fn pages(&self, output: usize) -> Option<&PageFormat> {
        self.in_place.iter().find_map(|own| match &own.update {
            Update::Paged(format) if own.output == output => Some(format),
            _ => None,
        })
    }

    /// The plan of each body, in order.
    pub fn bodies(&self) -> impl Iterator<Item = &Arc<Plan>> {
        self.controls.iter().flat_map(|control| &control.bodies)
    }

    /// This plan, and those within it at any depth.
    pub fn with_bodies(&self) -> Vec<&Plan> {
        std::iter::once(self).chain(self.bodies().flat_map(|body| body.with_bodies())).collect()
    }

    /// For each buffer, the first and last step that touches it, if any does.
    pub fn lifetimes(&self) -> Vec<Option<(usize, usize)>> {
        let mut lifetimes = vec![None; self.buffers.len()];
        for (index, step) in self.steps.iter().enumerate() {
            for address in &step.addresses {
                lifetimes[address.buffer].get_or_insert((index, index)).1 = index;
            }
        }
        lifetimes
    }
}
