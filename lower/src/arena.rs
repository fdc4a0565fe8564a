//! Memory planning: buffers that are never live together share a slot of the arena.
//!
//! So do a result and an operand that dies with the same step, if the step allows that.

use std::sync::Arc;

use graphc_ir::{Control, Graph, Value};
use graphc_plan::{Buffer, Plan, Step, Storage};

use crate::buffers::Buffers;

/// Only the slots freed last are considered, which keeps planning linear.
const CANDIDATES: usize = 64;

/// Makes the plan, with only the buffers that some step touches.
pub(crate) fn allocate(
    graph: &Graph,
    buffers: Buffers,
    (mut steps, controls): (Vec<Step>, Vec<Control<Arc<Plan>>>),
    reuses: bool,
) -> Plan {
    let ports = |ports: &[(String, Value)]| {
        ports.iter().map(|(name, value)| (name.clone(), graph[*value].ty.clone())).collect()
    };
    // Buffers and weights are numbered by first use, which is the order that weights are stored in.
    let (mut used, mut weights) = (Vec::new(), Vec::new());
    let mut renamed = vec![None; buffers.list.len()];
    for step in &mut steps {
        let results = step.results.iter_mut().map(|(_, view)| &mut view.buffer);
        for id in step.addresses.iter_mut().map(|address| &mut address.buffer).chain(results) {
            let Buffer { mut storage, ref bytes } = buffers.list[*id];
            *id = *renamed[*id].get_or_insert_with(|| {
                if let Storage::Weight(id) = &mut storage {
                    weights.push(buffers.weights[*id].clone());
                    *id = weights.len() - 1;
                }
                used.push(Buffer { storage, bytes: bytes.clone() });
                used.len() - 1
            });
        }
    }
    let mut plan = Plan {
        inputs: ports(graph.inputs()),
        outputs: ports(graph.outputs()),
        in_place: buffers.in_place,
        extents: buffers.extents,
        buffers: used,
        weights,
        steps,
        controls,
    };
    assign_slots(&mut plan, reuses);
    plan
}

fn assign_slots(plan: &mut Plan, reuses: bool) {
    let mut events = vec![(Vec::new(), Vec::new()); plan.steps.len()];
    for (id, lifetime) in plan.lifetimes().into_iter().enumerate() {
        if let (Storage::Arena(_), Some((first, last))) = (plan.buffers[id].storage, lifetime) {
            events[first].0.push(id);
            events[last].1.push(id);
        }
    }

    let (mut sizes, mut free) = (Vec::<i64>::new(), Vec::<usize>::new());
    for (step, (born, mut dying)) in plan.steps.iter().zip(events) {
        for id in born {
            let size = plan.extents.hint(&plan.buffers[id].bytes);
            let overwritten = dying.iter().position(|&old| reuses && step.may_overwrite(old, id));
            let slot = match overwritten.map(|at| plan.buffers[dying.remove(at)].storage) {
                Some(Storage::Arena(slot)) => slot,
                _ => best_fit(&free, &sizes, size).map_or(sizes.len(), |at| free.remove(at)),
            };
            sizes.resize(sizes.len().max(slot + 1), 0);
            sizes[slot] = sizes[slot].max(size);
            plan.buffers[id].storage = Storage::Arena(slot);
        }
        for id in dying.into_iter().filter(|_| reuses) {
            if let Storage::Arena(slot) = plan.buffers[id].storage {
                free.push(slot);
            }
        }
    }
}

/// The position in `free` of the slot that suits `size` best. Among slots that fit about as well,
/// the one freed last is likeliest to be in cache.
fn best_fit(free: &[usize], sizes: &[i64], size: i64) -> Option<usize> {
    let misfit = |&at: &usize| {
        let capacity = sizes[free[at]];
        (capacity < size, capacity.max(1).ilog2().abs_diff(size.max(1).ilog2()) / 2)
    };
    (0..free.len()).rev().take(CANDIDATES).min_by_key(misfit)
}
