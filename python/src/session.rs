//! Models and sessions.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use graphc::internal::configure;
use graphc::{Extent, Options, Outputs, Port, TensorView};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyList};

use crate::arrays::{Input, to_array};
use crate::cancel::{Stops, stoppable};
use crate::fork::detached;
use crate::reports::{InputError, exception};
use crate::state::{State, run_batch};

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
    fn load(py: Python, path: PathBuf, part: Option<&str>) -> PyResult<Self> {
        detached(py, || graphc::Model::load_part(path, part, graphc::Limits::default()).map(Self))
    }

    #[staticmethod]
    fn from_onnx(py: Python, content: &[u8], folder: Option<PathBuf>) -> PyResult<Self> {
        detached(py, || graphc::Model::from_onnx_in(content, folder.as_deref()).map(Self))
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

    fn defaulted_inputs(&self, py: Python) -> PyResult<Vec<Declared>> {
        declared(py, &self.0.defaulted_inputs())
    }

    fn declared_name(&self, name: &str) -> String {
        self.0.declared_name(name).to_owned()
    }

    fn types(&self) -> BTreeMap<&str, String> {
        self.0.input_types().map(|(name, dtype)| (name, dtype.to_string())).collect()
    }

    fn metadata(&self) -> BTreeMap<&str, &str> {
        self.0.metadata().collect()
    }

    fn file(&self) -> Option<&Path> {
        self.0.files().0.map(|file| file.path())
    }

    fn data_files(&self) -> BTreeMap<&str, &Path> {
        self.0.files().1.iter().map(|(name, file)| (name.as_str(), file.path())).collect()
    }

    /// One of its files that is no longer as it was loaded.
    fn changed_file(&self) -> Option<&Path> {
        let (own, data) = self.0.files();
        own.into_iter().chain(data.values()).find(|file| !file.is_current()).map(|file| file.path())
    }
}

/// The keyword options of `InferenceSession`.
#[derive(FromPyObject)]
struct Keywords {
    threads: usize,
    entries: Vec<(String, String)>,
    isa: Option<String>,
    precision: String,
    quantize: Option<String>,
    heuristic: Option<PathBuf>,
    carry: BTreeMap<String, String>,
    kv_cache: String,
    padding_mask: Option<String>,
    last_only: Vec<String>,
    open_dims: Vec<String>,
    seed: Option<u64>,
}

impl Keywords {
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
        let named = [
            ("graphc.precision", Some(&self.precision)),
            ("graphc.quantize", self.quantize.as_ref()),
            ("graphc.kv_cache", Some(&self.kv_cache)),
        ];
        for (key, value) in named.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            options = configure(options, key, value).map_err(exception)?;
        }
        for (key, value) in &self.entries {
            options = configure(options, key, value).map_err(exception)?;
        }
        options = self.heuristic.into_iter().fold(options, Options::heuristic_file);
        options = self.padding_mask.into_iter().fold(options, Options::padding_mask);
        options = self.last_only.into_iter().fold(options, Options::last_only);
        options = self.seed.into_iter().fold(options, Options::seed);
        options = self.open_dims.into_iter().fold(options, Options::open_dim);
        Ok(self.carry.into_iter().fold(options, |options, (from, to)| options.carry(from, to)))
    }
}

/// The arrays of `feed`. `convert` is as for [`Input::new`]. An input that is `None` is left out.
pub fn inputs_of<'py>(
    feed: &Bound<'py, PyDict>,
    convert: &Py<PyAny>,
) -> PyResult<Vec<(PyBackedStr, Input<'py>)>> {
    let mut inputs = Vec::with_capacity(feed.len());
    for (name, value) in feed.iter().filter(|(_, value)| !value.is_none()) {
        let name: PyBackedStr = name.extract()?;
        let input = Input::new(&name, value, convert.bind(feed.py()))?;
        inputs.push((name, input));
    }
    Ok(inputs)
}

pub fn views_of<'a>(
    inputs: &'a [(PyBackedStr, Input)],
) -> PyResult<Vec<(&'a str, TensorView<'a>)>> {
    inputs.iter().map(|(name, input)| Ok((&**name, input.view()?))).collect()
}

/// Does `work` on the arrays of `feed`, without the GIL.
pub fn with_inputs<T: Send>(
    feed: &Bound<PyDict>,
    convert: &Py<PyAny>,
    stops: &Stops,
    work: impl Sync + Fn(&[(&str, TensorView)]) -> graphc::Result<T>,
) -> PyResult<T> {
    let inputs = inputs_of(feed, convert)?;
    let views = views_of(&inputs)?;
    stoppable(feed.py(), stops, || work(&views))
}

pub fn borrowed(names: &[PyBackedStr]) -> Vec<&str> {
    names.iter().map(|name| &**name).collect()
}

pub fn to_arrays(py: Python, outputs: Outputs) -> PyResult<Bound<PyList>> {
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
    fn new(py: Python, model: &Model, settings: Keywords, convert: Py<PyAny>) -> PyResult<Self> {
        let options = settings.options()?;
        Ok(Self { session: detached(py, || graphc::Session::new(&model.0, &options))?, convert })
    }

    /// Gives the outputs of these `names`, or else all, in the model's order.
    fn run<'py>(
        &self,
        stops: Stops,
        names: Option<Vec<PyBackedStr>>,
        feed: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyList>> {
        let outputs = with_inputs(feed, &self.convert, &stops, |inputs| match &names {
            Some(names) => self.session.run_only(&borrowed(names), inputs),
            None => self.session.run(inputs),
        });
        to_arrays(feed.py(), outputs?)
    }

    fn run_batch<'py>(
        &self,
        py: Python<'py>,
        ticket: u64,
        stops: Stops,
        steps: Vec<(Bound<'py, State>, Bound<'py, PyDict>)>,
    ) -> PyResult<Vec<Bound<'py, PyList>>> {
        run_batch(&self.session, (ticket, stops), steps, py)
    }

    fn explain(&self, stops: Stops, feed: &Bound<PyDict>) -> PyResult<String> {
        with_inputs(feed, &self.convert, &stops, |inputs| self.session.explain(inputs))
    }

    fn compilations(&self) -> usize {
        self.session.compilations()
    }

    fn carried(&self) -> Vec<(&str, &str)> {
        self.session.carried().collect()
    }

    fn new_state(&self, py: Python) -> State {
        State::new(self.session.new_state(), self.convert.clone_ref(py))
    }
}
