//! Keys and values in the pages of a KV cache, which are panels as they are.

use graphc_ir::Dim;
use graphc_plan::machine::Argument::{X, Y};
use graphc_plan::machine::{Groups, Scalars};
use graphc_plan::{AttentionLoop, PageFormat};

use super::super::memory::Operands;
use super::{AttentionCode, KEYS, Product, QUERIES, VALUES};
use crate::emit::{Emitter, Int, Strided};

#[derive(Clone, Copy)]
pub(super) struct Pages<'e> {
    /// Those of the keys. The values' differ only in their side.
    pub format: PageFormat,
    /// For the keys and then the values, the elements that a head has in a page.
    elements: [usize; 2],
    /// Whether there are so many queries that a thread widens its head's pages first.
    pub widens: Int<'e>,
    widened: [Int<'e>; 2],
}

impl<'e> Pages<'e> {
    pub fn new(e: &'e Emitter, operands: &Operands<'e, '_>, work: &AttentionLoop) -> Option<Self> {
        let formats = work.kernels.pages?;
        let elements = [0, 1].map(|side| {
            let width = operands.list[KEYS + side].axes[4].extent.as_usize();
            formats[side].head_elements(width.expect("a cache has a fixed width"))
        });
        let (widening, rows) = (
            work.kernels.widening.as_ref(),
            operands.extent(QUERIES, 2) * operands.extent(QUERIES, 3),
        );
        let pages = widening.map_or(Dim::ZERO, |_| operands.list[KEYS].taps());
        Some(Self {
            format: formats[0],
            elements,
            widens: widening.map_or(e.int(0), |it| e.int(it.from_rows - 1).is_below(rows)),
            widened: elements.map(|elements| e.scratch(&pages * (4 * elements))),
        })
    }

    /// The bytes of an element that the microkernel reads.
    fn size(&self) -> Int<'e> {
        self.widens.choose(4, self.format.dtype.size())
    }
}

impl<'e> AttentionCode<'e, '_> {
    fn stored_page(
        &self,
        pages: &Pages<'e>,
        operand: usize,
        head: Int<'e>,
        page: Int<'e>,
    ) -> Int<'e> {
        let bytes = pages.elements[operand - KEYS] * pages.format.dtype.size();
        self.e.load(self.e.address(operand) + page * 8, 8) + head * bytes
    }

    /// Where the microkernel finds one head's part of a page.
    fn page(&self, pages: &Pages<'e>, operand: usize, head: Int<'e>, page: Int<'e>) -> Int<'e> {
        let widened = pages.widened[operand - KEYS] + page * (4 * pages.elements[operand - KEYS]);
        pages.widens.choose(widened, self.stored_page(pages, operand, head, page))
    }

    pub(super) fn widen(&self, pages: &Pages<'e>, head: Int<'e>) {
        let (e, Some(widening)) = (self.e, &self.work.kernels.widening) else { return };
        let count = pages.widens * self.sequence.keys.div_ceil(pages.format.tokens);
        e.repeat(count, |page| {
            for operand in [KEYS, VALUES] {
                let places = [
                    self.stored_page(pages, operand, head, page),
                    self.page(pages, operand, head, page),
                ];
                let size = [pages.elements[operand - KEYS] / pages.format.nr, pages.format.nr];
                let blocks = [X, Y].into_iter().zip(places.map(Strided::opaque));
                e.call(
                    widening.kernel,
                    size.map(|extent| e.int(extent)),
                    blocks,
                    Scalars::Groups(Groups::NONE),
                );
            }
        });
    }

    /// Runs `product` on the panel of the keys from `first` on. That is always whole, so the scores
    /// past the last key hold anything.
    pub(super) fn times_paged_keys(
        &self,
        product: Product<'e>,
        pages: &Pages<'e>,
        head: Int<'e>,
        first: Int<'e>,
    ) {
        let PageFormat { tokens, nr, .. } = pages.format;
        let page = first / tokens;
        let offset = (first - page * tokens) * product.k * pages.size();
        // A single query is bound by memory, so each product fetches what the next kind reads.
        let ahead =
            || [self.page(pages, VALUES, head, page) + offset, product.k * nr * pages.size()];
        self.multiply(Product {
            panel: self.page(pages, KEYS, head, page) + offset,
            columns: self.e.int(nr),
            prefetch: self.work.is_split.then(ahead),
            ..product
        });
    }

    /// Runs `product`, whose K is the keys from `begin` on, on the values' panels at column `first`.
    pub(super) fn times_paged_values(
        &self,
        product: Product<'e>,
        pages: &Pages<'e>,
        head: Int<'e>,
        begin: Int<'e>,
        first: Int<'e>,
    ) {
        let (e, PageFormat { tokens, lanes, .. }) = (self.e, pages.format);
        let (end, width) = (begin + product.k, product.columns.next_multiple_of(lanes));
        let (first_page, last_page) = (begin / tokens, (end - 1).max(begin) / tokens);
        e.for_range(first_page, last_page + 1, |page| {
            let (from, to) = (begin.max(page * tokens), end.min((page + 1) * tokens));
            let offset = (first * tokens + (from - page * tokens) * width) * pages.size();
            let ahead = || {
                let goes_on = to.is_below(self.sequence.keys);
                let keys = self.page(
                    pages,
                    KEYS,
                    goes_on.choose(head, head + 1),
                    goes_on.choose(page + 1, 0),
                );
                [keys + offset, (to - from) * width * pages.size()]
            };
            let only_if = |condition: Int<'e>, block: Strided<'e>| Strided {
                data: condition.choose(block.data, 0),
                ..block
            };
            self.multiply(Product {
                x: product.x.at(e.int(0), from - begin),
                k: to - from,
                panel: self.page(pages, VALUES, head, page) + offset,
                partial: Some(only_if(page.is_not(first_page), product.output)),
                scales: product.scales.map(|scales| only_if(page.is(last_page), scales)),
                prefetch: self.work.is_split.then(ahead),
                ..product
            });
        });
    }
}
