//! The operators that ONNX Runtime's quantiser writes.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{axis_in, merge_axes};
use graphc_frontend::formula::{compute, of};
use graphc_ir::Function::{self, Add, Dequantize, Mul};
use graphc_ir::{Result, Value};
use itertools::Itertools;

use super::activation::activation;
use super::matrix::oriented;
use super::normalization::softmax;
use super::pooling::{average_pool, global_average_pool};
use super::quantization::{
    integer_matmul, quantize_dynamically, quantized_conv, requantize, rescale, scale_of, zero_of,
};
use super::window::{channels_first, channels_last};
use crate::arguments::axis_of;
use crate::call::Call;
use crate::operator::{ANY, Operator, one};

const CONV: &str = "auto_pad channels_last dilations group kernel_shape pads strides";
const POOL: &str = "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides";

pub const OPERATORS: &[Operator] = &[
    one("MatMulIntegerToFloat", 7, "", matmul_to_float).microsoft(),
    one("DynamicQuantizeMatMul", 5, "", dynamic_quantize_matmul).microsoft(),
    one("QGemm", 9, "alpha transA transB", gemm).microsoft(),
    one("QLinearAdd", 8, "", |b, call| binary(b, call, Add)).microsoft(),
    one("QLinearMul", 8, "", |b, call| binary(b, call, Mul)).microsoft(),
    one("QLinearSigmoid", 5, "", |b, call| activate(b, call, "Sigmoid")).microsoft(),
    one("QLinearLeakyRelu", 5, "alpha", |b, call| activate(b, call, "LeakyRelu")).microsoft(),
    one("QLinearSoftmax", 5, "axis opset", linear_softmax).microsoft(),
    one("QLinearAveragePool", 5, POOL, |b, call| unary(b, call, |b, x| average_pool(b, call, x)))
        .microsoft(),
    one("QLinearGlobalAveragePool", 5, "channels_last", |b, call| {
        unary(b, call, global_average_pool)
    })
    .microsoft(),
    one("QLinearConcat", ANY, "axis", concat).microsoft(),
    one("QLinearWhere", 9, "", choose).microsoft(),
    one("QLinearConv", 9, CONV, conv).microsoft(),
];

fn matmul_to_float(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [left, right, left_scale, right_scale] = call.inputs()?;
    let accumulators = integer_matmul(b, [left, right], [call.optional(4), call.optional(5)])?;
    let values = of(rescale(b, accumulators, [left_scale, right_scale])?).cast(b.dtype(left_scale));
    compute(b, values.plus(call.optional(6)))
}

/// `x`, quantised as it comes, times weights that have a scale and perhaps a zero point.
pub fn dynamic_matmul(
    b: &mut Tracer,
    [x, weights, weight_scale]: [Value; 3],
    weight_zero: Option<Value>,
) -> Result<Value> {
    let [x, scale, zero] = quantize_dynamically(b, x)?;
    let accumulators = integer_matmul(b, [x, weights], [Some(zero), weight_zero])?;
    rescale(b, accumulators, [scale, weight_scale])
}

fn dynamic_quantize_matmul(b: &mut Tracer, call: &Call) -> Result<Value> {
    let values = dynamic_matmul(b, call.inputs()?, call.optional(3))?;
    compute(b, of(values).plus(call.optional(4)))
}

fn gemm(b: &mut Tracer, call: &Call) -> Result<Value> {
    let left = oriented(b, call, call.input(0)?, "transA")?;
    let right = oriented(b, call, call.input(3)?, "transB")?;
    let accumulators = integer_matmul(b, [left, right], [call.optional(2), call.optional(5)])?;
    let accumulators = compute(b, of(accumulators).plus(call.optional(6)))?;
    let left_scale = compute(b, of(call.input(1)?).scaled(call.get_or("alpha", 1.0)?))?;
    let values = rescale(b, accumulators, [left_scale, call.input(4)?])?;
    if call.optional(7).is_some() {
        requantize(b, call, values, 7, b.dtype(left))
    } else {
        Ok(values)
    }
}

/// The input at `position`, dequantised by the two after it.
fn dequantized(b: &mut Tracer, call: &Call, position: usize) -> Result<Value> {
    let (x, scale) = (call.input(position)?, scale_of(b, call.input(position + 1)?)?);
    let zero = zero_of(b, call.optional(position + 2), b.dtype(x))?;
    b.map(Dequantize, &[x, scale, zero])
}

fn binary(b: &mut Tracer, call: &Call, function: Function) -> Result<Value> {
    let operands = [dequantized(b, call, 0)?, dequantized(b, call, 3)?];
    let values = b.map(function, &operands)?;
    requantize(b, call, values, 6, b.dtype(call.input(0)?))
}

/// A float operator, which has its channels first, between dequantising and quantising.
fn unary(
    b: &mut Tracer,
    call: &Call,
    operator: impl FnOnce(&mut Tracer, Value) -> Result<Value>,
) -> Result<Value> {
    let mut x = dequantized(b, call, 0)?;
    if call.flag("channels_last")? {
        x = channels_first(b, x)?;
        x = operator(b, x)?;
        x = channels_last(b, x)?;
    } else {
        x = operator(b, x)?;
    }
    requantize(b, call, x, 3, b.dtype(call.input(0)?))
}

fn activate(b: &mut Tracer, call: &Call, name: &str) -> Result<Value> {
    unary(b, call, |b, x| {
        compute(b, activation(name, x, |name, default| call.get_or(name, default))?)
    })
}

fn linear_softmax(b: &mut Tracer, call: &Call) -> Result<Value> {
    unary(b, call, |b, x| {
        let axis = axis_of(b, call, x, -1)?;
        let end = if call.require::<i64>("opset")? < 13 { b.rank(x) } else { axis + 1 };
        let rows = merge_axes(b, x, axis..end)?;
        let rows = softmax(b, rows, axis)?;
        b.reshape(rows, &b.shape(x))
    })
}

fn conv(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    if call.flag("channels_last")? {
        channels_first(b, x).and_then(|x| quantized_conv(b, call, x))
    } else {
        quantized_conv(b, call, x).and_then(|y| channels_first(b, y))
    }
}

fn choose(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (yes, no) = (dequantized(b, call, 1)?, dequantized(b, call, 4)?);
    let values = compute(b, of(call.input(0)?).select(yes, no))?;
    requantize(b, call, values, 7, b.dtype(call.input(1)?))
}

fn concat(b: &mut Tracer, call: &Call) -> Result<Value> {
    let first = call.input(2)?;
    let part = |position| {
        let values = dequantized(b, call, position)?;
        requantize(b, call, values, 0, b.dtype(first))
    };
    let parts: Vec<_> = (2..call.items.len()).step_by(3).map(part).try_collect()?;
    b.concat(&parts, axis_in(call.require("axis")?, b.rank(first))?)
}
