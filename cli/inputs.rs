//! A model's inputs: read from a file, or made up.

use std::path::PathBuf;

use graphc::internal::{ir_model, tensor};
use graphc::{Model, Tensor};
use graphc_frontend::{Port, Presence};
use graphc_ir::{DType, Dim, List, Result, Sizes, bail, ensure, error};
use itertools::Itertools;

use super::files::{self, Budget};

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Inputs")]
pub(super) struct InputArgs {
    /// An .npz or .safetensors file with the inputs, by name [default: random ones]
    #[arg(long, short, value_name = "FILE")]
    pub input: Option<PathBuf>,

    /// The size of a named dimension of the random inputs
    #[arg(long, value_name = "NAME=SIZE", value_parser = parse_dim, conflicts_with = "input")]
    pub dim: Vec<(String, i64)>,

    /// The seed of the random inputs [default: 0] and of random operators [default: a new one]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

fn parse_dim(text: &str) -> Result<(String, i64), &'static str> {
    let (name, size) = text.rsplit_once('=').ok_or("expected NAME=SIZE")?;
    let size = size.parse().ok().filter(|&size| size >= 0).ok_or("a size is a whole number")?;
    Ok((name.to_owned(), size))
}

impl InputArgs {
    pub fn tensors(&self, model: &Model) -> Result<Vec<(String, Tensor)>> {
        let (model, limits) = ir_model(model);
        let mut budget = Budget::new(limits.memory);
        if let Some(path) = &self.input {
            let tensors = files::read(path, budget)?.into_iter();
            return Ok(tensors.map(|(name, read)| (name, tensor(read))).collect());
        }
        let sizes = self.sizes(model)?;
        let mut generator = fastrand::Rng::with_seed(self.seed.unwrap_or(0));
        let make = |Port { name, dtype, shape, .. }: &Port| {
            let (Some(dtype), Some(dims)) = (*dtype, shape) else {
                bail!(Input, "input {name:?} declares no shape, so it needs --input FILE")
            };
            let extent = |dim: &Dim| usize::try_from(dim.evaluate(&sizes)?).ok();
            let shape: Option<Vec<_>> = dims.iter().map(extent).collect();
            let shape = shape.ok_or_else(|| {
                error!(Input, "these sizes don't suit the shape {} of input {name:?}", List(dims))
            })?;
            let within = |error: graphc::Error| error.within(format_args!("input {name:?}"));
            budget.spend(dtype, &shape).map_err(within)?;
            Ok((name.clone(), random(dtype, &shape, &mut generator).map_err(within)?))
        };
        needed(model).map(make).collect()
    }

    /// The size of every dimension of the model's inputs.
    fn sizes(&self, model: &graphc_frontend::Model) -> Result<Sizes> {
        let dims = needed(model).flat_map(|port| port.shape.iter().flatten());
        let symbols = dims.flat_map(Dim::symbols).unique().collect_vec();
        let mut sizes = model.size_hints.clone();
        for (name, size) in &self.dim {
            let Some(symbol) = symbols.iter().find(|&symbol| **symbol == **name) else {
                let known = if symbols.is_empty() { "none".into() } else { symbols.join(", ") };
                bail!(Input, "the model has no dimension {name:?}; it has: {known}")
            };
            sizes.insert(symbol.clone(), *size);
        }
        let unbound = symbols.iter().filter(|&symbol| !sizes.contains_key(symbol));
        let flags = unbound.map(|symbol| format!("--dim {}", shell_word(symbol))).join(" ");
        ensure!(flags.is_empty(), Input, "some dimensions have no size: give {flags}, or --input");
        Ok(sizes)
    }
}

/// The inputs that the model has no value for.
fn needed(model: &graphc_frontend::Model) -> impl Iterator<Item = &Port> {
    model.inputs.iter().filter(|port| port.presence != Presence::Defaulted)
}

/// `NAME=SIZE`, quoted if a shell would take it apart.
fn shell_word(name: &str) -> String {
    match name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c)) {
        true => format!("{name}=SIZE"),
        false => format!("'{}=SIZE'", name.replace('\'', r"'\''")),
    }
}

/// Floats lie in [-1, 1) and bytes take any value. Wider integers are usually indices or masks, so
/// they are 0 or 1. The first is 1, which leaves a causal mask no row without a live key.
fn random(dtype: DType, shape: &[usize], generator: &mut fastrand::Rng) -> Result<Tensor> {
    use std::iter::{once, repeat_with};
    let drawn = match dtype {
        _ if dtype.is_float() => graphc_ir::Tensor::from_floats(
            dtype,
            shape,
            repeat_with(|| generator.f64() * 2.0 - 1.0),
        ),
        DType::U8 | DType::I8 => graphc_ir::Tensor::build(dtype, shape, |bytes| {
            generator.fill(bytes);
            Ok(())
        }),
        _ => {
            let bits = once(1).chain(repeat_with(|| generator.i64(0..=1)));
            graphc_ir::Tensor::from_integers(dtype, shape, bits)
        }
    };
    drawn.map(tensor)
}
