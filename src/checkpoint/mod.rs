//! Hugging Face checkpoints: a folder with `config.json` and safetensors files.
//!
//! Each architecture is written on the public [`Builder`](crate::Builder), and follows
//! transformers 5. Whatever would change its results and is not understood is an error.

mod compressed;
mod config;
mod llama;
mod network;
mod rope;
mod scheme;
mod whisper;

use std::path::Path;

use graphc_ir::{FileVersion, Limits, Result, bail, ensure, error, text};
use itertools::Itertools;

use self::config::Config;
use self::network::{Checkpoint, Network};
use crate::{Value, Weights};

/// The file that makes a folder a checkpoint.
const CONFIG: &str = "config.json";

/// A model's outputs, with their names.
type Outputs = Vec<(String, Value)>;

/// Builds one part of a checkpoint.
type Build = fn(&mut Network, &Config) -> Result<Outputs>;

struct Architecture {
    model_type: &'static str,
    /// The classes in transformers that compute the same.
    classes: &'static [&'static str],
    /// If there is only one, it needs no name.
    parts: &'static [(&'static str, Build)],
}

const fn decoder(model_type: &'static str, classes: &'static [&'static str]) -> Architecture {
    Architecture { model_type, classes, parts: &[("decoder", llama::decoder)] }
}

const ARCHITECTURES: &[Architecture] = &[
    decoder("llama", &["LlamaForCausalLM", "LLaMAForCausalLM"]),
    decoder("mistral", &["MistralForCausalLM", "MinistralForCausalLM"]),
    decoder("ministral", &["MistralForCausalLM", "MinistralForCausalLM"]),
    decoder("qwen2", &["Qwen2ForCausalLM"]),
    decoder("qwen3", &["Qwen3ForCausalLM"]),
    Architecture {
        model_type: "whisper",
        classes: &["WhisperForConditionalGeneration", "WhisperModel"],
        parts: &[("encoder", whisper::encoder), ("decoder", whisper::decoder)],
    },
];

/// The folder of the checkpoint that `path` stands for, if it stands for one.
pub(crate) fn folder_of(path: &Path) -> Option<&Path> {
    let beside = || path.parent().map(|x| if x == Path::new("") { Path::new(".") } else { x });
    if path.is_dir() { Some(path) } else { beside().filter(|_| path.ends_with(CONFIG)) }
}

/// Loads a part of the checkpoint in `folder`.
pub(crate) fn load(
    folder: &Path,
    part: Option<&str>,
    limits: Limits,
) -> Result<graphc_frontend::Model> {
    let path = folder.join(CONFIG);
    ensure!(path.is_file(), Io, "{} is a folder without {CONFIG}", folder.display());
    let (file, text) = (FileVersion::of(&path)?, text::read(&path)?.0);
    let model = Config::parse(&text).and_then(|config| build(folder, &config, part, limits));
    let model = model.map_err(|error| error.within(folder.display()))?;
    Ok(graphc_frontend::Model { file: Some(file), ..model })
}

fn build(
    folder: &Path,
    config: &Config,
    part: Option<&str>,
    limits: Limits,
) -> Result<graphc_frontend::Model> {
    let Architecture { model_type, parts, .. } = architecture(config)?;
    let names = || parts.iter().map(|(name, _)| format!("{name:?}")).join(" or ");
    let wanted = match (part, parts) {
        (None, [_]) => 0,
        (None, _) => bail!(Input, "a {model_type} model is opened by its part: {}", names()),
        (Some(part), _) => (parts.iter().position(|&(name, _)| name == part))
            .ok_or_else(|| error!(Input, "the part is {part:?}, and not {}", names()))?,
    };
    config.refuse_foreign_settings()?;
    let schemes = scheme::Schemes::of(config)?;
    let checkpoint = Checkpoint::new(weights(folder)?, schemes);

    // Every part is built, since only that shows whether a tensor is left over.
    let built = parts.iter().map(|(_, build)| {
        let mut network = Network::new(&checkpoint, limits);
        let outputs = build(&mut network, config)?;
        network.finish(&outputs)
    });
    let mut model = built.collect::<Result<Vec<_>>>()?.swap_remove(wanted);
    model.data_files = checkpoint.finish()?.files;
    config.report_unread();
    model.metadata.insert("graph_name".into(), (*model_type).into());
    model.metadata.insert("part".into(), parts[wanted].0.into());
    Ok(model)
}

fn architecture(config: &Config) -> Result<&'static Architecture> {
    let model_type: String = config.require("model_type")?;
    let Some(found) = ARCHITECTURES.iter().find(|known| known.model_type == model_type) else {
        let known = ARCHITECTURES.iter().map(|known| known.model_type).join(", ");
        return Err(config.unsupported("model_type", &format!("graphc knows {known}")));
    };
    let classes: Vec<String> = config.or("architectures", Vec::new())?;
    if !classes.iter().all(|class| found.classes.contains(&class.as_str())) {
        return Err(
            config.unsupported("architectures", &format!("graphc builds {}", found.classes[0]))
        );
    }
    Ok(found)
}

/// The files that transformers would read.
fn weights(folder: &Path) -> Result<Weights> {
    // A broken link counts, so that the error is about it.
    let has = |name: &&str| folder.join(name).symlink_metadata().is_ok();
    let adapter = "adapter_config.json";
    ensure!(!has(&adapter), Unsupported, "it has an {adapter}; merge the adapter into the weights");
    let names = ["model.safetensors", "model.safetensors.index.json"];
    if let Some(name) = names.into_iter().find(has) {
        return Weights::open(folder.join(name));
    }
    if let Some(pickle) =
        ["pytorch_model.bin", "pytorch_model.bin.index.json"].into_iter().find(has)
    {
        bail!(
            Unsupported,
            "graphc reads no pickle, such as {pickle}; save the model as safetensors"
        );
    }
    bail!(Io, "it has no {}", names.join(" and no "))
}
