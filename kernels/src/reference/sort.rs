//! Putting rows in order.

use super::{Portable, Primitive};
use crate::abi::BlockArgs;

const BYTE_VALUES: usize = 256;

/// `Sort`.
pub unsafe fn sort<T: Primitive, const DESCENDING: bool>(_: Portable<1>, arguments: &BlockArgs) {
    if arguments.columns == 0 {
        return;
    }
    for row in 0..arguments.rows {
        let (x, y) = (arguments.inputs[0].row::<T>(row), arguments.outputs[0].row::<u64>(row));
        if size_of::<T>() == 1 && arguments.columns >= BYTE_VALUES {
            // SAFETY: by the contract, both rows have these columns.
            let (x, y) = unsafe {
                let x = std::slice::from_raw_parts(x, arguments.columns);
                (x, std::slice::from_raw_parts_mut(y, arguments.columns))
            };
            counting_sort::<T, DESCENDING>(x, y);
            continue;
        }
        // SAFETY: by the contract, both rows have these columns, and only those are ranked.
        unsafe {
            (0..arguments.columns).for_each(|column| y.add(column).write(column as u64));
            let rank = |at: u64| (*x.add(at as usize)).rank() ^ if DESCENDING { !0 } else { 0 };
            order(std::slice::from_raw_parts_mut(y, arguments.columns), size_of::<T>(), &rank);
        }
    }
}

/// Sorts bytes in linear time, and writes as many positions as there is room for. Masks come in
/// long runs of one value, and those are taken at once.
fn counting_sort<T: Primitive, const DESCENDING: bool>(x: &[T], positions: &mut [u64]) {
    const RUN: usize = 16;
    let rank = |x: T| usize::from(x.rank() as u8 ^ if DESCENDING { !0 } else { 0 });
    let (runs, rest) = x.as_chunks::<RUN>();
    let is_uniform = |run: &[T; RUN]| run.iter().fold(true, |all, &x| all & (x == run[0]));
    // Neighbours are counted apart, so that no increment waits for the one before.
    let mut counts = [[0; BYTE_VALUES]; 4];
    for run in runs {
        if is_uniform(run) {
            counts[0][rank(run[0])] += RUN;
        } else {
            (0..RUN).for_each(|at| counts[at % 4][rank(run[at])] += 1);
        }
    }
    rest.iter().for_each(|&x| counts[0][rank(x)] += 1);
    let (mut next, mut total) = ([0; BYTE_VALUES], 0);
    for (value, next) in next.iter_mut().enumerate() {
        (*next, total) = (total, total + counts.iter().map(|it| it[value]).sum::<usize>());
    }

    let mut place = |x: T, first: u64, count: usize| {
        let start = next[rank(x)];
        next[rank(x)] += count;
        if count == 1 {
            let (slot, mut spare) = (positions.as_mut_ptr().wrapping_add(start), 0);
            let slot = std::hint::select_unpredictable(start < positions.len(), slot, &mut spare);
            // SAFETY: it is one of the positions, or the spare.
            unsafe { slot.write(first) };
        } else if let Some(slots) = positions.get_mut(start..) {
            slots.iter_mut().take(count).zip(first..).for_each(|(slot, at)| *slot = at);
        }
    };
    for (first, run) in (0..).step_by(RUN).zip(runs) {
        if is_uniform(run) {
            place(run[0], first, RUN);
        } else {
            (first..).zip(run).for_each(|(at, &x)| place(x, at, 1));
        }
    }
    ((x.len() - rest.len()) as u64..).zip(rest).for_each(|(at, &x)| place(x, at, 1));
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
    // SAFETY: by the contract, the extents start with the result's.
    let (count, columns) = (unsafe { *arguments.inputs[1].row::<usize>(0) }, arguments.columns);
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
        if size_of::<T>() == 1 && columns >= BYTE_VALUES {
            counting_sort::<T, DESCENDING>(x, best);
        } else if size_of::<T>() <= 4 && u32::try_from(columns).is_ok() {
            // With its rank above it, a position is its own key.
            let position = |entry: u64| entry & u64::from(u32::MAX);
            select::<T, DESCENDING, _>(x, best, |at| rank(at) << 32 | at, position, |entry| entry);
            best.sort_unstable();
            best.iter_mut().for_each(|entry| *entry = position(*entry));
        } else {
            select::<T, DESCENDING, _>(x, best, |at| at, |at| at, |at| (rank(at), at));
            order(best, size_of::<T>(), &rank);
        }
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
