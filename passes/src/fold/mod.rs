//! `fold`: evaluates what is small and constant, and drops or merges ops that only move elements.

mod gather;
mod sort;

use graphc_heuristics::tuning::memory::COMPILE_ARITHMETIC_FROM;
use graphc_ir::interpret::evaluate;
use graphc_ir::{
    Builder, Constant, DType, Function, Graph, Node, Op, Recipe, Result, Sizes, Tensor, Type, Value,
};
use itertools::Itertools;

use crate::matching::{small_constant, unbroadcast};
use crate::{Context, views};

/// Each weight repeats the recipes of those that it is made from, so a chain of them would take
/// quadratic time.
const DEEPEST_RECIPE: usize = 32;

pub(crate) fn run(graph: &Graph, _: &mut Context) -> Result<Graph> {
    let mut depths = vec![0; graph.len()];
    graph.rebuild(|builder, value, replaced| {
        let node = &graph[value];
        let simpler = match sort::first_few(graph, value) {
            Some((op, x)) => Some(builder.add(op, &[replaced[x]])?),
            None => simplified(builder, node, &replaced.of(&node.operands))?,
        };
        let result = simpler.map_or_else(|| builder.copy(graph, value, replaced), Ok)?;
        let depth = node.operands.iter().map(|x| depths[x.index()]).max().unwrap_or(0)
            + usize::from(!node.operands.is_empty() && lengthens_chain(graph, value));
        if node.is_constant && depth > DEEPEST_RECIPE {
            return cut_short(builder, result);
        }
        depths[value.index()] = depth;
        as_constant_if_small(builder, result)
    })
}

/// Whether `value` counts towards [`DEEPEST_RECIPE`]. A large one counts only if it is a weight of
/// its own: generated code computes the others once, and far faster than the interpreter would.
fn lengthens_chain(graph: &Graph, value: Value) -> bool {
    graph[value].ty.bytes().as_usize().is_none_or(|bytes| bytes < COMPILE_ARITHMETIC_FROM)
        || graph.is_output(value)
        || graph.users(value).any(|user| !graph[user].is_constant)
}

/// Evaluates the end of a long chain of constants, unless that takes too much memory or fails.
fn cut_short(builder: &mut Builder, value: Value) -> Result<Value> {
    let graph = builder.graph();
    let fits =
        |x: Value| graph[x].ty.bytes().as_usize().is_some_and(|n| n <= graph.limits().folding);
    let may_evaluate = graph.ancestors([value], |x| !fits(x)).into_iter().all(fits);
    match may_evaluate.then(|| Recipe::of(graph, value).evaluate()) {
        Some(Ok(elements)) => builder.constant(elements),
        _ => Ok(value),
    }
}

/// Adds something simpler that means the same as `node` on `operands`, if there may be such a thing.
fn simplified(builder: &mut Builder, node: &Node, operands: &[Value]) -> Result<Option<Value>> {
    let graph = builder.graph();
    let is_unchanged = |x: Value| graph[x].ty == node.ty;
    let shape = &node.ty.shape;
    Ok(Some(match (&node.op, operands) {
        (Op::Reshape(_), &[x]) => views::reshape(builder, x, shape)?,
        (Op::Transpose(permutation), &[x]) => views::transpose(builder, x, permutation)?,
        (Op::Broadcast(_), &[x]) => views::broadcast(builder, x, shape)?,
        (Op::Slice(spans), &[x]) => views::slice(builder, x, spans.clone())?,
        (Op::Pad(_), &[x, _]) if is_unchanged(x) => x,
        (Op::Map(function, _), &[x]) if function.is_conversion() && is_unchanged(x) => x,
        (&Op::Concat { axis }, _) => builder.concat(operands, axis)?,
        (&Op::Gather { axis }, &[x, indices]) => match gather::as_slice(graph, x, indices, axis) {
            Some(spans) => {
                let sliced = views::slice(builder, x, spans)?;
                let sliced = as_constant_if_small(builder, sliced)?;
                views::reshape(builder, sliced, shape)?
            }
            None if graph[x].ty.rank() == 1 => return on_one_copy(builder, node, operands),
            None => return Ok(None),
        },
        (Op::Map(Function::Select, _), &[condition, yes, no]) => {
            let Some(holds) = uniform_truth(graph, condition) else { return Ok(None) };
            views::broadcast(builder, if holds { yes } else { no }, shape)?
        }
        (Op::Map(..), _) => return on_one_copy(builder, node, operands),
        _ => return Ok(None),
    }))
}

/// Evaluates an elementwise node on constants that are repeated, and repeats its result instead.
fn on_one_copy(builder: &mut Builder, node: &Node, operands: &[Value]) -> Result<Option<Value>> {
    let graph = builder.graph();
    // A gather is elementwise in its indices alone.
    let (table, elementwise) = operands.split_at(usize::from(matches!(node.op, Op::Gather { .. })));
    let once = elementwise.iter().map(|&x| unbroadcast(graph, x));
    let once = table.iter().copied().chain(once).collect_vec();
    if once == operands || !once.iter().all(|&x| graph[x].is_constant) {
        return Ok(None);
    }
    let result = builder.add(node.op.clone(), &once)?;
    let Some(elements) = evaluated(builder.graph(), result) else { return Ok(None) };
    let constant = builder.constant(elements)?;
    views::broadcast(builder, constant, &node.ty.shape).map(Some)
}

fn as_constant_if_small(builder: &mut Builder, value: Value) -> Result<Value> {
    evaluated(builder.graph(), value).map_or(Ok(value), |elements| builder.constant(elements))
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
