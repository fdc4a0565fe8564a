//! `graphc bench`.

use std::io::Write;
use std::time::{Duration, Instant};

use graphc_ir::Result;
use serde_json::json;

use super::job::JobArgs;
use super::profile::Profile;
use super::{Outcome, table};

/// Times whole runs, from inputs to outputs
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  graphc bench model.onnx --input inputs.npz --threads 1
  graphc bench model.onnx --dim batch=1 --profile")]
pub(super) struct Args {
    /// How long to keep timing
    #[arg(long, value_name = "S", default_value = "2", value_parser = parse_seconds)]
    seconds: Duration,

    /// Then time each step, for as long again
    #[arg(long)]
    profile: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    job: JobArgs,
}

pub(super) fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("expected a number of seconds, at least 0")
}

/// Times in seconds, from least to most. There is at least one.
pub(super) struct Samples(Vec<f32>);

impl Samples {
    pub fn new(mut seconds: Vec<f32>) -> Self {
        seconds.sort_unstable_by(f32::total_cmp);
        Self(seconds)
    }

    /// The milliseconds within which this share of the samples lie.
    pub fn quantile_ms(&self, share: f64) -> f64 {
        f64::from(self.0[((self.0.len() - 1) as f64 * share).round() as usize]) * 1e3
    }
}

/// Calls `run` at least once, and until `duration` is over.
fn repeat(duration: Duration, mut run: impl FnMut() -> Result<()>) -> Result<Samples> {
    let (start, mut seconds) = (Instant::now(), Vec::new());
    loop {
        let before = Instant::now();
        run()?;
        let after = Instant::now();
        seconds.push((after - before).as_secs_f32());
        if after - start >= duration {
            return Ok(Samples::new(seconds));
        }
    }
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    let start = Instant::now();
    let model = args.job.load_model()?;
    let loading = start.elapsed();
    let job = args.job.open_with(model, |options| options)?;
    let (session, inputs) = (&job.session, job.views());
    let start = Instant::now();
    session.prepare(&inputs)?;
    let compile_ms = (loading + start.elapsed()).as_secs_f64() * 1e3;

    let start = Instant::now();
    let mut tensors = session.run(&inputs)?.into_vec();
    let first_ms = start.elapsed().as_secs_f64() * 1e3;
    let outputs = tensors.iter_mut().map(|(name, tensor)| Ok((name.as_str(), tensor.view_mut()?)));
    let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
    let warm_up = (args.seconds / 10).min(Duration::from_millis(200));
    repeat(warm_up, || session.run_into(&inputs, &mut outputs))?;
    let samples = repeat(args.seconds, || session.run_into(&inputs, &mut outputs))?;

    let mut profile = Profile::default();
    if args.profile {
        repeat(args.seconds, || session.watch(&inputs, Some(&mut outputs), profile.next_run()))?;
    }

    let settings = &session.0.settings;
    let [min_ms, median_ms, p90_ms] = [0.0, 0.5, 0.9].map(|share| samples.quantile_ms(share));
    if args.json {
        let report = json!({
            "median_ms": median_ms,
            "min_ms": min_ms,
            "p90_ms": p90_ms,
            "runs": samples.0.len(),
            "compile_ms": compile_ms,
            "first_run_ms": first_ms,
            "threads": settings.threads,
            "isa": settings.target.isa.to_string(),
        });
        return Ok(writeln!(out, "{report:#}")?);
    }
    if args.profile {
        profile.print(out)?;
    }
    let times = [median_ms, min_ms, p90_ms, first_ms, compile_ms].map(milliseconds);
    let [median, min, p90, first, compile] = times;
    let (runs, threads) = (samples.0.len().to_string(), settings.threads.to_string());
    let titles =
        [">median ms", ">min", ">p90", ">runs", ">first run", ">compile", ">threads", "kernels"];
    let isa = settings.target.isa.to_string();
    Ok(table::print(out, titles, [[median, min, p90, runs, first, compile, threads, isa]])?)
}

/// Four significant digits, down to nanoseconds.
fn milliseconds(ms: f64) -> String {
    let decimals = (3.0 - ms.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{ms:.decimals$}")
}
