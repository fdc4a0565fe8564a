//! Operators that read an image between its pixels, at places that data decides.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    as_indices, as_real, cut_evenly, extent_of, filled, flattened, gather, insert_axis, iota,
    merge_axes, pick, pinned, regroup, split_axis, stack, swap_last, widen,
};
use graphc_frontend::formula::{Formula, compute, of};
use graphc_ir::Function::{Abs, Floor, Round};
use graphc_ir::{DType, Dim, Op, Result, RoiAlign, Value, ensure};
use itertools::Itertools;

use super::convolution::{finish, fixed_weights};
use super::window::{Sliding, channels_first, channels_last, locate, spatial_shape};
use crate::call::Call;
use crate::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("GridSample", 2, "align_corners mode padding_mode", grid_sample),
    one("AffineGrid", 2, "align_corners", affine_grid),
    one(
        "RoiAlign",
        3,
        "coordinate_transformation_mode mode output_height output_width sampling_ratio \
         spatial_scale",
        roi_align,
    ),
    one("DeformConv", 5, "dilations group kernel_shape offset_group pads strides", deform_conv),
];

/// Whole coordinates along one axis, as floats, and their weights.
type Taps = Vec<[Value; 2]>;

fn linear_taps(b: &mut Tracer, coordinate: Formula) -> Result<Taps> {
    let coordinate = compute(b, coordinate)?;
    let low = b.map(Floor, &[coordinate])?;
    let fraction = compute(b, of(coordinate) - low)?;
    Ok(vec![[low, compute(b, of(1.0) - fraction)?], [compute(b, of(low) + 1.0)?, fraction]])
}

fn cubic_taps(b: &mut Tracer, coordinate: Formula) -> Result<Taps> {
    const A: f64 = -0.75;
    let [[low, rest], [high, fraction]] = linear_taps(b, coordinate)?[..] else { unreachable!() };
    let near = |d: Value| (of(d) * (A + 2.0) - (A + 3.0)) * d * d + 1.0;
    // The outer piece of the filter at distance `1 + d`, factored.
    let far = |d: Value, one_minus_d: Value| of(d) * one_minus_d * one_minus_d * A;
    let taps = [
        (of(low) - 1.0, far(fraction, rest)),
        (of(low), near(fraction)),
        (of(high), near(rest)),
        (of(high) + 1.0, far(rest, fraction)),
    ];
    taps.into_iter().map(|(at, weight)| Ok([compute(b, at)?, compute(b, weight)?])).collect()
}

/// Adds the weighted pixels of `x [N, C, ..]` at every combination of one tap per axis, giving
/// the shape that `images` and the taps broadcast to, and then C. Pixels outside count as 0.
fn interpolate(b: &mut Tracer, x: Value, images: Value, taps: &[Taps]) -> Result<Value> {
    let extents = spatial_shape(b, x)?;
    ensure!(taps.len() == extents.len(), Invalid, "it needs one coordinate for each spatial axis");
    let pixels = channels_last(b, x)?;
    let pixels = merge_axes(b, pixels, 0..b.rank(x) - 1)?;
    let mut total: Option<Value> = None;
    for corner in taps.iter().multi_cartesian_product() {
        let whole: Vec<_> = corner.iter().map(|tap| b.cast(tap[0], DType::I64)).try_collect()?;
        let [position, is_inside] = locate(b, &whole, &extents)?;
        let position = compute(b, of(images) * extents.iter().product::<Dim>() + position)?;
        let weight = corner[1..].iter().fold(of(corner[0][1]), |weight, tap| weight * tap[1]);
        let weight = compute(b, weight)?;
        let (weight, is_inside) = (
            insert_axis(b, weight, b.rank(weight))?,
            insert_axis(b, is_inside, b.rank(is_inside))?,
        );
        let term = of(is_inside).select(of(gather(b, pixels, 0, position)?) * weight, 0.0);
        total = Some(compute(b, term.plus(total))?);
    }
    Ok(total.unwrap_or(x))
}

/// What lies outside an image.
#[derive(Clone, Copy)]
enum Outside {
    Zeros,
    Border,
    Reflection,
}

impl Outside {
    /// The coordinate that stands for `at`. Mirrors stand `margin` beyond the outer pixels.
    fn fold(self, b: &mut Tracer, at: Value, extent: &Dim, margin: f64) -> Result<Value> {
        let last = b.extent(&(extent - 1), b.dtype(at))?;
        let folded = match self {
            Self::Zeros => return Ok(at),
            Self::Border => of(at),
            Self::Reflection => {
                let period = compute(b, (of(last) * 2.0 + 4.0 * margin).max(1.0))?;
                let turned = compute(b, (of(at) + margin).then(Abs) % period)?;
                of(turned).min(of(period) - turned) - margin
            }
        };
        compute(b, folded.clamp(0.0, last))
    }
}

fn grid_sample(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, grid] = call.inputs()?;
    let modes = [("linear", 2), ("bilinear", 2), ("nearest", 1), ("cubic", 4), ("bicubic", 4)];
    let outsides = [
        ("zeros", Outside::Zeros),
        ("border", Outside::Border),
        ("reflection", Outside::Reflection),
    ];
    let (width, outside) = (call.choice("mode", &modes)?, call.choice("padding_mode", &outsides)?);
    let margin = if call.flag("align_corners")? { 0.0 } else { 0.5 };
    let (extents, last) = (spatial_shape(b, x)?, b.rank(x) - 1);
    let fits = b.rank(grid) == b.rank(x) && pinned(b, &extent_of(b, grid, -1)?)? == extents.len();
    ensure!(fits, Invalid, "its grid needs one coordinate for each spatial axis");
    let wide = as_real(b, x)?;

    let mut all_taps = Vec::new();
    for (axis, extent) in extents.iter().enumerate() {
        let unit = of(pick(b, grid, last, extents.len() - 1 - axis)?).cast(b.dtype(wide));
        let span = if margin == 0.0 { extent - 1 } else { extent.clone() };
        let coordinate = (unit + 1.0) * span * 0.5 - margin;
        let mut taps = match width {
            1 => vec![[compute(b, coordinate.then(Round))?, b.scalar(b.dtype(wide), 1.0)?]],
            2 => linear_taps(b, coordinate)?,
            _ => cubic_taps(b, coordinate)?,
        };
        for [at, _] in &mut taps {
            *at = outside.fold(b, *at, extent, margin)?;
        }
        all_taps.push(taps);
    }
    let images = iota(b, extent_of(b, x, 0)?, 0, last)?;
    let samples = interpolate(b, wide, images, &all_taps)?;
    let samples = b.cast(samples, b.dtype(x))?;
    channels_first(b, samples)
}

fn affine_grid(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [transforms, size] = call.inputs()?;
    let (wide, size) = (widen(b, transforms)?, b.integers(size)?);
    ensure!(size.len() > 2, Invalid, "its size has no spatial axis");
    let (extents, dtype) = (&size[2..], b.dtype(wide));
    let mut components = Vec::new();
    for (axis, extent) in extents.iter().enumerate().rev() {
        let doubled = of(iota(b, extent, axis, extents.len())?).cast(dtype) * 2.0;
        let unit = match call.flag("align_corners")? {
            true => doubled / of(extent - 1).cast(dtype).max(1.0),
            false => (doubled + 1.0) / extent,
        };
        let unit = compute(b, unit - 1.0)?;
        components.push(b.broadcast(unit, extents)?);
    }
    components.push(filled(b, dtype, 1.0, extents)?);
    let points = stack(b, &components, extents.len())?;
    let points = merge_axes(b, points, 0..extents.len())?;
    let wide = swap_last(b, wide)?;
    let moved = b.matmul(points, wide)?;
    let moved = regroup(b, moved, 1..2, extents)?;
    b.cast(moved, b.dtype(transforms))
}

fn roi_align(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, regions, images] = call.inputs()?;
    let wide = widen(b, x)?;
    let default = if call.opset() < 16 { "output_half_pixel" } else { "half_pixel" };
    let shifts =
        [default, "half_pixel", "output_half_pixel"].map(|mode| (mode, mode == "half_pixel"));
    let is_shifted = call.choice("coordinate_transformation_mode", &shifts)?;
    let corners = of(regions).cast(b.dtype(wide)) * call.get_or("spatial_scale", 1.0)?;
    let corners = compute(b, corners - if is_shifted { 0.5 } else { 0.0 })?;
    let corners = b.reshape(corners, &[b.graph()[images].ty.elements(), 4.into()])?;
    let [start, end] = cut_evenly(b, corners, 1)?;
    let size = of(end) - start;
    let size = compute(b, if is_shifted { size } else { size.max(1.0) })?;

    let attributes = RoiAlign {
        bins: [call.get_or("output_height", 1)?, call.get_or("output_width", 1)?],
        samples: call.get_or("sampling_ratio", 0_i64)?.try_into().unwrap_or(0),
        max: call.choice("mode", &[("avg", false), ("max", true)])?,
    };
    let images = flattened(b, images)?;
    let operands = [channels_last(b, wide)?, b.concat(&[start, size], 1)?, as_indices(b, images)?];
    let bins = b.add(Op::RoiAlign(attributes), &operands)?;
    let bins = b.cast(bins, b.dtype(x))?;
    channels_first(b, bins)
}

fn deform_conv(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, w, offsets] = call.inputs()?;
    let (extents, (w, kernel)) = (spatial_shape(b, x)?, fixed_weights(b, call, w)?);
    let (axes, batch) = (extents.len(), extent_of(b, x, 0)?);
    let (groups, offset_groups) =
        (call.get_or("group", 1_usize)?, call.get_or("offset_group", 1_usize)?);
    let sliding = Sliding::over(call, kernel, &extents)?;
    let (outputs, kernel) =
        (sliding.positions(&extents), sliding.kernel.iter().map(|&n| n.into()).collect_vec());

    // Each group of channels that shares its offsets is an image of its own.
    let planes = widen(b, x)?;
    let planes = split_axis(b, planes, 1, offset_groups)?;
    let planes = merge_axes(b, planes, 0..2)?;
    let (dtype, images) = (b.dtype(planes), &batch * offset_groups);
    let leading = [std::slice::from_ref(&images), &kernel].concat();
    let offsets = b.reshape(offsets, &[&leading[..], &[axes.into()], &outputs].concat())?;
    let mut taps = Vec::new();
    for (axis, regular) in sliding.coordinates(b, &extents)?.into_iter().enumerate() {
        let offset = pick(b, offsets, axes + 1, axis)?;
        taps.push(linear_taps(b, of(offset).cast(dtype) + of(regular).cast(dtype))?);
    }
    let images = iota(b, images, 0, 2 * axes + 1)?;
    let mut samples = interpolate(b, planes, images, &taps)?;
    if let Some(mask) = call.optional(4) {
        let mask = b.reshape(mask, &[&leading[..], &outputs, &[Dim::ONE]].concat())?;
        samples = compute(b, of(samples) * of(mask).cast(dtype))?;
    }

    let (tap_count, pixels) = (kernel.iter().product(), outputs.iter().product());
    let samples =
        regroup(b, samples, 0..2 * axes + 1, &[batch, offset_groups.into(), tap_count, pixels])?;
    let columns = b.transpose(samples, &[0, 3, 1, 4, 2])?;
    let columns = merge_axes(b, columns, 2..5)?;
    let columns = split_axis(b, columns, 2, groups)?;
    let columns = b.move_axis(columns, 2, 1)?;
    let w = b.cast(w, dtype)?;
    let w = merge_axes(b, w, 1..axes + 2)?;
    let w = split_axis(b, w, 0, groups)?;
    let w = swap_last(b, w)?;
    let accumulators = b.matmul(columns, w)?;
    let accumulators = b.move_axis(accumulators, 1, 2)?;
    let accumulators = merge_axes(b, accumulators, 2..4)?;
    let accumulators = regroup(b, accumulators, 1..2, &outputs)?;
    finish(b, [x, accumulators], call.optional(3))
}
