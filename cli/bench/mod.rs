//! `graphc bench`.

mod ceilings;
mod profile;
mod recorder;
mod samples;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use graphc::Result;
use graphc::internal::settings;
use serde::Serialize;

use self::profile::Profile;
use self::recorder::Recorder;
use self::samples::Samples;
use super::flags::StateArgs;
use super::job::JobArgs;
use super::log::busy;
use super::{Outcome, files, print_json, table};

const LONGEST_WARM_UP: Duration = Duration::from_millis(200);

/// Times whole runs, from inputs to outputs
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  graphc bench model.onnx --input inputs.npz --threads 1
  graphc bench model.onnx --dim batch=1 --profile --trace trace.json")]
pub(super) struct Args {
    /// How long to keep timing
    #[arg(long, value_name = "S", default_value = "2", value_parser = parse_seconds)]
    seconds: Duration,

    /// Then time each step for as long again, and compare it with this machine's limits
    #[arg(long)]
    profile: bool,

    /// Write the steps of one run to this file, as a Chrome trace
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    job: JobArgs,

    #[command(flatten)]
    state: StateArgs,
}

pub(super) fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("expected a number of seconds, at least 0")
}

#[derive(Serialize)]
struct Report<'a> {
    median_ms: f64,
    min_ms: f64,
    p90_ms: f64,
    runs: u64,
    first_run_ms: f64,
    compile_ms: f64,
    threads: usize,
    isa: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<Profile<'a>>,
}

/// The result of `work`, and the milliseconds that it took.
fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64() * 1e3))
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    let (model, load_ms) = timed(|| args.job.load_model())?;
    args.job.check_output(&model, args.trace.as_deref())?;
    let job = args.job.open_with(model, |options| args.state.add_to(options))?;
    let (session, mut trial) = (&job.session, job.trial()?);
    let ((), prepare_ms) = busy("compiling", || timed(|| trial.run_into(None, None)))?;
    let (outputs, first_run_ms) = busy("running", || timed(|| trial.run(None)))?;

    let mut tensors = outputs.into_vec();
    tensors.retain(|(name, _)| session.carried().all(|(carried, _)| carried != name));
    let outputs = tensors.iter_mut().map(|(name, tensor)| Ok((name.as_str(), tensor.view_mut()?)));
    let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
    let samples = busy("timing", || {
        let mut run = || trial.run_into(Some(&mut outputs), None);
        Samples::collect((args.seconds / 10).min(LONGEST_WARM_UP), &mut run)?;
        Samples::collect(args.seconds, run)
    })?;

    let mut recorder = Recorder::new();
    let mut record = || trial.run_into(Some(&mut outputs), Some(recorder.next_run()));
    if args.profile {
        busy("timing each step", || Samples::collect(args.seconds, &mut record))?;
    }
    if let Some(path) = &args.trace {
        // The first run that is watched also describes the steps, which cools the caches.
        record().and_then(|()| record())?;
        files::replace(path, |file| recorder.write_trace(file))?;
    }

    let settings = settings(session);
    let [min_ms, median_ms, p90_ms] = [0.0, 0.5, 0.9].map(|share| samples.quantile(share) * 1e3);
    let report = Report {
        median_ms,
        min_ms,
        p90_ms,
        runs: samples.count,
        first_run_ms,
        compile_ms: load_ms + prepare_ms,
        threads: settings.threads,
        isa: settings.target.isa.to_string(),
        profile: args.profile.then(|| Profile::new(&recorder.steps, settings)),
    };
    if args.json {
        return print_json(out, &report);
    }
    Ok(report.print(out)?)
}

impl Report<'_> {
    fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        self.profile.iter().try_for_each(|profile| profile.print(out))?;
        let columns = [
            (">median", milliseconds(self.median_ms)),
            (">min", milliseconds(self.min_ms)),
            (">p90", milliseconds(self.p90_ms)),
            (">runs", self.runs.to_string()),
            (">first run", milliseconds(self.first_run_ms)),
            (">compile", milliseconds(self.compile_ms)),
            (">threads", self.threads.to_string()),
            ("kernels", self.isa.clone()),
        ];
        let titles = columns.each_ref().map(|(title, _)| *title);
        table::print(out, titles, [columns.map(|(_, cell)| cell)])
    }
}

/// Four significant digits, down to nanoseconds.
fn milliseconds(ms: f64) -> String {
    let decimals = (3.0 - ms.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{ms:.decimals$} ms")
}
