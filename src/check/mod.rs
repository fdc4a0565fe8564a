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
mod sums;
mod trace;

use graphc_codegen::Snapshot;
use graphc_ir::{DType, Function, Graph, Op, Result, Sizes, Tensor, Value, bail};
use itertools::Itertools;

use self::estimate::{ANYTHING, distance};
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
    /// Whether some op turns a small error into a large one by design, as quantising does.
    pub has_jumps: bool,
    /// The results of the compiled model.
    pub outputs: Outputs,
}

/// Runs `session`, and fails with the first pass or step whose result is wrong.
pub fn check(session: &Session, inputs: &[(&str, TensorView)]) -> Result<Report> {
    let mut judge = Judge { session, trace: None, report: Report::default() };
    let outputs = session.run_watched(inputs, Some(&mut judge))?;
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
    report: Report,
}

impl Watcher for Judge<'_> {
    fn stage(&mut self, compiled: &Compiled, inputs: &[TensorView], sizes: &Sizes) -> Result<()> {
        let inputs = inputs.iter().map(TensorView::copied).collect::<Result<Vec<_>>>()?;
        let settings = &self.session.0.settings;
        graphc_ir::interpret::check_memory(&compiled.specialised, sizes)?;
        passes::judge(&compiled.specialised, settings, (&inputs, sizes), &mut self.report)?;

        let graph = &compiled.optimised;
        let jumps = |graph: &Graph| graph.live_values().into_iter().any(|x| jumps(graph, x));
        self.report.has_jumps |= jumps(&compiled.specialised) || jumps(graph);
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
        trace.narrows_attention =
            matches!(&nest.work, graphc_ir::plan::Work::Attention(work) if work.narrow.is_some());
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

/// Whether a node is a step function of floats that are computed at run time.
fn jumps(graph: &Graph, value: Value) -> bool {
    use Function::*;
    let node = &graph[value];
    let reads_floats = node.operands.first().is_some_and(|&x| graph[x].ty.dtype.is_float());
    let is_step = match node.op {
        Op::Map(IsNan, _) => false,
        Op::Map(Floor | Ceil | Round | Sign | Rem, _) => true,
        _ => !matches!(node.ty.dtype, DType::F32 | DType::F64),
    };
    reads_floats && is_step && !node.is_constant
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
