//! Holds a compiled model to the interpreter. It serves `graphc check` and the tests, and is not
//! public API.
//!
//! One flipped rounding spreads through a quantised network, so two correct results can be far
//! apart. Each pass and each step is therefore judged on the inputs that it really received, within
//! a bound on what rounding can do to that piece alone.

mod attention;
mod estimate;
mod maps;
mod passes;
mod sensitivity;
mod sums;
#[cfg(test)]
mod tests;
mod trace;

use std::collections::HashMap;

use graphc_ir::{
    Graph, Name, Op, Result, Sizes, Span, Tensor, Type, Value, bail, ensure, interpret,
};
use graphc_passes::PASSES;
use graphc_runtime::Snapshot;
use itertools::Itertools;

use self::estimate::{ANYTHING, distance};
pub use self::sensitivity::Sensitivity;
use self::trace::Trace;
use crate::session::{Compiled, Watcher};
use crate::{Options, Outputs, Precision, Session, TensorView};

/// What a check that found no fault has looked at.
#[derive(Debug, Default)]
pub struct Report {
    /// The passes that were judged, over all stages.
    pub passes: usize,
    /// The steps that were judged.
    pub steps: usize,
    /// The elements that those steps left in memory.
    pub elements: usize,
    /// Those of them that no bound holds for, as after a division by nearly 0.
    pub unbounded: usize,
    /// What rounding errors can do to each output.
    pub sensitivities: Vec<Sensitivity>,
    /// The results of the compiled model.
    pub outputs: Outputs,
}

impl Report {
    /// Fails with the first output that is further from its reference than rounding explains.
    pub fn judge(&self, deviations: &[Deviation]) -> Result<()> {
        for ((name, _), sensitivity, deviation) in
            itertools::izip!(self.outputs.iter(), &self.sensitivities, deviations)
        {
            ensure!(
                deviation.worst <= sensitivity.tolerance(),
                Internal,
                "output {} is off by {:.1e} of its peak, though each step is within its bound; \
                 the model may magnify rounding errors",
                Name(name),
                deviation.worst
            );
        }
        Ok(())
    }
}

/// Runs `session`, and fails with the first pass or step whose result is wrong.
///
/// If the session carries tensors, it runs through a state that starts with those of `inputs`.
pub fn check(session: &Session, inputs: &[(&str, TensorView)]) -> Result<Report> {
    let mut judge = Judge::new(session);
    let outputs = match session.carried().next() {
        None => session.run_watched(inputs, Some(&mut judge))?,
        Some(_) => run_through_state(session, inputs, &mut judge)?,
    };
    if let Some(trace) = &mut judge.trace {
        for ((name, value), (_, actual)) in
            trace.graph.outputs().to_vec().into_iter().zip(outputs.iter())
        {
            if let Some(difference) = trace.estimate(value)?.difference(&actual.0.clone().into())? {
                bail!(Internal, "output {name:?} is not what its steps computed: {difference}");
            }
        }
    }
    Ok(Report { outputs, ..judge.report })
}

/// One step of a state, with the carried outputs in their places among the others.
fn run_through_state(
    session: &Session,
    inputs: &[(&str, TensorView)],
    judge: &mut Judge,
) -> Result<Outputs> {
    let mut state = session.new_state();
    let is_carried = |&(name, _): &(&str, _)| session.carried().any(|(_, input)| input == name);
    let (carried, others): (Vec<_>, Vec<_>) = inputs.iter().copied().partition(is_carried);
    carried.into_iter().try_for_each(|(name, tensor)| state.set(name, tensor))?;
    let mut outputs = state.run_watched(&others, Some(judge))?;
    for (output, input) in session.carried() {
        outputs.0.extend(state.get(input)?.map(|tensor| (output.to_owned(), tensor)));
    }
    let ports = &session.0.model.0.ir.outputs;
    outputs.0.sort_by_cached_key(|(name, _)| ports.iter().position(|port| port.name == *name));
    Ok(outputs)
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

/// The deviation of each of `outputs`, which `session` gave for `inputs`.
pub fn end_to_end(
    session: &Session,
    inputs: &[(&str, TensorView)],
    outputs: &Outputs,
) -> Result<Vec<Deviation>> {
    let options = Options { quantization: None, ..session.0.options.clone() };
    let options = options.precision(Precision::Full).interpret(true).threads(1);
    let expected = Session::new(&session.0.model, &options)?.run(inputs)?;
    expected.iter().zip(outputs.iter()).map(|((_, a), (_, b))| deviation(&a.0, &b.0)).collect()
}

fn deviation(expected: &Tensor, actual: &Tensor) -> Result<Deviation> {
    if expected.ty() != actual.ty() {
        return Ok(Deviation { worst: f64::INFINITY, typical: f64::INFINITY });
    }
    let (mut peak, mut worst, mut squares, mut errors) = (0.0_f64, 0.0_f64, 0.0, 0.0);
    for (expected, actual) in expected.to_floats()?.into_iter().zip(actual.to_floats()?) {
        let error = distance(expected, actual);
        worst = worst.max(if error == ANYTHING { f64::INFINITY } else { error });
        if expected.is_finite() && actual.is_finite() {
            peak = peak.max(expected.abs());
            (squares, errors) = (squares + expected * expected, errors + error * error);
        }
    }
    let share = |part: f64, whole: f64| if part == 0.0 { 0.0 } else { part / whole };
    Ok(Deviation { worst: share(worst, peak), typical: share(errors, squares).sqrt() })
}

struct Judge<'a> {
    session: &'a Session,
    /// The current stage, with each value that a step has left in memory pinned.
    trace: Option<Trace>,
    /// What earlier stages computed, by name.
    earlier: HashMap<String, Sensitivity>,
    /// That of the shapes and branches which they decided, and which every output rests on.
    of_probes: Sensitivity,
    report: Report,
}

impl<'a> Judge<'a> {
    fn new(session: &'a Session) -> Self {
        let (earlier, of_probes, report) = Default::default();
        Self { session, trace: None, earlier, of_probes, report }
    }
}

impl Watcher for Judge<'_> {
    fn stage(&mut self, compiled: &Compiled, inputs: &[TensorView], sizes: &Sizes) -> Result<()> {
        let inputs = (compiled.artifact.provenance.optimised.inputs().iter().zip(inputs)).map(
            |((_, value), memory)| {
                in_use(memory, &compiled.artifact.provenance.optimised[*value].ty, sizes)
            },
        );
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let settings = &self.session.0.settings;
        interpret::check_memory(&compiled.artifact.provenance.imported, sizes)?;
        passes::judge(
            &compiled.artifact.provenance.imported,
            PASSES,
            settings,
            (&inputs, sizes),
            &mut self.report,
        )?;

        let graph = &compiled.artifact.provenance.optimised;
        let own = sensitivity::of_outputs(&compiled.artifact.provenance.imported, &self.earlier);
        if compiled.probe.is_some() {
            self.of_probes = self.of_probes.or(own[0]);
            self.earlier.extend(graph.outputs().iter().map(|(name, _)| name.clone()).zip(own));
        } else {
            self.report.sensitivities = own.into_iter().map(|own| own.or(self.of_probes)).collect();
        }
        let mut trace = Trace::new(graph.clone(), sizes);
        for value in graph.values().filter(|&value| graph[value].is_constant) {
            // A product of weights may be compiled too, and so summed in any order.
            let node = &graph[value];
            if node.op != Op::MatMul
                && node.operands.iter().all(|x| trace.exact_constants.contains(x))
            {
                trace.exact_constants.insert(value);
            }
        }
        graph.inputs().iter().zip(inputs).for_each(|(input, tensor)| trace.pin(input.1, tensor));
        self.trace = Some(trace);
        Ok(())
    }

    fn step(&mut self, compiled: &Compiled, index: usize, snapshot: &Snapshot) -> Result<()> {
        let (Some(trace), Some(executable)) = (&mut self.trace, &compiled.executable) else {
            return Ok(());
        };
        let nest = &executable.plan().steps[index].nest;
        trace.narrows_attention = matches!(&nest.work, graphc_plan::Work::Attention(work) if work.kernels.narrow.is_some());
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
            self.report.elements += actual.elements();
            self.report.unbounded += expected.unbounded();
            trace.pin(value, actual);
        }
        self.report.steps += 1;
        Ok(())
    }
}

/// The tensor of type `ty` at the start of `memory`, which may have room for it to grow.
fn in_use(memory: &TensorView, ty: &Type, sizes: &Sizes) -> Result<Tensor> {
    let spans = Op::Slice(ty.shape.iter().map(Span::whole).collect());
    let whole = memory.copied()?;
    if ty.shape_at(sizes).as_deref() == Some(whole.shape()) {
        return Ok(whole);
    }
    interpret::evaluate(&spans, &[&whole], ty, sizes)
}

fn describe(graph: &Graph, value: Value) -> String {
    let node = &graph[value];
    let label = node.label.iter().map(|label| format!(" of {label:?}")).join("");
    format!("the {} {}{label}", node.ty, node.op.name())
}

/// The interpreter's tensor as one that a session takes.
pub fn tensor(tensor: Tensor) -> crate::Tensor {
    crate::Tensor(tensor)
}

/// Whether two tensors have the same type, shape and bits.
pub fn are_identical(a: &crate::Tensor, b: &crate::Tensor) -> bool {
    a.0 == b.0
}

/// As [`are_identical`], but any NaN is as good as another. Which of two NaNs an instruction passes
/// on depends on the order of its operands, and Rust leaves that open.
pub fn are_identical_but_for_nan(a: &crate::Tensor, b: &crate::Tensor) -> Result<bool> {
    let (a, b) = (&a.0, &b.0);
    if a == b || a.ty() != b.ty() || !a.dtype().is_float() {
        return Ok(a == b);
    }
    let is_same = |(a, b): (f64, f64)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
    Ok(a.to_floats()?.into_iter().zip(b.to_floats()?).all(is_same))
}
