//! `OrtSession`: opening one, and its ports.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::path::{Path, PathBuf};

use graphc::internal::DATA_FOLDER_KEY;
use graphc::{Model, Port};

use crate::boundary::{Array, New, Out, release, slot};
use crate::environment::Environment;
use crate::memory::{CPU, Heap, MemoryInfo};
use crate::options::SessionOptions;
use crate::status::{Code, Result, fail, invalid};
use crate::table::Api;
use crate::types::TypeInfo;

const INPUTS: usize = 0;
const OUTPUTS: usize = 1;
const INITIALISERS: usize = 2;

pub struct Session {
    pub model: Model,
    pub native: graphc::Session,
    initialisers: Vec<Port>,
    sizes: BTreeMap<String, i64>,
}

impl Session {
    /// `load` is given the folder of the model's external data, if the options name one.
    fn open(
        environment: &Environment,
        options: Option<&SessionOptions>,
        load: impl FnOnce(Option<&Path>) -> Result<Model>,
    ) -> Result<Self> {
        let defaults = SessionOptions::default();
        let options = options.unwrap_or(&defaults);
        let settings = options.settings().clone();
        let folder = settings.entries.get(DATA_FOLDER_KEY).filter(|folder| !folder.is_empty());
        let model = load(folder.map(Path::new))?;
        options.check_cancelled()?;
        let native = graphc::Session::new(&model, &settings.options(environment)?)?;
        Ok(Self { initialisers: model.defaulted_inputs(), model, native, sizes: settings.sizes })
    }

    fn ports<const KIND: usize>(&self) -> &[Port] {
        [self.model.inputs(), self.model.outputs(), &self.initialisers][KIND]
    }

    fn port<const KIND: usize>(&self, index: usize) -> Result<&Port> {
        let ports = self.ports::<KIND>();
        let beyond = || invalid(format!("there is no port {index} among {}", ports.len()));
        ports.get(index).map_or_else(beyond, Ok)
    }

    fn count<const KIND: usize>(&self, out: Out<usize>) -> Result {
        out.set(self.ports::<KIND>().len())
    }

    fn name<const KIND: usize>(&self, index: usize, heap: Heap, out: Out<*mut c_char>) -> Result {
        out.set(heap.text(&self.port::<KIND>(index)?.name)?)
    }

    fn type_info<const KIND: usize>(&self, index: usize, out: New<TypeInfo>) -> Result {
        out.give(TypeInfo::of_port(&self.model, self.port::<KIND>(index)?, &self.sizes))
    }
}

fn from_file(
    environment: &Environment,
    path: PathBuf,
    options: Option<&SessionOptions>,
    out: New<Session>,
) -> Result {
    out.give(Session::open(environment, options, |folder| match folder {
        None => Ok(Model::load(path)?),
        Some(_) => match std::fs::read(&path) {
            Ok(bytes) => Ok(Model::from_onnx_in(&bytes, folder)?),
            Err(cause) => fail(Code::NoSuchFile, format!("can't read {}: {cause}", path.display())),
        },
    })?)
}

fn from_bytes(
    environment: &Environment,
    bytes: Array<u8>,
    len: usize,
    options: Option<&SessionOptions>,
    out: New<Session>,
) -> Result {
    let bytes = bytes.slice(len)?;
    out.give(Session::open(environment, options, |folder| Ok(Model::from_onnx_in(bytes, folder)?))?)
}

pub fn fill(api: &mut Api) {
    api.CreateSession = slot(from_file);
    api.CreateSessionFromArray = slot(from_bytes);
    api.CreateSessionWithPrepackedWeightsContainer =
        slot(|environment, path, options, _: *mut c_void, out| {
            from_file(environment, path, options, out)
        });
    api.CreateSessionFromArrayWithPrepackedWeightsContainer =
        slot(|environment, bytes, len, options, _: *mut c_void, out| {
            from_bytes(environment, bytes, len, options, out)
        });
    api.ReleaseSession = release::<Session>();

    api.SessionGetInputCount = slot(Session::count::<INPUTS>);
    api.SessionGetInputName = slot(Session::name::<INPUTS>);
    api.SessionGetInputTypeInfo = slot(Session::type_info::<INPUTS>);
    api.SessionGetOutputCount = slot(Session::count::<OUTPUTS>);
    api.SessionGetOutputName = slot(Session::name::<OUTPUTS>);
    api.SessionGetOutputTypeInfo = slot(Session::type_info::<OUTPUTS>);
    api.SessionGetOverridableInitializerCount = slot(Session::count::<INITIALISERS>);
    api.SessionGetOverridableInitializerName = slot(Session::name::<INITIALISERS>);
    api.SessionGetOverridableInitializerTypeInfo = slot(Session::type_info::<INITIALISERS>);
    api.SessionGetMemoryInfoForInputs =
        slot(|_: &Session, out: Array<&MemoryInfo>, len| out.fill(len, std::iter::repeat(&CPU)));
    api.SessionGetMemoryInfoForOutputs = api.SessionGetMemoryInfoForInputs;
}
