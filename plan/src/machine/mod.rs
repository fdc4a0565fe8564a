//! A CPU as plain data: the kernels on offer and the cache sizes.

mod groups;
mod isa;
mod microkernel;
mod routine;
mod signature;

use std::collections::BTreeMap;
use std::fmt;

use graphc_ir::{Result, error};
pub use groups::{Groups, ScaleType, ZeroType};
pub use isa::Isa;
pub use microkernel::{Encoding, EpilogueOp, MAX_MR, Microkernel, Packing, RowFormat};
pub use routine::{NormStrategy, Routine, WindowKind};
pub use signature::{Argument, Clamp, Contents, Formal, Scalars};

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

impl Kernel {
    /// Whether it is written for some instruction set's vectors.
    pub fn is_tuned(&self) -> bool {
        self.isa != Isa::Reference
    }

    /// The description of a kernel that is known to be a GEMM microkernel.
    pub fn gemm(&self) -> Microkernel {
        let Routine::Gemm(microkernel) = self.routine else { panic!("{self} is no microkernel") };
        microkernel
    }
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
    /// One core's share of the second level.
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
    /// Whether a microkernel decodes narrow weights beside its multiply-adds, without delaying them.
    pub decodes_for_free: bool,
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
        Self { isa, caches, decodes_for_free: false, best }
    }

    /// The kernel of the most capable instruction set that computes `routine`.
    pub fn find(&self, routine: Routine) -> Option<Kernel> {
        self.best.get(&routine).map(|&isa| Kernel { isa, routine })
    }

    /// For every routine on offer, its best kernel.
    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        self.best.iter().map(|(&routine, &isa)| Kernel { isa, routine })
    }

    /// As [`find`](Self::find), for a routine that every target has.
    pub fn kernel(&self, routine: Routine) -> Result<Kernel> {
        self.find(routine).ok_or_else(|| error!(Internal, "no kernel computes {routine}"))
    }

    /// The GEMM microkernels on offer.
    pub fn microkernels(&self) -> impl Iterator<Item = Kernel> {
        // They sort after all other routines.
        let all = self.best.iter().rev().map(|(&routine, &isa)| Kernel { isa, routine });
        all.take_while(|kernel| matches!(kernel.routine, Routine::Gemm(_)))
    }
}
