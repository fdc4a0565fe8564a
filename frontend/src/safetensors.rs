//! The header of a safetensors file: its length, and a JSON table of the tensors that follow it.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom};

use graphc_ir::{DType, List, Result, bail, byte_count, ensure, error};
use serde::{Deserialize, Serialize};

/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;

/// The key in a header that is no tensor's name.
pub const RESERVED_NAME: &str = "__metadata__";

/// A tensor, as a header spells it.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Entry {
    /// The name of a [`DType`] in capitals.
    pub dtype: String,
    pub shape: Vec<usize>,
    pub data_offsets: [u64; 2],
}

/// A tensor that lies wholly in its file.
#[allow(missing_docs)]
pub struct Stored {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// From the start of the file.
    pub offset: u64,
}

/// The entries in the order of their bytes.
fn parse(source: impl Read) -> serde_json::Result<Vec<(String, Entry)>> {
    let mut header: BTreeMap<String, serde_json::Value> = serde_json::from_reader(source)?;
    header.remove(RESERVED_NAME);
    let entries = header.into_iter().map(|(name, json)| Ok((name, Entry::deserialize(json)?)));
    let mut entries = entries.collect::<serde_json::Result<Vec<_>>>()?;
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    Ok(entries)
}

/// Lists a file's tensors, and leaves `source` at the first. They follow each other without gaps.
pub fn read_header(mut source: impl Read + Seek) -> Result<Vec<Stored>> {
    let size = source.seek(SeekFrom::End(0)).and_then(|size| source.rewind().map(|()| size));
    let size = size.map_err(|cause| error!(Io, "{cause}"))?;
    let mut length = [0; 8];
    let is_whole = source.read_exact(&mut length).is_ok();
    let length = u64::from_le_bytes(length);
    let rest = size.checked_sub(length.saturating_add(8));
    let Some(given) = rest.filter(|_| is_whole && length <= MOST_HEADER_BYTES) else {
        bail!(Input, "it is no .safetensors file")
    };
    let entries = parse(source.take(length))
        .map_err(|cause| error!(Input, "its header is damaged: {cause}"))?;
    let needed = entries.iter().map(|(_, entry)| entry.data_offsets[1]).fold(0, u64::max);
    ensure!(needed == given, Input, "its tensors are {needed} bytes, not {given}");

    let mut position = 0;
    let locate = |(name, Entry { dtype, shape, data_offsets: [start, end] })| {
        let Ok(dtype) = dtype.to_lowercase().parse::<DType>() else {
            bail!(Unsupported, "{name:?} has elements of type {dtype:?}")
        };
        let bytes = byte_count(dtype, &shape)? as u64;
        let fits = start == position && end.checked_sub(start) == Some(bytes);
        ensure!(fits, Input, "the offsets of {name:?} don't suit {dtype}{}", List(&shape));
        position = end;
        Ok(Stored { name, dtype, shape, offset: 8 + length + start })
    };
    entries.into_iter().map(locate).collect()
}
