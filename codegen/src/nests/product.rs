//! The loops of a matmul or conv: blocks of rows, panels, pieces of the depth, tiles.
//!
//! A piece of a panel stays in cache while every tile of the block passes over it, and each of
//! those tiles prefetches its share of the next piece.

use graphc_ir::Dim;
use graphc_plan::{Epilogue, Product};

use super::memory::{Operands, clipped};
use super::program::ProgramCode;
use super::tile::{self, Factors, even_shares, for_tiles};
use crate::emit::{Arguments, Emitter, Int, Strided};

const ACTIVATIONS: usize = 0;
const PANELS: usize = 1;

/// A lone tile reads each weight once, so it prefetches only far enough to cover memory's latency.
const STREAMING_DISTANCE: usize = 8 << 10;

struct ProductCode<'e, 'a> {
    e: &'e Emitter<'a>,
    operands: &'e Operands<'e, 'a>,
    work: &'e Product,
    program: ProgramCode<'e, 'a>,
    /// The depth of one segment.
    depth: Dim,
    segment_offsets: Int<'e>,
    /// The sums of the pieces so far.
    partial: Option<Strided<'e>>,
    widened: Option<Int<'e>>,
}

/// A block of rows, times a panel.
struct Unit<'e> {
    outer: Vec<Int<'e>>,
    first_row: Int<'e>,
    rows: Int<'e>,
    first_column: Int<'e>,
    columns: Int<'e>,
}

/// A run of the depth.
struct Piece<'e> {
    first_segment: Int<'e>,
    segments: Int<'e>,
    /// Within each of those segments.
    start: Int<'e>,
    depth: Int<'e>,
    is_first: Int<'e>,
    is_last: Int<'e>,
}

pub(super) fn emit<'e, 'a>(e: &'e Emitter<'a>, operands: &'e Operands<'e, 'a>, work: &'e Product) {
    let (activations, panel) = (&operands.list[ACTIVATIONS], work.tile.tile().packing.columns);
    let depth = activations.axes[activations.axes.len() - 1].extent.clone();
    let piece_depth = work.block_depth.map_or(activations.taps() * &depth, Dim::from);
    let code = ProductCode {
        e,
        operands,
        work,
        program: ProgramCode::new(
            e,
            operands,
            &work.program,
            [tallest_tile(work).into(), panel.into()],
        ),
        depth,
        segment_offsets: operands.tap_table(ACTIVATIONS),
        partial: work.block_depth.map(|_| {
            Strided::rows(e.scratch((4 * work.block_rows * panel).into()), e.int(4 * panel), 4)
        }),
        widened: work.widening.as_ref().map(|_| e.scratch(piece_depth * (4 * panel))),
    };

    e.for_units(&work.counts(), |_, mut outer| {
        let (first_column, block) =
            (outer.remove(outer.len() - 1) * panel, outer.remove(outer.len() - 1));
        let [first_row, rows] = even_shares(e.dim(&work.rows), e.dim(&work.row_blocks))(block);
        let columns = clipped(first_column, panel, e.dim(&work.columns));
        let unit = Unit { outer, first_row, rows, first_column, columns };
        e.when(code.is_wanted(&unit, first_row, rows), || code.unit(&unit));
    });
}

fn tallest_tile(work: &Product) -> usize {
    work.widening.iter().map(|wide| wide.tile.tile().rows).fold(work.tile.tile().rows, usize::max)
}

impl<'e> ProductCode<'e, '_> {
    /// Whether the predicate, if there is one, holds for any of these rows.
    fn is_wanted(&self, unit: &Unit<'e>, first_row: Int<'e>, rows: Int<'e>) -> Int<'e> {
        let Some(predicate) = self.work.predicate else { return self.e.int(1) };
        let flags = self.operands.block(predicate, &[&unit.outer[..], &[first_row]].concat());
        self.e.any(rows, |row| self.e.load(flags.data + row * flags.row_stride, 1))
    }

    fn unit(&self, unit: &Unit<'e>) {
        let e = self.e;
        let (segments, depth) =
            (e.dim(&self.operands.list[ACTIVATIONS].taps()), e.dim(&self.depth));
        let (zero, one) = (e.int(0), e.int(1));
        let Some(most) = self.work.block_depth else {
            return self.piece(
                unit,
                &Piece {
                    first_segment: zero,
                    segments,
                    start: zero,
                    depth,
                    is_first: one,
                    is_last: one,
                },
            );
        };
        // Even an empty depth has one piece, which writes the results.
        let per_segment = depth.div_ceil(most).max(1);
        e.repeat(segments * per_segment, |index| {
            let first_segment = index / per_segment;
            let start = (index - first_segment * per_segment) * most;
            let (is_first, is_last) = (index.is(0), index.is(segments * per_segment - 1));
            let depth = (depth - start).min(most);
            self.piece(
                unit,
                &Piece { first_segment, segments: one, start, depth, is_first, is_last },
            );
        });
    }

    /// The bytes of `depth` rows of the unit's panel.
    fn panel_bytes(&self, unit: &Unit<'e>, depth: Int<'e>) -> Int<'e> {
        let packing = self.work.tile.tile().packing;
        let quantum =
            if packing.encoding.is_scaled() { self.work.group } else { packing.interleave };
        depth / quantum
            * packing.column_bytes(quantum, quantum)
            * unit.columns.next_multiple_of(packing.lanes)
    }

    fn piece(&self, unit: &Unit<'e>, piece: &Piece<'e>) {
        let Self { e, operands, work, .. } = *self;
        let position = [&unit.outer[..], &[e.int(0), unit.first_column]].concat();
        let depth_before = piece.first_segment * e.dim(&self.depth) + piece.start;
        let packed = operands.element(PANELS, &position) + self.panel_bytes(unit, depth_before);
        let packed_bytes = self.panel_bytes(unit, piece.segments * piece.depth);

        let (mut panel, mut tile_rows, mut widens) =
            (packed, e.int(work.tile.tile().rows), e.int(0));
        if let (Some(widening), Some(widened)) = (&work.widening, self.widened) {
            widens = e.int(widening.from_rows - 1).is_below(unit.rows);
            let (size, [from, to]) = (
                [piece.segments * piece.depth, unit.columns],
                [packed, widened].map(Strided::opaque),
            );
            e.when(widens, || {
                e.call(widening.kernel, size, &[Some(from)], &[Some(to)], &[work.group as i32])
            });
            (panel, tile_rows) = (
                widens.choose(widened, packed),
                widens.choose(widening.tile.tile().rows, tile_rows),
            );
        }
        let call = |arguments: Arguments| match &work.widening {
            Some(widening) => {
                e.either(widens, || arguments.call(widening.tile), || arguments.call(work.tile))
            }
            None => arguments.call(work.tile),
        };

        let prefetch_bytes =
            packed_bytes.div_ceil(unit.rows.div_ceil(tile_rows)).next_multiple_of(64);
        let distance = tile_rows.is_below(unit.rows).choose(packed_bytes, STREAMING_DISTANCE);
        for_tiles(e, unit.rows, tile_rows, |index, row, rows| {
            let partial = self.partial.map(|block| block.at(row, e.int(0)));
            let factors = Factors {
                rows,
                columns: unit.columns,
                activations: self.row_addresses(unit, piece, unit.first_row + row),
                segments: piece.segments,
                segment_offsets: self.segment_offsets + piece.first_segment * 8,
                depth: piece.depth,
                panel,
                group: work.group,
                prefetch: packed + distance + index * prefetch_bytes,
                prefetch_bytes,
                partial: partial
                    .map(|block| Strided { data: piece.is_first.choose(0, block.data), ..block }),
            };
            let position = [&unit.outer[..], &[unit.first_row + row, unit.first_column]].concat();
            let block = |operand| operands.block(operand, &position);
            let finish = || {
                let output =
                    (self.program.block(work.output, &position), self.program.dtype(work.output));
                call(tile::arguments(e, &factors, &work.epilogue, block, output));
                self.program.run(&position, [rows, unit.columns]);
            };
            let carry_on = || {
                let output = (
                    partial.expect("there are pieces"),
                    work.tile.tile().activations.accumulator(),
                );
                call(tile::arguments(e, &factors, &Epilogue::default(), block, output));
            };
            let is_wanted = self.is_wanted(unit, unit.first_row + row, rows);
            e.when(is_wanted, || e.either(piece.is_last, finish, carry_on));
        });
    }

    /// Where the piece starts in each row of a tile. Rows that the tile lacks are never read.
    fn row_addresses(
        &self,
        unit: &Unit<'e>,
        piece: &Piece<'e>,
        first_row: Int<'e>,
    ) -> Vec<Int<'e>> {
        let activations = &self.operands.list[ACTIVATIONS];
        let row_axes = &activations.axes[unit.outer.len()..activations.axes.len() - 1];
        let start = self.operands.element(ACTIVATIONS, &unit.outer)
            + piece.start * activations.dtype.size();
        let most = tallest_tile(self.work).min(self.work.rows.as_usize().unwrap_or(usize::MAX));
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
