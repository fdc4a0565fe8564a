//! Float matmuls by dequantised weights, which become quantised matmuls.

use graphc_heuristics::tuning::gemm::LEAST_GROUP;
use graphc_ir::{Builder, DType, Graph, Node, Op, Origin, QuantizedMatMul, Result, Value};

use super::dequantized::Dequantized;
use crate::Context;
use crate::matching::{is_byte, number};
use crate::quantization::Refusal;
use crate::quantization::parameters::evaluate;

/// A matmul or conv on new `operands` as a quantised matmul, if its weights have a `form` that suits.
pub(super) fn rewrite(
    builder: &mut Builder,
    node: &Node,
    operands: &[Value],
    form: Option<Dequantized>,
    context: &mut Context,
) -> Result<Option<Value>> {
    let (graph, w) = (builder.graph(), operands[1]);
    if node.ty.dtype != DType::F32 || !graph[w].is_constant || !is_made_of_bytes(graph, w) {
        return Ok(None);
    }
    let found = match form {
        _ if node.op != Op::MatMul => Err("they are a conv's"),
        _ if graph[w].ty.rank() != 2 => Err("they are batched"),
        None => Err("they are not integers times scales"),
        Some(form) => group_of(graph, &form).map(|group| (form, group)),
    };
    let (form, group) = match found {
        Ok(found) => found,
        Err(why) => {
            context.refuse(node, "keeping the weights narrow", why);
            return Ok(None);
        }
    };
    let bits = if are_nibbles(graph, form.integers) { 4 } else { 8 };
    let op = Op::QuantizedMatMul(QuantizedMatMul { bits, group, int8_activations: false });
    let operands =
        [operands[0], form.integers, form.scale.build(builder)?, form.zero.build(builder)?];
    builder.add(op, &operands).map(Some)
}

/// Whether the constant `w` is computed from integers that are stored in at most a byte each.
fn is_made_of_bytes(graph: &Graph, w: Value) -> bool {
    let size = |x: Value| graph[x].ty.elements().as_usize().unwrap_or(0);
    let holds_it = |x: Value| is_byte(graph[x].ty.dtype) && size(x) >= size(w).div_ceil(4);
    size(w) > 0 && graph.ancestors([w], |_| false).into_iter().any(holds_it)
}

/// How many adjacent rows share their scales and zero points.
fn group_of(graph: &Graph, form: &Dequantized) -> Result<usize, Refusal> {
    let k = graph.shape(form.integers)[0].as_usize().expect("weights have constant shapes");
    let group = match (form.scale.row_group(k), form.zero.row_group(k)) {
        (Some(a), Some(b)) if a == b || a.max(b) == k => a.min(b),
        _ => return Err("their scales are not shared by groups of adjacent rows"),
    };
    if !(LEAST_GROUP..=QuantizedMatMul::LARGEST_GROUP).contains(&group) {
        Err("too few or too many rows share a scale")
    } else if !is_finite(graph, form.scale.value) {
        Err("a scale is not finite")
    } else {
        Ok(group)
    }
}

/// Whether all `scales` are finite. Very many are taken to be, as those of a run are.
fn is_finite(graph: &Graph, scales: Value) -> bool {
    let elements = evaluate(graph, scales);
    let floats = elements.as_ref().and_then(|elements| elements.as_slice::<f32>());
    floats.is_none_or(|floats| floats.iter().all(|scale| scale.is_finite()))
}

fn are_nibbles(graph: &Graph, integers: Value) -> bool {
    let has_four_bits = |x: Value| match &graph[x].op {
        _ if number(graph, x) == Some(0.0) => true,
        Op::Constant(constant) => matches!(constant.origin(), Origin::Nibbles(_)),
        op => op.is_view() || matches!(op, Op::Concat { .. } | Op::Pad(_)),
    };
    graph.ancestors([integers], |_| false).into_iter().all(has_four_bits)
}
