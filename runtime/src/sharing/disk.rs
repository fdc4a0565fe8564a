//! A folder of packed weights, with a file for each.
//!
//! An entry is named by its key, and holds its bytes and then a checksum of both. It is written
//! under another name and then linked in, and never written again, so a mapping of it stays as it
//! was checked. What a crash leaves of an entry fails that check, so nothing waits for the disk.

use std::fs::{self, File, FileTimes, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use graphc_ir::{DataFile, Result};
use itertools::Itertools;
use memmap2::{Mmap, MmapOptions};
use twox_hash::XxHash3_64;

use super::key::{self, Key};
use super::stamp::Stamp;
use super::{Cache, check_file_size, count_fitting};

/// Only files that end like these are ever deleted.
const ENTRY: &str = ".graphc-weight";
const UNFINISHED: &str = ".graphc-partial";

const CHECKSUM_BYTES: usize = 8;

/// Packed weights on disk, which processes map.
#[derive(Debug)]
pub struct DiskCache {
    folder: PathBuf,
    limit: u64,
    maker: String,
    /// Whether it has added an entry since it was last trimmed.
    has_grown: AtomicBool,
    warning: Once,
}

impl DiskCache {
    /// A cache of at most `limit` bytes. It gives only entries of the same `maker`, which names the
    /// build and all else that decides a recipe's result.
    pub fn new(folder: PathBuf, limit: u64, maker: String) -> Self {
        Self { folder, limit, maker, has_grown: AtomicBool::new(false), warning: Once::new() }
    }

    fn path(&self, key: Key) -> PathBuf {
        self.folder.join(format!("{key:032x}{ENTRY}"))
    }

    /// Deletes what dead writers have left, and then the entries that were used longest ago, until
    /// the rest take at most `bytes`. Processes that map an entry keep it.
    fn trim(&self, bytes: u64) -> io::Result<()> {
        let mut entries = Vec::new();
        for file in fs::read_dir(&self.folder)?.flatten() {
            let Some(metadata) = file.metadata().ok().filter(is_private) else { continue };
            let (name, path) = (file.file_name(), file.path());
            if name.to_string_lossy().ends_with(ENTRY) {
                entries.push((metadata.accessed().ok(), footprint(metadata.len()), path));
            } else if name.to_string_lossy().ends_with(UNFINISHED)
                && metadata.len() > 0
                && open(&path).is_ok_and(|file| file.try_lock().is_ok())
            {
                _ = fs::remove_file(path);
            }
        }
        let newest_first = entries.into_iter().sorted().rev().collect_vec();
        let kept = count_fitting(newest_first.iter().map(|entry| entry.1), bytes);
        newest_first[kept..].iter().for_each(|(_, _, path)| _ = fs::remove_file(path));
        Ok(())
    }

    fn create_folder(&self) -> io::Result<()> {
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.folder)
    }
}

impl Cache for DiskCache {
    fn maker(&self) -> &str {
        &self.maker
    }

    /// The key of the contents. It is kept as an entry too, under the file's stamp.
    fn identify(&self, file: &DataFile, offset: u64, len: usize) -> Result<Key> {
        let Some(stamp) = Stamp::of(file) else { return key::of_contents(file, offset, len) };
        let place = key::of((&self.maker, stamp.key, offset, len));
        if let Some(known) = self.get(place, size_of::<Key>()) {
            return Ok(Key::from_le_bytes(*known.first_chunk().expect("it has that size")));
        }
        let is_armed = stamp.arm();
        let contents = key::of_contents(file, offset, len)?;
        if is_armed && len as u64 <= self.limit && file.version().is_current() {
            _ = self.create_folder().and_then(|()| self.put(place, &contents.to_le_bytes()));
        }
        Ok(contents)
    }

    fn get(&self, key: Key, len: usize) -> Option<Mmap> {
        let path = self.path(key);
        let found = path.symlink_metadata().ok()?;
        let checked = || {
            let file = open(&path).ok()?;
            let fits = |it: &Metadata| is_private(it) && it.len() == (len + CHECKSUM_BYTES) as u64;
            if !file.metadata().is_ok_and(|it| fits(&it)) {
                return Some(None);
            }
            // SAFETY: only this user may write to the file, and graphc never does once it is named.
            let map = unsafe { MmapOptions::new().populate().map(&file) }.ok()?;
            _ = file.set_times(FileTimes::new().set_accessed(SystemTime::now()));
            Some((map[len..] == checksum(key, &map[..len])).then_some(map))
        };
        // An entry that can't be opened or mapped just now may yet be sound.
        let map = if is_private(&found) { checked()? } else { None };
        if map.is_none() {
            _ = fs::remove_file(path);
        }
        map
    }

    fn make_room(&self, sizes: &[usize], in_use: u64) -> io::Result<usize> {
        let sizes = || sizes.iter().map(|len| footprint((len + CHECKSUM_BYTES) as u64));
        let count = count_fitting(sizes(), self.limit.saturating_sub(in_use));
        self.create_folder()?;
        self.trim(self.limit - sizes().take(count).sum::<u64>())?;
        Ok(count)
    }

    fn put(&self, key: Key, bytes: &[u8]) -> io::Result<()> {
        check_file_size((bytes.len() + CHECKSUM_BYTES) as u64)?;
        let mut file = tempfile::Builder::new().suffix(UNFINISHED).tempfile_in(&self.folder)?;
        self.has_grown.store(true, Relaxed);
        // The lock tells `trim` that the writer lives.
        _ = file.as_file().try_lock();
        file.write_all(bytes)?;
        file.write_all(&checksum(key, bytes))?;
        match file.persist_noclobber(self.path(key)) {
            Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => {
                Err(failure.error)
            }
            Ok(_) | Err(_) => Ok(()),
        }
    }

    fn finish(&self, outcome: io::Result<()>) {
        // Other processes may have added entries meanwhile.
        let trimmed =
            if self.has_grown.swap(false, Relaxed) { self.trim(self.limit) } else { Ok(()) };
        if let Err(cause) = outcome.and(trimmed) {
            let folder = self.folder.display();
            self.warning.call_once(|| tracing::warn!("can't cache weights in {folder}: {cause}"));
        }
    }
}

/// What a file takes of the disk.
fn footprint(len: u64) -> u64 {
    len.next_multiple_of(4096)
}

fn checksum(key: Key, bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    (key::of((key, XxHash3_64::oneshot(bytes))) as u64).to_le_bytes()
}

/// Opens for reading, without following a link or waiting at a pipe.
fn open(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::custom_flags(
        &mut options,
        libc::O_NOFOLLOW | libc::O_NONBLOCK,
    );
    options.read(true).open(path)
}

/// Whether it is a plain file that nobody but this user can have written.
fn is_private(metadata: &Metadata) -> bool {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        // SAFETY: the call has no arguments, and can't fail.
        if metadata.uid() != unsafe { libc::geteuid() } || metadata.mode() & 0o022 != 0 {
            return false;
        }
    }
    metadata.is_file()
}
