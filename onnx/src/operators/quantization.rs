//! Quantising, dequantising, and matmuls of quantised tensors.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    along, as_constant, extent_of, gather, insert_axis, iota, merge_axes, pad_axis, split_axis,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::Function::{Dequantize, Quantize};
use graphc_ir::{DType, Dim, Op, Origin, Reduction, Result, Span, Value, ensure};

use super::convolution::{CONV, convolve};
use super::window::channels_first;
use crate::arguments::axis_of;
use crate::call::Call;
use crate::operator::{Operator, many, one};
use crate::tensors::nibble_dtype_of;

const QUANTIZE: &str = "axis block_size output_dtype precision saturate";
const INTEGERS: &str = "Integers of 4 to 32 bits.";

pub const OPERATORS: &[Operator] = &[
    one("QuantizeLinear", 3, QUANTIZE, quantize_linear).note(INTEGERS),
    one("DequantizeLinear", 3, "axis block_size output_dtype", dequantize_linear).note(INTEGERS),
    many("DynamicQuantizeLinear", 1, "", |b, call| {
        Ok(quantize_dynamically(b, call.input(0)?)?.into())
    }),
    one("MatMulInteger", 4, "", matmul_integer),
    one("QLinearMatMul", 8, "", linear_matmul),
    one("ConvInteger", 4, CONV, conv_integer),
    one("QLinearConv", 9, CONV, |b, call| {
        let y = quantized_conv(b, call, call.input(0)?)?;
        channels_first(b, y)
    }),
    one("QuantizeLinear", 3, "axis", quantize_linear).microsoft(),
    one("DequantizeLinear", 3, "axis", dequantize_linear).microsoft(),
];

/// Whether `x` is a constant of 4-bit integers, which the IR holds as bytes.
pub fn holds_nibbles(b: &Tracer, x: Value) -> bool {
    as_constant(b, x).is_some_and(|constant| matches!(constant.origin(), Origin::Nibbles(_)))
}

/// A scale or zero point, with rank 0 if it has one element.
pub fn parameter(b: &mut Tracer, x: Value) -> Result<Value> {
    if b.graph()[x].ty.elements() == 1 { b.reshape(x, &[]) } else { Ok(x) }
}

/// A scale, as f32.
pub fn scale_of(b: &mut Tracer, scale: Value) -> Result<Value> {
    let scale = parameter(b, scale)?;
    b.cast(scale, DType::F32)
}

/// A zero point, which is 0 if it is omitted.
pub fn zero_of(b: &mut Tracer, zero: Option<Value>, dtype: DType) -> Result<Value> {
    match zero {
        Some(zero) => parameter(b, zero),
        None => b.scalar(dtype, 0.0),
    }
}

/// `x`, its scale and its zero point in shapes that broadcast as `axis` and `block_size` say.
fn aligned(b: &mut Tracer, call: &Call, operands: [Value; 3]) -> Result<[Value; 3]> {
    let [mut x, mut parameters @ ..] = operands;
    if parameters.iter().all(|&parameter| b.rank(parameter) == 0) {
        return Ok(operands);
    }
    let (axis, rank) = (axis_of(b, call, x, 1)?, b.rank(x));
    let (extent, block) = (extent_of(b, x, axis as i64)?, call.get_or("block_size", 0_usize)?);
    let block = extent.as_usize().map_or(block, |extent| block.min(extent.max(1)));
    let blocks = extent.div_ceil(block.max(1) as i64);
    // A constant's last block is filled up, so that passes still see its blocks.
    let fills = block > 0 && b.graph()[x].is_constant;
    if fills {
        x = pad_axis(b, x, axis, (Dim::ZERO, &blocks * block - &extent), 0.0)?;
    }
    let is_even = fills || block > 0 && b.extents().equal(&(&blocks * block), &extent);
    if is_even {
        x = split_axis(b, x, axis, &blocks)?;
    }
    for parameter in &mut parameters {
        let laid_out = match block {
            _ if b.rank(*parameter) == 0 => continue,
            0 => along(b, *parameter, axis, rank)?,
            _ if is_even => insert_axis(b, *parameter, axis + 1)?,
            _ => {
                let block_of = of(iota(b, &extent, 0, 1)?) / block;
                let block_of = compute(b, block_of)?;
                gather(b, *parameter, axis, block_of)?
            }
        };
        *parameter = b.aligned_to(laid_out, &b.shape(x))?;
    }
    Ok([x, parameters[0], parameters[1]])
}

/// A result on [`aligned`] operands, in the shape of `x`.
fn unaligned(b: &mut Tracer, call: &Call, y: Value, x: Value) -> Result<Value> {
    if b.rank(y) == b.rank(x) || !b.graph()[x].is_constant {
        return b.reshape(y, &b.shape(x));
    }
    let axis = axis_of(b, call, x, 1)?;
    let (merged, extent) = (merge_axes(b, y, axis..axis + 2)?, extent_of(b, x, axis as i64)?);
    b.slice_axis(merged, axis, Span::whole(&extent))
}

/// `x` with no more than the precision of `dtype`, in the type that holds its arithmetic.
fn rounded(b: &mut Tracer, x: Value, dtype: DType) -> Result<Value> {
    let wide = b.cast(x, dtype.accumulator())?;
    let narrow = b.stated_cast(wide, dtype)?;
    b.stated_cast(narrow, dtype.accumulator())
}

fn quantize_linear(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, scale] = call.inputs()?;
    let nibble_type = nibble_dtype_of(call.get_or("output_dtype", 0)?);
    let dtype = if nibble_type.is_some() { nibble_type } else { call.dtype("output_dtype")? };
    let is_narrow = nibble_type.is_some() || call.optional(2).is_some_and(|z| holds_nibbles(b, z));
    let operands =
        [x, parameter(b, scale)?, zero_of(b, call.optional(2), dtype.unwrap_or(DType::U8))?];
    let [mut values, mut scale, zero] = aligned(b, call, operands)?;

    if let Some(precision) = call.dtype("precision")?.filter(|&x| x.is_float() && x != DType::F32) {
        let quotient = of(rounded(b, values, precision)?) / rounded(b, scale, precision)?;
        values = compute(b, quotient).and_then(|quotient| rounded(b, quotient, precision))?;
        scale = b.scalar(DType::F32, 1.0)?;
    }
    let operands = [b.cast(values, DType::F32)?, b.cast(scale, DType::F32)?, zero];
    let mut quantized = b.map(Quantize, &operands)?;
    if is_narrow {
        let least = if b.dtype(zero) == DType::I8 { -8.0 } else { 0.0 };
        quantized = compute(b, of(quantized).clamp(least, least + 15.0))?;
    }
    unaligned(b, call, quantized, x)
}

fn dequantize_linear(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, scale] = call.inputs()?;
    let dtype = call.dtype("output_dtype")?.unwrap_or(b.dtype(scale));
    let operands = [x, scale_of(b, scale)?, zero_of(b, call.optional(2), b.dtype(x))?];
    let operands = aligned(b, call, operands)?;
    let values = b.map(Dequantize, &operands)?;
    let values = unaligned(b, call, values, x)?;
    b.cast(values, dtype)
}

/// `x` as u8 over its own range, with the scale and zero point that this takes.
pub fn quantize_dynamically(b: &mut Tracer, x: Value) -> Result<[Value; 3]> {
    let elements = b.with_rank(x, 1)?;
    let mut bound = |reduction| b.add(Op::RangeEnd(reduction), &[elements]);
    let (least, greatest) = (bound(Reduction::Min)?, bound(Reduction::Max)?);
    let below_zero = compute(b, of(0.0) - of(least).min(0.0))?;
    let range = compute(b, of(greatest).max(0.0) + below_zero)?;
    let scale = compute(b, of(range).equals(0.0).select(1.0, of(range) / 255.0))?;
    let origin = b.scalar(DType::U8, 0.0)?;
    let zero = b.map(Quantize, &[below_zero, scale, origin])?;
    Ok([b.map(Quantize, &[x, scale, zero])?, scale, zero])
}

/// The zero points of a matmul's operands, unless both are omitted.
fn zeros_of(
    b: &mut Tracer,
    operands: [Value; 2],
    zeros: [Option<Value>; 2],
) -> Result<Option<[Value; 2]>> {
    let are_bytes = operands.iter().all(|&x| matches!(b.dtype(x), DType::U8 | DType::I8));
    ensure!(are_bytes, Unsupported, "its operands must be 8-bit integers");
    if zeros == [None; 2] {
        return Ok(None);
    }
    let first = zero_of(b, zeros[0], b.dtype(operands[0]))?;
    Ok(Some([first, zero_of(b, zeros[1], b.dtype(operands[1]))?]))
}

/// A parameter of a matmul's left operand. As a vector, it has an element for each row.
fn per_row(b: &mut Tracer, x: Value) -> Result<Value> {
    if b.rank(x) == 1 { b.reshape(x, &[extent_of(b, x, 0)?, Dim::ONE]) } else { Ok(x) }
}

/// The i32 matmul of two matrices of bytes, less their zero points.
pub fn integer_matmul(
    b: &mut Tracer,
    operands: [Value; 2],
    zeros: [Option<Value>; 2],
) -> Result<Value> {
    let zeros = match zeros_of(b, operands, zeros)? {
        Some([left, right]) => Some([per_row(b, left)?, right]),
        None => None,
    };
    b.matmul_with_zeros(operands[0], operands[1], zeros)
}

/// Integer accumulators as f32, times two scales that broadcast to them.
pub fn rescale(b: &mut Tracer, accumulators: Value, [left, right]: [Value; 2]) -> Result<Value> {
    let (left, right) = (scale_of(b, left)?, scale_of(b, right)?);
    let accumulators = of(accumulators).cast(DType::F32);
    let are_both_vectors = b.rank(left) > 0 && b.rank(right) > 0;
    compute(
        b,
        if are_both_vectors {
            accumulators * left * right
        } else {
            accumulators * (of(left) * right)
        },
    )
}

/// `x` quantised by the node's inputs at `position` and after it: a scale and a zero point.
pub fn requantize(
    b: &mut Tracer,
    call: &Call,
    x: Value,
    position: usize,
    dtype: DType,
) -> Result<Value> {
    let scale = scale_of(b, call.input(position)?)?;
    let zero = zero_of(b, call.optional(position + 1), dtype)?;
    b.map(Quantize, &[x, scale, zero])
}

fn matmul_integer(b: &mut Tracer, call: &Call) -> Result<Value> {
    integer_matmul(b, call.inputs()?, [call.optional(2), call.optional(3)])
}

fn linear_matmul(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [left, left_scale, left_zero, right, right_scale, right_zero] = call.inputs()?;
    let accumulators = integer_matmul(b, [left, right], [Some(left_zero), Some(right_zero)])?;
    let left_scale = parameter(b, left_scale).and_then(|scale| per_row(b, scale))?;
    let values = rescale(b, accumulators, [left_scale, right_scale])?;
    requantize(b, call, values, 6, b.dtype(left))
}

fn conv_integer(b: &mut Tracer, call: &Call) -> Result<Value> {
    let zeros = zeros_of(b, call.inputs()?, [call.optional(2), call.optional(3)])?;
    let accumulators = convolve(b, call, call.inputs()?, zeros)?;
    channels_first(b, accumulators)
}

/// The node's QLinearConv of `x [N, C, ..]`, with the channels last.
pub fn quantized_conv(b: &mut Tracer, call: &Call, x: Value) -> Result<Value> {
    let [_, x_scale, x_zero, w, w_scale, w_zero] = call.inputs()?;
    let zeros = zeros_of(b, [x, w], [Some(x_zero), Some(w_zero)])?;
    let accumulators = convolve(b, call, [x, w], zeros)?;
    let accumulators = compute(b, of(accumulators).plus(call.optional(8)))?;
    let x_scale = b.reshape(x_scale, &[])?;
    let values = rescale(b, accumulators, [x_scale, w_scale])?;
    requantize(b, call, values, 6, b.dtype(x))
}
