//! `scale-fusion`: computes on integers where the graph allows it, and puts what follows an integer
//! GEMM in the order in which a kernel applies it.

mod dequantized;
mod epilogue;
mod gemm;
mod narrow_weights;
mod requantize;
mod scales;
mod tables;

use graphc_ir::{Function, Graph, Op, Result};

use self::dequantized::Tracker;
use super::as_map;
use crate::Context;
use crate::matching::is_byte;

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let is_quantized = |value| {
        is_byte(graph[value].ty.dtype)
            || matches!(as_map(graph, value), Some((Function::Quantize, _)))
    };
    if !graph.values().any(is_quantized) {
        return Ok(graph.clone());
    }
    epilogue::arrange(&use_integers(&tables::narrow(graph)?, context)?, context)
}

/// Makes matmuls, convs and quantisations read the integers behind their float operands.
fn use_integers(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let mut tracker = Tracker::default();
    graph.rebuild(|builder, value, new| {
        let (node, operands) = (&graph[value], new.of(&graph[value].operands));
        let rewritten = match node.op {
            Op::MatMul | Op::Conv { .. } => {
                gemm::rewrite(builder, &mut tracker, node, &operands, context)?
            }
            Op::Map(Function::Quantize, _) => {
                let x = new[requantize::without_implied_clamps(graph, value)];
                Some(requantize::rewrite(
                    builder,
                    &mut tracker,
                    node,
                    [x, operands[1], operands[2]],
                )?)
            }
            _ => None,
        };
        rewritten.map_or_else(|| tracker.add(builder, node, &operands), Ok)
    })
}
