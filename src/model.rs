//! Loading models.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use graphc_frontend::Presence;
use graphc_ir::{DType, DataFolder, Dim, FileVersion, Limits, Result, bail, text};
use graphc_runtime::WeightStore;

use crate::{Extent, checkpoint};

/// An input or output, as the model declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// The type of its elements. An output may not declare that.
    pub dtype: Option<DType>,
    /// Its axes, if it declares them.
    pub shape: Option<Vec<Extent>>,
}

fn port(port: &graphc_frontend::Port) -> Port {
    let extent = |dim: &Dim| match Extent::of(dim.clone()) {
        Extent::Computed { dim } => Extent::Named(dim.to_string()),
        plain => plain,
    };
    let shape = port.shape.as_ref().map(|shape| shape.iter().map(extent).collect());
    Port { name: port.name.clone(), dtype: port.dtype, shape }
}

#[derive(Debug)]
pub(crate) struct Loaded {
    pub ir: graphc_frontend::Model,
    pub limits: Limits,
    pub store: Arc<WeightStore>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

/// A graph and its weights, not yet compiled for any shape.
///
/// Clones are cheap, and all sessions of one model share its packed weights.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Loaded>);

impl Model {
    pub(crate) fn new(ir: graphc_frontend::Model, limits: Limits) -> Self {
        Self::with_bytes_in_memory(ir, limits, 0)
    }

    fn with_bytes_in_memory(ir: graphc_frontend::Model, limits: Limits, bytes: u64) -> Self {
        let files = ir.file.iter().chain(ir.data_files.values());
        let in_files: u64 = files.flat_map(|file| file.path().metadata()).map(|x| x.len()).sum();
        Self::with_store(ir, limits, WeightStore::for_model(bytes + in_files).into())
    }

    pub(crate) fn with_store(
        ir: graphc_frontend::Model,
        limits: Limits,
        store: Arc<WeightStore>,
    ) -> Self {
        let is_listed = |port: &&graphc_frontend::Port| port.presence != Presence::Defaulted;
        let [inputs, outputs] = [&ir.inputs, &ir.outputs]
            .map(|ports| ports.iter().filter(is_listed).map(port).collect());
        Self(Arc::new(Loaded { ir, limits, store, inputs, outputs }))
    }

    /// Loads a Hugging Face checkpoint, as its folder or its `config.json`; or a `.gir` file; or an
    /// ONNX file of any other name.
    ///
    /// Large weights are read from the file when they are first needed. It may be renamed, replaced
    /// or deleted meanwhile, but a compilation that finds other weights there fails.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with_limits(path, Limits::default())
    }

    /// As [`load`](Self::load), under other limits, which also hold for the model's sessions.
    pub fn load_with_limits(path: impl AsRef<Path>, limits: Limits) -> Result<Self> {
        Self::load_part(path, None, limits)
    }

    /// As [`load_with_limits`](Self::load_with_limits), but of one part of a checkpoint that has
    /// several: Whisper's `"encoder"` or `"decoder"`.
    pub fn load_part(path: impl AsRef<Path>, part: Option<&str>, limits: Limits) -> Result<Self> {
        let path = path.as_ref();
        if let Some(folder) = checkpoint::folder_of(path) {
            return Ok(Self::new(checkpoint::load(folder, part, limits)?, limits));
        }
        if let Some(part) = part {
            bail!(Input, "{} is no checkpoint's folder, and has no part {part:?}", path.display());
        }
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gir")) {
            return Ok(Self::new(graphc_onnx::load(path, &limits)?, limits));
        }
        let (file, mut folder) = (FileVersion::of(path)?, DataFolder::of(path));
        let graph = text::parse(&text::read(path)?.0, Some(&mut folder), limits)
            .map_err(|error| error.within(path.display()))?;
        let (file, data_files) = (Some(file), folder.versions());
        Ok(Self::new(graphc_frontend::Model { file, data_files, ..graph.into() }, limits))
    }

    /// Reads an ONNX model that has no external data.
    pub fn from_onnx(bytes: &[u8]) -> Result<Self> {
        Self::from_onnx_in(bytes, None)
    }

    /// Reads an ONNX model whose external data, if it has any, lies in `folder`.
    #[doc(hidden)]
    pub fn from_onnx_in(bytes: &[u8], folder: Option<&Path>) -> Result<Self> {
        let limits = Limits::default();
        let mut folder = folder.map(|folder| DataFolder::of(&folder.join("model.onnx")));
        let ir = graphc_onnx::from_bytes(bytes, folder.as_mut(), &limits)?;
        let data_files = folder.map(|folder| folder.versions()).unwrap_or_default();
        let ir = graphc_frontend::Model { data_files, ..ir };
        Ok(Self::with_bytes_in_memory(ir, limits, bytes.len() as u64))
    }

    /// Parses the text of a `.gir` file that refers to no other file.
    pub fn from_gir(source: &str) -> Result<Self> {
        let limits = Limits::default();
        Ok(Self::new(text::parse(source, None, limits)?.into(), limits))
    }

    /// Its inputs, in order. A run may leave out those of an optional type.
    ///
    /// An ONNX input that has an initialiser is not among them, though a run may give it.
    pub fn inputs(&self) -> &[Port] {
        &self.0.inputs
    }

    /// Its outputs, in order. A run gives one that is listed twice only once.
    pub fn outputs(&self) -> &[Port] {
        &self.0.outputs
    }

    /// The name of a dimension as its file has it. It is empty for one that has none there.
    #[doc(hidden)]
    pub fn declared_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.0.ir.source.placeholder(name).unwrap_or(name)
    }

    /// The inputs that have an initialiser.
    #[doc(hidden)]
    pub fn defaulted_inputs(&self) -> Vec<Port> {
        let inputs = self.0.ir.inputs.iter();
        inputs.filter(|input| input.presence == Presence::Defaulted).map(port).collect()
    }

    /// The type of each input that a run may give.
    #[doc(hidden)]
    pub fn input_types(&self) -> impl Iterator<Item = (&str, DType)> {
        self.0.ir.inputs.iter().filter_map(|port| Some((port.name.as_str(), port.dtype?)))
    }

    /// The file that it was loaded from, and those of its external data by name.
    #[doc(hidden)]
    pub fn files(&self) -> (Option<&FileVersion>, &BTreeMap<String, FileVersion>) {
        (self.0.ir.file.as_ref(), &self.0.ir.data_files)
    }

    /// What an ONNX file says of itself: `producer_name`, `graph_name`, `domain`, `description`,
    /// `graph_description` and `version`, and its own properties with `custom.` before their keys.
    /// A checkpoint has its `model_type` as `graph_name`, and its `part`.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.ir.metadata.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}
