//! A file of weights, read when they are needed.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use twox_hash::XxHash3_64;

use crate::{Error, Result, ensure, error};

/// What the system says of a file. Only Unix fills the last three fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Stamp {
    size: u64,
    modified: Option<SystemTime>,
    inode: [u64; 2],
    links: u64,
    /// Unlike `modified`, this time can't be set back.
    status_changed: [i64; 2],
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        let (size, modified) = (metadata.len(), metadata.modified().ok());
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            let (inode, links) = ([metadata.dev(), metadata.ino()], metadata.nlink());
            let status_changed = [metadata.ctime(), metadata.ctime_nsec()];
            Self { size, modified, inode, links, status_changed }
        }
        #[cfg(not(unix))]
        Self { size, modified, ..Self::default() }
    }
}

/// A file as it was at one time.
#[derive(Clone, Debug)]
pub struct FileVersion {
    path: PathBuf,
    stamp: Stamp,
}

impl FileVersion {
    /// The file at `path`, as it is now.
    pub fn of(path: &Path) -> Result<Self> {
        let version =
            || Ok(Self { stamp: path.metadata()?.into(), path: std::path::absolute(path)? });
        version().map_err(|cause| unreadable(path, cause))
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the path leads to the same file, and nothing has touched that since.
    pub fn is_current(&self) -> bool {
        self.path.metadata().is_ok_and(|metadata| self.stamp == metadata.into())
    }

    /// Whether a file with the stamp `now` is this one, and nothing has written into it since.
    fn is_unwritten(&self, now: Stamp) -> bool {
        let Self { path, stamp: then } = self;
        // Linking, renaming and deleting also change the status.
        let has_other_names = || {
            now.links != then.links
                || !path.metadata().is_ok_and(|metadata| Stamp::from(metadata).inode == then.inode)
        };
        (now.size, now.modified, now.inode) == (then.size, then.modified, then.inode)
            && (now.status_changed == then.status_changed || has_other_names())
    }
}

pub(crate) fn unreadable(path: &Path, cause: io::Error) -> Error {
    error!(Io, "can't read {}: {cause}", path.display())
}

/// A file that constants refer to. A read gives what it held when it was opened, or an error.
///
/// It is read and never mapped, since a mapping can change under its reader. The first read of a
/// block relies on the file's stamp, and later ones on the block's digest, so a file that is only
/// touched goes on serving the weights that are in use.
#[derive(Debug)]
pub struct DataFile {
    name: String,
    version: FileVersion,
    /// Without one, each read opens the path again.
    handle: Option<File>,
    /// By the offset and length of each block that has been read.
    digests: Mutex<HashMap<(u64, usize), u64>>,
}

impl DataFile {
    /// Reads are cut into blocks of this many bytes, which are hashed while they are in the cache.
    pub const BLOCK: usize = 64 << 10;

    /// Opens the file at `path`, which a printed graph calls `name`.
    pub fn open(path: &Path, name: &str) -> Result<Self> {
        let open = || {
            let handle = open_regular(path)?;
            let (path, stamp) = (std::path::absolute(path)?, handle.metadata()?.into());
            Ok((Some(handle), FileVersion { path, stamp }))
        };
        let (handle, version) = open().map_err(|cause| unreadable(path, cause))?;
        Ok(Self { name: name.to_owned(), version, handle, digests: Mutex::default() })
    }

    /// Gives up its descriptor, and with it the means to outlive the file's path.
    pub(crate) fn close(&mut self) {
        self.handle = None;
    }

    /// The path from the model's folder.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The file as it was opened.
    pub fn version(&self) -> &FileVersion {
        &self.version
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.version.stamp.size
    }

    /// Fills `bytes` from `offset`.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let path = self.version.path();
        let file = match &self.handle {
            Some(file) => file,
            None => &open_regular(path).map_err(|cause| unreadable(path, cause))?,
        };
        let blocks = (offset..).step_by(Self::BLOCK).zip(bytes.chunks_mut(Self::BLOCK));
        let found = blocks.map(|(offset, block)| {
            read_at(file, offset, block)?;
            Ok(((offset, block.len()), XxHash3_64::oneshot(block)))
        });
        let found: io::Result<Vec<_>> = found.collect();
        let is_unwritten = file.metadata().is_ok_and(|now| self.version.is_unwritten(now.into()));

        let mut known = self.digests.lock().unwrap_or_else(PoisonError::into_inner);
        let is_sound = |(block, digest): &(_, u64)| {
            known.get(block).map_or(is_unwritten, |known| known == digest)
        };
        ensure!(
            found.as_ref().map_or(is_unwritten, |found| found.iter().all(is_sound)),
            Io,
            "{} was changed after the model was loaded; load it again",
            path.display()
        );
        known.extend(found.map_err(|cause| unreadable(path, cause))?);
        Ok(())
    }
}

fn open_regular(path: &Path) -> io::Result<File> {
    // Opening a pipe would block.
    match path.metadata()?.is_file() {
        true => File::open(path),
        false => Err(io::Error::other("it is not a file")),
    }
}

/// Reads without the file's own offset, which threads and forked processes share.
#[cfg(unix)]
fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    use std::os::windows::fs::FileExt;
    let mut filled = 0;
    while filled < bytes.len() {
        match file.seek_read(&mut bytes[filled..], offset + filled as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(())
}
