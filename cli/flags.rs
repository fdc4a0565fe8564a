//! The flags that say what to load, how to compile, and within what limits.

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use graphc::internal::optional_passes;
use graphc::{Isa, KvCache, Limits, Model, Options, Precision, Quantization, Topic};
use itertools::Itertools;
use strum::VariantArray;

#[derive(clap::Args, Clone)]
pub(super) struct PartArgs {
    /// The part of a checkpoint that has several: Whisper's encoder or decoder
    #[arg(long, value_name = "NAME", help_heading = None)]
    part: Option<String>,
}

impl PartArgs {
    pub fn load(&self, path: &Path, limits: Limits) -> graphc::Result<Model> {
        Model::load_part(path, self.part.as_deref(), limits)
    }
}

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Compiling")]
pub(super) struct CompileArgs {
    /// Threads to run on [default: every core that the process may use]
    #[arg(long, value_name = "N")]
    pub threads: Option<usize>,

    /// Use no kernel beyond this instruction set [default: GRAPHC_ISA, or the best]
    #[arg(long, value_parser = isa_parser())]
    pub isa: Option<Isa>,

    /// The arithmetic of float matmuls and convs [default: full]
    #[arg(long, value_parser = one_of(&[("full", Precision::Full), ("bf16", Precision::Bf16)]))]
    precision: Option<Precision>,

    /// Quantise the weight matmuls while compiling, or the activations of quantised weights
    #[arg(long, value_name = "SCHEME", value_parser = one_of(&[("w8a8", Quantization::W8A8), ("a8", Quantization::A8)]))]
    quantize: Option<Quantization>,

    /// Outputs are not read where this input is 0, and are zeros there
    #[arg(long, value_name = "INPUT")]
    padding_mask: Option<String>,

    /// This output holds only its last position
    #[arg(long, value_name = "OUTPUT")]
    last_only: Vec<String>,

    /// Keep this dimension symbolic, so that the code serves all of its sizes
    #[arg(long, value_name = "NAME")]
    open: Vec<String>,

    /// Switch off a pass; `graphc info` lists them
    #[arg(long, value_name = "PASS", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(optional_passes()), hide_possible_values = true)]
    disable: Vec<String>,

    /// Make this choice wherever it is a candidate; `graphc explain` shows them
    #[arg(long, value_name = "QUESTION=CHOICE", value_parser = parse_forced)]
    force: Vec<(Topic, String)>,

    /// Ask the trees that `graphc tune train` wrote
    #[arg(long, value_name = "FILE")]
    pub heuristic: Option<PathBuf>,

    /// Time the candidates of each choice while compiling, in place of the cost model
    #[arg(long)]
    autotune: bool,

    /// Keep packed weights in this folder, for later runs [default: GRAPHC_CACHE_DIR, or none]
    #[arg(long, value_name = "FOLDER")]
    cache_dir: Option<PathBuf>,

    /// The most bytes to keep there, such as 512M [default: 16G]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes, hide_short_help = true)]
    cache_limit: Option<u64>,

    /// Before each run, verify the memory plan and fill the working memory with NaN
    #[arg(long)]
    paranoid: bool,

    /// Plan for caches of the default sizes, so that a test sees the same plan on every machine
    #[arg(long, hide = true)]
    default_caches: bool,
}

impl CompileArgs {
    pub fn options(&self) -> Options {
        let options = Options::new()
            .threads(self.threads.unwrap_or(0))
            .precision(self.precision.unwrap_or_default())
            .autotune(self.autotune)
            .paranoid(self.paranoid);
        let options =
            self.default_caches.then(Default::default).into_iter().fold(options, Options::caches);
        let options = self.isa.into_iter().fold(options, Options::isa);
        let options = self.quantize.into_iter().fold(options, Options::quantize);
        let options = self.padding_mask.iter().fold(options, Options::padding_mask);
        let options = self.last_only.iter().fold(options, Options::last_only);
        let options = self.open.iter().fold(options, Options::open_dim);
        let options = self.disable.iter().fold(options, Options::disable);
        let options = self.heuristic.iter().fold(options, Options::heuristic_file);
        let options = self.cache_dir.iter().fold(options, Options::cache_dir);
        let options = self.cache_limit.into_iter().fold(options, Options::cache_limit);
        self.force.iter().fold(options, |options, (topic, name)| options.force(*topic, name))
    }
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "State")]
pub(super) struct StateArgs {
    /// Take one step of a state that carries this output to this input, as a decoder's KV cache is
    #[arg(long, value_name = "OUTPUT=INPUT", value_parser = parse_pair)]
    carry: Vec<(String, String)>,

    /// How that state holds keys and values [default: exact]
    #[arg(long, value_name = "FORMAT", requires = "carry")]
    #[arg(value_parser = one_of(&[("exact", KvCache::Exact), ("f16", KvCache::F16)]))]
    kv_cache: Option<KvCache>,
}

impl StateArgs {
    pub fn add_to(&self, options: Options) -> Options {
        let options = options.kv_cache(self.kv_cache.unwrap_or_default());
        self.carry.iter().fold(options, |options, (output, input)| options.carry(output, input))
    }
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let (output, input) = text.split_once('=').ok_or("expected OUTPUT=INPUT")?;
    Ok((output.to_owned(), input.to_owned()))
}

fn one_of<T: Copy + Send + Sync>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|choice| choice.0)).try_map(|given| {
        let found = choices.iter().find(|(name, _)| *name == given);
        found.map(|choice| choice.1).ok_or("there is no such choice")
    })
}

pub(super) fn isa_parser() -> impl TypedValueParser<Value = Isa> {
    PossibleValuesParser::new(Isa::VARIANTS.iter().map(Isa::to_string))
        .try_map(|name| name.parse::<Isa>())
}

fn parse_forced(text: &str) -> Result<(Topic, String), String> {
    let (topic, choice) = text.split_once('=').ok_or("expected QUESTION=CHOICE")?;
    let unknown = |_| format!("the questions are {}", Topic::VARIANTS.iter().join(", "));
    Ok((topic.parse().map_err(unknown)?, choice.to_owned()))
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Limits")]
pub(super) struct LimitArgs {
    /// The most bytes of weights, working memory and outputs together, such as 512M or 4G
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes, hide_short_help = true)]
    #[arg(default_value_t = Limits::default().memory)]
    max_memory: u64,

    /// The most bytes of one tensor that is evaluated to find a shape
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes, hide_short_help = true)]
    #[arg(default_value_t = Limits::default().folding as u64)]
    max_folding: u64,

    /// The most nodes, after functions and loops are expanded
    #[arg(long, value_name = "N", default_value_t = Limits::default().nodes, hide_short_help = true)]
    max_nodes: usize,

    /// The most axes of a tensor
    #[arg(long, value_name = "N", default_value_t = Limits::default().rank, hide_short_help = true)]
    max_rank: usize,

    /// The deepest nesting of subgraphs and functions
    #[arg(long, value_name = "N", hide_short_help = true)]
    #[arg(default_value_t = Limits::default().nesting)]
    max_nesting: usize,

    /// The most trips of an unrolled loop
    #[arg(long, value_name = "N", hide_short_help = true)]
    #[arg(default_value_t = Limits::default().unrolling)]
    max_unrolling: usize,
}

impl LimitArgs {
    pub fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        limits.memory = self.max_memory;
        limits.folding = usize::try_from(self.max_folding).unwrap_or(usize::MAX);
        limits.nodes = self.max_nodes;
        limits.rank = self.max_rank;
        limits.nesting = self.max_nesting;
        limits.unrolling = self.max_unrolling;
        limits
    }
}

fn parse_bytes(text: &str) -> Result<u64, &'static str> {
    let units = [(['K', 'k'], 10), (['M', 'm'], 20), (['G', 'g'], 30), (['T', 't'], 40)];
    let scaled = units.iter().find_map(|&(unit, shift)| Some((text.strip_suffix(unit)?, shift)));
    let (digits, shift) = scaled.unwrap_or((text, 0));
    let count: u64 = digits.parse().map_err(|_| "expected a whole number, then K, M, G or T")?;
    count.checked_mul(1 << shift).ok_or("that is too large")
}
