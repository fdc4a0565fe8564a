//! A CPU as plain data: the kernels on offer and the cache sizes.

mod isa;
mod routine;
mod signature;
mod tile;

use std::collections::BTreeMap;
use std::fmt;

use graphc_ir::DType;
pub use isa::Isa;
pub use routine::{NormStrategy, Routine, WindowKind};
pub use signature::{Argument, Contents, Signature};
pub use tile::{Encoding, MAX_TILE_ROWS, Packing, Stage, Tile};

/// The bytes of a cache line on the CPUs that have tuned kernels.
pub const CACHE_LINE: usize = 64;

/// The id of one row of the kernel table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kernel {
    /// The instruction set that it needs.
    pub isa: Isa,
    /// What it computes.
    pub routine: Routine,
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.isa, self.routine)
    }
}

/// Data cache sizes in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caches {
    /// The first level, of one core.
    pub l1: usize,
    /// The second level, of one core.
    pub l2: usize,
    /// The last level, shared by several cores.
    pub l3: usize,
}

impl Default for Caches {
    /// Modest sizes, for a CPU that does not report its own.
    fn default() -> Self {
        Self { l1: 32 << 10, l2: 512 << 10, l3: 8 << 20 }
    }
}

/// The CPU that a plan is made for.
#[derive(Clone, Debug)]
pub struct Target {
    /// The most capable instruction set on offer.
    pub isa: Isa,
    /// Its caches.
    pub caches: Caches,
    /// Whether shifts and conversions of vectors run beside multiply-adds, and don't delay them.
    pub has_spare_pipes: bool,
    best: BTreeMap<Routine, Isa>,
}

impl Target {
    /// A target that offers `kernels`.
    pub fn new(kernels: impl IntoIterator<Item = Kernel>, caches: Caches) -> Self {
        let mut best = BTreeMap::new();
        for Kernel { isa, routine } in kernels {
            best.entry(routine).and_modify(|old: &mut Isa| *old = isa.max(*old)).or_insert(isa);
        }
        let isa = best.values().copied().max().unwrap_or(Isa::Reference);
        Self { isa, caches, has_spare_pipes: false, best }
    }

    /// The kernel of the most capable instruction set that computes `routine`.
    pub fn find(&self, routine: Routine) -> Option<Kernel> {
        self.best.get(&routine).map(|&isa| Kernel { isa, routine })
    }

    /// For every routine on offer, its best kernel.
    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        self.best.iter().map(|(&routine, &isa)| Kernel { isa, routine })
    }

    /// The best tile that multiplies bf16 with dot-product instructions.
    pub fn bf16_tile(&self) -> Option<Tile> {
        let is_native =
            |(isa, tile): &(Isa, Tile)| *isa != Isa::Reference && tile.activations == DType::BF16;
        self.tiles().filter(is_native).max_by_key(|&(isa, _)| isa).map(|(_, tile)| tile)
    }

    /// The best tile for weights in any of `encodings`. Within an instruction set, the last wins.
    pub fn best_tile(&self, encodings: &[Encoding]) -> Option<(Isa, Tile)> {
        let place = |tile: &Tile| encodings.iter().position(|&it| it == tile.packing.encoding);
        let suitable = self.tiles().filter(|(_, tile)| place(tile).is_some());
        suitable.max_by_key(|(isa, tile)| (*isa, place(tile)))
    }

    /// The GEMM tiles on offer.
    pub fn tiles(&self) -> impl Iterator<Item = (Isa, Tile)> {
        // Tiles sort after all other routines.
        let last = self.best.iter().rev().map_while(|(routine, &isa)| match routine {
            Routine::Tile(tile) => Some((isa, *tile)),
            _ => None,
        });
        last.collect::<Vec<_>>().into_iter().rev()
    }
}
