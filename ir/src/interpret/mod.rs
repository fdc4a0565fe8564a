//! The interpreter: what a graph means, as simply as it can be said.
//!
//! Floats are computed and summed in f64 and rounded once per node. Nothing here is shared with
//! the kernels, which are tested against it.

mod boxes;
mod contraction;
mod control;
mod fourier;
mod movement;
mod number;
mod reduce;
mod scalar;

use std::collections::HashMap;

pub use control::{Datum, run_control};
pub use movement::out_of_range;

use crate::{
    Builder, DType, Extents, Graph, Limits, Name, Node, Op, Result, Sizes, Symbol, Tensor, Type,
    Value, bail, check_cancelled, decompose, ensure, error,
};

/// Runs a graph with its symbols at `sizes`, and returns its outputs.
pub fn run(graph: &Graph, inputs: &[Tensor], sizes: &Sizes) -> Result<Vec<Tensor>> {
    run_binding(graph, inputs, &mut sizes.clone())
}

/// As [`run`], and sets the graph's run-time symbols in `sizes`.
pub fn run_binding(graph: &Graph, inputs: &[Tensor], sizes: &mut Sizes) -> Result<Vec<Tensor>> {
    ensure!(inputs.len() == graph.inputs().len(), Input, "the number of inputs is wrong");
    sizes.retain(|symbol, _| !graph.extents().run_time().contains(symbol));
    graph.extents().entry_guards().try_for_each(|guard| guard.check(sizes, None))?;
    let mut given = HashMap::new();
    for ((name, value), tensor) in graph.inputs().iter().zip(inputs) {
        let ty = &graph[*value].ty;
        let fits = ty.dtype == tensor.dtype() && shape_of(ty, sizes)? == tensor.shape();
        ensure!(fits, Input, "input {name} must be {ty}, not {}", tensor.ty());
        given.insert(*value, tensor.clone());
    }
    let outputs: Vec<_> = graph.outputs().iter().map(|&(_, value)| value).collect();
    run_from_binding(graph, given, &outputs, sizes)
}

/// Checks that no tensor of a graph is beyond its memory limit. The interpreter makes every one,
/// even those that compiled code only looks at through strides.
pub fn check_memory(graph: &Graph, sizes: &Sizes) -> Result<()> {
    let types = graph.live_values().into_iter().map(|value| &graph[value].ty);
    let is_known = |ty: &&Type| !ty.shape.iter().any(|dim| graph.extents().is_run_time(dim));
    types.filter(is_known).try_for_each(|ty| check_size(ty, sizes, graph.limits().memory))
}

fn check_size(ty: &Type, sizes: &Sizes, limit: u64) -> Result<()> {
    let bytes = crate::byte_count(ty.dtype, &shape_of(ty, sizes)?)?;
    let fits = bytes as u64 <= limit;
    ensure!(fits, Limit, "{ty} needs {bytes} bytes of memory, and the limit is {limit}");
    Ok(())
}

/// Computes the `wanted` values of a graph, taking the `given` ones as they are. `sizes` has the
/// symbols that those involve.
pub fn run_from(
    graph: &Graph,
    given: HashMap<Value, Tensor>,
    wanted: &[Value],
    sizes: &Sizes,
) -> Result<Vec<Tensor>> {
    let mut sizes = sizes.clone();
    let unknown = graph.extents().run_time().iter().filter(|&symbol| !sizes.contains_key(symbol));
    // Constants need no symbol, nor any input to define one from.
    if wanted.iter().all(|&value| graph[value].is_constant) {
        sizes.extend(Vec::from_iter(unknown.map(|symbol| (symbol.clone(), 0))));
    }
    run_from_binding(graph, given, wanted, &mut sizes)
}

/// As [`run_from`], and sets the run-time symbols that `sizes` lacks.
pub fn run_from_binding(
    graph: &Graph,
    mut given: HashMap<Value, Tensor>,
    wanted: &[Value],
    sizes: &mut Sizes,
) -> Result<Vec<Tensor>> {
    // The results of a loop or a branch come from running it.
    given.retain(|&value, _| graph.control(value).is_none());
    let is_undefined = |&x: &Value| graph[x].op.binds().iter().any(|s| !sizes.contains_key(s));
    let roots = Vec::from_iter(graph.binders().filter(is_undefined).chain(wanted.iter().copied()));
    let mut order = graph.ancestors(roots, |value| given.contains_key(&value));
    order.retain(|value| !given.contains_key(value));
    let mut last_user: HashMap<_, _> = (order.iter())
        .flat_map(|&user| graph[user].operands.iter().map(move |&operand| (operand, user)))
        .collect();
    wanted.iter().for_each(|value| _ = last_user.remove(value));

    let mut results = HashMap::<Value, Vec<Tensor>>::new();
    for value in order {
        check_cancelled()?;
        let node = &graph[value];
        let operands: Vec<_> = node.operands.iter().map(|operand| &given[operand]).collect();
        let result = match &node.op {
            Op::Bind(symbol) => {
                bind(symbol, operands[0].to_integers()?[0], sizes).map(|()| operands[0].clone())
            }
            Op::Control(control) => {
                let body = |at: usize, inputs: Vec<_>, sizes: &mut _| {
                    run_binding(&control.bodies[at], &inputs, sizes)
                };
                run_control(control, &operands, sizes, body).map(|(own, all)| {
                    results.insert(value, all);
                    own
                })
            }
            &Op::Result(position, _) => Ok(results[&node.operands[0]][position].clone()),
            op => check_size(&node.ty, sizes, graph.limits().memory)
                .and_then(|()| evaluate(op, &operands, &node.ty, sizes)),
        };
        let has_body = graph.control(value).is_some();
        let result = result.map_err(|error| error.at_node(&node.label, has_body))?;
        check_guards_after(node, graph, sizes)?;
        for operand in node.operands.iter().filter(|&x| last_user.get(x) == Some(&value)) {
            given.remove(operand);
            results.remove(operand);
        }
        given.insert(value, result);
    }
    Ok(wanted.iter().map(|value| given[value].clone()).collect())
}

/// Defines a run-time symbol.
pub fn bind(symbol: &Symbol, size: i64, sizes: &mut Sizes) -> Result<()> {
    if size < 0 {
        let error = error!(Input, "the data makes {} negative: {size}", Name(symbol));
        return Err(error.mispredicts(Some(symbol.clone())));
    }
    sizes.insert(symbol.clone(), size);
    Ok(())
}

/// Checks the guards whose last unknown symbol `node` has just defined.
pub fn check_guards_after(node: &Node, graph: &Graph, sizes: &Sizes) -> Result<()> {
    let Some(site) = node.op.binds().last() else { return Ok(()) };
    let is_due = |dim: &crate::Dim| {
        dim.mentions(&|symbol| node.op.binds().contains(symbol))
            && !dim.mentions(&|symbol| !sizes.contains_key(symbol))
    };
    let mut due = graph.extents().guards().iter().filter(|guard| is_due(guard.dim()));
    due.try_for_each(|guard| guard.check(sizes, Some(site)))
}

fn shape_of(ty: &Type, sizes: &Sizes) -> Result<Vec<usize>> {
    ty.shape_at(sizes).ok_or_else(|| error!(Limit, "a tensor of type {ty} is too large"))
}

/// Applies one op to operands that suit it, giving a result of type `ty`.
pub fn evaluate(op: &Op, operands: &[&Tensor], ty: &Type, sizes: &Sizes) -> Result<Tensor> {
    let shape = &shape_of(ty, sizes)?;
    let size =
        |dim: &crate::Dim| dim.evaluate(sizes).ok_or_else(|| error!(Limit, "{dim} overflows"));
    if shape.contains(&0) {
        return Tensor::zeros(ty.dtype, shape);
    }
    let evaluated = |window: &crate::Window| -> Result<_> {
        let mut window = window.clone();
        for (before, _) in &mut window.padding {
            *before = size(before)?.into();
        }
        Ok(window)
    };
    match op {
        Op::Input(..) | Op::Bind(_) | Op::Control(_) | Op::Result(..) => {
            bail!(Internal, "{} has no value outside a run", op.name())
        }
        Op::Constant(constant) => constant.load(),
        Op::Iota(_) => Tensor::from_integers(DType::I64, shape, 0..),
        Op::Extents(dims) => {
            Tensor::from_slice(shape, &dims.iter().map(size).collect::<Result<Vec<_>>>()?)
        }
        &Op::Map(function, dtype) => scalar::map(function, dtype, operands, shape),
        Op::Reduce { reduction, axes } => reduce::reduce(*reduction, axes, operands[0], shape),
        &Op::Scan { reduction, axis } => reduce::scan(reduction, axis, operands[0]),
        &Op::Sort { axis, descending, .. } => {
            let order = reduce::sort(axis, descending, operands[0])?;
            movement::slice(&order, &vec![(0, 1); shape.len()], shape)
        }
        Op::MatMul => contraction::matmul(operands, ty.dtype, shape),
        Op::Conv { window, groups } => {
            contraction::conv(&evaluated(window)?, *groups, operands, ty.dtype, shape)
        }
        Op::Pool { reduction, kernel, window } => {
            contraction::pool(*reduction, kernel, &evaluated(window)?, operands[0], shape)
        }
        Op::Reshape(_) => operands[0].reshaped(shape),
        Op::Transpose(permutation) => movement::transpose(operands[0], permutation),
        Op::Broadcast(_) => movement::broadcast(operands[0], shape),
        Op::Slice(spans) => {
            let spans = spans.iter().map(|span| Ok((size(&span.start)?, span.step)));
            movement::slice(operands[0], &spans.collect::<Result<Vec<_>>>()?, shape)
        }
        Op::Pad(widths) => {
            let starts = widths.iter().map(|(before, _)| size(before));
            movement::pad(operands[0], operands[1], &starts.collect::<Result<Vec<_>>>()?, shape)
        }
        &Op::Concat { axis } => movement::concat(operands, axis, shape),
        &Op::Gather { axis } => movement::gather(operands[0], operands[1], axis, shape),
        &Op::Scatter { combine } => {
            movement::scatter(combine, operands[0], operands[1], operands[2])
        }
        Op::Append => {
            check_cached(operands[1].bytes(), operands[1].dtype(), ty.dtype)?;
            composite(op, operands)
        }
        Op::Suppress => reduce::suppress(operands[0], operands[1]),
        &Op::NonMaxSuppression { centered, .. } => {
            boxes::non_max_suppression(centered, operands, shape)
        }
        &Op::RoiAlign(attributes) => boxes::roi_align(attributes, operands, shape),
        &Op::Fft { inverse, .. } => fourier::fft(inverse, operands[0], shape),
        Op::Norm(_)
        | Op::Row(_)
        | Op::Attention(_)
        | Op::RangeEnd(_)
        | Op::RowScale(_)
        | Op::QuantizeRows(..)
        | Op::QuantizedMatMul(_) => composite(&op.at(sizes), operands),
    }
}

/// Fails if `rows`, which a cache of type `wanted` is to hold as `held`, have overflowed that.
pub fn check_cached(rows: &[u8], held: DType, wanted: DType) -> Result<()> {
    let is_infinite = |bits: &[u8; 2]| half::f16::from_ne_bytes(*bits).is_infinite();
    let may_overflow = held == DType::F16 && wanted != held;
    // Without a branch in it, the loop is vectorised.
    let has_overflowed = || rows.as_chunks().0.iter().fold(false, |any, x| any | is_infinite(x));
    crate::ensure!(
        !(may_overflow && has_overflowed()),
        Input,
        "a key or value is beyond the range of f16, so this model needs an exact KV cache"
    );
    Ok(())
}

fn composite(op: &Op, operands: &[&Tensor]) -> Result<Tensor> {
    let limits = Limits { rank: usize::MAX, ..Limits::default() };
    let mut builder = Builder::new(Extents::default(), limits);
    let constants = operands.iter().map(|&operand| builder.constant(operand.clone()));
    let constants = constants.collect::<Result<Vec<_>>>()?;
    let result = decompose(&mut builder, op, &constants)?;
    Ok(run_from(builder.graph(), HashMap::new(), &[result], &Sizes::new())?.remove(0))
}
