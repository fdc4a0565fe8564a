//! Keys and values that a thread packs for itself, one head at a time.

use graphc_plan::machine::Argument::{X, Y};
use graphc_plan::machine::{Groups, Packing, Scalars};

use super::{AttentionCode, KEYS, Product, VALUES};
use crate::emit::{Int, Strided};

impl<'e> AttentionCode<'e, '_> {
    /// The bytes of one column of packed values.
    fn value_column_bytes(&self) -> Int<'e> {
        self.sequence.keys.next_multiple_of(self.packing.interleave) * self.size
    }

    pub(super) fn pack(&self, [batch, group]: [Int<'e>; 2]) {
        let (e, zero, count) = (self.e, self.e.int(0), self.sequence.keys);
        let head = &[batch, group, zero, self.sequence.start];
        let pack = |size, source, panel| {
            e.call(
                self.work.kernels.pack,
                size,
                [(X, source), (Y, Strided::opaque(panel))],
                Scalars::Groups(Groups::NONE),
            )
        };
        let (keys, k) =
            (self.operands.block(KEYS, head).transposed(), self.operands.extent(KEYS, 4));
        self.for_panels([zero, count], count, |first, columns| {
            pack([k, columns], keys.at(zero, first), self.packed_keys + first * k * self.size);
        });

        let Some(packed_values) = self.packed_values else { return };
        let (values, width) = (self.operands.block(VALUES, head), self.operands.extent(VALUES, 4));
        let Packing { interleave, lanes, nr: most, .. } = self.packing;
        let whole = count / interleave * interleave;
        self.for_panels([zero, width], width, |first, columns| {
            let panel = packed_values + first * self.value_column_bytes();
            pack([whole, columns], values.at(zero, first), panel);
            // Dot products take several keys at a time, so the last few are filled up with zeros.
            let Some((_, copy)) = self.work.kernels.narrow else { return };
            let last = Strided::rows(e.scratch((4 * interleave * most).into()), e.int(4 * most), 4);
            e.when(whole.is_not(count), || {
                e.repeat(e.int(interleave * most / 2), |pair| {
                    e.store(last.data + pair * 8, 8, zero)
                });
                let blocks = [(X, values.at(whole, first)), (Y, last)];
                e.call(copy, [count - whole, columns], blocks, Scalars::None);
                pack(
                    [e.int(interleave), columns],
                    last,
                    panel + whole * columns.next_multiple_of(lanes) * self.size,
                );
            });
        });
    }

    /// The panel of the keys from `first` on.
    pub(super) fn packed_keys(&self, first: Int<'e>) -> Int<'e> {
        self.packed_keys + first * self.operands.extent(KEYS, 4) * self.size
    }

    /// Runs `product`, whose K is the keys from `begin` on, on the values' panel at column `first`.
    pub(super) fn times_packed_values(
        &self,
        product: Product<'e>,
        [batch, group]: [Int<'e>; 2],
        begin: Int<'e>,
        first: Int<'e>,
    ) {
        let position = [batch, group, self.e.int(0), self.sequence.start];
        let values = self.packed_values.unwrap_or_else(|| self.operands.element(VALUES, &position));
        let skipped = begin * product.columns.next_multiple_of(self.packing.lanes) * self.size;
        self.multiply(Product {
            panel: values + first * self.value_column_bytes() + skipped,
            ..product
        });
    }
}
