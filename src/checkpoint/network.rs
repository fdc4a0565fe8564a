//! The layers that architectures share, on a checkpoint's tensors.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};

use graphc_ir::{List, Sizes, bail, ensure};
use itertools::Itertools;

use super::Outputs;
use super::config::Config;
use super::scheme::Schemes;
use crate::{Builder, DType, Limits, Result, Value, Weight, Weights, shape};

/// The dimensions of Optimum's exports.
pub(super) const BATCH: &str = "batch_size";
pub(super) const NEW: &str = "sequence_length";
pub(super) const PAST: &str = "past_sequence_length";

/// What the names of a base model's tensors start with, unless that was saved without its head.
const BASE: &str = "model.";

/// A checkpoint's tensors, and which of them have been used.
pub(super) struct Checkpoint {
    weights: Weights,
    schemes: Schemes,
    used: RefCell<BTreeSet<String>>,
    has_base_prefix: bool,
}

impl Checkpoint {
    pub fn new(weights: Weights, schemes: Schemes) -> Self {
        let has_base_prefix = weights.names().any(|name| name.starts_with(BASE));
        Self { weights, schemes, used: RefCell::default(), has_base_prefix }
    }

    fn stored_name<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(BASE).filter(|_| !self.has_base_prefix).unwrap_or(name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.weights.get(self.stored_name(name)).is_ok()
    }

    /// The tensor of this name, which must have this shape and one of these types. One element may
    /// have any rank.
    pub fn tensor(&self, name: &str, dtypes: &[DType], shape: &[usize]) -> Result<&Weight> {
        let name = self.stored_name(name);
        let weight = self.weights.get(name)?;
        let (dtype, own) = (weight.dtype(), List(weight.shape()));
        let wanted = || dtypes.iter().join(" or ");
        ensure!(dtypes.contains(&dtype), Invalid, "{name:?} is {dtype}{own}, and not {}", wanted());
        let fits = own.0 == shape || own.0.iter().chain(shape).all(|&extent| extent == 1);
        ensure!(
            fits,
            Invalid,
            "{name:?} has the shape {own}, but config.json implies {}",
            List(shape)
        );
        self.used.borrow_mut().insert(name.to_owned());
        Ok(weight)
    }

    /// Fails if a tensor or a scheme's target has not been used.
    pub fn finish(self) -> Result<Weights> {
        const MOST_LISTED: usize = 4;
        self.schemes.check_targets()?;
        // Old files hold this table, which transformers too computes afresh.
        let is_spare = |name: &str| name.ends_with("rotary_emb.inv_freq");
        let used = self.used.into_inner();
        let unused = self.weights.names().filter(|&name| !used.contains(name) && !is_spare(name));
        let unused = unused.collect_vec();
        if !unused.is_empty() {
            let (count, listed) = (unused.len(), unused.iter().take(MOST_LISTED).format(", "));
            let more = if count > MOST_LISTED { ", .." } else { "" };
            bail!(Invalid, "the model has no use for {count} tensor(s): {listed:?}{more}");
        }
        Ok(self.weights)
    }
}

/// The types that a checkpoint's floats may have.
pub(super) const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::F64];

/// An elementwise function.
pub(super) type Activation = fn(&mut Builder, Value) -> Result<Value>;

/// The activation that a setting names, as transformers does.
pub(super) fn activation(config: &Config, key: &str, default: &str) -> Result<Activation> {
    Ok(match config.or(key, default.to_owned())?.as_str() {
        "silu" | "swish" => Builder::silu,
        "gelu" | "gelu_python" => Builder::gelu,
        "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh" | "gelu_python_tanh" => {
            Builder::gelu_tanh
        }
        "relu" => Builder::relu,
        "relu2" => |graph, x| graph.relu(x).and_then(|x| graph.mul(x, x)),
        _ => return Err(config.unsupported(key, "graphc knows SiLU, GELU, ReLU and relu2")),
    })
}

/// A [`Builder`] with a checkpoint's tensors at hand. Its values are f32.
pub(super) struct Network<'a> {
    pub checkpoint: &'a Checkpoint,
    graph: Builder,
    /// What the command line makes up inputs with.
    pub size_hints: Sizes,
}

impl<'a> Network<'a> {
    pub fn new(checkpoint: &'a Checkpoint, limits: Limits) -> Self {
        Self { checkpoint, graph: Builder::with_limits(limits), size_hints: Sizes::new() }
    }

    pub fn finish(self, outputs: &Outputs) -> Result<graphc_frontend::Model> {
        let model = self.graph.declared(outputs)?;
        Ok(graphc_frontend::Model { size_hints: self.size_hints, ..model })
    }

    /// The floats of this name and shape.
    pub fn parameter(&mut self, name: &str, shape: &[usize]) -> Result<Value> {
        let stored = self.graph.weight(self.checkpoint.tensor(name, FLOATS, shape)?)?;
        let stored = self.reshape(stored, &shape.iter().map(|&size| size.into()).collect_vec())?;
        self.cast(stored, DType::F32)
    }

    /// `x` plus the parameter of this name, along its last axis.
    pub fn biased(&mut self, x: Value, name: &str) -> Result<Value> {
        let bias = self.parameter(name, &[self.width(x)?])?;
        self.add(x, bias)
    }

    /// `x` times the parameter of this name, along its last axis.
    pub fn weighted(&mut self, x: Value, name: &str) -> Result<Value> {
        let weight = self.parameter(name, &[self.width(x)?])?;
        self.mul(x, weight)
    }

    /// `x` and a number, under one of the builder's functions.
    pub fn with(
        &mut self,
        function: fn(&mut Builder, Value, Value) -> Result<Value>,
        x: Value,
        number: f64,
    ) -> Result<Value> {
        let number = self.scalar(DType::F32, number)?;
        function(self, x, number)
    }

    /// The extent of the last axis of `x`, which is fixed.
    pub fn width(&self, x: Value) -> Result<usize> {
        Ok(self.shape(x)?.last().and_then(|extent| extent.fixed()).expect("widths are fixed"))
    }

    /// The table of the `Embedding` module `name`, in its own type. If it is not stored, that of
    /// the module which it is `tied` to is.
    pub fn table(&mut self, name: &str, tied: Option<&str>, shape: [usize; 2]) -> Result<Value> {
        if self.checkpoint.schemes.find(name, "Embedding")?.is_some() {
            bail!(Unsupported, "quantization_config targets {name}, and only Linear is supported");
        }
        self.label(name);
        self.graph.weight(self.checkpoint.tensor(&self.weight_name(name, tied), FLOATS, &shape)?)
    }

    /// The rows of a [`table`](Self::table) at `indices`.
    pub fn lookup(&mut self, table: Value, indices: Value) -> Result<Value> {
        let rows = self.gather(table, indices, 0)?;
        self.cast(rows, DType::F32)
    }

    fn weight_name(&self, module: &str, tied: Option<&str>) -> String {
        let names = [module].into_iter().chain(tied).map(|name| format!("{name}.weight"));
        names.find_or_first(|name| self.checkpoint.has(name)).unwrap_or_default()
    }

    /// The `Linear` module `name`.
    pub fn linear(
        &mut self,
        x: Value,
        name: &str,
        outputs: usize,
        has_bias: bool,
    ) -> Result<Value> {
        let y = self.tied_linear(x, name, None, outputs)?;
        if has_bias { self.biased(y, &format!("{name}.bias")) } else { Ok(y) }
    }

    /// A `Linear` module without a bias, whose weight may be stored as that of the `tied` one.
    pub fn tied_linear(
        &mut self,
        x: Value,
        name: &str,
        tied: Option<&str>,
        outputs: usize,
    ) -> Result<Value> {
        self.label(name);
        let shape = [outputs, self.width(x)?];
        if let Some(scheme) = self.checkpoint.schemes.find(name, "Linear")? {
            return super::compressed::linear(self, x, name, shape, scheme);
        }
        let weight = self.parameter(&self.weight_name(name, tied), &shape)?;
        let weight = self.transpose(weight, &[1, 0])?;
        self.matmul(x, weight)
    }

    /// `[batch, tokens, heads · size]` as `[batch, heads, tokens, size]`.
    pub fn split_heads(&mut self, x: Value, heads: usize) -> Result<Value> {
        let (shape, size) = (self.shape(x)?, self.width(x)? / heads);
        let x = self.reshape(x, &shape![&shape[0], &shape[1], heads, size])?;
        self.transpose(x, &[0, 2, 1, 3])
    }

    /// The attention module `name`, between its projections, as `[batch, tokens, heads · size]`.
    pub fn attend(
        &mut self,
        name: &str,
        [q, k, v]: [Value; 3],
        mask: Option<Value>,
    ) -> Result<Value> {
        self.label(name);
        let (shape, scale) = (self.shape(q)?, (self.width(q)? as f64).powf(-0.5));
        let y = self.attention(q, k, v, mask, scale as f32)?;
        let y = self.transpose(y, &[0, 2, 1, 3])?;
        self.reshape(y, &shape![&shape[0], &shape[2], &shape[1] * &shape[3]])
    }

    /// Appends `new [batch, heads, tokens, size]` to a cache of `length` tokens. That is the input
    /// `past_key_values.SLOT`, and the result joins `present` as `present.SLOT`.
    pub fn cached(
        &mut self,
        new: Value,
        slot: &str,
        length: &str,
        present: &mut Outputs,
    ) -> Result<Value> {
        let mut shape = self.shape(new)?;
        shape[2] = length.into();
        let past = self.input(&format!("past_key_values.{slot}"), DType::F32, &shape)?;
        let all = self.concat(&[past, new], 2)?;
        present.push((format!("present.{slot}"), all));
        Ok(all)
    }
}

impl Deref for Network<'_> {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.graph
    }
}

impl DerefMut for Network<'_> {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.graph
    }
}
