//! A model with its inputs and options: what most subcommands work on.

use std::path::{Path, PathBuf};

use graphc::internal::Trial;
use graphc::{Model, Options, Result, Session, Tensor, TensorView};

use super::flags::{CompileArgs, LimitArgs, PartArgs};
use super::inputs::InputArgs;
use super::log::busy;
use super::overwrite::{files_of, keep_apart};

#[derive(clap::Args)]
pub(super) struct JobArgs {
    /// An .onnx or .gir file, or a checkpoint's folder
    #[arg(value_name = "MODEL", help_heading = None)]
    pub model: PathBuf,

    #[command(flatten)]
    part: PartArgs,

    #[command(flatten)]
    pub inputs: InputArgs,

    #[command(flatten)]
    pub compile: CompileArgs,

    #[command(flatten)]
    pub limits: LimitArgs,
}

impl JobArgs {
    pub fn load_model(&self) -> Result<Model> {
        let _span = tracing::debug_span!("load").entered();
        busy("loading", || self.part.load(&self.model, self.limits.limits()))
    }

    /// Refuses an `output` that is one of the job's own files.
    pub fn check_output(&self, model: &Model, output: Option<&Path>) -> Result<()> {
        let others = self.inputs.input.iter().chain(&self.compile.heuristic).cloned();
        output.map_or(Ok(()), |output| keep_apart(output, files_of(model).chain(others)))
    }

    /// Opens a session on `model`, with options that `adjust` has seen.
    pub fn open_with(&self, model: Model, adjust: impl FnOnce(Options) -> Options) -> Result<Job> {
        let options = self.inputs.seed.into_iter().fold(self.compile.options(), Options::seed);
        let session = Session::new(&model, &adjust(options))?;
        let inputs = tracing::debug_span!("inputs").in_scope(|| self.inputs.tensors(&model))?;
        Ok(Job { session, inputs })
    }
}

pub(super) struct Job {
    /// It also has the model, the options and the settings.
    pub session: Session,
    pub inputs: Vec<(String, Tensor)>,
}

impl Job {
    pub fn trial(&self) -> Result<Trial<'_>> {
        Trial::new(&self.session, &self.views())
    }

    /// The inputs, as a session takes them.
    pub fn views(&self) -> Vec<(&str, TensorView<'_>)> {
        self.inputs.iter().map(|(name, tensor)| (name.as_str(), tensor.view())).collect()
    }
}
