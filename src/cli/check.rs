//! `graphc check`.

use std::io::Write;

use graphc_ir::{Name, bail};

use super::job::JobArgs;
use super::log::busy;
use super::{Outcome, table};
use crate::check::{Report, check, end_to_end};

/// How far a float model's output may be from the interpreter's, as a share of its greatest value.
const TOLERANCE: f64 = 1e-3;

/// Compares a compiled model with the interpreter, and names the first pass or kernel that differs
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  graphc check model.onnx --input inputs.npz
  graphc check model.onnx --dim batch=1 --dim length=16 --quantize w8a8")]
pub(super) struct Args {
    #[command(flatten)]
    job: JobArgs,
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    let job = args.job.open_with(args.job.load_model()?, |options| options.paranoid(true))?;
    let Report { passes, steps, elements, unbounded, has_jumps, outputs } =
        busy("checking", || check(&job.session, &job.views()))?;
    writeln!(out, "{passes} passes keep the graph's meaning")?;
    writeln!(out, "{steps} steps are within their bounds, on {elements} elements")?;
    if unbounded > 0 {
        writeln!(out, "{unbounded} of those are so sensitive to rounding that they have no bound")?;
    }

    let is_lossy = job.session.0.options.is_lossy();
    let reference = if is_lossy { "the model at full precision" } else { "the interpreter" };
    writeln!(out, "\nDistance from {reference}:")?;
    let deviations = busy("interpreting", || end_to_end(&job.session, &job.views(), &outputs))?;
    let named = || outputs.iter().map(|(name, _)| Name(name)).zip(&deviations);
    let rows = named().map(|(name, deviation)| {
        [name.to_string(), format!("{:.1e}", deviation.typical), format!("{:.1e}", deviation.worst)]
    });
    table::print(out, ["output", ">relative norm", ">worst over peak"], rows)?;
    match named().find(|(_, deviation)| deviation.worst > TOLERANCE) {
        Some(_) if is_lossy => {}
        Some(_) if has_jumps => writeln!(
            out,
            "\nThe model rounds or compares floats, so two correct results can be this far apart."
        )?,
        Some((name, deviation)) => bail!(
            Internal,
            "output {name} is off by {:.1e} of its peak, though each step is within its bound; \
             the model may magnify rounding errors",
            deviation.worst
        ),
        None => {}
    }
    Ok(())
}
