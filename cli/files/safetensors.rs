//! The safetensors format: the length of a JSON header, the header, and the tensors' bytes.
//!
//! Tensors go straight between the file and their own memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom, Write};

use graphc_ir::{DType, List, Result, Tensor, bail, ensure, error};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Budget, io_error};

/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;
const RESERVED_NAME: &str = "__metadata__";

#[derive(Serialize, Deserialize)]
struct Entry {
    /// The name of a [`DType`] in capitals.
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

/// The entries in the order of their bytes.
fn read_header(source: impl Read) -> serde_json::Result<Vec<(String, Entry)>> {
    let mut header: BTreeMap<String, serde_json::Value> = serde_json::from_reader(source)?;
    header.remove(RESERVED_NAME);
    let entries = header.into_iter().map(|(name, json)| Ok((name, Entry::deserialize(json)?)));
    let mut entries = entries.collect::<serde_json::Result<Vec<_>>>()?;
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    Ok(entries)
}

pub(super) fn read(
    mut source: impl Read + Seek,
    mut budget: Budget,
) -> Result<Vec<(String, Tensor)>> {
    let size = source.seek(SeekFrom::End(0)).map_err(io_error)?;
    source.rewind().map_err(io_error)?;
    let mut length = [0; 8];
    let is_whole = source.read_exact(&mut length).is_ok();
    let length = u64::from_le_bytes(length);
    let rest = size.checked_sub(length.saturating_add(8));
    let Some(given) = rest.filter(|_| is_whole && length <= MOST_HEADER_BYTES) else {
        bail!(Input, "it is no .safetensors file")
    };
    let entries = read_header(source.by_ref().take(length))
        .map_err(|cause| error!(Input, "its header is damaged: {cause}"))?;
    let needed = entries.iter().map(|(_, entry)| entry.data_offsets[1]).fold(0, u64::max);
    ensure!(needed == given, Input, "its tensors are {needed} bytes, not {given}");

    let mut position = 0;
    let read_tensor = |(name, Entry { dtype, shape, data_offsets: [start, end] })| {
        let Ok(dtype) = dtype.to_lowercase().parse::<DType>() else {
            bail!(Unsupported, "{name:?} has elements of type {dtype:?}")
        };
        let bytes = budget.spend(dtype, &shape)? as u64;
        let fits = start == position && end.checked_sub(start) == Some(bytes);
        ensure!(fits, Input, "the offsets of {name:?} don't suit {dtype}{}", List(&shape));
        position = end;
        let fill = |bytes: &mut [u8]| source.read_exact(bytes).map_err(io_error);
        Ok((name, Tensor::build(dtype, &shape, fill)?))
    };
    entries.into_iter().map(read_tensor).collect()
}

pub(super) fn write(file: &mut dyn Write, tensors: &[(&str, &Tensor)]) -> io::Result<()> {
    if tensors.iter().any(|&(name, _)| name == RESERVED_NAME) {
        return Err(io::Error::other(format!("{RESERVED_NAME} is reserved; use an .npz file")));
    }
    // With the widest elements first, every tensor is aligned.
    let tensors = tensors.iter().sorted_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let (mut entries, mut end) = (BTreeMap::new(), 0);
    for &(name, tensor) in tensors.clone() {
        let data_offsets = [end, end + tensor.bytes().len() as u64];
        end = data_offsets[1];
        let dtype = tensor.dtype().to_string().to_uppercase();
        entries.insert(name, Entry { dtype, shape: tensor.shape().into(), data_offsets });
    }
    let mut header = serde_json::to_vec(&entries)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    tensors.into_iter().try_for_each(|(_, tensor)| file.write_all(tensor.bytes()))
}
