//! Lowering: from a legal graph to a plan.
//!
//! [`fusion`] sorts the nodes into groups, [`placement`] decides where each value lives, each
//! group becomes a step (and perhaps some copies), and [`arena`] shares out the memory.

#![forbid(unsafe_code)]

mod arena;
mod assembly;
mod attention;
mod combine;
mod epilogue;
mod fusion;
mod instructions;
mod lookups;
mod placement;
mod product;
mod program;
mod roles;
mod rows;
mod step;
mod tiling;
mod weights;

use graphc_ir::{Graph, Result, Value, error};
use graphc_passes::Context;
use graphc_plan::machine::{Kernel, Routine};
use graphc_plan::{BufferId, Plan, View, Weight};
use rustc_hash::FxHashMap;

use self::fusion::{Fusion, Kind};

/// The parts of lowering that can be switched off like passes, with what they do.
pub const LOWERING_SWITCHES: [(&str, &str); 4] = [
    (
        EPILOGUE_FUSION,
        "applies elementwise ops to a product's tiles while they are in registers or L1",
    ),
    (ELEMENTWISE_FUSION, "runs elementwise and row ops together, a block at a time"),
    (NARROW_WEIGHTS, "packs large models' weights as bf16 or f16 where that loses no bit"),
    (MEMORY_REUSE, "lets buffers that are never live together share memory"),
];
const EPILOGUE_FUSION: &str = "epilogue-fusion";
const ELEMENTWISE_FUSION: &str = "elementwise-fusion";
const NARROW_WEIGHTS: &str = "narrow-weights";
const MEMORY_REUSE: &str = "memory-reuse";

struct Lowering<'a, 'settings> {
    graph: &'a Graph,
    context: &'a mut Context<'settings>,
    fusion: &'a Fusion,
    plan: Plan,
    /// Where each value that has been computed is.
    views: FxHashMap<Value, View>,
    /// Where a value would best be computed, to save a copy.
    homes: FxHashMap<Value, View>,
    weights: FxHashMap<Weight, BufferId>,
    narrows_weights: bool,
}

/// Lowers the result of [`optimise`](graphc_passes::optimise).
///
/// `carried` pairs the position of an input with that of the output which will be its next value.
pub fn lower(graph: &Graph, carried: &[(usize, usize)], context: &mut Context) -> Result<Plan> {
    let fusion = fusion::fuse(graph, context);
    let ports = |ports: &[(String, Value)]| {
        ports.iter().map(|(name, value)| (name.clone(), graph[*value].ty.clone())).collect()
    };
    let mut lowering = Lowering {
        graph,
        fusion: &fusion,
        plan: Plan {
            inputs: ports(graph.inputs()),
            outputs: ports(graph.outputs()),
            appends: Vec::new(),
            extents: graph.extents().clone(),
            buffers: Vec::new(),
            steps: Vec::new(),
        },
        views: FxHashMap::default(),
        homes: FxHashMap::default(),
        weights: FxHashMap::default(),
        narrows_weights: weights::outgrow_cache(graph, context.settings),
        context,
    };

    let outputs = lowering.place_ports(carried);
    lowering.choose_homes(&outputs);
    for group in &fusion.groups {
        match group.kind {
            Kind::Rows { whole } => lowering.rows(group, whole),
            Kind::Product(root) => lowering.product(&group.members, root, None),
            Kind::Alone(value) => lowering.alone(value),
        }?;
    }
    for (&(_, value), output) in graph.outputs().iter().zip(&outputs) {
        let view = lowering.view(value)?;
        lowering.copy(value, &view, output)?;
    }

    let mut plan = lowering.plan;
    arena::assign_slots(&mut plan, context.settings.runs(MEMORY_REUSE));
    plan.verify(plan.extents.symbols())?;
    Ok(plan)
}

impl Lowering<'_, '_> {
    fn kernel(&self, routine: Routine) -> Result<Kernel> {
        (self.context.settings.target.find(routine))
            .ok_or_else(|| error!(Internal, "no kernel computes {routine}"))
    }

    /// The typical value of an extent, for choices that affect only speed.
    fn typical(&self, dim: &graphc_ir::Dim) -> usize {
        usize::try_from(self.plan.extents.typical(dim).unsigned_abs()).unwrap_or(usize::MAX)
    }
}
