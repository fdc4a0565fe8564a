//! One segment of a model, compiled, and the calls that it serves.

use std::collections::{BTreeMap, BTreeSet};

use graphc_driver::{Artifact, Goal, Host, Level, compile};
use graphc_frontend::{Bindings, Earlier, GraphBreak, Segment};
use graphc_ir::{Dim, Guard, Result, Sizes, Symbol, Tensor, ensure};
use graphc_plan::{Append, Storage};
use graphc_runtime::Executable;

use super::SessionInner;
use super::cache::Request;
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
    guards: Vec<Guard>,
    contents: BTreeMap<String, Tensor>,
    data_extents: usize,
    has_state: bool,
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
    let (size_hints, bound): (Sizes, Sizes) = known(sizes)
        .partition(|(symbol, _)| symbolic.contains(symbol) && !signature.is_rank(symbol));
    let constants = bound.into_iter().map(|(symbol, size)| (symbol, size.into())).collect();
    let close = |dim: &Dim| dim.substitute(&constants);
    let data_extent = |name: &String| (name.clone(), close(&Dim::symbol(name.as_str())));
    model.0.ir.specialise(&Bindings {
        shapes: inputs.iter().map(|&x| signature.dims(x, sizes).map(close).collect()).collect(),
        omitted: (0..model.0.ir.inputs.len()).filter(|x| !inputs.contains(x)).collect(),
        size_hints,
        earlier: Earlier {
            contents: progress.contents.clone(),
            extents: progress.extents.iter().map(data_extent).collect(),
            live_values: progress.live_values.keys().cloned().collect(),
        },
        limits: model.0.limits,
    })
}

fn known(sizes: &Sizes) -> impl Iterator<Item = (Symbol, i64)> {
    sizes.iter().filter(|&(_, &size)| size != UNBOUND).map(|(symbol, &size)| (symbol.clone(), size))
}

impl Compiled {
    /// Compiles the segment that `request` has come to, for any value of the `symbolic` dimensions.
    pub(super) fn new(
        session: &SessionInner,
        request: &Request,
        symbolic: &BTreeSet<Symbol>,
    ) -> Result<Self> {
        let SessionInner { model, options, settings, signature, pool, .. } = session;
        let Segment { graph: specialised, graph_break } = specialise(session, request, symbolic)?;
        let (symbolic, bound): (Sizes, Sizes) = known(request.sizes)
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
        let artifact =
            compile(specialised, settings, Goal { state: &state_pairs, ..level.into() })?;
        let host = Host { settings, store: &model.0.store, pool, is_paranoid: options.is_paranoid };

        let by_choice = symbolic.keys().filter(|&symbol| !session.is_always_symbolic(symbol));
        let not_one = by_choice.map(|symbol| Guard::NonZero(Dim::symbol(symbol.clone()) - 1));
        let compiled = Self {
            guards: artifact.extents.guards().iter().cloned().chain(not_one).collect(),
            executable: artifact.load(host)?,
            artifact,
            graph_break,
            symbols: symbolic.len() + bound.len(),
            bound,
            contents: progress.contents.clone(),
            data_extents: progress.extents.len(),
            has_state: request.has_state,
            inputs: request.inputs.to_vec(),
        };
        ensure!(
            compiled.serves(request),
            Internal,
            "a graph's guards fail at the sizes that it was made for"
        );
        Ok(compiled)
    }

    pub(super) fn serves(&self, Request { inputs, sizes, progress, has_state }: &Request) -> bool {
        let is_live = |(name, _): &(String, _)| progress.live_values.contains_key(name);
        (self.has_state, self.data_extents) == (*has_state, progress.extents.len())
            && self.inputs == *inputs
            && self.symbols == sizes.values().filter(|&&size| size != UNBOUND).count()
            && self.bound.iter().all(|(symbol, size)| sizes.get(symbol) == Some(size))
            && self
                .artifact
                .extents
                .symbols()
                .keys()
                .all(|symbol| sizes.get(symbol) > Some(&UNBOUND))
            && self.guards.iter().all(|guard| guard.holds(sizes))
            && self.contents == progress.contents
            && self.artifact.inputs[inputs.len()..].iter().all(is_live)
    }

    /// The position in the graph of the model's input `position`, if it has that.
    pub(super) fn position_of(&self, position: usize) -> Option<usize> {
        self.inputs.binary_search(&position).ok()
    }

    /// How the model's input `position` grows in place, if it does.
    pub(super) fn append(&self, position: usize) -> Option<&Append> {
        let position = self.position_of(position)?;
        self.executable.as_ref()?.plan().appends.iter().find(|append| append.input == position)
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
