//! Gathers whose indices count upwards.

use graphc_ir::{Dim, Graph, Op, Span, Value};
use itertools::Itertools;

use crate::matching::small_constant;
use crate::views::{have_same_size, is_inside};

/// The slice of `x` that has the gather's elements, if the indices are a range within bounds.
pub(super) fn as_slice(graph: &Graph, x: Value, indices: Value, axis: usize) -> Option<Vec<Span>> {
    let shape = graph.shape(x);
    let mut start = first_of_range(graph, indices)?;
    let count: Dim = graph.shape(indices).iter().product();
    if start.as_constant().is_some_and(|start| start < 0) {
        // A range that passes −1 wraps around, and then fails the test of the bounds.
        start = start + &shape[axis];
    }
    let mut spans = shape.iter().map(Span::whole).collect_vec();
    spans[axis] = Span::new(start, count);
    is_inside(graph, &spans, shape).then_some(spans)
}

/// The first of `indices`, if each is one more than the one before.
fn first_of_range(graph: &Graph, mut indices: Value) -> Option<Dim> {
    const MOST_VIEWS: usize = 4;
    let mut skipped = Dim::ZERO;
    for _ in 0..MOST_VIEWS {
        let node = &graph[indices];
        match &node.op {
            Op::Iota(_) => return Some(skipped),
            Op::Reshape(shape) if have_same_size(shape, graph.shape(node.operands[0])) => {}
            Op::Slice(spans) => {
                let source = graph.shape(node.operands[0]);
                let long_axes = source.iter().zip(spans).filter(|(extent, _)| **extent != 1);
                let (_, span) = long_axes.exactly_one().ok().filter(|(_, span)| span.step == 1)?;
                skipped = skipped + &span.start;
            }
            _ => {
                let elements = small_constant(graph, indices)?.to_integers().ok()?;
                let counts = elements.windows(2).all(|two| two[0].checked_add(1) == Some(two[1]));
                let first = *elements.first().filter(|_| counts)?;
                // Where a symbolic start is negative is a question that would need a guard.
                return (first >= 0 || skipped.as_constant().is_some()).then(|| skipped + first);
            }
        }
        indices = node.operands[0];
    }
    None
}
