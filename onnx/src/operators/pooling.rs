//! Pools.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    filled, flattened, gather, insert_axis, iota, merge_axes, regroup, widen,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::Reduction::{self, ArgMax, Max, Sum};
use graphc_ir::{DType, Dim, Op, Result, Value};
use itertools::Itertools;

use super::indexing::{scatter, take_along};
use super::normalization::{magnitude_to, rescaled, root};
use super::reduction::sum;
use super::window::{AutoPad, Sliding, channels_first, channels_last, locate, spatial_shape};
use crate::call::Call;
use crate::operator::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    many(
        "MaxPool",
        1,
        "auto_pad ceil_mode dilations kernel_shape pads storage_order strides",
        max_pool,
    ),
    one(
        "AveragePool",
        1,
        "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
        |b, call| average_pool(b, call, call.input(0)?),
    )
    .note(
        "What `ceil_mode` adds beyond the pads is never counted, as in PyTorch and ONNX Runtime.",
    ),
    one("LpPool", 1, "auto_pad ceil_mode dilations kernel_shape p pads strides", lp_pool),
    one("GlobalMaxPool", 1, "", global_max_pool),
    one("GlobalAveragePool", 1, "", |b, call| global_average_pool(b, call.input(0)?)),
    one("GlobalLpPool", 1, "p", global_lp_pool),
    one("MaxUnpool", 3, "kernel_shape pads strides", max_unpool),
    one("NhwcMaxPool", 1, "auto_pad ceil_mode dilations kernel_shape pads strides", |b, call| {
        let x = channels_first(b, call.input(0)?)?;
        let [_, sliding] = slidings(b, call, x)?;
        pool(b, Max, x, &sliding)
    })
    .microsoft(),
];

/// How the node slides over `x`: as stated, and with the padding that `ceil_mode` adds.
fn slidings(b: &mut Tracer, call: &Call, x: Value) -> Result<[Sliding; 2]> {
    let extents = spatial_shape(b, x)?;
    let stated = Sliding::over(call, call.require("kernel_shape")?, &extents)?;
    let mut whole = stated.clone();
    if call.flag("ceil_mode")? && AutoPad::of(call)? == AutoPad::Explicit {
        for (axis, extent) in extents.iter().enumerate() {
            let (stride, after) = (stated.window.strides[axis], &stated.window.padding[axis].1);
            // One stride less 1 rounds up, but no window starts in the padding at the end.
            let most =
                b.extents().min(&(after + stride - 1), &(stated.window_size(axis) - 1).into());
            whole.window.padding[axis].1 = b.extents().max(&most, &(after - 1));
            // Padding that no window reads is left out where the extent shows how much that is.
            let count = whole.last_start(axis, extent).div_floor(stride as i64) + 1;
            let needed = whole.covered(axis, &count) - extent - &stated.window.padding[axis].0;
            if let Some(needed) = needed.as_constant() {
                whole.window.padding[axis].1 = needed.max(0).into();
            }
        }
    }
    whole.check_fit(b, &extents)?;
    Ok([stated, whole])
}

/// The IR's pool of `x`, with the channels last.
fn pool(b: &mut Tracer, reduction: Reduction, x: Value, sliding: &Sliding) -> Result<Value> {
    let Sliding { kernel, window } = sliding.clone();
    let x = channels_last(b, x)?;
    b.add(Op::Pool { reduction, kernel, window }, &[x])
}

fn max_pool(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let [_, sliding] = slidings(b, call, x)?;
    let maxima = pool(b, Max, x, &sliding)?;
    let mut outputs = vec![channels_first(b, maxima)?];
    if call.wants(1) {
        outputs.push(max_positions(b, [x, outputs[0]], &sliding, call.flag("storage_order")?)?);
    }
    Ok(outputs)
}

/// Where in the flattened `x` each of `maxima` is first met.
fn max_positions(
    b: &mut Tracer,
    [x, maxima]: [Value; 2],
    sliding: &Sliding,
    is_column_major: bool,
) -> Result<Value> {
    let (mut extents, axes) = (spatial_shape(b, x)?, sliding.kernel.len());
    let mut coordinates = sliding.coordinates(b, &extents)?;
    let [mut positions, is_inside] = locate(b, &coordinates, &extents)?;
    let planes = merge_axes(b, x, 2..axes + 2)?;
    let planes = merge_axes(b, planes, 0..2)?;
    let candidates = gather(b, planes, 1, positions)?;
    let wanted = merge_axes(b, maxima, 0..2)?;
    let wanted = regroup(b, wanted, 1..1, &vec![Dim::ONE; axes])?;
    let is_max = (of(candidates).equals(wanted) | !of(candidates).equals(candidates)) & is_inside;
    let is_max = compute(b, is_max.cast(DType::U8))?;
    let is_max = merge_axes(b, is_max, 1..axes + 1)?;
    let tap = b.reduce(ArgMax, is_max, &[1])?;

    if is_column_major {
        coordinates.reverse();
        extents.reverse();
        [positions, _] = locate(b, &coordinates, &extents)?;
    }
    let positions = merge_axes(b, positions, 0..axes)?;
    let positions = insert_axis(b, positions, 0)?;
    let plane = iota(b, &b.shape(planes)[0], 0, axes + 2)?;
    let positions = compute(b, of(plane) * extents.iter().product::<Dim>() + positions)?;
    let found = take_along(b, positions, 1, tap)?;
    b.reshape(found, &b.shape(maxima))
}

/// The node's average pool of `x`.
pub fn average_pool(b: &mut Tracer, call: &Call, x: Value) -> Result<Value> {
    let [stated, mut whole] = slidings(b, call, x)?;
    let wide = widen(b, x)?;
    let sums = pool(b, Sum, wide, &whole)?;
    let mut counted = spatial_shape(b, x)?;
    if call.flag("count_include_pad")? {
        for (axis, (before, after)) in stated.window.padding.iter().enumerate() {
            let all_after = &whole.window.padding[axis].1;
            let after = b.extents().min(after, all_after);
            counted[axis] = &counted[axis] + before + &after;
            whole.window.padding[axis] = (Dim::ZERO, all_after - after);
        }
    }
    let counts = if !whole.window.is_padded() {
        of(whole.kernel.iter().copied().product::<Dim>())
    } else {
        let ones = filled(b, b.dtype(wide), 1.0, &[vec![Dim::ONE; 2], counted].concat())?;
        of(pool(b, Sum, ones, &whole)?)
    };
    let means = compute(b, (of(sums) / counts).cast(b.dtype(x)))?;
    channels_first(b, means)
}

fn lp_pool(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (x, power) = (call.input(0)?, call.get_or("p", 2_usize)? as f64);
    let [_, sliding] = slidings(b, call, x)?;
    let wide = widen(b, x)?;
    let powers = compute(b, magnitude_to(wide, power))?;
    let sums = pool(b, Sum, powers, &sliding)?;
    let norms = compute(b, root(sums, power).cast(b.dtype(x)))?;
    channels_first(b, norms)
}

fn spatial_axes(b: &Tracer, x: Value) -> Vec<usize> {
    (2..b.rank(x)).collect_vec()
}

fn global_max_pool(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    b.reduce(Max, x, &spatial_axes(b, x))
}

/// The mean of each channel of `x`.
pub fn global_average_pool(b: &mut Tracer, x: Value) -> Result<Value> {
    let wide = widen(b, x)?;
    let means = b.mean(wide, &spatial_axes(b, x))?;
    b.cast(means, b.dtype(x))
}

fn global_lp_pool(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (x, power) = (call.input(0)?, call.get_or("p", 2_usize)? as f64);
    let (wide, axes) = (widen(b, x)?, spatial_axes(b, x));
    let [scaled, scale] = rescaled(b, wide, &axes)?;
    let total = sum(b, magnitude_to(scaled, power), &axes)?;
    compute(b, (root(total, power) * scale).cast(b.dtype(x)))
}

fn max_unpool(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, positions] = call.inputs()?;
    let extents = spatial_shape(b, x)?;
    let sliding = Sliding::over(call, call.require("kernel_shape")?, &extents)?;
    let mut shape = b.shape(x);
    for (axis, (before, after)) in sliding.window.padding.iter().enumerate() {
        shape[axis + 2] = sliding.covered(axis, &extents[axis]) - before - after;
    }
    if let Some(stated) = call.optional(2) {
        shape = b.integers(stated)?;
    }
    let blank = filled(b, b.dtype(x), 0.0, &shape)?;
    let blank = flattened(b, blank)?;
    let flat = scatter(b, [blank, positions, x], None)?;
    b.reshape(flat, &shape)
}
