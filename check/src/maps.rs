//! The error bounds of elementwise functions.
//!
//! A function is evaluated at each corner of the box that its operands may lie in. So a rounding
//! gets an error bound only where its input is near a boundary. Its own error is added to that.

use graphc_ir::Function;
use graphc_ir::Function::*;
use graphc_ir::{DType, Op, Result, Tensor};
use itertools::{Itertools, izip};

use crate::estimate::{
    ANYTHING, Estimate, apply, distance, doubles, epsilon, normal_range, spread,
};

/// An operand's elements and their error bounds, in the result's shape.
struct Broadcasted {
    values: Vec<f64>,
    bounds: Vec<f64>,
    /// Whether it is known to the bit.
    is_exact: bool,
}

/// `is_inside_kernel` says that this is part of a composite, which a kernel may rearrange.
pub(crate) fn bound(
    function: Function,
    estimates: &[&Estimate],
    result: &Tensor,
    is_inside_kernel: bool,
) -> Result<Vec<f64>> {
    let operand = |x: &&Estimate| {
        Ok(Broadcasted {
            values: spread(&x.value, result.shape())?,
            bounds: spread(&x.bound_tensor()?, result.shape())?,
            is_exact: x.bound.is_none(),
        })
    };
    let operands = estimates.iter().map(operand).collect::<Result<Vec<_>>>()?;
    let (results, dtype) = (result.to_floats()?, result.dtype());
    let subject = estimates[estimates.len() - 1].value.dtype();
    let is_monotonic = match function {
        Select | Bitcast | Equal | Rem => false,
        Cast => subject.is_float() || dtype.is_float(),
        Quantize | Dequantize => true,
        Neg | Abs | Sign | Floor | Ceil | Round | Sqrt | Exp | Log | Log1p | Erf | Tanh
        | Sigmoid | Sin | Cos | Tan | Asin | Acos | Atan | Sinh | Cosh | Asinh | Acosh | Atanh
        | Gelu | GeluTanh | Silu | Not | IsNan | Add | Sub | Mul | Div | Pow | Min | Max | And
        | Or | Xor | Shl | Shr | Less | LessEqual | SiluMul | MulAdd => subject.is_float(),
    };
    let divides_floats = function == Quantize || subject.is_float();
    let mut bounds = vec![0.0; results.len()];
    if is_monotonic {
        widen_to_corners(function, estimates, &operands, result, &mut bounds)?;
    }
    for (index, bound, y) in izip!(0.., &mut bounds, results) {
        let at = |position: usize| {
            operands.get(position).map_or((0.0, 0.0), |x| (x.values[index], x.bounds[index]))
        };
        let [(a, a_bound), (b, b_bound), (c, c_bound)] = [0, 1, 2].map(at);
        let doubt = a_bound.max(b_bound).max(c_bound);
        let may_be_zero = |position: usize| {
            !operands[position].is_exact && at(position).0.abs() <= at(position).1
        };
        *bound += match function {
            Select if a_bound > 0.0 => distance(b, c) + b_bound + c_bound,
            Select if a != 0.0 => b_bound,
            Select => c_bound,
            _ if doubt == ANYTHING => ANYTHING,
            Cast if dtype == DType::Bool => f64::from(a_bound > 0.0 && a.abs() <= a_bound),
            Equal => f64::from(doubt > 0.0 && distance(a, b) <= a_bound + b_bound),
            Bitcast if subject.is_float() && (a.is_nan() || may_be_zero(0)) => ANYTHING,
            _ if !is_monotonic && doubt > 0.0 => ANYTHING,
            Div | Quantize if divides_floats && may_be_zero(1) && doubt + a.abs() > 0.0 => ANYTHING,
            Pow if subject.is_float() && may_be_zero(0) => ANYTHING,
            // Such a power is NaN at the corners, and a number at a whole exponent between them.
            Pow if (a < 0.0 || a.is_nan()) && distance(b, b.round()) < b_bound => ANYTHING,
            Tan if doubt * (1.0 + y * y) > 0.1 => ANYTHING,
            // A sigmoid that is no normal number may be 0, and infinity times that is NaN.
            SiluMul if b.is_infinite() && (a - a_bound).exp() < normal_range(dtype).0 => ANYTHING,
            // These turn round between the corners, with a slope below 1 nearby.
            Sin | Cos | Gelu | GeluTanh | Silu => doubt,
            SiluMul if a_bound > 0.0 => a_bound * (b.abs() + b_bound),
            _ => 0.0,
        };
        // A product that rounds may be one of several, which round differently in another order.
        if matches!(function, Mul | Dequantize) && dtype.is_float() && y.is_finite() && *bound > 0.0
        {
            *bound += 1.5 * epsilon(dtype) * y.abs();
        }
        if dtype.is_float() && subject.is_float() && y.is_finite() {
            *bound += own_error(function, dtype, [a, b], y, is_inside_kernel);
        }
    }
    Ok(bounds)
}

/// Raises `bounds` to cover the function at every corner, both rounded and not.
fn widen_to_corners(
    function: Function,
    estimates: &[&Estimate],
    operands: &[Broadcasted],
    result: &Tensor,
    bounds: &mut [f64],
) -> Result<()> {
    let (dtype, shape, results) = (result.dtype(), result.shape(), result.to_floats()?);
    let ends = |(estimate, operand): (&&Estimate, &Broadcasted)| {
        let signs: &[f64] = if estimate.is_doubtful() { &[-1.0, 1.0] } else { &[0.0] };
        let moved = |&sign: &f64| {
            let pairs = operand.values.iter().zip(&operand.bounds);
            doubles(shape, pairs.map(|(&x, bound)| if *bound > 0.0 { x + sign * bound } else { x }))
        };
        signs.iter().map(moved).collect::<Result<Vec<_>>>()
    };
    let ends = estimates.iter().zip(operands).map(ends).collect::<Result<Vec<_>>>()?;
    for corner in ends.iter().multi_cartesian_product() {
        // A conversion's rounding is its meaning. Any other may be fused or reordered away.
        let must_round = function == Cast || !dtype.is_float();
        let wide = if must_round { dtype } else { DType::F64 };
        let exact = apply(&Op::Map(function, wide), &corner, wide, shape)?.to_floats()?;
        let rounded = Tensor::from_floats(dtype, shape, exact.iter().copied())?.to_floats()?;
        for (bound, &y, exact, rounded) in izip!(&mut *bounds, &results, exact, rounded) {
            let overflows_surely = rounded.is_infinite() && !matches!(function, Mul | MulAdd);
            let unrounded = if overflows_surely { 0.0 } else { distance(exact, y) };
            *bound = bound.max(unrounded).max(distance(rounded, y));
        }
    }
    Ok(())
}

/// The error that the kernels state for a function, with half an ULP for the interpreter's own.
fn own_error(function: Function, dtype: DType, [a, b]: [f64; 2], y: f64, is_inside: bool) -> f64 {
    let (least_normal, _) = normal_range(dtype);
    let ulps = |count: f64, of: f64| (count + 0.5) * epsilon(dtype) * of.abs().max(least_normal);
    match function {
        // Softmax folds constants into the exponent, and flushes subnormal weights.
        Exp if is_inside && a > -1e3 => ulps(4.0 + 2.0 * a.abs(), y) + least_normal,
        Exp if a < -1e3 => 0.0,
        Div | Sqrt if is_inside && y != 0.0 => ulps(2.0, y),
        Exp | Erf => ulps(2.0, y),
        Log | Tanh | Sigmoid => ulps(3.0, y),
        Gelu | GeluTanh => ulps(4.0, a),
        Silu => ulps(4.0, y) + ulps(3.0, 0.0) * a.abs(),
        SiluMul => ulps(5.0, y) + ulps(4.0, 0.0) * (1.0 + a.abs()) * b.abs(),
        MulAdd if a * b != 0.0 => ulps(0.5, a * b) + ulps(0.5, y),
        Log1p | Sin | Cos | Tan | Asin | Acos | Atan | Sinh | Cosh | Asinh | Acosh | Atanh
        | Pow => ulps(2.0, y),
        // These are exact or correctly rounded, as in the interpreter.
        Neg | Abs | Sign | Floor | Ceil | Round | Sqrt | Not | IsNan | Add | Sub | Mul | Div
        | Rem | Min | Max | And | Or | Xor | Shl | Shr | Equal | Less | LessEqual | MulAdd
        | Select | Cast | Bitcast | Quantize | Dequantize => 0.0,
    }
}
