//! `precision`: rounds the operands of float matmuls and convs to bf16, when the user asks for
//! that.

use std::collections::HashMap;

use graphc_ir::{DType, Graph, Result};

use crate::legalise::expand_unpackable;
use crate::{Context, GemmSelector, Precision};

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    if context.settings.precision != Precision::Bf16 {
        return Ok(graph.clone());
    }
    // What `legalise` would make a float matmul of must be one by now.
    let graph = &expand_unpackable(graph, context)?;
    let (formats, mut narrowed) = (GemmSelector::new(graph, context.settings), HashMap::new());
    graph.rebuild(|b, value, replaced| {
        let node = &graph[value];
        let mut operands = replaced.of(&node.operands);
        if node.op.is_gemm() && node.ty.dtype == DType::F32 {
            match formats.bf16_obstacle(value) {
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
