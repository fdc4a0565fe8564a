//! NumPy's format for one array.

use std::io::{self, Read};

use graphc_ir::{DType, List, Result, Tensor, bail, ensure, error};
use itertools::Itertools;

use super::{Budget, io_error};

const MAGIC: &[u8] = b"\x93NUMPY";
const MOST_HEADER_BYTES: usize = u16::MAX as usize;
const NATIVE_ORDER: char = if cfg!(target_endian = "little") { '<' } else { '>' };

const TYPES: [(&str, DType); 12] = [
    ("b1", DType::Bool),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
];

struct Header {
    dtype: DType,
    is_swapped: bool,
    is_column_major: bool,
    shape: Vec<usize>,
}

/// What follows `key` in the text of a Python dictionary.
fn field<'a>(dictionary: &'a str, key: &str) -> Option<&'a str> {
    let (_, rest) = dictionary.split_once(key)?;
    Some(rest.strip_prefix(['\'', '"'])?.trim_start().strip_prefix(':')?.trim_start())
}

impl Header {
    /// Parses text such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
    fn parse(text: &str) -> Result<Self> {
        let damaged = || error!(Input, "its header is damaged");
        let description = field(text, "descr").ok_or_else(damaged)?;
        let is_plain = description.starts_with(['\'', '"']);
        ensure!(is_plain, Unsupported, "its elements are of a structured type, and not numbers");
        let description = description.split(['\'', '"']).nth(1).ok_or_else(damaged)?;
        let code = description.trim_start_matches(['<', '>', '|', '=']);
        let Some(&(_, dtype)) = TYPES.iter().find(|(own, _)| *own == code) else {
            bail!(Unsupported, "its elements, {description:?}, are not bools, integers or floats")
        };
        let is_column_major = match field(text, "fortran_order") {
            Some(rest) if rest.starts_with("True") => true,
            Some(rest) if rest.starts_with("False") => false,
            _ => return Err(damaged()),
        };
        let tuple = field(text, "shape").and_then(|rest| rest.strip_prefix('(')?.split_once(')'));
        let extents = tuple.ok_or_else(damaged)?.0.trim().split_terminator(',');
        let shape = extents.map(|extent| extent.trim().parse().map_err(|_| damaged()));
        Ok(Self {
            dtype,
            is_swapped: description.starts_with(['<', '>'])
                && !description.starts_with(NATIVE_ORDER),
            is_column_major,
            shape: shape.try_collect()?,
        })
    }

    /// Reads the header, and returns it with its length.
    fn read(source: &mut impl Read) -> Result<(Self, usize)> {
        let (mut start, mut length) = ([0; 8], [0; 4]);
        let is_array = source.read_exact(&mut start).is_ok() && start.starts_with(MAGIC);
        ensure!(is_array, Input, "it is no NumPy array");
        let length_bytes = match start[6] {
            1 => 2,
            2 | 3 => 4,
            version => bail!(Unsupported, "it is in version {version} of NumPy's format"),
        };
        source.read_exact(&mut length[..length_bytes]).map_err(io_error)?;
        let length = u32::from_le_bytes(length) as usize;
        ensure!(length <= MOST_HEADER_BYTES, Input, "its header has {length} bytes");
        let mut text = vec![0; length];
        source.read_exact(&mut text).map_err(io_error)?;
        Ok((Self::parse(&String::from_utf8_lossy(&text))?, start.len() + length_bytes + length))
    }
}

/// Reads the array that is all `size` bytes of `source`.
pub(super) fn read(source: &mut impl Read, size: u64, budget: &mut Budget) -> Result<Tensor> {
    let (Header { dtype, is_swapped, is_column_major, shape }, start) = Header::read(source)?;
    let (needed, given) = (budget.spend(dtype, &shape)?, size.saturating_sub(start as u64));
    ensure!(
        needed as u64 == given,
        Input,
        "{dtype}{} is {needed} bytes, not {given}",
        List(&shape)
    );
    let stored = Tensor::build(dtype, &shape, |bytes| {
        source.read_exact(bytes).map_err(io_error)?;
        if is_swapped {
            bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        Ok(())
    })?;
    // An archive compares the checksum when its entry is read to the end.
    ensure!(source.read(&mut [0]).map_err(io_error)? == 0, Input, "it is longer than it says");
    if is_column_major { to_row_major(&stored) } else { Ok(stored) }
}

fn to_row_major(stored: &Tensor) -> Result<Tensor> {
    let size = stored.dtype().size();
    let long_axes = stored.shape().iter().rev().filter(|&&extent| extent > 1).collect_vec();
    Tensor::build(stored.dtype(), stored.shape(), |bytes| {
        for (position, element) in bytes.chunks_exact_mut(size).enumerate() {
            let along = |(rest, source), &&extent| (rest / extent, source * extent + rest % extent);
            let (_, source): (usize, usize) = long_axes.iter().fold((position, 0), along);
            element.copy_from_slice(&stored.bytes()[source * size..][..size]);
        }
        Ok(())
    })
}

/// What comes before the elements of `tensor`.
pub(super) fn header(name: &str, tensor: &Tensor) -> io::Result<Vec<u8>> {
    let dtype = tensor.dtype();
    let (code, _) = TYPES.iter().find(|(_, own)| *own == dtype).ok_or_else(|| {
        io::Error::other(format!("{name:?} is {dtype}, which NumPy lacks; use a .safetensors file"))
    })?;
    let shape = tensor.shape().iter().map(|extent| format!("{extent},")).join(" ");
    let text =
        format!("{{'descr': '{NATIVE_ORDER}{code}', 'fortran_order': False, 'shape': ({shape})}}");
    let before_text = MAGIC.len() + 4;
    let width = (before_text + text.len() + 1).next_multiple_of(64) - before_text - 1;
    let length = u16::try_from(width + 1).map_err(|_| io::Error::other("too many axes"))?;
    Ok([MAGIC, &[1, 0], &length.to_le_bytes(), format!("{text:width$}\n").as_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use super::Header;

    #[test]
    fn a_structured_type_is_refused_whatever_its_fields_are_called() {
        for fields in ["[('f4', '<i4')]", "[('x', '<f4')]", "('<f4', (1,))"] {
            let text = format!("{{'descr': {fields}, 'fortran_order': False, 'shape': (2,), }}");
            assert!(Header::parse(&text).err().unwrap().to_string().contains("structured"));
        }
    }
}
