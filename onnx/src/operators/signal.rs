//! Fourier transforms, window functions and mel filters.

use std::f64::consts::TAU;

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    axis_in, check_table, extent_of, gather, insert_axis, iota, known_floats, known_integer,
    merge_axes, pad_axis, pinned, regroup, shape_of, single, widen,
};
use graphc_frontend::formula::{compute, of};
use graphc_heuristics::tuning::rows::LONGEST_DFT_BY_MATMUL;
use graphc_ir::Function::Cos;
use graphc_ir::{DType, Dim, Op, Result, Span, Tensor, Value, ensure};
use itertools::Itertools;

use crate::call::Call;
use crate::operator::{Operator, one};

const WINDOW: &str = "output_datatype periodic";

pub const OPERATORS: &[Operator] = &[
    one("DFT", 3, "axis inverse onesided", dft),
    one("STFT", 4, "onesided", short_time_dft),
    one("HannWindow", 1, WINDOW, |b, call| cosine_window(b, call, &[0.5, -0.5])),
    one("BlackmanWindow", 1, WINDOW, |b, call| cosine_window(b, call, &[0.42, -0.5, 0.08])),
    one("HammingWindow", 1, "alpha beta output_datatype periodic", hamming_window),
    one("MelWeightMatrix", 5, "output_datatype", mel_weights),
];

/// The transform of length `length` of `x [.., n, 1 or 2]`, which is cut or padded to suit.
///
/// With one side, a forward transform gives half the spectrum, and an inverse one takes half and
/// gives a real signal.
fn transform(
    b: &mut Tracer,
    x: Value,
    length: &Dim,
    is_inverse: bool,
    has_one_side: bool,
) -> Result<Value> {
    let (parts, axis) = (pinned(b, &extent_of(b, x, -1)?)?, axis_in(-2, b.rank(x))?);
    ensure!(parts == 1 || parts == 2, Invalid, "its last axis must have extent 1 or 2");
    let (given, gives_real) = (extent_of(b, x, -2)?, is_inverse && has_one_side);
    let takes = if gives_real { length.div_floor(2) + 1 } else { length.clone() };
    let takes = b.extents().min(&takes, &given);
    let signal = regroup(b, x, axis + 1..axis + 2, &[parts.into()])?;
    let signal = b.slice_axis(signal, axis, Span::whole(&takes))?;
    let signal = widen(b, signal)?;

    let by_fft = |b: &mut Tracer, mut signal: Value| {
        let axis = b.rank(signal) - 2;
        if gives_real {
            // Each frequency also stands for its mirror image, unless it is its own.
            let is_own = (of(iota(b, &takes, 0, 2)?) * 2.0 % length).equals(0.0);
            signal = compute(b, of(signal) * is_own.select(of(1.0).cast(b.dtype(signal)), 2.0))?;
        }
        let signal = pad_axis(b, signal, axis, (Dim::ZERO, length - &takes), 0.0)?;
        let op = Op::Fft { inverse: is_inverse, one_sided: has_one_side && !is_inverse };
        let mut result = b.add(op, &[signal])?;
        if gives_real {
            result = b.slice_axis(result, axis + 1, Span::new(0, 1))?;
        }
        if is_inverse { compute(b, of(result) / length) } else { Ok(result) }
    };
    let is_short = |dim: &Dim| dim.as_usize().is_some_and(|it| it <= LONGEST_DFT_BY_MATMUL);
    let result = match is_short(length) && is_short(&takes) && b.dtype(signal) == DType::F32 {
        true => by_matmul(b, signal, by_fft)?,
        false => by_fft(b, signal)?,
    };
    b.cast(result, b.dtype(x))
}

/// Applies a linear function of the last two axes as a matrix: its result for each unit vector.
fn by_matmul(
    b: &mut Tracer,
    x: Value,
    function: impl FnOnce(&mut Tracer, Value) -> Result<Value>,
) -> Result<Value> {
    let (shape, axis) = (b.shape(x), b.rank(x) - 2);
    let size = &shape[axis] * &shape[axis + 1];
    let units = of(iota(b, &size, 0, 2)?).equals(iota(b, &size, 1, 2)?).cast(DType::F64);
    let units = compute(b, units)?;
    let units = regroup(b, units, 1..2, &shape[axis..])?;
    let images = function(b, units)?;
    let matrix = merge_axes(b, images, 1..3)?;
    let matrix = b.cast(matrix, b.dtype(x))?;
    let rows = merge_axes(b, x, axis..axis + 2)?;
    let product = b.matmul(rows, matrix)?;
    regroup(b, product, axis..axis + 1, &b.shape(images)[1..])
}

fn dft(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let axis = match call.optional(2) {
        Some(axis) => known_integer(b, axis)?,
        None => call.get_or("axis", if call.opset() < 20 { 1 } else { -2 })?,
    };
    let (axis, inner) = (axis_in(axis, b.rank(x))?, axis_in(-2, b.rank(x))?);
    ensure!(axis <= inner, Invalid, "its axis is that of the real and imaginary parts");
    let (is_inverse, has_one_side) = (call.flag("inverse")?, call.flag("onesided")?);
    let length = match call.optional(1) {
        Some(length) => single(b.integers(length)?)?,
        None if is_inverse && has_one_side => (extent_of(b, x, axis as i64)? - 1) * 2,
        None => extent_of(b, x, axis as i64)?,
    };
    let signal = b.move_axis(x, axis, inner)?;
    let spectrum = transform(b, signal, &length, is_inverse, has_one_side)?;
    b.move_axis(spectrum, inner, axis)
}

fn short_time_dft(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [mut x, step] = call.inputs()?;
    if b.rank(x) == 2 {
        x = insert_axis(b, x, 2)?;
    }
    let ([_, samples, _], step) = (shape_of(b, x)?, known_integer(b, step)?);
    ensure!(step > 0, Invalid, "its frame step is {step}");
    let length = match (call.optional(3), call.optional(2)) {
        (Some(length), _) => single(b.integers(length)?)?,
        (None, Some(window)) => extent_of(b, window, 0)?,
        (None, None) => samples.clone(),
    };
    let count = (&samples - &length).div_floor(step) + 1;
    // Frames that leave no gaps are gathered a step at a time, which is far faster.
    let run = if step <= b.extents().hint(&length) { step } else { 1 };
    let runs = if run == 1 { samples.clone() } else { &count + length.div_ceil(run) };
    let x = pad_axis(b, x, 1, (Dim::ZERO, &runs * run - samples), 0.0)?;
    let x = regroup(b, x, 1..2, &[runs, run.into()])?;
    let positions = of(iota(b, count, 0, 2)?) * (step / run) + iota(b, length.div_ceil(run), 1, 2)?;
    let positions = compute(b, positions)?;
    let frames = gather(b, x, 1, positions)?;
    let frames = merge_axes(b, frames, 2..4)?;
    let mut frames = b.slice_axis(frames, 2, Span::whole(&length))?;
    if let Some(window) = call.optional(2) {
        let window = insert_axis(b, window, 1)?;
        frames = compute(b, of(frames) * window)?;
    }
    transform(b, frames, &length, false, call.get_or("onesided", true)?)
}

/// A sum of cosines of 0, 1, 2, .. periods.
fn cosine_window(b: &mut Tracer, call: &Call, amplitudes: &[f64]) -> Result<Value> {
    let size = single(b.integers(call.input(0)?)?)?;
    let period = if call.get_or("periodic", true)? { size.clone() } else { &size - 1 };
    let angles = of(iota(b, size, 0, 1)?).cast(DType::F64) * TAU / period;
    let angles = compute(b, angles)?;
    let terms = (1_usize..).zip(&amplitudes[1..]).map(|(n, &by)| (of(angles) * n).then(Cos) * by);
    let window = terms.fold(of(amplitudes[0]), |sum, term| sum + term);
    compute(b, window.cast(call.dtype("output_datatype")?.unwrap_or(DType::F32)))
}

fn hamming_window(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (alpha, beta) = if call.opset() < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
    cosine_window(b, call, &[call.get_or("alpha", alpha)?, -call.get_or("beta", beta)?])
}

fn mel_weights(b: &mut Tracer, call: &Call) -> Result<Value> {
    let mut number = |position| single(known_floats(b, call.input(position)?)?);
    let (bands, length, rate) = (number(0)? as usize, number(1)?, number(2)?);
    let mel = |hertz: f64| (hertz / 700.0).ln_1p();
    let (low, high) = (mel(number(3)?), mel(number(4)?));
    let shape = [length as usize / 2 + 1, bands];
    check_table(b, &shape)?;
    let edge = |index: usize| {
        let hertz = 700.0 * (low + (high - low) * index as f64 / (bands + 2) as f64).exp_m1();
        ((length + 1.0) * hertz / rate).floor()
    };
    let edges = (0..bands + 2).map(edge).collect_vec();
    let weight = |(bin, band): (usize, usize)| {
        let (bin, left, peak, right) = (bin as f64, edges[band], edges[band + 1], edges[band + 2]);
        match bin {
            _ if bin == peak => 1.0,
            _ if left < bin && bin < peak => (bin - left) / (peak - left),
            _ if peak < bin && bin < right => (right - bin) / (right - peak),
            _ => 0.0,
        }
    };
    let dtype = call.dtype("output_datatype")?.unwrap_or(DType::F32);
    b.constant(Tensor::from_floats(
        dtype,
        &shape,
        (0..shape[0]).cartesian_product(0..bands).map(weight),
    )?)
}
