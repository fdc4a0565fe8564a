//! What each node is to lowering: a kind of work, or nothing that needs a step.

use std::collections::HashSet;

use graphc_heuristics::tuning::rows::LARGEST_STORED_MASK;
use graphc_ir::{DType, Dim, Function, Graph, Op, Reduction, RoiAlign, Value};
use graphc_passes::layout::is_alias;
use graphc_passes::matching::{Patch, is_byte};

/// How a node can take part in a group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// An input, a constant or an alias, which is in memory already.
    Free,
    Map,
    /// Needs whole rows of its first operand.
    Row,
    /// Reads memory in a pattern of its own, so it can only begin a group.
    Load,
    Gemm,
    Patch(Patch),
    Attention,
    Standalone(Standalone),
}

/// A node that fuses with nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standalone {
    Concat,
    Append,
    Pad,
    Scatter {
        combine: Option<Reduction>,
    },
    TopK {
        descending: bool,
    },
    Fft {
        inverse: bool,
    },
    NonMaxSuppression {
        centered: bool,
    },
    RoiAlign(RoiAlign),
    DoubleMatMul,
    /// An iota, or a vector of extents.
    Integers,
    /// The executor does it: a loop, a branch, a symbol's definition, or an op that has no kernel.
    Host,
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

pub(super) fn role(graph: &Graph, value: Value) -> Role {
    let node = &graph[value];
    let operand = |position: usize| &graph[node.operands[position]].ty;
    match node.op {
        Op::Input(..) | Op::Constant(_) => Role::Free,
        Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice(_) => Role::Free,
        Op::Map(..) if is_alias(graph, value) => Role::Free,
        // Attention reads the pages as they are.
        Op::Map(..) if graph[node.operands[0]].op == Op::Append => Role::Free,
        Op::Map(..) => Patch::of(graph, value).map_or(Role::Map, Role::Patch),
        Op::Reduce { .. }
        | Op::Scan { .. }
        | Op::Sort { count: None, .. }
        | Op::Norm(_)
        | Op::Row(_)
        | Op::RowScale(_)
        | Op::QuantizeRows(..) => Role::Row,
        Op::Gather { .. } => Role::Load,
        Op::Pool { reduction, .. }
            if reduction == Reduction::Max || node.ty.dtype == DType::F32 =>
        {
            Role::Load
        }
        Op::Conv { groups: groups @ 2.., .. }
            if node.ty.dtype == DType::F32
                && operand(0).shape.last() == Some(&groups.into())
                && operand(1).shape[0] == Dim::from(groups) =>
        {
            Role::Load
        }
        // `legalise` widens the integers that no microkernel takes.
        Op::MatMul | Op::Conv { .. }
            if node.ty.dtype == DType::F32
                || matches!(operand(1).dtype, DType::I8 | DType::I16) =>
        {
            Role::Gemm
        }
        Op::QuantizedMatMul(_) => Role::Gemm,
        Op::Attention(_) => Role::Attention,
        Op::RangeEnd(_) => unreachable!("`legalise` makes it a reduction"),
        Op::Concat { .. } => Role::Standalone(Standalone::Concat),
        Op::Append => Role::Standalone(Standalone::Append),
        Op::Pad(_) => Role::Standalone(Standalone::Pad),
        Op::Scatter { combine } => Role::Standalone(Standalone::Scatter { combine }),
        Op::Iota(_) | Op::Extents(_) => Role::Standalone(Standalone::Integers),
        Op::Sort { descending, count: Some(_), .. } => {
            Role::Standalone(Standalone::TopK { descending })
        }
        Op::Fft { inverse, .. } => Role::Standalone(Standalone::Fft { inverse }),
        Op::NonMaxSuppression { centered, .. } => {
            Role::Standalone(Standalone::NonMaxSuppression { centered })
        }
        Op::RoiAlign(attributes) => Role::Standalone(Standalone::RoiAlign(attributes)),
        Op::MatMul if node.ty.dtype == DType::F64 => Role::Standalone(Standalone::DoubleMatMul),
        Op::Pool { .. } | Op::MatMul | Op::Conv { .. } | Op::Suppress => {
            Role::Standalone(Standalone::Host)
        }
        Op::Bind(_) | Op::Control(_) | Op::Result(..) => Role::Standalone(Standalone::Host),
    }
}

/// The maps that only make large attention masks, and so are never stored.
pub(super) fn find_masks(graph: &Graph) -> HashSet<Value> {
    let mut masks = HashSet::new();
    for value in graph.live_values().into_iter().rev() {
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
            && graph.users(value).all(only_masks)
            && is_large()
            && !graph.is_output(value)
        {
            masks.insert(value);
        }
    }
    masks
}
