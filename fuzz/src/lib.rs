//! What the targets for models share.

use graphc_ir::{Bindings, Dim, ErrorKind, Limits, Model, Sizes, Tensor, interpret};

/// Limits under which no input takes long.
pub fn limits() -> Limits {
    let mut limits = Limits::default();
    (limits.nodes, limits.unrolling, limits.folding, limits.memory) = (2000, 16, 1 << 14, 1 << 12);
    limits
}

/// Specialises a model with its named extents open, and interprets it on zeros. It may be refused,
/// but not for breaking one of graphc's own rules.
pub fn exercise(model: &Model) {
    let shapes: Vec<_> = model.inputs.iter().map(|x| x.shape.clone().unwrap_or_default()).collect();
    let typical: Sizes = shapes.iter().flatten().flat_map(Dim::symbols).map(|x| (x, 3)).collect();
    let bindings = Bindings { shapes, typical, limits: limits(), ..Bindings::default() };
    let run = || {
        let graph = model.specialise(&bindings)?.graph;
        graph.verify()?;
        let sizes = graph.extents().symbols();
        interpret::check_memory(&graph, sizes)?;
        let zeros = |(_, input): &(String, _)| {
            let ty = &graph[*input].ty;
            let shape = ty.shape_at(sizes).filter(|x| x.iter().product::<usize>() < 1 << 12);
            Tensor::zeros(ty.dtype, &shape.unwrap_or_default())
        };
        let inputs = graph.inputs().iter().map(zeros).collect::<Result<Vec<_>, _>>()?;
        interpret::run(&graph, &inputs, sizes)
    };
    if let Err(error) = run() {
        assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
    }
}
