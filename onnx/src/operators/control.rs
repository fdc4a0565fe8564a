//! Branches and loops. A graph has no control flow, so branches are chosen and loops unrolled.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    axis_in, extent_of, filled, known_integer, pick, single, stack, stack_steps, trips,
};
use graphc_ir::{DType, Dim, Result, Value, bail, ensure};
use itertools::Itertools;

use crate::call::{Call, Item};
use crate::operator::{ANY, Operator, items};
use crate::program::Body;
use crate::replay::Replay;

/// Also passes on the outputs of an inlined function.
const IDENTITY: Operator = items("Identity", 1, "", |_, call| Ok(call.items.to_vec()));

const SCAN: &str = "body directions num_scan_inputs scan_input_axes scan_input_directions \
                    scan_output_axes scan_output_directions";

pub const OPERATORS: &[Operator] = &[
    IDENTITY,
    items("If", 1, "then_branch else_branch", branch).note("Each branch taken is compiled once."),
    items("Loop", ANY, "body", repeat)
        .note("Unrolled. Refused if data that the body computes decides when it ends."),
    items("Scan", ANY, SCAN, scan).note("Unrolled. In opset 8, without `sequence_lens`."),
];

fn branch(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    let holds = known_integer(replay.tracer, call.input(0)?)? != 0;
    replay.block(call.require(if holds { "then_branch" } else { "else_branch" })?, Vec::new())
}

/// The state of a loop that is being unrolled.
struct Unrolling<'a> {
    body: &'a Body,
    carried: Vec<Item>,
    /// For each of the body's outputs after the carried ones, its value in each trip.
    collected: Vec<Vec<Value>>,
    trips: usize,
}

impl<'a> Unrolling<'a> {
    fn new(body: &'a Body, carried: Vec<Item>) -> Result<Self> {
        let Some(count) = body.outputs.len().checked_sub(carried.len()) else {
            bail!(Invalid, "its body has too few outputs")
        };
        Ok(Self { body, carried, collected: vec![Vec::new(); count], trips: 0 })
    }

    /// Builds the body on `before`, the carried values and `after`.
    fn trip(&mut self, replay: &mut Replay, before: &[Value], after: &[Value]) -> Result<()> {
        let tensors = |values: &[Value]| values.iter().copied().map(Item::Tensor).collect_vec();
        let inputs = [tensors(before), self.carried.clone(), tensors(after)].concat();
        let mut outputs = replay.block(self.body, inputs)?;
        for (list, output) in self.collected.iter_mut().zip(outputs.split_off(self.carried.len())) {
            list.push(output.tensor()?);
        }
        (self.carried, self.trips) = (outputs, self.trips + 1);
        Ok(())
    }

    /// With no trip, the body is still built once, to learn the types of what it would collect.
    fn rehearse(&mut self, replay: &mut Replay, before: &[Value], after: &[Value]) -> Result<()> {
        if self.trips == 0 && !self.collected.is_empty() {
            let carried = self.carried.clone();
            self.trip(replay, before, after)?;
            (self.carried, self.trips) = (carried, 0);
        }
        Ok(())
    }

    /// The carried values, then each collection along its axis, backwards if its direction is 1.
    fn finish(mut self, b: &mut Tracer, axes: &[i64], directions: &[i64]) -> Result<Vec<Item>> {
        for (index, mut list) in self.collected.into_iter().enumerate() {
            if directions.get(index) == Some(&1) {
                list.reverse();
            }
            let axis = axis_in(axes.get(index).copied().unwrap_or(0), b.rank(list[0]) + 1)?;
            self.carried.push(Item::Tensor(stack_steps(b, &list, axis, self.trips)?));
        }
        Ok(self.carried)
    }
}

fn repeat(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    let b = &mut *replay.tracer;
    let count = call.optional(0).map(|count| single(b.integers(count)?)).transpose()?;
    let condition = call.optional(1).map(|condition| known_integer(b, condition)).transpose()?;
    ensure!(count.is_some() || condition.is_some(), Invalid, "it never ends");
    let (mut goes_on, yes) = (condition != Some(0), b.scalar(DType::Bool, 1.0)?);

    // The body sees its condition as the first of the carried values.
    let carried = [&[Item::Tensor(yes)], call.items.get(2..).unwrap_or_default()].concat();
    let mut state = Unrolling::new(call.require("body")?, carried)?;
    loop {
        let (b, done) = (&mut *replay.tracer, Dim::from(state.trips));
        let number = b.extent(&done, DType::I64)?;
        if !goes_on || count.as_ref().is_some_and(|count| b.extents().at_most(count, &done)) {
            state.rehearse(replay, &[number], &[])?;
            return Ok(state.finish(replay.tracer, &[], &[])?.split_off(1));
        }
        trips(b, &(done + 1))?;
        state.trip(replay, &[number], &[])?;
        let next = std::mem::replace(&mut state.carried[0], Item::Tensor(yes)).tensor()?;
        if condition.is_some() {
            let is_known = !replay.tracer.depends_on_data(next);
            ensure!(is_known, Unsupported, "the number of its trips depends on data");
            goes_on = known_integer(replay.tracer, next)? != 0;
        }
    }
}

fn scan(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    if call.opset() >= 9 {
        return scan_once(replay, call, &call.all_inputs()?);
    }
    // In opset 8 every tensor has a leading batch axis.
    call.refuse_input(0, "sequence_lens")?;
    let batch = extent_of(replay.tracer, call.input(1)?, 0)?;
    let mut results: Vec<Vec<Value>> = Vec::new();
    for entry in 0..trips(replay.tracer, &batch)? {
        let inputs = (1..call.items.len()).map(|i| pick(replay.tracer, call.input(i)?, 0, entry));
        let inputs: Vec<_> = inputs.try_collect()?;
        let outputs = scan_once(replay, call, &inputs)?;
        results.resize(outputs.len(), Vec::new());
        for (list, output) in results.iter_mut().zip(outputs) {
            list.push(output.tensor()?);
        }
    }
    results.iter().map(|list| stack(replay.tracer, list, 0).map(Item::Tensor)).collect()
}

fn scan_once(replay: &mut Replay, call: &Call, inputs: &[Value]) -> Result<Vec<Item>> {
    let list = |name| call.get_or::<&[i64]>(name, &[]);
    let count: usize = call.require("num_scan_inputs")?;
    ensure!((1..=inputs.len()).contains(&count), Invalid, "num_scan_inputs is out of range");
    let (carried, scanned) = inputs.split_at(inputs.len() - count);
    let directions = list(if call.opset() < 9 { "directions" } else { "scan_input_directions" })?;

    let (b, mut sequences, mut lengths) = (&mut *replay.tracer, Vec::new(), Vec::new());
    for (index, &x) in scanned.iter().enumerate() {
        let axis = axis_in(list("scan_input_axes")?.get(index).copied().unwrap_or(0), b.rank(x))?;
        lengths.push(trips(b, &extent_of(b, x, axis as i64)?)?);
        sequences.push((x, axis, directions.get(index) == Some(&1)));
    }
    ensure!(lengths.iter().all_equal(), Invalid, "its sequences differ in length");
    let length = lengths[0];

    let carried = carried.iter().copied().map(Item::Tensor).collect();
    let mut state = Unrolling::new(call.require("body")?, carried)?;
    for step in 0..length.max(1) {
        let b = &mut *replay.tracer;
        let element = |&(x, axis, is_reversed): &(Value, usize, bool)| {
            if length > 0 {
                return pick(b, x, axis, if is_reversed { length - 1 - step } else { step });
            }
            let mut shape = b.shape(x);
            shape.remove(axis);
            filled(b, b.dtype(x), 0.0, &shape)
        };
        let elements: Vec<_> = sequences.iter().map(element).try_collect()?;
        match length {
            0 => state.rehearse(replay, &[], &elements)?,
            _ => state.trip(replay, &[], &elements)?,
        }
    }
    state.finish(replay.tracer, list("scan_output_axes")?, list("scan_output_directions")?)
}
