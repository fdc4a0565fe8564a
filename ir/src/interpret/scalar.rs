//! Elementwise functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use itertools::izip;

use super::movement::broadcast;
use super::number::Number;
use crate::Function::{self, *};
use crate::tensor::ready_to_round;
use crate::{DType, Reduction, Result, Tensor};

pub(super) fn map(
    function: Function,
    dtype: DType,
    operands: &[&Tensor],
    shape: &[usize],
) -> Result<Tensor> {
    let x = operands[0];
    let subject = operands[operands.len() - 1].dtype();
    match function {
        Bitcast => x.reinterpreted(dtype, shape),
        Cast if subject == DType::U64 && dtype.is_float() => {
            let unsigned = x.to_integers()?.into_iter().map(|bits| i128::from(bits as u64));
            Tensor::from_floats(dtype, shape, unsigned.map(|x| ready_to_round(x, dtype)))
        }
        Cast if subject.is_float() => Tensor::from_floats(dtype, shape, x.to_floats()?),
        Cast => Tensor::from_integers(dtype, shape, x.to_integers()?),
        Quantize | Dequantize => each(operands, dtype, shape, |a, b, c| float(function, a, b, c)),
        _ if subject.is_float() => each(operands, dtype, shape, |a, b, c| float(function, a, b, c)),
        _ => each(operands, dtype, shape, |a, b, c| integer(function, subject, a, b, c)),
    }
}

/// Applies `function` to each element of up to three operands. Those that are missing read as 0.
fn each<N: Number>(
    operands: &[&Tensor],
    dtype: DType,
    shape: &[usize],
    function: impl Fn(N, N, N) -> N,
) -> Result<Tensor> {
    let read = |position: usize| match operands.get(position) {
        Some(operand) if operand.elements() == 1 => N::read(operand),
        Some(operand) => N::read(&broadcast(operand, shape)?),
        None => Ok(vec![N::default()]),
    };
    let (a, b, c) = (read(0)?, read(1)?, read(2)?);
    let elements = izip!(a.iter().cycle(), b.iter().cycle(), c.iter().cycle());
    N::write(dtype, shape, elements.map(|(&a, &b, &c)| function(a, b, c)))
}

/// No exponent is positive, since an overflow would lose the least results.
fn sigmoid(x: f64) -> f64 {
    if x < 0.0 { x.exp() / (1.0 + x.exp()) } else { 1.0 / (1.0 + (-x).exp()) }
}

fn float(function: Function, a: f64, b: f64, c: f64) -> f64 {
    match function {
        Neg => -a,
        Abs => a.abs(),
        Sign if a == 0.0 => 0.0,
        Sign => a.signum(),
        Floor => a.floor(),
        Ceil => a.ceil(),
        Round => a.round_ties_even(),
        Sqrt => a.sqrt(),
        Exp => a.exp(),
        Log => a.ln(),
        Log1p => a.ln_1p(),
        Erf => libm::erf(a),
        Tanh => a.tanh(),
        Sigmoid => sigmoid(a),
        Sin => a.sin(),
        Cos => a.cos(),
        Tan => a.tan(),
        Asin => a.asin(),
        Acos => a.acos(),
        Atan => a.atan(),
        Sinh => a.sinh(),
        Cosh => a.cosh(),
        Asinh => libm::asinh(a),
        Acosh if a < 1.0 => f64::NAN,
        Acosh => libm::acosh(a),
        Atanh => libm::atanh(a),
        Gelu => a * 0.5 * libm::erfc(-a * FRAC_1_SQRT_2),
        GeluTanh => a * sigmoid(2.0 * FRAC_2_PI.sqrt() * (a + 0.044715 * a.powi(3))),
        Silu => a * sigmoid(a),
        IsNan => a.is_nan().into(),
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Rem => a % b,
        Pow => a.powf(b),
        Min => a.combine(b, Reduction::Min, DType::F64),
        Max => a.combine(b, Reduction::Max, DType::F64),
        Equal => (a == b).into(),
        Less => (a < b).into(),
        LessEqual => (a <= b).into(),
        SiluMul => a * sigmoid(a) * b,
        MulAdd => a * b + c,
        Select if a != 0.0 => b,
        Select => c,
        Quantize => match (a / b) as f32 {
            quotient if quotient.is_nan() => c,
            quotient => f64::from(quotient.round_ties_even()) + c,
        },
        Dequantize => f64::from((a - c) as f32) * b,
        Not | And | Or | Xor | Shl | Shr | Cast | Bitcast => unreachable!("not a float function"),
    }
}

fn integer(function: Function, dtype: DType, a: i64, b: i64, c: i64) -> i64 {
    let exact = |x: i64| if dtype == DType::U64 { i128::from(x as u64) } else { i128::from(x) };
    let bits = 8 * dtype.size() as i64;
    let count = if (0..bits).contains(&b) { b } else { bits };
    match function {
        Neg => a.wrapping_neg(),
        Abs => exact(a).abs() as i64,
        Sign => exact(a).signum() as i64,
        Not if dtype == DType::Bool => 1 - a,
        Not => !a,
        Add => a.wrapping_add(b),
        Sub => a.wrapping_sub(b),
        Mul => a.wrapping_mul(b),
        MulAdd => a.wrapping_mul(b).wrapping_add(c),
        Div => exact(a).checked_div(exact(b)).unwrap_or(0) as i64,
        Rem => exact(a).checked_rem(exact(b)).unwrap_or(0) as i64,
        Pow if exact(b) < 0 && a != 1 && a != -1 => 0,
        Pow => (0..64).rev().fold(1_i64, |power, bit| {
            power.wrapping_mul(power).wrapping_mul(if b >> bit & 1 == 1 { a } else { 1 })
        }),
        Min => a.combine(b, Reduction::Min, dtype),
        Max => a.combine(b, Reduction::Max, dtype),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        Shl => (exact(a) << count) as i64,
        Shr => (exact(a) >> count) as i64,
        Equal => (a == b).into(),
        Less => (exact(a) < exact(b)).into(),
        LessEqual => (exact(a) <= exact(b)).into(),
        Select if a != 0 => b,
        Select => c,
        _ => unreachable!("not an integer function"),
    }
}
