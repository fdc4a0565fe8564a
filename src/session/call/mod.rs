//! One call: binding its inputs, and running a segment for each graph break and one more.

mod segment;
mod start;
mod together;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use graphc_heuristics::tuning::memory::CALLS_PER_TRIM;
use graphc_ir::{DType, Result, Sizes, Symbol, error};
use graphc_runtime::Workspace;

pub(super) use self::start::Roles;
pub(super) use self::together::run_together;
use super::blame::blame;
use super::cache::{Progress, Request};
use super::outputs::{Outputs, Sink};
use super::signature::UNBOUND;
use super::state::StateTensor;
use super::{Compiled, SessionInner, Watcher, lock};
use crate::{Tensor, TensorView};

/// The memory that a call works in. It is kept for the next.
#[derive(Default)]
pub(super) struct Frame {
    workspace: Workspace,
    sizes: Sizes,
    /// The symbols that random numbers depend on, if the model draws any.
    draws: Option<[(Symbol, i64); 2]>,
    /// The capacities of state tensors, beside `sizes`.
    sizes_and_capacities: Sizes,
    /// For each of the model's ports, its place among the caller's tensors.
    input_places: Vec<Option<usize>>,
    output_places: Vec<Option<usize>>,
    /// The positions of the model's inputs that have a value.
    inputs: Vec<usize>,
    /// The positions of the outputs that nobody wants.
    unread: Vec<usize>,
    input_addresses: Vec<usize>,
    output_addresses: Vec<usize>,
    /// The type of each output, with its part of `extents`.
    output_types: Vec<(DType, Range<usize>)>,
    extents: Vec<usize>,
    /// That of a call which waits for others.
    progress: Option<Progress>,
}

pub(super) struct SessionCall<'a, 'data> {
    pub session: &'a SessionInner,
    pub inputs: &'a [(&'a str, TensorView<'data>)],
    pub state: Option<&'a mut [Option<StateTensor>]>,
}

impl<'data> SessionCall<'_, 'data> {
    /// Runs every segment. Without a sink, the last one is only compiled.
    pub fn run(mut self, sink: Option<Sink>, watcher: Option<&mut dyn Watcher>) -> Result<()> {
        let mut frame = self.take_frame();
        let outcome = self.run_in(&mut frame, sink, watcher);
        self.end(frame);
        outcome
    }

    fn take_frame(&self) -> Frame {
        let SessionInner { signature, model, .. } = self.session;
        let new_frame = || Frame {
            sizes: signature.symbols.clone(),
            draws: (model.0.ir.is_random)
                .then(|| graphc_frontend::Model::DRAW_SYMBOLS.map(|name| (name.into(), 0))),
            ..Frame::default()
        };
        let idle = lock(&self.session.idle).pop();
        idle.unwrap_or_else(new_frame)
    }

    fn end(&mut self, mut frame: Frame) {
        self.drop_provisional();
        frame.progress = None;
        let mut idle = lock(&self.session.idle);
        idle.push(frame);
        if (self.session.calls.fetch_add(1, Ordering::Relaxed) + 1).is_multiple_of(CALLS_PER_TRIM) {
            idle.iter_mut().for_each(|frame| frame.workspace.trim());
        }
    }

    fn drop_provisional(&mut self) {
        for held in self.state.iter_mut().flat_map(|state| state.iter_mut()) {
            held.take_if(|held| held.is_provisional);
        }
    }

    /// Finds the inputs and outputs, and gives a value to all that has none yet.
    fn begin(&mut self, frame: &mut Frame, sink: Option<&Sink>) -> Result<()> {
        self.locate(frame)?;
        self.locate_outputs(frame, sink)?;
        if let Some([(_, run), (_, seed)]) = &mut frame.draws {
            *run = self.session.runs.fetch_add(sink.is_some().into(), Ordering::Relaxed);
            // A seed stored in the process would be shared by its forks.
            let bits = (self.session.options.seed.map_or_else(getrandom::u64, Ok))
                .map_err(|cause| error!(Io, "can't get a seed from the system: {cause}"))?;
            *seed = bits as i64 & i64::MAX;
        }
        self.start(frame)
    }

    fn run_in(
        &mut self,
        frame: &mut Frame,
        mut sink: Option<Sink>,
        mut watcher: Option<&mut dyn Watcher>,
    ) -> Result<()> {
        self.begin(frame, sink.as_ref())?;
        let (mut demoted, mut has_restarted) = (self.session.cache.demoted(), false);
        loop {
            self.bind(frame)?;
            let mut progress = Progress::new(demoted.clone());
            let Err(error) = self.run_segments(frame, &mut progress, &mut sink, &mut watcher)
            else {
                // A call that fails all the same says nothing about the guesses.
                if has_restarted {
                    self.session.cache.demote(&demoted);
                }
                return Ok(());
            };
            match error.mispredicted_site().filter(|&site| !demoted.contains(site)) {
                Some(site) => _ = Arc::make_mut(&mut demoted).insert(site.clone()),
                None => return Err(blame(self.session, &self.request(frame, &progress), error)),
            }
            tracing::debug!("the call begins again: {error}");
            watcher.iter_mut().for_each(|watcher| watcher.restart());
            has_restarted = true;
        }
    }

    fn run_segments(
        &mut self,
        frame: &mut Frame,
        progress: &mut Progress,
        sink: &mut Option<Sink>,
        watcher: &mut Option<&mut dyn Watcher>,
    ) -> Result<()> {
        let last = self.run_to_last_segment(frame, progress, watcher)?;
        match (sink, watcher) {
            (Some(sink), watcher) => self.run_segment(&last, frame, progress, sink, watcher),
            (None, Some(watcher)) => {
                self.show(&last, frame, progress, &frame.sizes, &mut **watcher)
            }
            (None, None) => Ok(()),
        }
    }

    fn request<'r>(&self, frame: &'r Frame, progress: &'r Progress) -> Request<'r> {
        let has_state = self.state.is_some();
        Request {
            inputs: &frame.inputs,
            unread: &frame.unread,
            sizes: &frame.sizes,
            progress,
            has_state,
        }
    }

    /// Runs every segment but the last, and compiles that.
    fn run_to_last_segment(
        &mut self,
        frame: &mut Frame,
        progress: &mut Progress,
        watcher: &mut Option<&mut dyn Watcher>,
    ) -> Result<Arc<Compiled>> {
        loop {
            let request = self.request(frame, progress);
            let compiled = self.session.cache.find_or_compile(self.session, &request)?;
            let Some(graph_break) = &compiled.graph_break else { return Ok(compiled) };

            let mut outputs = Outputs::default();
            self.run_segment(
                &compiled,
                frame,
                progress,
                &mut Sink::New(&mut outputs, None),
                watcher,
            )?;
            let (name, Tensor(condition)) = outputs.0.remove(0);
            let (contents, extents) = graph_break.resolve(condition)?;
            progress.contents.insert(name, contents);
            progress.extents.extend(extents.iter().map(|(symbol, _)| symbol.clone()));
            frame.sizes.extend(extents);
            progress.defined.extend(compiled.artifact.extents.run_time().iter().cloned());
            progress.live_values.extend(outputs.0.into_iter().map(|(name, x)| (name, x.0)));
            progress.previous = Some(compiled);
        }
    }

    /// The inputs and outputs that are state in this call.
    fn state_pairs(&self) -> &[(usize, usize)] {
        if self.state.is_some() { &self.session.signature.state_pairs } else { &[] }
    }

    /// Finds each of the model's inputs among the caller's tensors or in the state.
    fn locate(&self, Frame { input_places, inputs, .. }: &mut Frame) -> Result<()> {
        let is_state = |position| self.state_pairs().iter().any(|&(input, _)| input == position);
        let names = self.inputs.iter().map(|input| input.0);
        self.session.signature.input_names.locate(names, is_state, input_places)?;
        inputs.clear();
        inputs.extend(self.given(input_places).map(|(position, _)| position));
        inputs.extend(self.state_pairs().iter().map(|&(input, _)| input));
        inputs.sort_unstable();
        Ok(())
    }

    /// Finds each of the model's outputs among those that the caller wants.
    fn locate_outputs(&self, frame: &mut Frame, sink: Option<&Sink>) -> Result<()> {
        let (names, places) = (&self.session.signature.output_names, &mut frame.output_places);
        let is_state = |position| self.state_pairs().iter().any(|&(_, output)| output == position);
        frame.unread.clear();
        match sink {
            Some(Sink::Given(given)) => {
                names.locate(given.iter().map(|x| x.0), is_state, places)?
            }
            Some(Sink::New(_, Some(wanted))) => {
                names.locate(wanted.iter().copied(), is_state, places)?
            }
            Some(Sink::New(_, None)) | None => return Ok(()),
        }
        frame.unread.extend((0..places.len()).filter(|&x| places[x].is_none() && !is_state(x)));
        Ok(())
    }

    /// Finds the value of each symbol that the inputs so far have.
    fn bind_extents(&self, Frame { sizes, draws, input_places, .. }: &mut Frame) -> Result<()> {
        let signature = &self.session.signature;
        sizes.values_mut().for_each(|size| *size = UNBOUND);
        for (symbol, value) in draws.iter().flatten() {
            sizes.insert(symbol.clone(), *value);
        }
        (self.given(input_places))
            .try_for_each(|(input, view)| signature.bind(input, view.dtype, view.shape, sizes))?;
        self.state_tensors()
            .try_for_each(|(input, held)| signature.bind(input, held.dtype, &held.shape, sizes))
    }

    /// Finds the value of each symbol, and checks the inputs.
    fn bind(&self, frame: &mut Frame) -> Result<()> {
        self.bind_extents(frame)?;
        let (signature, Frame { input_places, sizes, .. }) = (&self.session.signature, &mut *frame);
        while sizes.values().any(|&size| size == UNBOUND)
            && self.given(input_places).any(|(at, view)| signature.solve(at, view.shape, sizes))
        {
        }
        let check = |input, shape| self.session.signature.check(input, shape, &frame.sizes);
        self.given(&frame.input_places).try_for_each(|(input, view)| check(input, view.shape))?;
        self.state_tensors().try_for_each(|(input, held)| check(input, &held.shape))
    }

    /// The position and value of each input that the caller gave.
    fn given(&self, places: &[Option<usize>]) -> impl Iterator<Item = (usize, TensorView<'data>)> {
        let places = places.iter().enumerate();
        places.filter_map(|(position, &place)| Some((position, self.inputs[place?].1)))
    }

    /// The position and value of each state tensor that has a value.
    fn state_tensors(&self) -> impl Iterator<Item = (usize, &StateTensor)> {
        let pairs = self.state_pairs().iter().zip(self.state.iter().flat_map(|state| state.iter()));
        pairs.filter_map(|(&(input, _), held)| Some((input, held.as_ref()?)))
    }
}
