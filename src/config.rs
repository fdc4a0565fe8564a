//! Options as text: the session config entries of ONNX Runtime's interfaces, in Python and in C.

use std::str::FromStr;

use graphc_ir::{Result, bail, error};
use itertools::Itertools;

use crate::{KvCache, Options, Precision, Quantization};

/// The release of ONNX Runtime whose interfaces graphc offers. Clients compare it with their own.
pub const ONNX_RUNTIME_VERSION: &str = "1.31.0";

/// Its entry for the folder of a model's external data.
pub const DATA_FOLDER_KEY: &str = "session.model_external_initializers_file_folder_path";

/// Its switches that change results. All its other entries tune machinery that graphc does not
/// have, or only permit an approximation.
const LACKING: [&str; 2] =
    ["session.set_denormal_as_zero", "optimization.enable_gelu_approximation"];

type Setter = fn(Options, &str) -> Result<Options>;

/// graphc's own entries, whose keys start with `graphc.`.
const OWN: &[(&str, Setter)] = &[
    ("cache_dir", |options, path| Ok(options.cache_dir(path))),
    ("cache_limit", |options, bytes| Ok(options.cache_limit(parsed(bytes, "a count of bytes")?))),
    ("heuristic", |options, path| Ok(options.heuristic_file(path))),
    ("isa", |options, name| Ok(options.isa(parsed(name, "an instruction set such as avx2")?))),
    ("kv_cache", |options, name| Ok(options.kv_cache(one_of(name, &KV_CACHES)?))),
    ("last_only", |options, names| Ok(list(names).fold(options, Options::last_only))),
    ("open_dims", |options, names| Ok(list(names).fold(options, Options::open_dim))),
    ("padding_mask", |options, name| Ok(options.padding_mask(name))),
    ("precision", |options, name| Ok(options.precision(one_of(name, &PRECISIONS)?))),
    ("quantize", |options, name| Ok(options.quantize(one_of(name, &QUANTIZATIONS)?))),
    ("seed", |options, seed| Ok(options.seed(parsed(seed, "a whole number")?))),
];

const KV_CACHES: [(&str, KvCache); 2] = [("exact", KvCache::Exact), ("f16", KvCache::F16)];
const PRECISIONS: [(&str, Precision); 2] = [("full", Precision::Full), ("bf16", Precision::Bf16)];
const QUANTIZATIONS: [(&str, Quantization); 2] =
    [("w8a8", Quantization::W8A8), ("a8", Quantization::A8)];

/// `options`, with one more entry.
pub fn configure(options: Options, key: &str, value: &str) -> Result<Options> {
    if LACKING.contains(&key) && value != "0" {
        bail!(Unsupported, "graphc lacks the option {key}, which would change results");
    }
    let Some(name) = key.strip_prefix("graphc.") else { return Ok(options) };
    let Some((_, set)) = OWN.iter().find(|(own, _)| *own == name) else {
        let known = OWN.iter().map(|(own, _)| format!("graphc.{own}")).join(", ");
        bail!(Input, "there is no option {key:?}; there are: {known}")
    };
    set(options, value).map_err(|error| error.within(key))
}

fn parsed<T: FromStr>(text: &str, wanted: &str) -> Result<T> {
    text.parse().map_err(|_| error!(Input, "{text:?} is not {wanted}"))
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T> {
    let names = || choices.iter().map(|(name, _)| name).join(" or ");
    let found = choices.iter().find(|(name, _)| *name == text);
    found.map(|&(_, choice)| choice).ok_or_else(|| error!(Input, "{text:?} is not {}", names()))
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}
