//! `graphc explain`.

use std::io::Write;

use graphc::internal::Explanation;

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
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    let job = args.job.open()?;
    let report = log::busy("compiling", || Explanation::of(&job.session, &job.views()))?;
    if args.json { print_json(out, &report) } else { Ok(write!(out, "{report}")?) }
}
