//! `sink-views`: moves views past the ops that read them.
//!
//! Transpositions then meet and cancel, as those between channels-last convs do. A map ends up next
//! to the matmul before it, with which it can be fused, and is never computed on repeats.

mod columns;

use graphc_ir::{Builder, Dim, Graph, Node, Op, Result, Shape, Value};
use itertools::Itertools;

use crate::Context;
use crate::matching::{is_per_column, is_single, unbroadcast};
use crate::views::{self, Arrangement, inverse, matrix_transposition, permuted};

pub(crate) fn run(graph: &Graph, _: &mut Context) -> Result<Graph> {
    let would_cancel = ends_in_transposition(graph);
    graph.rebuild(|builder, value, replaced| {
        let node = &graph[value];
        let mut operands = replaced.of(&node.operands);
        match &node.op {
            _ if node.is_constant => {}
            Op::Reshape(shape) => {
                let result = views::reshape(builder, operands[0], shape)?;
                return with_transposition_last(builder, result);
            }
            op if columns::only_reduces(op) => {
                if let Some(result) = columns::in_source_order(builder, &node.op, operands[0])? {
                    return Ok(result);
                }
            }
            Op::Transpose(permutation) => {
                if graph.sole_user(node.operands[0]).is_some()
                    && let Some(matmul) = swapped_matmul(builder, operands[0], permutation)?
                {
                    return Ok(matmul);
                }
                return views::transpose(builder, operands[0], permutation);
            }
            Op::Map(..) if operands.iter().any(|&x| builder.graph()[x].op.is_view()) => {
                return map(builder, node, &operands, would_cancel[value.index()]);
            }
            Op::RangeEnd(_) => {
                // The order of the elements does not matter.
                let source = Arrangement::of(builder.graph(), operands[0]).source();
                if builder.graph()[source].ty.elements() == graph[node.operands[0]].ty.elements()
                    && builder.rank(source) > 0
                {
                    return builder.add(node.op.clone(), &[source]);
                }
            }
            Op::Attention(_) if operands.len() == 4 => {
                let mask = unbroadcast(builder.graph(), operands[3]);
                operands[3] = builder.with_rank(mask, 4)?;
                return builder.add(node.op.clone(), &operands);
            }
            op if would_cancel[value.index()] && lets_through(graph, node) => {
                if let Some(result) = before_transposition(builder, op, &operands)? {
                    return Ok(result);
                }
            }
            _ => {}
        }
        builder.copy(graph, value, replaced)
    })
}

/// Where a transposition is split into more axes or repeated, does that first and transposes last.
fn with_transposition_last(builder: &mut Builder, view: Value) -> Result<Value> {
    let is_reshape = matches!(builder.graph()[view].op, Op::Reshape(_));
    let Some((in_order, permutation)) =
        Arrangement::of(builder.graph(), view).untransposed().filter(|_| is_reshape)
    else {
        return Ok(view);
    };
    let repeated = in_order.build(builder)?;
    views::transpose(builder, repeated, &permutation)
}

/// Whether a transposition of the operands can become one of the result.
fn lets_through(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Map(..) | Op::Pad(_) | Op::Concat { .. } | Op::Slice(_) | Op::Reduce { .. } => true,
        // These are no case of `before_transposition`: `run` and `columns` rewrite them.
        Op::RangeEnd(_) => true,
        ref op if columns::only_reduces(op) => true,
        Op::Gather { .. } => graph[node.operands[1]].ty.rank() == 1,
        _ => false,
    }
}

/// For each value, whether a transposition of it would sink into another, or shrink in a reduction.
fn ends_in_transposition(graph: &Graph) -> Vec<bool> {
    let mut ends = vec![false; graph.len()];
    for value in graph.computed_values().rev() {
        let node = &graph[value];
        ends[value.index()] |= matches!(node.op, Op::Reduce { .. } | Op::RangeEnd(_) | Op::Norm(_));
        if matches!(node.op, Op::Transpose(_)) || (ends[value.index()] && lets_through(graph, node))
        {
            node.operands.iter().for_each(|operand| ends[operand.index()] = true);
        }
    }
    ends
}

/// Adds a map, before the views that it reads where that helps.
fn map(
    builder: &mut Builder,
    node: &Node,
    operands: &[Value],
    would_cancel: bool,
) -> Result<Value> {
    let graph = builder.graph();
    let operands = operands.iter().map(|&operand| unbroadcast(graph, operand)).collect_vec();
    let could_fuse = operands.iter().any(|&x| {
        let is_transposed = matches!(graph[x].op, Op::Transpose(_));
        is_view_of_computed(graph, x)
            || (is_transposed && is_view_of_computed(graph, graph[x].operands[0]))
    });
    let mut result = None;
    if would_cancel || could_fuse {
        result = before_transposition(builder, &node.op, &operands)?;
    }
    if result.is_none() {
        result = before_reshape(builder, &node.op, &operands)?;
    }
    let result = result.map_or_else(|| builder.add(node.op.clone(), &operands), Ok)?;
    views::broadcast(builder, result, &node.ty.shape)
}

/// Whether `value` is a view of the result of a step that a map can be part of.
fn is_view_of_computed(graph: &Graph, value: Value) -> bool {
    graph[value].op.is_view()
        && !graph[value].is_constant
        && matches!(
            graph[graph[value].operands[0]].op,
            Op::MatMul
                | Op::QuantizedMatMul(_)
                | Op::Conv { .. }
                | Op::Pool { .. }
                | Op::Reduce { .. }
                | Op::Map(..)
        )
}

/// Whether none of `operands` is longer than `value` along any axis.
fn is_largest(graph: &Graph, value: Value, operands: &[Value]) -> bool {
    let fits = |(own, other): (&Dim, &Dim)| *other == 1 || own == other;
    let shape = graph.shape(value);
    operands.iter().all(|&other| {
        graph[other].ty.rank() <= shape.len() && shape.iter().zip(graph.shape(other)).all(fits)
    })
}

/// Adds `op` on what its operands are transpositions of, if those that matter are alike.
fn before_transposition(b: &mut Builder, op: &Op, operands: &[Value]) -> Result<Option<Value>> {
    let graph = b.graph();
    let (data, indices) = operands.split_at(match op {
        Op::Gather { .. } => 1,
        _ => operands.len(),
    });
    // Constants and operands that are repeated cost next to nothing to transpose back.
    let matters = |&&x: &&Value| match op {
        _ if graph[x].is_constant || graph[x].ty.rank() == 0 => false,
        Op::Map(..) => is_largest(graph, x, data),
        _ => true,
    };
    let common = data.iter().filter(matters).map(|&x| &graph[x].op).all_equal_value();
    let Ok(Op::Transpose(permutation)) = common else { return Ok(None) };
    let (permutation, back) = (permutation.clone(), inverse(permutation));

    let op = match op {
        Op::Pad(widths) => Op::Pad(permuted(widths, &back)),
        Op::Slice(spans) => Op::Slice(permuted(spans, &back)),
        &Op::Concat { axis } => Op::Concat { axis: permutation[axis] },
        &Op::Gather { axis } => Op::Gather { axis: permutation[axis] },
        &Op::Reduce { reduction, ref axes } => Op::Reduce {
            reduction,
            axes: permuted(&permutation, axes).into_iter().sorted().collect(),
        },
        map => map.clone(),
    };
    let mut sources = Vec::new();
    for &x in data {
        sources.push(if b.rank(x) == 0 { x } else { views::transpose(b, x, &back)? });
    }
    let fused = if matches!(op, Op::Map(..)) { before_reshape(b, &op, &sources)? } else { None };
    let result = fused.map_or_else(|| b.add(op, &[&sources, indices].concat()), Ok)?;
    views::transpose(b, result, &permutation).map(Some)
}

/// Adds a map on what an operand is a reshape of, if the others can follow it there.
fn before_reshape(builder: &mut Builder, op: &Op, operands: &[Value]) -> Result<Option<Value>> {
    let graph = builder.graph();
    let plan = operands.iter().find_map(|&reshaped| {
        let Op::Reshape(outer) = &graph[reshaped].op else { return None };
        let inner = graph.shape(graph[reshaped].operands[0]);
        let is_usable = is_view_of_computed(graph, reshaped)
            && is_largest(graph, reshaped, operands)
            && views::have_same_size(inner, outer);
        let shapes = operands.iter().map(|&x| shape_within(graph, x, outer, inner));
        is_usable.then(|| Some((outer.clone(), shapes.collect::<Option<Vec<_>>>()?)))?
    });
    let Some((outer, shapes)) = plan else { return Ok(None) };
    let sources = operands.iter().zip(&shapes).map(|(&x, shape)| views::reshape(builder, x, shape));
    let sources = sources.collect::<Result<Vec<_>>>()?;
    let result = builder.add(op.clone(), &sources)?;
    views::reshape(builder, result, &outer).map(Some)
}

/// The shape in which `x`, which broadcasts to `outer`, broadcasts to its reshape `inner`.
fn shape_within(graph: &Graph, x: Value, outer: &[Dim], inner: &[Dim]) -> Option<Shape> {
    let own = graph.shape(x);
    if is_single(own) {
        return Some(Shape::new());
    }
    if let Some(shape) = views::with_unit_axes_of(own, outer, inner) {
        return Some(shape);
    }
    let ((width, rows), (own_width, own_rows)) = (inner.split_last()?, own.split_last()?);
    if outer.last() != Some(width) {
        return None;
    }
    let mut shape = match own_rows {
        _ if is_per_column(own) => vec![Dim::ONE; rows.len()],
        _ if outer.starts_with(own_rows) => rows.to_vec(),
        _ => return None,
    };
    shape.push(own_width.clone());
    Some(shape)
}

/// Adds `b · a`, if `matmul` is `aᵀ · bᵀ` and `permutation` transposes it.
fn swapped_matmul(b: &mut Builder, matmul: Value, permutation: &[usize]) -> Result<Option<Value>> {
    let graph = b.graph();
    let (Op::MatMul, &[left, right]) = (&graph[matmul].op, &graph[matmul].operands[..]) else {
        return Ok(None);
    };
    let swap = matrix_transposition(permutation.len());
    let is_transposed = |x: Value| matches!(&graph[x].op, Op::Transpose(own) if *own == swap);
    // Weights are packed only on the right, so they move there and never away.
    let helps = is_transposed(right)
        && !graph[right].is_constant
        && (is_transposed(left) || graph[left].is_constant);
    if permutation != swap || !helps {
        return Ok(None);
    }
    let operands = [views::transpose(b, right, &swap)?, views::transpose(b, left, &swap)?];
    b.add(Op::MatMul, &operands).map(Some)
}
