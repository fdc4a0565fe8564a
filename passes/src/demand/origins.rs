//! Where demand begins: the ops that read only some rows of an operand.

use graphc_ir::Function::*;
use graphc_ir::{Dim, Graph, Norm, Op, Reduction, RowFunction, Span, Value};
use itertools::Itertools;

use super::analysis::{Analyser, Part, Reason, Rows};
use super::rows::Grid;
use crate::matching::{number, unbroadcast};

/// The position of an operand of which the whole of `value` reads only a part, and that part.
pub(super) fn narrowed(analyser: &mut Analyser, value: Value) -> Option<(usize, Part)> {
    let graph = analyser.graph;
    let node = &graph[value];
    let costly = node.operands.iter().positions(|&operand| !analyser.is_cheap(operand));
    let position = costly.exactly_one().ok()?;
    let (x, shape) = (node.operands[position], graph.shape(node.operands[position]));
    if shape.iter().any(|extent| *extent == 0 || graph.extents().is_run_time(extent)) {
        return None;
    }
    let part = match (&node.op, position) {
        (Op::Slice(spans), _) => {
            let axis = (0..spans.len()).find(|&axis| spans[axis].count != shape[axis])?;
            sliced(graph, shape, axis, &spans[axis])?
        }
        (&Op::Gather { axis }, 0) => gathered(graph, x, axis, node.operands[1])?,
        (Op::Map(Select, _), 1 | 2) if !is_verdict(graph, node.operands[0]) => {
            masked(analyser, shape, node.operands[0], position == 1)?
        }
        (Op::Map(Mul, _), _) => {
            let mask = node.operands[1 - position];
            let part = mask_grid(graph, shape, mask).filter(|grid| is_pooled(graph, value, grid));
            keep_if_not_finite(analyser, x, &part?)?;
            masked(analyser, shape, mask, true)?
        }
        (Op::MatMul, 1) => pooled_by_matmul(analyser, node.operands[0], x)?,
        _ => return None,
    };
    Some((position, part))
}

fn sliced(graph: &Graph, shape: &[Dim], axis: usize, span: &Span) -> Option<Part> {
    let is_late = [&span.start, &span.count].iter().any(|dim| graph.extents().is_run_time(dim));
    let part = Part { grid: Grid::of(shape, None, axis), rows: Rows::Span(span.clone()) };
    (!is_late && span.count != 0).then_some(part)
}

/// An index into a batch of sequences that were joined for it stands for a row of that batch.
fn gathered(graph: &Graph, x: Value, axis: usize, indices: Value) -> Option<Part> {
    let shape = graph.shape(x);
    let [count, extent] =
        [&graph[indices].ty.elements(), &shape[axis]].map(|it| graph.extents().hint(it));
    let joined = matches!(graph[x].op, Op::Reshape(_)).then(|| graph.shape(graph[x].operands[0]));
    let grid = match joined.and_then(|source| source.strip_prefix(&shape[..axis])) {
        Some([batch, length, ..])
            if batch * length == shape[axis] && *batch != 1 && *length != 1 =>
        {
            Grid::merged(axis, batch.clone(), length.clone())
        }
        _ => Grid::of(shape, None, axis),
    };
    let is_empty = graph.extents().hint(&graph[x].ty.elements()) == 0;
    (0 < count && count < extent && !is_empty).then_some(Part { grid, rows: Rows::Listed(indices) })
}

/// The one or two axes of `shape` along which `mask` varies.
fn mask_grid(graph: &Graph, shape: &[Dim], mask: Value) -> Option<Grid> {
    let own = graph.shape(unbroadcast(graph, mask));
    let axes = own.iter().positions(|extent| *extent != 1).collect_vec();
    let fits = own.len() == shape.len() && axes.iter().all(|&axis| own[axis] == shape[axis]);
    match axes[..] {
        _ if !fits || !depends_on_input(graph, mask) => None,
        [position] => Some(Grid::of(shape, None, position)),
        [batch, position] => Some(Grid::of(shape, Some(batch), position)),
        _ => None,
    }
}

pub(super) fn depends_on_input(graph: &Graph, value: Value) -> bool {
    let ancestors = graph.ancestors([value], |x| graph[x].is_constant);
    ancestors.into_iter().any(|x| matches!(graph[x].op, Op::Input(..)))
}

fn masked(analyser: &mut Analyser, shape: &[Dim], mask: Value, truth: bool) -> Option<Part> {
    let grid = mask_grid(analyser.graph, shape, mask)?;
    analyser.keep(&grid, Reason::Mask(unbroadcast(analyser.graph, mask), grid.clone(), truth));
    Some(Part { grid, rows: Rows::Kept })
}

/// Whether a condition tests a reduction of floats. That guards against a rare case, and so would
/// keep every row.
fn is_verdict(graph: &Graph, condition: Value) -> bool {
    let is_leaf = |x: Value| !graph[x].op.is_view() && !matches!(graph[x].op, Op::Map(..));
    let mut leaves = graph.ancestors([condition], is_leaf).into_iter();
    leaves.any(|x| matches!(graph[x].op, Op::Reduce { .. }) && graph[x].ty.dtype.is_float())
}

/// Whether `product` is only summed along the positions, so that the sign of a zero is lost.
fn is_pooled(graph: &Graph, product: Value, grid: &Grid) -> bool {
    let pools = |user: Value| match &graph[user].op {
        Op::Reduce { reduction: Reduction::Sum, axes } => axes.contains(&grid.position.axis),
        _ => false,
    };
    !graph.is_output(product) && graph.users(product).all(pools)
}

/// `weights [B, 1, T] · x [B, T, W]`.
fn pooled_by_matmul(analyser: &mut Analyser, weights: Value, x: Value) -> Option<Part> {
    let graph = analyser.graph;
    let (own @ [batch, rows, _], shape @ [same, ..]) = (graph.shape(weights), graph.shape(x))
    else {
        return None;
    };
    let is_it = shape.len() == 3 && batch == same && *rows == 1 && shape[1] != 1;
    if !is_it || !graph[x].ty.dtype.is_float() || !depends_on_input(graph, weights) {
        return None;
    }
    let grid = Grid::of(shape, Some(0), 1);
    keep_if_not_finite(analyser, x, &grid)?;
    analyser.keep(&grid, Reason::Mask(weights, Grid::of(own, Some(0), 2), true));
    Some(Part { grid, rows: Rows::Kept })
}

/// A product with 0 hides only what is finite. This fails unless finite inputs make `x` so, short
/// of an overflow.
fn keep_if_not_finite(analyser: &mut Analyser, x: Value, grid: &Grid) -> Option<()> {
    let graph = analyser.graph;
    let is_finite = |x: Value| graph[x].is_constant || !graph[x].ty.dtype.is_float();
    let mut ancestors = graph.ancestors([x], is_finite);
    ancestors.retain(|&x| !is_finite(x));
    if !ancestors.iter().all(|&x| stays_finite(graph, x)) {
        return None;
    }
    for input in ancestors.into_iter().filter(|&x| matches!(graph[x].op, Op::Input(..))) {
        analyser.keep(grid, Reason::NotFinite(input));
    }
    Some(())
}

fn stays_finite(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    let second = || number(graph, node.operands[1]);
    match node.op {
        Op::Map(Div, _) => second().is_some_and(f64::is_normal),
        Op::Map(Pow, _) => second().is_some_and(|power| power >= 0.0 && power.fract() == 0.0),
        Op::Map(function, _) => matches!(
            function,
            Neg | Abs
                | Sign
                | Floor
                | Ceil
                | Round
                | Erf
                | Tanh
                | Sigmoid
                | Sin
                | Cos
                | Atan
                | Gelu
                | GeluTanh
                | Silu
                | Add
                | Sub
                | Mul
                | Min
                | Max
                | SiluMul
                | MulAdd
                | Select
                | Cast
                | Dequantize
        ),
        Op::Norm(Norm { epsilon, .. }) => epsilon.0 > 0.0,
        Op::Row(function) => function != RowFunction::LogSoftmax,
        Op::Control(_) | Op::Result(..) => false,
        _ => true,
    }
}
