//! Llama, and the decoders that differ from it in a few settings: Mistral, Qwen2 and Qwen3.

use super::Outputs;
use super::config::Config;
use super::network::{Activation, BATCH, NEW, Network, PAST, activation};
use super::rope::Rope;
use crate::{DType, Extent, Result, Value, shape};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

struct Llama {
    vocabulary: usize,
    width: usize,
    hidden: usize,
    heads: usize,
    key_heads: usize,
    head_size: usize,
    epsilon: f32,
    activation: Activation,
    is_tied: bool,
    has_qkv_bias: bool,
    has_output_bias: bool,
    has_mlp_bias: bool,
    /// Whether each head of the queries and keys has an RMS norm.
    has_head_norms: bool,
    /// The keys that a query sees in a layer that slides.
    window: Option<usize>,
    /// For each layer, whether it does.
    slides: Vec<bool>,
}

impl Llama {
    fn of(config: &Config) -> Result<Self> {
        let kind: String = config.require("model_type")?;
        // The defaults that differ, of which a `None` follows from the other settings.
        let (vocabulary, hidden, key_heads, head_size) = match kind.as_str() {
            "llama" => (32_000, 11_008, None, None),
            "qwen2" => (151_936, 22_016, Some(32), None),
            "qwen3" => (151_936, 22_016, Some(32), Some(128)),
            _ => (32_000, 14_336, Some(8), None),
        };
        let (width, heads) =
            (config.size("hidden_size", 4096)?, config.size("num_attention_heads", 32)?);
        let key_heads =
            key_heads.filter(|_| !config.is_null("num_key_value_heads")).unwrap_or(heads);
        let key_heads = config.size("num_key_value_heads", key_heads)?;
        if heads % key_heads != 0 {
            let why = format!("{key_heads} does not divide num_attention_heads, which is {heads}");
            return Err(config.invalid("num_key_value_heads", &why));
        }
        let attention_bias =
            matches!(&*kind, "llama" | "qwen3") && config.or("attention_bias", false)?;
        let (window, slides) = windows(config, &kind)?;
        Ok(Self {
            vocabulary: config.size("vocab_size", vocabulary)?,
            hidden: config.size("intermediate_size", hidden)?,
            head_size: config.size("head_dim", head_size.unwrap_or(width / heads))?,
            epsilon: config.or("rms_norm_eps", 1e-6)?,
            activation: activation(config, "hidden_act", "silu")?,
            is_tied: config.or("tie_word_embeddings", false)?,
            has_qkv_bias: attention_bias || kind == "qwen2",
            has_output_bias: attention_bias,
            has_mlp_bias: kind == "llama" && config.or("mlp_bias", false)?,
            has_head_norms: kind == "qwen3",
            width,
            heads,
            key_heads,
            window,
            slides,
        })
    }

    fn norm(&self, net: &mut Network, x: Value, name: &str) -> Result<Value> {
        net.label(name);
        let x = net.rms_norm(x, self.epsilon)?;
        net.weighted(x, &format!("{name}.weight"))
    }

    /// The queries, keys or values of the attention module `name`, by their `letter`.
    fn project(&self, net: &mut Network, x: Value, name: &str, letter: char) -> Result<Value> {
        let heads = if letter == 'q' { self.heads } else { self.key_heads };
        let projection = format!("{name}.{letter}_proj");
        let x = net.linear(x, &projection, heads * self.head_size, self.has_qkv_bias)?;
        let x = net.split_heads(x, heads)?;
        match self.has_head_norms && letter != 'v' {
            true => self.norm(net, x, &format!("{name}.{letter}_norm")),
            false => Ok(x),
        }
    }

    fn mlp(&self, net: &mut Network, x: Value, name: &str) -> Result<Value> {
        let gate = net.linear(x, &format!("{name}.gate_proj"), self.hidden, self.has_mlp_bias)?;
        let up = net.linear(x, &format!("{name}.up_proj"), self.hidden, self.has_mlp_bias)?;
        let gate = (self.activation)(net, gate)?;
        let x = net.mul(gate, up)?;
        net.linear(x, &format!("{name}.down_proj"), self.width, self.has_mlp_bias)
    }
}

/// The sliding window, and for each layer whether it has that.
fn windows(config: &Config, kind: &str) -> Result<(Option<usize>, Vec<bool>)> {
    let (layers, is_qwen) = (config.size("num_hidden_layers", 32)?, kind.starts_with("qwen"));
    let may_slide = if is_qwen { config.or("use_sliding_window", false)? } else { kind != "llama" };
    // A window that is left out has a default, but `null` means none.
    let is_null = config.is_null("sliding_window");
    let window =
        (may_slide && !is_null).then(|| config.size("sliding_window", 4096)).transpose()?;
    if is_qwen {
        // Qwen's files state a window even where they don't use it.
        config.get::<usize>("sliding_window")?;
    }
    let first = if is_qwen { config.or("max_window_layers", 28)? } else { 0 };
    let Some(types) = config.get::<Vec<String>>("layer_types")? else {
        return Ok((window, (0..layers).map(|layer| window.is_some() && layer >= first).collect()));
    };
    if types.len() != layers {
        return Err(config.invalid("layer_types", &format!("there are {layers} layers")));
    }
    let slides = |kind: &String| match (kind.as_str(), window) {
        ("full_attention", _) => Ok(false),
        ("sliding_attention", Some(_)) => Ok(true),
        ("sliding_attention", None) => {
            Err(config.invalid("layer_types", "no sliding_window is in use"))
        }
        _ => Err(config.unsupported("layer_types", &format!("graphc has no {kind}"))),
    };
    Ok((window, types.iter().map(slides).collect::<Result<_>>()?))
}

/// The decoder, with the ports of Optimum's export.
pub(super) fn decoder(net: &mut Network, config: &Config) -> Result<Outputs> {
    let (model, total) = (Llama::of(config)?, Extent::from(PAST) + NEW);
    let rope = Rope::of(config, model.head_size)?;
    let ids = net.input("input_ids", DType::I64, &shape![BATCH, NEW])?;
    let kept = net.input("attention_mask", DType::I64, &shape![BATCH, &total])?;
    let positions = net.input("position_ids", DType::I64, &shape![BATCH, NEW])?;
    net.size_hints = [(BATCH.into(), 1), (NEW.into(), 8), (PAST.into(), 0)].into();

    let [cos, sin] = rope.tables(net, positions)?;
    net.label("attention_mask");
    let kept = net.cast(kept, DType::Bool)?;
    let kept = net.reshape(kept, &shape![BATCH, 1, 1, &total])?;
    let mut mask = |window| net.causal_mask(NEW, &total, window).and_then(|x| net.and(x, kept));
    let (full, sliding) = (mask(None)?, mask(model.window)?);

    let tied = |other| model.is_tied.then_some(other);
    let table = net.table(EMBEDDING, tied(HEAD), [model.vocabulary, model.width])?;
    let (mut x, mut outputs) = (net.lookup(table, ids)?, Outputs::new());
    for (layer, &slides) in model.slides.iter().enumerate() {
        let name = |module| format!("model.layers.{layer}.{module}");
        let (y, attention) = (model.norm(net, x, &name("input_layernorm"))?, name("self_attn"));
        let [q, k, v] = ['q', 'k', 'v'].map(|letter| model.project(net, y, &attention, letter));
        net.label(&attention);
        let (q, k) = (net.rotary(q?, cos, sin)?, net.rotary(k?, cos, sin)?);
        let k = net.cached(k, &format!("{layer}.key"), PAST, &mut outputs)?;
        let v = net.cached(v?, &format!("{layer}.value"), PAST, &mut outputs)?;
        let y = net.attend(&attention, [q, k, v], Some(if slides { sliding } else { full }))?;
        let y = net.linear(y, &name("self_attn.o_proj"), model.width, model.has_output_bias)?;
        x = net.add(x, y)?;

        let y = model.norm(net, x, &name("post_attention_layernorm"))?;
        let y = model.mlp(net, y, &name("mlp"))?;
        x = net.add(x, y)?;
    }
    let x = model.norm(net, x, "model.norm")?;
    let logits = net.tied_linear(x, HEAD, tied(EMBEDDING), model.vocabulary)?;
    outputs.insert(0, ("logits".into(), logits));
    Ok(outputs)
}
