//! The memory of one call at a time.

use crate::Memory;

/// An arena, scratch memory and tables. Any executable can use it, and it only ever grows, so
/// calls after the first allocate nothing.
#[derive(Debug, Default)]
pub struct Workspace {
    pub(crate) arena: Memory,
    /// Every thread's scratch memory, `scratch_bytes` apart.
    pub(crate) scratch: Memory,
    pub(crate) scratch_bytes: usize,
    /// The executable that the tables below were worked out for.
    pub(crate) prepared_for: Option<u64>,
    /// The value of each symbol, and of each of the executable's formulas.
    pub(crate) sizes: Vec<i64>,
    pub(crate) values: Vec<i64>,
    /// The offset of each slot of the arena, and the address of each buffer.
    pub(crate) slots: Vec<usize>,
    pub(crate) buffers: Vec<usize>,
    /// The address of each operand of the current step.
    pub(crate) addresses: Vec<usize>,
}
