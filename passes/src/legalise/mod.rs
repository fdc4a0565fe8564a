//! `legalise`: rewrites ops into the forms that the target has kernels for.
//!
//! Afterwards nothing computes in f16 or bf16 but casts and GEMM tiles, rows lie along the last
//! axis, windows have no padding, and a product's operands have the types that a tile takes.

mod factors;
mod product;
mod rows;

use graphc_ir::{
    Builder, DType, Dim, Function, Graph, Op, Reduction, Result, Tensor, Value, Window,
};

use crate::Context;

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let mut products = product::Products::new(graph, context.settings);
    let legal = graph.rebuild(|b, value, replaced| {
        let node = &graph[value];
        let operands = replaced.of(&node.operands);
        match &node.op {
            Op::MatMul | Op::Conv { .. } => products.legalise(b, value, &operands),
            Op::Map(Function::Cast, DType::F32)
                if let Some(floats) = products.as_floats(operands[0]) =>
            {
                Ok(floats)
            }
            op if computes(op) => in_single_precision(b, op, operands, node.ty.dtype),
            op => b.add(op.clone(), &operands),
        }
    })?;
    // Lowering counts every user of a value, so none may be dead.
    crate::dce::run(&legal, context)
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

fn computes(op: &Op) -> bool {
    match op {
        Op::Map(function, _) => !function.is_conversion(),
        Op::Scatter { combine } => combine.is_some(),
        _ => matches!(op, Op::Reduce { .. } | Op::Scan { .. } | Op::Sort { .. } | Op::Pool { .. }),
    }
}

fn in_single_precision(
    b: &mut Builder,
    op: &Op,
    mut operands: Vec<Value>,
    dtype: DType,
) -> Result<Value> {
    for operand in &mut operands {
        if is_half(b.dtype(*operand)) {
            *operand = b.cast(*operand, DType::F32)?;
        }
    }
    let x = operands[0];
    let result = match op {
        &Op::Map(function, _) => b.map(function, &operands)?,
        Op::Reduce { reduction, axes } => rows::reduce(b, *reduction, axes, x)?,
        &Op::Scan { reduction, axis } => {
            rows::along(b, x, axis, |axis| Op::Scan { reduction, axis })?
        }
        &Op::Sort { axis, descending, count } => {
            rows::along(b, x, axis, |axis| Op::Sort { axis, descending, count })?
        }
        Op::Pool { reduction, kernel, window } => {
            let fill = b.constant(neutral(*reduction, b.dtype(x))?)?;
            let (x, window) = without_padding(b, x, window, fill)?;
            b.add(Op::Pool { reduction: *reduction, kernel: kernel.clone(), window }, &[x])?
        }
        _ => b.add(op.clone(), &operands)?,
    };
    b.cast(result, dtype)
}

/// The padding that takes no part in a pool.
fn neutral(reduction: Reduction, dtype: DType) -> Result<Tensor> {
    Tensor::from_floats(
        dtype,
        &[],
        [if reduction == Reduction::Max { f64::NEG_INFINITY } else { 0.0 }],
    )
}

/// Moves a window's padding into an op of its own. The copy costs a few percent of a small conv,
/// and spares every kernel its borders.
fn without_padding(
    b: &mut Builder,
    x: Value,
    window: &Window,
    fill: Value,
) -> Result<(Value, Window)> {
    let spatial = window.padding.iter().map(|&(before, after)| (before.into(), after.into()));
    let none = [(Dim::ZERO, Dim::ZERO)];
    let padded =
        b.pad(x, none.iter().cloned().chain(spatial).chain(none.clone()).collect(), fill)?;
    Ok((padded, Window { padding: vec![(0, 0); window.padding.len()], ..window.clone() }))
}
