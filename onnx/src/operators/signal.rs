//! Fourier transforms, window functions and mel filters.

use std::f64::consts::TAU;

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    axis_in, check_table, extent_of, gather, insert_axis, iota, known_floats, known_integer,
    merge_axes, pinned, shape_of, single, split_axis, stack, widen,
};
use graphc_frontend::formula::{Formula, compute, of};
use graphc_ir::Function::{Cos, Sin};
use graphc_ir::{DType, Dim, Result, Span, Tensor, Value, ensure};
use itertools::Itertools;

use crate::call::Call;
use crate::operator::{Operator, one};

const BY_MATRIX: &str = "A matmul, so time and memory grow as the square of the length.";
const WINDOW: &str = "output_datatype periodic";

pub const OPERATORS: &[Operator] = &[
    one("DFT", 3, "axis inverse onesided", dft).note(BY_MATRIX),
    one("STFT", 4, "onesided", short_time_dft).note(BY_MATRIX),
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
    let (parts, last) = (pinned(b, &extent_of(b, x, -1)?)?, b.rank(x) - 1);
    ensure!(parts == 1 || parts == 2, Invalid, "its last axis must have extent 1 or 2");
    let half = length.div_floor(2) + 1;
    let (takes, gives) = match (has_one_side, is_inverse) {
        (true, true) => (&half, length),
        (true, false) => (length, &half),
        _ => (length, length),
    };
    let given = extent_of(b, x, -2)?;
    let takes = b.extents().min(takes, &given);

    let (rows, columns) = (iota(b, &takes, 0, 2)?, iota(b, gives, 1, 2)?);
    let turn = if is_inverse { TAU } else { -TAU };
    let angles = compute(b, (of(rows) * columns % length).cast(DType::F64) * turn / length)?;
    let mut gain = of(1.0).cast(DType::F64);
    if is_inverse && has_one_side {
        // Each frequency also stands for its mirror image, unless it is its own.
        gain = (of(rows) * 2.0 % length).equals(0.0).select(gain, 2.0);
    }
    let gain = compute(b, if is_inverse { gain / length } else { gain })?;
    let wide = widen(b, x)?;
    let mut table = |formula: Formula| compute(b, (formula * gain).cast(b.dtype(wide)));
    let (cos, sin) = (table(of(angles).then(Cos))?, table(of(angles).then(Sin))?);
    let minus_sin = table(-of(angles).then(Sin))?;
    let outputs = if is_inverse && has_one_side { 1 } else { 2 };
    let by_part =
        [stack(b, &[cos, sin][..outputs], 2)?, stack(b, &[minus_sin, cos][..outputs], 2)?];
    let matrix = stack(b, &by_part[..parts], 1)?;
    let matrix = b.reshape(matrix, &[&takes * parts, gives * outputs])?;

    let signal = b.slice_axis(wide, last - 1, Span::whole(&takes))?;
    let signal = merge_axes(b, signal, last - 1..last + 1)?;
    let spectrum = b.matmul(signal, matrix)?;
    let spectrum = split_axis(b, spectrum, last - 1, gives)?;
    b.cast(spectrum, b.dtype(x))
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
    let starts = of(iota(b, (samples - &length).div_floor(step) + 1, 0, 2)?) * step;
    let positions = starts + iota(b, &length, 1, 2)?;
    let positions = compute(b, positions)?;
    let mut frames = gather(b, x, 1, positions)?;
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
