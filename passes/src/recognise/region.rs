//! Cutting out the regions that are a function of one tensor.

use std::collections::{BTreeMap, BTreeSet};

use graphc_ir::Function::*;
use graphc_ir::{DType, Dim, Graph, Op, Reduction, Value};
use itertools::Itertools;

use crate::algebra::{ENode, Expression, Head};
use crate::matching::{applied, is_non_negative, number};

const MOST_MEMBERS: usize = 20;

/// The most nodes that it takes to subtract a row's mean or maximum.
const MOST_TO_CENTER: usize = 5;

/// The nodes from a tensor to a function of it that has its shape.
pub(super) struct Region {
    pub(super) expression: Expression,
    /// The tensor, and then any parameters.
    pub(super) leaves: Vec<Value>,
    /// The different sets of axes that are reduced.
    pub(super) axes: Vec<Vec<usize>>,
    /// The number of elements that the first set spans, unless it is symbolic.
    pub(super) count: Option<usize>,
}

/// Whether a region may hold `value`.
pub(super) fn may_hold(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    node.ty.dtype == DType::F32
        && !node.is_constant
        && matches!(
            node.op,
            Op::Map(Add | Sub | Mul | Div | Neg | Pow | Sqrt | Exp | Erf | Tanh | Sigmoid, _)
                | Op::Reduce { reduction: Reduction::Sum | Reduction::Max, .. }
                | Op::Broadcast(_)
        )
}

/// Whether `value` is of a kind that every definition has one of.
pub(super) fn is_landmark(graph: &Graph, value: Value) -> bool {
    matches!(graph[value].op, Op::Map(Sqrt | Exp | Erf | Tanh | Sigmoid, _))
        || applied(graph, value, Pow)
            .is_some_and(|[_, power]| number(graph, power).is_some_and(|power| power.abs() == 0.5))
}

/// The regions that end in `root`, the larger first.
///
/// Walking back from `root`, the paths fork and meet again: the first region starts there. A
/// second also takes in the subtraction of a mean or maximum just before.
pub(super) fn ending_in(graph: &Graph, root: Value) -> Vec<Region> {
    let is_parameter = |value: Value| {
        graph[value].is_constant || (!may_hold(graph, value) && graph[value].ty != graph[root].ty)
    };
    let mut walk = Walk { graph, frontier: BTreeSet::from([root]), members: Vec::new() };
    let mut regions = Vec::new();
    if let Some(x) = walk.until_paths_meet(MOST_MEMBERS, is_parameter) {
        regions.extend(region(graph, x, &walk.members));
        let inner = walk.members.len();
        let reduces = |&member: &Value| matches!(graph[member].op, Op::Reduce { .. });
        if let Some(x) = walk.until_paths_meet(inner + MOST_TO_CENTER, is_parameter)
            && walk.members[inner..].iter().any(reduces)
        {
            regions.extend(region(graph, x, &walk.members));
        }
    }
    regions.reverse();
    regions
}

struct Walk<'a> {
    graph: &'a Graph,
    /// What the members read, other than each other and parameters.
    frontier: BTreeSet<Value>,
    /// Users before their operands.
    members: Vec<Value>,
}

impl Walk<'_> {
    /// Goes on until paths that have forked meet again, and returns the value where they do.
    fn until_paths_meet(
        &mut self,
        most: usize,
        is_parameter: impl Fn(Value) -> bool,
    ) -> Option<Value> {
        let mut has_forked = false;
        while self.members.len() < most {
            let latest = self.frontier.pop_last().filter(|&x| may_hold(self.graph, x))?;
            self.members.push(latest);
            let operands = self.graph[latest].operands.iter().copied();
            self.frontier.extend(operands.filter(|&operand| !is_parameter(operand)));
            if has_forked && self.frontier.len() == 1 {
                return self.frontier.first().copied();
            }
            has_forked |= self.frontier.len() > 1;
        }
        None
    }
}

fn region(graph: &Graph, x: Value, members: &[Value]) -> Option<Region> {
    let has_landmark = members.iter().any(|&member| is_landmark(graph, member));
    if !has_landmark || graph[x].ty != graph[members[0]].ty {
        return None;
    }
    let reduced = members.iter().filter_map(|&member| match &graph[member].op {
        Op::Reduce { axes, .. } => Some(axes.clone()),
        _ => None,
    });
    let axes = reduced.sorted().dedup().collect_vec();
    let count: Dim = axes.iter().take(1).flatten().map(|&axis| &graph.shape(x)[axis]).product();
    if axes.iter().any(Vec::is_empty) || !is_non_negative(graph, &count) {
        return None;
    }

    let (mut expression, mut leaves) = (Expression::default(), vec![x]);
    let mut ids = BTreeMap::from([(x, expression.add(ENode::new(Head::Leaf(0), &[])))]);
    for &member in members.iter().rev() {
        let mut parameter = |value| {
            let head = match number(graph, value) {
                Some(number) => Head::number(number),
                None if as_extent(graph, value) == Some(&count) => Head::Count,
                None => {
                    leaves.push(value);
                    Head::Leaf(leaves.len() - 1)
                }
            };
            expression.add(ENode::new(head, &[]))
        };
        let operands = graph[member].operands.iter();
        let children =
            operands.map(|&x| *ids.entry(x).or_insert_with(|| parameter(x))).collect_vec();
        let id = match graph[member].op {
            Op::Map(function, _) => expression.add(ENode::new(Head::Map(function), &children)),
            Op::Reduce { reduction, .. } => {
                expression.add(ENode::new(Head::Reduce(reduction), &children))
            }
            // The definitions reduce only what has the shape of `x`, so repetition changes nothing.
            _ => children[0],
        };
        ids.insert(member, id);
    }
    Some(Region { expression, leaves, axes, count: count.as_usize() })
}

/// The symbolic dimension that `value` is a float of.
fn as_extent(graph: &Graph, mut value: Value) -> Option<&Dim> {
    const MOST_STEPS: usize = 4;
    for _ in 0..MOST_STEPS {
        match &graph[value].op {
            Op::Extents(dims) => return dims.iter().exactly_one().ok(),
            Op::Reshape(_) | Op::Map(Cast, DType::F32) => value = graph[value].operands[0],
            _ => break,
        }
    }
    None
}
