//! Running one step of a plan, in one workspace or in several.

use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice::from_raw_parts;
use std::sync::OnceLock;

use graphc_heuristics::tuning::threads::{CHUNK_CYCLES, MOST_CHUNKS};
use graphc_ir::{Dim, Result, Sizes, check_cancelled, interpret};
use graphc_plan::{Cost, GemmLoop, HostWork, Stacked, Step, Storage, Work};

use super::{Executable, address_of, check_memory, stacked};
use crate::pages::PageLayout;
use crate::snapshot::interpret_at;
use crate::{Pool, Workspace};

impl Executable {
    /// # Safety
    ///
    /// In each workspace, all steps before this have run, and each buffer so far has its address.
    pub(super) unsafe fn step(
        &self,
        index: usize,
        workspaces: &mut [&mut Workspace],
        pool: &Pool,
    ) -> Result<()> {
        let (step, launch) = (&self.plan.steps[index], &self.layout.launches[index]);
        let size = |workspace: &&mut Workspace| {
            [launch.items, launch.written].map(|id| workspace.values[id])
        };
        let is_shared = workspaces.len() > 1
            && self.reads_weights(step)
            && workspaces.iter().all(|workspace| size(workspace) == size(&workspaces[0]));
        let has_body = matches!(step.nest.work, Work::Host(HostWork::Control(_)));
        for group in workspaces.chunks_mut(if is_shared { Stacked::MOST_RUNS } else { 1 }) {
            check_cancelled()?;
            // SAFETY: the caller vouches for each, and those of a group have the same work items.
            unsafe { self.launch(index, group, pool) }
                .map_err(|error| error.at_node(&step.label, has_body))?;
        }
        let Some(phase) = launch.opens else { return Ok(()) };
        workspaces.iter_mut().try_for_each(|workspace| self.open(phase, workspace, pool.threads()))
    }

    fn reads_weights(&self, step: &Step) -> bool {
        let storage = || self.plan.buffers[step.addresses[GemmLoop::PANELS].buffer].storage;
        matches!(step.nest.work, Work::Gemm(_)) && matches!(storage(), Storage::Weight(_))
    }

    unsafe fn launch(&self, index: usize, group: &mut [&mut Workspace], pool: &Pool) -> Result<()> {
        let (step, launch) = (&self.plan.steps[index], &self.layout.launches[index]);
        // A step may read the buffer whose slot it takes over, so old memory outlives it.
        let mut outgrown = Vec::new();
        for workspace in group.iter_mut() {
            let Workspace { values, buffers, addresses, needed, late, scratch, .. } =
                &mut **workspace;
            for &(buffer, slot) in &launch.births {
                let bytes = values[self.layout.buffer_bytes[buffer]] as usize;
                let (memory, wanted) = &mut late[slot];
                *needed += bytes.saturating_sub(*wanted) as u128;
                *wanted = bytes.max(*wanted);
                check_memory(*needed, self.policy.memory_limit)?;
                outgrown.extend(memory.reserve_anew(bytes)?);
                buffers[buffer] = address_of(memory);
            }
            addresses.clear();
            let address = |&(buffer, offset): &(usize, usize)| {
                buffers[buffer].wrapping_add(values[offset] as usize)
            };
            addresses.extend(launch.offsets.iter().map(address));
            workspace.scratch_address = address_of(scratch);
        }
        if group[0].values[launch.written] == 0 {
            // An empty result takes no time, however long its other axes, and accepts any index.
            return Ok(());
        }
        if let Work::Host(work) = &step.nest.work {
            // SAFETY: the workspace has the step's addresses, and is the only one of its group.
            return unsafe { self.run_on_host(step, work, group[0], pool) };
        }

        let effort = group[0].values[launch.effort].saturating_mul(group.len() as i64);
        if let (Some(code), 2..) = (&self.code.steps[index].stacked, group.len()) {
            // SAFETY: each workspace has the step's addresses, and `step` made the group.
            return unsafe { stacked::run(step, code, group, effort, pool) };
        }

        let (group, bad_index) = (&*group, OnceLock::new());
        let run = |workspace: &Workspace, thread: usize, items: Range<usize>| {
            let Workspace { addresses, symbols, scratch_address, scratch_bytes, .. } = workspace;
            let scratch =
                with_exposed_provenance_mut::<u8>(scratch_address + thread * scratch_bytes);
            let (entry, addresses) = (self.code.steps[index].entry, addresses.as_ptr().cast());
            // SAFETY: the function was compiled for this step, whose operands lie inside their
            // buffers, as `settle` saw to. Different work items write different elements, and each
            // thread has scratch memory of its own, of the size that the function asked for.
            unsafe {
                if entry(addresses, symbols.as_ptr(), scratch, items.start, items.end) != 0 {
                    bad_index.get_or_init(|| scratch.cast::<[i64; 2]>().read());
                }
            }
        };
        let work = |thread: usize, items: Range<usize>| match group {
            [only] => run(only, thread, items),
            // A work item's panel is still in cache for the others.
            _ => {
                items.for_each(|item| group.iter().for_each(|own| run(own, thread, item..item + 1)))
            }
        };
        share_out(step, group[0].values[launch.items] as usize, effort, pool, &work);
        bad_index
            .get()
            .map_or(Ok(()), |&[index, extent]| Err(interpret::out_of_range(index, extent)))
    }

    /// # Safety
    ///
    /// `workspace` has the addresses of the step's operands.
    unsafe fn run_on_host(
        &self,
        step: &Step,
        work: &HostWork,
        workspace: &mut Workspace,
        pool: &Pool,
    ) -> Result<()> {
        let Workspace { addresses, sizes, activations, journals, .. } = workspace;
        let (first, last) = (addresses[0], addresses[addresses.len() - 1]);
        let result = with_exposed_provenance_mut::<u8>(last);
        let size = |dim: &Dim, sizes: &Sizes| {
            dim.evaluate(sizes).expect("`settle` has checked it") as usize
        };
        let extent = |operand: usize, axis: usize| {
            size(&step.nest.operands[operand].axes[axis].extent, sizes)
        };
        // SAFETY: the operands are dense, lie in their buffers and have the types that the work
        // takes, as the verifier and `settle` saw to. A cache's pages are as `run` was promised.
        unsafe {
            match *work {
                HostWork::Interpret(ref op, ref types) => {
                    interpret_at(op, types, addresses, sizes)?
                }
                HostWork::Result { control, position } => {
                    let bytes = activations[control].result(position);
                    result.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                }
                HostWork::Bind(ref symbol) => {
                    let size = with_exposed_provenance::<i64>(first).read();
                    interpret::bind(symbol, size, sizes)?;
                    result.cast::<i64>().write(size);
                }
                HostWork::Control(control) => {
                    let operands = (&step.nest.operands[..addresses.len() - 1], &addresses[..]);
                    let value =
                        activations[control].run(&self.controls[control], operands, sizes, pool)?;
                    result.cast::<i64>().write(value);
                }
                HostWork::Append(output) => {
                    let format = *self.plan.pages(output).expect("it is verified");
                    let ([batch, groups, count, width], cache) =
                        ([0, 1, 2, 3].map(|axis| extent(0, axis)), &self.plan.outputs[output].1);
                    let bytes = batch * groups * count * width * format.dtype.size();
                    let rows = from_raw_parts(with_exposed_provenance(first), bytes);
                    interpret::check_cached(rows, format.dtype, cache.dtype)?;
                    let layout = PageLayout { format, heads: batch * groups, width };
                    layout.write(
                        last,
                        [size(&cache.shape[2], sizes) - count, count],
                        rows.as_ptr(),
                    );
                }
                HostWork::Journal(output) => {
                    let bytes =
                        from_raw_parts(result, size(&self.plan.outputs[output].1.bytes(), sizes));
                    let indices = from_raw_parts(with_exposed_provenance(first), extent(0, 0));
                    journals[output].record(bytes, extent(1, 0), indices);
                }
            }
        }
        Ok(())
    }
}

/// Does all work items, on several threads if the effort is worth it.
pub(super) fn share_out(
    step: &Step,
    items: usize,
    effort: i64,
    pool: &Pool,
    work: &(impl Fn(usize, Range<usize>) + Sync),
) {
    if effort >= step.threads_from && items > 1 {
        let chunks = effort / Cost::PER_CYCLE / CHUNK_CYCLES / pool.threads() as i64;
        pool.run(items, chunks.min(MOST_CHUNKS) as usize, work);
    } else {
        work(0, 0..items);
    }
}
