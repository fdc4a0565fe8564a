//! The weights that the forks of a process share: a file in memory, which they all inherit.
//!
//! It is a list of records, each a header and then an entry's bytes. The header is written last, so
//! the record of a writer that was killed does not exist, and the next one overwrites it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use graphc_heuristics::tuning::sharing::{MODEL_FROM, MOST_GROWTH};
use graphc_ir::{DataFile, Result};
use memmap2::{Mmap, MmapOptions};
use rustc_hash::FxHashMap;

use super::key::{self, Key};
use super::{Cache, check_file_size, count_fitting};
use crate::fork;
use crate::store::lock;

/// A key and a length, and padding up to a cache line.
const HEADER_BYTES: u64 = 64;

/// The records that this process has seen.
#[derive(Debug, Default)]
struct Index {
    /// The offset and the length of each entry.
    places: FxHashMap<Key, (u64, usize)>,
    end: u64,
}

#[derive(Debug)]
pub(crate) struct ForkCache {
    file: File,
    limit: u64,
    forks_before: usize,
    index: Mutex<Index>,
}

impl ForkCache {
    pub fn for_model(bytes: u64) -> Option<Self> {
        let file = (bytes >= MODEL_FROM).then(create)??;
        fork::watch();
        let limit = bytes.saturating_mul(MOST_GROWTH);
        Some(Self { file, limit, forks_before: fork::count(), index: Mutex::default() })
    }

    /// Does `work` on the current index, while no other thread or process looks at the file.
    fn locked<T>(&self, work: impl FnOnce(&Index) -> io::Result<T>) -> io::Result<T> {
        let mut index = lock(&self.index);
        set_lock(&self.file, true)?;
        let mut header = [0; 2];
        while self.file.read_exact_at(bytemuck::bytes_of_mut(&mut header), index.end).is_ok()
            && let [key, len @ (1..)] = header
        {
            let start = index.end + HEADER_BYTES;
            index.places.insert(key, (start, len as usize));
            index.end = (start + len as u64).next_multiple_of(HEADER_BYTES);
        }
        let outcome = work(&index);
        set_lock(&self.file, false).and(outcome)
    }
}

impl Cache for ForkCache {
    /// Until it forks, a process makes its weights in its own memory, which has huge pages, and
    /// which later forks share as it is.
    fn is_wanted(&self) -> bool {
        fork::count() != self.forks_before
    }

    fn maker(&self) -> &str {
        ""
    }

    /// All its users have one model, whose files were opened once.
    fn identify(&self, file: &DataFile, offset: u64, len: usize) -> Result<Key> {
        Ok(key::of((format!("{:?}", file.version()), offset, len)))
    }

    fn get(&self, key: Key, len: usize) -> Option<Mmap> {
        let place = self.locked(|index| Ok(index.places.get(&key).copied()));
        let (offset, _) = place.ok()?.filter(|place| place.1 == len)?;
        // SAFETY: the record is complete, and nobody writes to such a one or cuts it off.
        unsafe { MmapOptions::new().offset(offset).len(len).populate().map(&self.file) }.ok()
    }

    fn make_room(&self, sizes: &[usize], _: u64) -> io::Result<usize> {
        let room = self.limit.saturating_sub(self.locked(|index| Ok(index.end))?);
        Ok(count_fitting(sizes.iter().map(|&len| len as u64), room))
    }

    fn put(&self, key: Key, bytes: &[u8]) -> io::Result<()> {
        self.locked(|index| {
            if index.places.contains_key(&key) {
                return Ok(());
            }
            let start = index.end + HEADER_BYTES;
            check_file_size(start + bytes.len() as u64)?;
            // What a killed writer left beyond this record would be taken for a header.
            self.file.set_len(index.end)?;
            self.file.write_all_at(bytes, start)?;
            self.file.write_all_at(bytemuck::bytes_of(&[key, bytes.len() as Key]), index.end)
        })
    }
}

#[cfg(target_os = "linux")]
fn create() -> Option<File> {
    // SAFETY: the name ends in a zero, and nothing else owns the new descriptor.
    unsafe {
        let number = libc::memfd_create(c"graphc-weights".as_ptr(), libc::MFD_CLOEXEC);
        (number >= 0).then(|| std::os::fd::FromRawFd::from_raw_fd(number))
    }
}

#[cfg(not(target_os = "linux"))]
fn create() -> Option<File> {
    tempfile::tempfile().ok()
}

/// A lock of the process, which ends with it. Forks would share one of `File::lock`.
fn set_lock(file: &File, is_held: bool) -> io::Result<()> {
    // SAFETY: zeros are a valid `flock`, which then covers the whole file.
    let mut range: libc::flock = unsafe { std::mem::zeroed() };
    range.l_type = if is_held { libc::F_WRLCK } else { libc::F_UNLCK } as _;
    // SAFETY: the descriptor is open, and the call only reads `range`.
    while unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLKW, &raw const range) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(())
}
