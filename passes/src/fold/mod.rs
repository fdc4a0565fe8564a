//! `fold`: evaluates what is small and constant, and drops or merges ops that only move elements.

mod gather;

use graphc_ir::interpret::evaluate;
use graphc_ir::{
    Builder, Constant, DType, Function, Graph, Node, Op, Result, Sizes, Tensor, Type, Value,
};
use itertools::Itertools;

use crate::matching::{small_constant, unbroadcast};
use crate::{Context, views};

pub(crate) fn run(graph: &Graph, _: &mut Context) -> Result<Graph> {
    graph.rebuild(|builder, value, replaced| {
        let node = &graph[value];
        let folded = simplified(builder, node, &replaced.of(&node.operands))?;
        match evaluated(builder.graph(), folded) {
            Some(elements) => builder.constant(elements),
            None => Ok(folded),
        }
    })
}

/// Adds `node` on `operands`, or something simpler that means the same.
fn simplified(builder: &mut Builder, node: &Node, operands: &[Value]) -> Result<Value> {
    let graph = builder.graph();
    let is_unchanged = |x: Value| graph[x].ty == node.ty;
    match (&node.op, operands) {
        (Op::Reshape(shape), &[x]) => return views::reshape(builder, x, shape),
        (Op::Transpose(permutation), &[x]) => return views::transpose(builder, x, permutation),
        (Op::Broadcast(shape), &[x]) => return views::broadcast(builder, x, shape),
        (Op::Slice(spans), &[x]) => return views::slice(builder, x, spans.clone()),
        (Op::Pad(_), &[x, _]) if is_unchanged(x) => return Ok(x),
        (Op::Map(function, _), &[x]) if function.is_conversion() && is_unchanged(x) => {
            return Ok(x);
        }
        (&Op::Concat { axis }, _) => return builder.concat(operands, axis),
        (&Op::Gather { axis }, &[x, indices]) => {
            if let Some(spans) = gather::as_slice(graph, x, indices, axis) {
                let sliced = views::slice(builder, x, spans)?;
                let sliced = match evaluated(builder.graph(), sliced) {
                    Some(elements) => builder.constant(elements)?,
                    None => sliced,
                };
                return views::reshape(builder, sliced, &node.ty.shape);
            }
        }
        (Op::Map(Function::Select, _), &[condition, chosen, other]) => {
            if let Some(holds) = uniform_truth(graph, condition) {
                return views::broadcast(
                    builder,
                    if holds { chosen } else { other },
                    &node.ty.shape,
                );
            }
        }
        _ => {}
    }
    builder.add(node.op.clone(), operands)
}

fn uniform_truth(graph: &Graph, condition: Value) -> Option<bool> {
    let elements = small_constant(graph, unbroadcast(graph, condition))?;
    elements.bytes().iter().all_equal_value().ok().map(|&truth| truth != 0)
}

/// The elements of `value`, if it is better off as a constant. A node that fails, such as a
/// gather out of range, stays, and reports that when it runs.
fn evaluated(graph: &Graph, value: Value) -> Option<Tensor> {
    let node = &graph[value];
    if !node.is_constant || !is_small(&node.ty) || !is_worth_evaluating(graph, node) {
        return None;
    }
    let operands = node.operands.iter().map(|&operand| contents(graph, operand));
    let operands = operands.collect::<Option<Vec<_>>>()?;
    evaluate(&node.op, &operands.iter().collect_vec(), &node.ty, &Sizes::new()).ok()
}

fn is_worth_evaluating(graph: &Graph, node: &Node) -> bool {
    match node.op {
        // Later passes want to see quantised weights, repetition and counting for what they are.
        Op::Constant(_) | Op::Map(Function::Dequantize, _) | Op::Broadcast(_) | Op::Iota(_) => {
            false
        }
        // Small operands do not bound the work of these.
        Op::Pool { .. } | Op::Conv { .. } | Op::Attention(_) => false,
        // A map that grows repeats its operands, as a causal mask does.
        Op::Map(..) => node.operands.iter().any(|&x| graph.shape(x) == node.ty.shape),
        _ => true,
    }
}

fn contents(graph: &Graph, value: Value) -> Option<Tensor> {
    match &graph[value].op {
        Op::Iota(length) if is_small(&graph[value].ty) => {
            Tensor::from_integers(DType::I64, &[length.as_usize()?], 0..).ok()
        }
        _ => small_constant(graph, value),
    }
}

fn is_small(ty: &Type) -> bool {
    ty.bytes().as_usize().is_some_and(|bytes| bytes <= Constant::SMALL)
}
