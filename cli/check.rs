//! `graphc check`.

use std::io::Write;
use std::path::PathBuf;

use graphc::internal::{check, end_to_end, ir_tensor, settings};
use graphc::{Model, Outputs};
use graphc_check::{Deviation, Report, Sensitivity, deviation};
use graphc_ir::{DType, Name, Result, Tensor, bail, ensure};
use itertools::Itertools;

use super::files::{self, Budget};
use super::flags::StateArgs;
use super::job::JobArgs;
use super::log::busy;
use super::{Outcome, table};

/// Compares a compiled model with the interpreter, and names the first pass or kernel that differs
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  graphc check model.onnx --input inputs.npz
  graphc check model.onnx --input inputs.npz --expected outputs.npz
  graphc check model.onnx --dim batch=1 --dim length=16 --quantize w8a8
  graphc check decoder.onnx --input step.npz --carry 'present.*=past_key_values.*'")]
pub(super) struct Args {
    #[command(flatten)]
    job: JobArgs,

    #[command(flatten)]
    state: StateArgs,

    /// Also compare with the outputs in this .npz or .safetensors file, which may leave some out
    #[arg(long, value_name = "FILE", help_heading = "Checking")]
    expected: Option<PathBuf>,

    /// The greatest difference from an expected output, over that output's absmax
    /// [default: 1e-3 for f32 and f64, 2e-3 for f16, 1e-2 for bf16, and 0 for the others]
    #[arg(long, value_name = "SHARE", requires = "expected", help_heading = "Checking")]
    #[arg(value_parser = parse_tolerance)]
    tolerance: Option<f64>,
}

fn parse_tolerance(text: &str) -> Result<f64, &'static str> {
    let is_sound = |share: &f64| share.is_finite() && *share >= 0.0;
    text.parse().ok().filter(is_sound).ok_or("expected a number, at least 0")
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    let model = args.job.load_model()?;
    let expected = args.read_expected(&model)?;
    let job = args.job.open_with(model, |options| {
        // The interpreter must draw the same random numbers.
        args.state.add_to(options.paranoid(true).seed(args.job.inputs.seed.unwrap_or(0)))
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
        row(name, deviation, allowed)
    });
    table::print(out, TITLES, rows)?;
    if !is_lossy {
        report.judge(&deviations)?;
    }
    args.compare(&expected, &outputs, out)
}

const TITLES: [&str; 4] = ["output", ">relative norm", ">worst over absmax", "allowed"];

fn row(name: &str, deviation: &Deviation, allowed: String) -> [String; 4] {
    let [norm, worst] = [deviation.typical, deviation.worst].map(|share| format!("{share:.1e}"));
    [Name(name).to_string(), norm, worst, allowed]
}

impl Args {
    /// Comes before the check, which is slow, so that a wrong file is reported at once.
    fn read_expected(&self, model: &Model) -> Result<Vec<(String, Tensor)>> {
        let Some(path) = &self.expected else { return Ok(Vec::new()) };
        let tensors = files::read(path, Budget::new(self.job.limits.limits().memory))?;
        ensure!(!tensors.is_empty(), Input, "{} holds no tensor", path.display());
        let outputs = model.outputs().iter().map(|port| &port.name).collect_vec();
        if let Some((name, _)) = tensors.iter().find(|(name, _)| !outputs.contains(&name)) {
            let (path, known) = (path.display(), outputs.iter().map(|name| Name(name)).join(", "));
            bail!(Input, "{path} holds {}, which is none of the outputs: {known}", Name(name));
        }
        Ok(tensors)
    }

    fn compare(&self, all: &[(String, Tensor)], outputs: &Outputs, out: &mut dyn Write) -> Outcome {
        let Some(path) = &self.expected else { return Ok(()) };
        let (mut rows, mut too_far) = (Vec::new(), Vec::new());
        for (name, output) in outputs.iter() {
            let Some((_, expected)) = all.iter().find(|(own, _)| own == name) else { continue };
            let actual = ir_tensor(output);
            let (ty, wanted) = (actual.ty(), expected.ty());
            ensure!(ty == wanted, Input, "output {} is {ty}, and {wanted} is expected", Name(name));
            let allowed = self.tolerance.unwrap_or(match ty.dtype {
                DType::F32 | DType::F64 => 1e-3,
                DType::F16 => 2e-3,
                DType::BF16 => 1e-2,
                _ => 0.0,
            });
            let deviation = deviation(expected, actual)?;
            // Wide integers may differ and still be equal as floats.
            let must_be_equal = allowed == 0.0 && !ty.dtype.is_float();
            let is_near =
                if must_be_equal { expected == actual } else { deviation.worst <= allowed };
            too_far.extend((!is_near).then_some(Name(name)));
            rows.push(row(name, &deviation, format!("{allowed:.1e}")));
        }
        writeln!(out, "\nDistance from {}:", path.display())?;
        table::print(out, TITLES, rows)?;
        let names = too_far.iter().join(", ");
        ensure!(too_far.is_empty(), Input, "further from {} than allowed: {names}", path.display());
        Ok(())
    }
}
