//! Constants are computed before any run. In a body, one that fails must wait until the body runs.

use std::collections::BTreeMap;

use graphc_ir::{DType, Function, Graph, Op, Recipe, Reduction, Result, Span, Value};

use crate::matching::replace;

/// Has each constant gather or scatter with a bad index depend on an input of the body `graph`.
pub(super) fn deferred(graph: &Graph) -> Result<Graph> {
    let Some(&(_, input)) = graph.inputs().first() else { return Ok(graph.clone()) };
    let failing = graph.live_values().into_iter().filter(|&value| has_bad_index(graph, value));
    let failing = BTreeMap::from_iter(failing.map(|value| (value, ())));
    replace(graph, &failing, |b, value, (), replaced| {
        let elements = b.reshape(replaced[input], &[graph[input].ty.elements()])?;
        let none = b.slice_axis(elements, 0, Span::new(0, 0))?;
        let none = b.cast(none, DType::I64)?;
        let zero = b.reduce(Reduction::Sum, none, &[0])?;
        let zero = b.reshape(zero, &[])?;
        let mut operands = replaced.of(&graph[value].operands);
        operands[1] = b.map(Function::Add, &[operands[1], zero])?;
        b.add(graph[value].op.clone(), &operands)
    })
}

fn has_bad_index(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    let axis = match node.op {
        Op::Gather { axis } if node.is_constant => axis,
        Op::Scatter { .. } if node.is_constant => 0,
        _ => return false,
    };
    let extent = graph.extents().hint(&graph.shape(node.operands[0])[axis]);
    let indices = Recipe::of(graph, node.operands[1]).evaluate().and_then(|it| it.to_integers());
    indices.is_ok_and(|all| all.iter().any(|index| !(-extent..extent).contains(index)))
}
