//! The loops of a matmul or conv: blocks of rows, panels, KC blocks, tiles.
//!
//! A KC block of a panel stays in cache while every tile of the block passes over it, and each of
//! those tiles prefetches its share of the next KC block.

use graphc_heuristics::tuning::gemm::{LEAST_LOOKAHEAD, MOST_STREAMING_ROWS};
use graphc_ir::Dim;
use graphc_kernels::abi::GemmArgs;
use graphc_plan::machine::{Argument, Scalars};
use graphc_plan::{Epilogue, GemmLoop};

use super::memory::{Operands, clipped};
use super::microkernel::{self, GemmOperands, even_shares, for_tiles};
use super::program::ProgramCode;
use crate::emit::{Arguments, Emitter, Int, Strided};

const ACTIVATIONS: usize = GemmLoop::ACTIVATIONS;
const PANELS: usize = GemmLoop::PANELS;

struct GemmCode<'e, 'a> {
    e: &'e Emitter<'a>,
    operands: &'e Operands<'e, 'a>,
    work: &'e GemmLoop,
    program: ProgramCode<'e, 'a>,
    segment_offsets: Int<'e>,
    /// The accumulators, between one KC block and the next.
    partial: Option<Strided<'e>>,
    widened: Option<Int<'e>>,
}

/// A block of rows, times a panel.
struct WorkItem<'e> {
    outer: Vec<Int<'e>>,
    first_row: Int<'e>,
    rows: Int<'e>,
    first_column: Int<'e>,
    columns: Int<'e>,
}

/// The part of K that one call of the microkernel covers.
struct KcBlock<'e> {
    first_segment: Int<'e>,
    segments: Int<'e>,
    /// Within each of those segments.
    start: Int<'e>,
    k: Int<'e>,
    is_first: Int<'e>,
    is_last: Int<'e>,
}

pub(super) fn emit<'e, 'a>(e: &'e Emitter<'a>, operands: &'e Operands<'e, 'a>, work: &'e GemmLoop) {
    let (activations, panel) = (&operands.list[ACTIVATIONS], work.microkernel.gemm().packing.nr);
    let kc = work.kc.map_or(activations.taps() * &work.k, Dim::from);
    let code = GemmCode {
        e,
        operands,
        work,
        program: ProgramCode::new(
            e,
            operands,
            &work.program,
            [tallest_tile(work).into(), work.n.as_usize().map_or(panel, |n| n.min(panel)).into()],
        ),
        segment_offsets: operands.tap_table(ACTIVATIONS),
        partial: work
            .kc
            .map(|_| Strided::rows(e.scratch((4 * work.mc * panel).into()), e.int(4 * panel), 4)),
        widened: work.widening.as_ref().map(|_| e.scratch(kc * (4 * panel))),
    };

    e.for_work_items(&work.counts(), |_, mut outer| {
        let (first_column, block) =
            (outer.remove(outer.len() - 1) * panel, outer.remove(work.block_axis()));
        let [first_row, rows] = even_shares(e.dim(&work.m), e.dim(&work.m_blocks))(block);
        let columns = clipped(first_column, panel, e.dim(&work.n));
        let item = WorkItem { outer, first_row, rows, first_column, columns };
        e.when(code.is_wanted(&item, first_row, rows), || code.item(&item));
    });
}

fn tallest_tile(work: &GemmLoop) -> usize {
    work.widening
        .iter()
        .map(|wide| wide.microkernel.gemm().mr)
        .fold(work.microkernel.gemm().mr, usize::max)
}

impl<'e> GemmCode<'e, '_> {
    /// Whether the predicate, if there is one, holds for any of these rows.
    fn is_wanted(&self, item: &WorkItem<'e>, first_row: Int<'e>, rows: Int<'e>) -> Int<'e> {
        let Some(predicate) = self.work.predicate else { return self.e.int(1) };
        let flags = self.operands.block(predicate, &[&item.outer[..], &[first_row]].concat());
        self.e.any(rows, |row| self.e.load(flags.data + row * flags.row_stride, 1))
    }

    fn item(&self, item: &WorkItem<'e>) {
        let e = self.e;
        let (segments, k) = (e.dim(&self.operands.list[ACTIVATIONS].taps()), e.dim(&self.work.k));
        let (zero, one) = (e.int(0), e.int(1));
        let Some(most) = self.work.kc else {
            return self.k_block(
                item,
                &KcBlock {
                    first_segment: zero,
                    segments,
                    start: zero,
                    k,
                    is_first: one,
                    is_last: one,
                },
            );
        };
        // Even a K of 0 has one KC block, which writes the results.
        let per_segment = k.div_ceil(most).max(1);
        e.repeat(segments * per_segment, |index| {
            let first_segment = index / per_segment;
            let start = (index - first_segment * per_segment) * most;
            let (is_first, is_last) = (index.is(0), index.is(segments * per_segment - 1));
            let k = (k - start).min(most);
            self.k_block(
                item,
                &KcBlock { first_segment, segments: one, start, k, is_first, is_last },
            );
        });
    }

    /// The bytes of `k` rows of the item's panel.
    fn panel_bytes(&self, item: &WorkItem<'e>, k: Int<'e>) -> Int<'e> {
        let packing = self.work.microkernel.gemm().packing;
        let quantum = packing.interleave.max(self.work.groups.size as usize);
        k / quantum
            * packing.column_bytes(quantum, self.work.groups)
            * item.columns.next_multiple_of(packing.lanes)
    }

    fn k_block(&self, item: &WorkItem<'e>, k_block: &KcBlock<'e>) {
        let Self { e, operands, work, .. } = *self;
        let position = [&item.outer[..], &[e.int(0), item.first_column]].concat();
        let k_before = k_block.first_segment * e.dim(&work.k) + k_block.start;
        let packed = operands.element(PANELS, &position) + self.panel_bytes(item, k_before);
        let packed_bytes = self.panel_bytes(item, k_block.segments * k_block.k);

        let (mut panel, mut tile_rows, mut widens) =
            (packed, e.int(work.microkernel.gemm().mr), e.int(0));
        if let (Some(widening), Some(widened)) = (&work.widening, self.widened) {
            widens = e.int(widening.from_rows - 1).is_below(item.rows);
            let (size, [from, to]) = (
                [k_block.segments * k_block.k, item.columns],
                [packed, widened].map(Strided::opaque),
            );
            e.when(widens, || {
                e.call(
                    widening.kernel,
                    size,
                    [(Argument::X, from), (Argument::Y, to)],
                    Scalars::Groups(work.groups),
                )
            });
            (panel, tile_rows) = (
                widens.choose(widened, packed),
                widens.choose(widening.microkernel.gemm().mr, tile_rows),
            );
        }
        let call = |arguments: Arguments| match &work.widening {
            Some(widening) => e.either(
                widens,
                || arguments.call(widening.microkernel),
                || arguments.call(work.microkernel),
            ),
            None => arguments.call(work.microkernel),
        };

        let prefetch_bytes =
            packed_bytes.div_ceil(item.rows.div_ceil(tile_rows)).next_multiple_of(64);
        let is_streaming = item.rows.is_below(e.int(MOST_STREAMING_ROWS + 1));
        let [window, lookahead] = [GemmArgs::IN_ORDER, LEAST_LOOKAHEAD].map(|cached| {
            is_streaming.choose(work.prefetch_window.unwrap_or(cached), GemmArgs::IN_ORDER)
        });
        let distance = tile_rows.is_below(item.rows).choose(packed_bytes, 0) + lookahead;
        for_tiles(e, item.rows, tile_rows, |index, row, rows| {
            let partial = self.partial.map(|block| block.at(row, e.int(0)));
            let gemm = GemmOperands {
                rows,
                columns: item.columns,
                activations: self.row_addresses(item, k_block, item.first_row + row),
                segments: k_block.segments,
                segment_offsets: self.segment_offsets + k_block.first_segment * 8,
                k: k_block.k,
                panel,
                groups: work.groups,
                prefetch: packed + distance + index * prefetch_bytes,
                prefetch_bytes,
                prefetch_window: window,
                partial: partial
                    .map(|block| Strided { data: k_block.is_first.choose(0, block.data), ..block }),
            };
            let position = [&item.outer[..], &[item.first_row + row, item.first_column]].concat();
            let block = |operand| operands.block(operand, &position);
            let finish = || {
                let output =
                    (self.program.block(work.output, &position), self.program.dtype(work.output));
                call(microkernel::arguments(e, &gemm, &work.epilogue, block, output));
                self.program.run(&position, [rows, item.columns]);
            };
            let store_partial = || {
                let output = (
                    partial.expect("there are several KC blocks"),
                    work.microkernel.gemm().accumulator(),
                );
                call(microkernel::arguments(e, &gemm, &Epilogue::NONE, block, output));
            };
            let is_wanted = self.is_wanted(item, item.first_row + row, rows);
            e.when(is_wanted, || e.either(k_block.is_last, finish, store_partial));
        });
    }

    /// Where the KC block starts in each row of a tile. Rows that the tile lacks are never read.
    fn row_addresses(
        &self,
        item: &WorkItem<'e>,
        k_block: &KcBlock<'e>,
        first_row: Int<'e>,
    ) -> Vec<Int<'e>> {
        let activations = &self.operands.list[ACTIVATIONS];
        let row_axes = &activations.axes[item.outer.len()..activations.axes.len() - 1];
        let start = self.operands.element(ACTIVATIONS, &item.outer)
            + k_block.start * activations.dtype.size();
        let most = tallest_tile(self.work).min(self.work.m.as_usize().unwrap_or(usize::MAX));
        if let [axis] = row_axes {
            let stride = self.operands.stride(ACTIVATIONS, axis);
            let first = start + first_row * stride;
            return (0..most).map(|row| first + stride * row).collect();
        }
        (0..most)
            .map(|row| start + self.operands.flat_offset(ACTIVATIONS, row_axes, first_row + row))
            .collect()
    }
}
