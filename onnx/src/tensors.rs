//! A file's tensors, as constants.

use std::sync::Arc;

use foldhash::HashMap;
use graphc_ir::{
    Constant, DType, DataFile, DataFolder, Limits, List, Origin, Result, Tensor, bail, byte_count,
    ensure, error,
};

use crate::mistaken::mistaken_kind;
use crate::proto::{self, text};

/// A file up to this size is read whole, so that the model does not depend on it afterwards.
pub const LARGEST_COPIED_FILE: u64 = 16 << 20;

/// The element type with this number in `TensorProto.DataType`.
pub fn dtype_of(code: i64) -> Result<DType> {
    let lacking = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        4 => return Ok(DType::U16),
        5 => return Ok(DType::I16),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        12 => return Ok(DType::U32),
        13 => return Ok(DType::U64),
        16 => return Ok(DType::BF16),
        8 => "strings",
        14 | 15 => "complex numbers",
        17..=20 | 24 => "8-bit floats",
        21 | 22 => "4-bit integers, other than as quantised values,",
        23 => "4-bit floats",
        25 | 26 => "2-bit integers",
        27 | 28 => "6-bit floats",
        _ => bail!(Invalid, "there is no element type {code}"),
    };
    bail!(Unsupported, "{lacking} are not supported")
}

/// If the number is that of a 4-bit integer type, the byte type that stands for it.
pub fn nibble_dtype_of(code: i64) -> Option<DType> {
    match code {
        21 => Some(DType::U8),
        22 => Some(DType::I8),
        _ => None,
    }
}

/// Makes the constants of one model.
pub struct TensorReader<'a> {
    own_file: Option<Arc<DataFile>>,
    folder: Option<&'a mut DataFolder>,
    limits: Limits,
    /// By the address of their message, which each call of a function meets again.
    made: HashMap<usize, Constant>,
    copied_bytes: u64,
}

impl<'a> TensorReader<'a> {
    /// A reader for the model in `own_file`, which finds external data in `folder`.
    pub fn new(
        own_file: Option<Arc<DataFile>>,
        folder: Option<&'a mut DataFolder>,
        limits: &Limits,
    ) -> Self {
        Self { own_file, folder, limits: *limits, made: HashMap::default(), copied_bytes: 0 }
    }

    /// The constant that `tensor` describes.
    pub fn dense(&mut self, tensor: &proto::Tensor) -> Result<Constant> {
        let address = std::ptr::from_ref(tensor).addr();
        if let Some(constant) = self.made.get(&address) {
            return Ok(constant.clone());
        }
        let place =
            |error: graphc_ir::Error| error.within(format!("tensor {}", text(&tensor.name)));
        let constant = self.decode(tensor).map_err(place)?;
        self.made.insert(address, constant.clone());
        Ok(constant)
    }

    /// The constant that `tensor` describes, with its zeros written out.
    pub fn sparse(&mut self, tensor: &proto::SparseTensor) -> Result<Constant> {
        let shape = self.shape(&tensor.dims)?;
        let values = self.dense(&tensor.values)?.load()?;
        let indices = self.dense(&tensor.indices)?.load()?;
        let (dtype, size) = (values.dtype(), values.dtype().size());
        let bytes = byte_count(dtype, &shape)?;
        ensure!(bytes <= self.limits.folding, Limit, "a sparse tensor has {bytes} bytes in full");
        self.count_copy(bytes)?;

        // Each index is a row-major position, or else has one coordinate per axis.
        let extents = if indices.shape().len() == 1 { vec![bytes / size] } else { shape.clone() };
        let indices = indices.to_integers()?;
        let fits = !extents.is_empty() && indices.len() == values.elements() * extents.len();
        ensure!(fits, Invalid, "a sparse tensor has not one index for each value");
        let dense = Tensor::build(dtype, &shape, |dense| {
            for (index, value) in indices.chunks(extents.len()).zip(values.bytes().chunks(size)) {
                let mut position = 0;
                for (&at, &extent) in index.iter().zip(&extents) {
                    let is_inside = (0..extent as i64).contains(&at);
                    ensure!(is_inside, Invalid, "the sparse index {at} is out of range");
                    position = position * extent + at as usize;
                }
                dense[position * size..][..size].copy_from_slice(value);
            }
            Ok(())
        });
        Ok(dense?.into())
    }

    fn shape(&self, dims: &[i64]) -> Result<Vec<usize>> {
        ensure!(dims.len() <= self.limits.rank, Limit, "it has over {} axes", self.limits.rank);
        let shape: Result<_, _> = dims.iter().map(|&extent| usize::try_from(extent)).collect();
        shape.map_err(|_| error!(Invalid, "{} is no shape", List(dims)))
    }

    fn count_copy(&mut self, bytes: usize) -> Result<()> {
        self.copied_bytes += bytes as u64;
        let most = self.limits.memory;
        ensure!(self.copied_bytes <= most, Limit, "the weights take more than {most} bytes");
        Ok(())
    }

    fn decode(&mut self, tensor: &proto::Tensor) -> Result<Constant> {
        let (code, shape) = (tensor.data_type.into(), self.shape(&tensor.dims)?);
        let Some(dtype) = nibble_dtype_of(code) else {
            return self.elements(tensor, dtype_of(code)?, &shape);
        };
        let pairs = self.elements(tensor, DType::U8, &[byte_count(dtype, &shape)?.div_ceil(2)])?;
        Constant::new(dtype, &shape, Origin::Nibbles(pairs))
    }

    fn elements(
        &mut self,
        tensor: &proto::Tensor,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Constant> {
        let (bytes, raw) = (byte_count(dtype, shape)?, &tensor.raw_data);
        if tensor.is_external {
            let (file, offset) = self.locate(&tensor.external_data, bytes as u64)?;
            let stays = bytes > Constant::SMALL && file.size() > LARGEST_COPIED_FILE;
            let constant = Constant::new(dtype, shape, Origin::File { file, offset })?;
            if stays {
                return Ok(constant);
            }
            self.count_copy(bytes)?;
            return Ok(constant.load()?.into());
        }
        if let (Some(file), Some(proto::FileRange { offset, length })) =
            (&self.own_file, tensor.place)
        {
            let fits = length == bytes as u64;
            ensure!(fits, Invalid, "{dtype}{} is {bytes} bytes, not {length}", List(shape));
            return Constant::new(dtype, shape, Origin::File { file: file.clone(), offset });
        }
        let elements = match raw.is_empty() {
            true => typed_elements(tensor, dtype, shape)?,
            false => Tensor::from_bytes(dtype, shape, raw)?,
        };
        self.count_copy(bytes)?;
        Ok(elements.into())
    }

    /// The file and offset of external data of this many bytes.
    fn locate(&mut self, entries: &[proto::Entry], bytes: u64) -> Result<(Arc<DataFile>, u64)> {
        let entry = |key: &str| entries.iter().find(|x| x.key == key).map(|x| text(&x.value));
        let number = |key: &str, default: u64| match entry(key) {
            Some(digits) => digits.parse().map_err(|_| error!(Invalid, "{digits:?} is no {key}")),
            None => Ok(default),
        };
        let Some(name) = entry("location") else { bail!(Invalid, "its data has no location") };
        let Some(folder) = &mut self.folder else {
            bail!(Input, "its data is in the file {name}, but no folder was given to find that in")
        };
        let file = folder.open(&name)?;
        let (offset, length) = (number("offset", 0)?, number("length", bytes)?);
        ensure!(length == bytes || length == 0, Invalid, "it takes {bytes} bytes, not {length}");
        if offset.saturating_add(bytes) > file.size() {
            let mut start = vec![0; file.size().min(64) as usize];
            file.read(0, &mut start)?;
            let is_text = start.is_ascii();
            let kind = mistaken_kind(&start).filter(|_| is_text).unwrap_or("truncated");
            bail!(Invalid, "its data file {name} is {kind}");
        }
        Ok((file, offset))
    }
}

/// The elements of a tensor that lists them in a field for their type.
fn typed_elements(tensor: &proto::Tensor, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let narrowed = |words: &[u8], word: usize| -> Vec<u8> {
        words.chunks(word).flat_map(|word| &word[..dtype.size()]).copied().collect()
    };
    let bytes = match dtype {
        DType::F32 => bytemuck::cast_slice(&tensor.float_data),
        DType::F64 => bytemuck::cast_slice(&tensor.double_data),
        DType::I64 => bytemuck::cast_slice(&tensor.int64_data),
        DType::U32 | DType::U64 => &narrowed(bytemuck::cast_slice(&tensor.uint64_data), 8)[..],
        _ => &narrowed(bytemuck::cast_slice(&tensor.int32_data), 4)[..],
    };
    Tensor::from_bytes(dtype, shape, bytes)
}
