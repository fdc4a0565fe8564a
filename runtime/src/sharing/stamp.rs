//! Knowing a file's contents without reading them again.
//!
//! Fine-tuned models share a name, a size and often a modification time. But on a local Linux file
//! system every write moves the inode's change time, which nobody can set. Elsewhere there is no
//! stamp, and the contents are read.

use graphc_ir::DataFile;

use super::key::Key;

/// A key that no other contents of `file` have or will have.
pub(super) struct Stamp {
    pub key: Key,
    #[cfg(target_os = "linux")]
    handle: std::fs::File,
}

#[cfg(target_os = "linux")]
impl Stamp {
    /// ext4, XFS, Btrfs, F2FS, ZFS and overlayfs. tmpfs misses writes through a mapping, and the
    /// times of network and FAT file systems may be anything.
    const FILE_SYSTEMS: [u32; 6] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x2fc1_2fc1, 0x794c_7630];

    /// Two ticks of the coarsest clock. A second write within one would leave the time as it is.
    const TICKS: f64 = 0.02;

    /// A write sets the time as it begins, and goes at least so fast.
    const BYTES_PER_SECOND: f64 = 100e6;

    /// The stamp of `file`, if its path still leads to it as it was opened.
    pub fn of(file: &DataFile) -> Option<Self> {
        use std::os::fd::AsRawFd;
        use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
        use std::time::{SystemTime, UNIX_EPOCH};

        let mut options = std::fs::File::options();
        let handle = options.read(true).custom_flags(libc::O_NONBLOCK).open(file.version().path());
        let handle = handle.ok()?;
        // SAFETY: zeros are a valid `statfs`, and the call only writes to it.
        let kind = unsafe {
            let mut system: libc::statfs = std::mem::zeroed();
            libc::fstatfs(handle.as_raw_fd(), &raw mut system);
            system.f_type as u32
        };
        let it = handle.metadata().ok()?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_secs_f64();
        let age = now - (it.ctime() as f64 + it.ctime_nsec() as f64 / 1e9);
        // A time in whole seconds comes from a coarse clock, or from an image under an overlay.
        let is_sound = Self::FILE_SYSTEMS.contains(&kind)
            && it.ctime_nsec() != 0
            && age > Self::TICKS + it.len() as f64 / Self::BYTES_PER_SECOND
            && file.version().is_current();
        let times = [it.ctime(), it.ctime_nsec(), it.mtime(), it.mtime_nsec()];
        is_sound
            .then(|| Self { key: super::key::of((it.dev(), it.ino(), it.len(), times)), handle })
    }

    /// Makes sure that the next write moves the time. One through a mapping does so only if its
    /// page has been written back.
    pub fn arm(&self) -> bool {
        self.handle.sync_data().is_ok()
    }
}

#[cfg(not(target_os = "linux"))]
impl Stamp {
    pub fn of(_: &DataFile) -> Option<Self> {
        None
    }

    pub fn arm(&self) -> bool {
        false
    }
}
