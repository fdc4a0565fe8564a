//! Constant weights as inputs of a pack kernel.

use graphc_ir::{DType, Dim, Function, Graph, Op, Recipe, Result, Value};
use graphc_passes::{Context, QuantizedWeights};
use graphc_plan::machine::{Encoding, Packing, Routine};
use graphc_plan::{Matrices, Packed, View};

use crate::bufferise::{as_matrices, seen_as};

/// How to pack the constant right operand of `gemm`.
pub(super) fn packed(
    graph: &Graph,
    gemm: Value,
    quantized: Option<QuantizedWeights>,
    packing: Packing,
    context: &Context,
) -> Result<Packed> {
    let (node, w) = (&graph[gemm], graph[gemm].operands[1]);
    let (sources, group) = match quantized {
        Some(QuantizedWeights { q, scale, zero, groups, group }) => {
            let (n, as_typed) = (&graph.shape(w)[1], |_, _| false);
            let per_group = |x| {
                matrices(graph, x, as_typed, |view| {
                    let repeated = view.broadcast(&[groups.clone(), Dim::ONE, n.clone()]);
                    repeated.reshaped(&[groups.clone(), n.clone()])
                })
            };
            let q = matrices(graph, q, as_typed, |view| view.reshaped(graph.shape(w)));
            (vec![q, per_group(scale), per_group(zero)], group)
        }
        None => {
            let rounds = (graph[w].ty.dtype, packing.encoding) == (DType::BF16, Encoding::BF16);
            let converts = |from: DType, to| match to {
                DType::F32 => from.is_half(),
                DType::BF16 => rounds && matches!(from, DType::F16 | DType::F32),
                _ => false,
            };
            (vec![matrices(graph, w, converts, |view| as_matrices(&node.op, view))], 1)
        }
    };
    let from = sources[0].recipe.ty().dtype;
    let kernel = context.settings.target.kernel(Routine::Pack { packing, from })?;
    Ok(Packed { kernel, packing, sources, group })
}

/// A constant seen through `arrange`. Views on it become strides, and so are never evaluated; nor
/// are the casts, from one type to another, that the pack kernel `converts` by itself.
fn matrices(
    graph: &Graph,
    value: Value,
    converts: impl Fn(DType, DType) -> bool,
    arrange: impl Fn(&View) -> Option<View>,
) -> Matrices {
    let is_transparent = |x: Value| match graph[x].op {
        Op::Map(Function::Cast, to) => converts(graph[graph[x].operands[0]].ty.dtype, to),
        ref op => op.is_view(),
    };
    let chain = graph.ancestors([value], |x| !is_transparent(x));
    let from = |base: usize| {
        let dense = View::dense(0, graph[chain[base]].ty.dtype, graph.shape(chain[base]));
        let mut views = chain[base + 1..].iter().filter(|&&x| graph[x].op.is_view());
        let view = views.try_fold(dense, |view, &x| seen_as(graph, x, &view))?;
        let View { offset, axes, .. } = arrange(&view)?;
        Some(Matrices { recipe: Recipe::of(graph, chain[base]), offset, axes })
    };
    from(0).or_else(|| from(chain.len() - 1)).expect("dense views take any shape")
}
