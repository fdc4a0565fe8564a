//! The layer norms that ONNX Runtime's optimiser fuses with what comes before them.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{axis_in, filled, gather, iota, remove_axis, shape_of};
use graphc_frontend::formula::{compute, of};
use graphc_ir::Function::Dequantize;
use graphc_ir::{DType, Norm, NormPart, Reduction, Result, Value};

use super::normalization::{norm_of, normalize, weighted};
use super::quantization::{parameter, scale_of};
use crate::call::Call;
use crate::operator::{Operator, many};

pub const OPERATORS: &[Operator] = &[
    many("SkipLayerNormalization", 5, "epsilon", |b, call| skip_norm(b, call, true)).microsoft(),
    many("SkipSimplifiedLayerNormalization", 4, "epsilon", |b, call| skip_norm(b, call, false))
        .microsoft(),
    many("EmbedLayerNormalization", 9, "epsilon mask_index_type", embed_norm).microsoft(),
    many("QEmbedLayerNormalization", 18, "epsilon", quantized_embed_norm).microsoft(),
];

const EPSILON: f64 = 1e-12;

fn skip_norm(b: &mut Tracer, call: &Call, centered: bool) -> Result<Vec<Value>> {
    let [x, skip, weight] = call.inputs()?;
    let (shift, bias) = match centered {
        true => (call.optional(3), call.optional(4)),
        false => (None, call.optional(3)),
    };
    // The bias comes first, since it belongs to the matmul that made `x`.
    let sum = compute(b, of(x).plus(bias) + skip)?;
    let (last, norm) = (axis_in(-1, b.rank(sum))?, norm_of(call, centered, EPSILON)?);
    let rows = normalize(b, sum, last, norm)?;
    let inverse = normalize(b, sum, last, Norm { part: NormPart::InverseDeviation, ..norm })?;
    let mean = match centered {
        true => normalize(b, sum, last, Norm { part: NormPart::Mean, ..norm })?,
        false => filled(b, b.dtype(inverse), 0.0, &b.shape(inverse))?,
    };
    Ok(vec![weighted(b, rows, weight, shift, b.dtype(x))?, mean, inverse, sum])
}

fn embed_norm(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    embed(b, call, call.optional(8), |_, _, floats| Ok(floats))
}

fn quantized_embed_norm(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    embed(b, call, None, |b, position, codes| {
        let scale = scale_of(b, call.input(position + 6)?)?;
        let zero = parameter(b, call.input(position + 11)?)?;
        b.map(Dequantize, &[codes, scale, zero])
    })
}

/// The normalised sum of three embeddings, the mask's lengths, and the sum itself. `decode` makes
/// floats of what is read from the input at a position.
fn embed(
    b: &mut Tracer,
    call: &Call,
    positions: Option<Value>,
    decode: impl Fn(&mut Tracer, usize, Value) -> Result<Value>,
) -> Result<Vec<Value>> {
    let ids = call.input(0)?;
    let [batch, length] = shape_of(b, ids)?;
    let positions = positions.map_or_else(|| iota(b, length, 1, 2), Ok)?;
    let mut look_up = |table, indices| {
        let rows = gather(b, call.input(table)?, 0, indices)?;
        decode(b, table, rows)
    };
    let segments = call.optional(1).map(|segments| look_up(4, segments)).transpose()?;
    let sum = (of(look_up(2, ids)?) + look_up(3, positions)?).plus(segments);
    let sum = compute(b, sum)?;
    let rows = normalize(b, sum, 2, norm_of(call, true, EPSILON)?)?;
    let weight = decode(b, 5, call.input(5)?)?;
    let shift = call.optional(6).map(|shift| decode(b, 6, shift)).transpose()?;
    let y = weighted(b, rows, weight, shift, b.dtype(sum))?;
    let lengths = match call.optional(7) {
        Some(mask) => {
            let is_live = compute(b, of(mask).equals(1.0).cast(DType::I32))?;
            let lengths = b.reduce(Reduction::Sum, is_live, &[1])?;
            remove_axis(b, lengths, 1)?
        }
        None => filled(b, DType::I32, 0.0, &[batch])?,
    };
    Ok(vec![y, lengths, sum])
}
