//! What the backend of `torch.compile` runs its graphs with.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use graphc::internal::{FrozenWeight, configure, freeze, with_guests};
use graphc::{Model, Options, Port, Session, TensorView, TensorViewMut};
use pyo3::prelude::*;

use crate::cancel::{Stops, stoppable};
use crate::dlpack::Exchange;
use crate::fork::detached;
use crate::openmp::OpenMp;
use crate::reports::{InputError, exception};

struct Library {
    exchange: Exchange,
    openmp: Option<OpenMp>,
    options: Options,
}

/// A library's tensors and threads, and the options of the sessions that work for it.
#[pyclass(frozen, module = "graphc._native")]
pub struct Host(Arc<Library>);

#[pymethods]
impl Host {
    #[new]
    fn new(
        class: &Bound<PyAny>,
        library: PathBuf,
        entries: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let options = (entries.iter())
            .try_fold(Options::new(), |options, (key, value)| configure(options, key, value))
            .map_err(exception)?;
        detached(class.py(), || graphc::internal::settings_for(&options))?;
        let (exchange, openmp) = (Exchange::of(class)?, OpenMp::of(&library));
        Ok(Self(Arc::new(Library { exchange, openmp, options })))
    }

    /// A copy of `tensor`: the `earlier` one, if that has the same contents.
    fn copy(&self, tensor: Bound<PyAny>, earlier: Option<Py<Weight>>) -> PyResult<Py<Weight>> {
        let py = tensor.py();
        let borrowed = self.0.exchange.read(tensor)?;
        let input = borrowed.as_input()?;
        if let Some(earlier) = earlier
            && detached(py, || earlier.get().0.is_copy_of(input.view()))?
        {
            return Ok(earlier);
        }
        Py::new(py, detached(py, || FrozenWeight::new(input.view()).map(Weight))?)
    }

    fn load(
        &self,
        py: Python,
        source: &str,
        weights: HashMap<String, Py<Weight>>,
    ) -> PyResult<Loaded> {
        let weights = weights.iter().map(|(name, weight)| (&**name, &weight.get().0)).collect();
        let model = detached(py, || freeze(source, &weights))?;
        Ok(Loaded { library: self.0.clone(), model })
    }
}

#[pyclass(frozen, weakref, module = "graphc._native")]
pub struct Weight(FrozenWeight);

/// A model whose sessions work for a host.
#[pyclass(frozen, module = "graphc._native")]
pub struct Loaded {
    library: Arc<Library>,
    model: Model,
}

#[pymethods]
impl Loaded {
    fn open(&self, py: Python, threads: usize) -> PyResult<Runner> {
        let options = self.library.options.clone().threads(threads);
        let session = detached(py, || Session::new(&self.model, &options))?;
        Ok(Runner { library: self.library.clone(), model: self.model.clone(), session, threads })
    }
}

/// A session that takes its tensors by position.
#[pyclass(frozen, module = "graphc._native")]
pub struct Runner {
    library: Arc<Library>,
    model: Model,
    session: Session,
    threads: usize,
}

fn names(ports: &[Port]) -> impl Iterator<Item = &str> {
    ports.iter().map(|port| &*port.name)
}

impl Runner {
    /// Does `work` with views of `inputs`, whose memory must be apart from that of `outputs`.
    fn with_views<T>(
        &self,
        inputs: Vec<Bound<PyAny>>,
        outputs: &[Bound<PyAny>],
        work: impl FnOnce(&[(&str, TensorView)], &mut [(&str, TensorViewMut)]) -> PyResult<T>,
    ) -> PyResult<T> {
        let exchange = &self.library.exchange;
        let inputs = inputs.into_iter().map(|x| exchange.read(x)).collect::<PyResult<Vec<_>>>()?;
        let mut outputs =
            outputs.iter().map(|x| exchange.in_place(x)).collect::<PyResult<Vec<_>>>()?;
        for (index, output) in outputs.iter().enumerate() {
            if inputs.iter().chain(&outputs[..index]).any(|other| output.overlaps(other)) {
                return Err(InputError::new_err("an output shares its memory"));
            }
        }
        let inputs = inputs.iter().map(|x| x.as_input()).collect::<PyResult<Vec<_>>>()?;
        // SAFETY: it was just checked that no other tensor of this run overlaps an output.
        let outputs = outputs.iter_mut().map(|x| unsafe { x.as_output() });
        let outputs = outputs.collect::<PyResult<Vec<_>>>()?;
        work(
            &Vec::from_iter(names(self.model.inputs()).zip(inputs.iter().map(|x| x.view()))),
            &mut Vec::from_iter(names(self.model.outputs()).zip(outputs)),
        )
    }
}

#[pymethods]
impl Runner {
    fn run(
        &self,
        py: Python,
        stops: Stops,
        inputs: Vec<Bound<PyAny>>,
        outputs: Vec<Bound<PyAny>>,
    ) -> PyResult<()> {
        let (session, threads) = (&self.session, self.threads);
        let openmp = self.library.openmp.filter(|openmp| threads > 1 && openmp.has_its_threads());
        self.with_views(inputs, &outputs, |inputs, outputs| {
            stoppable(py, &stops, || {
                let mut run = || session.run_into(inputs, outputs);
                match openmp {
                    Some(openmp) => with_guests(threads, |all| openmp.parallel(threads, all), run),
                    None => run(),
                }
            })
        })
    }

    fn explain(&self, py: Python, inputs: Vec<Bound<PyAny>>) -> PyResult<String> {
        self.with_views(inputs, &[], |inputs, _| detached(py, || self.session.explain(inputs)))
    }
}
