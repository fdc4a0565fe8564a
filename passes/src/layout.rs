//! What the passes must foresee of how lowering lays values out.

use graphc_heuristics::tuning::memory::CROWDED_STRIDE;
use graphc_ir::{Function, Graph, Op, RowFunction, Type, Value};
use graphc_plan::machine::CACHE_LINE;

/// Whether a value is its operand's memory under other strides or another type.
pub fn is_alias(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    match node.op {
        Op::Map(Function::Bitcast, _) => true,
        Op::Map(Function::Cast, dtype) => graph[node.operands[0]].ty.dtype == dtype,
        ref op => op.is_view(),
    }
}

/// A better stride for the rows of `value`, if all that touch it take any.
///
/// Rows start on a cache line, since a vector that straddles two costs twice as much to load or
/// store. Those that are read in parts, as merged projections are, spread over the cache's sets.
pub fn aligned_stride(graph: &Graph, value: Value) -> Option<usize> {
    let Type { dtype, shape } = &graph[value].ty;
    let per_line = CACHE_LINE / dtype.size();
    let width = shape.last()?.as_usize().filter(|&width| width > 2 * per_line)?;
    let takes_columns = |user: Value| {
        matches!(graph[user].op, Op::Slice(_)) && graph.shape(user).last() != shape.last()
    };
    if (width * dtype.size()).is_multiple_of(CROWDED_STRIDE)
        && graph.users(value).all(takes_columns)
    {
        return Some(width + per_line);
    }
    let by_rows = |user: Value| {
        matches!(
            graph[user].op,
            Op::MatMul | Op::QuantizedMatMul(_) | Op::Norm(_) | Op::Row(RowFunction::Softmax)
        )
    };
    (graph.users(value).any(by_rows) && graph.users(value).all(|user| !is_alias(graph, user)))
        .then(|| width.next_multiple_of(per_line))
}
