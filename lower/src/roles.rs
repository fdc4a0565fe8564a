//! What each node is to lowering: a kind of work, or nothing that needs a step.

use std::collections::HashSet;

use graphc_ir::{DType, Dim, Function, Graph, Op, Reduction, Value};
use graphc_passes::layout::is_alias;
use graphc_passes::matching::{applied, is_byte};

/// An attention mask of a fixed size up to this is cheaper to store than to recompute.
const LARGEST_STORED_MASK: usize = 1 << 18;

/// How a node can take part in a group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Map,
    /// Needs whole rows of its first operand.
    Row,
    /// Reads memory in a pattern of its own, so it can only begin a group.
    Load,
    Product,
    Alone,
}

/// Whether a value is bytes as f32 for a depthwise conv alone, whose kernel then reads the bytes.
pub(crate) fn is_widened_by_window(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    let is_its_window = |conv: Value| {
        matches!(graph[conv].op, Op::Conv { .. })
            && graph[conv].operands[1] != value
            && role(graph, conv) == Role::Load
    };
    node.op == Op::Map(Function::Cast, DType::F32)
        && is_byte(graph[node.operands[0]].ty.dtype)
        && graph.sole_user(value).is_some_and(is_its_window)
}

/// `select(predicate, conv, base)` with a predicate for each pixel. It starts as the base, and the
/// conv is computed only where it is chosen.
#[derive(Clone, Copy)]
pub(crate) struct Patch {
    pub predicate: Value,
    pub conv: Value,
    pub base: Value,
}

impl Patch {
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
pub(crate) fn is_predicated(graph: &Graph, value: Value) -> bool {
    let patch = || Patch::of(graph, graph.sole_user(value)?);
    matches!(graph[value].op, Op::Conv { .. }) && patch().is_some_and(|patch| patch.conv == value)
}

pub(crate) fn role(graph: &Graph, value: Value) -> Role {
    let node = &graph[value];
    let operand = |position: usize| &graph[node.operands[position]].ty;
    match &node.op {
        Op::Map(..) if Patch::of(graph, value).is_some() => Role::Alone,
        Op::Map(..) => Role::Map,
        Op::Reduce { .. }
        | Op::Scan { .. }
        | Op::Sort { count: None, .. }
        | Op::Norm(_)
        | Op::Softmax
        | Op::Rotary
        | Op::RowScale(_)
        | Op::QuantizeRows(..) => Role::Row,
        Op::Gather { .. } => Role::Load,
        Op::Pool { reduction, .. }
            if *reduction == Reduction::Max || node.ty.dtype == DType::F32 =>
        {
            Role::Load
        }
        &Op::Conv { groups: groups @ 2.., .. }
            if node.ty.dtype == DType::F32
                && operand(0).shape.last() == Some(&groups.into())
                && operand(1).shape[0] == Dim::from(groups) =>
        {
            Role::Load
        }
        Op::MatMul | Op::Conv { .. }
            if node.ty.dtype == DType::F32
                || matches!(operand(1).dtype, DType::I8 | DType::I16) =>
        {
            Role::Product
        }
        _ => Role::Alone,
    }
}

/// The maps that only make large attention masks, and so are never stored.
pub(crate) fn find_masks(graph: &Graph) -> HashSet<Value> {
    let mut masks = HashSet::new();
    for value in graph.values().rev() {
        let node = &graph[value];
        let is_square =
            matches!(&node.ty.shape[..], [_, _, queries, keys] if *queries != 1 && *keys != 1);
        let is_large = || node.ty.elements().as_usize().is_none_or(|n| n > LARGEST_STORED_MASK);
        let only_masks = |user: Value| match graph[user].op {
            Op::Attention(_) => !graph[user].operands[..3].contains(&value),
            _ => masks.contains(&user),
        };
        if is_square
            && role(graph, value) == Role::Map
            && !is_alias(graph, value)
            && graph.users(value).all(only_masks)
            && is_large()
            && !graph.is_output(value)
        {
            masks.insert(value);
        }
    }
    masks
}
