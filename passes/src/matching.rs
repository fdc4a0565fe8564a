//! Small questions that passes ask of a graph, and the loop that applies what they find.

use std::collections::BTreeMap;

use graphc_ir::{
    Builder, Constant, DType, Dim, Function, Graph, Guard, Op, Replacements, Result, Tensor, Value,
};
use itertools::Itertools;

/// Rebuilds `graph` with what `build` makes of each match in place of the value that it is for.
///
/// Only that value changes, so whatever else reads the inside of a pattern still finds it.
pub(crate) fn replace<M>(
    graph: &Graph,
    matches: &BTreeMap<Value, M>,
    mut build: impl FnMut(&mut Builder, Value, &M, &Replacements) -> Result<Value>,
) -> Result<Graph> {
    if matches.is_empty() {
        return Ok(graph.clone());
    }
    graph.rebuild(|builder, value, replaced| match matches.get(&value) {
        Some(found) => build(builder, value, found, replaced),
        None => builder.copy(graph, value, replaced),
    })
}

/// The operands of `value`, if it applies `function`.
pub fn applied<const N: usize>(
    graph: &Graph,
    value: Value,
    function: Function,
) -> Option<[Value; N]> {
    let node = &graph[value];
    let is_it = matches!(node.op, Op::Map(own, _) if own == function);
    node.operands[..].try_into().ok().filter(|_| is_it)
}

/// The operands of a commutative `function` in both orders, if `value` applies it.
pub(crate) fn either_order(
    graph: &Graph,
    value: Value,
    function: Function,
) -> impl Iterator<Item = [Value; 2]> + use<> {
    applied(graph, value, function).into_iter().flat_map(|[a, b]| [[a, b], [b, a]])
}

/// A select that gives `x` where `condition` is `keeps_where`, and the number `fill` elsewhere.
#[derive(Clone, Copy)]
pub(crate) struct Filled {
    pub x: Value,
    pub condition: Value,
    pub keeps_where: bool,
    pub fill: f64,
}

impl Filled {
    /// The ways in which `value` is one.
    pub fn readings(graph: &Graph, value: Value) -> impl Iterator<Item = Self> {
        let operands = applied(graph, value, Function::Select).into_iter();
        let ways = operands.flat_map(|[by, yes, no]| [(by, true, yes, no), (by, false, no, yes)]);
        ways.filter_map(|(condition, keeps_where, x, fill)| {
            Some(Self { x, condition, keeps_where, fill: number(graph, fill)? })
        })
    }
}

/// Of the two operands of `user`, the one that is not `value`.
pub fn other_operand(graph: &Graph, user: Value, value: Value) -> Option<Value> {
    match graph[user].operands[..] {
        [a, b] if a != b && (a == value || b == value) => Some(if a == value { b } else { a }),
        _ => None,
    }
}

/// What `value` repeats, if it is a broadcast, and otherwise itself.
pub fn unbroadcast(graph: &Graph, value: Value) -> Value {
    if matches!(graph[value].op, Op::Broadcast(_)) { graph[value].operands[0] } else { value }
}

/// The elements of `value`, if it is a small constant.
pub fn small_constant(graph: &Graph, value: Value) -> Option<Tensor> {
    match &graph[value].op {
        Op::Constant(constant) if constant.bytes() <= Constant::SMALL => constant.load().ok(),
        _ => None,
    }
}

/// The number that `value` is, if it is a constant of one element or a broadcast of one.
/// An integer beyond 2⁵³ is rounded.
pub fn number(graph: &Graph, value: Value) -> Option<f64> {
    let value = unbroadcast(graph, value);
    if !is_single(graph.shape(value)) {
        return None;
    }
    small_constant(graph, value)?.to_floats().ok()?.into_iter().exactly_one().ok()
}

/// Whether a tensor of this shape has one element.
pub fn is_single(shape: &[Dim]) -> bool {
    shape.iter().all(|extent| *extent == 1)
}

/// Whether a tensor of this shape varies along its last axis at most.
pub fn is_per_column(shape: &[Dim]) -> bool {
    is_single(&shape[..shape.len().saturating_sub(1)])
}

/// Whether a tensor of this shape has one element for each row.
pub fn is_per_row(shape: &[Dim]) -> bool {
    shape.last().is_none_or(|extent| *extent == 1)
}

/// Whether `dtype` is an 8-bit integer.
pub fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8)
}

/// Whether `dim` is known not to be negative, with no guard that the graph lacks.
pub(crate) fn is_non_negative(graph: &Graph, dim: &Dim) -> bool {
    let implies = |guard: &Guard| match guard {
        Guard::NonNegative(known) | Guard::Zero(known) => (dim - known).is_surely_non_negative(),
        Guard::NonZero(known) => known.is_surely_non_negative() && dim + 1 == *known,
    };
    dim.is_surely_non_negative()
        || (dim.as_constant().is_none() && graph.extents().guards().iter().any(implies))
}

/// `select(predicate, conv, base)` with a predicate for each pixel. It starts as the base, and the
/// conv is computed only where it is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Patch {
    pub predicate: Value,
    pub conv: Value,
    pub base: Value,
}

impl Patch {
    /// The patch that `select` is, if it is one.
    pub fn of(graph: &Graph, select: Value) -> Option<Self> {
        let [predicate, conv, base] = applied(graph, select, Function::Select)?;
        let (_, pixels) = graph.shape(select).split_last()?;
        let suits = matches!(graph[conv].op, Op::Conv { groups: 1, .. })
            && graph[conv].ty.dtype == DType::F32
            && !graph[conv].is_constant
            && graph.sole_user(conv) == Some(select)
            && conv != base
            && [conv, base].iter().all(|&x| graph.shape(x) == graph.shape(select))
            && graph.shape(predicate).split_last() == Some((&Dim::ONE, pixels));
        suits.then_some(Self { predicate, conv, base })
    }
}

/// Whether a value is the conv of a [`Patch`], which computes it.
pub fn is_predicated(graph: &Graph, value: Value) -> bool {
    let patch = || Patch::of(graph, graph.sole_user(value)?);
    matches!(graph[value].op, Op::Conv { .. }) && patch().is_some_and(|patch| patch.conv == value)
}
