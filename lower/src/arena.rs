//! The memory plan: buffers that are never live together share a slot of the arena.
//!
//! So do a result and an operand that dies with the same step, if the step allows that.

use graphc_plan::{Home, Plan};

/// Only the slots freed last are considered, which keeps planning linear.
const CANDIDATES: usize = 64;

/// Drops the buffers that no step touches, and gives the arena's their slots.
pub(crate) fn assign_slots(plan: &mut Plan, reuses: bool) {
    drop_unused(plan);
    let mut events = vec![(Vec::new(), Vec::new()); plan.steps.len()];
    for (id, lifetime) in plan.lifetimes().into_iter().enumerate() {
        if let (Home::Arena(_), Some((first, last))) = (&plan.buffers[id].home, lifetime) {
            events[first].0.push(id);
            events[last].1.push(id);
        }
    }

    let (mut sizes, mut free) = (Vec::<i64>::new(), Vec::<usize>::new());
    for (step, (born, mut dying)) in plan.steps.iter().zip(events) {
        for id in born {
            let size = plan.extents.typical(&plan.buffers[id].bytes);
            let overwritten = dying.iter().position(|&old| reuses && step.may_overwrite(old, id));
            let slot = match overwritten.map(|at| &plan.buffers[dying.remove(at)].home) {
                Some(&Home::Arena(slot)) => slot,
                _ => best_fit(&free, &sizes, size).map_or(sizes.len(), |at| free.remove(at)),
            };
            sizes.resize(sizes.len().max(slot + 1), 0);
            sizes[slot] = sizes[slot].max(size);
            plan.buffers[id].home = Home::Arena(slot);
        }
        for id in dying.into_iter().filter(|_| reuses) {
            if let Home::Arena(slot) = plan.buffers[id].home {
                free.push(slot);
            }
        }
    }
}

/// The position in `free` of the slot that suits `size` best. Among slots that fit about as well,
/// the one freed last is likeliest to be in cache.
fn best_fit(free: &[usize], sizes: &[i64], size: i64) -> Option<usize> {
    let misfit = |&at: &usize| {
        let room = sizes[free[at]];
        (room < size, room.max(1).ilog2().abs_diff(size.max(1).ilog2()) / 2)
    };
    (0..free.len()).rev().take(CANDIDATES).min_by_key(misfit)
}

/// Also orders the buffers by first use, which is the order that weights are stored in.
fn drop_unused(plan: &mut Plan) {
    let old = std::mem::take(&mut plan.buffers);
    let mut renamed = vec![None; old.len()];
    for step in &mut plan.steps {
        let results = step.results.iter_mut().map(|(_, view)| &mut view.buffer);
        for id in step.addresses.iter_mut().map(|address| &mut address.buffer).chain(results) {
            *id = *renamed[*id].get_or_insert_with(|| {
                plan.buffers.push(old[*id].clone());
                plan.buffers.len() - 1
            });
        }
    }
}
