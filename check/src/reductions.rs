//! The error bounds of ops that combine many elements, in any order.
//!
//! Each bound is the op itself, applied to magnitudes.

use graphc_ir::{DType, Op, Reduction, Result, RoiAlign, Tensor};
use itertools::izip;

use crate::estimate::{ANYTHING, Estimate, apply, doubles, epsilon, normal_range, spread};

/// `change(x, bound)` for each element.
fn each(x: &Estimate, change: impl Fn(f64, f64) -> f64) -> Result<Tensor> {
    let pairs = x.value.to_floats()?.into_iter().zip(x.bound_tensor()?.to_floats()?);
    doubles(x.value.shape(), pairs.map(|(x, bound)| change(x, bound)))
}

/// The greatest magnitude that an element may have, if it is finite. The others add no error.
fn finite_magnitude(x: f64, bound: f64) -> f64 {
    if x.is_finite() { x.abs() + bound } else { 0.0 }
}

/// The error of a sum of `terms`, whose magnitudes add up to `magnitude`, as a `dtype`.
fn rounding(terms: usize, magnitude: f64, dtype: DType) -> f64 {
    let (least_normal, greatest) = normal_range(dtype);
    let share = terms as f64 * epsilon(dtype.accumulator()) / 2.0 + epsilon(dtype);
    match magnitude {
        0.0 => 0.0,
        _ if magnitude > greatest => ANYTHING,
        _ => share * magnitude + terms as f64 * least_normal,
    }
}

/// A float matmul or conv. Each operand may first be rounded by the share `narrowing` of itself.
pub(crate) fn gemm(
    op: &Op,
    [a, b]: [&Estimate; 2],
    result: &Tensor,
    narrowing: f64,
) -> Result<Vec<f64>> {
    let multiply =
        |a: Tensor, b: Tensor| apply(op, &[&a, &b], DType::F64, result.shape())?.to_floats();
    let terms = match (op, b.value.shape()) {
        (Op::MatMul, [.., k, _]) => *k,
        (_, shape) => shape[1..].iter().product(),
    };
    let magnitudes = multiply(each(a, finite_magnitude)?, each(b, finite_magnitude)?)?;
    let own = |sum: f64| rounding(terms, sum, result.dtype()) + narrowing * (2.0 + narrowing) * sum;
    let mut bounds: Vec<_> = magnitudes.into_iter().map(own).collect();
    let magnitude = |x: &Estimate| each(x, |x, bound| (x.abs() + bound).min(ANYTHING));
    let mut add = |more: Vec<f64>| izip!(&mut bounds, more).for_each(|(sum, more)| *sum += more);
    if a.is_doubtful() {
        add(multiply(a.bound_tensor()?, magnitude(b)?)?);
    }
    if b.is_doubtful() {
        add(multiply(magnitude(a)?, b.bound_tensor()?)?);
    }
    Ok(bounds)
}

/// An FFT errs by a share of its whole spectrum's norm, which grows with the number of its passes.
pub(crate) fn fft(x: &Estimate, result: &Tensor) -> Result<Vec<f64>> {
    let (&[.., n, parts], &[.., count, _]) = (x.value.shape(), result.shape()) else {
        unreachable!("it has rows")
    };
    if n == 0 {
        return Ok(vec![0.0; result.elements()]);
    }
    let (values, doubts) = (x.value.to_floats()?, x.bound_tensor()?.to_floats()?);
    let of_row = |(values, doubts): (&[f64], &[f64])| {
        let norm = values.iter().fold(0.0, |norm: f64, x| norm.hypot(*x)) * (n as f64).sqrt();
        let doubt: f64 = doubts.iter().sum();
        // Twice the norm, since a butterfly's sums may overflow before its results do.
        let own = rounding(4 * (n.ilog2() as usize + 2), 2.0 * (norm + doubt), result.dtype());
        std::iter::repeat_n(if norm.is_finite() { own + doubt } else { ANYTHING }, 2 * count)
    };
    Ok(values.chunks(n * parts).zip(doubts.chunks(n * parts)).flat_map(of_row).collect())
}

/// For boxes and images that are in no doubt.
pub(crate) fn roi_align(op: RoiAlign, operands: &[&Estimate], result: &Tensor) -> Result<Vec<f64>> {
    let (boxes, images) = (&operands[1].value, &operands[2].value);
    let over = |x: Tensor| {
        apply(&Op::RoiAlign(op), &[&x, boxes, images], DType::F64, result.shape())?.to_floats()
    };
    let terms = |place: &[f64]| {
        // Only the samples within the image count, and adaptive ones are half a pixel apart.
        let along = |axis: usize| match op.samples {
            0 => ((place[3 - axis] / op.bins[axis] as f64) as usize)
                .min(2 * operands[0].value.shape()[1 + axis] + 2),
            samples => samples,
        };
        let terms = 4 * (along(0) + 1) * (along(1) + 1) + 4;
        std::iter::repeat_n(terms, result.shape()[1..].iter().product())
    };
    let places = boxes.to_floats()?;
    let (magnitudes, doubts) =
        (over(each(operands[0], finite_magnitude)?)?, over(operands[0].bound_tensor()?)?);
    let parts = izip!(places.chunks(4).flat_map(terms), magnitudes, doubts);
    Ok(parts.map(|(terms, sum, doubt)| rounding(terms, sum, result.dtype()) + doubt).collect())
}

/// A reduction, scan, pool or scatter that combines floats `by` a function.
pub(crate) fn reduction(
    op: &Op,
    by: Reduction,
    operands: &[&Estimate],
    result: &Tensor,
) -> Result<Vec<f64>> {
    let dtype = result.dtype();
    // A scatter's indices stay as they are.
    let over = |op: &Op, change: &dyn Fn(f64, f64) -> f64| {
        let changed = |x: &&Estimate| match x.value.dtype().is_float() {
            true => each(x, change),
            false => Ok(x.value.clone()),
        };
        let changed = operands.iter().map(changed).collect::<Result<Vec<_>>>()?;
        apply(op, &changed.iter().collect::<Vec<_>>(), DType::F64, result.shape())?.to_floats()
    };
    let (sum, greatest) = (with_reduction(op, Reduction::Sum), with_reduction(op, Reduction::Max));
    let doubts =
        || Ok(over(&greatest, &|_, bound| bound)?.into_iter().map(|x| x.max(0.0)).collect());
    if matches!(by, Reduction::Min | Reduction::Max) {
        return doubts();
    }
    let counts = over(&sum, &|_, _| 1.0)?;
    if by == Reduction::Sum {
        let parts = izip!(counts, over(op, &finite_magnitude)?, over(op, &|_, bound| bound)?);
        return Ok(parts.map(|(n, sum, bound)| rounding(n as usize, sum, dtype) + bound).collect());
    }
    let (least_normal, most) = normal_range(dtype);
    let bound = |(count, largest, least, shares, y): (f64, f64, f64, f64, f64)| {
        let stays_in_range = largest < most && least > least_normal;
        match stays_in_range && shares < 0.5 {
            true if y.is_finite() => {
                rounding(count as usize, y.abs(), dtype) + 2.0 * shares * y.abs()
            }
            true => 0.0,
            false => ANYTHING,
        }
    };
    let parts = izip!(
        counts,
        over(op, &|x, bound| finite_magnitude(x, bound).max(1.0))?,
        over(op, &|x, _| if x == 0.0 { 1.0 } else { x.abs().min(1.0) })?,
        over(&sum, &|x, bound| if bound == 0.0 { 0.0 } else { bound / finite_magnitude(x, 0.0) })?,
        result.to_floats()?,
    );
    Ok(parts.map(bound).collect())
}

fn with_reduction(op: &Op, by: Reduction) -> Op {
    let mut op = op.clone();
    match &mut op {
        Op::Reduce { reduction, .. } | Op::Scan { reduction, .. } | Op::Pool { reduction, .. } => {
            *reduction = by;
        }
        Op::Scatter { combine } => *combine = Some(by),
        _ => {}
    }
    op
}

/// For an op that gives positions along `axes`: any position, in a row with a doubtful element.
pub(crate) fn positions(x: &Estimate, axes: &[usize], result: &Tensor) -> Result<Vec<f64>> {
    let mut shape = x.value.shape().to_vec();
    axes.iter().for_each(|&axis| shape[axis] = 1);
    let op = Op::Reduce { reduction: Reduction::Sum, axes: axes.to_vec() };
    let rows = spread(&apply(&op, &[&x.bound_tensor()?], DType::F64, &shape)?, result.shape())?;
    Ok(rows.into_iter().map(|bound| if bound > 0.0 { ANYTHING } else { 0.0 }).collect())
}
