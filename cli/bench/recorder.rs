//! Timing each step of many runs on the same inputs.

use std::io::{self, Write};
use std::ops::Range;
use std::time::Instant;

use graphc::TensorView;
use graphc::internal::{Compiled, Watcher};
use graphc_ir::{DType, Dim, Result, Sizes, ensure};
use graphc_plan::{Plan, Step};
use graphc_runtime::Snapshot;
use itertools::Itertools;
use serde_json::json;

use super::samples::Samples;

/// What a step does.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Kind {
    pub work: String,
    pub kernels: Vec<String>,
    /// The operations of its microkernels, and the type of their activations.
    pub arithmetic: Option<(i64, DType)>,
}

pub(super) struct Record {
    pub kind: Kind,
    pub label: String,
    pub bytes: i64,
    pub samples: Samples,
    latest: Range<Instant>,
}

impl Record {
    fn new(step: &Step, plan: &Plan, sizes: &Sizes) -> Self {
        let arithmetic = step.cost.arithmetic.as_ref();
        let kind = Kind {
            work: step.nest.summary(),
            kernels: step.nest.kernels().iter().unique().map(ToString::to_string).collect(),
            arithmetic: arithmetic
                .and_then(|(count, dtype)| Some((count.evaluate(sizes)?, *dtype))),
        };
        let label = step.label.as_deref().unwrap_or_default().to_owned();
        let (bytes, now) = (bytes_touched(step, plan, sizes), Instant::now());
        Self { kind, label, bytes, samples: Samples::default(), latest: now..now }
    }
}

/// The bytes that a step reads or writes, each counted once.
fn bytes_touched(step: &Step, plan: &Plan, sizes: &Sizes) -> i64 {
    let value = |dim: &Dim| dim.evaluate(sizes).unwrap_or(0);
    let calls = step.nest.program().into_iter().flat_map(|program| &program.calls);
    let indexed = calls.filter_map(|call| Some(call.indexed?.operand)).collect_vec();
    let operands = step.nest.operands.iter().zip(&step.addresses).enumerate();
    let bytes = operands.map(|(position, (operand, address))| {
        // An indexed operand is touched once at each position, and not all along its reach.
        let axes = match indexed.contains(&position) {
            true => operand.axes.iter().collect_vec(),
            false => {
                operand.axes.iter().chain(&operand.window).filter(|it| it.stride != 0).collect()
            }
        };
        let extents = axes.iter().map(|axis| value(&axis.extent));
        let bytes = extents.fold(operand.dtype.size() as i64, i64::saturating_mul);
        bytes.min(value(&plan.buffers[address.buffer].bytes))
    });
    bytes.sum()
}

pub(super) struct Recorder {
    /// The steps of all segments, in order.
    pub steps: Vec<Record>,
    /// The position of the step that is running, and when it began.
    next: usize,
    since: Instant,
}

impl Recorder {
    pub fn new() -> Self {
        Self { steps: Vec::new(), next: 0, since: Instant::now() }
    }

    pub fn next_run(&mut self) -> &mut Self {
        self.next = 0;
        self
    }

    /// Writes the latest run in Chrome's trace event format.
    pub fn write_trace(&self, file: &mut dyn Write) -> io::Result<()> {
        let events = self.steps.iter().enumerate().map(|(index, step)| {
            let Range { start, end } = step.latest;
            json!({
                "name": step.kind.work,
                "ph": "X",
                "pid": 1,
                "tid": 1,
                "ts": (start - self.steps[0].latest.start).as_nanos() as f64 / 1e3,
                "dur": (end - start).as_nanos() as f64 / 1e3,
                "args": { "step": index, "label": step.label, "kernels": step.kind.kernels },
            })
        });
        writeln!(file, "{}", json!({ "traceEvents": events.collect_vec() }))
    }
}

impl Watcher for Recorder {
    fn segment(&mut self, compiled: &Compiled, _: &[TensorView], sizes: &Sizes) -> Result<()> {
        if let Some(executable) = &compiled.executable {
            let plan = executable.plan();
            let is_first_run = self.next == self.steps.len();
            if is_first_run {
                self.steps.extend(plan.steps.iter().map(|step| Record::new(step, plan, sizes)));
            }
            // Random numbers may choose a branch.
            let (end, known) = (self.next + plan.steps.len(), self.steps.len());
            let is_alike = if compiled.graph_break.is_some() { end <= known } else { end == known };
            ensure!(is_alike, Unsupported, "steps that differ from run to run can't be timed");
        }
        self.since = Instant::now();
        Ok(())
    }

    fn restart(&mut self) {
        *self = Self::new();
    }

    fn step(&mut self, compiled: &Compiled, index: usize, snapshot: &Snapshot) -> Result<()> {
        let (now, step) = (Instant::now(), &mut self.steps[self.next]);
        // Only by now are the sizes known that data gives.
        if let (Some(executable), true) = (&compiled.executable, step.samples.count == 0) {
            let plan = executable.plan();
            *step = Record::new(&plan.steps[index], plan, snapshot.sizes());
        }
        step.samples.push(now - self.since);
        step.latest = self.since..now;
        (self.next, self.since) = (self.next + 1, now);
        Ok(())
    }
}
