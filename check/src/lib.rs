//! Holds a compiled graph to the interpreter, for `graphc check` and for the tests.
//!
//! One flipped rounding spreads through a quantised network, so two correct results can be far
//! apart. Each pass and each step is therefore judged on the inputs that it really received, within
//! a bound on what rounding can do to that piece alone.

#![cfg_attr(not(test), forbid(unsafe_code))]

mod attention;
mod control;
mod estimate;
mod maps;
mod passes;
mod reductions;
mod sensitivity;
mod trace;

use std::collections::HashMap;

use graphc_driver::{Artifact, Provenance};
use graphc_ir::{Graph, Name, Result, Sizes, Tensor, Value, bail, ensure, interpret};
use graphc_passes::{PASSES, Settings};
use graphc_plan::{HostWork, Work};
use graphc_runtime::{Executable, Snapshot};
use itertools::Itertools;

use self::estimate::{ANYTHING, Estimate, distance};
pub use self::sensitivity::Sensitivity;
use self::trace::Trace;

/// What a check that found no fault has looked at.
#[derive(Debug, Default)]
pub struct Report {
    /// The passes that were judged, over all segments of the model.
    pub passes: usize,
    /// The steps that were judged.
    pub steps: usize,
    /// The elements that those steps left in memory.
    pub elements: usize,
    /// Those of them that no bound holds for, as after a division by nearly 0.
    pub unbounded: usize,
    /// What rounding errors can do to each output, by name.
    pub sensitivities: Vec<(String, Sensitivity)>,
}

impl Report {
    /// Fails with the first output that is further from its reference than rounding explains.
    pub fn judge(&self, deviations: &[Deviation]) -> Result<()> {
        for ((name, sensitivity), deviation) in self.sensitivities.iter().zip(deviations) {
            ensure!(
                deviation.worst <= sensitivity.tolerance(),
                Internal,
                "output {} is off by {:.1e} of its absmax, though each step is within its bound; \
                 the model may magnify rounding errors",
                Name(name),
                deviation.worst
            );
        }
        Ok(())
    }
}

/// How far an output is from what the model, as it is written, gives on the interpreter.
#[derive(Clone, Copy, Debug)]
pub struct Deviation {
    /// The greatest difference, over the greatest magnitude. It is infinite if the shapes differ,
    /// or the places of NaN and infinity.
    pub worst: f64,
    /// The norm of the finite differences, over the norm of the output.
    pub typical: f64,
}

/// How far `actual` is from `expected`.
pub fn deviation(expected: &Tensor, actual: &Tensor) -> Result<Deviation> {
    if expected.ty() != actual.ty() {
        return Ok(Deviation { worst: f64::INFINITY, typical: f64::INFINITY });
    }
    let (mut absmax, mut worst, mut squares, mut errors) = (0.0_f64, 0.0_f64, 0.0, 0.0);
    for (expected, actual) in expected.to_floats()?.into_iter().zip(actual.to_floats()?) {
        let error = distance(expected, actual);
        worst = worst.max(if error == ANYTHING { f64::INFINITY } else { error });
        if expected.is_finite() && actual.is_finite() {
            absmax = absmax.max(expected.abs());
            (squares, errors) = (squares + expected * expected, errors + error * error);
        }
    }
    let share = |part: f64, whole: f64| if part == 0.0 { 0.0 } else { part / whole };
    Ok(Deviation { worst: share(worst, absmax), typical: share(errors, squares).sqrt() })
}

/// Is shown each segment and step of a run, and fails at the first whose result is wrong.
pub struct Judge<'a> {
    settings: &'a Settings,
    /// The current segment, with each value that a step has left in memory pinned.
    trace: Option<Trace>,
    /// What earlier segments computed, by name.
    earlier: HashMap<String, Sensitivity>,
    /// That of the shapes and branches which they decided, and which every output rests on.
    of_conditions: Sensitivity,
    report: Report,
}

impl<'a> Judge<'a> {
    /// A judge of what is compiled under `settings`.
    pub fn new(settings: &'a Settings) -> Self {
        let (earlier, of_conditions, report) = Default::default();
        Self { settings, trace: None, earlier, of_conditions, report }
    }

    /// Judges the passes of a segment that is about to run.
    pub fn segment(
        &mut self,
        artifact: &Artifact,
        is_last: bool,
        inputs: Vec<Tensor>,
        sizes: &Sizes,
    ) -> Result<()> {
        let Provenance { imported, optimised: graph, .. } = &artifact.provenance;
        interpret::check_memory(imported, sizes)?;
        passes::judge(imported, PASSES, self.settings, (&inputs, sizes), &mut self.report)?;

        let own = sensitivity::of_outputs(imported, &self.earlier);
        let names = artifact.outputs.iter().map(|(name, _)| name.clone());
        if is_last {
            self.report.sensitivities =
                names.zip(own.iter().map(|own| own.or(self.of_conditions))).collect();
        } else {
            self.of_conditions = self.of_conditions.or(own[0]);
            self.earlier.extend(names.zip(own));
        }
        self.trace = Some(Trace::of_run(graph, inputs.into_iter().map(Estimate::from), sizes));
        Ok(())
    }

    /// Judges a step that has just ended.
    pub fn step(
        &mut self,
        executable: &Executable,
        index: usize,
        snapshot: &Snapshot,
    ) -> Result<()> {
        let Some(trace) = &mut self.trace else { bail!(Internal, "no segment has begun") };
        judge_step(trace, (executable, index, snapshot), &mut self.report)
    }

    /// Judges the outputs of the last segment, in its order.
    pub fn finish<'t>(mut self, outputs: impl IntoIterator<Item = &'t Tensor>) -> Result<Report> {
        let Some(trace) = &mut self.trace else { bail!(Internal, "no segment has begun") };
        trace.judge_outputs(outputs).map(|()| self.report)
    }
}

fn judge_step(
    trace: &mut Trace,
    (executable, index, snapshot): (&Executable, usize, &Snapshot),
    report: &mut Report,
) -> Result<()> {
    let (plan, step) = (executable.plan(), &executable.plan().steps[index]);
    let nest = &step.nest;
    trace.sizes.extend(plan.binds(step).iter().map(|own| (own.clone(), snapshot.sizes()[own])));
    if let Work::Host(HostWork::Control(position)) = nest.work {
        control::judge_bodies(trace, step.nodes[0], &executable.controls()[position], report)
            .map_err(|error| error.within(format!("step {index}")))?;
    }
    trace.narrows_attention =
        matches!(&nest.work, Work::Attention(work) if work.kernels.narrow.is_some());
    let results = executable.results(index, snapshot)?;
    for (value, actual) in results.into_iter().sorted_by_key(|&(value, _)| value) {
        let expected = trace.estimate(value)?;
        if let Some(difference) = expected.difference(&actual.clone().into())? {
            bail!(
                Internal,
                "step {index} ({}, by {}) gets {} wrong: {difference}",
                nest.summary(),
                nest.kernels().into_iter().unique().join(", "),
                describe(&trace.graph, value)
            );
        }
        report.elements += actual.elements();
        report.unbounded += expected.unbounded();
        trace.pin(value, actual);
    }
    report.steps += 1;
    Ok(())
}

fn describe(graph: &Graph, value: Value) -> String {
    let node = &graph[value];
    let label = node.label.iter().map(|label| format!(" of {label:?}")).join("");
    format!("the {} {}{label}", node.ty, node.op.name())
}

#[cfg(test)]
mod tests;
