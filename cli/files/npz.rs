//! NumPy's zip archives of arrays.

use std::io::{self, Read, Seek, Write};

use graphc_ir::{Result, Tensor, error};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Budget, io_error, npy};

pub(super) fn read(source: impl Read + Seek, mut budget: Budget) -> Result<Vec<(String, Tensor)>> {
    let mut archive =
        ZipArchive::new(source).map_err(|cause| error!(Input, "it is no .npz archive: {cause}"))?;
    let entries = 0..archive.len();
    let read_entry = |index| {
        let mut entry = archive.by_index(index).map_err(io_error)?;
        let name = String::from_utf8_lossy(entry.name_raw());
        let (name, size) = (name.strip_suffix(".npy").unwrap_or(&name).to_owned(), entry.size());
        let tensor = npy::read(&mut entry, size, &mut budget)
            .map_err(|error| error.within(format_args!("{name:?}")))?;
        Ok((name, tensor))
    };
    entries.map(read_entry).collect()
}

pub(super) fn write(file: &mut dyn Write, tensors: &[(&str, &Tensor)]) -> io::Result<()> {
    let mut archive = ZipWriter::new_stream(file);
    for &(name, tensor) in tensors {
        let entry = format!("{name}.npy");
        if entry.contains('\0') || entry.len() > usize::from(u16::MAX) {
            let message = format!("NumPy can't read the name {name:?}; use a .safetensors file");
            return Err(io::Error::other(message));
        }
        // A careless program that unpacks the archive would write outside its folder.
        if entry.split(['/', '\\']).any(|part| part == "..") {
            let message =
                format!("{name:?} is no safe name in an archive; use a .safetensors file");
            return Err(io::Error::other(message));
        }
        let header = npy::header(name, tensor)?;
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(header.len() + tensor.bytes().len() >= u32::MAX as usize);
        archive.start_file(entry, options)?;
        archive.write_all(&header)?;
        archive.write_all(tensor.bytes())?;
    }
    Ok(archive.finish().map(drop)?)
}
