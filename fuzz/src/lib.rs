//! What the targets share.

pub mod mutate;

use std::collections::BTreeMap;

use graphc_frontend::{Bindings, Model, Segment};
use graphc_ir::{
    Dim, ErrorKind, Graph, Limits, Op, Result, Sizes, Tensor, cancellable, ensure, interpret,
};

const MOST_SEGMENTS: usize = 8;
const MOST_STEPS: usize = 20_000;

/// Limits under which no input takes long.
pub fn limits() -> Limits {
    let mut limits = Limits::default();
    (limits.nodes, limits.unrolling, limits.folding, limits.memory) = (2000, 16, 1 << 13, 1 << 13);
    limits
}

/// Specialises a model with its named extents open, and interprets it. It may be refused, but not
/// for breaking one of graphc's own rules.
pub fn exercise(model: &Model) {
    // A loop may never end.
    let mut steps = 0..MOST_STEPS;
    if let Err(error) = cancellable(move || steps.next().is_none(), || run_segments(model)) {
        assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
    }
}

fn run_segments(model: &Model) -> Result<()> {
    let shapes: Vec<_> = model.inputs.iter().map(|x| x.shape.clone().unwrap_or_default()).collect();
    let symbols = shapes.iter().flatten().flat_map(Dim::symbols);
    let mut size_hints: Sizes = symbols.map(|symbol| (symbol, 3)).collect();
    size_hints.extend(model.size_hints.clone());
    let mut bindings = Bindings { shapes, size_hints, limits: limits(), ..Bindings::default() };
    let mut live_values = BTreeMap::new();
    for _ in 0..MOST_SEGMENTS {
        let Segment { graph, graph_break, speculation } = model.specialise(&bindings)?;
        graph.verify()?;
        let mut sizes = graph.extents().symbols().clone();
        let mut outputs = run(&graph, model.inputs.len(), &live_values, &mut sizes)?;
        let Some(graph_break) = graph_break else { break };
        let (contents, extents) = graph_break.resolve(outputs.remove(0))?;
        let earlier = &mut bindings.earlier;
        earlier.contents.insert(graph_break.name, contents);
        earlier.extents.extend(extents.into_iter().map(|(name, size)| (name, size.into())));
        earlier.defined.extend(graph.extents().run_time().iter().cloned());
        earlier.speculation = speculation;
        bindings.size_hints = sizes;
        live_values.extend(graph.outputs()[1..].iter().map(|(name, _)| name.clone()).zip(outputs));
        earlier.live_values = live_values.keys().cloned().collect();
    }
    Ok(())
}

/// Interprets a segment. The first `own` inputs are made up, and the others are `live_values`.
fn run(
    graph: &Graph,
    own: usize,
    live_values: &BTreeMap<String, Tensor>,
    sizes: &mut Sizes,
) -> Result<Vec<Tensor>> {
    interpret::check_memory(graph, sizes)?;
    for node in graph.values().map(|value| &graph[value]) {
        // Nothing limits time, and these windows can be far larger than any tensor.
        let taps = match &node.op {
            Op::Pool { kernel, .. } => kernel.iter().copied().fold(1, usize::saturating_mul),
            Op::Conv { .. } if graph[node.operands[1]].ty.elements() == 0 => {
                let extents = graph.shape(node.operands[1]).iter().filter_map(Dim::as_usize);
                extents.filter(|&extent| extent > 0).product()
            }
            _ => 0,
        };
        ensure!(taps <= 1 << 10, Limit, "it would take long");
    }
    let made_up = graph.inputs()[..own].iter().map(|&(_, input)| {
        let ty = &graph[input].ty;
        let shape = ty.shape_at(sizes).filter(|shape| shape.iter().product::<usize>() <= 1 << 13);
        Tensor::from_integers(ty.dtype, &shape.unwrap_or_default(), [1, 0, 2].into_iter().cycle())
    });
    let live_values = graph.inputs()[own..].iter().map(|(name, _)| Ok(live_values[name].clone()));
    let inputs = made_up.chain(live_values).collect::<Result<Vec<_>>>()?;
    interpret::run_binding(graph, &inputs, sizes)
}
