//! `precision`: rounds the operands of float products to bf16, when the user asks for that.

use std::collections::HashMap;

use graphc_ir::{DType, Graph, Op, Result, Value};
use graphc_plan::machine::Target;

use crate::matching::is_quantized_weight;
use crate::{Context, Precision};

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    if context.settings.precision != Precision::Bf16 {
        return Ok(graph.clone());
    }
    let mut narrowed = HashMap::new();
    graph.rebuild(|b, value, replaced| {
        let node = &graph[value];
        let mut operands = replaced.of(&node.operands);
        if matches!(node.op, Op::MatMul | Op::Conv { .. }) && node.ty.dtype == DType::F32 {
            match obstacle(graph, value, &context.settings.target) {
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
fn obstacle(graph: &Graph, product: Value, target: &Target) -> Option<&'static str> {
    if target.bf16_tile().is_none() {
        return Some("the CPU has no bf16 dot product");
    }
    let weights = graph[product].operands[1];
    if matches!(graph[product].op, Op::Conv { groups: 2.., .. })
        && graph.shape(weights).last()? == &1
    {
        return Some("a depthwise conv has no dot products");
    }
    is_quantized_weight(graph, weights).then_some("the weights are narrower still")
}
