//! `graphc run`.

use std::io::Write;
use std::path::PathBuf;

use graphc::internal::ir_tensor;
use graphc_ir::{DType, Name, Result, Tensor};
use itertools::Itertools;

use super::flags::StateArgs;
use super::job::JobArgs;
use super::{Outcome, files, log, table};

const SHOWN_ELEMENTS: usize = 6;

/// Runs a model once, and prints each output's name, shape and first values
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  graphc run model.onnx --input inputs.npz --output outputs.npz
  graphc run model.onnx --dim batch=1 --dim length=128")]
pub(super) struct Args {
    /// Write the outputs to this .npz or .safetensors file
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Use the slow reference interpreter, and generate no code
    #[arg(long)]
    interpret: bool,

    #[command(flatten)]
    job: JobArgs,

    #[command(flatten)]
    state: StateArgs,
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    args.output.as_deref().map(files::Format::of).transpose()?;
    let model = args.job.load_model()?;
    args.job.check_output(&model, args.output.as_deref())?;
    let job = args
        .job
        .open_with(model, |options| args.state.add_to(options.interpret(args.interpret)))?;
    let compute = || log::busy("compiling and running", || job.trial()?.run(None));
    let outputs = tracing::debug_span!("run").in_scope(compute)?;
    if let Some(path) = &args.output {
        let tensors = outputs.iter().map(|(name, tensor)| (name, ir_tensor(tensor))).collect_vec();
        tracing::debug_span!("write").in_scope(|| files::write(path, &tensors))?;
    }
    let rows = outputs.iter().map(|(name, tensor)| {
        let tensor = ir_tensor(tensor);
        Ok([Name(name).to_string(), tensor.ty().to_string(), first_values(tensor)?])
    });
    table::print(out, [""; 3], rows.collect::<Result<Vec<_>>>()?)?;
    // The process is about to end, which frees the weights and the graphs much faster.
    // A debug build frees them itself, so that a leak checker reports only true leaks.
    if !cfg!(debug_assertions) {
        std::mem::forget(job);
    }
    Ok(())
}

fn first_values(tensor: &Tensor) -> Result<String> {
    let (dtype, count) = (tensor.dtype(), tensor.elements().min(SHOWN_ELEMENTS));
    let first = Tensor::from_bytes(dtype, &[count], &tensor.bytes()[..count * dtype.size()])?;
    let values = match dtype {
        DType::F64 => first.to_floats()?.iter().map(|x| format!("{x:?}")).collect_vec(),
        _ if dtype.is_float() => {
            first.to_floats()?.iter().map(|&x| format!("{:?}", x as f32)).collect()
        }
        DType::Bool => first.bytes().iter().map(|&x| (x != 0).to_string()).collect(),
        DType::U64 => first.to_integers()?.iter().map(|&x| (x as u64).to_string()).collect(),
        _ => first.to_integers()?.iter().map(i64::to_string).collect(),
    };
    let more = if count < tensor.elements() { ", .." } else { "" };
    Ok(format!("[{}{more}]", values.join(", ")))
}
