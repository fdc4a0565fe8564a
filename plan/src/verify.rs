//! The invariants of a plan.

use std::collections::HashMap;

use graphc_ir::{DType, Dim, Result, Sizes, ensure, error};
use itertools::Itertools;

use crate::{Axis, Matrices, Plan, Step, Storage, Weight};

/// Strided memory, and the buffer that it must lie in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    dtype: DType,
    /// In bytes, as is `buffer_bytes`.
    offset: Dim,
    axes: Vec<Axis>,
    buffer_bytes: Dim,
}

impl Plan {
    /// Checks that, with the symbols at `sizes`:
    ///
    /// - every element of every operand lies inside its buffer, and is aligned;
    /// - packing reads nothing outside its recipes' results;
    /// - each kernel gets the types that it takes, and each microkernel its own packing;
    /// - no input or weight is written;
    /// - the arena is written before it is read;
    /// - buffers that share a slot are never live at the same time, but for the one step that
    ///   [may overwrite](Step::may_overwrite) one with the other;
    /// - no step involves a run-time symbol before that is defined.
    ///
    /// Only the first depends on the sizes, and only for the [symbolic
    /// accesses](Self::symbolic_accesses).
    pub fn verify(&self, sizes: &Sizes) -> Result<()> {
        let mut is_written = vec![false; self.buffers.len()];
        let mut undefined = self.extents.run_time().clone();
        for (index, step) in self.steps.iter().enumerate() {
            self.verify_step(step, sizes, &mut is_written)
                .map_err(|error| error.within(format!("step {index}")))?;
            let is_early =
                |access: Access| access.dims().any(|dim| dim.mentions(&|x| undefined.contains(x)));
            let is_early = !undefined.is_empty() && self.accesses(step).any(is_early);
            ensure!(!is_early, Internal, "step {index} involves a symbol that is not yet defined");
            self.binds(step).iter().for_each(|symbol| _ = undefined.remove(symbol));
        }
        let mut slots = HashMap::<_, Vec<_>>::new();
        for (id, (buffer, lifetime)) in self.buffers.iter().zip(self.lifetimes()).enumerate() {
            if let Storage::Arena(slot) = buffer.storage {
                slots.entry(slot).or_default().extend(lifetime.zip(Some(id)));
            }
        }
        for weight in &self.weights {
            if let Weight::Packed(packed) = weight {
                packed.check_types()?;
                packed.sources.iter().try_for_each(|source| source.access().check(sizes))?;
            }
        }
        for (slot, mut lifetimes) in slots {
            lifetimes.sort_unstable();
            let are_apart = lifetimes.is_sorted_by(|&((_, end), old), &((start, _), new)| {
                end < start || (end == start && self.steps[end].may_overwrite(old, new))
            });
            ensure!(are_apart, Internal, "two live buffers share slot {slot}");
        }
        Ok(())
    }

    /// The accesses that involve a symbolic dimension, each once. Equal layers make equal ones, so
    /// there are few enough to check whenever the sizes change.
    pub fn symbolic_accesses(&self) -> Vec<Access> {
        if self.extents.symbols().is_empty() {
            return Vec::new();
        }
        let all = self.steps.iter().flat_map(|step| self.accesses(step));
        all.filter(Access::is_symbolic).unique().collect()
    }

    fn accesses(&self, step: &Step) -> impl Iterator<Item = Access> {
        step.nest.operands.iter().zip(&step.addresses).map(|(operand, address)| Access {
            dtype: operand.dtype,
            offset: address.offset.clone(),
            axes: [&operand.axes[..], &operand.window].concat(),
            buffer_bytes: self.buffers[address.buffer].bytes.clone(),
        })
    }

    fn verify_step(&self, step: &Step, sizes: &Sizes, is_written: &mut [bool]) -> Result<()> {
        let operands = || step.nest.operands.iter().zip(&step.addresses);
        let are_placed = step.addresses.len() == step.nest.operands.len();
        ensure!(are_placed, Internal, "an address is missing");
        self.check_types(step)?;
        for (index, ((operand, address), access)) in operands().zip(self.accesses(step)).enumerate()
        {
            access.check(sizes).map_err(|error| error.within(format!("x{index}")))?;
            let is_allowed = match self.buffers[address.buffer].storage {
                Storage::Input(_) | Storage::Weight(_) => !operand.is_written,
                Storage::Arena(_) => operand.is_written || is_written[address.buffer],
                Storage::Output(_) => true,
            };
            let is_harmless = is_allowed || access.is_empty(sizes);
            ensure!(is_harmless, Internal, "x{index} may not use b{} so", address.buffer);
        }
        for (operand, address) in operands() {
            is_written[address.buffer] |= operand.is_written;
        }
        Ok(())
    }
}

impl Matrices {
    fn access(&self) -> Access {
        let ty = self.recipe.ty();
        let offset = &self.offset * ty.dtype.size();
        Access { dtype: ty.dtype, offset, axes: self.axes.clone(), buffer_bytes: ty.bytes() }
    }
}

impl Access {
    /// Every extent, stride and offset that it involves.
    pub fn dims(&self) -> impl Iterator<Item = &Dim> {
        let of_axes = self.axes.iter().flat_map(|axis| [&axis.extent, &axis.stride]);
        of_axes.chain([&self.offset, &self.buffer_bytes])
    }

    fn is_symbolic(&self) -> bool {
        self.dims().any(|dim| dim.as_constant().is_none())
    }

    fn is_empty(&self, sizes: &Sizes) -> bool {
        self.axes.iter().any(|axis| axis.extent.evaluate(sizes) == Some(0))
    }

    /// Checks that every element lies inside the buffer and is aligned. It allocates nothing.
    pub fn check(&self, sizes: &Sizes) -> Result<()> {
        let value = |dim: &Dim| {
            dim.evaluate(sizes).map(i128::from).ok_or_else(|| error!(Limit, "{dim} is too large"))
        };
        let (offset, size) = (value(&self.offset)?, self.dtype.size() as i128);
        let (mut start, mut end) = (offset, offset + size);
        for axis in &self.axes {
            let extent = value(&axis.extent)?;
            ensure!(extent >= 0, Internal, "the extent {} is negative", axis.extent);
            if extent == 0 {
                return Ok(());
            }
            let span = ((extent - 1) * value(&axis.stride)?).saturating_mul(size);
            (start, end) = (start.saturating_add(span.min(0)), end.saturating_add(span.max(0)));
        }
        let is_inside = start >= 0 && end <= value(&self.buffer_bytes)?;
        ensure!(
            is_inside,
            Internal,
            "an access reaches bytes {start}..{end} of {}",
            self.buffer_bytes
        );
        ensure!(offset % size == 0, Internal, "an access is misaligned");
        Ok(())
    }
}
