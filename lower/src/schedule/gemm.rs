//! The loops of a GEMM, and how it is cut to fit the caches and to suit the threads.

use graphc_heuristics::tuning::gemm::{
    KC, KC_MULTIPLE, MC, PLENTY_OF_PANELS, WEIGHTS_PER_MOVED, prefetch_window,
};
use graphc_heuristics::{Question, Topic, effort};
use graphc_ir::{Dim, Extents, Graph, Result, Value};
use graphc_passes::{Context, GemmSelector};
use graphc_plan::machine::{CACHE_LINE, Microkernel};
use graphc_plan::{Cost, Epilogue, GemmLoop, Operand, Work, coalesce};
use itertools::Itertools;

use super::program::{Ends, assemble};
use crate::bufferise::{BoundCall, BoundGemm, StepBuilder};
use crate::select::{gemm_extents, gemm_features};

pub(super) fn schedule(
    graph: &Graph,
    extents: &Extents,
    step: &mut StepBuilder,
    BoundGemm { root, microkernel, widening, groups, predicate, epilogue, stored }: BoundGemm,
    formats: &GemmSelector,
    context: &mut Context,
) -> Result<(Work, Cost)> {
    let (batch, m) = arrange(&mut step.operands, &epilogue);
    let results = extents.size_hint(&step.domain.iter().product());
    if results > context.settings.target.caches.l2 / size_of::<f32>() {
        map_in_place(graph, step, stored);
    }
    let ends = Ends { given: Some(stored), wanted: None };
    let (program, output) = assemble(graph, step, ends, &context.settings.target)?;
    let ([_, k, n], main) = (gemm_extents(graph, root), microkernel.gemm());
    let hints = [&m, &k, &n].map(|dim| extents.size_hint(dim));

    let are_blocks_outermost = shares_lines(&step.operands[GemmLoop::ACTIVATIONS], batch.len());
    let mut blockings = blockings(hints, main);
    blockings.retain(|&(mc, _)| !are_blocks_outermost || mc == MC[0]);
    let names = blockings.iter().map(|&(mc, kc)| match kc {
        Some(kc) => format!("{mc}x{kc}"),
        None => format!("{mc}xall"),
    });
    let question = Question::new(Topic::GemmBlocking, gemm_features(hints, main, context), names);
    let (mc, kc) = blockings[context.ask(&graph[root].label, question)];
    // The KC blocks of a segment of K are about equally long, and split no quantisation group.
    let segment = match main.row_format() {
        Some(_) => k.clone(),
        None => {
            step.operands[GemmLoop::ACTIVATIONS].axes.last().expect("it has a K").extent.clone()
        }
    };
    let length = extents.size_hint(&segment).max(1);
    let multiple = KC_MULTIPLE.next_multiple_of(main.packing.interleave.max(groups.size as usize));
    let kc = kc.map(|kc| length.div_ceil(length.div_ceil(kc)).next_multiple_of(multiple));

    let matrices = extents.size_hint(&batch.iter().product());
    let ways = ways_along_m(matrices, hints, main, context.settings.threads);
    let cost = match predicate {
        // A predicated GEMM usually skips its rows, and only reads the predicate.
        Some(_) => {
            Cost { arithmetic: None, effort: batch.iter().product::<Dim>() * &m * Cost::PER_CYCLE }
        }
        None => effort::of_gemm(main, &batch, [&m, &k, &n], effort::per_element(&program)),
    };
    let weight_bytes = hints[1].saturating_mul(hints[2]) / 8 * main.packing.encoding.bits();
    let gemm = GemmLoop {
        prefetch_window: formats
            .streams(root)
            .then(|| prefetch_window(weight_bytes, context.settings.threads)),
        m_blocks: m.div_ceil((mc * ways) as i64) * ways,
        are_blocks_outermost,
        batch,
        m,
        k: segment,
        n,
        microkernel,
        widening,
        groups,
        mc,
        kc,
        predicate,
        epilogue,
        output: output.expect("a value was given"),
        program,
    };
    Ok((Work::Gemm(Box::new(gemm)), cost))
}

/// If all that follows the microkernel is a function of what it has `stored`, has it store where that
/// function's result goes. It prefetches that memory, which the function would wait for.
fn map_in_place(graph: &Graph, step: &mut StepBuilder, stored: Value) {
    if let [BoundCall { instruction, .. }] = &step.calls[..]
        && instruction.routine.is_elementwise()
        && instruction.values_read().eq([stored])
        && let Some(result) = instruction.result().filter(|&it| graph[it].ty == graph[stored].ty)
        && let Some(&operand) = step.bound.get(&result)
    {
        step.bound.entry(stored).or_insert(operand);
    }
}

/// Whether the matrices of a batch share cache lines, as those of a conv's narrow groups do.
fn shares_lines(activations: &Operand, batch_axes: usize) -> bool {
    let stride = activations.axes[..batch_axes].last().and_then(|axis| axis.stride.as_usize());
    stride.is_some_and(|stride| (1..=CACHE_LINE).contains(&(stride * activations.dtype.size())))
}

/// The candidates for MC and KC. Blocks larger than the matrix all act alike, so only one is
/// listed.
fn blockings([m, k, _]: [usize; 3], microkernel: Microkernel) -> Vec<(usize, Option<usize>)> {
    let mcs = MC.into_iter().take_while_inclusive(|&mc| mc < m);
    let cuts = |&kc: &usize| kc < k && microkernel.row_format().is_none();
    let kcs = [None].into_iter().chain(KC.into_iter().filter(cuts).map(Some));
    mcs.cartesian_product(kcs).collect()
}

/// How many ways M is split among threads. A thread that keeps its rows from step to step takes none
/// from another core's cache, but reads all the weights.
fn ways_along_m(
    matrices: usize,
    [m, k, n]: [usize; 3],
    microkernel: Microkernel,
    threads: usize,
) -> usize {
    let (mr, nr) = (microkernel.mr, microkernel.packing.nr);
    let panels = matrices.saturating_mul(n.div_ceil(nr));
    let shares_evenly = n.is_multiple_of(nr * threads) || panels >= PLENTY_OF_PANELS * threads;
    let has_few_rows = m < 2 * mr * threads && panels >= threads;
    let moved = m.saturating_mul(k.saturating_add(n)).saturating_mul(WEIGHTS_PER_MOVED);
    let has_many_weights = if matrices == 1 { k.saturating_mul(n) > moved } else { n >= m };
    if has_few_rows || (shares_evenly && has_many_weights) { 1 } else { threads }
}

/// Joins the innermost loops that share their weights into M. Returns the batch loops and M.
///
/// Only the activations, which are read through a pointer per row, may be uneven along M.
fn arrange(operands: &mut [Operand], epilogue: &Epilogue) -> (Vec<Dim>, Dim) {
    let (activations, panels) = (GemmLoop::ACTIVATIONS, GemmLoop::PANELS);
    let loops = operands[activations].axes.len() - 1;
    // Groups with no K share their weights, but not what the epilogue reads once for all rows.
    let per_column =
        [epilogue.column_sums, epilogue.column_zero, epilogue.column_scale, epilogue.bias];
    let are_rows = |from: &usize| {
        let outer = |x: usize| &operands[x].axes[*from..loops - 1];
        let is_shared = |x| outer(x).iter().all(|axis| axis.stride == 0 || axis.extent == 1);
        operands[panels].axes[*from..loops].iter().all(|axis| axis.stride == 0)
            && per_column.into_iter().flatten().all(is_shared)
            && operands[panels..].iter().all(|x| coalesce(&[&x.axes[*from..loops]])[0].len() == 1)
    };
    let first = (0..loops).find(are_rows).expect("the innermost loop always qualifies");
    let batch = coalesce(&operands.iter().map(|x| &x.axes[..first]).collect_vec());
    let extents = batch[0].iter().map(|axis| axis.extent.clone()).collect();
    let m = operands[activations].axes[first..loops].iter().map(|axis| &axis.extent).product();
    for (operand, batch) in operands.iter_mut().zip(batch) {
        let rows = coalesce(&[&operand.axes[first..loops]]).remove(0);
        operand.axes = [batch, rows, vec![operand.axes[loops].clone()]].concat();
    }
    (extents, m)
}
