//! One call: binding its inputs, and running its stages.

use std::ops::Range;
use std::sync::atomic::Ordering;

use graphc_codegen::{Snapshot, Workspace};
use graphc_ir::{DType, List, ProbeKind, Result, Sizes, Type, bail, ensure, error, interpret};

use super::cache::{Progress, Request};
use super::compiled::Compiled;
use super::outputs::{Outputs, Sink};
use super::signature::UNBOUND;
use super::state::{Kept, capacity_for};
use super::{Shared, lock};
use crate::{Tensor, TensorView};

/// Looks on as a call runs: to time it, to check it or to report on it.
pub(crate) trait Watcher {
    /// A stage is about to run on these inputs.
    fn stage(&mut self, compiled: &Compiled, inputs: &[TensorView], sizes: &Sizes) -> Result<()>;

    /// A step of that stage has ended.
    fn step(&mut self, _compiled: &Compiled, _index: usize, _snapshot: &Snapshot) -> Result<()> {
        Ok(())
    }
}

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

    /// The inputs of a stage's graph, in order.
    fn stage_inputs<'s>(
        &'s self,
        compiled: &'s Compiled,
        places: &'s [Option<usize>],
        progress: &'s Progress,
    ) -> impl Iterator<Item = TensorView<'s>> {
        compiled.optimised.inputs().iter().enumerate().map(
            move |(position, (name, _))| match places.get(position) {
                Some(&Some(place)) => self.inputs[place].1,
                Some(None) => self
                    .kept()
                    .find(|&(input, _)| input == position)
                    .expect("it is carried")
                    .1
                    .view(),
                None => TensorView::of(&progress.carried[name]),
            },
        )
    }

    fn run_stage(
        &mut self,
        compiled: &Compiled,
        frame: &mut Frame,
        progress: &Progress,
        mut sink: Sink,
        watcher: &mut Option<&mut dyn Watcher>,
    ) -> Result<()> {
        let graph = &compiled.optimised;
        for (name, value) in &graph.inputs()[frame.input_places.len()..] {
            let (wanted, tensor) = (&graph[*value].ty, &progress.carried[name]);
            let fits = wanted.dtype == tensor.dtype()
                && wanted.shape_at(&frame.sizes).as_deref() == Some(tensor.shape());
            ensure!(fits, Internal, "{name} is {}, and not {wanted}", tensor.ty());
        }
        frame.output_types.clear();
        frame.extents.clear();
        graph
            .outputs()
            .iter()
            .try_for_each(|(_, value)| frame.push_output_type(&graph[*value].ty))?;
        self.make_room(compiled, frame)?;
        let sizes = if self.state.is_some() { &frame.sizes_with_room } else { &frame.sizes };
        // This enforces the memory limit, so it comes before any output is allocated.
        match &compiled.executable {
            Some(native) => {
                native.prepare(&mut frame.workspace, sizes, self.session.pool.threads())?
            }
            None => interpret::check_memory(graph, sizes)?,
        }
        self.place_outputs(compiled, frame, &mut sink)?;

        let Frame { workspace, input_places, input_addresses, output_addresses, .. } = frame;
        let sizes = if self.state.is_some() { &frame.sizes_with_room } else { &frame.sizes };
        let inputs = || self.stage_inputs(compiled, input_places, progress);
        if let Some(watcher) = watcher {
            watcher.stage(compiled, &inputs().collect::<Vec<_>>(), sizes)?;
        }
        if let Some(executable) = &compiled.executable {
            input_addresses.clear();
            input_addresses.extend(inputs().map(|view| view.bytes.as_ptr().expose_provenance()));
            let mut observe = watcher.as_mut().map(|watcher| {
                |index, snapshot: &Snapshot| watcher.step(compiled, index, snapshot)
            });
            let observer = observe.as_mut().map(|observe| observe as _);
            // SAFETY: `serves` checked the guards. `bind` checked the inputs against the shapes
            // that the graph was specialised on, and `place_outputs` the outputs, which are
            // borrowed exclusively until this function returns.
            unsafe {
                executable.run(
                    workspace,
                    sizes,
                    (input_addresses, output_addresses),
                    &self.session.pool,
                    observer,
                )?
            };
        } else {
            let tensors = inputs().map(|view| view.copied()).collect::<Result<Vec<_>>>()?;
            for (result, &address) in
                interpret::run(graph, &tensors, sizes)?.iter().zip(&*output_addresses)
            {
                let (bytes, target) =
                    (result.bytes(), std::ptr::with_exposed_provenance_mut(address));
                // SAFETY: as above, and the interpreter's results have their nodes' types.
                unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) };
            }
        }

        let state = self.state.iter_mut().flat_map(|state| state.iter_mut().flatten());
        for (kept, &(_, output)) in
            state.zip(&self.session.signature.carried).filter(|_| compiled.probe.is_none())
        {
            let (dtype, shape) = frame.output_type(output);
            kept.advance(dtype, shape);
        }
        Ok(())
    }

    /// Lays each carried tensor out as the stage expects it.
    fn make_room(&mut self, compiled: &Compiled, frame: &mut Frame) -> Result<()> {
        let Some(state) = &mut self.state else { return Ok(()) };
        // Unlike `extend`, `insert` allocates only for a new symbol.
        frame
            .sizes
            .iter()
            .for_each(|(symbol, &size)| _ = frame.sizes_with_room.insert(symbol.clone(), size));
        for (kept, &(input, output)) in
            state.iter_mut().flatten().zip(&self.session.signature.carried)
        {
            if let Some(append) = compiled.append(input) {
                let capacity = capacity_for(frame.output_type(output).1[append.axis]);
                frame.sizes_with_room.insert(append.capacity.clone(), capacity as i64);
                kept.lay_out(Some((append.axis, capacity)))?;
            } else if compiled.reads(input) {
                kept.lay_out(None)?;
            }
        }
        Ok(())
    }

    /// Finds or makes the memory of each output.
    fn place_outputs(
        &mut self,
        compiled: &Compiled,
        frame: &mut Frame,
        sink: &mut Sink,
    ) -> Result<()> {
        let signature = &self.session.signature;
        let carried = if self.state.is_some() && compiled.probe.is_none() {
            &signature.carried[..]
        } else {
            &[]
        };
        let pair_of = |position| carried.iter().position(|&(_, output)| output == position);
        if let Sink::Given(outputs) = &sink {
            let names = outputs.iter().map(|output| output.0);
            signature.output_names.locate(
                names,
                |position| pair_of(position).is_some(),
                &mut frame.output_places,
            )?;
        }

        frame.output_addresses.clear();
        for (position, (name, _)) in compiled.optimised.outputs().iter().enumerate() {
            let (dtype, shape) = frame.output_type(position);
            let kept = pair_of(position).and_then(|pair| self.state.as_mut()?[pair].as_mut());
            let address = match (kept, &mut *sink) {
                (Some(kept), _) => kept.next_address(dtype, shape)?,
                (None, Sink::New(outputs)) => {
                    let mut tensor = Tensor::zeros(dtype, shape)?;
                    let address = tensor.view_mut()?.bytes.as_mut_ptr().expose_provenance();
                    outputs.0.push((name.clone(), tensor));
                    address
                }
                (None, Sink::Given(outputs)) => {
                    let view =
                        &mut outputs[frame.output_places[position].expect("it was located")].1;
                    if (view.dtype, view.shape) != (dtype, shape) {
                        bail!(Input, "output {name:?} is {dtype}{}, not {view:?}", List(shape));
                    }
                    view.bytes.as_mut_ptr().expose_provenance()
                }
            };
            frame.output_addresses.push(address);
        }
        Ok(())
    }
}

impl Frame {
    fn push_output_type(&mut self, ty: &Type) -> Result<()> {
        let start = self.extents.len();
        for dim in &ty.shape {
            let extent = dim.evaluate(&self.sizes).and_then(|extent| usize::try_from(extent).ok());
            self.extents
                .push(extent.ok_or_else(|| error!(Limit, "an output of type {ty} is too large"))?);
        }
        self.output_types.push((ty.dtype, start..self.extents.len()));
        Ok(())
    }

    fn output_type(&self, position: usize) -> (DType, &[usize]) {
        let (dtype, extents) = &self.output_types[position];
        (*dtype, &self.extents[extents.clone()])
    }
}
