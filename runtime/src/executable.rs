//! Running a compiled plan.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use graphc_heuristics::tuning::threads::{CHUNK_CYCLES, MOST_CHUNKS};
use graphc_ir::{Dim, Result, Sizes, Tensor, Value, ensure, error, interpret};
use graphc_plan::{Access, Cost, Nest, Operand, Plan, Storage, Work};
use rustc_hash::FxHashMap;

use crate::snapshot::{Snapshot, interpret_at};
use crate::{Code, Pool, Stored, Workspace};

/// The position of an extent among those that are evaluated whenever the sizes change.
type FormulaId = usize;

/// What is looked up to launch a step.
struct Launch {
    offsets: Vec<(usize, FormulaId)>,
    items: FormulaId,
    /// The elements that it writes.
    written: FormulaId,
    effort: FormulaId,
    scratch_bytes: FormulaId,
}

/// Is told of each step as it ends.
pub type Observer<'a> = &'a mut dyn FnMut(usize, &Snapshot) -> Result<()>;

/// A plan with its code and weights. It can run on several threads at once.
pub struct Executable {
    id: u64,
    plan: Arc<Plan>,
    code: Arc<Code>,
    /// The contents of each of the plan's weights.
    weights: Vec<Stored>,
    formulas: Vec<Dim>,
    launches: Vec<Launch>,
    buffer_bytes: Vec<FormulaId>,
    /// What lowering could verify only at the size hints.
    symbolic_accesses: Vec<Access>,
    memory_limit: u64,
    is_paranoid: bool,
}

impl Executable {
    /// Links `plan` with its machine code, and with the contents of its weights.
    ///
    /// If `is_paranoid`, each call verifies the plan and fills its working memory with NaN.
    pub fn new(
        plan: Arc<Plan>,
        code: Arc<Code>,
        weights: Vec<Stored>,
        memory_limit: u64,
        is_paranoid: bool,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut positions = FxHashMap::default();
        let mut formulas = Vec::new();
        let mut formula = |dim: &Dim| {
            *positions.entry(dim.clone()).or_insert_with(|| {
                formulas.push(dim.clone());
                formulas.len() - 1
            })
        };
        let launches = (plan.steps.iter().zip(&code.steps))
            .map(|(step, function)| Launch {
                offsets: step.addresses.iter().map(|at| (at.buffer, formula(&at.offset))).collect(),
                items: formula(&step.nest.work_items()),
                written: formula(&written_elements(&step.nest)),
                effort: formula(&step.cost.effort),
                scratch_bytes: formula(&function.scratch_bytes),
            })
            .collect();
        let buffer_bytes = plan.buffers.iter().map(|buffer| formula(&buffer.bytes)).collect();

        let sizes = plan.weights.iter().map(|weight| weight.bytes());
        assert!(sizes.eq(weights.iter().map(|stored| stored.bytes().len())));
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self {
            id,
            symbolic_accesses: plan.symbolic_accesses(),
            plan,
            code,
            weights,
            formulas,
            launches,
            buffer_bytes,
            memory_limit,
            is_paranoid,
        }
    }

    /// The plan that it runs.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Works out the sizes and offsets for `sizes`, unless `workspace` already holds them.
    pub fn prepare(&self, workspace: &mut Workspace, sizes: &Sizes, threads: usize) -> Result<()> {
        let wanted = || {
            self.plan.extents.symbols().keys().map(|symbol| sizes.get(symbol).copied().unwrap_or(0))
        };
        if workspace.prepared_for == Some(self.id) && wanted().eq(workspace.sizes.iter().copied()) {
            return Ok(());
        }
        let Workspace { prepared_for, values, slots, .. } = workspace;
        *prepared_for = None;
        values.clear();
        for formula in &self.formulas {
            values.push(
                formula
                    .evaluate(sizes)
                    .ok_or_else(|| error!(Limit, "the size {formula} is too large"))?,
            );
        }

        self.symbolic_accesses.iter().try_for_each(|access| access.check(sizes))?;
        slots.clear();
        let mut elsewhere = 0;
        for (buffer, &bytes) in self.plan.buffers.iter().zip(&self.buffer_bytes) {
            let bytes = values[bytes] as usize;
            match buffer.storage {
                Storage::Arena(slot) => {
                    slots.resize(slots.len().max(slot + 1), 0);
                    slots[slot] = slots[slot].max(bytes.next_multiple_of(64));
                }
                Storage::Weight(_) | Storage::Output(_) => elsewhere += bytes as u128,
                Storage::Input(_) => {}
            }
        }
        let scratch =
            self.launches.iter().map(|launch| values[launch.scratch_bytes] as usize).max();
        let scratch = scratch.unwrap_or(0).next_multiple_of(128);
        let arena: u128 = slots.iter().map(|&bytes| bytes as u128).sum();
        check_memory(elsewhere + arena + scratch as u128 * threads as u128, self.memory_limit)?;
        slots.iter_mut().fold(0, |offset, slot| offset + std::mem::replace(slot, offset));

        workspace.arena.reserve(arena as usize)?;
        workspace.scratch.reserve(scratch * threads)?;
        workspace.scratch_bytes = scratch;
        workspace.sizes.clear();
        workspace.sizes.extend(wanted());
        workspace.prepared_for = Some(self.id);
        Ok(())
    }

    /// Runs every step.
    ///
    /// # Safety
    ///
    /// The plan's guards must hold at `sizes`, which has all of its symbols. At those sizes, each
    /// address in `inputs` and `outputs` must point to a tensor of its port's type (with its spare
    /// capacity, for an append) that is aligned to its elements, and whose provenance is exposed.
    /// Nothing else may touch an output or write to an input during the call.
    pub unsafe fn run(
        &self,
        workspace: &mut Workspace,
        sizes: &Sizes,
        (inputs, outputs): (&[usize], &[usize]),
        pool: &Pool,
        mut observer: Option<Observer>,
    ) -> Result<()> {
        self.prepare(workspace, sizes, pool.threads())?;
        let Workspace {
            arena,
            scratch,
            scratch_bytes,
            sizes: symbols,
            values,
            slots,
            buffers,
            addresses,
            ..
        } = workspace;
        assert!(
            scratch.bytes().len() >= *scratch_bytes * pool.threads(),
            "a workspace keeps to one pool"
        );
        if self.is_paranoid {
            self.plan.verify(sizes)?;
            arena.bytes_mut().fill(0xff);
            scratch.bytes_mut().fill(0xff);
        }
        let [arena, scratch] =
            [arena, scratch].map(|memory| memory.bytes_mut().as_mut_ptr().expose_provenance());
        buffers.clear();
        buffers.extend(self.plan.buffers.iter().map(|buffer| match buffer.storage {
            Storage::Input(position) => inputs[position],
            Storage::Output(position) => outputs[position],
            Storage::Arena(slot) => arena + slots[slot],
            Storage::Weight(id) => self.weights[id].bytes().as_ptr().expose_provenance(),
        }));

        for (index, (step, launch)) in self.plan.steps.iter().zip(&self.launches).enumerate() {
            addresses.clear();
            addresses.extend(
                launch
                    .offsets
                    .iter()
                    .map(|&(buffer, offset)| buffers[buffer].wrapping_add(values[offset] as usize)),
            );
            let (items, effort) = (values[launch.items] as usize, values[launch.effort]);
            let bad_index = OnceLock::new();
            let work = |thread: usize, items: Range<usize>| {
                let scratch =
                    std::ptr::with_exposed_provenance_mut::<u8>(scratch + thread * *scratch_bytes);
                // SAFETY: the function was compiled for this step, whose operands lie inside their
                // buffers, as `prepare` saw to. Different work items write different elements, and
                // each thread has scratch memory of its own, of the size that the function asked
                // for.
                unsafe {
                    let entry = self.code.steps[index].entry;
                    if entry(
                        addresses.as_ptr().cast(),
                        symbols.as_ptr(),
                        scratch,
                        items.start,
                        items.end,
                    ) != 0
                    {
                        bad_index.get_or_init(|| scratch.cast::<[i64; 2]>().read());
                    }
                }
            };
            let mut outcome = Ok(());
            if values[launch.written] == 0 {
                // An empty result takes no time, however long its other axes, and accepts any index.
            } else if let Work::Interpret(op, types) = &step.nest.work {
                // SAFETY: such a step's operands are dense tensors of these types.
                outcome = unsafe { interpret_at(op, types, addresses, sizes) };
            } else if effort >= step.threads_from && items > 1 {
                let chunks = (effort / Cost::PER_CYCLE / CHUNK_CYCLES / pool.threads() as i64)
                    .min(MOST_CHUNKS);
                pool.run(items, chunks as usize, &work);
            } else {
                work(0, 0..items);
            }
            if let Some(&[index, extent]) = bad_index.get() {
                outcome = Err(interpret::out_of_range(index, extent));
            }
            outcome.map_err(|error| {
                step.label.iter().fold(error, |error, label| error.within(label))
            })?;
            if let Some(observer) = &mut observer {
                observer(index, &Snapshot { step, buffers, sizes })?;
            }
        }
        Ok(())
    }

    /// Copies the values that step `index` has just computed, for an [`Observer`] of this
    /// executable that is being told of that step.
    pub fn results(&self, index: usize, snapshot: &Snapshot) -> Result<Vec<(Value, Tensor)>> {
        let is_its_step = std::ptr::eq(snapshot.step, &self.plan.steps[index]);
        ensure!(is_its_step, Internal, "the snapshot is not of step {index}");
        snapshot.results()
    }
}

fn written_elements(nest: &Nest) -> Dim {
    let elements = |operand: &Operand| {
        let axes = operand.axes.iter().chain(&operand.window);
        axes.filter(|axis| axis.stride != 0).map(|axis| &axis.extent).product::<Dim>()
    };
    nest.operands.iter().filter(|operand| operand.is_written).map(elements).sum()
}

/// Refuses a model that needs more than `limit` bytes.
pub fn check_memory(bytes: u128, limit: u64) -> Result<()> {
    ensure!(
        bytes <= limit.min(isize::MAX as u64).into(),
        Limit,
        "the model needs {bytes} bytes of memory, and the limit is {limit}"
    );
    Ok(())
}
