//! Scheduling: the order of each step's loops, the size of its blocks, and its temporaries.

mod gemm;
mod program;
mod rows;

use graphc_heuristics::effort;
use graphc_heuristics::tuning::gemm::attention_tiles;
use graphc_ir::{Dim, Extents, Graph, Node, Op, Result};
use graphc_passes::{Context, GemmSelector};
use graphc_plan::{AttentionLoop, Cost, Nest, RowLoop, Step, Work};

use self::program::{Ends, assemble};
use crate::bufferise::{Loops, StepBuilder, Unscheduled};

/// The steps, each for one thread.
pub(crate) fn schedule(
    graph: &Graph,
    extents: &Extents,
    steps: Vec<Unscheduled>,
    formats: &GemmSelector,
    context: &mut Context,
) -> Result<Vec<Step>> {
    let step = |Unscheduled { label, mut parts, loops }| {
        let (work, cost) = work(graph, extents, &mut parts, loops, formats, context)?;
        let StepBuilder { operands, addresses, nodes, results, .. } = parts;
        let nest = Nest { operands, work };
        Ok(Step { nest, addresses, cost, threads_from: i64::MAX, nodes, results, label })
    };
    steps.into_iter().map(step).collect()
}

fn work(
    graph: &Graph,
    extents: &Extents,
    step: &mut StepBuilder,
    loops: Loops,
    formats: &GemmSelector,
    context: &mut Context,
) -> Result<(Work, Cost)> {
    let (target, threads) = (&context.settings.target, context.settings.threads);
    let row_loop = |step: &mut StepBuilder, block: &dyn Fn(&StepBuilder, &_) -> _| {
        let (program, _) = assemble(graph, step, Ends::default(), target)?;
        let extents: Vec<_> = step.operands[0].axes.iter().map(|it| it.extent.clone()).collect();
        let effort = extents.iter().product::<Dim>() * effort::per_element(&program);
        let rows = RowLoop { extents, block: block(step, &program), program };
        Ok((Work::Rows(rows), Cost { arithmetic: None, effort }))
    };
    match loops {
        Loops::Rows { whole, keeps_columns } => {
            if keeps_columns && !whole {
                rows::join_pixels(&mut step.operands, extents);
            }
            rows::arrange(&mut step.operands, keeps_columns, extents);
            rows::reduce_across(graph, step, target);
            row_loop(step, &|step, program| {
                rows::block(&step.operands, program, whole, extents, threads)
            })
        }
        Loops::Scatter => row_loop(step, &|step, program| {
            rows::block(&step.operands, program, false, extents, threads)
        }),
        Loops::Pack { nr } => row_loop(step, &|_, _| [None, Some(nr)]),
        Loops::Gemm(bound) => gemm::schedule(graph, extents, step, *bound, formats, context),
        Loops::Attention { node, are_rows_heads, is_split, spans, kernels } => {
            let Node { op: Op::Attention(attributes), operands, .. } = &graph[node] else {
                unreachable!("it is attention")
            };
            let ends = Ends { given: None, wanted: operands.get(3).copied() };
            let (program, mask) = assemble(graph, step, ends, target)?;
            let ([batch @ .., queries, _], keys) = (graph.shape(node), &step.domain[3]) else {
                unreachable!("it has four axes")
            };
            let widths = &graph.shape(operands[1])[3] + &graph.shape(operands[2])[3];
            let tiles = attention_tiles(4 * extents.size_hint(&(keys * &widths)), target.caches);
            let (microkernel, kernels) = (kernels.microkernel.gemm(), *kernels);
            let per_score = effort::SCORE + effort::per_element(&program);
            let cost = effort::of_gemm(microkernel, batch, [queries, &widths, keys], per_score);
            let block_rows = tiles * microkernel.mr;
            let attributes = attributes.clone();
            let attention = AttentionLoop {
                attributes,
                block_rows,
                are_rows_heads,
                is_split,
                spans,
                kernels,
                mask,
                program,
            };
            Ok((Work::Attention(Box::new(attention)), cost))
        }
        Loops::Iota(first) => {
            let effort = &step.operands[0].axes[0].extent * Cost::PER_CYCLE;
            Ok((Work::Iota(first), Cost { arithmetic: None, effort }))
        }
        Loops::Host(work) => Ok((Work::Host(work), Cost::default())),
    }
}
