//! When a step can leave its result where an operand was, which spares the cache a buffer.

use itertools::Itertools;

use crate::{BufferId, KernelCall, Place, Step, Work};

impl Step {
    /// Whether buffer `new`, which this step writes, may be the memory of `old`, which it reads.
    ///
    /// Each must be one operand, over the very same elements, and a block of `old` must be read for
    /// the last time before that of `new` is written, or by the same elementwise kernel.
    pub fn may_overwrite(&self, old: BufferId, new: BufferId) -> bool {
        let sole_operand =
            |buffer| self.addresses.iter().positions(|at| at.buffer == buffer).exactly_one().ok();
        let (Some(old), Some(new)) = (sole_operand(old), sole_operand(new)) else { return false };
        let (read, written) = (&self.nest.operands[old], &self.nest.operands[new]);
        let are_aligned = (read.dtype, &read.axes) == (written.dtype, &written.axes)
            && self.addresses[old].offset == self.addresses[new].offset
            && (!read.is_written && written.is_written)
            && (read.window.is_empty() && written.window.is_empty())
            && read.axes.iter().all(|axis| axis.stride != 0 || axis.extent == 1);
        are_aligned && self.reads_before_writing(old, new)
    }

    fn reads_before_writing(&self, old: usize, new: usize) -> bool {
        let reads = |call: &KernelCall| call.reads(Place::Operand(old));
        let writes = |call: &&KernelCall| call.writes(Place::Operand(new));
        let in_order = |calls: &[KernelCall]| {
            let mut rest = calls.iter().skip_while(|call| !writes(call));
            let is_harmless =
                |first: &KernelCall| !reads(first) || first.kernel.routine.is_elementwise();
            calls.iter().all(|call| call.indexed.is_none())
                && rest.next().is_some_and(is_harmless)
                && !rest.any(reads)
        };
        match &self.nest.work {
            Work::Rows(rows) => in_order(&rows.program.calls),
            // The microkernel runs before the program, and loads its residual before it stores.
            Work::Gemm(gemm) => {
                let calls = &gemm.program.calls;
                let is_residual = gemm.epilogue.residual == Some(old);
                match gemm.output == Place::Operand(new) {
                    true => is_residual && !calls.iter().any(reads),
                    false => (is_residual || calls.iter().any(reads)) && in_order(calls),
                }
            }
            Work::Attention(_) | Work::Iota(_) | Work::Host(_) => false,
        }
    }
}
