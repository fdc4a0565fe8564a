//! The JIT's cache of compiled segments, and its choice of the dimensions that stay symbolic.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};

use graphc_ir::{Result, Sizes, Symbol, Tensor, cancellable};

use super::compiled::Compiled;
use super::signature::UNBOUND;
use super::{SessionInner, lock};

const DEFAULT_CAPACITY: usize = 32;

/// The run-time symbols, loops and branches whose [guesses](graphc_frontend::Speculation) data has
/// broken.
pub(super) type Demoted = Arc<BTreeSet<Symbol>>;

/// What a call knows as it comes to a segment.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    /// The positions of the model's inputs that it has a value for.
    pub inputs: &'a [usize],
    /// The positions of the outputs that it does not want.
    pub unread: &'a [usize],
    pub sizes: &'a Sizes,
    pub progress: &'a Progress,
    pub has_state: bool,
}

impl Request<'_> {
    /// Each symbol that has a size.
    pub fn known(&self) -> impl Iterator<Item = (Symbol, i64)> {
        let sizes = self.sizes.iter().filter(|&(_, &size)| size != UNBOUND);
        sizes.map(|(symbol, &size)| (symbol.clone(), size))
    }
}

/// What the earlier segments of a call have found.
pub(super) struct Progress {
    pub demoted: Demoted,
    /// The segment that ran last. The next must continue this very one.
    pub previous: Option<Arc<Compiled>>,
    pub contents: BTreeMap<String, Tensor>,
    /// The symbols that graph breaks have given.
    pub extents: Vec<Symbol>,
    /// The run-time symbols of those segments.
    pub defined: BTreeSet<Symbol>,
    pub live_values: BTreeMap<String, Tensor>,
}

impl Progress {
    /// That of a call which has run nothing yet.
    pub fn new(demoted: Demoted) -> Self {
        let (contents, extents, defined, live_values) = Default::default();
        Self { demoted, previous: None, contents, extents, defined, live_values }
    }
}

/// Calls that agree in this would compile much the same.
#[derive(PartialEq)]
struct Need {
    previous: Option<u64>,
    specialised_on: Sizes,
}

#[derive(Default)]
struct Entries {
    /// For each number of earlier segments, its entries. The one used last comes last.
    lists: Vec<Vec<Arc<Compiled>>>,
    compilations: usize,
    demoted: Demoted,
    /// The size that each symbol was first compiled for, and those that have had another since.
    first_sizes: Sizes,
    changed: BTreeSet<Symbol>,
    /// The compilations under way. Each holds its lock, so that calls with the same need wait.
    under_way: Vec<(Need, Weak<Mutex<()>>)>,
}

#[derive(Default)]
pub(super) struct JitCache(Mutex<Entries>);

impl JitCache {
    pub fn compilations(&self) -> usize {
        lock(&self.0).compilations
    }

    /// What calls begin with.
    pub fn demoted(&self) -> Demoted {
        lock(&self.0).demoted.clone()
    }

    /// Has later calls begin with what one has had to demote.
    pub fn demote(&self, sites: &Demoted) {
        Arc::make_mut(&mut lock(&self.0).demoted).extend(sites.iter().cloned());
    }

    pub fn find_or_compile(
        &self,
        session: &SessionInner,
        request: &Request,
    ) -> Result<Arc<Compiled>> {
        let mut entries = lock(&self.0);
        if let Some(compiled) = entries.find(request) {
            return Ok(compiled);
        }
        let symbolic = entries.choose_symbolic(session, request);
        let turn = entries.turn(Need {
            previous: request.progress.previous.as_ref().map(|previous| previous.id),
            specialised_on: request.known().filter(|(own, _)| !symbolic.contains(own)).collect(),
        });
        drop(entries);
        let _turn = lock(&turn);
        if let Some(compiled) = lock(&self.0).find(request) {
            return Ok(compiled);
        }
        // Other calls may be waiting for it, and what is cached must not depend on a cancellation.
        let compiled = cancellable(|| false, || Compiled::new(session, request, &symbolic))?;
        let compiled = Arc::new(compiled);

        let entries = &mut *lock(&self.0);
        entries.compilations += 1;
        entries.lists.resize_with(entries.lists.len().max(compiled.depth + 1), Vec::new);
        let list = &mut entries.lists[compiled.depth];
        list.push(compiled.clone());
        if list.len() > session.options.cache_capacity.unwrap_or(DEFAULT_CAPACITY).max(1) {
            list.remove(0);
        }
        Ok(compiled)
    }
}

impl Entries {
    /// The most specialised entry that serves `request`.
    fn find(&mut self, request: &Request) -> Option<Arc<Compiled>> {
        let depth = request.progress.previous.as_ref().map_or(0, |previous| previous.depth + 1);
        let list = self.lists.get_mut(depth)?;
        let serving = (0..list.len()).filter(|&index| list[index].serves(request));
        let best = serving.max_by_key(|&index| list[index].bound.len())?;
        list[best..].rotate_left(1);
        list.last().cloned()
    }

    fn choose_symbolic(&mut self, session: &SessionInner, request: &Request) -> BTreeSet<Symbol> {
        let Progress { previous, defined, .. } = request.progress;
        let mut is_symbolic = |symbol: &Symbol, size: i64| {
            if *self.first_sizes.entry(symbol.clone()).or_insert(size) != size {
                self.changed.insert(symbol.clone());
            }
            // Each segment traces the earlier ones again, and must find them as they were.
            let inherited = previous.as_ref().and_then(|previous| previous.kept_symbolic(symbol));
            // An extent of 1 removes loops and transposes, so it earns code of its own.
            let is_worth_a_symbol = self.changed.contains(symbol) && size != 1;
            session.is_always_symbolic(symbol)
                || defined.contains(symbol)
                || inherited.unwrap_or(is_worth_a_symbol)
        };
        request.known().filter(|(own, size)| is_symbolic(own, *size)).map(|(own, _)| own).collect()
    }

    /// The lock that calls with this need take turns at.
    fn turn(&mut self, need: Need) -> Arc<Mutex<()>> {
        self.under_way.retain(|(_, turn)| turn.strong_count() > 0);
        let same = self.under_way.iter().find(|(other, _)| *other == need);
        same.and_then(|(_, turn)| turn.upgrade()).unwrap_or_else(|| {
            let turn = Arc::default();
            self.under_way.push((need, Arc::downgrade(&turn)));
            turn
        })
    }
}
