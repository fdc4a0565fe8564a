//! Resizing, one axis at a time: each output is a weighted sum of a few gathered inputs.

mod filter;
mod targets;

use graphc_frontend::Tracer;
use graphc_frontend::emit::{along, gather, iota, pick, regroup, remove_axis, single, widen};
use graphc_frontend::formula::{compute, of};
use graphc_ir::DType::{F32, F64, I64};
use graphc_ir::Function::{Ceil, Floor, Round};
use graphc_ir::Reduction::Sum;
use graphc_ir::{Dim, Result, Value, ensure};

use self::filter::{CoordinateTransform, Filter, Geometry, NearestMode, repeats};
use self::targets::{AxisResize, targets};
use crate::call::Call;
use crate::operator::{Operator, one};

/// More taps than this are summed along an axis of their own, so that the graph stays small.
const MOST_UNROLLED: usize = 64;

pub const OPERATORS: &[Operator] = &[
    one(
        "Resize",
        4,
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside \
         extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
        resize,
    ),
    one("Upsample", 2, "mode scales", resize),
];

fn method(call: &Call) -> Result<(Filter, CoordinateTransform)> {
    use {CoordinateTransform::*, NearestMode::*};
    let roundings = [
        ("round_prefer_floor", TiesDown),
        ("round_prefer_ceil", TiesUp),
        ("floor", Down),
        ("ceil", Up),
    ];
    let placements = [
        ("half_pixel", HalfPixel),
        ("half_pixel_symmetric", HalfPixelSymmetric),
        ("pytorch_half_pixel", PytorchHalfPixel),
        ("align_corners", AlignCorners),
        ("asymmetric", Asymmetric),
        ("tf_half_pixel_for_nn", TensorflowHalfPixel),
        ("tf_crop_and_resize", Crop),
    ];
    let (rounding, placement) = match is_early(call) {
        true => (ByDirection, Asymmetric),
        false => (
            call.choice("nearest_mode", &roundings)?,
            call.choice("coordinate_transformation_mode", &placements)?,
        ),
    };
    let filters = [
        ("nearest", Filter::Nearest(rounding)),
        ("linear", Filter::Linear),
        ("bilinear", Filter::Linear),
        ("cubic", Filter::Cubic { sharpness: call.get_or("cubic_coeff_a", -0.75)? }),
    ];
    Ok((call.choice("mode", &filters)?, placement))
}

/// Whether the node is of the form that has only scales and a mode.
fn is_early(call: &Call) -> bool {
    call.opset() < 11 || call.node.operator.name == "Upsample"
}

fn resize(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (x, (filter, placement)) = (call.input(0)?, method(call)?);
    let (shape, dtype) = (b.shape(x), b.dtype(x));
    let targets = targets(b, call, &shape, placement)?;
    // PyTorch and ONNX Runtime leave an image alone if its scales are too near 1 to change its size.
    if placement != CoordinateTransform::Crop
        && targets.iter().all(|target| b.extents().equal(&target.size, &shape[target.axis]))
    {
        return Ok(x);
    }
    let mut y = match filter {
        Filter::Nearest(_) => x,
        _ if dtype.is_float() => widen(b, x)?,
        _ => b.cast(x, if dtype.size() < 4 { F32 } else { F64 })?,
    };
    // Gathering along the last axis costs most, so it is done before the tensor grows.
    for target in targets.into_iter().rev() {
        let is_plain = target.scale.is_none() && target.region.is_none();
        let old = &shape[target.axis];
        y = match target.size.div_exact(old).and_then(|factor| factor.as_usize()) {
            _ if is_plain && b.extents().equal(&target.size, old) => y,
            Some(factor) if is_plain && repeats(filter, placement) => {
                b.repeat(y, target.axis, factor.into())?
            }
            _ => resample(b, call, y, &target, (filter, placement))?,
        };
    }
    if b.dtype(y) != dtype && !dtype.is_float() {
        y = b.map(Round, &[y])?;
    }
    b.cast(y, dtype)
}

fn resample(
    b: &mut Tracer,
    call: &Call,
    x: Value,
    target: &AxisResize,
    (filter, placement): (Filter, CoordinateTransform),
) -> Result<Value> {
    let (axis, length) = (target.axis, b.shape(x)[target.axis].clone());
    let is_empty = b.extents().equal(&target.size, &Dim::ZERO);
    let has_input = is_empty || !b.extents().equal(&length, &Dim::ZERO);
    ensure!(has_input, Invalid, "an empty axis can't be enlarged");
    let (old, new) = (b.extent(&length, F64)?, b.extent(&target.size, F64)?);
    let scale = compute(b, target.scale.map_or(of(new) / old, of))?;
    let region = target.region.unwrap_or([b.scalar(F64, 0.0)?, b.scalar(F64, 1.0)?]);
    let outputs = iota(b, &target.size, 0, 1)?;
    let outputs = b.cast(outputs, F64)?;
    let geometry = Geometry { old, new, scale, region };
    let sources = compute(b, placement.source(outputs, &geometry, filter))?;

    let last = b.extent(&(length - 1), F64)?;
    let clamped = |b: &mut Tracer, at: Value| compute(b, of(at).min(last).max(0.0).cast(I64));
    let is_inside = |at: Value| of(at).at_least(0.0) & of(at).at_most(last);
    let mut y = if let Filter::Nearest(rounding) = filter {
        let nearest = compute(b, rounding.apply(sources, scale))?;
        let nearest = clamped(b, nearest)?;
        gather(b, x, axis, nearest)?
    } else {
        // Antialiasing stretches the filter over the inputs that one output replaces.
        let mut stretch = b.scalar(F64, 1.0)?;
        if call.flag("antialias")? && !is_empty {
            stretch = compute(b, (of(1.0) / scale).max(1.0))?;
        }
        let support = if filter == Filter::Linear { 1.0 } else { 2.0 };
        let radius = compute(b, (of(stretch) * support).then(Ceil).cast(I64))?;
        let radius = single(b.integers(radius)?)?;
        // These have a row for each tap, and a column for each output.
        let taps = of(iota(b, &radius * 2, 0, 2)?) + (Dim::ONE - radius);
        let positions = compute(b, of(sources).then(Floor) + taps.cast(F64))?;
        let offsets = compute(b, (of(positions) - sources) / stretch)?;
        let mut weights = compute(b, filter.weight(offsets))?;
        if call.flag("exclude_outside")? {
            weights = compute(b, is_inside(positions).select(weights, 0.0))?;
        }
        let totals = b.reduce(Sum, weights, &[0])?;
        let shares = of(weights) / of(totals).equals(0.0).select(1.0, totals);
        let tables = [clamped(b, positions)?, compute(b, shares.cast(b.dtype(x)))?];
        weighted_sum(b, x, axis, tables)?
    };
    if placement == CoordinateTransform::Crop {
        let mask = compute(b, is_inside(sources))?;
        let mask = along(b, mask, axis, b.rank(x))?;
        y = compute(b, of(mask).select(y, call.get_or("extrapolation_value", 0.0)?))?;
    }
    Ok(y)
}

/// The sum over the taps of `x` at `positions [taps, outputs]`, times `weights` of that shape.
fn weighted_sum(
    b: &mut Tracer,
    x: Value,
    axis: usize,
    [positions, weights]: [Value; 2],
) -> Result<Value> {
    let rank = b.rank(x);
    let Some(taps) = b.shape(positions)[0].as_usize().filter(|&taps| taps <= MOST_UNROLLED) else {
        let weights = regroup(b, weights, 2..2, &vec![Dim::ONE; rank - axis - 1])?;
        let inputs = gather(b, x, axis, positions)?;
        let terms = compute(b, of(inputs) * weights)?;
        let sums = b.reduce(Sum, terms, &[axis])?;
        return remove_axis(b, sums, axis);
    };
    // Tap by tap, the terms fuse and are never stored.
    let term = |b: &mut Tracer, tap: usize, sum: Option<Value>| {
        let (positions, weights) = (pick(b, positions, 0, tap)?, pick(b, weights, 0, tap)?);
        let (inputs, weights) = (gather(b, x, axis, positions)?, along(b, weights, axis, rank)?);
        compute(b, (of(inputs) * weights).plus(sum))
    };
    let first = term(b, 0, None)?;
    (1..taps).try_fold(first, |sum, tap| term(b, tap, Some(sum)))
}
