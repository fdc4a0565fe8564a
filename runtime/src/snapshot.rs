//! Tensors copied out of a running plan's memory, for observers and for the interpreter.

use graphc_ir::{Dim, Op, Result, Sizes, Tensor, Type, Value, error, interpret};
use graphc_plan::{Step, View};

/// The memory of a run, between two steps.
pub struct Snapshot<'a> {
    /// The step that has just ended.
    pub(crate) step: &'a Step,
    /// The address of each buffer of its plan.
    pub(crate) buffers: &'a [usize],
    pub(crate) sizes: &'a Sizes,
}

impl Snapshot<'_> {
    /// The value of each symbol that is known by now.
    pub fn sizes(&self) -> &Sizes {
        self.sizes
    }

    /// Copies the values that the step has left in memory.
    pub(crate) fn results(&self) -> Result<Vec<(Value, Tensor)>> {
        self.step.results.iter().map(|(value, view)| Ok((*value, self.read(view)?))).collect()
    }

    fn read(&self, view: &View) -> Result<Tensor> {
        let value = |dim: &Dim| dim.evaluate(self.sizes).unwrap_or(0) as isize;
        let size = view.dtype.size();
        let axes: Vec<_> = view
            .axes
            .iter()
            .map(|axis| (value(&axis.extent) as usize, value(&axis.stride)))
            .collect();
        let shape: Vec<_> = axes.iter().map(|&(extent, _)| extent).collect();
        Tensor::build(view.dtype, &shape, |bytes| {
            for (flat, element) in bytes.chunks_mut(size).enumerate() {
                let along = |(rest, offset), &(extent, stride)| {
                    (rest / extent, offset + (rest % extent) as isize * stride)
                };
                let (_, offset) = axes.iter().rev().fold((flat, value(&view.offset)), along);
                let address = self.buffers[view.buffer].wrapping_add_signed(offset * size as isize);
                // SAFETY: a step's results lie inside their buffers, and no step is running.
                element.copy_from_slice(unsafe {
                    std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), size)
                });
            }
            Ok(())
        })
    }
}

/// Applies `op` with the interpreter.
///
/// # Safety
///
/// `addresses` must point to dense tensors of `types`. The last, the result, must be writable.
pub(crate) unsafe fn interpret_at(
    op: &Op,
    types: &[Type],
    addresses: &[usize],
    sizes: &Sizes,
) -> Result<()> {
    let locate = |index: usize| {
        let (dtype, shape) = (types[index].dtype, types[index].shape_at(sizes));
        let shape = shape.ok_or_else(|| error!(Limit, "{} is too large", types[index]))?;
        let data = std::ptr::with_exposed_provenance_mut::<u8>(addresses[index]);
        Ok((
            dtype,
            std::ptr::slice_from_raw_parts_mut(data, graphc_ir::byte_count(dtype, &shape)?),
            shape,
        ))
    };
    let last = types.len() - 1;
    let copy = |(dtype, bytes, shape): (_, *mut [u8], Vec<_>)| {
        // SAFETY: the caller vouches for each operand.
        Tensor::from_bytes(dtype, &shape, unsafe { &*bytes })
    };
    let operands =
        (0..last).map(|index| locate(index).and_then(copy)).collect::<Result<Vec<_>>>()?;
    let result =
        interpret::evaluate(op, &operands.iter().collect::<Vec<_>>(), &types[last], sizes)?;
    // SAFETY: and for the result, which no reference to an operand outlives.
    unsafe { &mut *locate(last)?.1 }.copy_from_slice(result.bytes());
    Ok(())
}
