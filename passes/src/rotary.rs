//! `rotary`: finds `x · cos + concat(−x₂, x₁) · sin`.

use graphc_ir::Function::{Add, Mul, Neg};
use graphc_ir::{DType, Graph, Op, Result, RowFunction, Span, Value};
use itertools::Itertools;

use crate::Context;
use crate::matching::{applied, either_order, replace};

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let matches = graph.computed_values().filter_map(|root| {
        let operands @ [x, cos, sin] = spelled_at(graph, root)?;
        let spans_row = |table| graph.shape(table).last() == graph.shape(x).last();
        if graph[x].ty != graph[root].ty || !spans_row(cos) || !spans_row(sin) {
            let why = "the cosines and sines do not broadcast to whole rows";
            context.refuse(&graph[root], "rotary embedding", why);
            return None;
        }
        Some((root, operands))
    });
    replace(graph, &matches.collect(), |builder, _, operands, replaced| {
        builder.add(Op::Row(RowFunction::Rotary), &replaced.of(operands))
    })
}

/// `[x, cos, sin]`, if `root` has the form.
fn spelled_at(graph: &Graph, root: Value) -> Option<[Value; 3]> {
    if graph[root].ty.dtype != DType::F32 {
        return None;
    }
    either_order(graph, root, Add).find_map(|[straight, crossed]| {
        either_order(graph, straight, Mul).find_map(|[x, cos]| {
            let [_, sin] = either_order(graph, crossed, Mul)
                .find(|&[turned, _]| is_quarter_turn(graph, turned, x) == Some(true))?;
            Some([x, cos, sin])
        })
    })
}

/// Whether `turned` is `concat(−x₂, x₁)`.
fn is_quarter_turn(graph: &Graph, turned: Value, x: Value) -> Option<bool> {
    let (&Op::Concat { axis }, &[negated, first]) =
        (&graph[turned].op, &graph[turned].operands[..])
    else {
        return None;
    };
    let [second] = applied(graph, negated, Neg)?;
    let (source, spans) = as_slice(graph, x);
    let row = spans.last().filter(|row| axis + 1 == spans.len() && row.step == 1)?;
    let half = row.count.as_usize().filter(|width| width % 2 == 0)? / 2;
    let part = |skipped: usize| {
        let mut spans = spans.clone();
        spans[axis] = Span::new(&row.start + skipped, half);
        (source, spans)
    };
    Some(as_slice(graph, first) == part(0) && as_slice(graph, second) == part(half))
}

/// `x` may be part of a wider tensor, and its halves are then slices of that.
fn as_slice(graph: &Graph, x: Value) -> (Value, Vec<Span>) {
    match &graph[x].op {
        Op::Slice(spans) => (graph[x].operands[0], spans.clone()),
        _ => (x, graph.shape(x).iter().map(Span::whole).collect_vec()),
    }
}
