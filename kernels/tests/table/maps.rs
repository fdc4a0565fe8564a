//! Elementwise functions.

use std::f64::consts::{PI, SQRT_2};

use graphc_ir::Function::*;
use graphc_ir::{DType, Function};
use graphc_plan::machine::{Isa, Kernel, Routine};
use itertools::Itertools;

use crate::matrix::Matrix;
use crate::value::{Float, Int, Sample, is_close, ulp};
use crate::{Tested, WIDTHS, bits};

fn sigmoid(x: f64) -> f64 {
    if x < -700.0 { x.exp() } else { 1.0 / (1.0 + (-x).exp()) }
}

fn on_floats(function: Function, [a, b, c]: [f64; 3]) -> f64 {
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
        Atanh => (a.ln_1p() - (-a).ln_1p()) / 2.0,
        Gelu => a * (0.5 * (1.0 + libm::erf(a / SQRT_2))),
        GeluTanh => a * (0.5 * (1.0 + ((2.0 / PI).sqrt() * (a + 0.044715 * a.powi(3))).tanh())),
        Silu => a * sigmoid(a),
        SiluMul => a * sigmoid(a) * b,
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Rem => a % b,
        Pow => a.powf(b),
        Min | Max if a.is_nan() || b.is_nan() => f64::NAN,
        Min => a.min(b),
        Max => a.max(b),
        MulAdd => a.mul_add(b, c),
        _ => unreachable!("{function} of floats"),
    }
}

fn power(base: i128, exponent: i128) -> i128 {
    match (base, exponent) {
        (_, 0) => 1,
        (1 | -1, ..0) => power(base, -exponent),
        (_, ..0) => 0,
        _ => {
            power(base.wrapping_mul(base), exponent / 2).wrapping_mul(base.pow(exponent as u32 % 2))
        }
    }
}

fn on_integers(function: Function, dtype: DType, [a, b, c]: [i128; 3]) -> i128 {
    let shift = if (0..64).contains(&b) { b } else { 64 };
    match function {
        Neg => -a,
        Abs => a.abs(),
        Sign => a.signum(),
        Not if dtype == DType::Bool => 1 - a,
        Not => !a,
        Add => a + b,
        Sub => a - b,
        Mul => a.wrapping_mul(b),
        MulAdd => a.wrapping_mul(b).wrapping_add(c),
        Div => a.checked_div(b).unwrap_or(0),
        Rem => a.checked_rem(b).unwrap_or(0),
        Pow => power(a, b),
        Min => a.min(b),
        Max => a.max(b),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        Shl => a << shift,
        Shr => a >> shift,
        _ => unreachable!("{function} of integers"),
    }
}

/// The exact result, before it is cast to its type.
pub fn evaluate(function: Function, subject: DType, operands: &[Sample]) -> Sample {
    let [a, b, c] = std::array::from_fn(|index| *operands.get(index).unwrap_or(&Int(0)));
    match function {
        Cast => a,
        IsNan => Int(a.is_nan().into()),
        Equal => Int((a == b).into()),
        Less => Int((a < b).into()),
        LessEqual => Int((a <= b).into()),
        Select => [c, b][a.int() as usize],
        Quantize => a.quantized(b.float() as f32, c.int(), subject),
        Dequantize => Float(Int(a.int() - c.int()).to(DType::F32).float() * b.float()),
        _ if subject.is_float() => Float(on_floats(function, [a.float(), b.float(), c.float()])),
        _ => Int(on_integers(function, subject, [a.int(), b.int(), c.int()])),
    }
}

/// The error that a function states, in ULP. The reference functions are those of `libm`.
fn stated_error(isa: Isa, function: Function) -> Option<f64> {
    match function {
        Exp | Erf if isa != Isa::Reference => Some(2.0),
        Exp | Erf | Log | Tanh | Sigmoid | Log1p | Pow => Some(3.0),
        Sin | Cos | Tan | Asin | Acos | Atan | Sinh | Cosh | Asinh | Acosh | Atanh => Some(3.0),
        Silu | Gelu | GeluTanh => Some(4.0),
        SiluMul => Some(5.0),
        _ => None,
    }
}

fn is_right(subject: Tested, operands: &[Sample], actual: Sample) -> bool {
    let Routine::Map { function, subject: dtype, result } = subject.kernel.routine else {
        unreachable!()
    };
    let exact = evaluate(function, dtype, operands);
    if actual.is(exact.to(result)) {
        // Only a few functions may give either zero.
        let is_signed =
            matches!(function, Neg | Abs | Floor | Ceil | Round | Mul | Div | Cast | Select);
        let signs = [actual, exact].map(|x| x.float().is_sign_negative());
        return !(is_signed && actual == Float(0.0)) || signs[0] == signs[1];
    }
    if function == MulAdd && dtype.is_float() {
        let product = evaluate(Mul, dtype, operands).to(dtype);
        let twice = evaluate(Add, dtype, &[product, operands[2]]).to(dtype);
        let (a, b, c) = operands.iter().map(|x| x.float() as f32).collect_tuple().unwrap();
        return actual.is(twice) || actual.is(Float(a.mul_add(b, c).into()));
    }
    let Some(error) = stated_error(subject.kernel.isa, function).filter(|_| dtype.is_float())
    else {
        return false;
    };
    let (x, exact) = (operands[0].float(), exact.float());
    let unit = match function {
        Gelu | GeluTanh => ulp(dtype, x),
        // A sigmoid or a SiLU may be denormal, and then the other factors magnify its error.
        Silu | SiluMul => {
            let gain = x.abs().clamp(1.0, 750.0) * operands.get(1).map_or(1.0, |b| b.float().abs());
            ulp(dtype, exact).max(ulp(dtype, 0.0) * gain)
        }
        _ => ulp(dtype, exact),
    };
    let is_lost = function == SiluMul && Float(sigmoid(x)).to(dtype) == Float(0.0);
    is_close(actual.float(), exact, error * unit)
        || (is_lost && actual.is(Float(0.0 * operands[1].float())))
}

fn check(subject: Tested, operands: &[Matrix], y: &Matrix) {
    let blocks = operands.iter().map(|operand| operand.block).collect_vec();
    subject.call(y.shape, &blocks, &[y.block], &[]);
    let mut values = Vec::new();
    for (row, column) in y.positions() {
        values.splice(.., operands.iter().map(|operand| operand.get(row, column)));
        let actual = y.get(row, column);
        assert!(is_right(subject, &values, actual), "{values:?} gave {actual:?}");
    }
}

pub fn map(subject: Tested) {
    let Routine::Map { function, subject: dtype, result } = subject.kernel.routine else {
        unreachable!()
    };
    let types = function.operand_types(dtype);
    let widths: &[usize] =
        if subject.kernel.isa == Isa::Reference { &[0, 1, 37, 300] } else { &WIDTHS };
    for (&columns, repeats) in widths.iter().cartesian_product([false, true]) {
        let shape = (2, columns);
        let operand = |&dtype| match repeats && fastrand::bool() {
            true => Matrix::strided(dtype, shape, (fastrand::isize(0..2), 0)).awkward(),
            false => Matrix::input(dtype, shape).awkward(),
        };
        let (operands, y) = (types.iter().map(operand).collect_vec(), Matrix::new(result, shape));
        check(subject, &operands, &y);

        // Neither the position nor running in place changes a bit.
        if columns > 0 {
            let part = Matrix::new(result, (1, columns - 1));
            let mut blocks = operands.iter().map(|operand| operand.from(1, 1)).collect_vec();
            if let Some(index) = types.iter().position(|&dtype| dtype == result) {
                part.positions()
                    .for_each(|(_, at)| part.set(0, at, operands[index].get(1, at + 1)));
                blocks[index] = part.block;
            }
            subject.call(part.shape, &blocks, &[part.block], &[]);
            part.assert_part_of(&y, (1, 1));
        }
    }
    if dtype == DType::F32 && types.len() == 1 && stated_error(Isa::Reference, function).is_some() {
        sweep(subject);
    }
}

pub fn clamped(subject: Tested) {
    let Routine::Clamped { function } = subject.kernel.routine else { unreachable!() };
    let routine = Routine::Map { function, subject: DType::F32, result: DType::F32 };
    let kernel = Kernel { routine, ..subject.kernel };
    let plain = Tested { kernel, entry: graphc_kernels::entry(kernel).unwrap() };
    let bounds = [(-0.25, 0.5), (0.0, f32::INFINITY), (f32::NEG_INFINITY, 0.125)];
    for (columns, (low, high)) in WIDTHS.into_iter().cartesian_product(bounds) {
        let shape = (2, columns);
        let operands = (0..function.arity()).map(|_| Matrix::input(DType::F32, shape).awkward());
        let (operands, y) = (operands.collect_vec(), Matrix::new(DType::F32, shape));
        let blocks = operands.iter().map(|operand| operand.block).collect_vec();
        let unclamped = Matrix::new(DType::F32, shape);
        plain.call(shape, &blocks, &[unclamped.block], &[]);
        subject.call(shape, &blocks, &[y.block], &[bits(low), bits(high)]);
        for (row, column) in y.positions() {
            let expected = unclamped.float(row, column).clamp(low.into(), high.into());
            assert!(y.get(row, column).is(Float(expected)), "at {row}, {column} of {shape:?}");
        }
    }
}

pub fn add_quantized(subject: Tested) {
    let Routine::AddQuantized { dtype } = subject.kernel.routine else { unreachable!() };
    for columns in WIDTHS {
        let [a, b] = [(); 2].map(|()| Matrix::input(dtype, (2, columns)).awkward());
        let scales = [(); 3].map(|()| [0.5, 1.0, 0.013, 0.7][fastrand::usize(..4)]);
        let zeros = [(); 3].map(|()| Sample::ordinary(dtype));
        let parameters = scales.map(bits).into_iter().interleave(zeros.map(|x| x.int() as i32));
        let y = Matrix::new(dtype, a.shape);
        subject.call(a.shape, &[a.block, b.block], &[y.block], &parameters.collect_vec());
        for (row, column) in y.positions() {
            let real = |x: &Matrix, at: usize| (x.get(row, column).int() - zeros[at].int()) as f32;
            let sum = real(&a, 0) * scales[0] + real(&b, 1) * scales[1];
            let expected = Float(sum.into()).quantized(scales[2], zeros[2].int(), dtype);
            assert_eq!(y.get(row, column), expected);
        }
    }
}

pub fn look_up(subject: Tested) {
    let table = Matrix::dense(DType::U8, (1, 256)).with(|_, _| Int(fastrand::i128(0..256)));
    for (columns, stride) in WIDTHS.into_iter().cartesian_product([0, 1]) {
        let x = Matrix::strided(DType::U8, (3, columns), (columns as isize + 1, stride)).ordinary();
        let y = Matrix::new(DType::U8, x.shape);
        subject.call(x.shape, &[x.block, table.block], &[y.block], &[]);
        subject.call(x.shape, &[y.block, table.block], &[y.block], &[]);
        let entry = |byte: Sample| table.get(0, byte.int() as usize);
        for (row, column) in y.positions() {
            assert_eq!(y.get(row, column), entry(entry(x.get(row, column))));
        }
    }
}

/// Checks evenly spread bit patterns, and then the range where functions bend.
fn sweep(subject: Tested) {
    let shape = (2, if subject.kernel.isa == Isa::Reference { 2_000 } else { 60_000 });
    let x = Matrix::dense(DType::F32, shape).with(|row, column| match row {
        0 => Sample::from_bits(DType::F32, (column as u64) * (1 << 32) / shape.1 as u64),
        _ => Float((column as f64 / shape.1 as f64 - 0.5) * 14.0),
    });
    check(subject, &[x], &Matrix::dense(DType::F32, shape));
}
