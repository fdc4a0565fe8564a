//! `precision`: rounds the operands of float products to bf16, when the user asks for that.

use graphc_ir::{DType, Function, Graph, Op, Result, Value};

use crate::{Context, Precision};

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    if context.settings.precision != Precision::Bf16 {
        return Ok(graph.clone());
    }
    let has_tile = context.settings.target.bf16_tile().is_some();
    let mut narrowed = std::collections::HashMap::new();
    graph.rebuild(|b, value, replaced| {
        let node = &graph[value];
        let mut operands = replaced.of(&node.operands);
        if matches!(node.op, Op::MatMul | Op::Conv { .. }) && node.ty.dtype == DType::F32 {
            match if has_tile {
                obstacle(graph, value)
            } else {
                Some("the CPU has no bf16 dot product")
            } {
                Some(why) => context.refuse(node, "bf16 arithmetic", why),
                None => {
                    for operand in &mut operands {
                        if !narrowed.contains_key(operand) {
                            narrowed.insert(*operand, b.cast(*operand, DType::BF16)?);
                        }
                        *operand = narrowed[operand];
                    }
                }
            }
        }
        b.add(node.op.clone(), &operands)
    })
}

/// Why bf16 would not make a product faster.
fn obstacle(graph: &Graph, product: Value) -> Option<&'static str> {
    let mut weights = graph[product].operands[1];
    if matches!(graph[product].op, Op::Conv { groups: 2.., .. })
        && graph.shape(weights).last()? == &1
    {
        return Some("a depthwise conv has no dot products");
    }
    while graph[weights].op.is_view() {
        weights = graph[weights].operands[0];
    }
    let is_quantized = matches!(graph[weights].op, Op::Map(Function::Dequantize, _));
    (is_quantized && graph[weights].is_constant).then_some("the weights are narrower still")
}
