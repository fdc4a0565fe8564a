//! Reading tensor files, and writing any file.
//!
//! The fuzzer includes this module by its path, so it uses nothing else of this crate.

mod budget;
mod npy;
mod npz;
mod safetensors;

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use graphc_ir::{Error, Result, Tensor, bail, error};

pub(super) use budget::Budget;

/// A kind of file that holds named tensors.
#[derive(Clone, Copy)]
pub(super) enum Format {
    Npz,
    Safetensors,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("npz") => Ok(Self::Npz),
            Some("safetensors") => Ok(Self::Safetensors),
            _ => bail!(Input, "{} must end in .npz or .safetensors", path.display()),
        }
    }

    pub fn read(self, source: impl Read + Seek, budget: Budget) -> Result<Vec<(String, Tensor)>> {
        match self {
            Self::Npz => npz::read(source, budget),
            Self::Safetensors => safetensors::read(source, budget),
        }
    }

    pub fn write(self, file: &mut dyn Write, tensors: &[(&str, &Tensor)]) -> io::Result<()> {
        match self {
            Self::Npz => npz::write(file, tensors),
            Self::Safetensors => safetensors::write(file, tensors),
        }
    }
}

fn io_error(cause: impl std::fmt::Display) -> Error {
    error!(Io, "{cause}")
}

pub(super) fn read(path: &Path, budget: Budget) -> Result<Vec<(String, Tensor)>> {
    let format = Format::of(path)?;
    let source = File::open(path).map(BufReader::new).map_err(io_error);
    let tensors = source.and_then(|source| format.read(source, budget));
    tensors.map_err(|error| error.within(format_args!("can't read {}", path.display())))
}

pub(super) fn write(path: &Path, tensors: &[(&str, &Tensor)]) -> Result<()> {
    let format = Format::of(path)?;
    replace(path, |file| format.write(file, tensors))
}

/// Has `fill` write a new file, which takes the place of `path` only once it is complete.
pub(super) fn replace(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let write = |file: &File| {
        let mut buffered = BufWriter::new(file);
        fill(&mut buffered)?;
        buffered.flush()
    };
    let attempt = || {
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            // A pipe or a device must stay what it is.
            return write(&File::options().write(true).open(path)?);
        }
        if old.as_ref().is_some_and(|old| old.permissions().readonly()) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        // A link stays a link, and its target is replaced.
        let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let draft = tempfile::Builder::new()
            .prefix(".graphc")
            .make_in(target.parent().unwrap_or(&target), |name| File::create_new(name))?;
        old.into_iter().try_for_each(|old| draft.as_file().set_permissions(old.permissions()))?;
        write(draft.as_file())?;
        draft.persist(&target).map(drop).map_err(|failure| failure.error)
    };
    attempt().map_err(|cause| error!(Io, "can't write {}: {cause}", path.display()))
}
