//! Activation functions.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{as_real, map_widened, widen};
use graphc_frontend::formula::{Formula, compute, of};
use graphc_ir::Function;
use graphc_ir::Function::*;
use graphc_ir::{Result, Value, bail};

use super::arithmetic::apply;
use crate::call::Call;
use crate::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Relu", 1, "", |b, call| b.map_with(Max, call.input(0)?, 0.0)),
    one("Sigmoid", 1, "", |b, call| apply(b, call, Sigmoid)),
    one("Tanh", 1, "", |b, call| apply(b, call, Tanh)),
    one("Celu", 1, "alpha", by_name),
    one("Elu", 1, "alpha", by_name),
    one("HardSigmoid", 1, "alpha beta", by_name),
    one("HardSwish", 1, "", by_name),
    one("LeakyRelu", 1, "alpha", by_name),
    one("Mish", 1, "", by_name),
    one("Softplus", 1, "", by_name),
    one("Softsign", 1, "", by_name),
    one("Swish", 1, "alpha", by_name),
    one("ThresholdedRelu", 1, "alpha", by_name),
    one("Selu", 1, "alpha gamma", selu),
    one("Shrink", 1, "bias lambd", shrink),
    one("PRelu", 2, "", parametric_relu),
    one("Gelu", 1, "approximate", |b, call| apply(b, call, gelu_kind(call)?)),
    one("GeGLU", 2, "approximate", gelu_gate),
    one("SwiGLU", 2, "alpha", swish_gate),
    one("Gelu", 1, "", |b, call| apply(b, call, Gelu)).microsoft(),
    one("BiasGelu", 2, "", |b, call| after_bias(b, call, Gelu)).microsoft(),
    one("FastGelu", 2, "", |b, call| after_bias(b, call, GeluTanh)).microsoft(),
    one("QuickGelu", 1, "alpha", quick_gelu).microsoft(),
];

/// The activation of this name. `parameter` is given each parameter's name and default.
pub fn activation(
    name: &str,
    x: Value,
    mut parameter: impl FnMut(&str, f64) -> Result<f64>,
) -> Result<Formula> {
    Ok(match name.to_ascii_lowercase().as_str() {
        "relu" => of(x).max(0.0),
        "sigmoid" => of(x).then(Sigmoid),
        "tanh" => of(x).then(Tanh),
        "affine" => of(x) * parameter("alpha", 1.0)? + parameter("beta", 0.0)?,
        "celu" => {
            let alpha = parameter("alpha", 1.0)?;
            of(x).max(0.0) + (((of(x) / alpha).then(Exp) - 1.0) * alpha).min(0.0)
        }
        "elu" => elu(x, parameter("alpha", 1.0)?),
        "hardsigmoid" => hard_sigmoid(x, parameter("alpha", 0.2)?, parameter("beta", 0.5)?),
        "hardswish" => of(x) * hard_sigmoid(x, 1.0 / 6.0, 0.5),
        "leakyrelu" => match parameter("alpha", 0.01)? {
            slope @ 1e-30..=1.0 => of(x).max(of(x) * slope),
            slope => leaky(x, slope),
        },
        "mish" => of(x) * softplus(x).then(Tanh),
        "scaledtanh" => {
            let (alpha, beta) = (parameter("alpha", 1.0)?, parameter("beta", 1.0)?);
            (of(x) * beta).then(Tanh) * alpha
        }
        "softplus" => softplus(x),
        "softsign" => of(x) / (of(x).then(Abs) + 1.0),
        "swish" => swish(x, parameter("alpha", 1.0)?),
        "thresholdedrelu" => of(x).above(parameter("alpha", 1.0)?).select(x, 0.0),
        _ => bail!(Unsupported, "there is no activation {name:?}"),
    })
}

fn elu(x: Value, alpha: f64) -> Formula {
    of(x).below(0.0).select((of(x).then(Exp) - 1.0).scaled(alpha), x)
}

fn hard_sigmoid(x: Value, slope: f64, middle: f64) -> Formula {
    (of(x) * slope + middle).clamp(0.0, 1.0)
}

fn leaky(x: Value, slope: impl Into<Formula>) -> Formula {
    of(x).below(0.0).select(of(x) * slope, x)
}

/// `log(1 + exp(x))`, in a form that does not overflow.
pub fn softplus(x: Value) -> Formula {
    of(x).max(0.0) + (-of(x).then(Abs)).then(Exp).then(Log1p)
}

fn swish(x: Value, alpha: f64) -> Formula {
    if alpha == 1.0 { of(x).then(Silu) } else { of(x) * (of(x) * alpha).then(Sigmoid) }
}

/// The activation that the node names.
pub fn by_name(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let parameter = |name: &str, default| call.get_or(name, default);
    let formula = activation(call.node.operator.name, widen(b, x)?, parameter)?;
    compute(b, formula.cast(b.dtype(x)))
}

fn selu(b: &mut Tracer, call: &Call) -> Result<Value> {
    let alpha = call.get_or("alpha", 1.673_263_192_176_818_8)?;
    let gamma = call.get_or("gamma", 1.050_701_022_148_132_3)?;
    map_widened(b, call.input(0)?, |x| elu(x, alpha) * gamma)
}

fn shrink(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (bias, bound) = (call.get_or("bias", 0.0)?, call.get_or("lambd", 0.5)?);
    let (x, dtype) = (call.input(0)?, b.dtype(call.input(0)?));
    let x = as_real(b, x)?;
    let upper = of(x).above(bound).select(of(x) - bias, 0.0);
    compute(b, of(x).below(-bound).select(of(x) + bias, upper).cast(dtype))
}

fn parametric_relu(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, slope] = call.inputs()?;
    let slope = b.aligned_to(slope, &b.shape(x))?;
    compute(b, leaky(x, slope))
}

fn gelu_kind(call: &Call) -> Result<Function> {
    call.choice("approximate", &[("none", Gelu), ("tanh", GeluTanh)])
}

fn gated(b: &mut Tracer, call: &Call, gate: impl FnOnce(Value) -> Formula) -> Result<Value> {
    let linear = widen(b, call.input(1)?)?;
    map_widened(b, call.input(0)?, |x| gate(x) * linear)
}

fn gelu_gate(b: &mut Tracer, call: &Call) -> Result<Value> {
    let gelu = gelu_kind(call)?;
    gated(b, call, |x| of(x).then(gelu))
}

fn swish_gate(b: &mut Tracer, call: &Call) -> Result<Value> {
    let alpha = call.get_or("alpha", 1.0)?;
    gated(b, call, |x| swish(x, alpha))
}

fn after_bias(b: &mut Tracer, call: &Call, function: Function) -> Result<Value> {
    compute(b, of(call.input(0)?).plus(call.optional(1)).then(function))
}

fn quick_gelu(b: &mut Tracer, call: &Call) -> Result<Value> {
    let alpha = call.get_or("alpha", 1.702)?;
    map_widened(b, call.input(0)?, |x| swish(x, alpha))
}
