//! Weights that stay in a safetensors file until they are packed.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::BufReader;
use std::path::{Component, Path};
use std::sync::Arc;

use graphc_frontend::safetensors::{Stored, read_header};
use graphc_ir::{
    Constant, DType, DataFile, Error, ErrorKind, FileVersion, Origin, Result, bail, ensure, error,
    text,
};
use itertools::Itertools;

use crate::Tensor;

/// A tensor for [`Builder::weight`](crate::Builder::weight), in a file or in memory. Clones are
/// cheap.
#[derive(Clone)]
pub struct Weight(pub(crate) Constant);

impl Weight {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// Reads the elements.
    pub fn load(&self) -> Result<Tensor> {
        self.0.load().map(Tensor)
    }

    /// The unsigned integers of 4 or 8 `bits` that its integers hold, the lowest first, as u8 along
    /// the last axis. Those of 4 bits stay that narrow in a
    /// [`quantized_matmul`](crate::Builder::quantized_matmul).
    pub fn unpacked(&self, bits: usize) -> Result<Self> {
        let (packed, mut shape) = (&self.0, self.shape().to_vec());
        ensure!(matches!(bits, 4 | 8), Unsupported, "{bits}-bit integers can't be unpacked");
        let (true, Some(last)) = (self.dtype().is_integer(), shape.last_mut()) else {
            bail!(Invalid, "{} holds no rows of packed integers", packed.ty())
        };
        *last *= self.dtype().size();
        let origin = match packed.origin() {
            Origin::File { file, offset } => Origin::File { file: file.clone(), offset: *offset },
            _ => Origin::Memory(packed.load()?.reinterpreted(DType::U8, &shape)?),
        };
        let bytes = Constant::new(DType::U8, &shape, origin)?;
        if bits == 8 {
            return Ok(Self(bytes));
        }
        shape.last_mut().into_iter().for_each(|last| *last *= 2);
        Constant::new(DType::U8, &shape, Origin::Nibbles(bytes)).map(Self)
    }
}

/// Shares the tensor's elements.
impl From<Tensor> for Weight {
    fn from(tensor: Tensor) -> Self {
        Self(tensor.0.into())
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.ty())
    }
}

/// The tensors of a safetensors file, or of all the shards of one, by name.
///
/// Only the headers are read at first. A file may then be renamed, replaced or deleted, but a
/// compilation that finds other weights in it fails.
#[derive(Clone, Debug, Default)]
pub struct Weights {
    tensors: BTreeMap<String, Weight>,
    /// By their names in their folder.
    pub(crate) files: BTreeMap<String, FileVersion>,
}

#[derive(serde::Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Weights {
    /// Opens a safetensors file, or a `.json` index such as `model.safetensors.index.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut weights) = (path.as_ref(), Self::default());
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if !name.to_ascii_lowercase().ends_with(".json") {
            weights.add_file(path, &name)?;
            return Ok(weights);
        }
        weights.files.insert(name.to_string(), FileVersion::of(path)?);
        let Index { weight_map } = serde_json::from_str(&text::read(path)?.0).map_err(|cause| {
            error!(Invalid, "{} is no index of shards: {cause}", path.display())
        })?;
        for shard in weight_map.values().unique() {
            let descends = Path::new(shard).components().all(|x| matches!(x, Component::Normal(_)));
            ensure!(descends, Invalid, "the shard {shard:?} lies outside the folder of {name}");
            weights.add_file(&path.with_file_name(shard), shard)?;
        }
        let lost = weight_map.iter().find(|(tensor, _)| !weights.tensors.contains_key(*tensor));
        if let Some((tensor, shard)) = lost {
            bail!(Invalid, "{name} puts the tensor {tensor:?} in {shard}, which lacks it");
        }
        Ok(weights)
    }

    fn add_file(&mut self, path: &Path, name: &str) -> Result<()> {
        let file = Arc::new(DataFile::open(path, name)?);
        let source = File::open(path).map_err(|cause| error!(Io, "{cause}"));
        let header = source.and_then(|source| read_header(BufReader::new(source)));
        let header = header.map_err(|error| match error.kind() {
            ErrorKind::Input => Error::new(ErrorKind::Invalid, error.to_string()),
            _ => error,
        });
        let header = header.map_err(|error| error.within(path.display()))?;
        ensure!(file.version().is_current(), Io, "{} changed as it was opened", path.display());
        for Stored { name: tensor, dtype, shape, offset } in header {
            let origin = Origin::File { file: file.clone(), offset };
            let weight = Weight(Constant::new(dtype, &shape, origin)?);
            let is_new = self.tensors.insert(tensor.clone(), weight).is_none();
            ensure!(is_new, Invalid, "the tensor {tensor:?} is in {name} and in another shard");
        }
        self.files.insert(name.to_owned(), file.version().clone());
        Ok(())
    }

    /// The names of the tensors, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Result<&Weight> {
        self.tensors.get(name).ok_or_else(|| error!(Invalid, "there is no tensor {name:?}"))
    }
}
