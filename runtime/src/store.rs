//! The weights that a model's executables share.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use graphc_ir::{Result, error};
use graphc_plan::Weight;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::Memory;

/// A weight in memory. It stays there while any clone of this exists.
#[derive(Clone, Debug)]
pub struct Stored {
    slab: Arc<Memory>,
    range: Range<usize>,
}

impl Stored {
    /// Its bytes, which start on a cache line.
    pub fn bytes(&self) -> &[u8] {
        &self.slab.bytes()[self.range.clone()]
    }
}

type Location = (Weak<Memory>, Range<usize>);

/// Finds each weight that is still in use by its recipe, so that none is made twice.
#[derive(Debug, Default)]
pub struct WeightStore {
    known: Mutex<FxHashMap<Weight, Location>>,
    /// Held while weights are made. Whoever needs no new ones does not wait for it.
    making: Mutex<()>,
}

impl WeightStore {
    /// Fetches `weights`, and has `make` write those that are new.
    ///
    /// New weights lie one after another, in order. They then share huge pages, and a kernel that
    /// prefetches past the end of one warms the next.
    pub fn fetch(
        &self,
        weights: &[Weight],
        mut make: impl FnMut(&Weight, &mut [u8]) -> Result<()>,
    ) -> Result<Vec<Stored>> {
        let mut found = self.find(weights);
        if weights.iter().all(|weight| found.contains_key(weight)) {
            return Ok(weights.iter().map(|weight| found[weight].clone()).collect());
        }
        let _making = lock(&self.making);
        found = self.find(weights);

        let (mut missing, mut end) = (Vec::new(), 0_usize);
        for weight in weights.iter().unique().filter(|&weight| !found.contains_key(weight)) {
            let start = end.next_multiple_of(64);
            end = (start.checked_add(weight.bytes()).filter(|&end| end < usize::MAX / 2))
                .ok_or_else(|| error!(Limit, "the weights are too large"))?;
            missing.push((weight, start..end));
        }
        let mut slab = Memory::new(end)?;
        for (weight, range) in &missing {
            make(weight, &mut slab.bytes_mut()[range.clone()])?;
        }

        let (slab, mut known) = (Arc::new(slab), lock(&self.known));
        known.retain(|_, (slab, _)| slab.strong_count() > 0);
        for (weight, range) in missing {
            known.insert(weight.clone(), (Arc::downgrade(&slab), range.clone()));
            found.insert(weight, Stored { slab: slab.clone(), range });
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

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
