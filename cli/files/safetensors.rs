//! The safetensors format: the length of a JSON header, the header, and the tensors' bytes.
//!
//! Tensors go straight between the file and their own memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Read, Seek, Write};

use graphc_frontend::safetensors::{Entry, RESERVED_NAME, Stored, read_header};
use graphc_ir::{Result, Tensor};
use itertools::Itertools;

use super::{Budget, io_error};

pub(super) fn read(
    mut source: impl Read + Seek,
    mut budget: Budget,
) -> Result<Vec<(String, Tensor)>> {
    let stored = read_header(&mut source)?;
    let read_tensor = |Stored { name, dtype, shape, .. }| {
        budget.spend(dtype, &shape)?;
        let fill = |bytes: &mut [u8]| source.read_exact(bytes).map_err(io_error);
        Ok((name, Tensor::build(dtype, &shape, fill)?))
    };
    stored.into_iter().map(read_tensor).collect()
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
