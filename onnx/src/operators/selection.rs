//! Operators whose results have as many elements as the data decides. Each is a graph break.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    as_ordered, axis_in, extent_of, filled, flattened, gather, iota, merge_axes, pick, shape_of,
    single, stack, trips,
};
use graphc_frontend::formula::{compute, of};
use graphc_heuristics::tuning::rows::MOST_SPARE_BOXES;
use graphc_ir::Function::IsNan;
use graphc_ir::Reduction::{Max, Sum};
use graphc_ir::{DType, Dim, Op, Result, Span, Value};

use super::indexing::scatter;
use crate::arguments::non_empty;
use crate::call::Call;
use crate::operator::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    one("NonZero", 1, "", non_zero),
    one("Compress", 2, "axis", compress),
    many("Unique", 1, "axis sorted", unique),
    one("NonMaxSuppression", 5, "center_point_box", suppress),
];

/// The sum of a vector of counts, which is at most `most`, as an extent.
fn total(b: &mut Tracer, counts: Value, most: &Dim) -> Result<Dim> {
    let total = b.reduce(Sum, counts, &[0])?;
    let total = b.reshape(total, &[])?;
    b.count(total, b.guess(Some(most)))
}

/// The sum of truths or counts up to each one, itself included, along the last axis.
fn running_count(b: &mut Tracer, mask: Value) -> Result<Value> {
    let ones = b.cast(mask, DType::I64)?;
    b.add(Op::Scan { reduction: Sum, axis: b.rank(mask) - 1 }, &[ones])
}

/// The row-major positions of the elements that are not 0.
fn true_positions(b: &mut Tracer, x: Value) -> Result<Value> {
    let mask = b.cast(x, DType::Bool)?;
    let mask = flattened(b, mask)?;
    let length = extent_of(b, mask, 0)?;
    let is_short = b.extents().at_most(&length, &i32::MAX.into());
    let ones = b.cast(mask, if is_short { DType::I32 } else { DType::I64 })?;
    let count = total(b, ones, &length)?;
    // Bytes are sorted in linear time, and ties keep their order.
    let bytes = as_ordered(b, mask)?;
    let positions = b.add(Op::Sort { axis: 0, descending: true, count: None }, &[bytes])?;
    b.slice_axis(positions, 0, Span::whole(&count))
}

/// The coordinates, along each axis of `shape`, of some row-major positions.
fn unravel(b: &mut Tracer, mut positions: Value, shape: &[Dim]) -> Result<Vec<Value>> {
    let mut coordinates = vec![filled(b, DType::I64, 0.0, &b.shape(positions))?; shape.len()];
    let mut axes = (0..shape.len()).filter(|&axis| shape[axis] != 1);
    let Some(outermost) = axes.next() else { return Ok(coordinates) };
    for axis in axes.rev() {
        let rest = compute(b, of(positions) / &shape[axis])?;
        coordinates[axis] = compute(b, of(positions) - of(rest) * &shape[axis])?;
        positions = rest;
    }
    coordinates[outermost] = positions;
    Ok(coordinates)
}

fn non_zero(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let positions = true_positions(b, x)?;
    if b.rank(x) == 0 {
        return filled(b, DType::I64, 0.0, &[Dim::ZERO, extent_of(b, positions, 0)?]);
    }
    let coordinates = unravel(b, positions, &b.shape(x))?;
    stack(b, &coordinates, 0)
}

/// The node's input 0 and its `axis`. Without one, the input is flattened.
fn with_axis(b: &mut Tracer, call: &Call) -> Result<(Value, usize)> {
    let x = call.input(0)?;
    match call.get("axis")? {
        Some(axis) => Ok((x, axis_in(axis, b.rank(x))?)),
        None => Ok((flattened(b, x)?, 0)),
    }
}

fn compress(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (x, axis) = with_axis(b, call)?;
    let positions = true_positions(b, call.input(1)?)?;
    gather(b, x, axis, positions)
}

fn ascending(b: &mut Tracer, keys: Value) -> Result<Value> {
    b.add(Op::Sort { axis: 0, descending: false, count: None }, &[keys])
}

/// The order of a matrix's rows: a stable sort by each column, from the last to the first.
fn row_order(b: &mut Tracer, rows: Value) -> Result<Value> {
    let [count, width] = shape_of(b, rows)?;
    let rows = as_ordered(b, rows)?;
    let mut order = iota(b, count, 0, 1)?;
    for column in (0..trips(b, &width)?).rev() {
        let keys = pick(b, rows, 1, column)?;
        let keys = gather(b, keys, 0, order)?;
        let next = ascending(b, keys)?;
        order = gather(b, order, 0, next)?;
    }
    Ok(order)
}

fn unique(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (x, axis) = with_axis(b, call)?;
    let rows = b.move_axis(x, axis, 0)?;
    let rows = merge_axes(b, rows, 1..b.rank(x))?;
    let order = row_order(b, rows)?;

    let places = iota(b, extent_of(b, rows, 0)?, 0, 1)?;
    let before = compute(b, of(places) - 1.0)?;
    let sorted = gather(b, rows, 0, order)?;
    let previous = gather(b, sorted, 0, before)?;
    let is_number = |x: Value| of(x).equals(x);
    let differs = !of(sorted).equals(previous) & (is_number(sorted) | is_number(previous));
    let differs = compute(b, differs.cast(DType::U8))?;
    let differs = b.reduce(Max, differs, &[1])?;
    let is_first = of(pick(b, differs, 1, 0)?).above(0.0) | of(places).equals(0.0);
    let is_first = compute(b, is_first)?;

    let starts = true_positions(b, is_first)?;
    let mut firsts = gather(b, order, 0, starts)?;
    let groups = of(running_count(b, is_first)?) - 1.0;
    let groups = compute(b, groups)?;
    let mut inverse = scatter(b, [groups, order, groups], None)?;
    if !call.get_or("sorted", true)? {
        let as_met = ascending(b, firsts)?;
        let renumbered = ascending(b, as_met)?;
        (firsts, inverse) = (gather(b, firsts, 0, as_met)?, gather(b, renumbered, 0, inverse)?);
    }
    let none = filled(b, DType::I64, 0.0, &b.shape(firsts))?;
    let ones = filled(b, DType::I64, 1.0, &b.shape(inverse))?;
    let counts = scatter(b, [none, inverse, ones], Some(Sum))?;
    Ok(vec![gather(b, x, axis, firsts)?, firsts, inverse, counts])
}

/// For runs of these lengths, one after another: each element's run, and its position in that.
fn enumerate_runs(b: &mut Tracer, lengths: Value, most: &Dim) -> Result<[Value; 2]> {
    let lengths = flattened(b, lengths)?;
    let total = total(b, lengths, most)?;
    let ends = running_count(b, lengths)?;
    let none = filled(b, DType::I64, 0.0, &[&total + 1])?;
    let ones = filled(b, DType::I64, 1.0, &b.shape(ends))?;
    let ending_here = scatter(b, [none, ends, ones], Some(Sum))?;
    let runs = running_count(b, ending_here)?;
    let runs = b.slice_axis(runs, 0, Span::whole(&total))?;
    let starts = compute(b, of(ends) - lengths)?;
    let positions = of(iota(b, total, 0, 1)?) - gather(b, starts, 0, runs)?;
    Ok([runs, compute(b, positions)?])
}

/// How many of `count` boxes a class may keep, or somewhat more than there are.
fn places(b: &mut Tracer, most: Value, count: &Dim) -> Result<Dim> {
    if b.depends_on_data(most) {
        let most = compute(b, of(most).clamp(0.0, count))?;
        return b.count(most, b.guess(Some(count)));
    }
    let most = single(b.integers(most)?)?;
    let most = b.max(&most, &Dim::ZERO)?;
    let is_few = most.as_usize().is_some_and(|most| most <= MOST_SPARE_BOXES);
    if is_few && count.as_constant().is_none() { Ok(most) } else { b.min(&most, count) }
}

fn suppress(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [boxes, scores] = call.inputs()?;
    let [batch, classes, count] = shape_of(b, scores)?;
    let mut setting = |position, dtype, default| match non_empty(b, call, position) {
        Some(given) => b.reshape(given, &[]).and_then(|given| b.cast(given, dtype)),
        None => b.scalar(dtype, default),
    };
    // No score is at most NaN.
    let (most, least) = (setting(2, DType::I64, 0.0)?, setting(4, DType::F32, f64::NAN)?);
    let thresholds = [setting(3, DType::F32, 0.0)?, least];
    let (thresholds, places) = (stack(b, &thresholds, 0)?, places(b, most, &count)?);
    let boxes = b.broadcast(boxes, &[batch.clone(), count, 4.into()])?;
    let operands = [b.cast(boxes, DType::F32)?, b.cast(scores, DType::F32)?, thresholds];
    let centered = call.flag("center_point_box")?;
    let kept = b.add(Op::NonMaxSuppression { centered, count: places.clone() }, &operands)?;

    let mut counts = of(pick(b, kept, 2, 0)?).cast(DType::I64);
    if non_empty(b, call, 4).is_some() {
        // Nor is any score above it.
        counts = of(least).then(IsNan).select(0.0, counts);
    }
    let counts = compute(b, counts)?;
    let [rows, ranks] = enumerate_runs(b, counts, &(&batch * &classes * &places))?;
    let positions = compute(b, of(rows) * (places + 1) + ranks + 1.0)?;
    let kept = flattened(b, kept)?;
    let kept = gather(b, kept, 0, positions)?;
    let columns = [unravel(b, rows, &[batch, classes])?, vec![b.cast(kept, DType::I64)?]].concat();
    stack(b, &columns, 1)
}
