//! Lookups in quantised tables. A table stays narrow if only what is looked up is dequantised.

use std::collections::BTreeMap;

use graphc_ir::Function::{Bitcast, Cast, Dequantize, Mul, Shr, Sub};
use graphc_ir::{
    Builder, Constant, DType, Dim, Graph, Node, Op, Origin, Result, Span, Tensor, Value,
};

use crate::matching::replace;

/// The most ops between a lookup and the integers that it is moved to.
const DEEPEST: usize = 8;

pub(super) fn narrow(graph: &Graph) -> Result<Graph> {
    let mut lookups = BTreeMap::new();
    for value in graph.computed_values() {
        let node = &graph[value];
        if let (&Op::Gather { axis }, &[table, indices]) = (&node.op, &node.operands[..])
            && graph[table].is_constant
            // An empty lookup accepts any index, and one of its scales would not.
            && node.ty.elements() != 0
            && is_narrow(graph, table, axis, DEEPEST)
        {
            lookups.insert(value, (table, indices, axis));
        }
    }
    replace(graph, &lookups, |b, value, &(table, indices, axis), new| {
        let flat = b.reshape(new[indices], &[graph[indices].ty.elements()])?;
        let found = look_up(b, new[table], axis, flat, DEEPEST)?;
        b.reshape(found, graph.shape(value))
    })
}

/// The axis of its operands that becomes `axis` of `table`, if a lookup there could come first.
fn source_axis(graph: &Graph, table: Value, axis: usize) -> Option<usize> {
    let Node { op, operands, ty, .. } = &graph[table];
    let source = graph.shape(*operands.first()?);
    match op {
        Op::Map(Dequantize | Cast | Mul | Sub, _) => Some(axis),
        Op::Transpose(permutation) => Some(permutation[axis]),
        Op::Reshape(_) => source.starts_with(&ty.shape[..=axis]).then_some(axis),
        Op::Slice(spans) => (spans[axis] == Span::whole(&source[axis])).then_some(axis),
        Op::Pad(_) => (ty.shape[axis] == source[axis]).then_some(axis),
        _ => None,
    }
}

/// The bytes that hold a table of nibbles, if no entry along `axis` starts within one.
fn pairs(graph: &Graph, table: Value, axis: usize) -> Option<&Constant> {
    let Op::Constant(constant) = &graph[table].op else { return None };
    let Origin::Nibbles(pairs) = constant.origin() else { return None };
    let entry: usize = constant.shape()[axis + 1..].iter().product();
    (pairs.dtype() == DType::U8 && entry.is_multiple_of(2)).then_some(pairs)
}

/// Whether `table` is stored in fewer bits than it has, and can be looked up there.
fn is_narrow(graph: &Graph, table: Value, axis: usize, depth: usize) -> bool {
    let (node, ty) = (&graph[table], &graph[table].ty);
    let Some(axis) = source_axis(graph, table, axis).filter(|_| depth > 0) else {
        return pairs(graph, table, axis).is_some();
    };
    let is_map = matches!(node.op, Op::Map(..));
    let mut whole = node.operands.iter().filter(|&&x| !is_map || graph.shape(x) == ty.shape);
    whole.next().is_some_and(|&x| {
        graph[x].ty.dtype.size() < ty.dtype.size() || is_narrow(graph, x, axis, depth - 1)
    })
}

/// The entries of `table` along `axis` at a vector of `indices`.
fn look_up(
    b: &mut Builder,
    table: Value,
    axis: usize,
    indices: Value,
    depth: usize,
) -> Result<Value> {
    let graph = b.graph();
    let Node { op, mut operands, mut ty, .. } = graph[table].clone();
    let extent = std::mem::replace(&mut ty.shape[axis], graph.shape(indices)[0].clone());
    if let Some(pairs) = pairs(graph, table, axis).cloned() {
        let count = |axes: &[Dim]| axes.iter().product::<Dim>();
        let shape = [count(&ty.shape[..axis]), extent, count(&ty.shape[axis + 1..]).div_floor(2)];
        let pairs = b.constant(pairs)?;
        let pairs = b.reshape(pairs, &[&shape[..], &[Dim::ONE]].concat())?;
        let found = b.add(Op::Gather { axis: 1 }, &[pairs, indices])?;
        let shifts = b.constant(Tensor::from_slice(&[2], &[0_u8, 4])?)?;
        let mut halves = b.map(Shr, &[found, shifts])?;
        if ty.dtype != DType::U8 {
            halves = b.add(Op::Map(Bitcast, ty.dtype), &[halves])?;
        }
        let nibbles = b.low_bits(halves, 4)?;
        return b.reshape(nibbles, &ty.shape);
    }
    let source = source_axis(graph, table, axis).filter(|_| is_narrow(graph, table, axis, depth));
    let Some(source) = source else { return b.add(Op::Gather { axis }, &[table, indices]) };
    for operand in &mut operands {
        if b.shape(*operand).get(source) == Some(&extent) {
            *operand = look_up(b, *operand, source, indices, depth - 1)?;
        }
    }
    let op = match op {
        Op::Reshape(_) => Op::Reshape(ty.shape),
        Op::Slice(mut spans) => {
            spans[axis] = Span::whole(&ty.shape[axis]);
            Op::Slice(spans)
        }
        op => op,
    };
    b.add(op, &operands)
}
