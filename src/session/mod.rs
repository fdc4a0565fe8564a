//! Compiling a model as its calls require, and running it.

mod blame;
mod cache;
mod call;
mod compiled;
mod outputs;
mod signature;
mod state;
mod watcher;

use std::fmt;
use std::sync::atomic::{AtomicI64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use graphc_ir::Result;
use graphc_passes::Settings;
use graphc_runtime::{DiskCache, Pool};

use self::cache::JitCache;
use self::call::{Frame, Roles, SessionCall};
pub use self::compiled::Compiled;
pub use self::outputs::Outputs;
use self::outputs::Sink;
use self::signature::Signature;
pub use self::state::State;
pub use self::watcher::Watcher;
use crate::{Model, Options, TensorView, TensorViewMut};

/// A panic elsewhere leaves what these locks guard intact, so it is no reason to stop.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct SessionInner {
    pub model: Model,
    pub options: Options,
    pub settings: Settings,
    signature: Signature,
    pool: Pool,
    disk_cache: Option<DiskCache>,
    cache: JitCache,
    /// The working memory of calls that have ended.
    idle: Mutex<Vec<Frame>>,
    /// The calls that have ended.
    calls: AtomicUsize,
    /// The runs that have begun, for a model that draws random numbers.
    runs: AtomicI64,
    /// What the first runs of states have shown of their tensors' axes.
    roles: Mutex<Roles>,
}

impl SessionInner {
    /// Whether `symbol` is symbolic in every compilation.
    fn is_always_symbolic(&self, symbol: &str) -> bool {
        graphc_frontend::Model::DRAW_SYMBOLS.contains(&symbol)
            || self.options.open_dims.contains(symbol)
            // As a symbol, it can't be mistaken for a width that happens to be the same.
            || self.signature.is_mask_length(symbol)
    }
}

/// A model, ready to run on inputs of any shape.
///
/// The first call compiles the model for its exact shapes. When a later call has others, the JIT
/// compiles it again with the dimensions that changed as symbols. That code then serves every size.
///
/// A session can run on several threads at once, and its clones share everything.
#[derive(Clone)]
pub struct Session(pub(crate) Arc<SessionInner>);

impl Session {
    /// Opens a session. It fails if the options name something that does not exist.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        let settings = options.settings()?;
        Ok(Self(Arc::new(SessionInner {
            model: model.clone(),
            options: options.clone(),
            signature: Signature::new(&model.0, options)?,
            pool: Pool::new(settings.threads),
            disk_cache: options.disk_cache(settings.target.isa)?,
            settings,
            cache: JitCache::default(),
            idle: Mutex::default(),
            calls: AtomicUsize::new(0),
            runs: AtomicI64::new(0),
            roles: Mutex::default(),
        })))
    }

    /// Runs the model on its named inputs, in any order.
    pub fn run(&self, inputs: &[(&str, TensorView)]) -> Result<Outputs> {
        self.run_watched(inputs, None)
    }

    /// As [`run`](Self::run), but gives only these outputs, and computes only what they need. Each
    /// set of outputs is compiled for itself.
    pub fn run_only(&self, names: &[&str], inputs: &[(&str, TensorView)]) -> Result<Outputs> {
        let mut outputs = Outputs::default();
        SessionCall { session: &self.0, inputs, state: None }
            .run(Some(Sink::New(&mut outputs, Some(names))), None)?;
        Ok(outputs)
    }

    pub(crate) fn run_watched(
        &self,
        inputs: &[(&str, TensorView)],
        watcher: Option<&mut dyn Watcher>,
    ) -> Result<Outputs> {
        let mut outputs = Outputs::default();
        SessionCall { session: &self.0, inputs, state: None }
            .run(Some(Sink::New(&mut outputs, None)), watcher)?;
        Ok(outputs)
    }

    /// Runs the model into the caller's tensors, each of its output's exact type and shape. Other
    /// outputs are not computed.
    ///
    /// While the shapes stay the same, runs after the first allocate nothing, unless a shape depends
    /// on data or an operator runs on the interpreter. After an error, the outputs hold anything.
    pub fn run_into(
        &self,
        inputs: &[(&str, TensorView)],
        outputs: &mut [(&str, TensorViewMut)],
    ) -> Result<()> {
        SessionCall { session: &self.0, inputs, state: None }.run(Some(Sink::Given(outputs)), None)
    }

    /// As [`run_into`](Self::run_into). Without `outputs`, the last segment is shown but not run.
    pub(crate) fn watch(
        &self,
        inputs: &[(&str, TensorView)],
        outputs: Option<&mut [(&str, TensorViewMut)]>,
        watcher: Option<&mut dyn Watcher>,
    ) -> Result<()> {
        SessionCall { session: &self.0, inputs, state: None }.run(outputs.map(Sink::Given), watcher)
    }

    /// Compiles what a run on these inputs would need, so that the run itself need not.
    pub fn prepare(&self, inputs: &[(&str, TensorView)]) -> Result<()> {
        SessionCall { session: &self.0, inputs, state: None }.run(None, None)
    }

    /// An empty state, such as a KV cache. It carries the tensors that [`Options::carry`] names
    /// from run to run.
    pub fn new_state(&self) -> State {
        State::new(self.clone())
    }

    /// The names of each output and input that a [`State`] pairs, with every `*` spelled out.
    pub fn carried(&self) -> impl Iterator<Item = (&str, &str)> {
        let Signature { state_pairs, input_names, output_names, .. } = &self.0.signature;
        state_pairs
            .iter()
            .map(|&(input, output)| (&*output_names.list[output], &*input_names.list[input]))
    }

    /// How many times the session has compiled its model so far.
    pub fn compilations(&self) -> usize {
        self.0.cache.compilations()
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("model", &self.0.model)
            .field("options", &self.0.options)
            .finish_non_exhaustive()
    }
}
