//! compressed-tensors' `quantization_config`: which modules are quantised, and how.

use std::cell::Cell;
use std::collections::BTreeMap;

use fancy_regex::Regex;
use graphc_ir::{Result, bail, error};

use super::config::Config;

/// The elements that share a scale.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Granularity {
    Tensor,
    /// One output channel of a weight, or one token of activations.
    Row,
    /// So many adjacent elements of a weight's row.
    Group(usize),
}

/// How a module's weights or its activations are quantised.
#[derive(Clone, Copy)]
pub(super) struct Integers {
    pub bits: usize,
    pub granularity: Granularity,
    pub is_symmetric: bool,
    /// Whether each run finds its own scales.
    pub is_dynamic: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Scheme {
    pub weights: Integers,
    /// Whether several weights share an i32.
    pub is_packed: bool,
    pub activations: Option<Integers>,
}

/// A module's name or class, or after `re:` a regular expression for the start of its name.
struct Pattern {
    text: String,
    regex: Option<Regex>,
}

struct Target {
    pattern: Pattern,
    /// `None` leaves its modules as floats.
    scheme: Option<Scheme>,
    has_matched: Cell<bool>,
}

#[derive(Default)]
pub(super) struct Schemes {
    /// Sorted by their text.
    targets: Vec<Target>,
    ignored: Vec<Pattern>,
}

impl Pattern {
    fn list(config: &Config, key: &str) -> Result<Vec<Self>> {
        let parse = |text: String| {
            let why = |cause| config.unsupported(key, &format!("{text:?} can't be read: {cause}"));
            let compile = |rest| Regex::new(&format!("^(?:{rest})")).map_err(why);
            Ok(Self { regex: text.strip_prefix("re:").map(compile).transpose()?, text })
        };
        config.or(key, Vec::new())?.into_iter().map(parse).collect()
    }

    /// If it matches a module, how loosely: by name, by regular expression or by class.
    fn looseness(&self, name: &str, class: &str) -> Result<Option<usize>> {
        let why = |cause| error!(Limit, "matching {:?}: {cause}", self.text);
        let is_like = self.regex.as_ref().map_or(Ok(false), |it| it.is_match(name).map_err(why))?;
        Ok([self.text == name, is_like, self.text == class].iter().position(|&matches| matches))
    }
}

impl Integers {
    /// Reads the settings at `key`, if there are any.
    fn of(group: &Config, key: &str) -> Result<Option<Self>> {
        if group.get::<serde_json::Value>(key)?.is_none() {
            return Ok(None);
        }
        let (own, is_weight) = (group.section(key)?, key == "weights");
        let word = |key, default: &str| own.or(key, default.to_owned()).map(|x| x.to_lowercase());
        if word("type", "int")? != "int" {
            return Err(own.unsupported("type", "graphc supports \"int\""));
        }
        let bits = own.or("num_bits", 8)?;
        if bits != 8 && (bits != 4 || !is_weight) {
            return Err(own.unsupported("num_bits", "weights may have 4 or 8, and activations 8"));
        }
        let is_dynamic = own.or("dynamic", false)?;
        if is_dynamic && is_weight {
            return Err(own.unsupported("dynamic", "the scales of weights must be stored"));
        }
        let group_size: Option<i64> = own.get("group_size")?;
        let implied =
            group_size.map_or("tensor", |size| if size > 0 { "group" } else { "channel" });
        let granularity = match word("strategy", implied)?.as_str() {
            "group" if is_weight => Granularity::Group(own.size("group_size", 0)?),
            "tensor" | "channel" | "token" if group_size > Some(0) => {
                return Err(own.invalid("group_size", "the strategy has no groups"));
            }
            "tensor" => Granularity::Tensor,
            "channel" if is_weight => Granularity::Row,
            "token" if is_dynamic => Granularity::Row,
            _ => {
                let why = "weights go by tensor, channel or group, and activations by tensor or \
                    dynamically by token";
                return Err(own.unsupported("strategy", why));
            }
        };
        // These orders act only while weights are calibrated. The others permute the groups.
        let order = own.get::<serde_json::Value>("actorder")?.unwrap_or_default();
        if order != "weight" && order != "static" {
            own.refuse("actorder")?;
        }
        if word("zp_dtype", "int8")?.trim_start_matches("torch.") != "int8" {
            return Err(own.unsupported("zp_dtype", "zero points must be int8"));
        }
        let is_symmetric = own.or("symmetric", true)?;
        // A stored scale states its own type.
        let stored = if is_dynamic { "" } else { "scale_dtype" };
        own.refuse_unread(&format!("observer observer_kwargs {stored}"))?;
        Ok(Some(Self { bits, granularity, is_symmetric, is_dynamic }))
    }
}

impl Scheme {
    fn of(group: &Config, whole: &Config) -> Result<Option<Self>> {
        let (weights, activations) =
            (Integers::of(group, "weights")?, Integers::of(group, "input_activations")?);
        let Some(weights) = weights else {
            return group.refuse("input_activations").map(|()| None);
        };
        let stated = if group.is_set("format") { group } else { whole };
        let is_packed = match stated.or("format", String::new())?.as_str() {
            "int-quantized" | "naive-quantized" => false,
            "pack-quantized" => true,
            _ => {
                return Err(
                    stated.unsupported("format", "graphc reads int-quantized and pack-quantized")
                );
            }
        };
        Ok(Some(Self { weights, is_packed, activations }))
    }
}

impl Schemes {
    pub fn of(config: &Config) -> Result<Self> {
        // The second is the name in early files.
        let keys = ["quantization_config", "compression_config"];
        let Some(key) = keys.into_iter().find(|key| config.is_set(key)) else {
            return Ok(Self::default());
        };
        let whole = config.section(key)?;
        if whole.or("quant_method", String::new())? != "compressed-tensors" {
            return Err(whole.unsupported("quant_method", "graphc reads \"compressed-tensors\""));
        }
        whole.refuse("kv_cache_scheme moe_sparsity_config transform_config")?;
        // A dense format only reports how many of the stored weights are 0.
        if whole.section("sparsity_config")?.or("format", String::new())? != "dense" {
            whole.refuse("sparsity_config")?;
        }
        // Early files say "frozen" of compressed weights too. Their types tell.
        if !matches!(
            &*whole.or("quantization_status", "compressed".to_owned())?,
            "compressed" | "frozen"
        ) {
            return Err(whole.unsupported("quantization_status", "the weights must be compressed"));
        }

        let (groups, mut targets) = (whole.section("config_groups")?, BTreeMap::new());
        for name in groups.keys() {
            let group = groups.section(name)?;
            group.refuse("output_activations")?;
            let scheme = Scheme::of(&group, &whole)?;
            for pattern in Pattern::list(&group, "targets")? {
                let text = pattern.text.clone();
                let target = Target { pattern, scheme, has_matched: Cell::new(false) };
                if targets.insert(text.clone(), target).is_some() {
                    return Err(group.invalid("targets", &format!("{text:?} is a target twice")));
                }
            }
            group.refuse_unread("format")?;
        }
        let ignored = Pattern::list(&whole, "ignore")?;
        whole.refuse_unread("format version global_compression_ratio")?;
        Ok(Self { targets: targets.into_values().collect(), ignored })
    }

    /// The scheme of the module that has this name and class, unless it stays in floats.
    pub fn find(&self, name: &str, class: &str) -> Result<Option<Scheme>> {
        let mut matches = Vec::new();
        for target in &self.targets {
            if let Some(looseness) = target.pattern.looseness(name, class)? {
                target.has_matched.set(true);
                matches.push((looseness, target.scheme));
            }
        }
        for pattern in &self.ignored {
            if pattern.looseness(name, class)?.is_some() {
                return Ok(None);
            }
        }
        Ok(matches.into_iter().min_by_key(|&(looseness, _)| looseness).and_then(|best| best.1))
    }

    /// Fails if a target has matched no module. It may mean one that graphc does not quantise.
    pub fn check_targets(&self) -> Result<()> {
        if let Some(target) = self.targets.iter().find(|target| !target.has_matched.get()) {
            let text = &target.pattern.text;
            bail!(Unsupported, "quantization_config targets {text:?}, which is no Linear module");
        }
        Ok(())
    }
}
