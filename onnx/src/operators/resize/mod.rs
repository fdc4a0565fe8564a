//! Resizing, one axis at a time: each output is a weighted sum of a few gathered inputs.

mod filter;

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    along, axes_in, check_table, gather, integer_table, known_floats, pinned, widen,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::Function::Round;
use graphc_ir::{DType, Dim, Result, Tensor, Value, bail, ensure};
use itertools::Itertools;

use self::filter::{CoordinateTransform, Filter, Geometry, NearestMode, repeats};
use crate::arguments::non_empty;
use crate::call::Call;
use crate::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one(
        "Resize",
        4,
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside \
         extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
        resize,
    )
    .note("Each size is compiled, except in nearest upsampling by a whole factor."),
    one("Upsample", 2, "mode scales", resize),
];

/// What becomes of one axis.
struct AxisResize {
    axis: usize,
    size: Dim,
    /// Unless it is just the new size over the old.
    scale: Option<f64>,
    /// The part of the axis that is kept, from 0 to 1.
    region: [f64; 2],
}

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

/// The new size of each of `axes`, and its scale if that is not just the ratio of sizes.
fn new_sizes(b: &mut Tracer, call: &Call, old: &[Dim]) -> Result<Vec<(Dim, Option<f64>)>> {
    if let Some(sizes) = non_empty(b, call, 3) {
        let sizes = b.integers(sizes)?;
        type Choose = fn(f64, f64) -> f64;
        let policies: [(_, Option<Choose>); 3] =
            [("stretch", None), ("not_larger", Some(f64::min)), ("not_smaller", Some(f64::max))];
        let Some(choose) = call.choice("keep_aspect_ratio_policy", &policies)? else {
            return Ok(sizes.into_iter().map(|size| (size, None)).collect());
        };
        let mut numbers =
            |dims: &[Dim]| dims.iter().map(|dim| pinned(b, dim)).collect::<Result<Vec<_>>>();
        let (old, new) = (numbers(old)?, numbers(&sizes)?);
        let ratios = old.iter().zip(new).map(|(&old, new)| new as f64 / old as f64);
        let scale = ratios.reduce(choose).unwrap_or(1.0);
        return Ok(old
            .iter()
            .map(|&old| (((old as f64 * scale + 0.5) as i64).into(), Some(scale)))
            .collect());
    }
    let given = non_empty(b, call, if is_early(call) { 1 } else { 2 });
    let scales = match (given, call.get::<&[f32]>("scales")?) {
        (Some(scales), _) => known_floats(b, scales)?,
        (None, Some(scales)) => scales.iter().map(|&scale| scale.into()).collect(),
        (None, None) => bail!(Invalid, "it has neither scales nor sizes"),
    };
    ensure!(scales.len() == old.len(), Invalid, "each axis needs one scale");
    let scaled = |(old, scale): (&Dim, f64)| {
        ensure!(scale > 0.0, Invalid, "a scale is {scale}");
        if scale.fract() == 0.0 {
            return Ok((old * scale as i64, None));
        }
        // In f32, as other engines do: 10 times 0.7 is then 7.
        Ok((((pinned(b, old)? as f32 * scale as f32) as i64).into(), Some(scale)))
    };
    old.iter().zip(scales).map(scaled).collect()
}

fn targets(
    b: &mut Tracer,
    call: &Call,
    shape: &[Dim],
    placement: CoordinateTransform,
) -> Result<Vec<AxisResize>> {
    let axes = match call.get("axes")? {
        Some(axes) => axes_in(axes, shape.len())?,
        None => (0..shape.len()).collect(),
    };
    let sizes = new_sizes(b, call, &axes.iter().map(|&axis| shape[axis].clone()).collect_vec())?;
    let count = axes.len();
    let bounds = match placement {
        CoordinateTransform::Crop => known_floats(b, call.input(1)?)?,
        _ => [vec![0.0; count], vec![1.0; count]].concat(),
    };
    ensure!(
        [sizes.len() * 2, bounds.len()] == [count * 2; 2],
        Invalid,
        "its lists differ in length"
    );
    let target = |(index, (axis, (size, scale)))| AxisResize {
        axis,
        size,
        scale,
        region: [bounds[index], bounds[count + index]],
    };
    Ok(axes.into_iter().zip(sizes).enumerate().map(target).collect())
}

fn resize(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (x, (filter, placement)) = (call.input(0)?, method(call)?);
    let (shape, dtype) = (b.shape(x), b.dtype(x));
    let targets = targets(b, call, &shape, placement)?;
    // PyTorch and ONNX Runtime leave an image alone if its scales are too near 1 to change its size.
    if placement != CoordinateTransform::Crop
        && targets.iter().any(|target| target.scale.is_some())
        && targets.iter().all(|target| b.extents().equal(&target.size, &shape[target.axis]))
    {
        return Ok(x);
    }
    let mut y = match filter {
        Filter::Nearest(_) => x,
        _ if dtype.is_float() => widen(b, x)?,
        _ => b.cast(x, if dtype.size() < 4 { DType::F32 } else { DType::F64 })?,
    };
    // Gathering along the last axis costs most, so it is done before the tensor grows.
    for target in targets.into_iter().rev() {
        let is_plain = target.scale.is_none_or(|scale| scale == 1.0) && target.region == [0.0, 1.0];
        let (axis, old) = (target.axis, &shape[target.axis]);
        y = match target.size.div_exact(old).and_then(|factor| factor.as_usize()) {
            Some(1) if is_plain => y,
            Some(factor) if is_plain && repeats(filter, placement) => {
                b.repeat(y, axis, factor.into())?
            }
            _ => {
                let (old, new) = (pinned(b, old)? as f64, pinned(b, &target.size)? as f64);
                ensure!(old > 0.0 || new == 0.0, Invalid, "an empty axis can't be enlarged");
                let scale = target.scale.unwrap_or(new / old);
                let geometry = Geometry { old, new, scale, region: target.region };
                resample(b, call, (y, axis), (filter, placement), &geometry)?
            }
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
    (x, axis): (Value, usize),
    (filter, placement): (Filter, CoordinateTransform),
    geometry: &Geometry,
) -> Result<Value> {
    let (count, last) = (geometry.new as usize, (geometry.old - 1.0).max(0.0));
    let scale = geometry.scale;
    check_table(b, &[count])?;
    let sources =
        (0..count).map(|output| placement.source(output as f64, geometry, filter)).collect_vec();
    let take = |b: &mut Tracer, positions: &mut dyn Iterator<Item = f64>| {
        let positions = positions.map(|at| at.clamp(0.0, last) as i64).collect_vec();
        let positions = integer_table(b, &positions)?;
        gather(b, x, axis, positions)
    };
    let table = |b: &mut Tracer, dtype, numbers: &mut dyn Iterator<Item = f64>| {
        let numbers = b.constant(Tensor::from_floats(dtype, &[count], numbers)?)?;
        along(b, numbers, axis, b.rank(x))
    };

    let mut y = if let Filter::Nearest(rounding) = filter {
        take(b, &mut sources.iter().map(|&at| rounding.apply(at, scale < 1.0)))?
    } else {
        // Antialiasing stretches the filter over the inputs that one output replaces.
        let stretch =
            if call.flag("antialias")? && count > 0 { scale.recip().max(1.0) } else { 1.0 };
        let radius = (if filter == Filter::Linear { 1.0 } else { 2.0 } * stretch).ceil() as usize;
        check_table(b, &[count, 2, radius])?;
        let excludes_outside = call.flag("exclude_outside")?;
        let position = |source: f64, tap: usize| source.floor() + tap as f64 + 1.0 - radius as f64;
        let weight = |source: f64, tap| match position(source, tap) {
            at if excludes_outside && !(0.0..=last).contains(&at) => 0.0,
            at => filter.weight((at - source) / stretch),
        };
        let total = |&source: &f64| (0..2 * radius).map(|tap| weight(source, tap)).sum::<f64>();
        let totals =
            sources.iter().map(total).map(|sum| if sum == 0.0 { 1.0 } else { sum }).collect_vec();
        let term = |b: &mut Tracer, tap, sum: Option<Value>| {
            let inputs = take(b, &mut sources.iter().map(|&source| position(source, tap)))?;
            let mut weights =
                sources.iter().zip(&totals).map(|(&at, total)| weight(at, tap) / total);
            let weights = table(b, b.dtype(x), &mut weights)?;
            compute(b, (of(inputs) * weights).plus(sum))
        };
        let first = term(b, 0, None)?;
        (1..2 * radius).try_fold(first, |sum, tap| term(b, tap, Some(sum)))?
    };
    let is_outside = |source: &f64| !(0.0..=last).contains(source);
    if placement == CoordinateTransform::Crop && sources.iter().any(is_outside) {
        let mask = table(b, DType::Bool, &mut sources.iter().map(|at| f64::from(is_outside(at))))?;
        y = compute(b, of(mask).select(call.get_or("extrapolation_value", 0.0)?, y))?;
    }
    Ok(y)
}
