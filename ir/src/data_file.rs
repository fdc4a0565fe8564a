//! A file of weights, read when they are needed.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use crate::{Error, Result, ensure, error};

/// An open file that constants refer to.
///
/// It is read and never mapped, since a mapping can change under its reader. Renaming, replacing
/// or deleting the file does no harm; writing into it makes later reads fail.
#[derive(Debug)]
pub struct DataFile {
    name: String,
    path: PathBuf,
    file: Mutex<File>,
    stamp: Stamp,
}

type Stamp = (u64, Option<SystemTime>);

fn stamp_of(file: &File) -> std::io::Result<Stamp> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}

fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    error!(Io, "can't read {}: {cause}", path.display())
}

impl DataFile {
    /// Opens `name` in `folder`. A name that leads out of the folder is refused.
    pub fn open(folder: &Path, name: &str) -> Result<Arc<Self>> {
        let stays_inside = Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(stays_inside, Invalid, "the data file {name:?} lies outside the model's folder");
        let path = folder.join(name);
        // Opening a pipe would block.
        let metadata = path.metadata().map_err(|cause| unreadable(&path, cause))?;
        ensure!(metadata.is_file(), Io, "{} is not a file", path.display());
        let file = File::open(&path).map_err(|cause| unreadable(&path, cause))?;
        let stamp = stamp_of(&file).map_err(|cause| unreadable(&path, cause))?;
        Ok(Arc::new(Self { name: name.to_owned(), path, file: Mutex::new(file), stamp }))
    }

    /// The path from the model's folder.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.stamp.0
    }

    /// Fills `bytes` from `offset`.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(bytes));
        ensure!(
            stamp_of(&file).is_ok_and(|stamp| stamp == self.stamp),
            Io,
            "{} was changed after the model was loaded; load it again",
            self.path.display()
        );
        outcome.map_err(|cause| unreadable(&self.path, cause))
    }
}
