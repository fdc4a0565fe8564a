//! `quantize-activations`: gives int8 activations to the matmuls whose weights are quantised.

use std::collections::BTreeMap;

use graphc_ir::{Graph, Op, Result};

use crate::matching::replace;
use crate::{Context, Quantization};

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    if context.settings.quantization != Some(Quantization::A8) {
        return Ok(graph.clone());
    }
    let mut matmuls = BTreeMap::new();
    for value in graph.computed_values() {
        let node = &graph[value];
        if let (Op::QuantizedMatMul(op), &[_, codes, _, zeros]) = (&node.op, &node.operands[..]) {
            match op.with_int8_activations(&graph.shape(codes)[0], graph[zeros].ty.dtype) {
                Ok(op) => _ = matmuls.insert(value, op),
                Err(why) => context.refuse(node, "int8 activations", why),
            }
        }
    }
    replace(graph, &matmuls, |builder, value, &op, new| {
        builder.add(Op::QuantizedMatMul(op), &new.of(&graph[value].operands))
    })
}
