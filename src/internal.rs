//! What graphc's own command, interfaces and tests see of a session. It is no public API.

use graphc_check::{Deviation, Judge, Report, deviation};
pub use graphc_ir::byte_count;
use graphc_ir::{DType, Limits, Result, Sizes};
use graphc_passes::Settings;
use graphc_runtime::Snapshot;
pub use graphc_runtime::with_guests;

pub use crate::config::{DATA_FOLDER_KEY, ONNX_RUNTIME_VERSION, configure};
pub use crate::explain::fold;
pub use crate::frozen::{FrozenWeight, freeze};
pub use crate::options::optional_passes;
pub use crate::session::{Compiled, Watcher};
pub use crate::trial::Trial;
use crate::{Model, Options, Outputs, Precision, Session, Tensor, TensorView};

/// The interpreter's tensor as one that a session takes.
pub fn tensor(tensor: graphc_ir::Tensor) -> Tensor {
    Tensor(tensor)
}

/// A session's tensor as the interpreter's.
pub fn ir_tensor(tensor: &Tensor) -> &graphc_ir::Tensor {
    &tensor.0
}

/// A tensor's elements, for a foreign caller to write to.
pub fn bytes_mut(tensor: &mut Tensor) -> Result<&mut [u8]> {
    Ok(tensor.view_mut()?.bytes)
}

/// A foreign caller's bytes, as an input.
pub struct RawInput<'a> {
    as_given: TensorView<'a>,
    /// It stands in for bytes that are misaligned, or that are truths other than 0 and 1.
    copy: Option<graphc_ir::Tensor>,
}

impl<'a> RawInput<'a> {
    /// It fails if the tensor has another number of bytes.
    pub fn new(dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Result<Self> {
        let is_plain = TensorView::from_bytes(dtype, shape, bytes).is_ok();
        let as_given = TensorView { dtype, shape, bytes };
        Ok(Self { as_given, copy: (!is_plain).then(|| as_given.copied()).transpose()? })
    }

    /// Its elements.
    pub fn view(&self) -> TensorView<'_> {
        self.copy.as_ref().map_or(self.as_given, TensorView::of)
    }
}

/// Whether two tensors have the same type, shape and bits.
pub fn are_identical(a: &Tensor, b: &Tensor) -> bool {
    a.0 == b.0
}

/// A model as its front end made it, and the limits that it was loaded under.
pub fn ir_model(model: &Model) -> (&graphc_frontend::Model, Limits) {
    (&model.0.ir, model.0.limits)
}

/// What a session with these options would compile under.
pub fn settings_for(options: &Options) -> Result<Settings> {
    options.settings()
}

/// What a session compiles under.
pub fn settings(session: &Session) -> &Settings {
    &session.0.settings
}

impl Watcher for Judge<'_> {
    fn segment(&mut self, compiled: &Compiled, inputs: &[TensorView], sizes: &Sizes) -> Result<()> {
        let inputs = inputs.iter().map(TensorView::copied).collect::<Result<_>>()?;
        self.segment(&compiled.artifact, compiled.graph_break.is_none(), inputs, sizes)
    }

    fn step(&mut self, compiled: &Compiled, index: usize, snapshot: &Snapshot) -> Result<()> {
        compiled.executable.iter().try_for_each(|it| Judge::step(self, it, index, snapshot))
    }
}

/// Runs `session`, and fails with the first pass or step whose result is wrong.
///
/// If the session carries tensors, it runs through a state that starts with those of `inputs`.
pub fn check(session: &Session, inputs: &[(&str, TensorView)]) -> Result<(Report, Outputs)> {
    let mut judge = Judge::new(settings(session));
    let outputs = Trial::new(session, inputs)?.run(Some(&mut judge))?;
    Ok((judge.finish(outputs.iter().map(|(_, tensor)| &tensor.0))?, outputs))
}

/// How far each of `outputs`, which `session` gave for `inputs`, is from what the model gives on
/// the interpreter, as it is written.
pub fn end_to_end(
    session: &Session,
    inputs: &[(&str, TensorView)],
    outputs: &Outputs,
) -> Result<Vec<Deviation>> {
    let options =
        Options { quantization: None, kv_cache: Default::default(), ..session.0.options.clone() };
    let options = options.precision(Precision::Full).interpret(true).threads(1);
    let expected = Session::new(&session.0.model, &options)?.run(inputs)?;
    expected.iter().zip(outputs.iter()).map(|((_, a), (_, b))| deviation(&a.0, &b.0)).collect()
}
