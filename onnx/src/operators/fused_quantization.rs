//! The operators that ONNX Runtime's quantiser writes.

use graphc_ir::Function::{self, Add, Dequantize, Mul};
use graphc_ir::{Builder, DType, Dim, Result, Span, Value, ensure};
use itertools::Itertools;

use super::activation::activation;
use super::matrix::{oriented, product};
use super::normalization::softmax;
use super::pooling::{average_pool, global_average_pool};
use super::quantization::{
    holds_nibbles, integer_product, quantize_dynamically, requantize, rescale, scale_of, zero_of,
};
use super::window::{channels_first, channels_last};
use super::{ANY, Operator, one};
use crate::call::Call;
use crate::emit::{
    as_constant, axis_in, axis_of, extent_of, flattened, gather, insert_axis, iota, merge_axes,
    regroup, split_axis, swap_last,
};
use crate::formula::{compute, of};

const POOL: &str = "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides";

pub const OPERATORS: &[Operator] = &[
    one("MatMulIntegerToFloat", 7, "", matmul_to_float).microsoft(),
    one("DynamicQuantizeMatMul", 5, "", dynamic_matmul).microsoft(),
    one("QGemm", 9, "alpha transA transB", gemm).microsoft(),
    one("MatMulNBits", 6, "K N accuracy_level bits block_size weight_prepacked", matmul_bits)
        .microsoft()
        .note(
            "2, 4 or 8 bits. Activations keep their precision, whatever `accuracy_level` allows.",
        ),
    one("GatherBlockQuantized", 4, "bits block_size gather_axis quantize_axis", gather_blocks)
        .microsoft()
        .note("An index out of range is an error."),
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
];

fn matmul_to_float(b: &mut Builder, call: &Call) -> Result<Value> {
    let [left, right, left_scale, right_scale] = call.inputs()?;
    let sums = integer_product(b, [left, right], [call.optional(4), call.optional(5)])?;
    let values = of(rescale(b, sums, [left_scale, right_scale])?).cast(b.dtype(left_scale));
    compute(b, values.plus(call.optional(6)))
}

/// `x`, quantised as it comes, times weights that have a scale and perhaps a zero point.
pub fn dynamic_product(
    b: &mut Builder,
    [x, weights, weight_scale]: [Value; 3],
    weight_zero: Option<Value>,
) -> Result<Value> {
    let [x, scale, zero] = quantize_dynamically(b, x)?;
    let sums = integer_product(b, [x, weights], [Some(zero), weight_zero])?;
    rescale(b, sums, [scale, weight_scale])
}

fn dynamic_matmul(b: &mut Builder, call: &Call) -> Result<Value> {
    let values = dynamic_product(b, call.inputs()?, call.optional(3))?;
    compute(b, of(values).plus(call.optional(4)))
}

fn gemm(b: &mut Builder, call: &Call) -> Result<Value> {
    let left = oriented(b, call, call.input(0)?, "transA")?;
    let right = oriented(b, call, call.input(3)?, "transB")?;
    let sums = integer_product(b, [left, right], [call.optional(2), call.optional(5)])?;
    let sums = compute(b, of(sums).plus(call.optional(6)))?;
    let left_scale = compute(b, of(call.input(1)?).scaled(call.get_or("alpha", 1.0)?))?;
    let values = rescale(b, sums, [left_scale, call.input(4)?])?;
    if call.optional(7).is_some() {
        requantize(b, call, values, 7, b.dtype(left))
    } else {
        Ok(values)
    }
}

/// The node's `bits`, which must fill bytes evenly.
fn bits_of(call: &Call) -> Result<usize> {
    let bits = call.get_or("bits", 4)?;
    ensure!([2, 4, 8].contains(&bits), Unsupported, "{bits}-bit weights are not supported");
    Ok(bits)
}

/// The first `count` integers of each row of bytes, the lowest bits first.
fn unpack(b: &mut Builder, call: &Call, packed: Value, count: &Dim) -> Result<Value> {
    let (bits, last) = (bits_of(call)?, axis_in(-1, b.rank(packed))?);
    ensure!(b.dtype(packed) == DType::U8, Invalid, "packed weights must be u8");
    let mut shape = b.shape(packed);
    shape[last] = &shape[last] * (8 / bits);
    let all = match as_constant(b, packed) {
        _ if bits == 8 => packed,
        Some(pairs) if bits == 4 => b.constant(call.unpacked(pairs)?)?,
        _ => {
            let shifts = (of(iota(b, 8 / bits, 0, 1)?) * bits).cast(DType::U8);
            let fields =
                (of(insert_axis(b, packed, last + 1)?) >> shifts) & ((1_usize << bits) - 1);
            compute(b, fields)?
        }
    };
    let all = b.reshape(all, &shape)?;
    b.slice_axis(all, last, Span::whole(count))
}

/// The zero point that stands when none is given: the middle of the range.
fn middle(b: &mut Builder, call: &Call) -> Result<Value> {
    b.scalar(DType::U8, f64::from(1_u32 << (bits_of(call)? - 1)))
}

fn matmul_bits(b: &mut Builder, call: &Call) -> Result<Value> {
    let [x, packed, scales] = call.inputs()?;
    call.refuse_flag("weight_prepacked")?;
    call.refuse_input(4, "g_idx")?;
    let size = |name| call.require::<usize>(name).map(Dim::from);
    let (depth, width, block) = (size("K")?, size("N")?, call.require::<usize>("block_size")?);
    ensure!(block > 0, Invalid, "its block size is 0");
    let blocks = depth.div_ceil(block as i64);
    let per_block = [width.clone(), blocks.clone(), Dim::ONE];
    let as_rows = |b: &mut Builder, x| {
        let flat = flattened(b, x)?;
        split_axis(b, flat, 0, &width)
    };

    let packed = as_rows(b, packed)?;
    let codes = unpack(b, call, packed, &(&blocks * block))?;
    let codes = split_axis(b, codes, 1, &blocks)?;
    let scales = b.reshape(scales, &per_block)?;
    let scales = b.cast(scales, DType::F32)?;
    let weights = match call.optional(3) {
        Some(zeros) if b.dtype(zeros).is_float() => {
            let zeros = of(b.reshape(zeros, &per_block)?).cast(DType::F32);
            compute(b, (of(codes).cast(DType::F32) - zeros) * scales)?
        }
        Some(zeros) => {
            let zeros = as_rows(b, zeros)?;
            let zeros = unpack(b, call, zeros, &blocks)?;
            let zeros = b.reshape(zeros, &per_block)?;
            b.map(Dequantize, &[codes, scales, zeros])?
        }
        None => {
            let zero = middle(b, call)?;
            b.map(Dequantize, &[codes, scales, zero])?
        }
    };
    let weights = merge_axes(b, weights, 1..3)?;
    let weights = b.slice_axis(weights, 1, Span::whole(&depth))?;
    let (wide, weights) = (b.cast(x, DType::F32)?, swap_last(b, weights)?);
    let sums = product(b, wide, weights)?;
    let bias = call.optional(5).map(|bias| of(bias).cast(DType::F32));
    compute(b, of(sums).plus(bias).cast(b.dtype(x)))
}

fn gather_blocks(b: &mut Builder, call: &Call) -> Result<Value> {
    let [table, indices, scales] = call.inputs()?;
    let (rank, block) = (b.rank(table), call.get_or("block_size", 128_usize)?);
    let axis = axis_in(call.get_or("gather_axis", 0)?, rank)?;
    let quantized = axis_in(call.get_or("quantize_axis", 1)?, rank)?;
    ensure!(block > 0 && axis != quantized, Unsupported, "it gathers within blocks");
    let is_packed = !holds_nibbles(b, table);
    let mut extent = extent_of(b, table, quantized as i64)?;
    if is_packed {
        ensure!(quantized + 1 == rank, Invalid, "bytes are packed along the last axis");
        extent = extent * (8 / bits_of(call)?);
    }
    let flat = flattened(b, indices)?;
    let rows = |b: &mut Builder, x, count: Option<&Dim>| {
        let rows = gather(b, x, axis, flat)?;
        count.filter(|_| is_packed).map_or(Ok(rows), |count| unpack(b, call, rows, count))
    };
    let positions = iota(b, &extent, 0, 1)?;
    let block_of = compute(b, of(positions) / block)?;
    let spread = |b: &mut Builder, x| gather(b, x, quantized, block_of);

    let (codes, scale) = (rows(b, table, Some(&extent))?, rows(b, scales, None)?);
    let scale = spread(b, scale)?;
    let zero = match call.optional(3) {
        Some(zeros) => {
            let zeros = rows(b, zeros, Some(&extent.div_ceil(block as i64)))?;
            spread(b, zeros)?
        }
        None if is_packed => middle(b, call)?,
        None => b.scalar(b.dtype(table), 0.0)?,
    };
    let operands = [codes, b.cast(scale, DType::F32)?, zero];
    let values = b.map(Dequantize, &operands)?;
    let values = b.cast(values, b.dtype(scales))?;
    regroup(b, values, axis..axis + 1, &b.shape(indices))
}

/// The input at `position`, dequantised by the two after it.
fn dequantized(b: &mut Builder, call: &Call, position: usize) -> Result<Value> {
    let (x, scale) = (call.input(position)?, scale_of(b, call.input(position + 1)?)?);
    let zero = zero_of(b, call.optional(position + 2), b.dtype(x))?;
    b.map(Dequantize, &[x, scale, zero])
}

fn binary(b: &mut Builder, call: &Call, function: Function) -> Result<Value> {
    let operands = [dequantized(b, call, 0)?, dequantized(b, call, 3)?];
    let values = b.map(function, &operands)?;
    requantize(b, call, values, 6, b.dtype(call.input(0)?))
}

/// A float operator, which has its channels first, between dequantising and quantising.
fn unary(
    b: &mut Builder,
    call: &Call,
    operator: impl FnOnce(&mut Builder, Value) -> Result<Value>,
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

fn activate(b: &mut Builder, call: &Call, name: &str) -> Result<Value> {
    unary(b, call, |b, x| {
        compute(b, activation(name, x, |name, default| call.get_or(name, default))?)
    })
}

fn linear_softmax(b: &mut Builder, call: &Call) -> Result<Value> {
    unary(b, call, |b, x| {
        let axis = axis_of(b, call, x, -1)?;
        let end = if call.require::<i64>("opset")? < 13 { b.rank(x) } else { axis + 1 };
        let rows = merge_axes(b, x, axis..end)?;
        let rows = softmax(b, rows, axis)?;
        b.reshape(rows, &b.shape(x))
    })
}

fn concat(b: &mut Builder, call: &Call) -> Result<Value> {
    let first = call.input(2)?;
    let part = |position| {
        let values = dequantized(b, call, position)?;
        requantize(b, call, values, 0, b.dtype(first))
    };
    let parts: Vec<_> = (2..call.items.len()).step_by(3).map(part).try_collect()?;
    b.concat(&parts, axis_in(call.require("axis")?, b.rank(first))?)
}
