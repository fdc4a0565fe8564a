//! Branches and loops. Each is an op, unless its body can't be a graph of its own: a branch is then
//! chosen and a loop unrolled, with a graph break wherever data decides.

use graphc_frontend::emit::{
    axis_in, extent_of, filled, gather, known_integer, pick, reverse, single, stack, stack_steps,
    trips,
};
use graphc_frontend::formula::{compute, of};
use graphc_frontend::{Tracer, Trip};
use graphc_heuristics::tuning::loops::LARGEST_EAGER_BRANCH;
use graphc_ir::{DType, Dim, Result, Value, bail, ensure};
use itertools::Itertools;

use crate::call::{Call, Item};
use crate::operator::{ANY, Operator, items};
use crate::program::{Node, Slot, Subgraph};
use crate::replay::Replay;

/// Also passes on the outputs of an inlined function.
const IDENTITY: Operator = items("Identity", 1, "", |_, call| Ok(call.items.to_vec()));

const SCAN: &str = "body directions num_scan_inputs scan_input_axes scan_input_directions \
                    scan_output_axes scan_output_directions";

pub const OPERATORS: &[Operator] = &[
    IDENTITY,
    items("If", 1, "then_branch else_branch", branch),
    items("Loop", ANY, "body", repeat).note("Unrolled if it changes a sequence."),
    items("Scan", ANY, SCAN, scan).note("In opset 8, without `sequence_lens`."),
];

fn tensors(items: &[Item]) -> Result<Vec<Value>> {
    items.iter().map(Item::tensor).collect()
}

fn as_items(values: impl IntoIterator<Item = Value>) -> Vec<Item> {
    values.into_iter().map(Item::Tensor).collect()
}

fn branch(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    let condition = call.input(0)?;
    let side = |holds| call.require::<&Subgraph>(if holds { "then_branch" } else { "else_branch" });
    let is_large = side(true)?.nodes.len().max(side(false)?.nodes.len()) > LARGEST_EAGER_BRANCH;
    let is_chosen_now =
        replay.tracer.is_decided(condition)? || (is_large && replay.tracer.is_flag(condition));
    if !is_chosen_now {
        let scope = replay.scope();
        let body = |b: &mut Tracer, holds| tensors(&scope.block(b, side(holds)?, Vec::new())?);
        if let Some(results) = replay.tracer.speculate(|b| b.branch(condition, body))? {
            return Ok(as_items(results));
        }
    }
    let holds = known_integer(replay.tracer, condition)? != 0;
    replay.block(side(holds)?, Vec::new())
}

/// What a loop's body takes before and after its carried values, in the trip of an index. With no
/// index, they only need their types.
type Arguments<'a> = &'a dyn Fn(&mut Tracer, Option<Value>) -> Result<[Vec<Value>; 2]>;

/// A Loop or a Scan.
struct Repetition<'a> {
    body: &'a Subgraph,
    /// The most trips, as an i64 of rank 0.
    count: Value,
    arguments: Arguments<'a>,
    /// How many of the body's inputs come before the carried values.
    leading_inputs: usize,
    /// Whether the body's first output is a condition, and if so whether that counts.
    condition: Option<bool>,
    initial: &'a [Item],
}

impl Repetition<'_> {
    /// The last carried values, and then the collected ones, each along a new first axis.
    fn build(&self, replay: &mut Replay) -> Result<Vec<Item>> {
        let outputs = usize::from(self.condition.is_some()) + self.initial.len();
        ensure!(self.body.outputs.len() >= outputs, Invalid, "its body has too few outputs");
        let scope = replay.scope();
        // Converters carry weights and other constants, which the body must see for what they are.
        let changing = (0..self.initial.len()).filter(|&at| !self.is_passed_on(at)).collect_vec();
        let with = |values: &[Value]| {
            let mut all = self.initial.to_vec();
            changing.iter().zip(values).for_each(|(&at, &value)| all[at] = Item::Tensor(value));
            all
        };
        let body = |b: &mut Tracer, index, carried: &[Value]| {
            let inputs = self.inputs(b, Some(index), with(carried))?;
            let (goes_on, carried, collected) = self.split(scope.block(b, self.body, inputs)?)?;
            let carried = changing.iter().map(|&at| carried[at].tensor()).try_collect()?;
            let ignored = changing.iter().positions(|&at| self.is_ignored(at)).collect();
            Ok(Trip { carried, collected, goes_on, ignored })
        };
        let as_op = |b: &mut Tracer| {
            let initial: Vec<_> =
                changing.iter().map(|&at| self.initial[at].tensor()).try_collect()?;
            b.run_loop(self.count, &initial, body)
        };
        match replay.tracer.speculate(as_op)? {
            Some(results) => {
                let (carried, collected) = results.split_at(changing.len());
                Ok([with(carried), as_items(collected.iter().copied())].concat())
            }
            None => self.unrolled(replay),
        }
    }

    /// Whether the body gives a carried value back just as it got it.
    fn is_passed_on(&self, position: usize) -> bool {
        let mut slot: Slot = self.body.outputs[usize::from(self.condition.is_some()) + position];
        for node in self.body.nodes.iter().rev().filter(|node| node.operator.name == "Identity") {
            let at = node.outputs.iter().position(|&output| output == slot);
            slot = at.and_then(|at| node.inputs.get(at).copied()).unwrap_or(slot);
        }
        self.body.inputs.get(self.leading_inputs + position) == Some(&slot)
    }

    /// Whether the body never looks at a carried value.
    fn is_ignored(&self, position: usize) -> bool {
        let reads = self.body.nodes.iter().flat_map(Node::reads).chain(self.body.outputs.clone());
        let slot = self.body.inputs.get(self.leading_inputs + position);
        slot.is_some_and(|slot| !{ reads }.contains(slot))
    }

    fn inputs(
        &self,
        b: &mut Tracer,
        index: Option<Value>,
        carried: Vec<Item>,
    ) -> Result<Vec<Item>> {
        let [before, after] = (self.arguments)(b, index)?.map(as_items);
        Ok([before, carried, after].concat())
    }

    /// The condition, the carried values and the collected ones, among the body's outputs.
    fn split(&self, mut outputs: Vec<Item>) -> Result<(Option<Value>, Vec<Item>, Vec<Value>)> {
        let condition = self.condition.map(|counts| (counts, outputs.remove(0)));
        let goes_on = condition.filter(|&(counts, _)| counts).map(|(_, item)| item.tensor());
        let collected = tensors(&outputs.split_off(self.initial.len()))?;
        Ok((goes_on.transpose()?, outputs, collected))
    }

    fn unrolled(&self, replay: &mut Replay) -> Result<Vec<Item>> {
        let count = single(replay.tracer.integers(self.count)?)?;
        let (mut carried, mut rows) = (self.initial.to_vec(), Vec::new());
        while !replay.tracer.extents().at_most(&count, &rows.len().into()) {
            trips(replay.tracer, &(rows.len() + 1).into())?;
            let index = replay.tracer.extent(&rows.len().into(), DType::I64)?;
            let inputs = self.inputs(replay.tracer, Some(index), carried)?;
            let (goes_on, next, collected) = self.split(replay.block(self.body, inputs)?)?;
            carried = next;
            rows.push(collected);
            if goes_on.map(|goes_on| known_integer(replay.tracer, goes_on)).transpose()? == Some(0)
            {
                break;
            }
        }
        let steps = rows.len();
        let collects =
            self.body.outputs.len() - usize::from(self.condition.is_some()) - carried.len();
        if steps == 0 && collects > 0 {
            // The body is still built once, to learn the types of what it would collect.
            let inputs = self.inputs(replay.tracer, None, carried.clone())?;
            let (.., collected) = self.split(replay.block(self.body, inputs)?)?;
            let b = &mut *replay.tracer;
            rows.push(
                collected
                    .into_iter()
                    .map(|x| filled(b, b.dtype(x), 0.0, &b.shape(x)))
                    .try_collect()?,
            );
        }
        for position in 0..collects {
            let column = rows.iter().map(|row| row[position]).collect_vec();
            carried.push(Item::Tensor(stack_steps(replay.tracer, &column, 0, steps)?));
        }
        Ok(carried)
    }
}

fn repeat(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    let (b, condition) = (&mut *replay.tracer, call.optional(1));
    ensure!(call.optional(0).is_some() || condition.is_some(), Invalid, "it never ends");
    let count = call.optional(0).map_or_else(|| b.extent(&i64::MAX.into(), DType::I64), Ok)?;
    let mut count = b.reshape(count, &[]).and_then(|count| b.cast(count, DType::I64))?;
    if let Some(condition) = condition
        && (!b.is_decided(condition)? || known_integer(b, condition)? == 0)
    {
        let starts = of(b.reshape(condition, &[])?).cast(DType::Bool);
        count = compute(b, starts.select(count, 0.0))?;
    }
    // A body only runs while its condition holds.
    let arguments = |b: &mut Tracer, index: Option<Value>| {
        let index = index.map_or_else(|| b.scalar(DType::I64, 0.0), Ok)?;
        Ok([vec![index, b.scalar(DType::Bool, 1.0)?], Vec::new()])
    };
    let repetition = Repetition {
        body: call.require("body")?,
        count,
        arguments: &arguments,
        leading_inputs: 2,
        condition: Some(condition.is_some()),
        initial: call.items.get(2..).unwrap_or_default(),
    };
    repetition.build(replay)
}

fn scan(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    if call.opset() >= 9 {
        return scan_once(replay, call, &call.all_inputs()?).map(as_items);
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
        results.iter_mut().zip(outputs).for_each(|(list, output)| list.push(output));
    }
    results.iter().map(|list| stack(replay.tracer, list, 0).map(Item::Tensor)).collect()
}

fn scan_once(replay: &mut Replay, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let entry = |name, index: usize| {
        Result::Ok(call.get_or::<&[i64]>(name, &[])?.get(index).copied().unwrap_or(0))
    };
    let count: usize = call.require("num_scan_inputs")?;
    ensure!((1..=inputs.len()).contains(&count), Invalid, "num_scan_inputs is out of range");
    let (carried, scanned) = inputs.split_at(inputs.len() - count);
    let directions = if call.opset() < 9 { "directions" } else { "scan_input_directions" };

    let (b, mut sequences, mut length) = (&mut *replay.tracer, Vec::new(), None::<Dim>);
    for (index, &x) in scanned.iter().enumerate() {
        let x = b.move_axis(x, axis_in(entry("scan_input_axes", index)?, b.rank(x))?, 0)?;
        let own = extent_of(b, x, 0)?;
        if !b.extents().equal(length.get_or_insert(own.clone()), &own) {
            bail!(Invalid, "its sequences differ in length");
        }
        sequences.push(if entry(directions, index)? == 1 { reverse(b, x, 0)? } else { x });
    }
    let arguments = |b: &mut Tracer, index: Option<Value>| {
        let element = |&x: &Value| match index {
            Some(index) => gather(b, x, 0, index),
            None => filled(b, b.dtype(x), 0.0, &b.shape(x)[1..]),
        };
        Ok([Vec::new(), sequences.iter().map(element).try_collect()?])
    };
    let repetition = Repetition {
        body: call.require("body")?,
        count: b.extent(&length.unwrap_or_default(), DType::I64)?,
        arguments: &arguments,
        leading_inputs: 0,
        condition: None,
        initial: &as_items(carried.iter().copied()),
    };
    let (mut results, b) = (tensors(&repetition.build(replay)?)?, &mut *replay.tracer);
    for (index, x) in results[carried.len()..].iter_mut().enumerate() {
        if entry("scan_output_directions", index)? == 1 {
            *x = reverse(b, *x, 0)?;
        }
        *x = b.move_axis(*x, 0, axis_in(entry("scan_output_axes", index)?, b.rank(*x))?)?;
    }
    Ok(results)
}
