//! From a file's bytes to a model.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use graphc_frontend::Model;
use graphc_ir::{DataFile, DataFolder, Error, FileVersion, Limits, Result, ensure, error};
use prost::Message;
use prost::bytes::Bytes;

use crate::mistaken::mistaken_kind;
use crate::proto::{self, text};
use crate::skim::skim;
use crate::tensors::{LARGEST_COPIED_FILE, TensorReader};
use crate::{operators, ports, resolve};

/// Loads an ONNX file. Its external data is looked for beside it.
///
/// The weights of a large file are not read until they are needed.
pub fn load(path: &Path, limits: &Limits) -> Result<Model> {
    let mut folder = DataFolder::of(path);
    let (bytes, version, file) = if path.is_file() {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let file = DataFile::open(path, &name)?;
        (read(&file)?, file.version().clone(), Some(Arc::new(file)))
    } else {
        (read_stream(path)?, FileVersion::of(path)?, None)
    };
    let model = import(bytes.into(), TensorReader::new(file, Some(&mut folder), limits), limits)
        .map_err(|error| error.within(path.display()))?;
    Ok(Model { file: Some(version), data_files: folder.versions(), ..model })
}

/// Loads an ONNX model from memory. Its external data, if any, is looked for in `folder`.
pub fn from_bytes(bytes: &[u8], folder: Option<&mut DataFolder>, limits: &Limits) -> Result<Model> {
    import(Bytes::copy_from_slice(bytes), TensorReader::new(None, folder, limits), limits)
}

fn read(file: &DataFile) -> Result<Vec<u8>> {
    if file.size() > LARGEST_COPIED_FILE {
        return skim(file);
    }
    let mut bytes = vec![0; file.size() as usize];
    file.read(0, &mut bytes)?;
    Ok(bytes)
}

fn read_stream(path: &Path) -> Result<Vec<u8>> {
    /// Protocol buffers end here, which bounds what is read from an endless stream.
    const LARGEST_MESSAGE: u64 = 2 << 30;
    let mut bytes = Vec::new();
    (File::open(path).and_then(|stream| stream.take(LARGEST_MESSAGE).read_to_end(&mut bytes)))
        .map_err(|cause| error!(Io, "can't read {}: {cause}", path.display()))?;
    Ok(bytes)
}

fn import(bytes: Bytes, tensors: TensorReader, limits: &Limits) -> Result<Model> {
    ensure!(cfg!(target_endian = "little"), Unsupported, "ONNX needs a little-endian CPU");
    let model = proto::Model::decode(bytes.clone()).map_err(|cause| not_onnx(&bytes, cause))?;
    let graph = model.graph.as_ref().ok_or_else(|| not_onnx(&bytes, "it has no graph"))?;
    let program = resolve::resolve(&model, graph, tensors, limits)?;
    Ok(Model {
        inputs: ports::inputs(graph, limits)?,
        outputs: graph.output.iter().map(ports::output).collect::<Result<_>>()?,
        size_hints: BTreeMap::new(),
        metadata: metadata(&model, graph),
        is_random: program.main.uses(operators::is_random),
        file: None,
        data_files: BTreeMap::new(),
        source: Box::new(program),
    })
}

fn not_onnx(bytes: &[u8], cause: impl std::fmt::Display) -> Error {
    match mistaken_kind(bytes) {
        Some(kind) => error!(Invalid, "this is not an ONNX model: it is {kind}"),
        None => error!(Invalid, "the file is truncated, damaged or not an ONNX model: {cause}"),
    }
}

fn metadata(model: &proto::Model, graph: &proto::Graph) -> BTreeMap<String, String> {
    let standard = [
        ("producer_name", &model.producer_name),
        ("domain", &model.domain),
        ("description", &model.doc_string),
        ("graph_name", &graph.name),
        ("graph_description", &graph.doc_string),
    ];
    let custom = (model.metadata_props.iter())
        .map(|entry| (format!("custom.{}", text(&entry.key)), &entry.value));
    (standard.into_iter().map(|(key, value)| (key.to_owned(), value)).chain(custom))
        .map(|(key, value)| (key, text(value).into_owned()))
        .chain([("version".to_owned(), model.model_version.to_string())])
        .collect()
}
