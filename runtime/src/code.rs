//! Machine code, as the executor calls it.

use std::sync::Arc;

use graphc_ir::{Dim, Result, error};
use graphc_kernels::abi::Entry;
use graphc_plan::Stack;
use graphc_plan::machine::Kernel;

/// A compiled nest, which runs the work items `begin..end`.
///
/// It takes the address of each operand, the value of each symbol (in order of name) and scratch
/// memory of its own. It returns 0, or 1 for an index out of range; the index and the extent are
/// then the first two i64s of the scratch memory.
pub type NestFn = unsafe extern "C" fn(
    addresses: *const *mut u8,
    sizes: *const i64,
    scratch: *mut u8,
    begin: usize,
    end: usize,
) -> usize;

/// The code of one step.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct StepCode {
    pub entry: NestFn,
    pub scratch_bytes: Dim,
    pub stacked: Option<StackedCode>,
}

/// The code of a step's [`Stacked`](graphc_plan::Stacked) form.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct StackedCode {
    pub entry: NestFn,
    pub scratch_bytes: usize,
    pub items: usize,
    pub stacks: Vec<Option<Stack>>,
}

/// The machine code of a plan.
pub struct Code {
    pub(crate) steps: Vec<StepCode>,
    /// That of each of the plan's [bodies](graphc_plan::Plan::bodies).
    pub(crate) bodies: Vec<Arc<Code>>,
    _memory: Box<dyn Send + Sync>,
}

impl Code {
    /// The code of each step, which lives as long as `memory`.
    pub fn new(
        steps: Vec<StepCode>,
        bodies: Vec<Arc<Code>>,
        memory: impl Send + Sync + 'static,
    ) -> Self {
        Self { steps, bodies, _memory: Box::new(memory) }
    }
}

/// The code of a kernel that a plan names.
pub fn kernel_entry(kernel: Kernel) -> Result<Entry> {
    graphc_kernels::entry(kernel).ok_or_else(|| error!(Internal, "this CPU can't run {kernel}"))
}
