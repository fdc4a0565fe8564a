//! The shapes of the zeros that a state starts from.
//!
//! An axis of a state tensor either grows, as a cache's length does, and starts empty; or it is
//! steady, as a batch is. An axis whose name another input has is usually steady, and any other
//! usually grows. Names are unreliable, so a session tests that against what the model computes.

use std::collections::BTreeMap;

use graphc_ir::{Graph, Op, Result, bail};
use itertools::Itertools;

use super::{Frame, SessionCall};
use crate::session::cache::Progress;
use crate::session::compiled::specialise;
use crate::session::lock;
use crate::session::signature::UNBOUND;
use crate::session::state::StateTensor;

/// How many other ways to cast the roles are tried, if the model refuses the usual one.
const MOST_SUPPOSITIONS: usize = 7;

/// An axis of a state tensor whose extent is not fixed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::session) struct StateAxis {
    input: usize,
    output: usize,
    index: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::session) enum AxisRole {
    Grows,
    Steady,
}

pub(in crate::session) type Roles = BTreeMap<StateAxis, AxisRole>;

/// What one call knows of the tensors that have no value.
struct Unset {
    /// Their axes, each with the extent that other inputs give its name.
    axes: BTreeMap<StateAxis, Option<usize>>,
    /// What a steady axis without such a name may be: the given inputs' symbolic dimensions, least
    /// first.
    guesses: Vec<usize>,
}

/// The extent that each axis starts with.
type Start = BTreeMap<StateAxis, usize>;

impl Unset {
    fn role(&self, axis: StateAxis, known: &Roles) -> AxisRole {
        let usual = if self.axes[&axis].is_some() { AxisRole::Steady } else { AxisRole::Grows };
        known.get(&axis).copied().unwrap_or(usual)
    }

    /// The axes whose extents must be guessed.
    fn unnamed_steady(&self, known: &Roles) -> impl Iterator<Item = StateAxis> {
        let unnamed = self.axes.iter().filter(|(_, named)| named.is_none()).map(|(&axis, _)| axis);
        unnamed.filter(|&axis| self.role(axis, known) == AxisRole::Steady)
    }

    fn start(&self, known: &Roles, guess: usize) -> Start {
        let extent = |(&axis, named): (_, &Option<usize>)| match self.role(axis, known) {
            AxisRole::Grows => (axis, 0),
            AxisRole::Steady => (axis, named.unwrap_or(guess)),
        };
        self.axes.iter().map(extent).collect()
    }

    /// Every start that suits these roles.
    fn starts(&self, known: &Roles) -> Vec<Start> {
        match self.unnamed_steady(known).next() {
            Some(_) => self.guesses.iter().map(|&guess| self.start(known, guess)).collect(),
            None => vec![self.start(known, 0)],
        }
    }

    /// `known`, and the unusual role for each axis at one of `indices` that it lacks.
    fn with_exceptions_at(&self, indices: &[usize], known: &Roles) -> Roles {
        let unusual = |(&axis, named): (&StateAxis, &Option<_>)| {
            (axis, if named.is_some() { AxisRole::Grows } else { AxisRole::Steady })
        };
        let exceptions =
            self.axes.iter().filter(|(axis, _)| indices.contains(&axis.index)).map(unusual);
        exceptions.chain(known.clone()).collect()
    }
}

impl SessionCall<'_, '_> {
    /// Gives each state tensor that has no value its provisional zeros.
    pub(super) fn start(&mut self, frame: &mut Frame) -> Result<()> {
        if self.state_tensors().count() == self.state_pairs().len() {
            return Ok(());
        }
        let unset = self.unset(frame)?;
        let mut known = lock(&self.session.roles).clone();
        let starts = unset.starts(&known);
        if let ([only], true) = (&starts[..], unset.axes.keys().all(|x| known.contains_key(x))) {
            return self.fill(frame, only);
        }

        let mut found = self.search(frame, &unset, &mut known);
        let indices = unset.axes.keys().map(|axis| axis.index).sorted().rev().dedup();
        for indices in indices.powerset().skip(1).take(MOST_SUPPOSITIONS) {
            if found.is_none() {
                let mut supposed = unset.with_exceptions_at(&indices, &known);
                found = self.search(frame, &unset, &mut supposed);
                known = if found.is_some() { supposed } else { known };
            }
        }
        if let (None, Some(StateAxis { input, index, .. })) =
            (&found, unset.unnamed_steady(&known).next())
        {
            let name = &self.session.signature.input_names.list[input];
            bail!(Input, "no input gives the size of axis {index} of {name:?}, so set that first");
        }
        // If nothing suits the model, the run will say why.
        self.fill(frame, &found.unwrap_or_else(|| unset.start(&known, 0)))?;
        lock(&self.session.roles).extend(known);
        Ok(())
    }

    fn unset(&self, frame: &mut Frame) -> Result<Unset> {
        let signature = &self.session.signature;
        self.bind_extents(frame)?;
        let mut axes = BTreeMap::new();
        let held = self.state.iter().flat_map(|state| state.iter());
        for (_, &(input, output)) in held.zip(self.state_pairs()).filter(|(held, _)| held.is_none())
        {
            for (index, dim) in signature.declared(input)?.1.iter().enumerate() {
                let named = dim.as_symbol().map(|name| usize::try_from(frame.sizes[name]).ok());
                axes.extend(named.map(|named| (StateAxis { input, output, index }, named)));
            }
        }
        let given = self.given(&frame.input_places);
        let guesses = given.flat_map(|(position, view)| {
            signature.symbolic_axes(position, &frame.sizes).map(|(index, _)| view.shape[index])
        });
        Ok(Unset { axes, guesses: guesses.sorted().dedup().collect() })
    }

    /// The first start that suits the model. What that shows of the roles is added to `known`.
    fn search(&mut self, frame: &mut Frame, unset: &Unset, known: &mut Roles) -> Option<Start> {
        for start in unset.starts(known) {
            let Ok(ends) = self.try_out(frame, &start, known) else { continue };
            if !unset.starts(known).contains(&start) {
                return self.search(frame, unset, known);
            }
            if unset.unnamed_steady(known).all(|axis| ends[&axis] == start[&axis]) {
                return Some(start);
            }
        }
        None
    }

    /// The extents that a run from `start` would end with. It learns roles from them.
    fn try_out(&mut self, frame: &mut Frame, start: &Start, known: &mut Roles) -> Result<Start> {
        self.fill(frame, start)?;
        self.bind(frame)?;
        let mut progress = Progress::new(self.session.cache.demoted());
        let last = self.run_to_last_segment(frame, &mut progress, &mut None)?;
        let extents = &last.artifact.extents;
        frame
            .sizes
            .extend(extents.run_time().iter().map(|own| (own.clone(), extents.symbols()[own])));
        frame.find_output_types(&last.artifact)?;
        let end = |axis: &StateAxis| frame.output_type(axis.output).1.get(axis.index).copied();
        let ends: Start = start.keys().map(|axis| (*axis, end(axis).unwrap_or(0))).collect();

        // An axis that stays empty may only have had nothing to add, which a symbolic graph can
        // tell.
        let request = self.request(frame, &progress);
        let is_unclear = |axis| !known.contains_key(axis) && start[axis] == 0 && ends[axis] == 0;
        let general = start.keys().any(is_unclear).then(|| {
            let bound = request.sizes.iter().filter(|&(_, &size)| size != UNBOUND);
            specialise(self.session, &request, &bound.map(|(name, _)| name.clone()).collect())
        });
        let general = general.transpose()?.map(|segment| segment.graph);
        let swallows = |axis| general.as_ref().and_then(|x| self.swallows(x, &frame.inputs, axis));
        for (&axis, &extent) in start {
            known.entry(axis).or_insert_with(|| match extent {
                _ if ends[&axis] > extent => AxisRole::Grows,
                0 if swallows(axis) != Some(true) => AxisRole::Grows,
                _ => AxisRole::Steady,
            });
        }
        Ok(ends)
    }

    /// Whether `graph`, which has the model's `inputs`, mixes new elements into a state tensor and
    /// yet keeps its extent along `axis`. If that extent is 0, they are lost.
    fn swallows(&self, graph: &Graph, inputs: &[usize], axis: StateAxis) -> Option<bool> {
        let (_, before) = graph.inputs()[inputs.binary_search(&axis.input).ok()?];
        let &(_, after) = graph.outputs().get(axis.output)?;
        let dim = &graph.shape(before)[axis.index];
        let is_steady = dim.as_constant().is_none() && graph.shape(after).get(axis.index)? == dim;

        let is_empty = |value| graph.shape(value).iter().any(|dim| *dim == 0);
        let is_state = |index| self.state_pairs().iter().any(|x| inputs.get(index) == Some(&x.0));
        let is_new = |value| matches!(graph[value].op, Op::Input(index, _) if !is_state(index));
        Some(is_steady && graph.ancestors([after], is_empty).into_iter().any(is_new))
    }

    fn fill(&mut self, frame: &mut Frame, start: &Start) -> Result<()> {
        let signature = &self.session.signature;
        self.drop_provisional();
        self.bind_extents(frame)?;
        let state = self.state.iter_mut().flat_map(|state| state.iter_mut());
        for (held, &(input, output)) in state.zip(&signature.state_pairs).filter(|x| x.0.is_none())
        {
            let (dtype, dims) = signature.declared(input)?;
            let extent = |index| match start.get(&StateAxis { input, output, index }) {
                Some(&extent) => extent,
                None => dims[index].evaluate(&frame.sizes).map_or(0, |size| size.max(0) as usize),
            };
            let shape = (0..dims.len()).map(extent).collect_vec();
            signature.bind(input, dtype, &shape, &mut frame.sizes)?;
            *held = Some(StateTensor::provisional(dtype, &shape)?);
        }
        Ok(())
    }
}
