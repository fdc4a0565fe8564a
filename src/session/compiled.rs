//! One segment of a model, compiled, and the calls that it serves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};

use graphc_driver::{Artifact, Goal, Host, Level, compile};
use graphc_frontend::{Bindings, Earlier, GraphBreak, Segment, Speculation};
use graphc_ir::{Dim, Error, ErrorKind, Guard, Result, Sizes, Symbol, Tensor, ensure, error};
use graphc_passes::Reads;
use graphc_plan::{Storage, Update};
use graphc_runtime::{Executable, Sharing};

use super::SessionInner;
use super::cache::{Demoted, Request};
use super::signature::UNBOUND;

/// One segment of a model, ready for the calls that its guards admit.
pub struct Compiled {
    /// What the compiler made of it.
    pub artifact: Artifact,
    /// `None` if the interpreter runs the graph.
    pub executable: Option<Executable>,
    /// `None` in the last segment.
    pub graph_break: Option<GraphBreak>,
    /// The symbols that it was specialised on.
    pub bound: Sizes,
    pub(super) id: u64,
    /// The id of the segment that it continues, and the number of those before it.
    previous: Option<u64>,
    pub(super) depth: usize,
    demoted: Demoted,
    speculation: Speculation,
    guards: Vec<Guard>,
    contents: BTreeMap<String, Tensor>,
    has_state: bool,
    /// The positions of the outputs that it leaves empty.
    pub(super) unread: Vec<usize>,
    /// Whether only a run can tell the shape of some output.
    pub(super) has_late_outputs: bool,
    /// For each of the graph's first inputs, its position among the model's.
    inputs: Vec<usize>,
    /// How many symbols had a size. A call that binds more needs a graph that tells them apart.
    symbols: usize,
}

/// The segment that `request` has come to, specialised on every size but the `symbolic` ones. Ranks
/// are never symbolic.
pub(super) fn specialise(
    SessionInner { model, signature, .. }: &SessionInner,
    request: &Request,
    symbolic: &BTreeSet<Symbol>,
) -> Result<Segment> {
    let Request { inputs, sizes, progress, .. } = *request;
    let (size_hints, bound): (Sizes, Sizes) = request.known().partition(|(symbol, _)| {
        (symbolic.contains(symbol) && !signature.is_rank(symbol))
            || progress.defined.contains(symbol)
    });
    let constants = bound.into_iter().map(|(symbol, size)| (symbol, size.into())).collect();
    let close = |dim: &Dim| dim.substitute(&constants);
    let data_extent = |name: &Symbol| (name.clone(), close(&Dim::symbol(name.clone())));
    let speculation = match &progress.previous {
        Some(previous) => previous.speculation.clone(),
        None => Speculation { demoted: (*progress.demoted).clone(), hints: Sizes::new() },
    };
    model.0.ir.specialise(&Bindings {
        shapes: inputs.iter().map(|&x| signature.dims(x, sizes).map(close).collect()).collect(),
        omitted: (0..model.0.ir.inputs.len()).filter(|x| !inputs.contains(x)).collect(),
        size_hints,
        earlier: Earlier {
            contents: progress.contents.clone(),
            extents: progress.extents.iter().map(data_extent).collect(),
            defined: progress.defined.clone(),
            live_values: progress.live_values.keys().cloned().collect(),
            speculation,
        },
        limits: model.0.limits,
    })
}

/// What the caller reads of the last segment's outputs.
fn reads(SessionInner { signature, .. }: &SessionInner, request: &Request) -> Result<Reads> {
    let in_graph = |mask: usize| {
        let name = &signature.input_names.list[mask];
        let missing = |_| error!(Input, "the padding mask {name:?} is missing");
        request.inputs.binary_search(&mask).map_err(missing)
    };
    Ok(Reads {
        unread: request.unread.to_vec(),
        padding_mask: signature.padding_mask.map(in_graph).transpose()?,
        whole: signature.state_pairs.iter().map(|&(_, output)| output).collect(),
        last_only: signature.last_only.clone(),
    })
}

impl Compiled {
    /// Compiles the segment that `request` has come to, for any value of the `symbolic` dimensions.
    pub(super) fn new(
        session: &SessionInner,
        request: &Request,
        symbolic: &BTreeSet<Symbol>,
    ) -> Result<Self> {
        let SessionInner { model, options, settings, signature, pool, .. } = session;
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let Segment { graph: mut specialised, graph_break, speculation } =
            specialise(session, request, symbolic)?;
        let reads = if graph_break.is_none() { reads(session, request)? } else { Reads::default() };
        specialised = reads.apply(specialised)?;
        let (symbolic, bound): (Sizes, Sizes) = (request.known())
            .partition(|(symbol, _)| specialised.extents().symbols().contains_key(symbol));
        let progress = request.progress;

        let state_pairs = if request.has_state && graph_break.is_none() {
            &signature.state_pairs[..]
        } else {
            &[]
        };
        let in_graph = |&(input, output): &(usize, usize)| {
            Some((request.inputs.binary_search(&input).ok()?, output))
        };
        let state_pairs: Vec<_> = state_pairs.iter().filter_map(in_graph).collect();
        let level = match (options.interprets, settings.is_lossy()) {
            (false, _) => Level::Code,
            (true, true) => Level::OPTIMISED,
            (true, false) => Level::Passes(0),
        };
        // Weights are made at once, even those of a body that may never run.
        let labels =
            specialised.controls().filter_map(|(value, _)| specialised[value].label.clone());
        let suspect = { labels }.find(|label| !speculation.demoted.contains(label));
        let blame_body = |error: Error| match error.kind() {
            ErrorKind::Input | ErrorKind::Invalid => error.mispredicts(suspect.clone()),
            _ => error,
        };
        let goal = Goal { state: &state_pairs, ..level.into() };
        let artifact = compile(specialised, settings, goal).map_err(blame_body)?;
        let sharing = Sharing {
            disk: session.disk_cache.as_ref(),
            has_seen_data: progress.previous.is_some(),
        };
        let (store, is_paranoid) = (&model.0.store, options.is_paranoid);
        let host = Host { settings, store, sharing, pool, is_paranoid };

        let is_by_choice =
            |own: &&Symbol| !session.is_always_symbolic(own) && !progress.defined.contains(*own);
        let by_choice = symbolic.keys().filter(is_by_choice);
        let not_one = by_choice.map(|symbol| Guard::NonZero(Dim::symbol(symbol.clone()) - 1));
        let has_late_outputs = (artifact.outputs.iter().flat_map(|(_, ty)| &ty.shape))
            .any(|dim| artifact.extents.is_run_time(dim));
        let compiled = Self {
            guards: artifact.extents.entry_guards().cloned().chain(not_one).collect(),
            executable: artifact.load(host).map_err(blame_body)?,
            artifact,
            graph_break,
            symbols: symbolic.len() + bound.len(),
            bound,
            contents: progress.contents.clone(),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            previous: progress.previous.as_ref().map(|previous| previous.id),
            depth: progress.previous.as_ref().map_or(0, |previous| previous.depth + 1),
            demoted: progress.demoted.clone(),
            speculation,
            has_state: request.has_state,
            unread: reads.unread,
            has_late_outputs,
            inputs: request.inputs.to_vec(),
        };
        ensure!(
            compiled.serves(request),
            Internal,
            "a graph's guards fail at the sizes that it was made for"
        );
        Ok(compiled)
    }

    pub(super) fn serves(&self, request: &Request) -> bool {
        let Request { inputs, unread, sizes, progress, has_state } = request;
        let is_live = |(name, _): &(String, _)| progress.live_values.contains_key(name);
        let previous = progress.previous.as_ref().map(|previous| previous.id);
        let (extents, has_size) = (&self.artifact.extents, |own| sizes.get(own) > Some(&UNBOUND));
        (self.has_state, self.previous, &self.demoted) == (*has_state, previous, &progress.demoted)
            && self.inputs == *inputs
            && (self.graph_break.is_some() || self.unread == *unread)
            && self.symbols == sizes.values().filter(|&&size| size != UNBOUND).count()
            && self.bound.iter().all(|(symbol, size)| sizes.get(symbol) == Some(size))
            && extents.symbols().keys().all(|own| has_size(own) || extents.run_time().contains(own))
            && self.guards.iter().all(|guard| guard.holds(sizes))
            && self.contents == progress.contents
            && self.artifact.inputs[inputs.len()..].iter().all(is_live)
    }

    /// Whether it kept `symbol` symbolic, if it knew of that.
    pub(super) fn kept_symbolic(&self, symbol: &Symbol) -> Option<bool> {
        let is_symbolic = self.artifact.extents.symbols().contains_key(symbol);
        (is_symbolic || self.bound.contains_key(symbol)).then_some(is_symbolic)
    }

    /// The position in the graph of the model's input `position`, if it has that.
    pub(super) fn position_of(&self, position: usize) -> Option<usize> {
        self.inputs.binary_search(&position).ok()
    }

    /// How the model's input `position` is updated in place, if it is.
    pub(super) fn update(&self, position: usize) -> Option<&Update> {
        let position = self.position_of(position)?;
        let in_place = &self.executable.as_ref()?.plan().in_place;
        Some(&in_place.iter().find(|own| own.input == position)?.update)
    }

    /// Whether it may look at the model's input `position`.
    pub(super) fn reads(&self, position: usize) -> bool {
        let Some(position) = self.position_of(position) else { return false };
        let reads = |native: &Executable| {
            native.plan().buffers.iter().any(|buffer| buffer.storage == Storage::Input(position))
        };
        self.graph_break.is_none() || self.executable.as_ref().is_none_or(reads)
    }
}
