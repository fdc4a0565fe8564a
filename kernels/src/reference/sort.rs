//! Putting rows in order.

use super::{Number, Portable};
use crate::abi::BlockArgs;

/// `Sort`.
pub unsafe fn sort<T: Number, const DESCENDING: bool>(_: Portable<1>, arguments: &BlockArgs) {
    if arguments.columns == 0 {
        return;
    }
    for row in 0..arguments.rows {
        let (x, y) = (arguments.inputs[0].row::<T>(row), arguments.outputs[0].row::<u64>(row));
        // SAFETY: by the contract, both rows have these columns, and only those are ranked.
        unsafe {
            (0..arguments.columns).for_each(|column| y.add(column).write(column as u64));
            let rank = |at: u64| (*x.add(at as usize)).rank() ^ if DESCENDING { !0 } else { 0 };
            order(std::slice::from_raw_parts_mut(y, arguments.columns), size_of::<T>(), &rank);
        }
    }
}

/// Sorts positions by a rank that differs only in its low `size` bytes. A stable sort would
/// allocate, so the position breaks ties.
#[inline(never)]
fn order(positions: &mut [u64], size: usize, rank: &dyn Fn(u64) -> u64) {
    if size > 4 || positions.iter().any(|&position| position > u32::MAX.into()) {
        return positions.sort_unstable_by_key(|&position| (rank(position), position));
    }
    positions.iter_mut().for_each(|position| *position |= rank(*position) << 32);
    positions.sort_unstable();
    positions.iter_mut().for_each(|position| *position &= u64::from(u32::MAX));
}

/// `Top`. The positions so far are a heap with the worst on top, which few elements beat.
pub unsafe fn top<T: Number, const DESCENDING: bool>(_: Portable<1>, arguments: &BlockArgs) {
    /// So many elements are tested at once, in a loop that the compiler vectorises.
    const RUN: usize = 32;
    let count = arguments.parameters[0] as usize;
    if count == 0 {
        return;
    }
    for row in 0..arguments.rows {
        // SAFETY: by the contract, the row has these columns and room for `count` positions.
        let (x, heap) = unsafe {
            let x =
                std::slice::from_raw_parts(arguments.inputs[0].row::<T>(row), arguments.columns);
            (x, std::slice::from_raw_parts_mut(arguments.outputs[0].row::<u64>(row), count))
        };
        let rank = |at: u64| x[at as usize].rank() ^ if DESCENDING { !0 } else { 0 };
        (0..).zip(&mut *heap).for_each(|(position, slot)| *slot = position);
        (0..count / 2).rev().for_each(|slot| sink(heap, slot, &rank));
        for (start, run) in (count as u64..).step_by(RUN).zip(x[count..].chunks(RUN)) {
            let worst = x[heap[0] as usize];
            let loses = |x: T| if DESCENDING { x <= worst } else { x >= worst };
            if run.iter().fold(true, |all, &x| all & loses(x)) {
                continue;
            }
            for position in start..start + run.len() as u64 {
                if rank(position) < rank(heap[0]) {
                    heap[0] = position;
                    sink(heap, 0, &rank);
                }
            }
        }
        order(heap, size_of::<T>(), &rank);
    }
}

/// Moves the position at `slot` down the heap, to below all that come later in the order.
#[inline(never)]
fn sink(heap: &mut [u64], mut slot: usize, rank: &dyn Fn(u64) -> u64) {
    let key = |position: u64| (rank(position), position);
    let own = key(heap[slot]);
    loop {
        let children = (2 * slot + 1..heap.len()).take(2).map(|child| (key(heap[child]), child));
        let Some((_, child)) = children.max().filter(|&(later, _)| later > own) else { return };
        heap.swap(slot, child);
        slot = child;
    }
}
