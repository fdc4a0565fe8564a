//! Weights that processes share: through a folder on disk, or among the forks of one process.
//!
//! Nobody waits for another's work. Whoever misses a weight makes it and offers it, the first offer
//! stands, and all map that one.

mod disk;
#[cfg(unix)]
mod forks;
mod key;
mod stamp;

use std::fmt::Debug;
use std::io;
use std::sync::OnceLock;

use graphc_heuristics::tuning::sharing::WEIGHT_FROM;
use graphc_ir::{Constant, DataFile, Op, Origin, Recipe, Result};
use graphc_plan::{Matrices, Weight};
use itertools::Itertools;
use memmap2::Mmap;
use rustc_hash::FxHashMap;

pub use self::disk::DiskCache;
use self::key::Key;
use crate::{Memory, Pool};

/// Entries that never change once they are there.
pub(crate) trait Cache: Debug + Send + Sync {
    /// Whether it is worth using now.
    fn is_wanted(&self) -> bool {
        true
    }

    /// What makes the entries, if that may differ between its users.
    fn maker(&self) -> &str;

    /// What tells these bytes of a file from any others that the cache may meet.
    fn identify(&self, file: &DataFile, offset: u64, len: usize) -> Result<Key>;

    /// A mapping that starts with the `len` bytes of an entry, on a cache line.
    fn get(&self, key: Key, len: usize) -> Option<Mmap>;

    /// Gets ready for entries of these sizes, beside `in_use` bytes. Returns how many of them fit.
    fn make_room(&self, sizes: &[usize], in_use: u64) -> io::Result<usize>;

    /// Adds an entry, unless there is one.
    fn put(&self, key: Key, bytes: &[u8]) -> io::Result<()>;

    /// Is told that a fetch has ended, and whether its entries could be added.
    fn finish(&self, _outcome: io::Result<()>) {}
}

/// The cache for the forks of this process, of a model of this many bytes.
pub(crate) fn for_forks(model_bytes: u64) -> Option<Box<dyn Cache>> {
    #[cfg(unix)]
    return Some(Box::new(forks::ForkCache::for_model(model_bytes)?));
    #[cfg(not(unix))]
    None
}

/// Where a compilation may share its weights.
#[derive(Clone, Copy, Default)]
pub struct Sharing<'a> {
    /// The user's cache.
    pub disk: Option<&'a DiskCache>,
    /// Whether the graph was traced with values from an input, which may now be among its constants.
    pub has_seen_data: bool,
}

impl<'a> Sharing<'a> {
    /// The caches to try, in order.
    pub(crate) fn caches(
        &self,
        of_forks: Option<&'a dyn Cache>,
    ) -> impl Iterator<Item = &'a dyn Cache> {
        let all = self.disk.map(|cache| cache as &dyn Cache).into_iter().chain(of_forks);
        all.filter(|cache| cache.is_wanted())
    }

    /// Whether `weight` is worth sharing, and surely made from nothing but the model.
    pub(crate) fn admits(&self, weight: &Weight) -> bool {
        let ops = || key::recipes(weight).into_iter().flat_map(Recipe::ops);
        let is_large = |op: &Op| matches!(op, Op::Constant(x) if x.bytes() > Constant::SMALL);
        let is_of_shapes = |op: &Op| matches!(op, Op::Iota(_) | Op::Extents(_));
        let is_whole = match weight {
            Weight::Plain(_) => true,
            Weight::Packed(packed) => packed.sources.iter().all(is_whole),
        };
        weight.bytes() >= WEIGHT_FROM
            && ops().any(is_large)
            && !ops().any(is_of_shapes)
            && (!self.has_seen_data || (is_whole && ops().all(has_no_room_for_data)))
    }
}

fn is_whole(Matrices { recipe, axes, .. }: &Matrices) -> bool {
    let elements = axes.iter().filter_map(|axis| axis.extent.as_usize()).product::<usize>();
    elements * recipe.ty().dtype.size() >= recipe.bytes()
}

/// Whether an op of a recipe brings in nothing but a file's bytes, whatever the tracer has seen.
fn has_no_room_for_data(op: &Op) -> bool {
    fn is_in_file(constant: &Constant) -> bool {
        match constant.origin() {
            Origin::File { .. } => true,
            Origin::Nibbles(pairs) => is_in_file(pairs),
            Origin::Memory(_) | Origin::Random { .. } => false,
        }
    }
    matches!(op, Op::Constant(constant) if is_in_file(constant))
        || matches!(op, Op::Transpose(_) | Op::Reshape(_) | Op::Concat { .. } | Op::Map(..))
}

/// Finds `weights` in `cache`, or makes them there. Those that it can't take are left out.
pub(crate) fn fetch<'w>(
    cache: &dyn Cache,
    weights: &[&'w Weight],
    pool: &Pool,
    make: &mut impl FnMut(&Weight, &mut [u8]) -> Result<()>,
) -> Result<FxHashMap<&'w Weight, Mmap>> {
    // Both steps may read every byte.
    let finds = weights.iter().map(|_| OnceLock::new()).collect_vec();
    pool.run(weights.len(), weights.len(), &|_, indices| {
        for index in indices {
            let (weight, key) = (weights[index], key::of_weight(cache, weights[index]));
            finds[index].get_or_init(|| key.map(|key| (key, cache.get(key, weight.bytes()))));
        }
    });
    let (mut found, mut missing) = (FxHashMap::default(), Vec::new());
    for (&weight, find) in weights.iter().zip(finds) {
        match find.into_inner().expect("the pool covers every index")? {
            (_, Some(map)) => _ = found.insert(weight, map),
            (key, None) => missing.push((weight, key)),
        }
    }
    if missing.is_empty() {
        cache.finish(Ok(()));
        return Ok(found);
    }

    let sizes = missing.iter().map(|(weight, _)| weight.bytes()).collect_vec();
    let room = cache.make_room(&sizes, found.values().map(|map| map.len() as u64).sum());
    missing.truncate(*room.as_ref().unwrap_or(&0));
    let (mut outcome, mut staging) = (room.map(drop), Memory::default());
    for (weight, key) in missing {
        // Another process may have made it meanwhile.
        let mut map = cache.get(key, weight.bytes());
        if map.is_none() && outcome.is_ok() {
            let bytes = staging.reserved(weight.bytes())?;
            bytes.fill(0);
            make(weight, bytes)?;
            outcome = cache.put(key, bytes);
            map = cache.get(key, weight.bytes());
        }
        found.extend(map.map(|map| (weight, map)));
    }
    cache.finish(outcome);
    Ok(found)
}

/// Fails if a file may not grow to `len`. The system would end the process for trying.
fn check_file_size(len: u64) -> io::Result<()> {
    #[cfg(unix)]
    {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: it only writes to `limit`.
        unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &raw mut limit) };
        if u128::from(len) > u128::from(limit.rlim_cur) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
    }
    Ok(())
}

/// How many of `sizes`, from the first on, fit in `room`.
fn count_fitting(sizes: impl Iterator<Item = u64>, room: u64) -> usize {
    let remainders = sizes.scan(room, |left, size| left.checked_sub(size).inspect(|x| *left = *x));
    remainders.count()
}
