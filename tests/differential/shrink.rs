//! Making a failing graph small.

use graphc_ir::{Builder, Extents, Graph, Op, Replacements, Result, Type, Value};

#[derive(Clone, Copy)]
enum Cut {
    /// Keeps this value as the one output.
    OnlyOutput(Value),
    DropOutput(Value),
    /// Makes this value an input.
    Input(Value),
    /// Uses the second value in place of the first.
    Bypass(Value, Value),
    /// Fixes the symbolic dimensions at their size hints.
    Close,
}

/// A graph for which `fails` holds as it does for `graph`, and which no single cut makes smaller.
pub fn shrink(mut graph: Graph, fails: impl Fn(&Graph) -> bool) -> Graph {
    let size = |graph: &Graph| {
        let computed = graph.values().filter(|&x| !matches!(graph[x].op, Op::Input(..))).count();
        (computed, graph.len() + graph.outputs().len() + graph.extents().symbols().len())
    };
    loop {
        let smaller = cuts(&graph)
            .into_iter()
            .filter_map(|cut| apply(&graph, cut).ok())
            .find(|candidate| size(candidate) < size(&graph) && fails(candidate));
        match smaller {
            Some(smaller) => graph = smaller,
            None => return graph,
        }
    }
}

fn cuts(graph: &Graph) -> Vec<Cut> {
    let mut cuts: Vec<_> = graph.values().map(Cut::OnlyOutput).collect();
    cuts.extend(graph.outputs().iter().map(|output| Cut::DropOutput(output.1)));
    for value in graph.values().rev().filter(|&x| !graph[x].operands.is_empty()) {
        cuts.push(Cut::Input(value));
        let alike = graph[value].operands.iter().filter(|&&x| graph[x].ty == graph[value].ty);
        cuts.extend(alike.map(|&operand| Cut::Bypass(value, operand)));
    }
    cuts.push(Cut::Close);
    cuts
}

fn apply(graph: &Graph, cut: Cut) -> Result<Graph> {
    let mut outputs = graph.outputs().to_vec();
    match cut {
        Cut::OnlyOutput(value) => outputs = vec![("y".to_owned(), value)],
        Cut::DropOutput(value) => outputs.retain(|output| output.1 != value),
        _ => {}
    }
    let hints = graph.extents().symbols();
    let (symbolic, fixed) = match cut {
        Cut::Close => {
            (Default::default(), hints.iter().map(|(s, &n)| (s.clone(), n.into())).collect())
        }
        _ => (hints.clone(), Default::default()),
    };
    // The first input gives the symbolic dimensions their sizes.
    let sizes = graph.inputs().first().map(|input| input.1).filter(|_| !symbolic.is_empty());
    let mut builder = Builder::new(Extents::new(symbolic), *graph.limits());
    let mut new = Replacements::new(graph);
    let is_cut = |value| matches!(cut, Cut::Input(x) if x == value);
    for value in graph.ancestors(
        outputs.iter().map(|output| output.1).chain(sizes).chain(graph.binders()),
        is_cut,
    ) {
        let node = &graph[value];
        let ty = Type::new(node.ty.dtype, node.ty.shape.iter().map(|dim| dim.substitute(&fixed)));
        let replacement = match (&node.op, cut) {
            (Op::Input(position, _), _) => builder.input(&graph.inputs()[*position].0, ty)?,
            _ if is_cut(value) => {
                builder.input(&format!("v{}_{}", graph.len(), value.index()), ty)?
            }
            (_, Cut::Bypass(x, operand)) if x == value => new[operand],
            (op, _) => {
                builder.add(op.map_dims(|dim| dim.substitute(&fixed)), &new.of(&node.operands))?
            }
        };
        new.set(value, replacement);
    }
    builder.finish(outputs.into_iter().map(|(name, value)| (name, new[value])))
}
