//! The memory of one call at a time.

use graphc_ir::Sizes;

use crate::control::Activation;
use crate::{Journal, Memory};

/// An arena, scratch memory and tables. Any executable can use it. It grows as calls need, so later
/// ones allocate nothing, and shrinks only when it is [trimmed](Self::trim).
#[derive(Debug, Default)]
pub struct Workspace {
    pub(crate) arena: Memory,
    pub(crate) arena_bytes: usize,
    /// Every thread's scratch memory, `scratch_bytes` apart.
    pub(crate) scratch: Memory,
    pub(crate) scratch_bytes: usize,
    /// Where that is during the current step.
    pub(crate) scratch_address: usize,
    /// The rows and the scratch memory of a batch that this workspace is the first of.
    pub(crate) stacks: Memory,
    /// The [late slots](crate::layout::Layout::late_slots), and the bytes that each has been asked for.
    pub(crate) late: Vec<(Memory, usize)>,
    /// The bytes that the run needs so far, which the memory limit applies to.
    pub(crate) needed: u128,
    /// What `needed` starts from.
    pub(crate) needed_at_entry: u128,
    /// The executable that the tables below were worked out for, and for how many of its phases.
    pub(crate) prepared_for: Option<u64>,
    pub(crate) settled_phases: usize,
    /// The value of each symbol by name and by position, and of each of the executable's formulas.
    pub(crate) sizes: Sizes,
    pub(crate) symbols: Vec<i64>,
    pub(crate) values: Vec<i64>,
    /// The offset of each slot of the arena, and the address of each buffer.
    pub(crate) slots: Vec<usize>,
    pub(crate) buffers: Vec<usize>,
    /// The address of each operand of the current step.
    pub(crate) addresses: Vec<usize>,
    /// For each output, what the last run has [overwritten](graphc_plan::Update::Scattered) in it.
    pub journals: Vec<Journal>,
    /// One for each loop and branch.
    pub(crate) activations: Vec<Activation>,
}

impl Workspace {
    /// The value of each symbol of the last run, the run-time ones too.
    pub fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    /// Memory that starts with an output of the last run, if its executable
    /// [holds those](crate::Executable::holds_outputs).
    pub fn output(&self, position: usize) -> &[u8] {
        self.late[position].0.bytes()
    }

    /// Gives back the memory that has been far larger than needed since the last trim.
    pub fn trim(&mut self) {
        let late = self.late.iter_mut().map(|(memory, _)| memory);
        late.chain([&mut self.arena, &mut self.scratch, &mut self.stacks]).for_each(Memory::trim);
        self.activations.iter_mut().for_each(Activation::trim);
    }
}
