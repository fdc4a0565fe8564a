//! Reading `config.json`, with errors that name the setting.

use std::cell::RefCell;
use std::collections::BTreeSet;

use graphc_ir::{Error, Result, error};
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::CONFIG;

/// Settings that change results in transformers, or in the engines and architectures that have them.
const FOREIGN: &str = "auto_map configuration_files per_layer_config transformers_weights \
    add_cross_attention pruned_heads \
    attention_chunk_size attention_multiplier attn_logit_softcapping clip_qkv embedding_multiplier \
    final_logit_softcapping logit_scale logits_scaling no_rope_layers num_experts \
    num_local_experts qk_layernorm query_pre_attn_scalar residual_multiplier rope_interleaved \
    use_mrope use_qk_norm";

/// Parts of the names of settings that only training, sampling or other programs read. The tensors
/// state their own types, and the arithmetic is f32.
const INERT: &str = "_token drop mask_ _version _name _config dtype init use_cache pretraining_tp \
    label is_encoder_decoder classifier_proj_size use_weighted_layer_sum apply_spec_augment \
    median_filter_width max_length forced_decoder_ids scale_embedding num_hidden_layers \
    max_position_embeddings output_ return_dict _attn_implementation chunk_size_feed_forward \
    temperature top_ typical_p beam penalty sample num_return_sequences";

/// No size of a real model comes near this, and a product of two fits a `usize`.
const MOST_SIZE: usize = 1 << 24;

/// A JSON object of settings, which remembers those that were read. `null` counts as absent.
pub(super) struct Config {
    /// The keys that lead to it, each with a dot.
    prefix: String,
    entries: Map<String, Json>,
    read: RefCell<BTreeSet<String>>,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        let entries =
            serde_json::from_str(text).map_err(|cause| error!(Invalid, "{CONFIG}: {cause}"))?;
        Ok(Self { prefix: String::new(), entries, read: RefCell::default() })
    }

    fn json(&self, key: &str) -> Option<&Json> {
        self.read.borrow_mut().insert(key.to_owned());
        self.entries.get(key).filter(|json| !json.is_null())
    }

    fn describe(&self, key: &str) -> String {
        const MOST_SHOWN: usize = 120;
        let json = self.entries.get(key).map_or("missing".to_owned(), Json::to_string);
        let more = if json.chars().nth(MOST_SHOWN).is_some() { ".." } else { "" };
        format!("{CONFIG}: {}{key} is {json:.MOST_SHOWN$}{more}", self.prefix)
    }

    /// The error of a setting that makes no sense.
    pub fn invalid(&self, key: &str, why: &str) -> Error {
        error!(Invalid, "{}: {why}", self.describe(key))
    }

    /// The error of a setting that graphc lacks.
    pub fn unsupported(&self, key: &str, why: &str) -> Error {
        error!(Unsupported, "{}: {why}", self.describe(key))
    }

    /// Whether the key is there with `null`, which a few settings tell from being absent.
    pub fn is_null(&self, key: &str) -> bool {
        self.entries.get(key).is_some_and(Json::is_null)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parse = |json: &Json| {
            T::deserialize(json).map_err(|cause| self.invalid(key, &cause.to_string()))
        };
        self.json(key).map(parse).transpose()
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.invalid(key, "it is needed"))
    }

    /// A count of something, which is not 0.
    pub fn size(&self, key: &str, default: usize) -> Result<usize> {
        let size = Some(self.or(key, default)?).filter(|size| (1..=MOST_SIZE).contains(size));
        size.ok_or_else(|| self.invalid(key, &format!("it must be from 1 to {MOST_SIZE}")))
    }

    /// A number above 0, which is needed if it has no default.
    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        let number = self.get(key)?.or(default).filter(|&number: &f64| number > 0.0);
        number.ok_or_else(|| self.invalid(key, "a number above 0 is needed"))
    }

    /// The object at `key`, which is empty if there is none.
    pub fn section(&self, key: &str) -> Result<Self> {
        let prefix = format!("{}{key}.", self.prefix);
        Ok(Self { prefix, entries: self.or(key, Map::new())?, read: RefCell::default() })
    }

    /// Whether the setting is neither absent, nor false, 0 or empty.
    pub fn is_set(&self, key: &str) -> bool {
        match self.json(key) {
            None | Some(Json::Null) => false,
            Some(Json::Bool(flag)) => *flag,
            Some(Json::Number(number)) => number.as_f64() != Some(0.0),
            Some(Json::String(text)) => !text.is_empty(),
            Some(Json::Array(items)) => !items.is_empty(),
            Some(Json::Object(entries)) => !entries.is_empty(),
        }
    }

    /// Fails if one of `keys`, which spaces separate, [is set](Self::is_set).
    pub fn refuse(&self, keys: &str) -> Result<()> {
        let found = keys.split_whitespace().find(|key| self.is_set(key));
        found.map_or(Ok(()), |key| Err(self.unsupported(key, "graphc does not support that")))
    }

    /// Fails if a setting has a value, has not been read, and is not among the `inert` ones.
    pub fn refuse_unread(&self, inert: &str) -> Result<()> {
        let found = self.unread().find(|key| !inert.split_whitespace().contains(key));
        found.map_or(Ok(()), |key| Err(self.unsupported(key, "graphc does not know that setting")))
    }

    fn unread(&self) -> impl Iterator<Item = &str> {
        self.keys().filter(|&key| !self.read.borrow().contains(key) && !self.entries[key].is_null())
    }

    /// Refuses what no architecture here follows.
    pub fn refuse_foreign_settings(&self) -> Result<()> {
        if !self.or("is_causal", true)? {
            return Err(self.unsupported("is_causal", "a decoder's attention is always causal"));
        }
        self.refuse(FOREIGN)
    }

    /// Warns of the remaining settings. Files carry many such, and transformers ignores them too.
    pub fn report_unread(&self) {
        let is_inert = |key: &str| INERT.split_whitespace().any(|part| key.contains(part));
        let names = self.unread().filter(|&key| !is_inert(key)).collect_vec();
        let names = names.into_iter().filter(|key| self.is_set(key)).join(", ");
        if !names.is_empty() {
            tracing::warn!("{CONFIG}: these settings have no effect on this architecture: {names}");
        }
    }
}
