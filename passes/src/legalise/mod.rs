//! `legalise`: rewrites ops into the forms that the target has kernels for.
//!
//! Afterwards rows lie along the last axis, windows have no padding, and the operands of a matmul
//! or conv have the types that a microkernel takes.

mod gemm;
mod operands;
mod quantized;
mod rows;

use graphc_ir::{
    Builder, DType, Dim, Function, Graph, Op, Reduction, Result, Tensor, Value, Window, decompose,
};

pub(crate) use self::quantized::expand_unpackable;
use crate::Context;

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let graph = &expand_unpackable(graph, context)?;
    let mut gemms = gemm::GemmLegaliser::new(graph, context.settings);
    graph.rebuild(|b, value, replaced| {
        let node = &graph[value];
        let operands = replaced.of(&node.operands);
        match &node.op {
            Op::MatMul | Op::QuantizedMatMul(_) | Op::Conv { .. } => {
                gemms.legalise(b, value, &operands)
            }
            Op::Map(Function::Cast, DType::F32)
                if let Some(floats) = gemms.as_floats(operands[0]) =>
            {
                Ok(floats)
            }
            Op::Reduce { reduction, axes } => rows::reduce(b, *reduction, axes, operands[0]),
            // Only those that `kv-cache` has made have pages.
            Op::Append if !context.has_pages || context.is_in_body => {
                decompose(b, &node.op, &operands)
            }
            &Op::RangeEnd(reduction) => {
                let axes = Vec::from_iter(0..b.rank(operands[0]));
                let end = rows::reduce(b, reduction, &axes, operands[0])?;
                b.reshape(end, &[])
            }
            &Op::Scan { reduction, axis } => {
                rows::along(b, operands[0], axis, |axis| Op::Scan { reduction, axis })
            }
            &Op::Sort { axis, descending, ref count } => {
                let sort = |axis| Op::Sort { axis, descending, count: count.clone() };
                rows::along(b, operands[0], axis, sort)
            }
            Op::Pool { reduction, kernel, window } => {
                let fill = b.constant(neutral(*reduction, node.ty.dtype)?)?;
                let (x, window) = without_padding(b, operands[0], window, fill)?;
                pool(b, x, *reduction, kernel, window)
            }
            op => b.add(op.clone(), &operands),
        }
    })
}

/// A pool without padding. It goes along one axis at a time, if that spares half of its taps.
fn pool(
    b: &mut Builder,
    x: Value,
    reduction: Reduction,
    kernel: &[usize],
    window: Window,
) -> Result<Value> {
    let taps = kernel.iter().fold(1_usize, |taps, &side| taps.saturating_mul(side));
    if window.strides.iter().any(|&stride| stride > 1) || taps / 2 < kernel.iter().sum() {
        return b.add(Op::Pool { reduction, kernel: kernel.to_vec(), window }, &[x]);
    }
    (0..kernel.len()).try_fold(x, |x, axis| {
        let mut line = vec![1; kernel.len()];
        line[axis] = kernel[axis];
        b.add(Op::Pool { reduction, kernel: line, window: window.clone() }, &[x])
    })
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
pub(crate) fn without_padding(
    b: &mut Builder,
    x: Value,
    window: &Window,
    fill: Value,
) -> Result<(Value, Window)> {
    let spatial = window.padding.iter().cloned();
    let none = [(Dim::ZERO, Dim::ZERO)];
    let padded =
        b.pad(x, none.iter().cloned().chain(spatial).chain(none.clone()).collect(), fill)?;
    Ok((padded, Window::unpadded(window.strides.clone(), window.dilations.clone())))
}
