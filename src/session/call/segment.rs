//! Running one segment of a call: finding the memory of its inputs and outputs, and filling those.

use graphc_driver::Artifact;
use graphc_ir::{
    DType, ErrorKind, List, Result, Sizes, bail, byte_count, ensure, error, interpret,
};
use graphc_plan::Update;
use graphc_runtime::{Snapshot, Workspace, check_memory};

use super::{Frame, SessionCall};
use crate::session::cache::Progress;
use crate::session::outputs::Sink;
use crate::session::state::Layout;
use crate::session::{Compiled, Watcher, lock};
use crate::{Tensor, TensorView};

impl SessionCall<'_, '_> {
    /// The inputs of a segment's graph, in order.
    pub(super) fn segment_inputs<'s>(
        &'s self,
        compiled: &'s Compiled,
        positions: &'s [usize],
        places: &'s [Option<usize>],
        progress: &'s Progress,
    ) -> impl Iterator<Item = TensorView<'s>> {
        compiled.artifact.inputs.iter().enumerate().map(move |(index, (name, _))| {
            let Some(&position) = positions.get(index) else {
                return TensorView::of(&progress.live_values[name]);
            };
            match places[position] {
                Some(place) => self.inputs[place].1,
                None => {
                    self.state_tensors().find(|x| x.0 == position).expect("it is state").1.view()
                }
            }
        })
    }

    /// Shows a segment to `watcher`, with dense copies of the inputs that are in pages.
    pub(super) fn show(
        &self,
        compiled: &Compiled,
        frame: &Frame,
        progress: &Progress,
        sizes: &Sizes,
        watcher: &mut dyn Watcher,
    ) -> Result<()> {
        let copies = self.state_tensors().filter(|(_, held)| held.view().shape != held.shape);
        let copies = copies.map(|(input, held)| Ok((compiled.position_of(input), held.dense()?)));
        let copies = copies.collect::<Result<Vec<_>>>()?;
        let inputs = self.segment_inputs(compiled, &frame.inputs, &frame.input_places, progress);
        let mut inputs = Vec::from_iter(inputs);
        for (position, dense) in &copies {
            position.iter().for_each(|&position| inputs[position] = dense.view());
        }
        watcher.segment(compiled, &inputs, sizes)
    }

    pub(super) fn run_segment(
        &mut self,
        compiled: &Compiled,
        frame: &mut Frame,
        progress: &Progress,
        sink: &mut Sink,
        watcher: &mut Option<&mut dyn Watcher>,
    ) -> Result<()> {
        self.prepare_segment(compiled, frame, progress, sink)?;
        let sizes = if self.state.is_some() { &frame.sizes_and_capacities } else { &frame.sizes };
        if let Some(watcher) = watcher {
            self.show(compiled, frame, progress, sizes, &mut **watcher)?;
        }
        let Some(executable) = &compiled.executable else {
            let inputs =
                self.segment_inputs(compiled, &frame.inputs, &frame.input_places, progress);
            let tensors = inputs.map(|view| view.copied()).collect::<Result<Vec<_>>>()?;
            let (graph, mut sizes) = (&compiled.artifact.provenance.optimised, sizes.clone());
            let results = interpret::run_binding(graph, &tensors, &mut sizes)?;
            return self.finish(compiled, frame, sink, Some((results, sizes)));
        };
        let mut observe = (watcher.as_mut())
            .map(|watcher| |index, snapshot: &Snapshot| watcher.step(compiled, index, snapshot));
        let observer = observe.as_mut().map(|observe| observe as _);
        let addresses = (&frame.input_addresses[..], &frame.output_addresses[..]);
        // SAFETY: `serves` checked the guards. `bind` checked the inputs against the shapes that
        // the graph was specialised on, and `place_outputs` the outputs, which are borrowed
        // exclusively until this function returns.
        let outcome = unsafe {
            executable.run(&mut frame.workspace, sizes, addresses, &self.session.pool, observer)
        };
        self.keep_journals(frame, outcome.is_ok());
        outcome?;
        self.finish(compiled, frame, sink, None)
    }

    /// Finds the memory of a segment's inputs, and that of its outputs if their sizes are known.
    pub(super) fn prepare_segment(
        &mut self,
        compiled: &Compiled,
        frame: &mut Frame,
        progress: &Progress,
        sink: &mut Sink,
    ) -> Result<()> {
        frame.check_live_values(&compiled.artifact, progress)?;
        if let Err(error) = self.allocate(compiled, frame, sink) {
            if error.kind() != ErrorKind::Limit {
                return Err(error);
            }
            // The memory that is held for later calls may be just what this one lacks.
            frame.workspace = Workspace::default();
            lock(&self.session.idle).clear();
            self.allocate(compiled, frame, sink)?;
        }
        let inputs = self.segment_inputs(compiled, &frame.inputs, &frame.input_places, progress);
        frame.input_addresses.clear();
        frame.input_addresses.extend(inputs.map(|view| view.bytes.as_ptr().expose_provenance()));
        Ok(())
    }

    /// Gives each state tensor the journal of a run, and takes back a run that has failed.
    pub(super) fn keep_journals(&mut self, frame: &mut Frame, has_succeeded: bool) {
        let tensors = self.state.iter_mut().flat_map(|state| state.iter_mut().flatten());
        for (held, &(_, output)) in tensors.zip(&self.session.signature.state_pairs) {
            held.journal.clear();
            if let Some(journal) =
                frame.workspace.journals.get_mut(output).filter(|it| !it.is_empty())
            {
                std::mem::swap(&mut held.journal, journal);
            }
            if !has_succeeded {
                held.restore();
            }
        }
    }

    /// Hands on the results of a segment that has run, in the workspace or else on the interpreter.
    pub(super) fn finish(
        &mut self,
        compiled: &Compiled,
        frame: &mut Frame,
        sink: &mut Sink,
        interpreted: Option<(Vec<graphc_ir::Tensor>, Sizes)>,
    ) -> Result<()> {
        let found = interpreted.as_ref().map_or(frame.workspace.sizes(), |(_, sizes)| sizes);
        for symbol in compiled.artifact.extents.run_time() {
            frame.sizes.insert(symbol.clone(), found[symbol]);
        }
        if compiled.has_late_outputs {
            frame.find_output_types(&compiled.artifact)?;
            self.place_outputs(compiled, frame, sink)?;
        }
        if interpreted.is_some() || compiled.has_late_outputs {
            for (position, &address) in frame.output_addresses.iter().enumerate() {
                let (dtype, shape) = frame.output_type(position);
                let all = match &interpreted {
                    Some((results, _)) => results[position].bytes(),
                    None => frame.workspace.output(position),
                };
                let bytes = &all[..byte_count(dtype, shape)?];
                let target = std::ptr::with_exposed_provenance_mut(address);
                // SAFETY: `place_outputs` found or made a tensor of this type there.
                unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) };
            }
        }

        if let (Some(state), None) = (&mut self.state, &compiled.graph_break) {
            let pairs = &self.session.signature.state_pairs;
            for (held, &(_, output)) in state.iter_mut().flatten().zip(pairs) {
                let (dtype, shape) = frame.output_type(output);
                held.advance(dtype, shape);
            }
        }
        Ok(())
    }

    /// Finds or makes the memory that a segment writes to, as far as its size is known.
    fn allocate(&mut self, compiled: &Compiled, frame: &mut Frame, sink: &mut Sink) -> Result<()> {
        if !compiled.has_late_outputs {
            frame.find_output_types(&compiled.artifact)?;
        }
        self.lay_out_state(compiled, frame)?;
        let sizes = if self.state.is_some() { &frame.sizes_and_capacities } else { &frame.sizes };
        // This enforces the memory limit, so it comes before any output is allocated.
        match &compiled.executable {
            Some(native) => {
                native.prepare(&mut frame.workspace, sizes, self.session.pool.threads())?
            }
            None => interpret::check_memory(&compiled.artifact.provenance.optimised, sizes)?,
        }
        if compiled.has_late_outputs { Ok(()) } else { self.place_outputs(compiled, frame, sink) }
    }

    /// Lays each state tensor out as the segment expects it.
    fn lay_out_state(&mut self, compiled: &Compiled, frame: &mut Frame) -> Result<()> {
        let Some(state) = &mut self.state else { return Ok(()) };
        // Unlike `extend`, `insert` allocates only for a new symbol.
        for (symbol, &size) in &frame.sizes {
            frame.sizes_and_capacities.insert(symbol.clone(), size);
        }
        let mut paged = 0;
        for (held, &(input, output)) in
            state.iter_mut().flatten().zip(&self.session.signature.state_pairs)
        {
            if let Some(update) = compiled.update(input) {
                let shape = frame.output_type(output).1;
                let layout = Layout::of(update, shape);
                held.lay_out(layout)?;
                paged += held.paged_bytes(shape).unwrap_or(0);
                if let (Update::Grown { capacity: symbol, .. }, Layout::Grown { capacity, .. }) =
                    (update, layout)
                {
                    frame.sizes_and_capacities.insert(symbol.clone(), capacity as i64);
                }
            } else if compiled.reads(input) {
                held.lay_out(Layout::Dense)?;
            }
        }
        check_memory(paged, self.session.model.0.limits.memory)
    }

    /// Finds or makes the memory of each output.
    fn place_outputs(
        &mut self,
        compiled: &Compiled,
        frame: &mut Frame,
        sink: &mut Sink,
    ) -> Result<()> {
        let signature = &self.session.signature;
        let state_pairs = if self.state.is_some() && compiled.graph_break.is_none() {
            &signature.state_pairs[..]
        } else {
            &[]
        };
        let pair_of = |position| state_pairs.iter().position(|&(_, output)| output == position);
        if let Sink::New(outputs, _) = sink {
            outputs.0.clear();
        }
        frame.output_addresses.clear();
        for (position, (name, _)) in compiled.artifact.outputs.iter().enumerate() {
            let (dtype, shape) = frame.output_type(position);
            let held = pair_of(position).and_then(|pair| self.state.as_mut()?[pair].as_mut());
            let address = match (held, &mut *sink) {
                (Some(held), _) => held.next_address(dtype, shape)?,
                (None, _) if compiled.unread.contains(&position) => align_of::<u128>(),
                (None, Sink::New(outputs, _)) => {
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
    /// Checks the live values of earlier segments against the graph that reads them.
    fn check_live_values(&self, artifact: &Artifact, progress: &Progress) -> Result<()> {
        for (name, wanted) in &artifact.inputs[self.inputs.len()..] {
            let tensor = &progress.live_values[name];
            let fits = wanted.dtype == tensor.dtype()
                && wanted.shape_at(&self.sizes).as_deref() == Some(tensor.shape());
            ensure!(fits, Internal, "{name} is {}, and not {wanted}", tensor.ty());
        }
        Ok(())
    }

    pub(super) fn find_output_types(&mut self, artifact: &Artifact) -> Result<()> {
        self.output_types.clear();
        self.extents.clear();
        for (_, ty) in &artifact.outputs {
            let start = self.extents.len();
            let too_large = || error!(Limit, "an output of type {ty} is too large");
            for dim in &ty.shape {
                let extent = dim.evaluate(&self.sizes).and_then(|size| usize::try_from(size).ok());
                self.extents.push(extent.ok_or_else(too_large)?);
            }
            self.output_types.push((ty.dtype, start..self.extents.len()));
        }
        Ok(())
    }

    pub(super) fn output_type(&self, position: usize) -> (DType, &[usize]) {
        let (dtype, extents) = &self.output_types[position];
        (*dtype, &self.extents[extents.clone()])
    }
}
