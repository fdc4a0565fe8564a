//! Operators whose results have as many elements as the data decides. Each is a graph break.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    as_ordered, axis_in, extent_of, filled, flattened, gather, iota, merge_axes, pick, shape_of,
    stack, swap_last, trips,
};
use graphc_frontend::formula::{Formula, compute, of};
use graphc_ir::Reduction::{Max, Sum};
use graphc_ir::{DType, Dim, Op, Result, Span, Value};
use itertools::Itertools;

use super::indexing::{scatter, take_along};
use crate::arguments::non_empty;
use crate::call::Call;
use crate::operator::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    one("NonZero", 1, "", non_zero),
    one("Compress", 2, "axis", compress),
    many("Unique", 1, "axis sorted", unique),
    one("NonMaxSuppression", 5, "center_point_box", suppress)
        .note("Takes memory for the square of the boxes that pass the score threshold."),
];

/// The greatest of some counts, as an extent.
fn greatest(b: &mut Tracer, counts: Value) -> Result<Dim> {
    let most = b.reduce(Max, counts, &(0..b.rank(counts)).collect_vec())?;
    let most = b.reshape(most, &[])?;
    let most = compute(b, of(most).max(0.0))?;
    b.data_extent(most)
}

/// How many elements hold up to each one, itself included, along the last axis.
fn running_count(b: &mut Tracer, mask: Value) -> Result<Value> {
    let ones = b.cast(mask, DType::I64)?;
    b.add(Op::Scan { reduction: Sum, axis: b.rank(mask) - 1 }, &[ones])
}

/// The row-major positions of the elements that are not 0.
fn true_positions(b: &mut Tracer, x: Value) -> Result<Value> {
    let mask = b.cast(x, DType::Bool)?;
    let mask = flattened(b, mask)?;
    let ranks = running_count(b, mask)?;
    let count = greatest(b, ranks)?;
    // The others all go to a spare place at the start.
    let places = compute(b, of(mask).select(ranks, 0.0))?;
    let operands = [
        filled(b, DType::I64, 0.0, &[&count + 1])?,
        places,
        iota(b, extent_of(b, mask, 0)?, 0, 1)?,
    ];
    let positions = scatter(b, operands, None)?;
    b.slice_axis(positions, 0, Span::new(1, count))
}

/// The coordinates, along each axis of `shape`, of some row-major positions.
fn unravel(b: &mut Tracer, positions: Value, shape: &[Dim]) -> Result<Vec<Value>> {
    let coordinate = |axis: usize| {
        let stride: Dim = shape[axis + 1..].iter().product();
        compute(b, of(positions) / stride % &shape[axis])
    };
    (0..shape.len()).map(coordinate).collect()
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

/// For boxes `[.., n, 4]`, whether each two have an intersection over union above `threshold`.
fn overlaps(b: &mut Tracer, boxes: Value, threshold: Formula, are_centred: bool) -> Result<Value> {
    let last = b.rank(boxes) - 1;
    let (mut sides, mut common) = (Vec::new(), Vec::new());
    for axis in 0..2 {
        let first = b.slice_axis(boxes, last, Span::new(axis, 1))?;
        let second = b.slice_axis(boxes, last, Span::new(axis + 2, 1))?;
        let (low, high) = match are_centred {
            true => (of(first) - of(second) / 2.0, of(first) + of(second) / 2.0),
            false => (of(first).min(second), of(first).max(second)),
        };
        let (low, high) = (compute(b, low)?, compute(b, high)?);
        sides.push(of(high) - low);
        common.push((of(high).min(swap_last(b, high)?) - of(low).max(swap_last(b, low)?)).max(0.0));
    }
    let area = compute(b, sides.remove(0) * sides.remove(0))?;
    let common = compute(b, common.remove(0) * common.remove(0))?;
    let union = of(area) + swap_last(b, area)? - common;
    compute(b, (of(common) / union).above(threshold))
}

fn suppress(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [boxes, scores] = call.inputs()?;
    let [batch, classes, count] = shape_of(b, scores)?;
    let mut setting =
        |position| non_empty(b, call, position).map(|x| b.reshape(x, &[]).map(of)).transpose();
    let (most, overlap, least_score) = (setting(2)?, setting(3)?, setting(4)?);
    let passes = least_score.map_or(of(scores).equals(scores), |least| of(scores).above(least));
    let passes = compute(b, passes)?;
    let passed = running_count(b, passes)?;
    let candidates = greatest(b, passed)?;

    let keys = compute(b, of(passes).select(scores, f64::NEG_INFINITY))?;
    let order = b.add(Op::Sort { axis: 2, descending: true, count: None }, &[keys])?;
    let order = b.slice_axis(order, 2, Span::whole(&candidates))?;
    let boxes = b.broadcast(boxes, &[batch.clone(), count.clone(), 4.into()])?;
    let boxes = merge_axes(b, boxes, 0..2)?;
    let rows = of(iota(b, &batch, 0, 3)?) * count + order;
    let rows = compute(b, rows)?;
    let boxes = gather(b, boxes, 0, rows)?;
    let overlaps = overlaps(b, boxes, overlap.unwrap_or(of(0.0)), call.flag("center_point_box")?)?;
    let wanted = take_along(b, passes, 2, order)?;
    let kept = b.add(Op::Suppress, &[overlaps, wanted])?;
    let is_within = of(running_count(b, kept)?).at_most(most.unwrap_or(of(0.0)));
    let kept = compute(b, of(kept) & is_within)?;

    let positions = true_positions(b, kept)?;
    let mut columns = unravel(b, positions, &[batch, classes, candidates])?;
    let order = merge_axes(b, order, 0..3)?;
    columns[2] = gather(b, order, 0, positions)?;
    stack(b, &columns, 1)
}
