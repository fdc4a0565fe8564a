//! Norms and softmax.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    along, as_constant, axes_in, extent_of, insert_axis, iota, merge_axes, pinned, split_axis,
    widen,
};
use graphc_frontend::formula::{Formula, compute, of};
use graphc_ir::Function::{Abs, Exp, Log, Pow, Sqrt};
use graphc_ir::Reduction::{ArgMax, Max, Sum};
use graphc_ir::{DType, Dim, Norm, NormPart, Op, Result, RowFunction, Value, Window, ensure};
use itertools::Itertools;

use super::reduction::sum;
use crate::arguments::axis_of;
use crate::call::Call;
use crate::operator::{Operator, many, one};

const ROWS: &str = "axis epsilon stash_type";

pub const OPERATORS: &[Operator] = &[
    one("Softmax", 1, "axis", |b, call| along_rows(b, call, softmax)),
    one("LogSoftmax", 1, "axis", |b, call| along_rows(b, call, log_softmax)),
    one("Hardmax", 1, "axis", |b, call| along_rows(b, call, hardmax)),
    many("LayerNormalization", 3, ROWS, |b, call| layer_norm(b, call, true)),
    many("RMSNormalization", 2, ROWS, |b, call| layer_norm(b, call, false)),
    many("SimplifiedLayerNormalization", 2, ROWS, |b, call| layer_norm(b, call, false))
        .note("ONNX Runtime's name for RMSNormalization."),
    many("BatchNormalization", 5, "epsilon momentum spatial training_mode is_test", batch_norm),
    one("InstanceNormalization", 3, "epsilon", instance_norm),
    one("GroupNormalization", 3, "epsilon num_groups stash_type", group_norm),
    one("MeanVarianceNormalization", 1, "axes epsilon", mean_variance_norm),
    one("LpNormalization", 1, "axis p", lp_norm),
    one("LRN", 1, "alpha beta bias size", local_response_norm),
];

/// Works along one axis of a float tensor that is at least as wide as f32.
type AlongAxis = fn(&mut Tracer, Value, usize) -> Result<Value>;

fn along_rows(b: &mut Tracer, call: &Call, function: AlongAxis) -> Result<Value> {
    let x = call.input(0)?;
    let flattens = call.opset() < 13;
    let axis = axis_of(b, call, x, if flattens { 1 } else { -1 })?;
    let mut rows = widen(b, x)?;
    if flattens {
        rows = merge_axes(b, rows, axis..b.rank(x))?;
    }
    let rows = function(b, rows, axis)?;
    let rows = b.reshape(rows, &b.shape(x))?;
    b.cast(rows, b.dtype(x))
}

/// `x` less its greatest element along an axis.
fn minus_max(b: &mut Tracer, x: Value, axis: usize) -> Result<Value> {
    let max = b.reduce(Max, x, &[axis])?;
    compute(b, of(x) - max)
}

/// A row function of f32 along any axis.
fn along_axis(b: &mut Tracer, function: RowFunction, x: Value, axis: usize) -> Result<Value> {
    let last = b.rank(x) - 1;
    let rows = b.move_axis(x, axis, last)?;
    let rows = b.add(Op::Row(function), &[rows])?;
    b.move_axis(rows, last, axis)
}

/// The softmax of f32 or f64 along an axis.
pub fn softmax(b: &mut Tracer, x: Value, axis: usize) -> Result<Value> {
    if b.dtype(x) == DType::F32 {
        return along_axis(b, RowFunction::Softmax, x, axis);
    }
    let shifted = minus_max(b, x, axis)?;
    let weights = b.map(Exp, &[shifted])?;
    let total = b.reduce(Sum, weights, &[axis])?;
    compute(b, of(weights) / total)
}

/// The logarithm of the softmax along an axis.
pub fn log_softmax(b: &mut Tracer, x: Value, axis: usize) -> Result<Value> {
    if b.dtype(x) == DType::F32 {
        return along_axis(b, RowFunction::LogSoftmax, x, axis);
    }
    let shifted = minus_max(b, x, axis)?;
    let total = sum(b, of(shifted).then(Exp), &[axis])?;
    compute(b, of(shifted) - of(total).then(Log))
}

fn hardmax(b: &mut Tracer, x: Value, axis: usize) -> Result<Value> {
    let best = b.reduce(ArgMax, x, &[axis])?;
    let positions = iota(b, extent_of(b, x, axis as i64)?, axis, b.rank(x))?;
    compute(b, of(positions).equals(best).cast(b.dtype(x)))
}

/// One result of a norm over the axes of `x` from `first` on, in f32 or f64.
pub fn normalize(b: &mut Tracer, x: Value, first: usize, norm: Norm) -> Result<Value> {
    let rows = widen(b, x)?;
    let mut rows = merge_axes(b, rows, first..b.rank(x))?;
    let mut shape = b.shape(x);
    if norm.part != NormPart::Rows {
        shape[first..].fill(Dim::ONE);
    }
    if b.dtype(rows) == DType::F32 {
        let result = b.add(Op::Norm(norm), &[rows])?;
        return b.reshape(result, &shape);
    }
    let mean = b.mean(rows, &[first])?;
    if norm.centered {
        rows = compute(b, of(rows) - mean)?;
    }
    let deviation = (of(mean_square(b, rows, &[first])?) + f64::from(norm.epsilon.0)).then(Sqrt);
    let result = match norm.part {
        NormPart::Rows => compute(b, of(rows) / deviation)?,
        NormPart::Mean => mean,
        NormPart::InverseDeviation => compute(b, of(1.0) / deviation)?,
    };
    b.reshape(result, &shape)
}

fn mean_square(b: &mut Tracer, x: Value, axes: &[usize]) -> Result<Value> {
    let squares = compute(b, of(x) * x)?;
    b.mean(squares, axes)
}

/// The norm of rows that a node's `epsilon` describes.
pub fn norm_of(call: &Call, centered: bool, default_epsilon: f64) -> Result<Norm> {
    let epsilon = (call.get_or("epsilon", default_epsilon)? as f32).into();
    Ok(Norm { centered, epsilon, part: NormPart::Rows })
}

/// `rows * weight + bias` in the type of `rows`, and then as `dtype`.
pub fn weighted(
    b: &mut Tracer,
    rows: Value,
    weight: Value,
    bias: Option<Value>,
    dtype: DType,
) -> Result<Value> {
    let wide = b.dtype(rows);
    let scaled = of(rows) * of(weight).cast(wide);
    compute(b, scaled.plus(bias.map(|bias| of(bias).cast(wide))).cast(dtype))
}

fn layer_norm(b: &mut Tracer, call: &Call, centered: bool) -> Result<Vec<Value>> {
    let [x, weight] = call.inputs()?;
    let (axis, norm) = (axis_of(b, call, x, -1)?, norm_of(call, centered, 1e-5)?);
    let rows = normalize(b, x, axis, norm)?;
    let dtype = b.dtype(if centered { x } else { weight });
    let mut outputs = vec![weighted(b, rows, weight, call.optional(2), dtype)?];
    if call.wants(1) || call.wants(2) {
        for &part in &[NormPart::Mean, NormPart::InverseDeviation][usize::from(!centered)..] {
            let statistic = normalize(b, x, axis, Norm { part, ..norm })?;
            outputs.push(b.cast(statistic, call.dtype("stash_type")?.unwrap_or(DType::F32))?);
        }
    }
    Ok(outputs)
}

fn batch_norm(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let (wide, rank) = (widen(b, x)?, b.rank(x));
    let mut per_channel = |position| {
        let values = b.cast(call.input(position)?, b.dtype(wide))?;
        if b.rank(values) == 1 && rank > 1 { along(b, values, 1, rank) } else { Ok(values) }
    };
    let (weight, bias) = (per_channel(1)?, per_channel(2)?);
    let stored = [per_channel(3)?, per_channel(4)?];
    let [mut mean, mut variance] = stored;
    let mut outputs = Vec::new();
    if call.flag("training_mode")? {
        let axes = (0..rank).filter(|&axis| axis != 1).collect_vec();
        mean = b.mean(wide, &axes)?;
        let centred = compute(b, of(wide) - mean)?;
        variance = mean_square(b, centred, &axes)?;
        let momentum = call.get_or("momentum", 0.9)?;
        for (position, (old, new)) in (3..).zip(stored.into_iter().zip([mean, variance])) {
            let given = call.input(position)?;
            let running = of(old) * momentum + of(new) * (1.0 - momentum);
            let running = compute(b, running.cast(b.dtype(given)))?;
            outputs.push(b.reshape(running, &b.shape(given))?);
        }
    }
    let deviation = (of(variance) + call.get_or("epsilon", 1e-5)?).then(Sqrt);
    let scale = compute(b, of(weight) / deviation)?;
    let shift = compute(b, of(bias) - of(mean) * scale)?;
    outputs.insert(0, weighted(b, wide, scale, Some(shift), b.dtype(x))?);
    Ok(outputs)
}

/// `rows` with the node's weight and bias applied along axis 1, in the shape and type of `x`.
fn weighted_channels(b: &mut Tracer, call: &Call, rows: Value) -> Result<Value> {
    let [x, weight, bias] = call.inputs()?;
    let (weight, bias) = (along(b, weight, 1, b.rank(rows))?, along(b, bias, 1, b.rank(rows))?);
    let result = weighted(b, rows, weight, Some(bias), b.dtype(x))?;
    b.reshape(result, &b.shape(x))
}

fn instance_norm(b: &mut Tracer, call: &Call) -> Result<Value> {
    let rows = normalize(b, call.input(0)?, 2, norm_of(call, true, 1e-5)?)?;
    // PyTorch spells a group norm as an instance norm whose weights change nothing.
    let is_all = |position, number| {
        let constant = call.optional(position).and_then(|x| as_constant(b, x));
        let elements = constant.and_then(|constant| constant.load().ok()?.to_floats().ok());
        elements.is_some_and(|elements| elements.iter().all(|&x| x == number))
    };
    let is_plain = is_all(1, 1.0) && is_all(2, 0.0);
    let weighted = weighted_channels(b, call, rows)?;
    if is_plain { b.cast(rows, b.dtype(weighted)) } else { Ok(weighted) }
}

fn group_norm(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let groups = split_axis(b, x, 1, call.require::<usize>("num_groups")?)?;
    let mut rows = normalize(b, groups, 2, norm_of(call, true, 1e-5)?)?;
    // Before opset 21, each group has one weight.
    let (weights, channels) = (extent_of(b, call.input(1)?, 0)?, extent_of(b, x, 1)?);
    if b.extents().equal(&weights, &channels) {
        rows = b.reshape(rows, &b.shape(x))?;
    }
    weighted_channels(b, call, rows)
}

fn mean_variance_norm(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let mut axes = axes_in(call.get_or("axes", &[0, 2, 3][..])?, b.rank(x))?;
    if axes.is_empty() {
        axes.extend(0..b.rank(x));
    }
    let wide = widen(b, x)?;
    let mean = b.mean(wide, &axes)?;
    let centred = compute(b, of(wide) - mean)?;
    let deviation =
        of(mean_square(b, centred, &axes)?).then(Sqrt) + call.get_or("epsilon", 1e-9)?;
    compute(b, (of(centred) / deviation).cast(b.dtype(x)))
}

/// `|x|` to a power.
pub fn magnitude_to(x: Value, power: f64) -> Formula {
    match power {
        1.0 => of(x).then(Abs),
        2.0 => of(x) * x,
        _ => of(x).then(Abs).with(Pow, power),
    }
}

/// The root that undoes [`magnitude_to`].
pub fn root(x: Value, power: f64) -> Formula {
    match power {
        1.0 => of(x),
        2.0 => of(x).then(Sqrt),
        _ => of(x).with(Pow, power.recip()),
    }
}

/// `x` over its greatest magnitude along `axes`, so that powers neither overflow nor vanish, and
/// that divisor, which is 1 where it would not be finite and positive.
pub fn rescaled(b: &mut Tracer, x: Value, axes: &[usize]) -> Result<[Value; 2]> {
    let magnitudes = b.map(Abs, &[x])?;
    let absmax = b.reduce(Max, magnitudes, axes)?;
    let is_usable = of(absmax).above(0.0) & of(absmax).below(f64::INFINITY);
    let scale = compute(b, is_usable.select(absmax, 1.0))?;
    Ok([compute(b, of(x) / scale)?, scale])
}

fn lp_norm(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let (axes, power) = ([axis_of(b, call, x, -1)?], call.get_or("p", 2_usize)? as f64);
    let wide = widen(b, x)?;
    let [scaled, _] = rescaled(b, wide, &axes)?;
    let total = sum(b, magnitude_to(scaled, power), &axes)?;
    let norm = of(total).equals(0.0).select(1.0, root(total, power));
    compute(b, (of(scaled) / norm).cast(b.dtype(x)))
}

fn local_response_norm(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (x, size) = (call.input(0)?, call.require::<usize>("size")?);
    ensure!(size > 0, Invalid, "its size is 0");
    let wide = widen(b, x)?;
    // The channels are the one spatial axis of a pool.
    let squares = compute(b, of(wide) * wide)?;
    let squares = insert_axis(b, squares, 2)?;
    let squares = merge_axes(b, squares, 2..b.rank(squares))?;
    let channels = pinned(b, &extent_of(b, x, 1)?)?;
    let (before, after) = (channels.min((size - 1) / 2), channels.min(size / 2));
    let padding = vec![(before.into(), after.into())];
    let window = Window { strides: vec![1], dilations: vec![1], padding };
    let kernel = vec![before + 1 + after];
    let sums = b.add(Op::Pool { reduction: Sum, kernel, window }, &[squares])?;
    let sums = b.reshape(sums, &b.shape(x))?;
    let base = of(sums) * (call.get_or("alpha", 1e-4)? / size as f64) + call.get_or("bias", 1.0)?;
    compute(b, (of(wide) / base.with(Pow, call.get_or("beta", 0.75)?)).cast(b.dtype(x)))
}
