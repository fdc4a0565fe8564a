//! Parallelisation: from what size each step is spread over threads.

use graphc_heuristics::tuning::threads::FROM_CYCLES;
use graphc_heuristics::{Question, Topic};
use graphc_ir::{Dim, Extents};
use graphc_passes::Context;
use graphc_plan::{Cost, Step, Work};

pub(crate) fn parallelise(steps: Vec<Step>, extents: &Extents, context: &mut Context) -> Vec<Step> {
    let decide = |step| Step { threads_from: threads_from(&step, extents, context), ..step };
    steps.into_iter().map(decide).collect()
}

/// The heuristic judges only the hinted sizes. Other calls use threads from the usual effort, or
/// from wherever that judgement shows the line to be.
fn threads_from(step: &Step, extents: &Extents, context: &mut Context) -> i64 {
    let (Step { nest, cost, .. }, threads) = (step, context.settings.threads);
    let mut calls = nest.program().into_iter().flat_map(|program| &program.calls);
    let is_scatter =
        calls.any(|call| call.indexed.is_some_and(|by| nest.operands[by.operand].is_written));
    if threads == 1 || is_scatter || nest.work_items() == 1 {
        return i64::MAX;
    }
    let effort = extents.hint(&cost.effort);
    let [m, k, n] = outline(step, extents);
    let bits = cost.arithmetic.as_ref().map_or(0, |(_, dtype)| 8 * dtype.size() as i64);
    let features = [
        ("cycles", effort / Cost::PER_CYCLE),
        ("units", extents.hint(&nest.work_items())),
        ("threads", threads as i64),
        ("m", m),
        ("k", k),
        ("n", n),
        ("activation_bits", bits),
    ];
    let usual = FROM_CYCLES * Cost::PER_CYCLE;
    match context.ask(&step.label, Question::new(Topic::Threads, features, ["one", "all"])) {
        0 => usual.max(effort.saturating_add(1)),
        _ => usual.min(effort),
    }
}

/// The hinted M, K and N of a step. Only a GEMM has a K.
fn outline(Step { nest, cost, .. }: &Step, extents: &Extents) -> [i64; 3] {
    let hint = |dim: &Dim| extents.hint(dim).max(1);
    match (&nest.work, &cost.arithmetic) {
        (Work::Gemm(gemm), Some((operations, _))) => {
            let (m, n) = (hint(&(gemm.batch.iter().product::<Dim>() * &gemm.m)), hint(&gemm.n));
            [m, hint(operations) / 2 / m / n, n]
        }
        (Work::Rows(rows), _) => {
            let (columns, rows) = rows.extents.split_last().expect("they are arranged");
            [hint(&rows.iter().product()), 0, hint(columns)]
        }
        // As if each work item were a row whose elements take a cycle each.
        (Work::Gemm(_) | Work::Attention(_) | Work::Iota(_) | Work::Host(_), _) => {
            let items = hint(&nest.work_items());
            [items, 0, hint(&cost.effort) / Cost::PER_CYCLE / items]
        }
    }
}
