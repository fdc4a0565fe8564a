//! A microkernel's loop along K, which prefetches as it goes.

use super::header::Header;
use super::inner_loop::{Accumulators, Cursor, InnerLoop};
use crate::abi::GemmArgs;
use crate::memory::{Cache, prefetch, prefetch_in_streams};
use crate::simd::Simd;

/// So few lines are asked for at once, which spares the loop along K.
const MOST_BYTES_AT_ONCE: usize = 512;

/// What the loop prefetches, and how.
const NOTHING: u8 = 0;
const IN_ORDER: u8 = 1;
const IN_STREAMS: u8 = 2;

/// Takes all the steps of `L`, whose activations start `skipped` bytes into each row.
///
/// # Safety
/// The CPU has `L`'s instructions, and the arguments are valid for this shape.
#[inline(always)]
pub unsafe fn walk<L: InnerLoop, const ROWS: usize, const VECTORS: usize>(
    s: L::Simd,
    acc: &mut Accumulators<L::Simd, VECTORS>,
    arguments: &GemmArgs,
    skipped: usize,
) {
    if arguments.prefetch_bytes <= MOST_BYTES_AT_ONCE {
        for line in (0..arguments.prefetch_bytes).step_by(64) {
            prefetch(arguments.prefetch.wrapping_add(line), Cache::L2);
        }
    }
    // SAFETY: the contract is the same.
    unsafe {
        // A scaled loop is too long to be worth more copies. Only a short tile is bound by memory.
        if const { !L::SCALED } && arguments.prefetch_bytes <= MOST_BYTES_AT_ONCE {
            take_steps::<L, ROWS, VECTORS, NOTHING>(s, acc, arguments, skipped);
        } else if const { ROWS <= 4 }
            && (const { L::SCALED } || arguments.prefetch_window > GemmArgs::IN_ORDER)
        {
            take_steps::<L, ROWS, VECTORS, IN_STREAMS>(s, acc, arguments, skipped);
        } else if const { ROWS > 4 || !L::SCALED } {
            take_steps::<L, ROWS, VECTORS, IN_ORDER>(s, acc, arguments, skipped);
        }
    }
}

#[inline(always)]
unsafe fn take_steps<L: InnerLoop, const ROWS: usize, const VECTORS: usize, const FETCH: u8>(
    s: L::Simd,
    acc: &mut Accumulators<L::Simd, VECTORS>,
    arguments: &GemmArgs,
    skipped: usize,
) {
    let width = VECTORS * L::Simd::LANES;
    let burst_bytes = L::BURST * L::ROW_BYTES;
    // A burst fetches at most as many lines as it reads, and one for the headers.
    let lines = (L::BURST * width * L::COLUMN_BYTES).div_ceil(64) + usize::from(L::SCALED);
    let is_fetching =
        FETCH != NOTHING && (!L::SCALED || arguments.prefetch_bytes > MOST_BYTES_AT_ONCE);
    let fetches = arguments.segments * (arguments.k / L::INTERLEAVE / L::BURST) * lines;
    let pace = arguments.prefetch_bytes.div_ceil(fetches.max(1)).min(64);
    let (mut ahead, window) = (arguments.prefetch, arguments.prefetch_window);

    let (rows, weights) = (arguments.activations, arguments.panel);
    let mut cursor = Cursor { rows, offset: 0, weights, header: Header::blank(s) };
    let groups = arguments.groups;
    let group = if L::SCALED { groups.size as usize } else { arguments.k };
    for segment in 0..arguments.segments {
        // SAFETY: by the contract, there is an offset for each segment.
        cursor.offset =
            skipped.wrapping_add_signed(unsafe { *arguments.segment_offsets.add(segment) });
        let mut done = 0;
        while done < arguments.k {
            if L::SCALED {
                // SAFETY: by the contract, the panel has a header for each group.
                cursor.header = unsafe { Header::read(s, groups, &mut cursor.weights, VECTORS) };
            }
            let (steps, mut at) = (group / L::INTERLEAVE, cursor);
            // SAFETY: by the contract, the rows and the panel are this long along K.
            unsafe {
                let bursts_end = at.offset.wrapping_add(steps / L::BURST * burst_bytes);
                while at.offset != bursts_end {
                    for _ in 0..if is_fetching { lines } else { 0 } {
                        match FETCH {
                            IN_STREAMS => prefetch_in_streams(ahead, window),
                            _ => prefetch(ahead, Cache::L2),
                        }
                        ahead = ahead.wrapping_add(pace);
                    }
                    L::burst::<ROWS, VECTORS>(s, acc, &at);
                    at.advance::<L>(L::BURST, VECTORS);
                }
                if const { L::BURST > 1 } {
                    for step in steps - steps % L::BURST..steps {
                        let mut at = cursor;
                        at.advance::<L>(step, VECTORS);
                        L::step::<ROWS, VECTORS>(s, acc, &at);
                    }
                }
            }
            cursor.advance::<L>(steps, VECTORS);
            done += group;
        }
    }
}
