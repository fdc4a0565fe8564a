//! The invariants of a plan.

use std::collections::HashMap;
use std::ops::Range;

use super::{Address, Home, Operand, Plan, Step};
use crate::{Dim, Result, Sizes, ensure, error};

impl Plan {
    /// Checks that, with the symbols at `sizes`:
    ///
    /// - every element of every operand lies inside its buffer, and is aligned;
    /// - no input or weight is written;
    /// - the arena is written before it is read;
    /// - buffers that share a slot are never live at the same time.
    pub fn verify(&self, sizes: &Sizes) -> Result<()> {
        let mut is_written = vec![false; self.buffers.len()];
        for (index, step) in self.steps.iter().enumerate() {
            self.verify_step(step, sizes, &mut is_written)
                .map_err(|error| error.within(format!("step {index}")))?;
        }

        let mut slots = HashMap::<_, Vec<_>>::new();
        for (buffer, lifetime) in self.buffers.iter().zip(self.lifetimes()) {
            if let Home::Arena(slot) = buffer.home {
                slots.entry(slot).or_default().extend(lifetime);
            }
        }
        for (slot, mut lifetimes) in slots {
            lifetimes.sort_unstable();
            let are_apart = lifetimes.is_sorted_by(|earlier, later| earlier.1 < later.0);
            ensure!(are_apart, Internal, "two live buffers share slot {slot}");
        }
        Ok(())
    }

    fn verify_step(&self, step: &Step, sizes: &Sizes, is_written: &mut [bool]) -> Result<()> {
        ensure!(
            step.addresses.len() == step.nest.operands.len(),
            Internal,
            "an address is missing"
        );
        let operands = || step.nest.operands.iter().zip(&step.addresses).enumerate();
        for (index, (operand, address)) in operands() {
            let buffer = &self.buffers[address.buffer];
            let Some(bytes) = footprint(operand, address, sizes)? else { continue };
            let is_inside = bytes.start >= 0 && bytes.end <= value(&buffer.bytes, sizes)?;
            ensure!(is_inside, Internal, "x{index} reaches bytes {bytes:?} of {}", buffer.bytes);
            let is_aligned = bytes.start % operand.dtype.size() as i128 == 0;
            ensure!(is_aligned, Internal, "x{index} is misaligned");
            let is_allowed = match buffer.home {
                Home::Input(_) | Home::Weight(_) => !operand.is_written,
                Home::Arena(_) => operand.is_written || is_written[address.buffer],
                Home::Output(_) => true,
            };
            ensure!(is_allowed, Internal, "x{index} may not use b{} so", address.buffer);
        }
        for (_, (operand, address)) in operands() {
            is_written[address.buffer] |= operand.is_written;
        }
        Ok(())
    }
}

fn value(dim: &Dim, sizes: &Sizes) -> Result<i128> {
    dim.evaluate(sizes).map(i128::from).ok_or_else(|| error!(Limit, "{dim} is too large"))
}

/// The bytes from an operand's lowest element to its highest, unless it has none.
fn footprint(operand: &Operand, at: &Address, sizes: &Sizes) -> Result<Option<Range<i128>>> {
    let (start, size) = (value(&at.offset, sizes)?, operand.dtype.size() as i128);
    let mut bytes = start..start + size;
    for axis in operand.axes.iter().chain(&operand.reach) {
        let extent = value(&axis.extent, sizes)?;
        if extent == 0 {
            return Ok(None);
        }
        let span = ((extent - 1) * value(&axis.stride, sizes)?).saturating_mul(size);
        bytes = bytes.start.saturating_add(span.min(0))..bytes.end.saturating_add(span.max(0));
    }
    Ok(Some(bytes))
}
