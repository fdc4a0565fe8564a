//! Elementwise arithmetic, comparisons and logic.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{map_widened, widen};
use graphc_frontend::formula::{compute, of};
use graphc_ir::Function;
use graphc_ir::Function::*;
use graphc_ir::{DType, Result, Value};

use crate::call::Call;
use crate::operator::{ANY, Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Abs", 1, "", |b, call| apply(b, call, Abs)),
    one("Acos", 1, "", |b, call| apply(b, call, Acos)),
    one("Acosh", 1, "", |b, call| apply(b, call, Acosh)),
    one("Asin", 1, "", |b, call| apply(b, call, Asin)),
    one("Asinh", 1, "", |b, call| apply(b, call, Asinh)),
    one("Atan", 1, "", |b, call| apply(b, call, Atan)),
    one("Atanh", 1, "", |b, call| apply(b, call, Atanh)),
    one("Ceil", 1, "", |b, call| apply(b, call, Ceil)),
    one("Cos", 1, "", |b, call| apply(b, call, Cos)),
    one("Cosh", 1, "", |b, call| apply(b, call, Cosh)),
    one("Erf", 1, "", |b, call| apply(b, call, Erf)),
    one("Exp", 1, "", |b, call| apply(b, call, Exp)),
    one("Floor", 1, "", |b, call| apply(b, call, Floor)),
    one("Log", 1, "", |b, call| apply(b, call, Log)),
    one("Log1p", 1, "", |b, call| apply(b, call, Log1p)),
    one("Neg", 1, "", |b, call| apply(b, call, Neg)),
    one("Not", 1, "", |b, call| apply(b, call, Not)),
    one("Round", 1, "", |b, call| apply(b, call, Round)),
    one("Sign", 1, "", |b, call| apply(b, call, Sign)),
    one("Sin", 1, "", |b, call| apply(b, call, Sin)),
    one("Sinh", 1, "", |b, call| apply(b, call, Sinh)),
    one("Sqrt", 1, "", |b, call| apply(b, call, Sqrt)),
    one("Tan", 1, "", |b, call| apply(b, call, Tan)),
    one("IsNaN", 1, "", |b, call| apply(b, call, IsNan)),
    one("BitwiseNot", 1, "", |b, call| apply(b, call, Not)),
    one("Add", 2, "", |b, call| apply(b, call, Add)),
    one("Sub", 2, "", |b, call| apply(b, call, Sub)),
    one("Mul", 2, "", |b, call| apply(b, call, Mul)),
    one("Div", 2, "", |b, call| apply(b, call, Div)),
    one("And", 2, "", |b, call| apply(b, call, And)),
    one("Or", 2, "", |b, call| apply(b, call, Or)),
    one("Xor", 2, "", |b, call| apply(b, call, Xor)),
    one("BitwiseAnd", 2, "", |b, call| apply(b, call, And)),
    one("BitwiseOr", 2, "", |b, call| apply(b, call, Or)),
    one("BitwiseXor", 2, "", |b, call| apply(b, call, Xor)),
    one("Equal", 2, "", |b, call| apply(b, call, Equal)),
    one("Less", 2, "", |b, call| apply(b, call, Less)),
    one("LessOrEqual", 2, "", |b, call| apply(b, call, LessEqual)),
    one("Greater", 2, "", |b, call| compute(b, of(call.input(0)?).above(call.input(1)?))),
    one("GreaterOrEqual", 2, "", |b, call| compute(b, of(call.input(0)?).at_least(call.input(1)?))),
    one("Where", 3, "", |b, call| apply(b, call, Select)),
    one("Max", ANY, "", |b, call| fold(b, &call.all_inputs()?, Max)),
    one("Min", ANY, "", |b, call| fold(b, &call.all_inputs()?, Min)),
    one("Sum", ANY, "", |b, call| fold(b, &call.all_inputs()?, Add)),
    one("Mean", ANY, "", mean),
    one("Reciprocal", 1, "", |b, call| compute(b, of(1.0) / call.input(0)?)),
    one("Expm1", 1, "", exp_minus_one),
    one("Pow", 2, "", power),
    one("Mod", 2, "fmod", modulo),
    one("BitShift", 2, "direction", bit_shift),
    one("IsInf", 1, "detect_negative detect_positive", is_infinite),
    one("Clip", 3, "min max", clip),
];

/// Applies a function to the node's inputs.
pub fn apply(b: &mut Tracer, call: &Call, function: Function) -> Result<Value> {
    b.map(function, &call.all_inputs()?)
}

fn fold(b: &mut Tracer, operands: &[Value], function: Function) -> Result<Value> {
    operands[1..].iter().try_fold(operands[0], |total, &x| b.map(function, &[total, x]))
}

fn mean(b: &mut Tracer, call: &Call) -> Result<Value> {
    let terms = call.all_inputs()?;
    let wide = terms.iter().map(|&term| widen(b, term)).collect::<Result<Vec<_>>>()?;
    let sum = fold(b, &wide, Add)?;
    compute(b, (of(sum) / terms.len()).cast(b.dtype(terms[0])))
}

fn exp_minus_one(b: &mut Tracer, call: &Call) -> Result<Value> {
    map_widened(b, call.input(0)?, |x| {
        // Near 0 the plain difference cancels, and this form of it does not.
        let near = (of(x) * 0.5).then(Sinh) * (of(x) * 0.5).then(Exp) * 2.0;
        let is_tiny = of(x).then(Abs).below(1e-18);
        is_tiny.select(x, of(x).then(Abs).below(1.0).select(near, of(x).then(Exp) - 1.0))
    })
}

fn power(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [base, exponent] = call.inputs()?;
    let (dtype, exponent_type) = (b.dtype(base), b.dtype(exponent));
    let common = match (dtype.is_float(), exponent_type.is_float()) {
        _ if dtype == exponent_type => dtype,
        (true, _) => dtype.accumulator(),
        (false, true) => DType::F64,
        (false, false) => DType::I64,
    };
    compute(b, of(base).cast(common).with(Pow, of(exponent).cast(common)).cast(dtype))
}

fn modulo(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [dividend, divisor] = call.inputs()?;
    if call.flag("fmod")? {
        return b.map(Rem, &[dividend, divisor]);
    }
    floored_remainder(b, dividend, divisor)
}

/// The remainder that has the divisor's sign.
pub fn floored_remainder(b: &mut Tracer, dividend: Value, divisor: Value) -> Result<Value> {
    let rest = b.map(Rem, &[dividend, divisor])?;
    let is_negative = compute(b, of(divisor).below(0.0))?;
    let has_other_sign = of(is_negative).select(of(rest).above(0.0), of(rest).below(0.0));
    let floored = has_other_sign.select(of(rest) + divisor, rest);
    if !b.dtype(rest).is_float() {
        return compute(b, floored);
    }
    compute(b, of(rest).equals(0.0).select(of(divisor).then(Sign) * 0.0, floored))
}

fn bit_shift(b: &mut Tracer, call: &Call) -> Result<Value> {
    call.require::<&str>("direction")?;
    apply(b, call, call.choice("direction", &[("LEFT", Shl), ("RIGHT", Shr)])?)
}

fn is_infinite(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = of(call.input(0)?);
    let detected = (call.get_or("detect_negative", true)?, call.get_or("detect_positive", true)?);
    let formula = match detected {
        (true, true) => x.then(Abs).equals(f64::INFINITY),
        (true, false) => x.equals(f64::NEG_INFINITY),
        (false, true) => x.equals(f64::INFINITY),
        (false, false) => x.above(f64::INFINITY),
    };
    compute(b, formula)
}

fn clip(b: &mut Tracer, call: &Call) -> Result<Value> {
    let mut x = call.input(0)?;
    for (position, name, function) in [(1, "min", Max), (2, "max", Min)] {
        if let Some(bound) = call.optional(position) {
            let bound = b.reshape(bound, &[])?;
            x = b.map(function, &[x, bound])?;
        } else if let Some(bound) = call.get(name)? {
            x = b.map_with(function, x, bound)?;
        }
    }
    Ok(x)
}
