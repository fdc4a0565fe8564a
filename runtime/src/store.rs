//! The weights that a model's executables share.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use graphc_ir::{Result, error};
use graphc_plan::Weight;
use itertools::Itertools;
use memmap2::Mmap;
use rustc_hash::FxHashMap;

use crate::sharing::{self, Cache, Sharing};
use crate::{Memory, Pool};

#[derive(Debug)]
enum Slab {
    Own(Memory),
    /// Other processes may map it too.
    Shared(Mmap),
}

/// A weight in memory. It stays there while any clone of this exists.
#[derive(Clone, Debug)]
pub struct Stored {
    slab: Arc<Slab>,
    range: Range<usize>,
}

impl Stored {
    /// Its bytes, which start on a cache line.
    pub fn bytes(&self) -> &[u8] {
        match &*self.slab {
            Slab::Own(memory) => &memory.bytes()[self.range.clone()],
            Slab::Shared(map) => &map[self.range.clone()],
        }
    }
}

type Location = (Weak<Slab>, Range<usize>);

/// Finds each weight that is still in use by its recipe, so that none is made twice.
#[derive(Debug, Default)]
pub struct WeightStore {
    known: Mutex<FxHashMap<Weight, Location>>,
    /// Held while weights are made. Whoever needs no new ones does not wait for it.
    making: Mutex<()>,
    of_forks: Option<Box<dyn Cache>>,
}

impl WeightStore {
    /// The store of a model of this many bytes. Processes that fork from now on share the weights
    /// that any of them makes.
    pub fn for_model(bytes: u64) -> Self {
        Self { of_forks: sharing::for_forks(bytes), ..Self::default() }
    }

    /// Fetches `weights`, and has `make` write those that are new over zeros.
    pub fn fetch(
        &self,
        weights: &[Weight],
        (sharing, pool): (Sharing, &Pool),
        mut make: impl FnMut(&Weight, &mut [u8]) -> Result<()>,
    ) -> Result<Vec<Stored>> {
        let mut found = self.find(weights);
        if weights.iter().all(|weight| found.contains_key(weight)) {
            return Ok(weights.iter().map(|weight| found[weight].clone()).collect());
        }
        let _making = lock(&self.making);
        found = self.find(weights);

        let mut missing = weights.iter().unique().filter(|x| !found.contains_key(x)).collect_vec();
        let mut new = Vec::new();
        for cache in sharing.caches(self.of_forks.as_deref()) {
            let shareable = missing.iter().copied().filter(|weight| sharing.admits(weight));
            let shared = sharing::fetch(cache, &shareable.collect_vec(), pool, &mut make)?;
            missing.retain(|weight| !shared.contains_key(weight));
            new.extend(shared.into_iter().map(|(weight, map)| {
                (weight, Stored { slab: Arc::new(Slab::Shared(map)), range: 0..weight.bytes() })
            }));
        }
        new.extend(make_own(&missing, make)?);

        let mut known = lock(&self.known);
        known.retain(|_, (slab, _)| slab.strong_count() > 0);
        for (weight, stored) in new {
            known.insert(weight.clone(), (Arc::downgrade(&stored.slab), stored.range.clone()));
            found.insert(weight, stored);
        }
        Ok(weights.iter().map(|weight| found[weight].clone()).collect())
    }

    fn find<'a>(&self, weights: &'a [Weight]) -> FxHashMap<&'a Weight, Stored> {
        let known = lock(&self.known);
        let stored = |weight| {
            let (slab, range) = known.get(weight)?;
            Some((weight, Stored { slab: slab.upgrade()?, range: range.clone() }))
        };
        weights.iter().filter_map(stored).collect()
    }
}

/// Makes weights that lie one after another, in order. They then share huge pages, and a kernel
/// that prefetches past the end of one warms the next.
fn make_own<'a>(
    weights: &[&'a Weight],
    mut make: impl FnMut(&Weight, &mut [u8]) -> Result<()>,
) -> Result<Vec<(&'a Weight, Stored)>> {
    let (mut places, mut end) = (Vec::new(), 0_usize);
    for &weight in weights {
        let start = end.next_multiple_of(64);
        end = (start.checked_add(weight.bytes()).filter(|&end| end < usize::MAX / 2))
            .ok_or_else(|| error!(Limit, "the weights are too large"))?;
        places.push((weight, start..end));
    }
    let mut memory = Memory::new(end)?;
    for (weight, range) in &places {
        make(weight, &mut memory.bytes_mut()[range.clone()])?;
    }
    let slab = Arc::new(Slab::Own(memory));
    let stored = |(weight, range)| (weight, Stored { slab: slab.clone(), range });
    Ok(places.into_iter().map(stored).collect())
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
