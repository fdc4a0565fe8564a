//! The loops of attention.
//!
//! A thread packs the keys and values of one head, unless they lie in pages, and then takes a few
//! queries at a time through
//! scores, softmax and values. Only those queries' scores exist at once, and keys that the mask
//! or the causal band rules out for all of them are skipped.

mod packed;
mod paged;

use graphc_ir::{Attention, Causal, DType, Dim};
use graphc_kernels::abi::GemmArgs;
use graphc_plan::machine::Argument::{Band, Mask, RowFactor, Sum, X, Y};
use graphc_plan::machine::{Groups, Packing, Scalars};
use graphc_plan::{AttentionLoop, Epilogue};

use self::paged::Pages;
use super::memory::{Operands, clipped};
use super::microkernel::{self, GemmOperands, for_tiles};
use super::program::ProgramCode;
use crate::emit::{Emitter, Int, Strided};

const QUERIES: usize = AttentionLoop::QUERIES;
const KEYS: usize = AttentionLoop::KEYS;
const VALUES: usize = AttentionLoop::VALUES;
const RESULT: usize = AttentionLoop::RESULT;

/// What a work item attends within: an entry of the batch, or a span of a ragged one.
#[derive(Clone, Copy)]
struct Sequence<'e> {
    /// Its first row of the queries, keys, values and result.
    start: Int<'e>,
    /// Its first row and column of the mask.
    position: Int<'e>,
    queries: Int<'e>,
    keys: Int<'e>,
}

/// `[rows, k]` activations times a panel of `columns`. A block whose address is 0 is absent.
#[derive(Clone, Copy)]
struct Product<'e> {
    x: Strided<'e>,
    rows: Int<'e>,
    k: Int<'e>,
    columns: Int<'e>,
    panel: Int<'e>,
    /// What the sums start from.
    partial: Option<Strided<'e>>,
    /// One for each row.
    scales: Option<Strided<'e>>,
    /// An address, and how many bytes to fetch from there meanwhile.
    prefetch: Option<[Int<'e>; 2]>,
    output: Strided<'e>,
}

impl<'e> Product<'e> {
    /// One that still lacks its panel.
    fn new(x: Strided<'e>, [rows, k, columns]: [Int<'e>; 3], output: Strided<'e>) -> Self {
        let panel = k.constant(0);
        Self { x, rows, k, columns, panel, partial: None, scales: None, prefetch: None, output }
    }
}

#[derive(Clone, Copy)]
struct AttentionCode<'e, 'a> {
    e: &'e Emitter<'a>,
    operands: &'e Operands<'e, 'a>,
    work: &'e AttentionLoop,
    packing: Packing,
    /// The bytes of an activation, and of a packed weight.
    size: usize,
    sequence: Sequence<'e>,
    pages: Option<Pages<'e>>,
    packed_keys: Int<'e>,
    /// `None` if the values are a panel as they are.
    packed_values: Option<Int<'e>>,
    scores: Strided<'e>,
    /// The queries of a block and then its softmax weights, if the microkernel takes bf16.
    narrowed: Strided<'e>,
    /// One over each row's sum of weights.
    row_factors: Strided<'e>,
    /// What `LiveKeys` finds.
    live: Int<'e>,
    /// The band that a kernel is to use.
    band: Int<'e>,
    /// A segment offset of 0.
    no_offset: Int<'e>,
}

pub(super) fn emit<'e, 'a>(
    e: &'e Emitter<'a>,
    operands: &'e Operands<'e, 'a>,
    work: &'e AttentionLoop,
    counts: &[Dim],
) {
    let microkernel = work.kernels.microkernel.gemm();
    let (packing, size) = (microkernel.packing, microkernel.activations.size());
    let extent = |operand: usize, axis: usize| &operands.list[operand].axes[axis].extent;
    let (keys, k, width) =
        (extent(work.spans.unwrap_or(KEYS), 3), extent(KEYS, 4), extent(VALUES, 4));
    let zero = e.int(0);
    let padded = |extent: &Dim| extent.div_ceil(packing.nr as i64) * packing.nr;
    // The odd cache line keeps the rows of a block out of each other's cache sets.
    let rows_of = |row_bytes: Dim, size| {
        Strided::rows(
            e.scratch((&row_bytes + 64) * work.block_rows),
            e.dim(&(row_bytes + 64)),
            size,
        )
    };
    let value_axes = &operands.list[VALUES].axes;
    let pages = Pages::new(e, operands, work);
    let packs_values = pages.is_none() && !value_axes[3].is_panel_of(&value_axes[4], &packing);
    let code = AttentionCode {
        e,
        operands,
        work,
        packing,
        size,
        sequence: Sequence {
            start: zero,
            position: zero,
            queries: operands.extent(QUERIES, 3),
            keys: e.dim(keys),
        },
        pages,
        packed_keys: e.scratch(padded(keys) * k * size * usize::from(pages.is_none())),
        packed_values: packs_values.then(|| e.scratch(padded(keys) * padded(width) * size)),
        scores: rows_of(padded(keys) * 4, 4),
        narrowed: rows_of(
            if work.kernels.narrow.is_some() {
                (padded(keys) + padded(k)) * size
            } else {
                Dim::ZERO
            },
            size,
        ),
        row_factors: Strided::rows(e.scratch((4 * work.block_rows).into()), e.int(4), 4),
        live: e.scratch(24.into()),
        band: e.scratch(24.into()),
        no_offset: operands.tap_table(QUERIES),
    };
    let program =
        ProgramCode::new(e, operands, &work.program, [work.block_rows.into(), keys.clone()]);
    let mask_varies_by_head = operands.list[RESULT + 1..].iter().any(|x| x.axes[2].stride != 0);

    e.for_work_items(counts, |is_first, indices| {
        let (batch, group, first_row) = (indices[0], indices[1], indices[2] * work.block_rows);
        let sequence = work.spans.map_or(code.sequence, |spans| code.span(spans, batch));
        let code = AttentionCode { sequence, ..code };
        let is_needed = work.spans.map_or(e.int(1), |_| first_row.is_below(sequence.queries));
        e.when(is_needed, || {
            e.when(is_first + first_row.is(0), || match &pages {
                Some(pages) => code.widen(pages, code.key_head([batch, group])),
                None => code.pack([batch, group]),
            });
            let rows = clipped(first_row, work.block_rows, sequence.queries);
            e.repeat(operands.extent(QUERIES, 2), |head| {
                let corner = [batch, group, head, sequence.position + first_row, sequence.position];
                let mask = work.mask.map(|place| program.block(place, &corner));
                let is_new = match work.is_split {
                    true => is_first + indices[3].is(0),
                    false => head.is(0) + usize::from(mask_varies_by_head),
                };
                e.when(is_new, || {
                    program.run(&corner, [rows, sequence.keys]);
                    code.find_live_keys([first_row, rows], mask);
                });
                code.attend([batch, group, head], [first_row, rows], indices[3], mask);
            });
        });
    });
}

impl<'e> AttentionCode<'e, '_> {
    /// One sequence of a ragged batch. The function fails if its span does not fit.
    fn span(&self, spans: usize, index: Int<'e>) -> Sequence<'e> {
        let Self { e, operands, .. } = *self;
        let (zero, tokens) = (e.int(0), operands.extent(KEYS, 3));
        let [batch, length] = [0, 3].map(|axis| operands.extent(spans, axis));
        let read =
            |index, part| e.load(operands.element(spans, &[index, zero, zero, zero, part]), 8);
        let start = index.is(0).choose(0, read((index - 1).max(0), zero));
        let (end, position) = (read(index, zero), read(index, e.int(1)));
        let count = end - start;
        let faults = end.is_outside(tokens + 1)
            + start.is_outside(end + 1)
            + (index + 1).is(batch) * end.is_not(tokens)
            + length.is_below(count)
            + count.is_not(0) * position.is_outside(length - count + 1);
        e.checked_index(faults.is(0).choose(0, batch * length), batch * length);
        Sequence { start, position, queries: count, keys: count }
    }

    /// The band of the block that starts at this query and key, if there is one.
    fn band_from(&self, query: Int<'e>, key: Int<'e>) -> Option<Strided<'e>> {
        let (e, Causal { offset, window, .. }) = (self.e, self.work.attributes.causal.as_ref()?);
        let step = usize::from(!self.work.are_rows_heads);
        let end = e.dim(offset) + query * step + 1 - key;
        e.store(self.band, 8, window.map_or(end.constant(i64::MIN), |window| end - window));
        e.store(self.band + 8, 8, end);
        e.store(self.band + 16, 8, e.int(step));
        Some(Strided::opaque(self.band))
    }

    fn find_live_keys(&self, [first_row, rows]: [Int<'e>; 2], mask: Option<Strided<'e>>) {
        if self.work.is_masked() {
            let inputs = [(Mask, mask), (Band, self.band_from(first_row, self.e.int(0)))];
            let blocks = inputs.into_iter().filter_map(|(name, block)| Some((name, block?)));
            let blocks = blocks.chain([(Y, Strided::opaque(self.live))]);
            let size = [rows, self.sequence.keys];
            self.e.call(self.work.kernels.live_keys, size, blocks, Scalars::None);
        }
    }

    /// Runs `body` with the first column and the width of each panel that meets `begin..end`.
    fn for_panels(
        &self,
        [begin, end]: [Int<'e>; 2],
        extent: Int<'e>,
        body: impl FnOnce(Int<'e>, Int<'e>),
    ) {
        let panel = self.packing.nr;
        self.e.for_range(begin / panel, end.div_ceil(panel), |index| {
            body(index * panel, clipped(index * panel, panel, extent))
        });
    }

    /// `block` in the type that the microkernel takes.
    fn as_activations(&self, block: Strided<'e>, size: [Int<'e>; 2]) -> Strided<'e> {
        let Some((cast, _)) = self.work.kernels.narrow else { return block };
        self.e.call(cast, size, [(X, block), (Y, self.narrowed)], Scalars::None);
        self.narrowed
    }

    fn multiply(&self, product: Product<'e>) {
        let Product { x, rows, k, columns, panel, partial, scales, prefetch, output } = product;
        let (e, zero, kernels) = (self.e, self.e.int(0), &self.work.kernels);
        let (widens, own) = (self.pages.map_or(zero, |pages| pages.widens), kernels.microkernel);
        let wide = kernels.widening.as_ref().map_or(own, |widening| widening.microkernel);
        let [prefetch, prefetch_bytes] = prefetch.unwrap_or([zero; 2]);
        let heights = [wide, own].map(|kernel| kernel.gemm().mr);
        for_tiles(e, rows, widens.choose(heights[0], heights[1]), |tile, row, rows| {
            let first = x.at(row, zero);
            // A block that is absent stays so.
            let from_row = |block: Strided<'e>| Strided {
                data: block.data.choose(block.at(row, zero).data, 0),
                ..block
            };
            let gemm = GemmOperands {
                rows,
                columns,
                activations: (0..heights[0].max(heights[1]))
                    .map(|row| first.data + x.row_stride * row)
                    .collect(),
                segments: e.int(1),
                segment_offsets: self.no_offset,
                k,
                panel,
                groups: Groups::NONE,
                prefetch,
                prefetch_bytes: tile.is(0) * prefetch_bytes,
                prefetch_window: e.int(GemmArgs::IN_ORDER),
                partial: partial.map(from_row),
            };
            let epilogue = Epilogue { row_scale: scales.map(|_| 0), ..Epilogue::NONE };
            let scales = |_| from_row(scales.expect("it is the epilogue's one operand"));
            let output = (output.at(row, zero), DType::F32);
            let arguments = microkernel::arguments(e, &gemm, &epilogue, scales, output);
            e.either(widens, || arguments.call(wide), || arguments.call(own));
        });
    }

    /// The keys that a block reads: the live ones, within `page` if the keys are split.
    fn keys_of(&self, page: Int<'e>) -> [Int<'e>; 2] {
        let (e, lanes) = (self.e, self.packing.lanes);
        let [begin, end] = match self.work.is_masked() {
            true => [e.load(self.live, 8) / lanes * lanes, e.load(self.live + 8, 8)],
            false => [e.int(0), self.sequence.keys],
        };
        let Some(pages) = self.pages.filter(|_| self.work.is_split) else { return [begin, end] };
        let start = page * pages.format.tokens;
        let [begin, end] = [begin.max(start), end.min(start + pages.format.tokens)];
        [begin, end].map(|edge| begin.is_below(end).choose(edge, start))
    }

    /// One head's block of queries.
    fn attend(
        &self,
        [batch, group, head]: [Int<'e>; 3],
        [first_row, rows]: [Int<'e>; 2],
        page: Int<'e>,
        mask: Option<Strided<'e>>,
    ) {
        let Self { e, operands, work, packing, sequence, .. } = *self;
        let (zero, key_head) = (e.int(0), self.key_head([batch, group]));
        let [begin, end] = self.keys_of(page);
        let (row, k) = (sequence.start + first_row, operands.extent(QUERIES, 4));
        let queries =
            self.as_activations(operands.block(QUERIES, &[batch, group, head, row]), [rows, k]);
        self.for_panels([begin, end], sequence.keys, |first, columns| {
            let product = Product::new(queries, [rows, k, columns], self.scores.at(zero, first));
            match &self.pages {
                Some(pages) => self.times_paged_keys(product, pages, key_head, first),
                None => self.multiply(Product { panel: self.packed_keys(first), ..product }),
            }
        });

        let result = operands.block(RESULT, &[batch, group, head + page, row]);
        let (scores, live, width) =
            (self.scores.at(zero, begin), end - begin, operands.extent(VALUES, 4));
        // A mask of zeros is left out, which spares the kernel a pass over the scores.
        let mask = mask.map(|mask| {
            let data = e.load(self.live + 16, 8).choose(0, mask.at(zero, begin).data);
            (Mask, Strided { data, ..mask })
        });
        let band = self.band_from(first_row, begin).map(|band| (Band, band));
        let sums = if work.is_split {
            (Sum, result.at(zero, width))
        } else {
            (RowFactor, self.row_factors)
        };
        let blocks = [(X, scores), (Y, scores), sums].into_iter().chain(mask).chain(band);
        let Attention { scale, mask_replaces, zero_nan, ref causal } = work.attributes;
        let fill = causal.as_ref().map_or(0.0.into(), |causal| causal.fill);
        let scalars = Scalars::Attention { scale, mask_replaces, zero_nan, fill };
        e.call(work.kernels.softmax, [rows, live], blocks, scalars);

        let (weights, padded) =
            (self.as_activations(scores, [rows, live]), live.next_multiple_of(packing.interleave));
        if work.kernels.narrow.is_some() {
            e.for_range(live, padded, |key| {
                e.repeat(rows, |row| e.store(weights.at(row, key).data, self.size, zero))
            });
        }
        // With no keys, the sum of weights is 0 and the result is plain zeros.
        let factors = Strided { data: live.choose(self.row_factors.data, 0), ..self.row_factors };
        self.for_panels([zero, width], width, |first, columns| {
            let product = Product::new(weights, [rows, padded, columns], result.at(zero, first));
            let product = Product { scales: (!work.is_split).then_some(factors), ..product };
            match &self.pages {
                Some(pages) => self.times_paged_values(product, pages, key_head, begin, first),
                None => self.times_packed_values(product, [batch, group], begin, first),
            }
        });
    }

    /// The number of a key head in the whole batch.
    fn key_head(&self, [batch, group]: [Int<'e>; 2]) -> Int<'e> {
        batch * self.operands.extent(KEYS, 1) + group
    }
}
