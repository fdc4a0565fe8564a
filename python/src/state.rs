//! States, alone and in batches.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyList};

use crate::arrays::{Input, to_array};
use crate::cancel::{Stops, stoppable};
use crate::fork::detached;
use crate::reports::InputError;
use crate::session::{borrowed, inputs_of, to_arrays, views_of, with_inputs};

#[pyclass(frozen, module = "graphc._native")]
pub struct State {
    /// With the ticket of its last run. Locked only without the GIL, so neither waits for the other.
    state: Mutex<(graphc::State, Option<u64>)>,
    convert: Py<PyAny>,
}

impl State {
    pub fn new(state: graphc::State, convert: Py<PyAny>) -> Self {
        Self { state: Mutex::new((state, None)), convert }
    }

    fn lock(&self) -> MutexGuard<'_, (graphc::State, Option<u64>)> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl State {
    fn run<'py>(
        &self,
        ticket: u64,
        stops: Stops,
        names: Option<Vec<PyBackedStr>>,
        feed: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyList>> {
        let outputs = with_inputs(feed, &self.convert, &stops, |inputs| {
            let (state, last) = &mut *self.lock();
            *last = Some(ticket);
            match &names {
                Some(names) => state.run_only(&borrowed(names), inputs),
                None => state.run(inputs),
            }
        });
        to_arrays(feed.py(), outputs?)
    }

    fn explain(&self, stops: Stops, feed: &Bound<PyDict>) -> PyResult<String> {
        with_inputs(feed, &self.convert, &stops, |inputs| self.lock().0.explain(inputs))
    }

    /// Takes back the run with this ticket, if it took place and was the last.
    fn undo(&self, py: Python, ticket: u64) -> PyResult<()> {
        detached(py, || {
            let (state, last) = &mut *self.lock();
            if *last == Some(ticket) {
                state.undo();
            }
            Ok(())
        })
    }

    fn truncate(&self, py: Python, length: usize) -> PyResult<()> {
        detached(py, || self.lock().0.truncate(length))
    }

    fn reset(&self, py: Python) -> PyResult<()> {
        detached(py, || {
            self.lock().0.reset();
            Ok(())
        })
    }

    fn get<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
        detached(py, || self.lock().0.get(name))?.map(|tensor| to_array(py, tensor)).transpose()
    }

    fn set(&self, name: &str, value: Bound<PyAny>) -> PyResult<()> {
        let py = value.py();
        let input = Input::new(name, value, self.convert.bind(py))?;
        let view = input.view()?;
        detached(py, || self.lock().0.set(name, view))
    }

    fn copy(&self, py: Python) -> PyResult<Self> {
        let state = detached(py, || Ok(self.lock().0.clone()))?;
        Ok(Self::new(state, self.convert.clone_ref(py)))
    }
}

/// Runs each state on its feed.
pub fn run_batch<'py>(
    session: &graphc::Session,
    (ticket, stops): (u64, Stops),
    steps: Vec<(Bound<'py, State>, Bound<'py, PyDict>)>,
    py: Python<'py>,
) -> PyResult<Vec<Bound<'py, PyList>>> {
    let inputs = steps.iter().map(|(state, feed)| inputs_of(feed, &state.get().convert));
    let inputs = inputs.collect::<PyResult<Vec<_>>>()?;
    let views = inputs.iter().map(|inputs| views_of(inputs)).collect::<PyResult<Vec<_>>>()?;
    // Batches that overlap lock their states in the same order, and so never wait for each other.
    let mut states = Vec::from_iter(steps.iter().map(|(state, _)| state.get()).zip(0_usize..));
    states.sort_by_key(|&(state, _)| std::ptr::from_ref(state));
    if states.windows(2).any(|two| std::ptr::eq(two[0].0, two[1].0)) {
        return Err(InputError::new_err("a state is in the batch twice"));
    }
    let outputs = stoppable(py, &stops, || {
        let mut guards = Vec::from_iter(states.iter().map(|&(state, at)| (at, state.lock())));
        guards.sort_by_key(|&(at, _)| at);
        let steps = guards.iter_mut().map(|(at, guard)| {
            guard.1 = Some(ticket);
            (&mut guard.0, &views[*at][..])
        });
        session.run_batch(&mut Vec::from_iter(steps))
    })?;
    outputs.into_iter().map(|outputs| to_arrays(py, outputs)).collect()
}
