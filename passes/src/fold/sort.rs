//! Sorts of which only the first few positions are read.

use graphc_heuristics::tuning::rows::LEAST_ROW_PER_SELECTED;
use graphc_ir::{Dim, Graph, Op, Reduction, Span, Value};

use crate::matching::{is_byte, is_non_negative};

/// If `value` is the start of a sort, an op that gives only that start sooner, and its operand.
pub(super) fn first_few(graph: &Graph, value: Value) -> Option<(Op, Value)> {
    let Op::Slice(spans) = &graph[value].op else { return None };
    let sort = graph[value].operands[0];
    let Op::Sort { axis, descending, count: None } = graph[sort].op else { return None };
    let (x, count, extent) =
        (graph[sort].operands[0], &spans[axis].count, &graph.shape(sort)[axis]);
    let mut start: Vec<_> = graph.shape(sort).iter().map(Span::whole).collect();
    start[axis] = Span::whole(count);
    if *spans != start
        || graph.sole_user(sort).is_none()
        || !is_non_negative(graph, &(extent - count))
    {
        return None;
    }
    // Both take NaN for the greatest, but `ArgMin` takes it for the least.
    if descending && *count == Dim::ONE {
        return Some((Op::Reduce { reduction: Reduction::ArgMax, axes: vec![axis] }, x));
    }
    let hint = |dim| graph.extents().size_hint(dim);
    let pays = is_byte(graph[x].ty.dtype) || hint(count) <= hint(extent) / LEAST_ROW_PER_SELECTED;
    pays.then(|| (Op::Sort { axis, descending, count: Some(count.clone()) }, x))
}
