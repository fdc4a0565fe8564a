//! The angles of rotary embeddings, under each kind of scaling.

use std::f64::consts::TAU;

use super::config::Config;
use super::network::{BATCH, NEW, Network};
use crate::{Builder, DType, Result, TensorView, Value, shape};

/// The settings of all kinds. Each kind ignores those of the others, as in transformers.
const SETTINGS: &str = "type factor original_max_position_embeddings low_freq_factor \
    high_freq_factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate";

/// A bound on the table of frequencies, far above any real head's size.
const MOST_HEAD_SIZE: usize = 1 << 16;

pub(super) struct Rope {
    /// The angle per position, for each pair of a head's elements.
    frequencies: Vec<f32>,
    /// Multiplies the cosines and the sines.
    amplitude: f64,
    /// For dynamic scaling, its factor and the length from which it acts.
    dynamic: Option<(f64, f64)>,
}

impl Rope {
    pub fn of(config: &Config, head_size: usize) -> Result<Self> {
        if !head_size.is_multiple_of(2) || head_size > MOST_HEAD_SIZE {
            return Err(
                config.invalid("head_dim", &format!("a head of {head_size} can't be rotated"))
            );
        }
        // transformers 4 writes the first, and 5 the second.
        let [old, new] = ["rope_scaling", "rope_parameters"].map(|key| config.section(key));
        let own = if config.is_set("rope_scaling") { old? } else { new? };
        for settings in [config, &own] {
            if settings.or("partial_rotary_factor", 1.0)? != 1.0 {
                return Err(
                    settings.unsupported("partial_rotary_factor", "graphc rotates whole heads")
                );
            }
        }
        let theta = own.positive("rope_theta", Some(config.positive("rope_theta", Some(1e4))?))?;
        let longest = match config.require::<String>("model_type")?.as_str() {
            "llama" => 2048.0,
            "qwen2" | "qwen3" => 32_768.0,
            _ => 131_072.0,
        };
        let longest = config.positive("max_position_embeddings", Some(longest))?;
        let trained = || {
            const KEY: &str = "original_max_position_embeddings";
            config.positive(KEY, Some(own.positive(KEY, Some(longest))?))
        };

        // A far position multiplies any difference, so these are rounded where transformers' are.
        let period =
            |pair| f64::from(theta as f32).powf(f64::from((2 * pair) as f32 / head_size as f32));
        let frequencies = (0..head_size / 2).map(|pair| 1.0 / period(pair) as f32).collect();
        let mut rope = Self { frequencies, amplitude: 1.0, dynamic: None };
        let key = if own.is_set("rope_type") { "rope_type" } else { "type" };
        match own.or(key, "default".to_owned())?.as_str() {
            "default" => {}
            "linear" => rope.slow_down(own.positive("factor", None)?, |_, _| 1.0),
            "dynamic" if head_size > 2 => {
                rope.dynamic = Some((own.positive("factor", None)?, longest))
            }
            "llama3" => rope.scale_as_llama3(&own, trained()?)?,
            "yarn" => rope.scale_as_yarn(&own, theta, trained()?, longest)?,
            _ => return Err(own.unsupported(key, "graphc knows linear, dynamic, llama3 and yarn")),
        }
        own.refuse_unread(SETTINGS)?;
        Ok(rope)
    }

    /// Divides a `share` of each frequency by `factor`. The share is given the pair and its frequency.
    fn slow_down(&mut self, factor: f64, share: impl Fn(f64, f64) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let old = f64::from(*frequency);
            let share = share(pair as f64, old).clamp(0.0, 1.0);
            *frequency = (share * old / factor + (1.0 - share) * old) as f32;
        }
    }

    fn scale_as_llama3(&mut self, own: &Config, trained: f64) -> Result<()> {
        let (low, high) =
            (own.positive("low_freq_factor", None)?, own.positive("high_freq_factor", None)?);
        self.slow_down(own.positive("factor", None)?, |_, frequency| {
            match trained * frequency / TAU {
                turns if turns < low => 1.0,
                turns if turns >= high => 0.0,
                turns => (high - turns) / (high - low),
            }
        });
        Ok(())
    }

    fn scale_as_yarn(
        &mut self,
        own: &Config,
        theta: f64,
        trained: f64,
        longest: f64,
    ) -> Result<()> {
        let factor = own.positive("factor", Some(longest / trained))?;
        let number = |key| own.is_set(key).then(|| own.positive(key, None)).transpose();
        let magnitude = |rate: f64| 0.1 * rate * factor.max(1.0).ln() + 1.0;
        let amplitude = match (number("mscale")?, number("mscale_all_dim")?) {
            (Some(own), Some(all)) => magnitude(own) / magnitude(all),
            _ => magnitude(1.0),
        };
        self.amplitude = own.or("attention_factor", amplitude)?;

        // The pair that turns so many times over the trained length.
        let pairs = self.frequencies.len() as f64;
        let pair_with = |turns: f64| pairs * (trained / (turns * TAU)).ln() / theta.ln();
        let mut first = pair_with(number("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_with(number("beta_slow")?.unwrap_or(1.0));
        if own.or("truncate", !own.is_null("truncate"))? {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let span = if first == last { 0.001 } else { last - first };
        self.slow_down(factor, |pair, _| (pair - first) / span);
        Ok(())
    }

    /// The cosines and sines for `positions [batch, tokens]`, as `[batch, 1, tokens, head size]`.
    pub fn tables(&self, net: &mut Network, positions: Value) -> Result<[Value; 2]> {
        net.label("model.rotary_emb");
        let pairs = self.frequencies.len();
        let mut frequencies =
            net.constant(TensorView::new(&[2 * pairs], &self.frequencies.repeat(2))?)?;
        let positions = net.cast(positions, DType::F32)?;
        let positions = net.reshape(positions, &shape![BATCH, 1, NEW, 1])?;
        if let Some((factor, longest)) = self.dynamic {
            // Past that length, theta is multiplied by `growth ^ (pairs / (pairs − 1))`.
            let last = net.reduce_max(positions, &[0, 2])?;
            let excess = net.with(Builder::sub, last, longest - 1.0).and_then(|x| net.relu(x))?;
            let growth = net.with(Builder::mul, excess, factor / longest)?;
            let growth = net.with(Builder::add, growth, 1.0)?;
            let powers = Vec::from_iter((0..pairs).map(|pair| pair as f32 / (1.0 - pairs as f32)));
            let powers = net.constant(TensorView::new(&[2 * pairs], &powers.repeat(2))?)?;
            let slowing = net.pow(growth, powers)?;
            frequencies = net.mul(frequencies, slowing)?;
        }
        let angles = net.mul(positions, frequencies)?;
        let mut tables = [net.cos(angles)?, net.sin(angles)?];
        for table in tables.iter_mut().filter(|_| self.amplitude != 1.0) {
            *table = net.with(Builder::mul, *table, self.amplitude)?;
        }
        Ok(tables)
    }
}
