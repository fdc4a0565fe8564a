//! The sizes and offsets that a plan needs, sorted by when they can be known.
//!
//! Phase 0 begins with the run, and one more begins after each step that defines run-time symbols.

use graphc_ir::{Dim, Guard, Symbol};
use graphc_plan::{Access, BufferId, Nest, Operand, Plan, Storage};
use rustc_hash::FxHashMap;

use crate::Code;

/// The position of an extent among those that are evaluated whenever the sizes change.
pub(crate) type FormulaId = usize;

/// What is looked up to launch a step.
pub(crate) struct Launch {
    pub offsets: Vec<(BufferId, FormulaId)>,
    pub items: FormulaId,
    /// The elements that it writes.
    pub written: FormulaId,
    pub effort: FormulaId,
    /// The buffers that it touches first and that get their memory then, each with its late slot.
    pub births: Vec<(BufferId, usize)>,
    /// The phase that begins after it, if one does.
    pub opens: Option<usize>,
}

/// What becomes known at one point of a run.
#[derive(Default)]
pub(crate) struct Phase {
    /// Each with its position in the table that generated code reads.
    pub symbols: Vec<(usize, Symbol)>,
    pub guards: Vec<Guard>,
    pub formulas: Vec<(FormulaId, Dim)>,
    /// What lowering could verify only at the size hints.
    pub accesses: Vec<Access>,
    /// The scratch memory that steps ask for.
    pub scratch: Vec<FormulaId>,
}

pub(crate) struct Layout {
    pub phases: Vec<Phase>,
    pub formulas: usize,
    pub launches: Vec<Launch>,
    pub buffer_bytes: Vec<FormulaId>,
    /// For each buffer, its late slot, if it has one. That is memory of its own which grows during
    /// the run. The first are those of the outputs, and the rest stand in for slots of the arena.
    pub late_slots: Vec<Option<usize>>,
    /// Whether the outputs lie in late slots, and not in the caller's memory.
    pub holds_outputs: bool,
}

impl Layout {
    pub fn new(plan: &Plan, code: &Code, is_body: bool) -> Self {
        let (mut phase_of, mut opens) = (FxHashMap::default(), Vec::new());
        let mut phases = vec![Phase::default()];
        for symbols in plan.steps.iter().map(|step| plan.binds(step)) {
            opens.push((!symbols.is_empty()).then_some(phases.len()));
            phase_of.extend(symbols.iter().map(|symbol| (symbol, phases.len())));
            phases.extend((!symbols.is_empty()).then(Phase::default));
        }
        let of_symbol = |symbol: &Symbol| phase_of.get(symbol).copied().unwrap_or(0);
        let phase = |dim: &Dim| match plan.extents.is_run_time(dim) {
            true => dim.symbols().iter().map(of_symbol).max().unwrap_or(0),
            false => 0,
        };
        for (position, symbol) in plan.extents.symbols().keys().enumerate() {
            phases[of_symbol(symbol)].symbols.push((position, symbol.clone()));
        }
        for guard in plan.extents.guards() {
            phases[phase(guard.dim())].guards.push(guard.clone());
        }
        for access in plan.symbolic_accesses() {
            phases[access.dims().map(phase).max().unwrap_or(0)].accesses.push(access);
        }

        let is_late = |buffer: &&graphc_plan::Buffer| plan.extents.is_run_time(&buffer.bytes);
        let mut output_dims = plan.outputs.iter().flat_map(|(_, ty)| &ty.shape);
        let holds_outputs = is_body || output_dims.any(|dim| plan.extents.is_run_time(dim));
        let mut of_arena = FxHashMap::default();
        for buffer in plan.buffers.iter().filter(is_late) {
            if let Storage::Arena(slot) = buffer.storage {
                let next = plan.outputs.len() + of_arena.len();
                of_arena.entry(slot).or_insert(next);
            }
        }
        let late_slots = Vec::from_iter(plan.buffers.iter().map(|buffer| match buffer.storage {
            Storage::Arena(slot) => of_arena.get(&slot).copied(),
            Storage::Output(position) => holds_outputs.then_some(position),
            Storage::Input(_) | Storage::Weight(_) => None,
        }));

        let mut ids = FxHashMap::default();
        let mut formula = |dim: &Dim, is_scratch: bool| {
            let next = ids.len();
            let (id, own) = (*ids.entry(dim.clone()).or_insert(next), &mut phases[phase(dim)]);
            own.formulas.extend((id == next).then(|| (id, dim.clone())));
            own.scratch.extend(is_scratch.then_some(id));
            id
        };
        let mut launches = Vec::new();
        for ((step, function), opens) in plan.steps.iter().zip(&code.steps).zip(opens) {
            formula(&function.scratch_bytes, true);
            let mut formula = |dim: &Dim| formula(dim, false);
            launches.push(Launch {
                offsets: step.addresses.iter().map(|at| (at.buffer, formula(&at.offset))).collect(),
                items: formula(&step.nest.work_items()),
                written: formula(&written_elements(&step.nest)),
                effort: formula(&step.cost.effort),
                births: Vec::new(),
                opens,
            });
        }
        for (buffer, (slot, lifetime)) in late_slots.iter().zip(plan.lifetimes()).enumerate() {
            if let (&Some(slot), Some((first, _))) = (slot, lifetime) {
                launches[first].births.push((buffer, slot));
            }
        }
        let buffer_bytes =
            plan.buffers.iter().map(|buffer| formula(&buffer.bytes, false)).collect();
        Self { phases, formulas: ids.len(), launches, buffer_bytes, late_slots, holds_outputs }
    }
}

fn written_elements(nest: &Nest) -> Dim {
    let elements = |operand: &Operand| {
        let axes = operand.axes.iter().chain(&operand.window);
        axes.filter(|axis| axis.stride != 0).map(|axis| &axis.extent).product::<Dim>()
    };
    nest.operands.iter().filter(|operand| operand.is_written).map(elements).sum()
}
