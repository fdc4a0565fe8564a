//! What keeps the method's rounding errors in bounds on floats.
//!
//! A result errs by a share of the greatest input of its whole patch, and not of the nine pixels
//! that it reads. Where that matters by design, the conv stays direct. Where it matters for some
//! input, the pixels concerned are computed again directly.

use std::collections::HashSet;

use graphc_ir::Function::{Abs, Div, LessEqual, Max, Min, Mul, Not, Quantize};
use graphc_ir::{Builder, DType, Dim, Graph, Op, Reduction, Result, Span, Value};

use super::Layer;
use super::transform::{INPUTS, RESULTS};

use crate::Context;

/// How much greater than a pixel's own inputs those of its patch may be.
const MOST_CONTRAST: f64 = 64.0;

/// A bound on how much the input and output transforms together magnify a value: 10² · 19².
const MOST_GAIN: f64 = 36_100.0;

/// The values that reach a comparison or the like with no matmul or conv on the way. A direct conv
/// gives equal windows equal results, which such an op may count on.
pub(crate) fn compared_values(graph: &Graph, context: &Context) -> HashSet<Value> {
    let outputs = graph.outputs().iter().map(|&(_, output)| output);
    let mut compared = HashSet::from_iter(outputs.filter(|_| context.are_outputs_compared));
    for value in graph.live_values().into_iter().rev() {
        let node = &graph[value];
        let passes_on = match node.op {
            Op::MatMul
            | Op::QuantizedMatMul(_)
            | Op::Conv { .. }
            | Op::Map(Quantize, _)
            | Op::QuantizeRows(..) => false,
            _ => compared.contains(&value) || graph.is_discontinuous(value),
        };
        compared.extend(node.operands.iter().filter(|_| passes_on));
    }
    compared
}

/// Whether the weights `w` give exact results on inputs such as masks and pixels.
pub(super) fn may_sum_exactly(graph: &Graph, w: Value) -> Result<bool> {
    for value in graph.ancestors([w], |_| false) {
        if let Op::Constant(constant) = &graph[value].op
            && !constant.is_coarse()?
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A bool for each pixel of the layer's whole patches: whether its patch has an input that is far
/// greater than its own, that could overflow, or that is NaN.
pub(super) fn spoilt_pixels(b: &mut Builder, layer: &Layer, x: Value, w: Value) -> Result<Value> {
    let magnitudes = b.map(Abs, &[x])?;
    let of_pixels = b.reduce(Reduction::Max, magnitudes, &[3])?;
    let of_pixels = layer.padded(b, of_pixels)?;
    let of_windows = sliding_max(b, of_pixels, 3, 1)?;
    let of_windows = layer.cropped(b, of_windows)?;
    let of_patches = sliding_max(b, of_pixels, INPUTS, RESULTS)?;
    let of_patches = b.repeat(of_patches, 1, RESULTS.into())?;
    let of_patches = b.repeat(of_patches, 2, RESULTS.into())?;
    let whole = b.shape(of_patches);
    let of_patches = layer.cropped(b, of_patches)?;

    let allowed = [b.map_with(Mul, of_windows, MOST_CONTRAST)?, greatest_safe_input(b, layer, w)?];
    let allowed = b.map(Min, &allowed)?;
    let is_sound = b.map(LessEqual, &[of_patches, allowed])?;
    let is_spoilt = b.map(Not, &[is_sound])?;
    let margins = whole.iter().zip(b.shape(is_spoilt)).map(|(all, own)| (Dim::ZERO, all - own));
    let no = b.scalar(DType::Bool, 0.0)?;
    b.pad(is_spoilt, margins.collect(), no)
}

/// The maximum of each square of `side` pixels, `step` apart. As maps on slices, its vectors run
/// along the width; a pool's would run along the one channel.
fn sliding_max(b: &mut Builder, mut x: Value, side: usize, step: usize) -> Result<Value> {
    for axis in [1, 2] {
        let count = (&b.shape(x)[axis] - side).div_floor(step as i64) + 1;
        let span = |start: usize| Span { step: step as i64, ..Span::new(start, &count) };
        let mut greatest = b.slice_axis(x, axis, span(0))?;
        for start in 1..side {
            let line = b.slice_axis(x, axis, span(start))?;
            greatest = b.map(Max, &[greatest, line])?;
        }
        x = greatest;
    }
    Ok(x)
}

/// The magnitude up to which no intermediate overflows. It is NaN or 0 if a weight is not finite.
fn greatest_safe_input(b: &mut Builder, layer: &Layer, w: Value) -> Result<Value> {
    let magnitudes = b.map(Abs, &[w])?;
    let greatest = b.reduce(Reduction::Max, magnitudes, &[0, 1, 2, 3])?;
    let gain = b.map_with(Max, greatest, 1.0)?;
    let headroom = f64::from(f32::MAX) / MOST_GAIN / layer.channels as f64;
    let headroom = b.scalar(DType::F32, headroom)?;
    b.map(Div, &[headroom, gain])
}
