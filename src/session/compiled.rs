//! One stage of a model, compiled: the whole pipeline, from specialising to code.

use std::collections::{BTreeMap, BTreeSet};

use graphc_codegen::{Code, Executable};
use graphc_ir::plan::{Append, Home, Recipe};
use graphc_ir::{
    Bindings, Dim, Earlier, ErrorKind, Graph, Guard, Probe, Result, Sizes, Stage, Symbol, Tensor,
    ensure,
};
use graphc_passes::{Context, Note};

use super::Shared;
use super::cache::Request;
use super::recipes::Recipes;
use super::signature::UNBOUND;

pub(crate) struct Compiled {
    /// The graph as the model gave it.
    pub specialised: Graph,
    /// The graph after the passes, which the plan's values belong to.
    pub optimised: Graph,
    /// `None` if the interpreter runs the graph.
    pub executable: Option<Executable>,
    pub notes: Vec<Note>,
    /// `None` in the last stage.
    pub probe: Option<Probe>,
    /// The symbols that it was specialised on.
    pub bound: Sizes,
    guards: Vec<Guard>,
    contents: BTreeMap<String, Tensor>,
    data_extents: usize,
    has_state: bool,
    model_inputs: usize,
}

impl Compiled {
    /// Compiles the stage that `request` has come to, with the `open` symbols left open.
    pub(super) fn new(
        session: &Shared,
        request: &Request,
        open: &BTreeSet<Symbol>,
    ) -> Result<Self> {
        let Shared { model, options, settings, signature, .. } = session;
        let known = request
            .sizes
            .iter()
            .filter(|&(_, &size)| size != UNBOUND)
            .map(|(symbol, &size)| (symbol.clone(), size));
        let (typical, bound): (Sizes, Sizes) = known.partition(|(symbol, _)| open.contains(symbol));
        let constants = bound.iter().map(|(symbol, &size)| (symbol.clone(), size.into())).collect();
        let close = |dim: &Dim| dim.substitute(&constants);
        let progress = request.progress;
        let Stage { graph: specialised, probe } = model.0.ir.specialise(&Bindings {
            shapes: signature
                .shapes(request.sizes)
                .map(|shape| shape.iter().map(close).collect())
                .collect(),
            typical,
            earlier: Earlier {
                contents: progress.contents.clone(),
                extents: progress
                    .extents
                    .iter()
                    .map(|name| (name.clone(), close(&Dim::symbol(name.as_str()))))
                    .collect(),
                carried: progress.carried.keys().cloned().collect(),
            },
            limits: model.0.limits,
        })?;

        let mut context = Context::new(settings);
        let optimised = match options.interprets && !options.is_lossy() {
            true => specialised.clone(),
            false => graphc_passes::optimise(specialised.clone(), &mut context, |_, _| Ok(()))?,
        };
        let carried =
            if request.has_state && probe.is_none() { &signature.carried[..] } else { &[] };
        let executable = if options.interprets {
            None
        } else {
            native(session, &optimised, carried, &mut context)?
        };

        let by_choice = open.iter().filter(|&symbol| !session.keeps_open(symbol));
        let not_one = by_choice.map(|symbol| Guard::NonZero(Dim::symbol(symbol.clone()) - 1));
        let compiled = Self {
            guards: optimised.extents().guards().iter().cloned().chain(not_one).collect(),
            specialised,
            optimised,
            executable,
            notes: context.notes,
            probe,
            bound,
            contents: progress.contents.clone(),
            data_extents: progress.extents.len(),
            has_state: request.has_state,
            model_inputs: model.inputs().len(),
        };
        ensure!(
            compiled.serves(request),
            Internal,
            "a graph's guards fail at the sizes that it was made for"
        );
        Ok(compiled)
    }

    pub(super) fn serves(&self, Request { sizes, progress, has_state }: &Request) -> bool {
        let is_carried = |(name, _): &(String, _)| progress.carried.contains_key(name);
        (self.has_state, self.data_extents) == (*has_state, progress.extents.len())
            && self.bound.iter().all(|(symbol, size)| sizes.get(symbol) == Some(size))
            && self
                .optimised
                .extents()
                .symbols()
                .keys()
                .all(|symbol| sizes.get(symbol) > Some(&UNBOUND))
            && self.guards.iter().all(|guard| guard.holds(sizes))
            && self.contents == progress.contents
            && self.optimised.inputs()[self.model_inputs..].iter().all(is_carried)
    }

    /// How the model's input `position` grows in place, if it does.
    pub(super) fn append(&self, position: usize) -> Option<&Append> {
        self.executable.as_ref()?.plan().appends.iter().find(|append| append.input == position)
    }

    /// Whether it may look at the model's input `position`.
    pub(super) fn reads(&self, position: usize) -> bool {
        let reads = |native: &Executable| {
            native.plan().buffers.iter().any(|buffer| buffer.home == Home::Input(position))
        };
        self.probe.is_none() || self.executable.as_ref().is_none_or(reads)
    }
}

/// Lowers a graph and generates its code, unless this process can run none.
fn native(
    session: &Shared,
    graph: &Graph,
    carried: &[(usize, usize)],
    context: &mut Context,
) -> Result<Option<Executable>> {
    let plan =
        tracing::debug_span!("lower").in_scope(|| graphc_passes::lower(graph, carried, context))?;
    let code = match tracing::debug_span!("codegen").in_scope(|| Code::compile(&plan)) {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            tracing::warn!("{error}; the model runs on the interpreter, which is far slower");
            return Ok(None);
        }
        code => code?,
    };
    let (model, _span) = (&session.model.0, tracing::debug_span!("weights").entered());
    let mut recipes = Recipes::new(session);
    let mut evaluate = |recipe: &Recipe, target: &mut [u8]| recipes.evaluate(recipe, target);
    let weights = (&model.store, &mut evaluate as _);
    Executable::new(plan, code, weights, model.limits.memory, session.options.is_paranoid).map(Some)
}
