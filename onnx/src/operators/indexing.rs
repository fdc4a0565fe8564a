//! Gathers and scatters. The IR indexes one axis, so several are flattened into one.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    along, as_constant, as_indices, axis_in, extent_of, filled, flattened, gather, iota,
    known_integer, merge_axes, pick, pinned, regroup, widen,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::interpret::out_of_range;
use graphc_ir::{DType, Dim, List, Op, Reduction, Result, Value, ensure};

use super::arithmetic::floored_remainder;
use crate::arguments::axis_of;
use crate::call::Call;
use crate::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Gather", 2, "axis", gather_slices),
    one("GatherElements", 2, "axis", gather_elements),
    one("GatherND", 2, "batch_dims", gather_nd),
    one("Scatter", 3, "axis", scatter_elements),
    one("ScatterElements", 3, "axis reduction", scatter_elements),
    one("ScatterND", 3, "reduction", scatter_nd),
    one("TensorScatter", 3, "axis mode", tensor_scatter),
    one("ReverseSequence", 2, "batch_axis time_axis", reverse_sequence),
];

fn gather_slices(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, indices] = call.inputs()?;
    let axis = axis_of(b, call, x, 0)?;
    let is_one_known = as_constant(b, indices).is_some_and(|constant| {
        constant.dtype().is_integer() && constant.shape().iter().all(|&extent| extent == 1)
    });
    if !is_one_known {
        return gather(b, x, axis, indices);
    }
    // One slice is a view, which costs no copy.
    let (index, extent) = (known_integer(b, indices)?, extent_of(b, x, axis as i64)?);
    let position = if index < 0 { &extent + index } else { index.into() };
    let extents = b.extents();
    if !(extents.at_most(&Dim::ZERO, &position) && extents.at_most(&position, &(&extent - 1))) {
        return Err(out_of_range(index, extents.hint(&extent)));
    }
    let slice = b.slice_axis(x, axis, graphc_ir::Span::new(position, 1))?;
    regroup(b, slice, axis..axis + 1, &b.shape(indices))
}

/// Indices into an axis, counted from its start. One that is out of range fails the run.
pub fn checked(b: &mut Tracer, indices: Value, extent: &Dim) -> Result<Value> {
    let positions = iota(b, extent, 0, 1)?;
    gather(b, positions, 0, indices)
}

/// The lengths of sequences of at most `steps`. One that is out of range fails the run.
pub fn checked_lengths(b: &mut Tracer, lengths: Value, steps: &Dim) -> Result<Value> {
    let (lengths, choices) = (as_indices(b, lengths)?, steps + 1);
    // Unlike an index, a negative length does not count from the end.
    let lengths = compute(b, of(lengths).below(0.0).select(&choices, lengths))?;
    checked(b, lengths, &choices)
}

/// The row-major positions of the elements that have one of `coordinates` for each of `extents`.
fn flat_positions(b: &mut Tracer, coordinates: &[Value], extents: &[Dim]) -> Result<Value> {
    let mut positions = coordinates[0];
    for (&coordinate, extent) in coordinates.iter().zip(extents).skip(1) {
        positions = compute(b, of(positions) * extent + coordinate)?;
    }
    Ok(positions)
}

/// For each of `indices`, the position in `shape` that has it along `axis`, and the index's own
/// coordinates along the other axes. The indices must be in range.
fn element_positions(b: &mut Tracer, shape: &[Dim], axis: usize, indices: Value) -> Result<Value> {
    let own = b.shape(indices);
    let mut fits = own.len() == shape.len();
    let mut positions = of(indices).cast(DType::I64);
    if axis + 1 < shape.len() {
        positions = positions * shape[axis + 1..].iter().product::<Dim>();
    }
    for other in (0..shape.len().min(own.len())).filter(|&other| other != axis) {
        fits &= b.extents().at_most(&own[other], &shape[other]);
        if own[other] != 1 {
            let stride: Dim = shape[other + 1..].iter().product();
            positions = positions + of(iota(b, &own[other], other, own.len())?) * stride;
        }
    }
    ensure!(fits, Invalid, "indices of shape {} do not fit {}", List(&own), List(shape));
    compute(b, positions)
}

/// NumPy's `take_along_axis`, for indices that are in range and not negative.
pub fn take_along(b: &mut Tracer, x: Value, axis: usize, indices: Value) -> Result<Value> {
    let positions = element_positions(b, &b.shape(x), axis, indices)?;
    let flat = flattened(b, x)?;
    gather(b, flat, 0, positions)
}

fn gather_elements(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, indices] = call.inputs()?;
    let axis = axis_of(b, call, x, 0)?;
    let indices = checked(b, indices, &extent_of(b, x, axis as i64)?)?;
    take_along(b, x, axis, indices)
}

/// `x` with the axes that the tuples of `indices` address made one, and their positions in it.
fn address(b: &mut Tracer, x: Value, indices: Value, batch_axes: usize) -> Result<[Value; 2]> {
    let (shape, own) = (b.shape(x), b.shape(indices));
    let width = pinned(b, &extent_of(b, indices, -1)?)?;
    let (outer, addressed) = (own.len() - 1, batch_axes.saturating_add(width));
    let fits = width > 0
        && batch_axes <= outer
        && addressed <= shape.len()
        && (0..batch_axes).all(|axis| b.extents().equal(&own[axis], &shape[axis]));
    ensure!(fits, Invalid, "indices of shape {} do not fit {}", List(&own), List(&shape));
    let mut coordinates = Vec::new();
    for (axis, extent) in shape[..addressed].iter().enumerate() {
        coordinates.push(if axis < batch_axes {
            iota(b, extent, axis, outer)?
        } else {
            let coordinate = pick(b, indices, outer, axis - batch_axes)?;
            if addressed == 1 {
                as_indices(b, coordinate)?
            } else {
                checked(b, coordinate, extent)?
            }
        });
    }
    Ok([merge_axes(b, x, 0..addressed)?, flat_positions(b, &coordinates, &shape)?])
}

fn gather_nd(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, indices] = call.inputs()?;
    let [rows, positions] = address(b, x, indices, call.get_or("batch_dims", 0)?)?;
    gather(b, rows, 0, positions)
}

/// `rows` with `updates` written to, or combined with, the rows at `positions`.
///
/// The leading axes of `updates` are those of `positions`, which may have any shape.
pub fn scatter(
    b: &mut Tracer,
    [rows, positions, updates]: [Value; 3],
    combine: Option<Reduction>,
) -> Result<Value> {
    let expected =
        [&b.shape(positions)[..], b.graph().shape(rows).get(1..).unwrap_or_default()].concat();
    let given = b.shape(updates);
    let fits = given.len() == expected.len()
        && given.iter().zip(&expected).all(|(own, wanted)| b.extents().equal(own, wanted));
    ensure!(fits, Invalid, "the updates are {}, not {}", List(&given), List(&expected));
    let updates = b.reshape(updates, &expected)?;
    let updates = merge_axes(b, updates, 0..b.rank(positions))?;
    let positions = flattened(b, positions)?;
    if b.dtype(rows) != DType::Bool || combine.is_none() {
        return b.add(Op::Scatter { combine }, &[rows, positions, updates]);
    }
    let combine = combine.map(|by| if by == Reduction::Sum { Reduction::Max } else { by });
    let operands = [b.cast(rows, DType::U8)?, positions, b.cast(updates, DType::U8)?];
    let bytes = b.add(Op::Scatter { combine }, &operands)?;
    b.cast(bytes, DType::Bool)
}

/// A scatter that combines as the node's `reduction` says.
fn reducing_scatter(b: &mut Tracer, call: &Call, operands: [Value; 3]) -> Result<Value> {
    use Reduction::*;
    let [rows, positions, updates] = operands;
    if call.get("reduction")? != Some("mean") {
        let combiners = [("add", Sum), ("mul", Product), ("max", Max), ("min", Min)];
        let choices = [&[("none", None)], &combiners.map(|(name, by)| (name, Some(by)))[..]];
        return scatter(b, operands, call.choice("reduction", &choices.concat())?);
    }
    let is_float = b.dtype(rows).is_float();
    let mut widen = |x| if is_float { widen(b, x) } else { as_indices(b, x) };
    let wide = [widen(rows)?, positions, widen(updates)?];
    let sums = scatter(b, wide, Some(Sum))?;
    let dtype = b.dtype(sums);
    let originals = filled(b, dtype, 1.0, &[extent_of(b, rows, 0)?])?;
    let arrivals = filled(b, dtype, 1.0, &b.shape(positions))?;
    let counts = scatter(b, [originals, positions, arrivals], Some(Sum))?;
    let counts = along(b, counts, 0, b.rank(rows))?;
    // Integers are rounded down.
    let excess = if is_float { None } else { Some(-of(floored_remainder(b, sums, counts)?)) };
    compute(b, (of(sums).plus(excess) / counts).cast(b.dtype(rows)))
}

fn scatter_elements(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, indices, updates] = call.inputs()?;
    let (shape, axis) = (b.shape(x), axis_of(b, call, x, 0)?);
    let indices = checked(b, indices, &shape[axis])?;
    let positions = element_positions(b, &shape, axis, indices)?;
    let flat = flattened(b, x)?;
    let flat = reducing_scatter(b, call, [flat, positions, updates])?;
    b.reshape(flat, &shape)
}

fn scatter_nd(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, indices, updates] = call.inputs()?;
    let [rows, positions] = address(b, x, indices, 0)?;
    let rows = reducing_scatter(b, call, [rows, positions, updates])?;
    b.reshape(rows, &b.shape(x))
}

/// `cache` with `update` written along `axis` from each batch entry's own start.
pub fn write_cache(
    b: &mut Tracer,
    [cache, update, starts]: [Value; 3],
    axis: usize,
    is_circular: bool,
) -> Result<Value> {
    let (shape, count) = (b.shape(cache), extent_of(b, update, axis as i64)?);
    let capacity = extent_of(b, cache, axis as i64)?;
    let places = of(along(b, starts, 0, axis + 1)?) + iota(b, &count, axis, axis + 1)?;
    let mut places = compute(b, places)?;
    if is_circular {
        let period = b.extent(&capacity, DType::I64)?;
        places = floored_remainder(b, places, period)?;
    }
    let places = checked(b, places, &capacity)?;
    let places = b.broadcast(places, &[&shape[..axis], &[count]].concat())?;
    let positions = element_positions(b, &shape[..=axis], axis, places)?;
    let rows = merge_axes(b, cache, 0..axis + 1)?;
    let rows = scatter(b, [rows, positions, update], None)?;
    b.reshape(rows, &shape)
}

fn tensor_scatter(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [cache, update] = call.inputs()?;
    let axis = axis_of(b, call, cache, -2)?;
    ensure!(axis > 0, Invalid, "its axis is the batch axis");
    let starts = call.optional(2).map_or_else(|| b.scalar(DType::I64, 0.0), Ok)?;
    let is_circular = call.choice("mode", &[("linear", false), ("circular", true)])?;
    write_cache(b, [cache, update, starts], axis, is_circular)
}

fn reverse_sequence(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, lengths] = call.inputs()?;
    let time = axis_in(call.get_or("time_axis", 0)?, 2)?;
    let batch = axis_in(call.get_or("batch_axis", 1)?, 2)?;
    ensure!(time != batch, Invalid, "its time axis is its batch axis");
    let steps = extent_of(b, x, time as i64)?;
    let lengths = checked_lengths(b, lengths, &steps)?;
    let (now, lengths) = (iota(b, &steps, time, 2)?, along(b, lengths, batch, 2)?);
    let sources = compute(b, of(now).below(lengths).select(of(lengths) - 1.0 - now, now))?;
    let rows = merge_axes(b, x, 0..2)?;
    let leading = &b.shape(x)[..2];
    let sources = b.broadcast(sources, leading)?;
    let positions = element_positions(b, leading, time, sources)?;
    gather(b, rows, 0, positions)
}
