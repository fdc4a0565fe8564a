//! Gives each value of a group a place, in memory or in a temporary, and so makes its program.

use std::collections::HashMap;

use graphc_ir::{DType, Dim, Function, Result, Value};
use graphc_plan::machine::{Isa, Routine};
use graphc_plan::{Call, Operand, Place, Program, Temporary, View};

use crate::Lowering;
use crate::instructions::{Instruction, Source};
use crate::step::Draft;

/// What a program works on, besides its operands.
#[derive(Default)]
pub(crate) struct Ends {
    /// A value that the nest writes before the program runs.
    pub given: Option<Value>,
    /// A value that the nest reads after it.
    pub wanted: Option<Value>,
}

impl Lowering<'_, '_> {
    /// Adds operands for what `instructions` take from outside `members`, and for what is needed
    /// there. A result goes to its home if the nest `accepts` that.
    pub(crate) fn bind_all(
        &mut self,
        draft: &mut Draft,
        instructions: &[Instruction],
        members: &[Value],
        domain: &[Dim],
        accepts: impl Fn(&View) -> bool,
    ) -> Result<()> {
        for value in instructions.iter().flat_map(Instruction::values_read) {
            if !members.contains(&value) {
                self.bind(draft, value, domain)?;
            }
        }
        let graph = self.graph;
        for &value in members.iter().filter(|value| !self.fusion.masks.contains(value)) {
            if graph.is_output(value) || graph.users(value).any(|user| !members.contains(&user)) {
                let view = self.destination(value, &accepts);
                draft.write_result(value, view, domain);
            }
        }
        Ok(())
    }

    /// The program, and the place of the value that `ends` names. The draft's axes are final.
    pub(crate) fn assemble(
        &self,
        instructions: Vec<Instruction>,
        draft: &Draft,
        domain: &[Dim],
        ends: Ends,
    ) -> Result<(Program, Option<Place>)> {
        let mut last_reads = HashMap::new();
        for (index, instruction) in instructions.iter().enumerate() {
            last_reads.extend(instruction.values_read().map(|value| (value, index)));
        }
        last_reads.extend(ends.wanted.map(|value| (value, usize::MAX)));
        let mut assembler = Assembler {
            lowering: self,
            operands: &draft.operands,
            domain,
            places: draft
                .bound
                .iter()
                .map(|(&value, &operand)| (value, Place::Operand(operand)))
                .collect(),
            last_reads,
            free: Vec::new(),
            program: Program::default(),
        };

        let given = ends.given.map(|value| match assembler.places.get(&value) {
            Some(&place) => place,
            None => assembler.temporary_for(value),
        });
        for (index, instruction) in instructions.into_iter().enumerate() {
            assembler.call(index, instruction)?;
        }
        let wanted = ends.wanted.map(|value| assembler.input(value, false)).transpose()?;
        Ok((assembler.program, given.or(wanted)))
    }
}

/// Whether a function takes several times as long as an addition.
pub(crate) fn is_costly(function: Function) -> bool {
    use Function::*;
    matches!(
        function,
        Exp | Log | Sin | Cos | Erf | Tanh | Sigmoid | Gelu | GeluTanh | Silu | SiluMul | Pow
    )
}

/// A rough cost of running `program` on one element, as [`Cost`](graphc_plan::Cost) counts.
pub(crate) fn effort_per_element(program: &Program) -> i64 {
    let effort = |call: &Call| {
        let vector = match call.kernel.routine {
            Routine::Map { function, .. } if is_costly(function) => 64,
            Routine::Softmax | Routine::AddQuantized { .. } | Routine::QuantizeRows => 64,
            Routine::Norm { .. } | Routine::Rotary => 40,
            Routine::Window { .. } => 8 * i64::from(call.parameters[0]),
            Routine::Sort { .. } => 1024,
            Routine::Lookup => 10,
            _ => 20,
        };
        let is_scalar = call.kernel.isa == Isa::Reference;
        if call.is_column {
            0
        } else if is_scalar {
            6 * vector
        } else {
            vector
        }
    };
    program.calls.iter().map(effort).sum()
}

struct Assembler<'a, 'b, 'c> {
    lowering: &'a Lowering<'b, 'c>,
    operands: &'a [Operand],
    domain: &'a [Dim],
    places: HashMap<Value, Place>,
    last_reads: HashMap<Value, usize>,
    free: Vec<usize>,
    program: Program,
}

impl Assembler<'_, '_, '_> {
    /// Whether `value` has one element for each row of the domain, whose rows are longer.
    fn is_column(&self, value: Value) -> bool {
        self.lowering.graph.shape(value).last() != self.domain.last()
    }

    fn temporary(&mut self, wanted: Temporary) -> Place {
        let temporaries = &mut self.program.temporaries;
        Place::Temporary(match self.free.iter().rposition(|&index| temporaries[index] == wanted) {
            Some(at) => self.free.remove(at),
            None => {
                temporaries.push(wanted);
                temporaries.len() - 1
            }
        })
    }

    fn temporary_for(&mut self, value: Value) -> Place {
        let dtype = self.lowering.graph[value].ty.dtype;
        let place = self.temporary(Temporary { dtype, is_column: self.is_column(value) });
        self.places.insert(value, place);
        place
    }

    fn release(&mut self, place: Place) {
        if let Place::Temporary(index) = place
            && !self.free.contains(&index)
        {
            self.free.push(index);
        }
    }

    /// Whether a kernel can take `place` as it is. A map also takes one element per row.
    fn suits(&self, place: Place, allows_repeats: bool) -> bool {
        match place {
            Place::Operand(operand) => (self.operands[operand].axes.last())
                .is_none_or(|axis| axis.is_adjacent() || (allows_repeats && axis.stride == 0)),
            Place::Temporary(index) => allows_repeats || !self.program.temporaries[index].is_column,
            Place::Taps(_) | Place::Table(_) => true,
        }
    }

    fn copy(&mut self, dtype: DType, from: Place, to: Place) -> Result<()> {
        let kernel = self.lowering.kernel(Routine::Copy { size: dtype.size() })?;
        self.program.calls.push(Call::new(kernel, vec![Some(from)], vec![Some(to)]));
        Ok(())
    }

    /// Where a kernel can read `value`: in a temporary, if its own strides don't suit.
    fn input(&mut self, value: Value, allows_repeats: bool) -> Result<Place> {
        let place = self.places[&value];
        if self.suits(place, allows_repeats) {
            return Ok(place);
        }
        let dtype = self.lowering.graph[value].ty.dtype;
        let copy = self.temporary(Temporary { dtype, is_column: false });
        self.copy(dtype, place, copy)?;
        self.places.insert(value, copy);
        Ok(copy)
    }

    fn call(&mut self, index: usize, instruction: Instruction) -> Result<()> {
        let is_map = instruction.routine.is_elementwise();
        let is_across = matches!(instruction.routine, Routine::ReduceAcross { .. });
        let mut inputs = Vec::new();
        for &source in &instruction.inputs {
            inputs.push(match source {
                Source::Absent => None,
                Source::Value(value) if is_across => Some(self.places[&value]),
                Source::Value(value) => Some(self.input(value, is_map)?),
                Source::Place(place) => Some(place),
            });
        }
        let dying = instruction.values_read().filter(|value| self.last_reads[value] == index);
        let mut spent: Vec<_> = dying.map(|value| self.places[&value]).collect();
        if is_map {
            spent.drain(..).for_each(|place| self.release(place));
        }

        let (mut outputs, mut stores) = (Vec::new(), Vec::new());
        for (slot, &output) in instruction.outputs.iter().enumerate() {
            let Some(value) = output else {
                let unwanted =
                    required_output(instruction.routine, slot).map(|kind| self.temporary(kind));
                spent.extend(unwanted);
                outputs.push(unwanted);
                continue;
            };
            let takes_any =
                matches!(instruction.routine, Routine::Copy { .. }) || self.is_column(value);
            let place = match self.places.get(&value).copied() {
                Some(place) if takes_any || self.suits(place, false) => place,
                strided => {
                    stores.extend(strided.map(|place| (value, place)));
                    self.temporary_for(value)
                }
            };
            spent.extend((!self.last_reads.contains_key(&value)).then_some(place));
            outputs.push(Some(place));
        }

        let is_column = is_map && instruction.outputs[0].is_some_and(|value| self.is_column(value));
        let Instruction { routine, parameters, indexed, .. } = instruction;
        let kernel = self.lowering.kernel(routine)?;
        self.program.calls.push(Call { kernel, inputs, outputs, parameters, is_column, indexed });
        for (value, place) in stores {
            self.copy(self.lowering.graph[value].ty.dtype, self.places[&value], place)?;
        }
        spent.into_iter().for_each(|place| self.release(place));
        Ok(())
    }
}

/// The kind of an output that a kernel writes even if nothing wants it.
fn required_output(routine: Routine, slot: usize) -> Option<Temporary> {
    let (dtype, is_column) = match (routine, slot) {
        (Routine::Norm { .. }, 0) => (DType::F32, false),
        (Routine::QuantizeRows, 0) => (DType::U8, false),
        (Routine::QuantizeRows, 1) => (DType::F32, true),
        _ => return None,
    };
    Some(Temporary { dtype, is_column })
}
