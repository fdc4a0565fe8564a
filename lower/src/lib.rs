//! Lowering: from a legal graph to a plan. [`lower`] shows every phase.

#![forbid(unsafe_code)]

mod arena;
mod bufferise;
mod buffers;
mod fuse;
mod parallelise;
mod place;
mod schedule;
mod select;

use std::sync::Arc;

use graphc_ir::{Graph, Result};
use graphc_passes::kv_cache::state_of;
use graphc_passes::{Context, GemmSelector, MEMORY_REUSE};
use graphc_plan::Plan;

/// Lowers the result of [`optimise`](graphc_passes::optimise).
pub fn lower(graph: &Graph, context: &mut Context) -> Result<Plan> {
    // The bodies of loops and branches, each a plan of its own.
    let is_in_body = std::mem::replace(&mut context.is_in_body, true);
    let mut body = |body: &graphc_ir::Body| lower(body, context).map(Arc::new);
    let controls = graph.controls().map(|(_, control)| control.map_bodies(&mut body));
    let controls = controls.collect::<Result<_>>()?;
    context.is_in_body = is_in_body;
    let formats = GemmSelector::new(graph, context.settings);
    // Which nodes share a loop nest.
    let groups = fuse::fuse(graph, context);
    // Which kernels compute each group.
    let tasks = select::select(graph, groups, &formats, context)?;
    // Where the inputs and outputs are, and where each value would best be computed.
    let placement = place::place(graph, &state_of(graph, context), &formats);
    // Which memory each task reads and writes, and the copies that this takes.
    let (buffers, unscheduled) = bufferise::bufferise(graph, tasks, placement);
    // The order of each step's loops, its blocks, and its temporaries.
    let steps = schedule::schedule(graph, &buffers.extents, unscheduled, &formats, context)?;
    // Which steps are worth several threads.
    let steps = parallelise::parallelise(steps, &buffers.extents, context);
    // Which buffers share memory.
    let plan =
        arena::allocate(graph, buffers, (steps, controls), context.settings.runs(MEMORY_REUSE));

    plan.verify(plan.extents.symbols())?;
    Ok(plan)
}
