//! Leaving out what a `Quantize` implies or undoes.

use graphc_ir::Function::{Max, Min, Quantize};
use graphc_ir::{Builder, Graph, Node, Result, Value};

use super::dequantized::{Dequantized, Tracker};
use crate::matching::{either_order, number};
use crate::quantization::{as_map, range};

/// The operand of a `Quantize`, from before any clamps that its saturation implies.
///
/// A clamp lets NaN through, so NaN gives the zero point with or without it.
pub(super) fn without_implied_clamps(graph: &Graph, quantize: Value) -> Value {
    let Some((Quantize, &[x, scale, zero])) = as_map(graph, quantize) else { return quantize };
    let (least, greatest) = range(graph[quantize].ty.dtype);
    let beneath = |&clamp: &Value| {
        let (function @ (Max | Min), _) = as_map(graph, clamp)? else { return None };
        let (inner, bound) = either_order(graph, clamp, function)
            .find_map(|[inner, bound]| Some((inner, number(graph, bound)?)))?;
        let scale = number(graph, scale).filter(|&scale| scale > 0.0 && scale.is_finite())?;
        let level =
            f64::from((bound as f32 / scale as f32).round_ties_even()) + number(graph, zero)?;
        let is_implied = if function == Max { level <= least } else { level >= greatest };
        let is_private = graph.sole_user(clamp).is_some() && graph[inner].ty == graph[clamp].ty;
        (is_implied && is_private).then_some(inner)
    };
    std::iter::successors(Some(x), beneath).last().unwrap_or(x)
}

/// Adds a `Quantize`, unless it would give back the integers behind its operand.
pub(super) fn rewrite(
    builder: &mut Builder,
    tracker: &mut Tracker,
    node: &Node,
    operands: [Value; 3],
) -> Result<Value> {
    let ([x, scale, zero], graph) = (operands, builder.graph());
    let Some(form) = tracker.get(x).filter(|form| graph[form.integers].ty == node.ty) else {
        return builder.add(node.op.clone(), &operands);
    };
    // Two roundings of an f32 move a 16-bit integer by far less than a half.
    let (least, greatest) = range(node.ty.dtype);
    let is_reversible = tracker.parameters.bounds(graph, scale).is_some_and(|scale| {
        scale.least >= f32::MIN_POSITIVE.into()
            && scale.greatest * (greatest - least) <= f32::MAX.into()
    });
    let wanted = Dequantized::new(graph, [form.integers, scale, zero]);
    if is_reversible && form.has_parameters_of(&wanted, graph) {
        Ok(form.integers)
    } else {
        builder.add(node.op.clone(), &operands)
    }
}
