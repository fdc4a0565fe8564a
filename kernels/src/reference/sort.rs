//! Putting rows in order.

use super::{Portable, Primitive};
use crate::abi::BlockArgs;

/// `Sort`.
pub unsafe fn sort<T: Primitive, const DESCENDING: bool>(_: Portable<1>, arguments: &BlockArgs) {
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

/// `Top`.
pub unsafe fn top<T: Primitive, const DESCENDING: bool>(_: Portable<1>, arguments: &BlockArgs) {
    let (count, columns) = (arguments.parameters[0] as usize, arguments.columns);
    if count == 0 {
        return;
    }
    for row in 0..arguments.rows {
        // SAFETY: by the contract, the row has these columns and room for `count` positions.
        let (x, best) = unsafe {
            let x = std::slice::from_raw_parts(arguments.inputs[0].row::<T>(row), columns);
            (x, std::slice::from_raw_parts_mut(arguments.outputs[0].row::<u64>(row), count))
        };
        let rank = |at: u64| x[at as usize].rank() ^ if DESCENDING { !0 } else { 0 };
        if size_of::<T>() <= 4 && u32::try_from(columns).is_ok() {
            // With its rank above it, a position is its own key.
            let position = |entry: u64| entry & u64::from(u32::MAX);
            select::<T, DESCENDING, _>(x, best, |at| rank(at) << 32 | at, position, |entry| entry);
            best.iter_mut().for_each(|entry| *entry = position(*entry));
        } else {
            select::<T, DESCENDING, _>(x, best, |at| at, |at| at, |at| (rank(at), at));
        }
        order(best, size_of::<T>(), &rank);
    }
}

/// Fills `heap` with the entries of least key. The worst is on top, and few elements beat it.
fn select<T: Primitive, const DESCENDING: bool, Key: Ord>(
    x: &[T],
    heap: &mut [u64],
    entry: impl Fn(u64) -> u64,
    position: impl Fn(u64) -> u64,
    key: impl Fn(u64) -> Key,
) {
    /// So many elements are tested at once, in a loop that the compiler vectorises.
    const RUN: usize = 32;
    let count = heap.len();
    (0..).zip(&mut *heap).for_each(|(at, slot)| *slot = entry(at));
    (0..count / 2).rev().for_each(|slot| sink(heap, slot, &key));
    for (start, run) in (count as u64..).step_by(RUN).zip(x[count..].chunks(RUN)) {
        let worst = x[position(heap[0]) as usize];
        let loses = |x: T| if DESCENDING { x <= worst } else { x >= worst };
        if run.iter().fold(true, |all, &x| all & loses(x)) {
            continue;
        }
        for (at, _) in (start..).zip(run).filter(|&(_, &x)| !loses(x)) {
            if key(entry(at)) < key(heap[0]) {
                heap[0] = entry(at);
                sink(heap, 0, &key);
            }
        }
    }
}

/// Moves the entry at `slot` down the heap, to below all that have a greater key.
fn sink<Key: Ord>(heap: &mut [u64], mut slot: usize, key: impl Fn(u64) -> Key) {
    while 2 * slot + 1 < heap.len() {
        let (left, right) = (2 * slot + 1, (2 * slot + 2).min(heap.len() - 1));
        let child = left + usize::from(key(heap[right]) > key(heap[left]));
        if key(heap[child]) <= key(heap[slot]) {
            return;
        }
        heap.swap(slot, child);
        slot = child;
    }
}
