//! `graphc explain`.

use std::io::Write;

use super::job::JobArgs;
use super::{Outcome, log};

/// Says what was fused, which kernels were chosen, what was refused, and why
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  graphc explain model.onnx --input inputs.npz
  graphc explain model.onnx --dim length=128 --open length --quantize w8a8")]
pub(super) struct Args {
    #[command(flatten)]
    job: JobArgs,
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    let job = args.job.open()?;
    let report = log::busy("compiling", || job.session.explain(&job.views()))?;
    Ok(out.write_all(report.as_bytes())?)
}
