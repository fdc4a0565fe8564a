//! A `Linear` module as compressed-tensors stores it.

use graphc_ir::{List, ensure};

use super::network::Network;
use super::scheme::{Granularity, Integers, Scheme};
use crate::{Builder, DType, Quantized, Result, Value, shape};

/// Half the range of an i8. A token's greatest magnitude is so many steps of its scale.
const LEVELS: f32 = 127.5;

/// `x` times the transposed weights `[n, k]` of the module `name`.
pub(super) fn linear(
    net: &mut Network,
    x: Value,
    name: &str,
    [n, k]: [usize; 2],
    scheme: Scheme,
) -> Result<Value> {
    let mut w = weights(net, name, [n, k], scheme)?;
    let activations = scheme.activations.map(|own| activations(net, x, name, own)).transpose()?;
    let is_grouped = matches!(scheme.weights.granularity, Granularity::Group(_));
    if let Some(x) = activations.filter(|_| !is_grouped) {
        for part in [&mut w.integers, &mut w.scale].into_iter().chain(&mut w.zero) {
            *part = net.transpose(*part, &[1, 0])?;
        }
        return net.scaled_matmul(x, w);
    }
    let x = activations.map_or(Ok(x), |x| net.dequantize(x))?;
    net.quantized_matmul(x, w)
}

/// The weights, of which every part is a matrix.
fn weights(net: &mut Network, name: &str, [n, k]: [usize; 2], scheme: Scheme) -> Result<Quantized> {
    let (Integers { bits, granularity, is_symmetric, .. }, file) = (scheme.weights, net.checkpoint);
    let scales = match granularity {
        Granularity::Tensor => [1, 1],
        Granularity::Row => [n, 1],
        Granularity::Group(size) => {
            ensure!(k % size == 0, Invalid, "{name} has {k} columns, and a group_size of {size}");
            [n, k / size]
        }
    };
    let zero_name = format!("{name}.weight_zero_point");
    if !scheme.is_packed {
        let integers =
            net.weight(file.tensor(&format!("{name}.weight"), &[DType::I8], &[n, k])?)?;
        let scale = net.parameter(&format!("{name}.weight_scale"), &scales)?;
        return Ok(Quantized {
            integers,
            scale,
            zero: zero(net, &zero_name, scales, is_symmetric)?,
        });
    }

    // Packed integers are unsigned: each has half their range added.
    let (per_word, middle) = (32 / bits, f64::from(1 << (bits - 1)));
    let unpack = |net: &mut Network, name: &str, shape: [usize; 2]| {
        net.weight(&file.tensor(name, &[DType::I32], &shape)?.unpacked(bits)?)
    };
    let integers = unpack(net, &format!("{name}.weight_packed"), [n, k.div_ceil(per_word)])?;
    let integers = net.slice(integers, 1, 0, k)?;
    let shape_name = format!("{name}.weight_shape");
    let stated =
        file.tensor(&shape_name, &[DType::I64, DType::I32], &[2])?.load()?.0.to_integers()?;
    ensure!(
        stated == [n as i64, k as i64],
        Invalid,
        "{shape_name:?} is {}, not [{n}, {k}]",
        List(&stated)
    );

    let zero = if is_symmetric || granularity == Granularity::Tensor {
        let signed = zero(net, &zero_name, scales, is_symmetric)?;
        let signed = signed.map_or_else(|| net.scalar(DType::F32, 0.0), Ok)?;
        let signed = net.cast(signed, DType::F32)?;
        let unsigned = net.with(Builder::add, signed, middle)?;
        net.cast(unsigned, DType::U8).and_then(|zero| net.reshape(zero, &shape![1, 1]))?
    } else {
        // A word holds those of several rows.
        let (words, groups) = (n.div_ceil(per_word), scales[1]);
        let zero = unpack(net, &zero_name, [words, groups])?;
        let zero = net.reshape(zero, &shape![words, groups, per_word])?;
        let zero = net.transpose(zero, &[0, 2, 1])?;
        let zero = net.reshape(zero, &shape![words * per_word, groups])?;
        net.slice(zero, 0, 0, n)?
    };
    let scale = net.parameter(&format!("{name}.weight_scale"), &scales)?;
    Ok(Quantized { integers, scale, zero: Some(zero) })
}

/// The i8 zero points of this name and shape, unless the scheme is symmetric.
fn zero(
    net: &mut Network,
    name: &str,
    shape: [usize; 2],
    is_symmetric: bool,
) -> Result<Option<Value>> {
    if is_symmetric && !net.checkpoint.has(name) {
        return Ok(None);
    }
    let stored = net.checkpoint.tensor(name, &[DType::I8], &shape)?;
    if is_symmetric {
        // Early files hold them all the same.
        let are_zero = stored.load()?.as_bytes().iter().all(|&byte| byte == 0);
        ensure!(are_zero, Invalid, "{name:?} is not 0, though its scheme is symmetric");
        return Ok(None);
    }
    let zero = net.weight(stored)?;
    net.reshape(zero, &shape![shape[0], shape[1]]).map(Some)
}

/// `x`, quantised as the input of the module `name`.
fn activations(net: &mut Network, x: Value, name: &str, own: Integers) -> Result<Quantized> {
    let rank = net.shape(x)?.len();
    let (scale, zero) = match (own.is_dynamic, own.granularity) {
        (true, Granularity::Row) if own.is_symmetric => return net.quantize_rows(x, LEVELS),
        (true, Granularity::Row) => range(net, x, &[rank - 1], false)?,
        (true, _) => range(net, x, &Vec::from_iter(0..rank), own.is_symmetric)?,
        (false, _) => {
            let scale = net.parameter(&format!("{name}.input_scale"), &[])?;
            let zero = zero(net, &format!("{name}.input_zero_point"), [1, 1], own.is_symmetric)?;
            (scale, zero.map(|zero| net.reshape(zero, &[])).transpose()?)
        }
    };
    let origin = zero.map_or_else(|| net.scalar(DType::I8, 0.0), Ok)?;
    Ok(Quantized { zero, ..net.quantize(x, scale, origin)? })
}

/// The scale and the zero point that fit an i8 to 0 and to the range of `x` over `axes`.
fn range(
    net: &mut Network,
    x: Value,
    axes: &[usize],
    is_symmetric: bool,
) -> Result<(Value, Option<Value>)> {
    let low = net.reduce_min(x, axes).and_then(|low| net.with(Builder::min, low, 0.0))?;
    let high = net.reduce_max(x, axes).and_then(|high| net.relu(high))?;
    if is_symmetric {
        let absmax = net.neg(low).and_then(|low| net.max(low, high))?;
        return Ok((net.with(Builder::div, absmax, LEVELS.into())?, None));
    }
    let scale = net.sub(high, low).and_then(|range| net.with(Builder::div, range, 255.0))?;
    let (least, steps) = (net.scalar(DType::F32, -128.0)?, net.div(low, scale)?);
    let zero = net.sub(least, steps).and_then(|zero| net.round(zero))?;
    Ok((scale, Some(net.cast(zero, DType::I8)?)))
}
