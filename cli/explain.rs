//! `graphc explain`.

use std::io::Write;

use super::flags::StateArgs;
use super::job::JobArgs;
use super::{Outcome, log, print_json};

/// Says what was fused, which kernels were chosen, what was refused, and why
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  graphc explain model.onnx --input inputs.npz
  graphc explain model.onnx --dim length=128 --open length --quantize w8a8")]
pub(super) struct Args {
    /// Print JSON, with an entry for each step, choice and refusal
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    job: JobArgs,

    #[command(flatten)]
    state: StateArgs,
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    let job = args.job.open_with(args.job.load_model()?, |options| args.state.add_to(options))?;
    let report = log::busy("compiling", || job.trial()?.explain())?;
    if args.json { print_json(out, &report) } else { Ok(write!(out, "{report}")?) }
}
