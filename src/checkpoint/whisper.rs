//! Whisper's encoder and decoder, with the ports of Optimum's exports.

use super::Outputs;
use super::config::Config;
use super::network::{Activation, BATCH, Network, activation};
use crate::{DType, Extent, Result, Value, Window, shape};

const EMBEDDING: &str = "model.decoder.embed_tokens";
const HEAD: &str = "proj_out";

/// The dimensions of the decoder's tokens, and of the encoder's frames.
const NEW: &str = "decoder_sequence_length";
const PAST: &str = "past_decoder_sequence_length";
const FRAMES: &str = "encoder_sequence_length";
const PAST_FRAMES: &str = "past_encoder_sequence_length";

/// Whatever `config.json` says, transformers has this epsilon.
const EPSILON: f32 = 1e-5;

/// The layers of one part.
struct Stack {
    width: usize,
    hidden: usize,
    heads: usize,
    layers: usize,
    activation: Activation,
}

impl Stack {
    fn of(config: &Config, part: &str) -> Result<Self> {
        let (width, key) = (config.size("d_model", 384)?, format!("{part}_attention_heads"));
        let heads = config.size(&key, 6)?;
        if width % heads != 0 {
            return Err(
                config.invalid(&key, &format!("{heads} does not divide d_model, which is {width}"))
            );
        }
        Ok(Self {
            hidden: config.size(&format!("{part}_ffn_dim"), 1536)?,
            layers: config.size(&format!("{part}_layers"), 4)?,
            activation: activation(config, "activation_function", "gelu")?,
            width,
            heads,
        })
    }

    /// The queries, keys or values of the attention module `name`, by their `letter`.
    fn project(&self, net: &mut Network, x: Value, name: &str, letter: char) -> Result<Value> {
        let x = net.linear(x, &format!("{name}.{letter}_proj"), self.width, letter != 'k')?;
        net.split_heads(x, self.heads)
    }

    /// `x` plus its attention. `memory` gives the keys or the values, from the normed `x` and the
    /// letter of their projection.
    fn attention(
        &self,
        net: &mut Network,
        x: Value,
        name: &str,
        mask: Option<Value>,
        mut memory: impl FnMut(&mut Network, Value, char) -> Result<Value>,
    ) -> Result<Value> {
        let y = norm(net, x, &format!("{name}_layer_norm"))?;
        let operands =
            [self.project(net, y, name, 'q')?, memory(net, y, 'k')?, memory(net, y, 'v')?];
        let y = net.attend(name, operands, mask)?;
        let y = net.linear(y, &format!("{name}.out_proj"), self.width, true)?;
        net.add(x, y)
    }

    /// `x` plus the feed-forward block of the layer `name`.
    fn feed_forward(&self, net: &mut Network, x: Value, name: &str) -> Result<Value> {
        let y = norm(net, x, &format!("{name}.final_layer_norm"))?;
        let y = net.linear(y, &format!("{name}.fc1"), self.hidden, true)?;
        let y = (self.activation)(net, y)?;
        let y = net.linear(y, &format!("{name}.fc2"), self.width, true)?;
        net.add(x, y)
    }
}

fn norm(net: &mut Network, x: Value, name: &str) -> Result<Value> {
    net.label(name);
    let x = net.layer_norm(x, EPSILON)?;
    let x = net.weighted(x, &format!("{name}.weight"))?;
    net.biased(x, &format!("{name}.bias"))
}

/// From `input_features [batch, mel bins, 2 · frames]` to `last_hidden_state`.
pub(super) fn encoder(net: &mut Network, config: &Config) -> Result<Outputs> {
    let stack = Stack::of(config, "encoder")?;
    let (bins, frames) =
        (config.size("num_mel_bins", 80)?, config.size("max_source_positions", 1500)?);
    let features = net.input("input_features", DType::F32, &shape![BATCH, bins, 2 * frames])?;
    net.size_hints = [(BATCH.into(), 1)].into();

    let mut x = net.transpose(features, &[0, 2, 1])?;
    for (name, stride) in [("model.encoder.conv1", 1), ("model.encoder.conv2", 2)] {
        net.label(name);
        let shape = [stack.width, net.width(x)?, 3];
        let weight = net.parameter(&format!("{name}.weight"), &shape)?;
        let weight = net.transpose(weight, &[0, 2, 1])?;
        x = net.conv(x, weight, &Window::new().strides(&[stride]).padding(&[(1, 1)]), 1)?;
        x = net.biased(x, &format!("{name}.bias"))?;
        x = net.gelu(x)?;
    }
    let positions = net.table("model.encoder.embed_positions", None, [frames, stack.width])?;
    let positions = net.cast(positions, DType::F32)?;
    x = net.add(x, positions)?;

    for layer in 0..stack.layers {
        let name = format!("model.encoder.layers.{layer}");
        let own = format!("{name}.self_attn");
        x = stack
            .attention(net, x, &own, None, |net, x, letter| stack.project(net, x, &own, letter))?;
        x = stack.feed_forward(net, x, &name)?;
    }
    Ok(vec![("last_hidden_state".into(), norm(net, x, "model.encoder.layer_norm")?)])
}

/// From `input_ids` and `encoder_hidden_states` to `logits`, with a KV cache for each attention.
pub(super) fn decoder(net: &mut Network, config: &Config) -> Result<Outputs> {
    let (stack, vocabulary) = (Stack::of(config, "decoder")?, config.size("vocab_size", 51_865)?);
    let (longest, is_tied) =
        (config.size("max_target_positions", 448)?, config.or("tie_word_embeddings", true)?);
    let ids = net.input("input_ids", DType::I64, &shape![BATCH, NEW])?;
    let heard =
        net.input("encoder_hidden_states", DType::F32, &shape![BATCH, FRAMES, stack.width])?;
    let frames = config.size("max_source_positions", 1500)? as i64;
    let hints = [(BATCH, 1), (NEW, 1), (PAST, 0), (FRAMES, frames), (PAST_FRAMES, 0)];
    net.size_hints = hints.map(|(name, size)| (name.into(), size)).into();

    let tokens = net.table(EMBEDDING, is_tied.then_some(HEAD), [vocabulary, stack.width])?;
    let tokens = net.lookup(tokens, ids)?;
    let positions = net.table("model.decoder.embed_positions", None, [longest, stack.width])?;
    let positions = net.slice(positions, 0, PAST, NEW)?;
    let positions = net.cast(positions, DType::F32)?;
    let (mut x, mut outputs) = (net.add(tokens, positions)?, Outputs::new());
    let mask = net.causal_mask(NEW, Extent::from(PAST) + NEW, None)?;
    // Only frames that the cache lacks are projected: all in the first step, and none after it.
    let heard = net.slice(heard, 1, PAST_FRAMES, Extent::from(FRAMES) - PAST_FRAMES)?;

    for layer in 0..stack.layers {
        let name = format!("model.decoder.layers.{layer}");
        let attentions = [
            ("self_attn", "decoder", PAST, Some(mask), None),
            ("encoder_attn", "encoder", PAST_FRAMES, None, Some(heard)),
        ];
        for (module, cache, length, mask, source) in attentions {
            let module = format!("{name}.{module}");
            x = stack.attention(net, x, &module, mask, |net, x, letter| {
                let new = stack.project(net, source.unwrap_or(x), &module, letter)?;
                let slot =
                    format!("{layer}.{cache}.{}", if letter == 'k' { "key" } else { "value" });
                net.cached(new, &slot, length, &mut outputs)
            })?;
        }
        x = stack.feed_forward(net, x, &name)?;
    }
    let x = norm(net, x, "model.decoder.layer_norm")?;
    let logits = net.tied_linear(x, HEAD, is_tied.then_some(EMBEDDING), vocabulary)?;
    outputs.insert(0, ("logits".into(), logits));
    Ok(outputs)
}
