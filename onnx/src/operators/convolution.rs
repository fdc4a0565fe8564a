//! Convolutions.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    along, extent_of, filled, flattened, known_integers, merge_axes, pinned, regroup, shape_of,
    share, split_axis,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::Function::Silu;
use graphc_ir::{Dim, Op, Reduction, Result, Span, Value, Window, ensure};
use itertools::Itertools;

use super::activation::activation;
use super::indexing::scatter;
use super::window::{Sliding, channels_first, channels_last, locate, spatial_shape};
use crate::call::Call;
use crate::operator::{Operator, many, one};

/// The attributes of every plain convolution.
pub const CONV: &str = "auto_pad dilations group kernel_shape pads strides";

pub const OPERATORS: &[Operator] = &[
    one("Conv", 3, CONV, conv),
    many("CausalConvWithState", 4, "activation dilation", |b, call| {
        convolve_causally(b, call, call.input(0)?, call.optional(3))
    }),
    one("Col2Im", 3, "dilations pads strides", columns_to_image),
    one(
        "FusedConv",
        4,
        "activation activation_params auto_pad dilations group kernel_shape pads strides",
        fused_conv,
    )
    .microsoft(),
];

/// Weights, whose shape can't stay symbolic, and the sizes of their kernel.
pub fn fixed_weights(b: &mut Tracer, call: &Call, w: Value) -> Result<(Value, Vec<usize>)> {
    spatial_shape(b, w)?;
    let shape: Vec<_> = b.shape(w).iter().map(|dim| pinned(b, dim)).try_collect()?;
    let kernel = shape[2..].to_vec();
    let agrees = call.get::<Vec<usize>>("kernel_shape")?.is_none_or(|stated| stated == kernel);
    ensure!(agrees, Invalid, "kernel_shape is not the shape of the weights");
    Ok((b.reshape(w, &shape.into_iter().map(Dim::from).collect_vec())?, kernel))
}

/// The IR's convolution of `x [N, C, ..]` by `w [O, C / groups, ..]`, with the channels last.
fn slide(
    b: &mut Tracer,
    [x, w]: [Value; 2],
    zeros: Option<[Value; 2]>,
    window: Window,
    groups: usize,
) -> Result<Value> {
    let channels = pinned(b, &extent_of(b, x, 1)?)?;
    let x = regroup(b, x, 1..2, &[channels.into()])?;
    let mut operands = vec![channels_last(b, x)?, channels_last(b, w)?];
    if let Some([x_zero, w_zero]) = zeros {
        operands.push(b.reshape(x_zero, &[])?);
        let w_zero = if b.rank(w_zero) == 0 { w_zero } else { along(b, w_zero, 0, b.rank(w))? };
        operands.push(b.aligned_to(w_zero, &b.shape(operands[1]))?);
    }
    b.add(Op::Conv { window, groups }, &operands)
}

/// The accumulators of the node's convolution, with the channels last.
pub fn convolve(
    b: &mut Tracer,
    call: &Call,
    [x, w]: [Value; 2],
    zeros: Option<[Value; 2]>,
) -> Result<Value> {
    let (w, kernel) = fixed_weights(b, call, w)?;
    let extents = spatial_shape(b, x)?;
    let sliding = Sliding::over(call, kernel, &extents)?;
    sliding.check_fit(b, &extents)?;
    slide(b, [x, w], zeros, sliding.window, call.get_or("group", 1)?)
}

/// Channels-last accumulators plus a bias, as a tensor like the input `x`.
pub fn finish(b: &mut Tracer, [x, accumulators]: [Value; 2], bias: Option<Value>) -> Result<Value> {
    let bias = bias.map(|bias| b.aligned_to(bias, &b.shape(accumulators))).transpose()?;
    let bias = bias.map(|bias| of(bias).cast(b.dtype(accumulators)));
    let result = compute(b, of(accumulators).plus(bias).cast(b.dtype(x)))?;
    channels_first(b, result)
}

fn conv(b: &mut Tracer, call: &Call) -> Result<Value> {
    let accumulators = convolve(b, call, call.inputs()?, None)?;
    finish(b, [call.input(0)?, accumulators], call.optional(2))
}

fn fused_conv(b: &mut Tracer, call: &Call) -> Result<Value> {
    let plain = conv(b, call)?;
    let y = compute(b, of(plain).plus(call.optional(3)))?;
    let mut given = call.get_or::<&[f32]>("activation_params", &[])?.iter();
    let mut next = |default| given.next().map_or(default, |&parameter| f64::from(parameter));
    let formula = match call.get("activation")? {
        None => of(y),
        Some("Clip") => of(y).clamp(next(f64::NEG_INFINITY), next(f64::INFINITY)),
        Some(name) => activation(name, y, |_, default| Ok(next(default)))?,
    };
    compute(b, formula)
}

/// The node's causal convolution of `x [N, C, L]`, and the state that follows `past`.
pub fn convolve_causally(
    b: &mut Tracer,
    call: &Call,
    x: Value,
    past: Option<Value>,
) -> Result<Vec<Value>> {
    let w = call.input(1)?;
    let ([batch, channels, length], [_, _, taps]) = (shape_of(b, x)?, shape_of(b, w)?);
    let dilation = call.get_or("dilation", 1_usize)?;
    let history = (taps - 1) * dilation;
    let past = match past {
        Some(past) => b.broadcast(past, &[batch, channels.clone(), history.clone()])?,
        None => filled(b, b.dtype(x), 0.0, &[batch, channels.clone(), history.clone()])?,
    };
    let all = b.concat(&[past, x], 2)?;
    let (w, _) = fixed_weights(b, call, w)?;
    let window = Window::unpadded(vec![1], vec![dilation]);
    let groups = pinned(b, &channels)?;
    let accumulators = slide(b, [all, w], None, window, groups)?;
    let mut y = finish(b, [x, accumulators], call.optional(2))?;
    if call.choice("activation", &[("none", false), ("silu", true), ("swish", true)])? {
        y = b.map(Silu, &[y])?;
    }
    Ok(vec![y, b.slice_axis(all, 2, Span::new(length, history))?])
}

fn columns_to_image(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, image, block] = call.inputs()?;
    let ([batch, rows, _], image) = (shape_of(b, x)?, b.integers(image)?);
    let kernel = known_integers(b, block)?.into_iter().map(|n| n.max(0) as usize).collect_vec();
    let taps: Dim = kernel.iter().copied().product();
    let coordinates = Sliding::over(call, kernel, &image)?.coordinates(b, &image)?;
    let [positions, is_inside] = locate(b, &coordinates, &image)?;
    // What falls in the padding goes to one spare pixel.
    let pixels: Dim = image.iter().product();
    let positions = compute(b, of(is_inside).select(positions, &pixels))?;
    let positions = flattened(b, positions)?;

    let channels = share(b, &rows, taps)?;
    let columns = split_axis(b, x, 1, &channels)?;
    let columns = merge_axes(b, columns, 2..4)?;
    let columns = b.move_axis(columns, 2, 0)?;
    let blank = filled(b, b.dtype(x), 0.0, &[&pixels + 1, batch, channels])?;
    let accumulators = scatter(b, [blank, positions, columns], Some(Reduction::Sum))?;
    let accumulators = b.slice_axis(accumulators, 0, Span::whole(&pixels))?;
    let accumulators = b.move_axis(accumulators, 0, 2)?;
    regroup(b, accumulators, 2..3, &image)
}
