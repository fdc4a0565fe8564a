//! Constant weights as inputs of a pack kernel.

use graphc_ir::{DType, Function, Graph, Op, Recipe, Result, Value};
use graphc_passes::Context;
use graphc_plan::machine::{Encoding, Groups, Packing, Routine, ZeroType};
use graphc_plan::{Matrices, Packed, View};

use crate::bufferise::{as_matrices, seen_as};

/// How to pack the constant right operand of `gemm`.
pub(super) fn packed(
    graph: &Graph,
    gemm: Value,
    groups: Groups,
    packing: Packing,
    context: &Context,
) -> Result<Packed> {
    let (node, w) = (&graph[gemm], graph[gemm].operands[1]);
    let sources: Vec<_> = match node.operands[..] {
        [_, codes, scales, zeros] if packing.encoding.is_scaled() => {
            let ([k, n], as_typed) = ([0, 1].map(|axis| &graph.shape(w)[axis]), |_, _| false);
            let shape = [k.div_floor(groups.size.into()), n.clone()];
            let per_group = |x| {
                let Matrices { recipe, offset, axes } =
                    matrices(graph, x, as_typed, |view| Some(view.broadcast(&shape)));
                Matrices { recipe: recipe.cast(DType::F32), offset, axes }
            };
            let codes = matrices(graph, codes, as_typed, |view| Some(view.clone()));
            let zeros = (groups.zeros != ZeroType::Uniform).then(|| per_group(zeros));
            [codes, per_group(scales)].into_iter().chain(zeros).collect()
        }
        _ => {
            let rounds = (graph[w].ty.dtype, packing.encoding) == (DType::BF16, Encoding::BF16);
            let converts = |from: DType, to| match to {
                DType::F32 => from.is_half(),
                DType::BF16 => rounds && matches!(from, DType::F16 | DType::F32),
                _ => false,
            };
            vec![matrices(graph, w, converts, |view| as_matrices(&node.op, view))]
        }
    };
    let from = sources[0].recipe.ty().dtype;
    let kernel = context.settings.target.kernel(Routine::Pack { packing, from })?;
    Ok(Packed { kernel, packing, sources, groups })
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
