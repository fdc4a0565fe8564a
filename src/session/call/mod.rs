//! One call: binding its inputs, and going from stage to stage.

mod stage;

use std::ops::Range;
use std::sync::atomic::Ordering;

use graphc_codegen::Workspace;
use graphc_ir::{DType, ProbeKind, Result, Sizes, ensure};

use super::cache::{Progress, Request};
use super::outputs::{Outputs, Sink};
use super::signature::UNBOUND;
use super::state::Kept;
use super::{Shared, Watcher, lock};
use crate::{Tensor, TensorView};

/// The memory that a call works in. It is kept for the next.
#[derive(Default)]
pub(super) struct Frame {
    workspace: Workspace,
    sizes: Sizes,
    /// The capacities of carried tensors, beside `sizes`.
    sizes_with_room: Sizes,
    /// For each of the model's ports, its place among the caller's tensors.
    input_places: Vec<Option<usize>>,
    output_places: Vec<Option<usize>>,
    input_addresses: Vec<usize>,
    output_addresses: Vec<usize>,
    /// The type of each output, with its part of `extents`.
    output_types: Vec<(DType, Range<usize>)>,
    extents: Vec<usize>,
}

pub(super) struct Call<'a, 'data> {
    pub session: &'a Shared,
    pub inputs: &'a [(&'a str, TensorView<'data>)],
    pub state: Option<&'a mut [Option<Kept>]>,
}

impl Call<'_, '_> {
    /// Runs every stage. Without a sink, the last one is only compiled.
    pub fn run(mut self, sink: Option<Sink>, watcher: Option<&mut dyn Watcher>) -> Result<()> {
        let new_frame =
            || Frame { sizes: self.session.signature.symbols.clone(), ..Frame::default() };
        let idle = lock(&self.session.idle).pop();
        let mut frame = idle.unwrap_or_else(new_frame);
        let outcome = self.run_stages(&mut frame, sink, watcher);
        for kept in self.state.iter_mut().flat_map(|state| state.iter_mut()) {
            kept.take_if(|kept| kept.is_provisional);
        }
        lock(&self.session.idle).push(frame);
        outcome
    }

    fn run_stages(
        &mut self,
        frame: &mut Frame,
        sink: Option<Sink>,
        mut watcher: Option<&mut dyn Watcher>,
    ) -> Result<()> {
        self.bind(frame)?;
        if let Some(number) = frame.sizes.get_mut(graphc_ir::Model::RUN) {
            *number = self.session.runs.fetch_add(sink.is_some().into(), Ordering::Relaxed);
        }
        let mut progress = Progress::default();
        loop {
            let request = Request {
                sizes: &frame.sizes,
                progress: &progress,
                has_state: self.state.is_some(),
            };
            let compiled = self.session.cache.find_or_compile(self.session, &request)?;
            let Some(probe) = &compiled.probe else {
                return match (sink, &mut watcher) {
                    (Some(sink), _) => {
                        self.run_stage(&compiled, frame, &progress, sink, &mut watcher)
                    }
                    (None, Some(watcher)) => {
                        let inputs = self.stage_inputs(&compiled, &frame.input_places, &progress);
                        watcher.stage(&compiled, &inputs.collect::<Vec<_>>(), &frame.sizes)
                    }
                    (None, None) => Ok(()),
                };
            };

            let mut outputs = Outputs::default();
            self.run_stage(&compiled, frame, &progress, Sink::New(&mut outputs), &mut watcher)?;
            let (name, Tensor(answer)) = outputs.0.remove(0);
            progress.carried.extend(outputs.0.into_iter().map(|(name, tensor)| (name, tensor.0)));
            if probe.kind == ProbeKind::Contents {
                progress.contents.insert(name, answer);
            } else {
                let extent = answer.to_integers()?[0];
                ensure!(extent >= 0, Input, "the data gives an extent of {extent}");
                frame.sizes.insert(name.as_str().into(), extent);
                progress.extents.push(name);
            }
        }
    }

    /// The pairs that this call carries.
    fn carried(&self) -> &[(usize, usize)] {
        if self.state.is_some() { &self.session.signature.carried } else { &[] }
    }

    /// Checks the inputs, and finds the value of each symbol.
    fn bind(&mut self, Frame { sizes, input_places, .. }: &mut Frame) -> Result<()> {
        let signature = &self.session.signature;
        let is_carried = |position| self.carried().iter().any(|&(input, _)| input == position);
        signature.input_names.locate(
            self.inputs.iter().map(|input| input.0),
            is_carried,
            input_places,
        )?;
        let given = || {
            input_places
                .iter()
                .enumerate()
                .filter_map(|(position, &place)| Some((position, self.inputs[place?].1)))
        };

        sizes.values_mut().for_each(|size| *size = UNBOUND);
        given().try_for_each(|(position, view)| {
            signature.bind(position, view.dtype, view.shape, sizes)
        })?;
        // Those that have a value first, since they may give the others their extents.
        for wants_initial in [false, true] {
            for (kept, &(position, _)) in
                self.state.iter_mut().flat_map(|state| state.iter_mut()).zip(&signature.carried)
            {
                if kept.is_none() && wants_initial {
                    let (dtype, shape) = signature.initial(position, sizes)?;
                    *kept = Some(Kept::provisional(dtype, &shape)?);
                }
                if let Some(kept) = kept {
                    signature.bind(position, kept.dtype, &kept.shape, sizes)?;
                }
            }
        }
        given().try_for_each(|(position, view)| signature.check(position, view.shape, sizes))?;
        self.kept().try_for_each(|(position, kept)| signature.check(position, &kept.shape, sizes))
    }

    /// Each carried input's position and value.
    fn kept(&self) -> impl Iterator<Item = (usize, &Kept)> {
        let all = self.state.iter().flat_map(|state| state.iter().flatten());
        self.carried().iter().map(|&(input, _)| input).zip(all)
    }
}
