//! The report on where the time goes.

use std::io::{self, Write};

use graphc::internal::fold;
use graphc_passes::Settings;
use itertools::Itertools;
use serde::Serialize;

use super::ceilings::Ceilings;
use super::recorder::Record;
use crate::table;

const MOST_SHOWN_KERNELS: usize = 3;

/// One step, or all the steps of one kind.
#[derive(Serialize)]
struct Line<'a> {
    steps: Vec<usize>,
    work: &'a str,
    kernels: &'a [String],
    /// That of the first step.
    label: &'a str,
    /// The sum of the steps' medians.
    median_us: f64,
    share_of_time: f64,
    gops: Option<f64>,
    share_of_peak: Option<f64>,
    gb_per_s: Option<f64>,
    share_of_bandwidth: Option<f64>,
}

#[derive(Serialize)]
pub(super) struct Profile<'a> {
    steps: Vec<Line<'a>>,
    /// The one that takes longest comes first.
    kinds: Vec<Line<'a>>,
    peak_gops: std::collections::BTreeMap<String, f64>,
    memory_gb_per_s: Option<f64>,
}

impl<'a> Profile<'a> {
    /// Measures the machine too, to compare the steps with.
    pub fn new(records: &'a [Record], settings: &Settings) -> Self {
        let dtypes = records.iter().filter_map(|record| Some(record.kind.arithmetic?.1));
        let ceilings = Ceilings::measure(settings, dtypes.unique());
        let medians = records.iter().map(|record| record.samples.quantile(0.5)).collect_vec();
        let total = medians.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let line = |steps: Vec<usize>| {
            let Record { kind, label, .. } = &records[steps[0]];
            let seconds: f64 = steps.iter().map(|&step| medians[step]).sum();
            let rate = |amount: f64| (seconds > 0.0).then(|| amount / seconds);
            let count = steps.len() as f64;
            let operations = kind.arithmetic.and_then(|(each, _)| rate(each as f64 * count));
            let peak = kind.arithmetic.and_then(|(_, dtype)| ceilings.arithmetic.get(&dtype));
            let bytes = rate(steps.iter().map(|&step| records[step].bytes as f64).sum());
            Line {
                steps,
                work: &kind.work,
                kernels: &kind.kernels,
                label,
                median_us: seconds * 1e6,
                share_of_time: seconds / total,
                gops: operations.map(|rate| rate / 1e9),
                share_of_peak: operations.zip(peak).map(|(rate, peak)| rate / peak),
                gb_per_s: bytes.map(|rate| rate / 1e9),
                share_of_bandwidth: bytes.zip(ceilings.bandwidth).map(|(rate, most)| rate / most),
            }
        };
        let kinds = fold(records.iter().map(|record| &record.kind).zip(0..));
        let kinds = kinds.into_iter().map(|(_, steps)| line(steps));
        let peaks = ceilings.arithmetic.iter().map(|(dtype, rate)| (dtype.to_string(), rate / 1e9));
        Self {
            steps: (0..records.len()).map(|step| line(vec![step])).collect(),
            kinds: kinds.sorted_by(|a, b| b.median_us.total_cmp(&a.median_us)).collect(),
            peak_gops: peaks.collect(),
            memory_gb_per_s: ceilings.bandwidth.map(|rate| rate / 1e9),
        }
    }

    pub fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        let titles = |first, last| {
            [first, ">µs", ">time", ">Gop/s", ">of peak", ">GB/s", ">of memory", "work", last]
        };
        let steps = self.steps.iter().map(|line| {
            let label = line.label.escape_debug();
            line.cells(line.steps[0], format!("{}  {label}", line.kernels(1)))
        });
        table::print(out, titles(">step", "main kernel and node"), steps)?;
        writeln!(out)?;
        let kinds = self.kinds.iter();
        let kinds =
            kinds.map(|line| line.cells(line.steps.len(), line.kernels(MOST_SHOWN_KERNELS)));
        table::print(out, titles(">steps", "kernels"), kinds)?;

        let peaks =
            self.peak_gops.iter().map(|(dtype, rate)| format!("{rate:.0} Gop/s in {dtype}"));
        let memory = self.memory_gb_per_s.map(|rate| format!("{rate:.1} GB/s from memory"));
        let ceilings = peaks.chain(memory).join(", ");
        writeln!(out, "\nThese threads reach {ceilings}. Data in cache can go faster.\n")
    }
}

impl Line<'_> {
    fn kernels(&self, most: usize) -> String {
        let hidden = self.kernels.len().saturating_sub(most);
        let more = (hidden > 0).then(|| format!("+{hidden}"));
        self.kernels.iter().take(most).chain(&more).join(" ")
    }

    fn cells(&self, first: usize, last: String) -> [String; 9] {
        let rate = |rate: Option<f64>| rate.map_or_else(String::new, |rate| format!("{rate:.1}"));
        let percent = |share: Option<f64>| {
            share.map_or_else(String::new, |share| format!("{:.0}%", share * 100.0))
        };
        [
            first.to_string(),
            format!("{:.1}", self.median_us),
            format!("{:.1}%", self.share_of_time * 100.0),
            rate(self.gops),
            percent(self.share_of_peak),
            rate(self.gb_per_s),
            percent(self.share_of_bandwidth),
            self.work.to_owned(),
            last,
        ]
    }
}
