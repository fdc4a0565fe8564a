//! Building a slice as a slice of what its operand is made from.

use graphc_ir::{Builder, Dim, Graph, Op, Result, Shape, Span, Type, Value};

use super::broadcast;
use crate::matching::is_non_negative;

/// One span of each axis of `x`.
pub(crate) fn slice(builder: &mut Builder, mut x: Value, mut spans: Vec<Span>) -> Result<Value> {
    const MOST_STEPS: usize = 8;
    let graph = builder.graph();
    for span in spans.iter_mut().filter(|span| span.count == 1) {
        span.step = 1;
    }
    for _ in 0..MOST_STEPS {
        let Some(earlier) = in_operand(graph, x, &spans) else { break };
        (x, spans) = earlier;
    }
    match (&graph[x].op, &spans[..]) {
        (Op::Extents(dims), [span]) => {
            if let Some(positions) = positions(span) {
                let dims: Shape = positions.map(|position| dims[position].clone()).collect();
                return builder.vector(&dims);
            }
        }
        (Op::Broadcast(_), _) => {
            let source = graph[x].operands[0];
            let narrowed = |(extent, span): (&Dim, &Span)| {
                if *extent == 1 { Span::whole(extent) } else { span.clone() }
            };
            let small = graph.shape(source).iter().zip(&spans).map(narrowed).collect();
            let source = builder.slice(source, small)?;
            let shape: Shape = spans.into_iter().map(|span| span.count).collect();
            return broadcast(builder, source, &shape);
        }
        _ => {}
    }
    builder.slice(x, spans)
}

/// Whether the spans are known to lie within `shape`, with no guard that the graph lacks.
pub(crate) fn is_inside(graph: &Graph, spans: &[Span], shape: &[Dim]) -> bool {
    spans.iter().zip(shape).all(|(Span { start, count, step }, extent)| {
        let last = start + (count - 1) * *step;
        let (low, high) = if *step > 0 { (start, &last) } else { (&last, start) };
        is_non_negative(graph, low) && is_non_negative(graph, &(extent - 1 - high))
    })
}

/// The same elements as a slice of one of the operands of `x`, if they all come from it.
fn in_operand(graph: &Graph, x: Value, spans: &[Span]) -> Option<(Value, Vec<Span>)> {
    let node = &graph[x];
    let within = |operand: Value, spans: Vec<Span>| {
        is_inside(graph, &spans, graph.shape(operand)).then_some((operand, spans))
    };
    let moved_back = |span: &Span, by: &Dim| Span { start: &span.start - by, ..span.clone() };
    match &node.op {
        Op::Slice(first) => {
            within(node.operands[0], first.iter().zip(spans).map(composed).collect::<Option<_>>()?)
        }
        Op::Pad(widths) => {
            let unpadded = spans.iter().zip(widths).map(|(span, (by, _))| moved_back(span, by));
            within(node.operands[0], unpadded.collect())
        }
        &Op::Concat { axis } => {
            const MOST_PARTS: usize = 64;
            let mut offset = Dim::ZERO;
            node.operands.iter().take(MOST_PARTS).find_map(|&part| {
                let mut spans = spans.to_vec();
                spans[axis] = moved_back(&spans[axis], &offset);
                offset = &offset + &graph.shape(part)[axis];
                within(part, spans)
            })
        }
        _ => None,
    }
}

fn composed((first, second): (&Span, &Span)) -> Option<Span> {
    let step = if second.count == 1 { 1 } else { first.step.checked_mul(second.step)? };
    let start = &first.start + &second.start * first.step;
    (step.unsigned_abs() <= Type::MAX_ELEMENTS as u64).then(|| Span {
        start,
        count: second.count.clone(),
        step,
    })
}

fn positions(span: &Span) -> Option<impl Iterator<Item = usize> + use<>> {
    let (start, count, step) = (span.start.as_constant()?, span.count.as_constant()?, span.step);
    Some((0..count).map(move |index| (start + index * step) as usize))
}
