//! Register allocation for blocks: each value of a program is in an operand or in a temporary.

use std::collections::{BTreeMap, HashMap};

use graphc_ir::{DType, Dim, Graph, Result, Value};
use graphc_plan::machine::{Argument, Contents, Formal, Routine, Scalars, Target};
use graphc_plan::{KernelCall, Operand, Place, Program, Temporary};

use crate::bufferise::{BoundCall, StepBuilder};

/// What a program works on, besides its operands.
#[derive(Default)]
pub(super) struct Ends {
    /// A value that the nest writes before the program runs.
    pub given: Option<Value>,
    /// A value that the nest reads after it.
    pub wanted: Option<Value>,
}

/// The program of a step whose axes are final, and the place of the value that `ends` names.
pub(super) fn assemble(
    graph: &Graph,
    step: &mut StepBuilder,
    ends: Ends,
    target: &Target,
) -> Result<(Program, Option<Place>)> {
    let mut last_reads = HashMap::new();
    for (index, call) in step.calls.iter().enumerate() {
        last_reads.extend(call.instruction.values_read().map(|value| (value, index)));
    }
    last_reads.extend(ends.wanted.map(|value| (value, usize::MAX)));
    let mut assembler = Assembler {
        graph,
        target,
        operands: &step.operands,
        domain: &step.domain,
        places: step.bound.iter().map(|(&value, &at)| (value, Place::Operand(at))).collect(),
        last_reads,
        free: Vec::new(),
        program: Program::default(),
    };

    let given = ends.given.map(|value| match assembler.places.get(&value) {
        Some(&place) => place,
        None => assembler.temporary_for(value),
    });
    for (index, call) in step.calls.drain(..).enumerate() {
        assembler.call(index, call)?;
    }
    let wanted = ends.wanted.map(|value| assembler.input(value, false)).transpose()?;
    Ok((assembler.program, given.or(wanted)))
}

struct Assembler<'a> {
    graph: &'a Graph,
    target: &'a Target,
    operands: &'a [Operand],
    domain: &'a [Dim],
    places: HashMap<Value, Place>,
    last_reads: HashMap<Value, usize>,
    free: Vec<usize>,
    program: Program,
}

impl Assembler<'_> {
    /// Whether `value` has one element for each row of the domain, whose rows are longer.
    fn is_column(&self, value: Value) -> bool {
        self.graph.shape(value).last() != self.domain.last()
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
        let dtype = self.graph[value].ty.dtype;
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
            Place::Taps(_) | Place::Table(_) | Place::Extents(_) | Place::Scratch => true,
        }
    }

    fn copy(&mut self, value: Value, from: Place, to: Place) -> Result<()> {
        self.program.calls.push(KernelCall {
            kernel: self
                .target
                .kernel(Routine::Copy { size: self.graph[value].ty.dtype.size() })?,
            blocks: BTreeMap::from([(Argument::X, from), (Argument::Y, to)]),
            scalars: Scalars::None,
            is_column: false,
            indexed: None,
        });
        Ok(())
    }

    /// Where a kernel can read `value`: in a temporary, if its own strides don't suit.
    fn input(&mut self, value: Value, allows_repeats: bool) -> Result<Place> {
        let place = self.places[&value];
        if self.suits(place, allows_repeats) {
            return Ok(place);
        }
        let copy =
            self.temporary(Temporary { dtype: self.graph[value].ty.dtype, is_column: false });
        self.copy(value, place, copy)?;
        self.places.insert(value, copy);
        Ok(copy)
    }

    fn call(&mut self, index: usize, call: BoundCall) -> Result<()> {
        let BoundCall { instruction, places: mut blocks, indexed } = call;
        let (routine, is_map) = (instruction.routine, instruction.routine.is_elementwise());
        for (&argument, &value) in instruction.values.range(..Argument::Y) {
            let is_across = matches!(routine, Routine::ReduceAcross { .. });
            let place = if is_across { self.places[&value] } else { self.input(value, is_map)? };
            blocks.insert(argument, place);
        }
        let dying = instruction.values_read().filter(|value| self.last_reads[value] == index);
        let mut spent: Vec<_> = dying.map(|value| self.places[&value]).collect();
        if is_map {
            spent.drain(..).for_each(|place| self.release(place));
        }

        let mut stores = Vec::new();
        for formal in routine.signature().into_iter().filter(|it| it.argument.is_output()) {
            let Some(&value) = instruction.values.get(&formal.argument) else {
                if !formal.is_optional && !blocks.contains_key(&formal.argument) {
                    let unwanted = self.temporary(unwanted_output(formal));
                    spent.push(unwanted);
                    blocks.insert(formal.argument, unwanted);
                }
                continue;
            };
            let takes_any = matches!(routine, Routine::Copy { .. }) || self.is_column(value);
            let place = match self.places.get(&value).copied() {
                Some(place) if takes_any || self.suits(place, false) => place,
                strided => {
                    stores.extend(strided.map(|place| (value, place)));
                    self.temporary_for(value)
                }
            };
            spent.extend((!self.last_reads.contains_key(&value)).then_some(place));
            blocks.insert(formal.argument, place);
        }

        let is_column = is_map && instruction.result().is_some_and(|value| self.is_column(value));
        let (kernel, scalars) = (self.target.kernel(routine)?, instruction.scalars);
        self.program.calls.push(KernelCall { kernel, blocks, scalars, is_column, indexed });
        for (value, place) in stores {
            self.copy(value, self.places[&value], place)?;
        }
        spent.into_iter().for_each(|place| self.release(place));
        Ok(())
    }
}

/// A temporary for an output that a kernel writes even though nothing wants it.
fn unwanted_output(Formal { argument, contents, .. }: Formal) -> Temporary {
    let dtype = if let Contents::Elements(dtype) = contents { dtype } else { DType::U8 };
    Temporary { dtype, is_column: argument == Argument::RowFactor }
}
