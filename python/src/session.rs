//! Models, sessions and states.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use graphc::{Extent, Options, Outputs, Port, Precision, Quantization, TensorView};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyList};

use crate::arrays::{Input, to_array};
use crate::fork::detached;
use crate::reports::InputError;

/// A port's name, type and shape.
type Declared = (String, Option<String>, Option<Vec<Py<PyAny>>>);

fn declared(py: Python, ports: &[Port]) -> PyResult<Vec<Declared>> {
    let extent = |extent: &Extent| match extent {
        Extent::Fixed(size) => size.into_py_any(py),
        named => named.to_string().into_py_any(py),
    };
    let port = |port: &Port| {
        let shape = port.shape.as_ref().map(|shape| shape.iter().map(extent).collect());
        Ok((
            port.name.clone(),
            port.dtype.map(|dtype| dtype.to_string()),
            Option::transpose(shape)?,
        ))
    };
    ports.iter().map(port).collect()
}

#[pyclass(frozen, module = "graphc._native")]
pub struct Model(graphc::Model);

#[pymethods]
impl Model {
    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        detached(py, || graphc::Model::load(path).map(Self))
    }

    #[staticmethod]
    fn from_onnx(py: Python, content: &[u8]) -> PyResult<Self> {
        detached(py, || graphc::Model::from_onnx(content).map(Self))
    }

    #[staticmethod]
    fn from_gir(py: Python, source: &str) -> PyResult<Self> {
        detached(py, || graphc::Model::from_gir(source).map(Self))
    }

    fn inputs(&self, py: Python) -> PyResult<Vec<Declared>> {
        declared(py, self.0.inputs())
    }

    fn outputs(&self, py: Python) -> PyResult<Vec<Declared>> {
        declared(py, self.0.outputs())
    }

    fn metadata(&self) -> BTreeMap<&str, &str> {
        self.0.metadata().collect()
    }
}

/// The keyword options of `InferenceSession`.
#[derive(FromPyObject)]
struct Settings {
    threads: usize,
    isa: Option<String>,
    precision: String,
    quantize: Option<String>,
    heuristic: Option<PathBuf>,
    carry: BTreeMap<String, String>,
    open_dims: Vec<String>,
}

impl Settings {
    fn options(self) -> PyResult<Options> {
        let refusal = |option: &str, given: &str, choices: &str| {
            InputError::new_err(format!("{option} is {given:?}, and not {choices}"))
        };
        let mut options = Options::new().threads(self.threads);
        if let Some(name) = self.isa {
            let unknown =
                |_| refusal("isa", &name, "an instruction set such as \"avx2\" or \"neon\"");
            options = options.isa(name.parse().map_err(unknown)?);
        }
        options = match &*self.precision {
            "full" => options,
            "bf16" => options.precision(Precision::Bf16),
            other => return Err(refusal("precision", other, "\"full\" or \"bf16\"")),
        };
        options = match self.quantize.as_deref() {
            None => options,
            Some("w8a8") => options.quantize(Quantization::W8A8),
            Some(other) => return Err(refusal("quantize", other, "\"w8a8\"")),
        };
        options = self.heuristic.into_iter().fold(options, Options::heuristic_file);
        options = self.open_dims.into_iter().fold(options, Options::open_dim);
        Ok(self.carry.into_iter().fold(options, |options, (from, to)| options.carry(from, to)))
    }
}

/// Does `work` on the arrays of `feed`, without the GIL. `convert` is as for [`Input::new`].
fn with_inputs<T: Send>(
    feed: &Bound<PyDict>,
    convert: &Py<PyAny>,
    work: impl Send + FnOnce(&[(&str, TensorView)]) -> graphc::Result<T>,
) -> PyResult<T> {
    let mut inputs = Vec::with_capacity(feed.len());
    for (name, value) in feed {
        let name: PyBackedStr = name.extract()?;
        let input = Input::new(&name, value, convert.bind(feed.py()))?;
        inputs.push((name, input));
    }
    let views = inputs.iter().map(|(name, input)| Ok((&**name, input.view()?)));
    let views = views.collect::<PyResult<Vec<_>>>()?;
    detached(feed.py(), || work(&views))
}

fn to_arrays(py: Python, outputs: Outputs) -> PyResult<Bound<PyList>> {
    let arrays = outputs.into_vec().into_iter().map(|(_, tensor)| to_array(py, tensor));
    PyList::new(py, arrays.collect::<PyResult<Vec<_>>>()?)
}

#[pyclass(frozen, module = "graphc._native")]
pub struct Session {
    session: graphc::Session,
    convert: Py<PyAny>,
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python, model: &Model, settings: Settings, convert: Py<PyAny>) -> PyResult<Self> {
        let options = settings.options()?;
        Ok(Self { session: detached(py, || graphc::Session::new(&model.0, &options))?, convert })
    }

    fn run<'py>(&self, feed: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyList>> {
        to_arrays(feed.py(), with_inputs(feed, &self.convert, |inputs| self.session.run(inputs))?)
    }

    fn explain(&self, feed: &Bound<PyDict>) -> PyResult<String> {
        with_inputs(feed, &self.convert, |inputs| self.session.explain(inputs))
    }

    fn carried(&self) -> Vec<(&str, &str)> {
        self.session.carried().collect()
    }

    fn new_state(&self, py: Python) -> State {
        State { state: Mutex::new(self.session.new_state()), convert: self.convert.clone_ref(py) }
    }
}

#[pyclass(frozen, module = "graphc._native")]
pub struct State {
    /// Locked only without the GIL, so neither waits for the other.
    state: Mutex<graphc::State>,
    convert: Py<PyAny>,
}

impl State {
    fn lock(&self) -> MutexGuard<'_, graphc::State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl State {
    fn run<'py>(&self, feed: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyList>> {
        to_arrays(feed.py(), with_inputs(feed, &self.convert, |inputs| self.lock().run(inputs))?)
    }

    fn reset(&self, py: Python) -> PyResult<()> {
        detached(py, || {
            self.lock().reset();
            Ok(())
        })
    }

    fn get<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
        detached(py, || self.lock().get(name))?.map(|tensor| to_array(py, tensor)).transpose()
    }

    fn update(&self, feed: &Bound<PyDict>) -> PyResult<()> {
        with_inputs(feed, &self.convert, |inputs| {
            inputs.iter().try_for_each(|&(name, tensor)| self.lock().set(name, tensor))
        })
    }

    fn copy(&self, py: Python) -> PyResult<Self> {
        let state = detached(py, || Ok(self.lock().clone()))?;
        Ok(Self { state: Mutex::new(state), convert: self.convert.clone_ref(py) })
    }
}
