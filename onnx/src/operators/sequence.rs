//! Sequences and optional values. They exist only while importing, so they can't be a model's
//! inputs or outputs.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    axis_in, cut, extent_of, known_integer, remove_axis, single, stack, trips,
};
use graphc_ir::{DType, Dim, Result, Value, bail, ensure};
use itertools::Itertools;

use crate::arguments::axis_of;
use crate::call::{Call, Item};
use crate::operator::{ANY, Operator, items};
use crate::replay::Replay;

pub const OPERATORS: &[Operator] = &[
    items("SequenceEmpty", 0, "dtype", |_, _| sequence(Vec::new())),
    items("SequenceConstruct", ANY, "", |_, call| sequence(call.all_inputs()?)),
    items("SequenceLength", 1, "", length),
    items("SequenceAt", 2, "", at),
    items("SequenceInsert", 3, "", insert),
    items("SequenceErase", 2, "", erase),
    items("SequenceMap", ANY, "body", map),
    items("SplitToSequence", 2, "axis keepdims", split),
    items("ConcatFromSequence", 1, "axis new_axis", concat),
    items("Optional", 1, "type", |_, call| Ok(vec![first(call).clone()])),
    items("OptionalHasElement", 1, "", has_element),
    items("OptionalGetElement", 1, "", element),
];

fn first<'a>(call: &Call<'a>) -> &'a Item {
    call.items.first().unwrap_or(&Item::Nothing)
}

/// The elements of input 0.
fn elements<'a>(call: &Call<'a>) -> Result<&'a [Value]> {
    let Item::Sequence(elements) = first(call) else { bail!(Invalid, "it needs a sequence") };
    Ok(elements)
}

fn sequence(elements: Vec<Value>) -> Result<Vec<Item>> {
    Ok(vec![Item::Sequence(elements.into())])
}

fn tensor(value: Result<Value>) -> Result<Vec<Item>> {
    Ok(vec![Item::Tensor(value?)])
}

/// The place that an input names, or else the last. There are `spare` places after the elements.
fn place(b: &mut Tracer, call: &Call, input: usize, spare: i64) -> Result<usize> {
    let length = elements(call)?.len() as i64;
    let given = call.optional(input).map_or(Ok(length + spare - 1), |at| known_integer(b, at))?;
    let at = if given < 0 { given + length } else { given };
    ensure!((0..length + spare).contains(&at), Invalid, "index {given} is out of its sequence");
    Ok(at as usize)
}

fn length(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    tensor(replay.tracer.extent(&elements(call)?.len().into(), DType::I64))
}

fn at(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    Ok(vec![Item::Tensor(elements(call)?[place(replay.tracer, call, 1, 0)?])])
}

fn insert(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    let mut elements = elements(call)?.to_vec();
    trips(replay.tracer, &elements.len().into())?;
    elements.insert(place(replay.tracer, call, 2, 1)?, call.input(1)?);
    sequence(elements)
}

fn erase(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    let mut elements = elements(call)?.to_vec();
    elements.remove(place(replay.tracer, call, 1, 0)?);
    sequence(elements)
}

fn map(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    let mut results = vec![Vec::new(); call.node.outputs.len()];
    for index in 0..elements(call)?.len() {
        let input = |item: &Item| match item {
            Item::Sequence(all) => all.get(index).map_or(Item::Nothing, |&x| Item::Tensor(x)),
            other => other.clone(),
        };
        let outputs =
            replay.block(call.require("body")?, call.items.iter().map(input).collect())?;
        for (list, output) in results.iter_mut().zip(outputs) {
            list.push(output.tensor()?);
        }
    }
    Ok(results.into_iter().map(|list| Item::Sequence(list.into())).collect())
}

fn split(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    let (b, x) = (&mut *replay.tracer, call.input(0)?);
    let axis = axis_of(b, call, x, 0)?;
    let extent = extent_of(b, x, axis as i64)?;
    let sizes = match call.optional(1) {
        Some(sizes) if b.rank(sizes) > 0 => b.integers(sizes)?,
        size => {
            let size = size.map_or(Ok(Dim::ONE), |size| single(b.integers(size)?))?;
            let count = b.extents().divide(&(&extent + &size - 1), &size)?;
            let count = trips(b, &count)?;
            let last = extent - &size * (Dim::from(count) - 1);
            std::iter::repeat_n(size, count.saturating_sub(1)).chain([last]).take(count).collect()
        }
    };
    let pieces = cut(b, x, axis, &sizes)?;
    if call.optional(1).is_some() || call.get_or("keepdims", true)? {
        return sequence(pieces);
    }
    sequence(pieces.into_iter().map(|piece| remove_axis(b, piece, axis)).try_collect()?)
}

fn concat(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    let (b, parts, is_new) = (&mut *replay.tracer, elements(call)?, call.flag("new_axis")?);
    ensure!(!parts.is_empty(), Invalid, "its sequence is empty");
    let axis = axis_in(call.require("axis")?, b.rank(parts[0]) + usize::from(is_new))?;
    tensor(if is_new { stack(b, parts, axis) } else { b.concat(parts, axis) })
}

fn has_element(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    let is_there = !matches!(first(call), Item::Nothing);
    tensor(replay.tracer.scalar(DType::Bool, is_there.into()))
}

fn element(_: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    ensure!(!matches!(first(call), Item::Nothing), Invalid, "its input is empty");
    Ok(call.items.to_vec())
}
