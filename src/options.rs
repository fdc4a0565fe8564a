//! How a session compiles and runs.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use graphc_heuristics::tuning::gemm::FREE_DECODING;
use graphc_heuristics::tuning::sharing::DISK_BYTES;
use graphc_heuristics::{Advisor, Forced, Heuristic, Learned, Topic};
use graphc_ir::{Result, ensure, error};
use graphc_passes::{KvCache, LOWERING_SWITCHES, PASSES, Precision, Quantization, Settings};
use graphc_plan::machine::{Caches, Isa, NormStrategy, Routine, Target};
use graphc_runtime::DiskCache;
use itertools::Itertools;
use strum::VariantArray;

const MOST_THREADS: usize = 1024;

/// The names that [`Options::disable`] takes.
pub fn optional_passes() -> Vec<&'static str> {
    let rewrites = PASSES.iter().filter(|pass| !pass.is_required).map(|pass| pass.name);
    rewrites.chain(LOWERING_SWITCHES.map(|(name, _)| name)).unique().collect()
}

/// The choices that a question can have on some CPU.
fn choices(topic: Topic) -> Vec<String> {
    let names = |names: &[&str]| names.iter().map(ToString::to_string).collect();
    match topic {
        Topic::PadMm => names(&["none", "pad", "pad-input", "pad-output"]),
        Topic::NormStrategy => NormStrategy::VARIANTS.iter().map(ToString::to_string).collect(),
        Topic::GemmTile => {
            let shapes = graphc_kernels::table().filter_map(|kernel| match kernel.routine {
                Routine::Gemm(gemm) => Some((gemm.mr, gemm.packing.nr)),
                _ => None,
            });
            shapes.sorted().dedup().map(|(rows, columns)| format!("{rows}x{columns}")).collect()
        }
        Topic::GemmBlocking => itertools::iproduct!([96, 384, 1536], ["all", "1024", "512", "256"])
            .map(|(rows, kc)| format!("{rows}x{kc}"))
            .collect(),
        Topic::Threads => names(&["one", "all"]),
        Topic::Unroll => names(&["keep", "unroll"]),
        _ => Vec::new(),
    }
}

/// How a [`Session`](crate::Session) compiles and runs. Names are checked when it is opened.
///
/// ```
/// let options = graphc::Options::new().threads(2).open_dim("batch");
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Options {
    pub(crate) threads: usize,
    pub(crate) isa: Option<Isa>,
    pub(crate) caches: Option<Caches>,
    pub(crate) precision: Precision,
    pub(crate) quantization: Option<Quantization>,
    pub(crate) disabled: BTreeSet<String>,
    pub(crate) forced: Vec<Forced>,
    pub(crate) heuristics: Vec<Arc<dyn Heuristic>>,
    pub(crate) heuristic_file: Option<PathBuf>,
    pub(crate) autotunes: bool,
    pub(crate) open_dims: BTreeSet<String>,
    pub(crate) carried: Vec<(String, String)>,
    pub(crate) kv_cache: KvCache,
    pub(crate) padding_mask: Option<String>,
    pub(crate) last_only: Vec<String>,
    pub(crate) seed: Option<u64>,
    pub(crate) cache_capacity: Option<usize>,
    pub(crate) cache_dir: Option<PathBuf>,
    pub(crate) cache_limit: Option<u64>,
    pub(crate) interprets: bool,
    pub(crate) is_paranoid: bool,
}

impl Options {
    /// The defaults: every core that the process may use, its best kernels, and full precision.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs on this many threads, counting the caller's. 0 means one for each physical core that
    /// the process may use. The sessions of a process share their threads.
    ///
    /// The count changes no bit of any result, but perhaps the sign and payload of a NaN.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads;
        self
    }

    /// Uses no kernel beyond this instruction set. The default is `GRAPHC_ISA`, if that is set.
    /// One of another architecture is an error.
    pub fn isa(mut self, isa: Isa) -> Self {
        self.isa = Some(isa);
        self
    }

    /// Sets the arithmetic of float matmuls and convs.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// Quantises the model's weight matmuls as it is compiled.
    pub fn quantize(mut self, scheme: Quantization) -> Self {
        self.quantization = Some(scheme);
        self
    }

    /// Switches off a pass. `graphc info` lists them.
    pub fn disable(mut self, pass: impl Into<String>) -> Self {
        self.disabled.insert(pass.into());
        self
    }

    /// Makes this choice wherever it is a candidate, whatever the heuristics say.
    pub fn force(mut self, topic: Topic, choice: impl Into<String>) -> Self {
        self.forced.push(Forced { topic, choice: choice.into() });
        self
    }

    /// Adds a heuristic. They are asked in the order given, and the built-in cost model last.
    pub fn heuristic(mut self, heuristic: impl Heuristic + 'static) -> Self {
        self.heuristics.push(Arc::new(heuristic));
        self
    }

    /// Asks the trees that `graphc tune train` wrote, after any [`heuristic`](Self::heuristic).
    ///
    /// A file for another CPU or instruction set is set aside with a `tracing` warning.
    pub fn heuristic_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.heuristic_file = Some(path.into());
        self
    }

    /// Times the candidates of each choice that no heuristic makes, in place of the cost model.
    ///
    /// Compiling takes far longer. The process remembers each answer, for all of its sessions.
    pub fn autotune(mut self, autotunes: bool) -> Self {
        self.autotunes = autotunes;
        self
    }

    /// Makes a named dimension symbolic from the start, and not only once it is seen to change.
    pub fn open_dim(mut self, name: impl Into<String>) -> Self {
        self.open_dims.insert(name.into());
        self
    }

    /// Has a [`State`](crate::State) keep `output`, and feed it to `input` in its next run.
    ///
    /// If both names end in `*`, this pairs all whose remainders are equal, as in
    /// `carry("present.*", "past_key_values.*")`.
    pub fn carry(mut self, output: impl Into<String>, input: impl Into<String>) -> Self {
        self.carried.push((output.into(), input.into()));
        self
    }

    /// Sets how a state holds the carried tensors that are attention's keys and values.
    pub fn kv_cache(mut self, format: KvCache) -> Self {
        self.kv_cache = format;
        self
    }

    /// Says that outputs are not read at positions where this input, `[batch, length]`, is 0. They
    /// come back as zeros there, and padding is computed only where it reaches another position.
    ///
    /// This applies to the outputs whose first two axes are the mask's, unless they are carried. A
    /// dynamic quantisation then takes its range over the rows that are computed.
    pub fn padding_mask(mut self, input: impl Into<String>) -> Self {
        self.padding_mask = Some(input.into());
        self
    }

    /// Has this output, `[batch, length, ..]`, hold only its last position, with a length of 1. Under
    /// a [`padding_mask`](Self::padding_mask), that is each row's last kept one.
    ///
    /// A dynamic quantisation then takes its range over the rows that are computed.
    pub fn last_only(mut self, output: impl Into<String>) -> Self {
        self.last_only.push(output.into());
        self
    }

    /// Seeds the random operators that have no seed of their own, so that each session goes through
    /// the same draws. By default every run takes its seed from the system.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Keeps at most this many compiled forms of the model, or of each part between graph breaks.
    /// The default is 32.
    pub fn cache_capacity(mut self, executables: usize) -> Self {
        self.cache_capacity = Some(executables);
        self
    }

    /// Keeps packed weights in this folder, where later sessions and other processes map them. The
    /// default is `GRAPHC_CACHE_DIR`, if that is set. An empty path means no cache.
    ///
    /// If the folder can't be written to, that costs only time, and a `tracing` warning.
    pub fn cache_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.cache_dir = Some(folder.into());
        self
    }

    /// Keeps at most this many bytes in the [`cache_dir`](Self::cache_dir). The default is 16 GiB.
    pub fn cache_limit(mut self, bytes: u64) -> Self {
        self.cache_limit = Some(bytes);
        self
    }

    /// Runs the graph on the slow reference interpreter, and generates no code.
    pub fn interpret(mut self, interprets: bool) -> Self {
        self.interprets = interprets;
        self
    }

    /// Before each run, verifies the memory plan and fills the working memory with NaN.
    pub fn paranoid(mut self, is_paranoid: bool) -> Self {
        self.is_paranoid = is_paranoid;
        self
    }

    /// Plans for these caches, so that small tests reach what only large models would.
    #[doc(hidden)]
    pub fn caches(mut self, caches: Caches) -> Self {
        self.caches = Some(caches);
        self
    }

    /// The kernels of this CPU, up to the instruction set that was asked for.
    fn target(&self) -> Result<Target> {
        let from_environment =
            || {
                let name = std::env::var("GRAPHC_ISA").ok().filter(|name| !name.is_empty())?;
                let known = || Isa::VARIANTS.iter().join(", ");
                Some(name.parse().map_err(|_| {
                    error!(Input, "GRAPHC_ISA is {name:?}, and not one of {}", known())
                }))
            };
        let mut isas = graphc_kernels::host_isas();
        if let Some(cap) = self.isa.map(Ok).or_else(from_environment).transpose()? {
            let architecture = std::env::consts::ARCH;
            let is_native = match architecture {
                "x86_64" => cap.includes(Isa::Avx2),
                "aarch64" => cap.includes(Isa::Neon),
                _ => false,
            };
            let is_usable = is_native || cap == Isa::Reference;
            ensure!(is_usable, Input, "{cap} is no instruction set of {architecture}");
            isas.retain(|&isa| cap.includes(isa));
        }
        let mut target =
            graphc_kernels::target(&isas, self.caches.unwrap_or_else(graphc_kernels::host_caches));
        target.decodes_for_free =
            graphc_kernels::decoding_slowdown(&target).is_some_and(|it| it < FREE_DECODING);
        Ok(target)
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        let names = optional_passes();
        for pass in &self.disabled {
            let is_known = names.contains(&pass.as_str());
            ensure!(
                is_known,
                Input,
                "{pass:?} is none of the optional passes: {}",
                names.join(", ")
            );
        }
        for Forced { topic, choice } in &self.forced {
            let known = choices(*topic);
            let list = known.join(", ");
            ensure!(known.contains(choice), Input, "{choice:?} is no choice of {topic}: {list}");
        }
        ensure!(self.threads <= MOST_THREADS, Input, "there can be at most {MOST_THREADS} threads");
        let target = self.target()?;
        Ok(Settings {
            advisor: self.advisor(&target)?,
            target,
            threads: if self.threads == 0 {
                graphc_runtime::available_threads()
            } else {
                self.threads
            },
            precision: self.precision,
            quantization: self.quantization,
            kv_cache: self.kv_cache,
            skips_rows: self.padding_mask.is_some() || !self.last_only.is_empty(),
            disabled: self.disabled.clone(),
        })
    }

    pub(crate) fn disk_cache(&self, isa: Isa) -> Result<Option<DiskCache>> {
        let from_environment = || std::env::var_os("GRAPHC_CACHE_DIR").map(PathBuf::from);
        let folder = self.cache_dir.clone().or_else(from_environment);
        let open = |folder: PathBuf| {
            let absolute = std::path::absolute(&folder)
                .map_err(|cause| error!(Io, "can't find {}: {cause}", folder.display()))?;
            // Generated code makes some weights, and its last bits depend on the instruction set.
            let maker = format!("{} {isa}", env!("GRAPHC_BUILD"));
            Ok(DiskCache::new(absolute, self.cache_limit.unwrap_or(DISK_BYTES), maker))
        };
        folder.filter(|folder| !folder.as_os_str().is_empty()).map(open).transpose()
    }

    fn advisor(&self, target: &Target) -> Result<Advisor> {
        let forced =
            self.forced.iter().map(|forced| Arc::new(forced.clone()) as Arc<dyn Heuristic>);
        let mut heuristics = forced.chain(self.heuristics.iter().cloned()).collect_vec();
        if let Some(path) = &self.heuristic_file
            && let Some(learned) = Learned::load_for(path, &graphc_tune::machine(target))?
        {
            heuristics.push(Arc::new(learned));
        }
        if self.autotunes {
            heuristics.push(graphc_tune::autotuner(target));
        }
        Ok(Advisor(heuristics))
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("threads", &self.threads)
            .field("isa", &self.isa)
            .field("precision", &self.precision)
            .field("quantization", &self.quantization)
            .finish_non_exhaustive()
    }
}
