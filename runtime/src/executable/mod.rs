//! Running a compiled plan.

mod stacked;
mod step;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use graphc_ir::{Control, Result, Sizes, Symbol, Tensor, Type, Value, byte_count, ensure, error};
use graphc_plan::{Plan, Storage};

use crate::control::Activation;
use crate::layout::Layout;
use crate::snapshot::Snapshot;
use crate::{Code, Memory, Pool, Stored, Workspace};

/// Is told of each step as it ends, but not of those in bodies.
pub type Observer<'a> = &'a mut dyn FnMut(usize, &Snapshot) -> Result<()>;

/// What holds for an executable and all its bodies.
#[derive(Clone, Copy)]
pub struct Policy {
    /// The most bytes that a run may need.
    pub memory_limit: u64,
    /// Whether each run verifies the plan, and fills its working memory with NaN.
    pub is_paranoid: bool,
}

/// The arguments of [`Executable::run`].
#[allow(missing_docs)]
pub struct Run<'a> {
    pub workspace: &'a mut Workspace,
    pub sizes: &'a Sizes,
    pub inputs: &'a [usize],
    pub outputs: &'a [usize],
}

/// A plan with its code and weights. It can run on several threads at once.
pub struct Executable {
    id: u64,
    plan: Arc<Plan>,
    code: Arc<Code>,
    /// The contents of each of the plan's weights, or the error that every run gives.
    weights: Result<Vec<Stored>>,
    controls: Vec<Control<Executable>>,
    layout: Layout,
    pub(crate) policy: Policy,
}

impl Executable {
    /// Links `plan` with its machine code, and with the contents of its weights: those of each of
    /// [`Plan::with_bodies`] in turn.
    pub fn new(
        plan: Arc<Plan>,
        code: Arc<Code>,
        weights: Vec<Result<Vec<Stored>>>,
        policy: Policy,
    ) -> Result<Self> {
        Self::link(plan, code, &mut weights.into_iter(), policy, false)
    }

    fn link(
        plan: Arc<Plan>,
        code: Arc<Code>,
        stored: &mut std::vec::IntoIter<Result<Vec<Stored>>>,
        policy: Policy,
        is_body: bool,
    ) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let weights = stored.next().expect("each plan has its weights");
        if let Ok(weights) = &weights {
            let sizes = plan.weights.iter().map(|weight| weight.bytes());
            assert!(sizes.eq(weights.iter().map(|stored| stored.bytes().len())));
        }

        let mut codes = code.bodies.iter();
        let mut body = |body: &Arc<Plan>| {
            let code = codes.next().expect("each body has its code");
            Self::link(body.clone(), code.clone(), stored, policy, true)
        };
        let controls = plan.controls.iter().map(|control| control.map_bodies(&mut body));
        let controls = controls.collect::<Result<_>>()?;
        let (id, layout) =
            (NEXT_ID.fetch_add(1, Ordering::Relaxed), Layout::new(&plan, &code, is_body));
        Ok(Self { id, plan, code, weights, controls, layout, policy })
    }

    /// The plan that it runs.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The plan's loops and branches.
    pub fn controls(&self) -> &[Control<Executable>] {
        &self.controls
    }

    /// Whether a run leaves its outputs [in the workspace](Workspace::output). It does if it is a
    /// body, or if only the run can tell the size of one.
    pub fn holds_outputs(&self) -> bool {
        self.layout.holds_outputs
    }

    /// Works out the sizes and offsets for `sizes`, unless `workspace` already holds them, and
    /// reserves the memory that is known to be needed.
    pub fn prepare(&self, workspace: &mut Workspace, sizes: &Sizes, threads: usize) -> Result<()> {
        if workspace.prepared_for != Some(self.id) {
            workspace.settled_phases = 0;
            workspace.symbols.resize(self.plan.extents.symbols().len(), 0);
            workspace.values.resize(self.layout.formulas, 0);
            let slots = self.layout.late_slots.iter().flatten().map(|slot| slot + 1);
            let slots = slots.fold(self.plan.outputs.len(), usize::max).max(workspace.late.len());
            workspace.late.resize_with(slots, Default::default);
            workspace.journals.resize_with(self.plan.outputs.len(), Default::default);
            let controls = self.controls.len().max(workspace.activations.len());
            workspace.activations.resize_with(controls, Activation::default);
        }
        workspace.prepared_for = None;
        let symbols = &self.layout.phases[0].symbols;
        let size = |symbol: &Symbol| sizes.get(symbol).copied().unwrap_or(0);
        let is_same =
            |(position, symbol): &(usize, Symbol)| workspace.symbols[*position] == size(symbol);
        if workspace.settled_phases == 0 || !symbols.iter().all(is_same) {
            for (_, symbol) in symbols {
                workspace.sizes.insert(symbol.clone(), size(symbol));
            }
            workspace.scratch_bytes = 0;
            self.settle(0, workspace)?;
            self.lay_out_arena(workspace, threads)?;
        }
        workspace.arena.reserve(workspace.arena_bytes)?;
        workspace.scratch.reserve(workspace.scratch_bytes * threads)?;
        workspace.prepared_for = Some(self.id);
        Ok(())
    }

    /// Checks and evaluates all that the symbols of a phase make known.
    fn settle(&self, index: usize, workspace: &mut Workspace) -> Result<()> {
        let (phase, sizes) = (&self.layout.phases[index], &workspace.sizes);
        workspace.settled_phases = index;
        let site = phase.symbols.last().map(|(_, symbol)| symbol).filter(|_| index > 0);
        phase.guards.iter().try_for_each(|guard| guard.check(sizes, site))?;
        for (position, symbol) in &phase.symbols {
            workspace.symbols[*position] = sizes[symbol];
        }
        for (id, formula) in &phase.formulas {
            let too_large = || error!(Limit, "the size {formula} is too large");
            workspace.values[*id] = formula.evaluate(sizes).ok_or_else(too_large)?;
        }
        phase.accesses.iter().try_for_each(|access| access.check(sizes))?;
        let scratch = phase.scratch.iter().map(|&id| workspace.values[id] as usize).max();
        let scratch = scratch.unwrap_or(0).next_multiple_of(128);
        workspace.scratch_bytes = workspace.scratch_bytes.max(scratch);
        workspace.settled_phases = index + 1;
        Ok(())
    }

    fn lay_out_arena(&self, workspace: &mut Workspace, threads: usize) -> Result<()> {
        let Workspace { values, slots, .. } = workspace;
        slots.clear();
        let mut needed = workspace.scratch_bytes as u128 * threads as u128;
        let Layout { buffer_bytes, late_slots, .. } = &self.layout;
        for ((buffer, &bytes), late) in self.plan.buffers.iter().zip(buffer_bytes).zip(late_slots) {
            match buffer.storage {
                _ if late.is_some() => {}
                Storage::Arena(slot) => {
                    slots.resize(slots.len().max(slot + 1), 0);
                    slots[slot] = slots[slot].max((values[bytes] as usize).next_multiple_of(64));
                }
                Storage::Weight(_) | Storage::Output(_) => needed += values[bytes] as u128,
                Storage::Input(_) => {}
            }
        }
        needed += slots.iter().map(|&bytes| bytes as u128).sum::<u128>();
        check_memory(needed, self.policy.memory_limit)?;
        workspace.needed_at_entry = needed;
        workspace.arena_bytes =
            slots.iter_mut().fold(0, |offset, slot| offset + std::mem::replace(slot, offset));
        Ok(())
    }

    /// Runs every step, or fails if a guard of the plan does.
    ///
    /// # Safety
    ///
    /// `sizes` has the plan's symbols, but for the run-time ones. At those sizes, each address in
    /// `inputs` and `outputs` must point to a tensor of its port's type (or what its
    /// [update](graphc_plan::Update) says) that is aligned to its elements, and whose provenance is exposed. Nothing
    /// else may touch an output or write to an input during the call. `outputs` is not looked at if
    /// the executable [holds its own](Self::holds_outputs).
    pub unsafe fn run(
        &self,
        workspace: &mut Workspace,
        sizes: &Sizes,
        (inputs, outputs): (&[usize], &[usize]),
        pool: &Pool,
        mut observer: Option<Observer>,
    ) -> Result<()> {
        self.begin(workspace, sizes, (inputs, outputs), pool)?;
        for (index, step) in self.plan.steps.iter().enumerate() {
            // SAFETY: the buffers' addresses are as the caller vouches, or the workspace's.
            unsafe { self.step(index, &mut [&mut *workspace], pool)? };
            if let Some(observer) = &mut observer {
                let Workspace { buffers, sizes, .. } = workspace;
                observer(index, &Snapshot { step, buffers, sizes })?;
            }
        }
        Ok(())
    }

    /// Does several runs step by step, so that they read each weight from memory only once. Each
    /// gives the very bits that it would alone.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run), for each.
    pub unsafe fn run_together(&self, runs: Vec<Run>, pool: &Pool) -> Result<()> {
        let mut workspaces = Vec::new();
        for Run { workspace, sizes, inputs, outputs } in runs {
            self.begin(workspace, sizes, (inputs, outputs), pool)?;
            workspaces.push(workspace);
        }
        // SAFETY: as in `run`.
        (0..self.plan.steps.len())
            .try_for_each(|index| unsafe { self.step(index, &mut workspaces, pool) })
    }

    /// Finds the memory that a run starts with.
    fn begin(
        &self,
        workspace: &mut Workspace,
        sizes: &Sizes,
        (inputs, outputs): (&[usize], &[usize]),
        pool: &Pool,
    ) -> Result<()> {
        let weights = self.weights.as_ref().map_err(Clone::clone)?;
        self.prepare(workspace, sizes, pool.threads())?;
        if self.policy.is_paranoid {
            let late = workspace.late.iter_mut().map(|(memory, _)| memory);
            let all = late.chain([&mut workspace.arena, &mut workspace.scratch]);
            all.for_each(|memory| memory.bytes_mut().fill(0xff));
            if self.layout.phases.len() == 1 {
                self.plan.verify(&workspace.sizes)?;
            }
        }
        let Workspace { arena, slots, buffers, late, .. } = workspace;
        let arena = address_of(arena);
        buffers.clear();
        let all = self.plan.buffers.iter().zip(&self.layout.late_slots);
        buffers.extend(all.map(|(buffer, late)| match buffer.storage {
            _ if late.is_some() => 0,
            Storage::Input(position) => inputs[position],
            Storage::Output(position) => outputs[position],
            Storage::Arena(slot) => arena + slots[slot],
            Storage::Weight(id) => weights[id].bytes().as_ptr().expose_provenance(),
        }));
        late.iter_mut().for_each(|(_, wanted)| *wanted = 0);
        workspace.needed = workspace.needed_at_entry;
        Ok(())
    }

    /// Begins a phase, whose symbols a step has just defined.
    fn open(&self, phase: usize, workspace: &mut Workspace, threads: usize) -> Result<()> {
        let is_same = |(position, symbol): &(usize, Symbol)| {
            workspace.symbols[*position] == workspace.sizes[symbol]
        };
        if phase < workspace.settled_phases && self.layout.phases[phase].symbols.iter().all(is_same)
        {
            return Ok(());
        }
        self.settle(phase, workspace)?;
        let scratch = workspace.scratch_bytes as u128 * threads as u128;
        let reserved = check_memory(scratch, self.policy.memory_limit)
            .and_then(|()| workspace.scratch.reserve(scratch as usize));
        reserved.inspect_err(|_| workspace.prepared_for = None)
    }

    /// Runs a body on tensors and in memory of its own, for the checker.
    pub fn run_body(
        &self,
        inputs: &[Tensor],
        sizes: &Sizes,
        observer: Option<Observer>,
    ) -> Result<Vec<Tensor>> {
        let fits = |((_, ty), tensor): (&(_, Type), &Tensor)| {
            ty.dtype == tensor.dtype() && ty.shape_at(sizes).as_deref() == Some(tensor.shape())
        };
        let suits = self.holds_outputs() && inputs.len() == self.plan.inputs.len();
        ensure!(
            suits && self.plan.inputs.iter().zip(inputs).all(fits),
            Internal,
            "it is no such body"
        );
        let addresses =
            Vec::from_iter(inputs.iter().map(|x| x.bytes().as_ptr().expose_provenance()));
        let mut workspace = Workspace::default();
        // SAFETY: the inputs have their ports' types, and the outputs are the workspace's.
        unsafe { self.run(&mut workspace, sizes, (&addresses, &[]), &Pool::new(1), observer)? };
        let output = |(position, (_, ty)): (usize, &(_, Type))| {
            let shape =
                ty.shape_at(&workspace.sizes).ok_or_else(|| error!(Limit, "{ty} is too large"))?;
            let bytes = &workspace.output(position)[..byte_count(ty.dtype, &shape)?];
            Tensor::from_bytes(ty.dtype, &shape, bytes)
        };
        self.plan.outputs.iter().enumerate().map(output).collect()
    }

    /// Copies the values that step `index` has just computed, for an [`Observer`] of this
    /// executable that is being told of that step.
    pub fn results(&self, index: usize, snapshot: &Snapshot) -> Result<Vec<(Value, Tensor)>> {
        let is_its_step = std::ptr::eq(snapshot.step, &self.plan.steps[index]);
        ensure!(is_its_step, Internal, "the snapshot is not of step {index}");
        snapshot.results()
    }
}

pub(crate) fn address_of(memory: &mut Memory) -> usize {
    memory.bytes_mut().as_mut_ptr().expose_provenance()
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
