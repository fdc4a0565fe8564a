//! The time that each step takes.

use std::io::{self, Write};
use std::time::Instant;

use graphc_codegen::Snapshot;
use graphc_ir::{Result, Sizes};
use itertools::Itertools;

use super::bench::Samples;
use super::table;
use crate::TensorView;
use crate::session::{Compiled, Watcher};

struct Timed {
    summary: String,
    kernel: String,
    label: String,
    operations: f64,
    seconds: Vec<f32>,
}

/// Times the steps of many runs on the same inputs.
#[derive(Default)]
pub(super) struct Profile {
    steps: Vec<Timed>,
    /// The position of the step that is running, and when it began.
    next: usize,
    since: Option<Instant>,
}

impl Watcher for Profile {
    fn stage(&mut self, compiled: &Compiled, _: &[TensorView], sizes: &Sizes) -> Result<()> {
        if let Some(native) = compiled.executable.as_ref().filter(|_| self.next == self.steps.len())
        {
            self.steps.extend(native.plan().steps.iter().map(|step| {
                Timed {
                    summary: step.nest.summary(),
                    kernel: step.nest.kernels().iter().unique().take(3).join(" "),
                    label: step.label.as_deref().unwrap_or_default().to_owned(),
                    operations: (step.cost.arithmetic.as_ref())
                        .and_then(|(count, _)| count.evaluate(sizes))
                        .unwrap_or(0) as f64,
                    seconds: Vec::new(),
                }
            }));
        }
        self.since = Some(Instant::now());
        Ok(())
    }

    fn step(&mut self, _: &Compiled, _: usize, _: &Snapshot) -> Result<()> {
        let now = Instant::now();
        let since = self.since.replace(now).unwrap_or(now);
        self.steps[self.next].seconds.push((now - since).as_secs_f32());
        self.next += 1;
        Ok(())
    }
}

impl Profile {
    pub fn next_run(&mut self) -> &mut Self {
        self.next = 0;
        self
    }

    pub fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        let median = |step: &Timed| Samples::new(step.seconds.clone()).quantile_ms(0.5);
        let steps = self.steps.iter().map(|step| (step, median(step))).collect_vec();
        let total: f64 = steps.iter().map(|step| step.1).sum();
        let row = |first: usize, step: &Timed, ms: f64, count: usize, label: &str| {
            let rate = step.operations * count as f64 / ms / 1e6;
            [
                first.to_string(),
                format!("{:.1}", ms * 1e3),
                format!("{:.1}%", ms / total * 100.0),
                if rate > 0.0 { format!("{rate:.1}") } else { String::new() },
                step.summary.clone(),
                step.kernel.clone(),
                label.to_owned(),
            ]
        };
        let rows =
            steps.iter().enumerate().map(|(i, &(step, ms))| row(i, step, ms, 1, &step.label));
        table::print(out, [">step", ">µs", ">share", ">GFLOP/s", "work", "kernels", "for"], rows)?;
        writeln!(out)?;
        let kinds = steps.iter().into_group_map_by(|(step, _)| (&step.summary, &step.kernel));
        let kinds = kinds.values().map(|all| (all[0].0, all.iter().map(|s| s.1).sum(), all.len()));
        let rows = (kinds.sorted_by(|a, b| f64::total_cmp(&b.1, &a.1)))
            .map(|(step, ms, count)| row(count, step, ms, count, ""));
        table::print(out, [">steps", ">µs", ">share", ">GFLOP/s", "work", "kernels", ""], rows)?;
        writeln!(out)
    }
}
