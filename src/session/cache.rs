//! The JIT's cache of compiled segments, and its choice of the dimensions that stay symbolic.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use graphc_ir::{Result, Sizes, Symbol, Tensor};

use super::compiled::Compiled;
use super::signature::UNBOUND;
use super::{SessionInner, lock};

const DEFAULT_CAPACITY: usize = 32;

/// What a call knows as it comes to a segment.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    /// The positions of the model's inputs that it has a value for.
    pub inputs: &'a [usize],
    pub sizes: &'a Sizes,
    pub progress: &'a Progress,
    pub has_state: bool,
}

/// What the earlier segments of a call have found.
#[derive(Default)]
pub(super) struct Progress {
    pub contents: BTreeMap<String, Tensor>,
    /// The symbols that data has bound.
    pub extents: Vec<String>,
    pub live_values: BTreeMap<String, Tensor>,
}

impl Progress {
    /// Whether no segment has run.
    pub fn is_empty(&self) -> bool {
        self.contents.is_empty() && self.extents.is_empty()
    }
}

/// The sizes that compilations have been asked for.
#[derive(Default)]
struct History {
    first: Sizes,
    changed: BTreeSet<Symbol>,
}

#[derive(Default)]
struct Entries {
    /// The one used last comes last.
    list: Vec<Arc<Compiled>>,
    compilations: usize,
}

#[derive(Default)]
pub(super) struct JitCache {
    entries: Mutex<Entries>,
    /// Held while compiling, so that callers with the same need wait and don't repeat the work.
    history: Mutex<History>,
}

impl JitCache {
    pub fn compilations(&self) -> usize {
        lock(&self.entries).compilations
    }

    /// The most specialised entry that serves `request`.
    fn find(&self, request: &Request) -> Option<Arc<Compiled>> {
        let list = &mut lock(&self.entries).list;
        let serving = (0..list.len()).filter(|&index| list[index].serves(request));
        let best = serving.max_by_key(|&index| list[index].bound.len())?;
        list[best..].rotate_left(1);
        list.last().cloned()
    }

    pub fn find_or_compile(
        &self,
        session: &SessionInner,
        request: &Request,
    ) -> Result<Arc<Compiled>> {
        if let Some(compiled) = self.find(request) {
            return Ok(compiled);
        }
        let mut history = lock(&self.history);
        if let Some(compiled) = self.find(request) {
            return Ok(compiled);
        }

        let mut symbolic = BTreeSet::new();
        for (symbol, &size) in request.sizes.iter().filter(|&(_, &size)| size != UNBOUND) {
            if *history.first.entry(symbol.clone()).or_insert(size) != size {
                history.changed.insert(symbol.clone());
            }
            // An extent of 1 removes loops and transposes, so it earns code of its own.
            let is_worth_a_symbol = history.changed.contains(symbol) && size != 1;
            if is_worth_a_symbol || session.is_always_symbolic(symbol) {
                symbolic.insert(symbol.clone());
            }
        }
        let compiled = Arc::new(Compiled::new(session, request, &symbolic)?);

        let mut entries = lock(&self.entries);
        entries.compilations += 1;
        entries.list.push(compiled.clone());
        if entries.list.len() > session.options.cache_capacity.unwrap_or(DEFAULT_CAPACITY).max(1) {
            entries.list.remove(0);
        }
        Ok(compiled)
    }
}
