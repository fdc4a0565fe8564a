//! Operators that cut parts out of a tensor, or add borders to it.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    as_indices, axes_in, cut, extent_of, flattened, gather, iota, pick, pinned, share,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::{DType, Dim, Op, Result, Span, Type, Value, bail, ensure};
use itertools::{Itertools, izip};

use super::arithmetic::floored_remainder;
use crate::arguments::{axis_of, listed, listed_dims, non_empty};
use crate::call::Call;
use crate::operator::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    one("Slice", 5, "starts ends axes", slice),
    many("Split", 2, "axis split num_outputs", split),
    one("Pad", 4, "mode pads value", pad),
    one("CenterCropPad", 2, "axes", center_crop_pad),
    one("Trilu", 2, "upper", triangle),
];

/// The axes that a list names, or else the first `count`.
fn axes_or_first(axes: Option<Vec<i64>>, count: usize, rank: usize) -> Result<Vec<usize>> {
    let axes = axes.unwrap_or_else(|| (0..count as i64).collect());
    ensure!(axes.len() == count, Invalid, "its lists differ in length");
    axes_in(&axes, rank)
}

/// One end of a slice.
#[derive(Clone)]
enum Bound {
    Known(Dim),
    /// An i64 of rank 0.
    Data(Value),
}

/// The Slice operator.
pub fn slice(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let (starts, ends) = (bounds(b, call, "starts", 1)?, bounds(b, call, "ends", 2)?);
    let axes = axes_or_first(listed(b, call, "axes", 3)?, starts.len(), b.rank(x))?;
    let steps = listed(b, call, "steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    ensure!([ends.len(), steps.len()] == [starts.len(); 2], Invalid, "its lists differ in length");
    ensure!(!steps.contains(&0), Invalid, "a step is 0");
    let mut spans = b.graph().shape(x).iter().map(Span::whole).collect_vec();
    for (axis, start, end, step) in izip!(axes, starts, ends, steps) {
        let step = step.clamp(-Type::MAX_ELEMENTS, Type::MAX_ELEMENTS);
        spans[axis] = span(b, &spans[axis].count, [start, end], step)?;
    }
    b.slice(x, spans)
}

fn bounds(b: &mut Tracer, call: &Call, name: &str, input: usize) -> Result<Vec<Bound>> {
    match call.optional(input) {
        Some(list) => bounds_in(b, list),
        None => {
            Ok(call.require::<&[i64]>(name)?.iter().map(|&at| Bound::Known(at.into())).collect())
        }
    }
}

fn bounds_in(b: &mut Tracer, list: Value) -> Result<Vec<Bound>> {
    if !b.depends_on_data(list) {
        return Ok(b.integers(list)?.into_iter().map(Bound::Known).collect());
    }
    let node = &b.graph()[list];
    if node.op == (Op::Concat { axis: 0 }) && b.joins_lists(list) {
        return node.operands.clone().into_iter().map(|x| bounds_in(b, x)).flatten_ok().collect();
    }
    let list = flattened(b, list).and_then(|list| as_indices(b, list))?;
    let (count, most) = (pinned(b, &extent_of(b, list, 0)?)?, b.graph().limits().rank);
    ensure!(count <= most, Invalid, "it has bounds for {count} axes");
    (0..count).map(|position| pick(b, list, 0, position).map(Bound::Data)).collect()
}

/// The part of an axis between two bounds, which count from the end if negative and are clamped.
fn span(b: &mut Tracer, extent: &Dim, [start, end]: [Bound; 2], step: i64) -> Result<Span> {
    let highest = if step > 0 { extent.clone() } else { extent - 1 };
    let start = placed(b, start, extent, [&Dim::ZERO, &highest])?;
    let end = placed(b, end, extent, [&Dim::from(if step > 0 { 0 } else { -1 }), &highest])?;
    let formula = |bound: &Bound| match bound {
        Bound::Known(dim) => of(dim),
        Bound::Data(value) => of(*value),
    };
    if let (Bound::Known(start), Bound::Known(end)) = (&start, &end) {
        let length = b.max(&((end - start) * step.signum()), &Dim::ZERO)?;
        return Ok(Span { start: start.clone(), count: length.div_ceil(step.abs()), step });
    }

    let [low, high] = if step > 0 { [&start, &end] } else { [&end, &start] }.map(formula);
    let count =
        compute(b, ((high - low).max(0.0) + Dim::from(step.abs() - 1)) / Dim::from(step.abs()))?;
    let start = match start {
        Bound::Known(start) => start,
        Bound::Data(start) => {
            let guess = if step > 0 { 0 } else { b.graph().extents().hint(&highest).max(0) };
            compute(b, of(start).max(0.0)).and_then(|start| b.count(start, guess))?
        }
    };
    let most = if step > 0 { extent - &start } else { &start + 1 };
    let guess = b.guess(Some(&most.div_ceil(step.abs()))).min(b.graph().extents().hint(extent));
    Ok(Span { start, count: b.count(count, guess)?, step })
}

/// The position that a bound stands for, within a range.
fn placed(
    b: &mut Tracer,
    bound: Bound,
    extent: &Dim,
    [lowest, highest]: [&Dim; 2],
) -> Result<Bound> {
    let bound = match bound {
        Bound::Known(bound) => bound,
        Bound::Data(bound) => {
            let at = of(bound).below(0.0).select(of(bound) + extent, bound);
            return compute(b, at.max(lowest).min(highest)).map(Bound::Data);
        }
    };
    // No extent is this large, so "to the end" needs no guard.
    let at = match bound.as_constant() {
        Some(Type::MAX_ELEMENTS..) => return Ok(Bound::Known(highest.clone())),
        Some(at) if at <= -Type::MAX_ELEMENTS => lowest.clone(),
        _ if b.extents().at_most(&Dim::ZERO, &bound) => bound,
        _ if lowest == &Dim::ZERO && highest == extent => {
            return b.max(&(bound + extent), lowest).map(Bound::Known);
        }
        _ => b.max(&(bound + extent), lowest)?,
    };
    b.min(&at, highest).map(Bound::Known)
}

fn split(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let (axis, count) = (axis_of(b, call, x, 0)?, call.node.outputs.len());
    let extent = extent_of(b, x, axis as i64)?;
    let sizes = match listed_dims(b, call, "split", 1)?.filter(|sizes| !sizes.is_empty()) {
        Some(sizes) => sizes,
        None if call.opset() < 18 => vec![share(b, &extent, count)?; count],
        None => {
            let fits = call.get_or("num_outputs", count)? == count;
            ensure!(fits, Invalid, "num_outputs is not the number of its outputs");
            let size = extent.div_ceil(count as i64);
            let mut left = extent;
            let mut next = || {
                let piece = b.extents().min(&size, &left);
                left = &left - &piece;
                piece
            };
            (0..count).map(|_| next()).collect()
        }
    };
    ensure!(sizes.len() == count, Invalid, "it has {count} outputs but {} sizes", sizes.len());
    cut(b, x, axis, &sizes)
}

/// What a border is filled with.
#[derive(Clone, Copy, PartialEq)]
enum Border {
    Constant,
    Edge,
    Reflect,
    Wrap,
}

fn pad(b: &mut Tracer, call: &Call) -> Result<Value> {
    use Border::*;
    let x = call.input(0)?;
    let modes = [("constant", Constant), ("edge", Edge), ("reflect", Reflect), ("wrap", Wrap)];
    let Some(pads) = listed_dims(b, call, "pads", 1)? else { bail!(Invalid, "it has no pads") };
    let axes = listed(b, call, "axes", 3)?.unwrap_or_else(|| (0..b.rank(x) as i64).collect());
    ensure!(pads.len() == 2 * axes.len(), Invalid, "each axis needs two pads");
    let mut widths = vec![(Dim::ZERO, Dim::ZERO); b.rank(x)];
    for (index, axis) in axes_in(&axes, b.rank(x))?.into_iter().enumerate() {
        widths[axis] = (pads[index].clone(), pads[axes.len() + index].clone());
    }
    let fill = match non_empty(b, call, 2) {
        Some(fill) => b.reshape(fill, &[])?,
        None => b.scalar(b.dtype(x), call.get_or("value", 0.0)?)?,
    };
    let border = call.choice("mode", &modes)?;
    if border == Constant {
        return crop_or_pad(b, x, widths, fill);
    }
    let mut x = crop(b, x, &mut widths)?;
    for (axis, (before, after)) in widths.iter().enumerate() {
        if *before != 0 || *after != 0 {
            x = extend(b, x, axis, [before, after], border)?;
        }
    }
    Ok(x)
}

/// Takes off what the negative widths say, and makes those 0.
fn crop(b: &mut Tracer, x: Value, widths: &mut [(Dim, Dim)]) -> Result<Value> {
    let mut spans = Vec::new();
    for (extent, (before, after)) in b.shape(x).iter().zip(widths) {
        let [first, last] = [before, after].map(|width| {
            let cropped = b.extents().max(&-&*width, &Dim::ZERO);
            *width = &*width + &cropped;
            cropped
        });
        spans.push(Span::new(&first, extent - &first - last));
    }
    b.slice(x, spans)
}

/// `x` with `fill` before and after each axis, or with less where a width is negative.
fn crop_or_pad(b: &mut Tracer, x: Value, widths: Vec<(Dim, Dim)>, fill: Value) -> Result<Value> {
    // Padding comes first, since one side may take off what the other adds.
    // A width whose hint is 0 is taken not to be negative, as widths seldom are.
    let mut added = |width: &Dim| b.extents().max(&Dim::ZERO, width);
    let added = widths.iter().map(|(before, after)| (added(before), added(after))).collect_vec();
    let padded = b.pad(x, added, fill)?;
    crop(b, padded, &mut { widths })
}

/// `x` with borders along one axis that are made of its own elements.
fn extend(
    b: &mut Tracer,
    x: Value,
    axis: usize,
    widths: [&Dim; 2],
    border: Border,
) -> Result<Value> {
    let extent = extent_of(b, x, axis as i64)?;
    ensure!(b.extents().at_most(&Dim::ONE, &extent), Invalid, "an empty axis can't be extended");
    let mut side = |width: &Dim, first: Dim| {
        let positions = of(iota(b, width, 0, 1)?) + first;
        let positions = compute(b, positions)?;
        let sources = match border {
            Border::Wrap => {
                let period = b.extent(&extent, DType::I64)?;
                of(floored_remainder(b, positions, period)?)
            }
            Border::Reflect => {
                // An axis of extent 1 has a period of 0, and the remainder by that is 0.
                let period = (&extent - 1) * 2;
                let turned = compute(b, of(positions).then(graphc_ir::Function::Abs) % &period)?;
                of(turned).min(of(period) - turned)
            }
            _ => of(positions).clamp(0.0, &extent - 1),
        };
        let sources = compute(b, sources)?;
        gather(b, x, axis, sources)
    };
    let parts = [side(widths[0], -widths[0])?, x, side(widths[1], extent.clone())?];
    b.concat(&parts, axis)
}

fn center_crop_pad(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, sizes] = call.inputs()?;
    let (shape, sizes) = (b.shape(x), b.integers(sizes)?);
    let axes = call.get::<&[i64]>("axes")?.map(<[i64]>::to_vec);
    let mut widths = vec![(Dim::ZERO, Dim::ZERO); shape.len()];
    for (axis, size) in axes_or_first(axes, sizes.len(), shape.len())?.into_iter().zip(sizes) {
        let growth = size - &shape[axis];
        let before = b.extents().divide(&growth, &2.into())?;
        widths[axis] = (before.clone(), growth - before);
    }
    let zero = b.scalar(b.dtype(x), 0.0)?;
    crop_or_pad(b, x, widths, zero)
}

fn triangle(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let rows = iota(b, extent_of(b, x, -2)?, 0, 2)?;
    let diagonal = of(iota(b, extent_of(b, x, -1)?, 1, 2)?) - rows;
    let offset = call.optional(1).map(|offset| b.reshape(offset, &[])).transpose()?;
    let offset = offset.map_or(of(0.0), of);
    let is_upper = call.get_or("upper", true)?;
    let is_kept = if is_upper { diagonal.at_least(offset) } else { diagonal.at_most(offset) };
    compute(b, is_kept.select(x, 0.0))
}
