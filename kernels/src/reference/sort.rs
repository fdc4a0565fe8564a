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

/// Sorts bytes in linear time, and writes as many positions as there is room for.
fn counting_sort<T: Primitive, const DESCENDING: bool>(x: &[T], positions: &mut [u64]) {
    let rank = |x: T| x.rank() as u8 ^ if DESCENDING { !0 } else { 0 };
    // Of a mask, only the true elements are wanted, and finding those needs no counts.
    let first = x.iter().fold(u8::MAX, |least, &x| least.min(rank(x)));
    if find(x, |x| rank(x) == first, positions) == positions.len() {
        return;
    }
    let (mut next, mut total) = ([0; BYTE_VALUES], 0);
    x.iter().for_each(|&x| next[usize::from(rank(x))] += 1);
    next.iter_mut().for_each(|count| (*count, total) = (total, total + *count));
    for (position, &x) in (0..).zip(x) {
        let next = &mut next[usize::from(rank(x))];
        if let Some(slot) = positions.get_mut(*next) {
            *slot = position;
        }
        *next += 1;
    }
}

/// Writes the positions of the first elements that are wanted, and returns how many.
fn find<T: Copy>(x: &[T], is_wanted: impl Fn(T) -> bool, positions: &mut [u64]) -> usize {
    /// Multiplying by this brings the low bit of each byte into the top byte.
    const GATHER_BITS: u64 = 0x0102_0408_1020_4080;
    let mut count = 0;
    for (start, run) in (0..).step_by(64).zip(x.chunks(64)) {
        let mut truths = [0; 64];
        truths.iter_mut().zip(run).for_each(|(truth, &x)| *truth = is_wanted(x).into());
        let packed = |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(GATHER_BITS) >> 56;
        let mut bits =
            truths.as_chunks().0.iter().rfold(0, |bits, eight| bits << 8 | packed(eight));
        while bits != 0 {
            let Some(slot) = positions.get_mut(count) else { return count };
            *slot = start + u64::from(bits.trailing_zeros());
            (count, bits) = (count + 1, bits & (bits - 1));
        }
    }
    count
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
