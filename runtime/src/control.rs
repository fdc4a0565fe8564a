//! Running loops and branches.

use graphc_ir::{
    Control, DType, Dim, Flow, Result, Sizes, byte_count, check_cancelled, error, uneven_trips,
};
use graphc_plan::Operand;

use crate::executable::address_of;
use crate::{Executable, Memory, Pool, Workspace, check_memory};

/// The memory of one loop or branch. It keeps the results until later steps have copied them.
#[derive(Debug, Default)]
pub(crate) struct Activation {
    workspace: Workspace,
    /// The body's symbols, and the address and shape of each of its inputs.
    sizes: Sizes,
    inputs: Vec<usize>,
    shapes: Vec<Vec<usize>>,
    results: Vec<Held>,
    /// The shape of what a trip has just given.
    latest: Vec<usize>,
}

/// A tensor at the start of some memory.
#[derive(Debug, Default)]
struct Held {
    memory: Memory,
    shape: Vec<usize>,
    bytes: usize,
}

impl Activation {
    pub fn result(&self, position: usize) -> &[u8] {
        let Held { memory, bytes, .. } = &self.results[position];
        &memory.bytes()[..*bytes]
    }

    pub fn trim(&mut self) {
        self.workspace.trim();
        self.results.iter_mut().for_each(|held| held.memory.trim());
    }

    /// Runs `control`, sets its symbols in `outer`, and returns its own value. Each result then has
    /// its declared type.
    ///
    /// # Safety
    ///
    /// Each address must point to a dense tensor of its operand's type at the sizes `outer`, and
    /// those must have the element types that `control` takes.
    pub unsafe fn run(
        &mut self,
        control: &Control<Executable>,
        (operands, addresses): (&[Operand], &[usize]),
        outer: &mut Sizes,
        pool: &Pool,
    ) -> Result<i64> {
        control.enter(outer, &mut self.sizes)?;
        // A loop's index takes the place of its count, and a branch's condition has none.
        let first = usize::from(control.flow == Flow::If);
        self.inputs.clear();
        self.inputs.extend(&addresses[first..operands.len()]);
        self.shapes.resize_with(self.shapes.len().max(operands.len()), Vec::new);
        for (shape, operand) in self.shapes.iter_mut().zip(&operands[first..]) {
            evaluate(operand.axes.iter().map(|axis| &axis.extent), outer, shape)?;
        }
        self.results.resize_with(self.results.len().max(control.results.len()), Held::default);

        let leading = std::ptr::with_exposed_provenance::<u8>(addresses[0]);
        // SAFETY: the caller vouches for the operands, and `bind` checks their shapes.
        let value = unsafe {
            match control.flow {
                Flow::If => {
                    let taken = usize::from(leading.read() == 0);
                    let body = &control.bodies[taken];
                    self.bind(control, body)?;
                    body.run(&mut self.workspace, &self.sizes, (&self.inputs, &[]), pool, None)?;
                    (0..control.results.len()).try_for_each(|at| self.take(body, at, true))?;
                    taken as i64
                }
                Flow::Loop { carried, is_while } => {
                    self.start(control, carried, outer)?;
                    self.repeat(control, leading.cast::<i64>().read(), (carried, is_while), pool)?
                }
            }
        };
        control.bind_results(self.results.iter().map(|held| &held.shape[..]), outer)?;
        Ok(value)
    }

    /// Sets the symbols of `body` that its inputs' shapes give, and checks those shapes.
    fn bind(&mut self, control: &Control<Executable>, body: &Executable) -> Result<()> {
        let types = body.plan().inputs.iter().map(|(_, ty)| ty);
        control.bind_inputs(types, self.shapes.iter().map(Vec::as_slice), &mut self.sizes)
    }

    /// Makes the results those of no trip.
    ///
    /// # Safety
    ///
    /// The inputs must be as for [`run`](Self::run).
    unsafe fn start(
        &mut self,
        control: &Control<Executable>,
        carried: usize,
        outer: &Sizes,
    ) -> Result<()> {
        for (position, (held, ty)) in self.results.iter_mut().zip(&control.results).enumerate() {
            held.shape.clear();
            if position >= carried {
                held.shape.extend(control.empty_collection(ty, outer));
                held.bytes = 0;
                continue;
            }
            held.shape.extend(&self.shapes[1 + position]);
            held.bytes = byte_count(ty.dtype, &held.shape)?;
            let target = held.memory.reserved(held.bytes)?;
            if held.bytes > 0 {
                let source = std::ptr::with_exposed_provenance(self.inputs[1 + position]);
                // SAFETY: the operand has this many bytes, in other memory than the activation's.
                target.copy_from_slice(unsafe { std::slice::from_raw_parts(source, held.bytes) });
            }
        }
        Ok(())
    }

    /// Makes up to `count` trips, and returns their number.
    ///
    /// # Safety
    ///
    /// The inputs must be as for [`run`](Self::run).
    unsafe fn repeat(
        &mut self,
        control: &Control<Executable>,
        count: i64,
        (carried, is_while): (usize, bool),
        pool: &Pool,
    ) -> Result<i64> {
        let (body, results) = (&control.bodies[0], control.results.len());
        let mut has_new_shapes = true;
        for trip in 0..count {
            check_cancelled()?;
            self.inputs[0] = std::ptr::from_ref(&trip).expose_provenance();
            for (input, held) in self.inputs[1..].iter_mut().zip(&mut self.results[..carried]) {
                *input = address_of(&mut held.memory);
            }
            if has_new_shapes {
                self.bind(control, body)?;
            }
            // SAFETY: `bind` has checked the shapes, and the body writes only to its workspace.
            unsafe { body.run(&mut self.workspace, &self.sizes, (&self.inputs, &[]), pool, None)? };

            // The shapes that a body gives change only if its symbols do.
            let may_differ = has_new_shapes || !body.plan().extents.run_time().is_empty();
            has_new_shapes = false;
            for position in 0..carried {
                self.take(body, position, may_differ)?;
                let (shape, held) = (&mut self.shapes[1 + position], &self.results[position]);
                if may_differ && *shape != held.shape {
                    shape.clone_from(&held.shape);
                    has_new_shapes = true;
                }
            }
            (carried..results).try_for_each(|position| self.collect(body, position, may_differ))?;
            if is_while && self.workspace.output(results)[0] == 0 {
                return Ok(trip + 1);
            }
        }
        Ok(count.max(0))
    }

    /// Makes an output of `body` the result at the same position, by trading their memory.
    fn take(&mut self, body: &Executable, position: usize, is_new_shape: bool) -> Result<()> {
        let (held, ty) = (&mut self.results[position], &body.plan().outputs[position].1);
        std::mem::swap(&mut held.memory, &mut self.workspace.late[position].0);
        if is_new_shape {
            evaluate(&ty.shape, self.workspace.sizes(), &mut held.shape)?;
            held.bytes = byte_count(ty.dtype, &held.shape)?;
        }
        Ok(())
    }

    /// Appends an output of `body` to the result at the same position.
    fn collect(&mut self, body: &Executable, position: usize, is_new_shape: bool) -> Result<()> {
        let (held, ty) = (&mut self.results[position], &body.plan().outputs[position].1);
        if is_new_shape {
            evaluate(&ty.shape, self.workspace.sizes(), &mut self.latest)?;
            if held.shape[0] == 0 {
                held.shape[1..].copy_from_slice(&self.latest);
            } else if held.shape[1..] != self.latest {
                return Err(uneven_trips(&held.shape[1..], &self.latest));
            }
        }
        let row = &self.workspace.output(position)[..row_bytes(ty.dtype, &held.shape[1..])];
        let end = held.bytes + row.len();
        check_memory(end as u128, body.policy.memory_limit)?;
        let old = held.memory.reserve_anew(end)?;
        let target = held.memory.bytes_mut();
        old.iter().for_each(|old| target[..held.bytes].copy_from_slice(&old.bytes()[..held.bytes]));
        target[held.bytes..end].copy_from_slice(row);
        (held.bytes, held.shape[0]) = (end, held.shape[0] + 1);
        Ok(())
    }
}

/// The size of a tensor that exists, and so has no overflow to fear.
fn row_bytes(dtype: DType, shape: &[usize]) -> usize {
    shape.iter().fold(dtype.size(), |bytes, &extent| bytes.saturating_mul(extent))
}

fn evaluate<'a>(
    dims: impl IntoIterator<Item = &'a Dim>,
    sizes: &Sizes,
    shape: &mut Vec<usize>,
) -> Result<()> {
    shape.clear();
    for dim in dims {
        let extent = dim.evaluate(sizes).and_then(|extent| usize::try_from(extent).ok());
        shape.push(extent.ok_or_else(|| error!(Limit, "the size {dim} is too large"))?);
    }
    Ok(())
}
