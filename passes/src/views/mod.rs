//! Building views so that they merge with the views that they are taken of.
//!
//! Each function looks a bounded way back, and adds no guard.

mod arrangement;
mod slice;

pub(crate) use arrangement::Arrangement;
use graphc_ir::{Builder, Dim, Graph, Op, Result, Shape, Value};
pub(crate) use slice::{is_inside, slice};

use crate::matching::unbroadcast;

/// `items[permutation[0]], items[permutation[1]], ..`.
pub(crate) fn permuted<T: Clone>(items: &[T], permutation: &[usize]) -> Vec<T> {
    permutation.iter().map(|&axis| items[axis].clone()).collect()
}

/// The permutation that undoes this one.
pub fn inverse(permutation: &[usize]) -> Vec<usize> {
    let mut inverse: Vec<_> = (0..permutation.len()).collect();
    inverse.sort_by_key(|&axis| permutation[axis]);
    inverse
}

/// The permutation that transposes each matrix of a tensor with at least two axes.
pub(crate) fn matrix_transposition(rank: usize) -> Vec<usize> {
    (0..rank - 2).chain([rank - 1, rank - 2]).collect()
}

/// For a tensor of shape `own` that broadcasts to `from`, its shape when `from` is reshaped to
/// `to`, provided that this only adds and drops axes of extent 1.
pub(crate) fn with_unit_axes_of(own: &[Dim], from: &[Dim], to: &[Dim]) -> Option<Shape> {
    let is_long = |extent: &&Dim| **extent != 1;
    if !from.iter().filter(is_long).eq(to.iter().filter(is_long)) {
        return None;
    }
    let mut kept = own.iter().zip(from).filter(|(_, full)| **full != 1).map(|(own, _)| own);
    let extent = |full: &Dim| if *full == 1 { None } else { kept.next().cloned() };
    Some(to.iter().map(extent).map(|extent| extent.unwrap_or(Dim::ONE)).collect())
}

/// Whether two shapes have the same number of elements, whatever the symbolic dimensions are.
///
/// Empty shapes never do, since callers go on to cancel the axes that the two have in common.
pub(crate) fn have_same_size(a: &[Dim], b: &[Dim]) -> bool {
    let size: Dim = a.iter().product();
    size != 0 && size == b.iter().product::<Dim>()
}

/// `x` in another shape.
pub(crate) fn reshape(builder: &mut Builder, mut x: Value, shape: &[Dim]) -> Result<Value> {
    let graph = builder.graph();
    if matches!(graph[x].op, Op::Reshape(_)) && graph.shape(x) != shape {
        let source = graph[x].operands[0];
        if !have_same_size(graph.shape(source), shape) {
            // The sizes agree only under guards, and merging would ask for another.
            return builder.add(Op::Reshape(shape.to_vec()), &[x]);
        }
        x = source;
    }
    if graph.shape(x) == shape {
        return Ok(x);
    }
    if let Op::Broadcast(full) = &graph[x].op {
        let source = graph[x].operands[0];
        if let Some(small) = with_unit_axes_of(graph.shape(source), full, shape) {
            let source = builder.reshape(source, &small)?;
            return broadcast(builder, source, shape);
        }
    }
    let result = builder.reshape(x, shape)?;
    shortened(builder, result)
}

/// `x` with its axis `permutation[i]` as axis `i`.
pub(crate) fn transpose(builder: &mut Builder, x: Value, permutation: &[usize]) -> Result<Value> {
    let graph = builder.graph();
    let (x, permutation) = match &graph[x].op {
        Op::Transpose(first) => (graph[x].operands[0], permuted(first, permutation)),
        _ => (x, permutation.to_vec()),
    };
    let shape = graph.shape(x);
    if permutation.iter().filter(|&&axis| shape[axis] != 1).is_sorted() {
        let shape = permuted(shape, &permutation);
        return reshape(builder, x, &shape);
    }
    let result = builder.add(Op::Transpose(permutation), &[x])?;
    shortened(builder, result)
}

/// `x` repeated to fill `shape`, to which it broadcasts.
pub(crate) fn broadcast(builder: &mut Builder, x: Value, shape: &[Dim]) -> Result<Value> {
    if builder.graph().shape(x) == shape {
        return Ok(x);
    }
    let x = unbroadcast(builder.graph(), x);
    if shape.iter().all(|extent| *extent == 1) {
        return builder.reshape(x, shape);
    }
    builder.add(Op::Broadcast(shape.to_vec()), &[x])
}

/// `view`, respelled if it ends three reshapes and transposes that two can stand for.
fn shortened(builder: &mut Builder, view: Value) -> Result<Value> {
    let graph = builder.graph();
    let rearranges = |op: &Op| matches!(op, Op::Reshape(_) | Op::Transpose(_));
    let chain = chain(graph, view, 3, rearranges);
    if chain.len() == 3 {
        let arrangement = Arrangement::through(graph, &chain);
        if arrangement.source() == graph[chain[0]].operands[0] && arrangement.is_transposition() {
            return arrangement.build(builder);
        }
    }
    Ok(view)
}

/// The run of at most `most` accepted ops that ends in `last`, from its first to its last.
fn chain(graph: &Graph, last: Value, most: usize, accepts: impl Fn(&Op) -> bool) -> Vec<Value> {
    let upwards = std::iter::successors(Some(last), |&x| graph[x].operands.first().copied());
    let mut chain: Vec<_> = upwards.take_while(|&x| accepts(&graph[x].op)).take(most).collect();
    chain.reverse();
    chain
}
