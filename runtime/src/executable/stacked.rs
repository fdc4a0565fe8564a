//! Running the [stacked](graphc_plan::Stacked) form of a step.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use graphc_ir::Result;
use graphc_plan::{Stack, Step};

use super::address_of;
use super::step::share_out;
use crate::{Pool, StackedCode, Workspace};

/// # Safety
///
/// Each workspace has the addresses of the step's operands, and there are not too many for a stack.
pub(super) unsafe fn run(
    step: &Step,
    code: &StackedCode,
    group: &mut [&mut Workspace],
    effort: i64,
    pool: &Pool,
) -> Result<()> {
    let (runs, scratch_bytes) = (group.len(), code.scratch_bytes * pool.threads());
    let bytes = |stack: &Stack| runs * stack.row_stride;
    group[0]
        .stacks
        .reserve(scratch_bytes + code.stacks.iter().flatten().map(bytes).sum::<usize>())?;
    let (scratch, mut addresses) = (address_of(&mut group[0].stacks), group[0].addresses.clone());
    let mut free = scratch + scratch_bytes;
    for (address, stack) in addresses.iter_mut().zip(&code.stacks) {
        if let Some(stack) = stack {
            (*address, free) = (free, free + bytes(stack));
        }
    }

    let pointer = with_exposed_provenance_mut::<u8>;
    let copy_rows = |is_written: bool| {
        for (operand, stack) in code.stacks.iter().enumerate() {
            let Some(stack) =
                stack.filter(|_| step.nest.operands[operand].is_written == is_written)
            else {
                continue;
            };
            for (run, workspace) in group.iter().enumerate() {
                let (own, stacked) =
                    (workspace.addresses[operand], addresses[operand] + run * stack.row_stride);
                let (from, to) = if is_written { (stacked, own) } else { (own, stacked) };
                // SAFETY: the row is all of the operand, and its place in the stack was reserved.
                unsafe { pointer(to).copy_from_nonoverlapping(pointer(from), stack.row_bytes) };
            }
        }
    };
    copy_rows(false);
    share_out(step, code.items, effort, pool, &|thread, items: Range<usize>| {
        let (scratch, symbols) = (pointer(scratch + thread * code.scratch_bytes), [runs as i64]);
        // SAFETY: the function was compiled for these stacks, and the other operands are weights.
        // Work items write different columns. A GEMM takes no index, so it can't fail.
        unsafe {
            (code.entry)(
                addresses.as_ptr().cast(),
                symbols.as_ptr(),
                scratch,
                items.start,
                items.end,
            )
        };
    });
    copy_rows(true);
    Ok(())
}
