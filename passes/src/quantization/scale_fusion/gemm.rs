//! Float matmuls and convs of dequantised operands.

use graphc_ir::Function::Mul;
use graphc_ir::{Builder, DType, Graph, Node, Op, Result, Value};

use super::dequantized::{Dequantized, Tracker};
use super::narrow_weights;
use crate::Context;
use crate::matching::is_byte;
use crate::quantization::parameters::Parameters;
use crate::quantization::spread::Spread;
use crate::quantization::{Refusal, range, sum_fits};

/// A better form of a matmul or conv on new `operands`, if it has one.
pub(super) fn rewrite(
    builder: &mut Builder,
    tracker: &mut Tracker,
    node: &Node,
    operands: &[Value],
    context: &mut Context,
) -> Result<Option<Value>> {
    let bytes = |x: Value| tracker.get(x).filter(|form| is_byte(builder.dtype(form.integers)));
    let (activations, weights) = (bytes(operands[0]), bytes(operands[1]));
    if let (Some(activations), Some(weights)) = (&activations, &weights) {
        let sides = [activations, weights];
        match check(builder.graph(), &mut tracker.parameters, &node.op, sides) {
            Ok(()) => return integer_gemm(builder, &node.op, sides).map(Some),
            Err(why) => context.refuse(node, "an integer GEMM", why),
        }
    }
    narrow_weights::rewrite(builder, node, operands, weights, context)
}

/// Whether the accumulators of an integer GEMM stay within an i32 after `bias` is added.
pub(super) fn accumulators_fit(
    graph: &Graph,
    parameters: &mut Parameters,
    op: &Op,
    operands: &[Value],
    bias: f64,
) -> bool {
    let mut absmax = |position: usize| {
        let (least, greatest) = range(graph[operands[position]].ty.dtype);
        let zeros = operands.get(position + 2).map_or((0.0, 0.0), |&zero| {
            parameters.bounds(graph, zero).map_or((least, greatest), |z| (z.least, z.greatest))
        });
        (greatest - zeros.0).max(zeros.1 - least)
    };
    let weights = graph.shape(operands[1]);
    let k = match op {
        Op::MatMul => weights[weights.len() - 2].clone(),
        _ => weights[1..].iter().product(),
    };
    sum_fits(graph, &k, absmax(0) * absmax(1), bias)
}

fn check(
    graph: &Graph,
    parameters: &mut Parameters,
    op: &Op,
    [x, w]: [&Dequantized; 2],
) -> Result<(), Refusal> {
    let is_outside_sum = |form: &Dequantized, from_end: usize| {
        [&form.scale, &form.zero].iter().all(|parameter| match op {
            Op::MatMul => !parameter.varies_along(graph.shape(form.integers).len() - from_end),
            _ => !parameter.varies_outside(0),
        })
    };
    let operands = [x.integers, w.integers, x.zero.value, w.zero.value];
    if !is_outside_sum(x, 1) || !is_outside_sum(w, 2) {
        Err("a scale or zero point varies within a sum")
    } else if ![&x.scale, &x.zero, &w.scale, &w.zero].into_iter().all(Spread::is_plain) {
        Err("a scale or zero point is shared by part of an axis")
    } else if *op != Op::MatMul && !x.zero.is_scalar() {
        Err("the padding has more than one zero point")
    } else if ![x, w].iter().all(|form| parameters.may_move(graph, form.scale.value)) {
        Err("a constant scale is not known to be finite")
    } else if !accumulators_fit(graph, parameters, op, &operands, 0.0) {
        Err("its accumulators could overflow an i32")
    } else {
        Ok(())
    }
}

fn integer_gemm(builder: &mut Builder, op: &Op, [x, w]: [&Dequantized; 2]) -> Result<Value> {
    let operands = [x.integers, w.integers, x.zero.build(builder)?, w.zero.build(builder)?];
    let accumulators = builder.add(op.clone(), &operands)?;
    let accumulators = builder.cast(accumulators, DType::F32)?;
    let (row_scale, mut column_scale) = (x.scale.build(builder)?, w.scale.build(builder)?);
    if *op != Op::MatMul && !w.scale.is_scalar() {
        column_scale = builder.reshape(column_scale, &w.scale.compact_shape()[..1])?;
    }
    let scaled = builder.map(Mul, &[accumulators, row_scale])?;
    builder.map(Mul, &[scaled, column_scale])
}
