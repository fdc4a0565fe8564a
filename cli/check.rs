//! `graphc check`.

use std::io::Write;

use graphc::internal::{check, end_to_end, settings};
use graphc_check::{Report, Sensitivity};
use graphc_ir::Name;

use super::job::JobArgs;
use super::log::busy;
use super::{Outcome, table};

/// Compares a compiled model with the interpreter, and names the first pass or kernel that differs
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  graphc check model.onnx --input inputs.npz
  graphc check model.onnx --dim batch=1 --dim length=16 --quantize w8a8
  graphc check decoder.onnx --input step.npz --carry 'present.*=past_key_values.*'")]
pub(super) struct Args {
    #[command(flatten)]
    job: JobArgs,

    /// Run through a state that carries this output to this input, as a decoder's cache is
    #[arg(long, value_name = "OUTPUT=INPUT", value_parser = parse_pair, help_heading = "Checking")]
    carry: Vec<(String, String)>,
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let (output, input) = text.split_once('=').ok_or("expected OUTPUT=INPUT")?;
    Ok((output.to_owned(), input.to_owned()))
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    let job = args.job.open_with(args.job.load_model()?, |options| {
        // The interpreter must draw the same random numbers.
        let options = options.paranoid(true).seed(args.job.inputs.seed.unwrap_or(0));
        args.carry.iter().fold(options, |options, (output, input)| options.carry(output, input))
    })?;
    let (report, outputs) = busy("checking", || check(&job.session, &job.views()))?;
    let Report { passes, steps, elements, unbounded, ref sensitivities } = report;
    writeln!(out, "{passes} passes keep the graph's meaning")?;
    writeln!(out, "{steps} steps are within their bounds, on {elements} elements")?;
    if unbounded > 0 {
        writeln!(out, "{unbounded} of those are so sensitive to rounding that they have no bound")?;
    }

    let is_lossy = settings(&job.session).is_lossy();
    let reference = if is_lossy { "the model at full precision" } else { "the interpreter" };
    writeln!(out, "\nDistance from {reference}:")?;
    let deviations = busy("interpreting", || end_to_end(&job.session, &job.views(), &outputs))?;
    let rows = sensitivities.iter().zip(&deviations).map(|((name, sensitivity), deviation)| {
        let allowed = match sensitivity {
            _ if is_lossy => "any".to_owned(),
            Sensitivity::Discontinuous => "any: it rounds or compares floats".to_owned(),
            _ => format!("{:.1e}", sensitivity.tolerance()),
        };
        [
            Name(name).to_string(),
            format!("{:.1e}", deviation.typical),
            format!("{:.1e}", deviation.worst),
            allowed,
        ]
    });
    table::print(out, ["output", ">relative norm", ">worst over peak", "allowed"], rows)?;
    if !is_lossy {
        report.judge(&deviations)?;
    }
    Ok(())
}
