//! Weights of a few bits, with a scale for each block.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    as_constant, as_indices, axis_in, extent_of, filled, flattened, gather, insert_axis,
    integer_table, iota, known_integers, merge_axes, pad_axis, regroup, split_axis, swap_last,
};
use graphc_frontend::formula::{compute, of};
use graphc_frontend::quantized::QuantizedWeights;
use graphc_ir::Function::Dequantize;
use graphc_ir::{DType, Dim, Reduction, Result, Span, Tensor, Value, bail, ensure};
use itertools::Itertools;

use super::indexing::checked;
use super::quantization::holds_nibbles;
use crate::call::Call;
use crate::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("MatMulNBits", 6, "K N accuracy_level bits block_size weight_prepacked", matmul_bits)
        .microsoft()
        .note("With `accuracy_level` 4, [activations are int8](quantization.md#int8-activations)."),
    one("MatMulBnb4", 3, "K N block_size quant_type training_mode transB", matmul_levels)
        .microsoft()
        .note("The weights are held as f32."),
    one("GatherBlockQuantized", 4, "bits block_size gather_axis quantize_axis", gather_blocks)
        .microsoft()
        .note("An index out of range is an error."),
];

/// The first `count` integers of each row of bytes, the lowest bits first.
pub fn unpack(
    b: &mut Tracer,
    call: &Call,
    packed: Value,
    bits: usize,
    count: &Dim,
) -> Result<Value> {
    ensure!(b.dtype(packed) == DType::U8, Invalid, "packed integers must be u8");
    let (last, bytes) = (axis_in(-1, b.rank(packed))?, extent_of(b, packed, -1)?);
    let all = match (bits, as_constant(b, packed)) {
        (8, _) => packed,
        (4, Some(pairs)) => {
            let nibbles = b.constant(call.unpacked(pairs)?)?;
            b.reshape(nibbles, &[&b.shape(packed)[..last], &[bytes * 2]].concat())?
        }
        (2 | 4, _) => {
            let words = insert_axis(b, packed, last + 1)?;
            fields(b, words, bits, 8 / bits)?
        }
        (3, _) => {
            // Three bytes make a word of eight whole fields.
            let count = bytes.div_ceil(3);
            let padded = pad_axis(b, packed, last, (Dim::ZERO, &count * 3 - bytes), 0.0)?;
            let triples = regroup(b, padded, last..last + 1, &[count, 3.into()])?;
            let shifts = (of(iota(b, 3, 0, 1)?) * 8.0).cast(DType::I32);
            let placed = compute(b, of(triples).cast(DType::I32) << shifts)?;
            let words = b.reduce(Reduction::Sum, placed, &[last + 1])?;
            fields(b, words, bits, 8)?
        }
        _ => bail!(Unsupported, "{bits}-bit integers are not supported"),
    };
    let held = extent_of(b, all, -1)?;
    ensure!(b.extents().at_most(count, &held), Invalid, "a row holds {held} integers, not {count}");
    b.slice_axis(all, last, Span::whole(count))
}

/// The bit fields of `words [.., n, 1]`, as `u8 [.., n · count]`.
fn fields(b: &mut Tracer, words: Value, bits: usize, count: usize) -> Result<Value> {
    let shifts = (of(iota(b, count, 0, 1)?) * bits).cast(b.dtype(words));
    let fields = compute(b, ((of(words) >> shifts) & ((1_usize << bits) - 1)).cast(DType::U8))?;
    merge_axes(b, fields, b.rank(words) - 2..b.rank(words))
}

/// The zero point that stands when none is given: the middle of the range.
pub fn middle(b: &mut Tracer, bits: usize) -> Result<Value> {
    b.scalar(DType::U8, (bits as f64 - 1.0).exp2())
}

/// Rows of codes as f32, given a scale and a zero point for each of their equal blocks.
pub fn dequantize_blocks(b: &mut Tracer, [codes, scales, zeros]: [Value; 3]) -> Result<Value> {
    let last = axis_in(-1, b.rank(codes))?;
    let codes = split_axis(b, codes, last, extent_of(b, scales, -1)?)?;
    let scales = insert_axis(b, scales, b.rank(scales))?;
    let scales = b.cast(scales, DType::F32)?;
    let zeros = if b.rank(zeros) == 0 { zeros } else { b.reshape(zeros, &b.shape(scales))? };
    let values = if b.dtype(zeros).is_float() {
        compute(b, (of(codes).cast(DType::F32) - of(zeros).cast(DType::F32)) * scales)?
    } else {
        b.map(Dequantize, &[codes, scales, zeros])?
    };
    merge_axes(b, values, last..last + 2)
}

/// The node's `K`, `N` and `block_size`.
fn sizes(call: &Call) -> Result<(Dim, Dim, usize)> {
    let block = call.require::<usize>("block_size")?;
    ensure!(block > 0, Invalid, "its block size is 0");
    Ok((call.require::<usize>("K")?.into(), call.require::<usize>("N")?.into(), block))
}

/// The order along K that makes each group a block, if `groups` is constant and has one.
fn block_order(b: &mut Tracer, groups: Value, block: usize) -> Result<Option<Vec<i64>>> {
    if as_constant(b, groups).is_none() {
        return Ok(None);
    }
    let sorted = known_integers(b, groups)?.into_iter().zip(0..).sorted().collect_vec();
    let fits =
        sorted.iter().enumerate().all(|(place, &(group, _))| group == (place / block) as i64);
    Ok(fits.then(|| sorted.into_iter().map(|(_, position)| position).collect()))
}

/// The weights of MatMulNBits, and its activations with K in the same order.
fn weights_for(b: &mut Tracer, call: &Call, mut x: Value) -> Result<(QuantizedWeights, Value)> {
    let ((k, width, block), bits) = (sizes(call)?, call.get_or("bits", 4)?);
    let blocks = k.div_ceil(block as i64);
    let unpack_rows = |b: &mut Tracer, packed, count: &Dim| {
        let flat = flattened(b, packed)?;
        let rows = split_axis(b, flat, 0, &width)?;
        unpack(b, call, rows, bits, count)
    };
    let mut codes = unpack_rows(b, call.input(1)?, &(&blocks * block))?;
    let mut scales = b.reshape(call.input(2)?, &[width.clone(), blocks.clone()])?;
    let mut zeros = match call.optional(3) {
        Some(zeros) if b.dtype(zeros).is_float() => b.reshape(zeros, &b.shape(scales))?,
        Some(zeros) => unpack_rows(b, zeros, &blocks)?,
        None => middle(b, bits)?,
    };
    let mut group = block;
    if let Some(groups) = call.optional(4) {
        let groups = b.slice_axis(groups, 0, Span::whole(&k))?;
        match block_order(b, groups, block)? {
            Some(order) if order.is_sorted() => {}
            // With the groups in order, the weights can stay quantised in memory.
            Some(order) => {
                let order = integer_table(b, &order)?;
                x = gather(b, x, axis_in(-1, b.rank(x))?, order)?;
                codes = gather(b, codes, 1, order)?;
            }
            None => {
                group = 1;
                scales = gather(b, scales, 1, groups)?;
                zeros = if b.rank(zeros) == 0 { zeros } else { gather(b, zeros, 1, groups)? };
            }
        }
    }
    let codes = b.slice_axis(codes, 1, Span::whole(&k))?;
    Ok((QuantizedWeights { codes, bits, group, scales, zeros }, x))
}

fn matmul_bits(b: &mut Tracer, call: &Call) -> Result<Value> {
    call.refuse_flag("weight_prepacked")?;
    let ([x, packed], (k, width, _)) = (call.inputs()?, sizes(call)?);
    let own = extent_of(b, x, -1)?;
    ensure!(b.extents().equal(&own, &k), Invalid, "its input has {own} columns, but K is {k}");
    let elements = b.graph()[packed].ty.elements();
    // Weights without elements stand for a projection that is left out.
    let accumulators = if b.extents().equal(&elements, &Dim::ZERO) {
        filled(b, DType::F32, 0.0, &[&b.shape(x)[..b.rank(x) - 1], &[width]].concat())?
    } else {
        let wide = b.cast(x, DType::F32)?;
        let (weights, wide) = weights_for(b, call, wide)?;
        weights.multiply(b, wide, call.get_or("accuracy_level", 0)? == 4_i64)?
    };
    let bias = call.optional(5).map(|bias| of(bias).cast(DType::F32));
    compute(b, of(accumulators).plus(bias).cast(b.dtype(x)))
}

/// What each code of bitsandbytes' 4-bit floats stands for, as a share of its block's absmax.
fn levels(kind: i64) -> Result<Vec<f32>> {
    const FP4_TWELFTHS: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];
    #[rustfmt::skip]
    const NF4: [f32; 16] = [
        -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5,
        -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
        0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24,
        0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
    ];
    Ok(match kind {
        0 => [12.0, -12.0].iter().flat_map(|most| FP4_TWELFTHS.map(|n| n / most)).collect(),
        1 => NF4.into(),
        _ => bail!(Invalid, "quant_type is {kind}, and not 0 or 1"),
    })
}

fn matmul_levels(b: &mut Tracer, call: &Call) -> Result<Value> {
    let ([x, packed, absmax], (k, width, block)) = (call.inputs()?, sizes(call)?);
    ensure!(b.dtype(packed) == DType::U8, Invalid, "packed weights must be u8");
    // The two levels of each byte, of which the high bits come first.
    let levels = levels(call.require("quant_type")?)?;
    let pairs = (0..256).flat_map(|byte| [levels[byte >> 4], levels[byte & 15]]).collect_vec();
    let pairs = b.constant(Tensor::from_slice(&[256, 2], &pairs)?)?;
    let shares = gather(b, pairs, 0, packed)?;

    let all = Span::whole(&(&width * &k));
    let (shares, absmax) = (flattened(b, shares)?, flattened(b, absmax)?);
    let absmax = b.repeat(absmax, 0, block.into())?;
    let (shares, absmax) = (b.slice_axis(shares, 0, all.clone())?, b.slice_axis(absmax, 0, all)?);
    let weights = compute(b, of(shares) * of(absmax).cast(DType::F32))?;
    let mut weights = b.reshape(weights, &[width, k])?;
    if call.get_or("transB", true)? {
        weights = swap_last(b, weights)?;
    }
    let wide = b.cast(x, DType::F32)?;
    let accumulators = b.matmul(wide, weights)?;
    b.cast(accumulators, b.dtype(x))
}

fn gather_blocks(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [table, indices, scales] = call.inputs()?;
    let (rank, block) = (b.rank(table), call.get_or("block_size", 128_usize)?);
    ensure!(block > 0, Invalid, "its block size is 0");
    let axis = axis_in(call.get_or("gather_axis", 0)?, rank)?;
    let quantized = axis_in(call.get_or("quantize_axis", 1)?, rank)?;
    let bits = if holds_nibbles(b, table) { None } else { Some(call.get_or("bits", 4)?) };
    let packed_bits = bits.filter(|&bits| bits != 8);
    let mut extent = extent_of(b, table, quantized as i64)?;
    if let Some(bits) = packed_bits {
        ensure!(matches!(bits, 2 | 4), Unsupported, "{bits}-bit integers are not supported");
        let is_along_rows = quantized + 1 == rank && axis != quantized;
        ensure!(is_along_rows, Invalid, "packed blocks must lie along the last axis, ungathered");
        extent = extent * (8 / bits);
    }
    let flat = flattened(b, indices)?;
    let flat = as_indices(b, flat)?;
    let positions = match axis == quantized {
        true => checked(b, flat, &extent)?,
        false => iota(b, &extent, 0, 1)?,
    };
    let block_of = compute(b, of(positions) / block)?;
    let rows = |b: &mut Tracer, x| if axis == quantized { Ok(x) } else { gather(b, x, axis, flat) };
    let unpacked = |b: &mut Tracer, x, count: &Dim| {
        packed_bits.map_or(Ok(x), |bits| unpack(b, call, x, bits, count))
    };

    let codes = gather(b, table, axis, flat)?;
    let codes = unpacked(b, codes, &extent)?;
    let scale = rows(b, scales)?;
    let scale = gather(b, scale, quantized, block_of)?;
    let zero = match (call.optional(3), bits) {
        (Some(zeros), _) => {
            let zeros = rows(b, zeros)?;
            let zeros = unpacked(b, zeros, &extent.div_ceil(block as i64))?;
            gather(b, zeros, quantized, block_of)?
        }
        (None, Some(bits)) => middle(b, bits)?,
        (None, None) => b.scalar(b.dtype(table), 0.0)?,
    };
    let operands = [codes, b.cast(scale, DType::F32)?, zero];
    let values = b.map(Dequantize, &operands)?;
    let values = b.cast(values, b.dtype(scales))?;
    regroup(b, values, axis..axis + 1, &b.shape(indices))
}
