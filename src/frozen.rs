//! Graphs whose weights are inputs, with some of those turned into constants.

use std::collections::HashMap;
use std::sync::Arc;

use graphc_ir::{Builder, Constant, Limits, Op, Replacements, Result, ensure, text};
use graphc_runtime::WeightStore;

use crate::{Model, TensorView};

/// A copy of a weight, which several models may take as a constant.
pub struct FrozenWeight {
    constant: Constant,
    /// For the models whose largest weight this is. They are likely to have the others in common.
    store: Arc<WeightStore>,
}

impl FrozenWeight {
    /// Copies `tensor`.
    pub fn new(tensor: TensorView) -> Result<Self> {
        Ok(Self { constant: tensor.copied()?.into(), store: Arc::default() })
    }

    /// Whether it is a copy of what `tensor` holds now.
    pub fn is_copy_of(&self, tensor: TensorView) -> Result<bool> {
        let own = self.constant.load()?;
        Ok((own.dtype(), own.shape(), own.bytes()) == (tensor.dtype, tensor.shape, tensor.bytes))
    }
}

/// The model of a `.gir` text, in which the inputs that `weights` names are constants.
pub fn freeze(source: &str, weights: &HashMap<&str, &FrozenWeight>) -> Result<Model> {
    let limits = Limits::default();
    let graph = text::parse(source, None, limits)?;
    let mut builder = Builder::new(graph.extents().clone(), limits);
    let mut replaced = Replacements::new(&graph);
    for (name, input) in graph.inputs() {
        let ty = graph[*input].ty.clone();
        let new = match weights.get(name.as_str()) {
            Some(FrozenWeight { constant, .. }) => {
                ensure!(constant.ty() == ty, Input, "{name:?} must be {ty}, not {}", constant.ty());
                builder.constant(constant.clone())?
            }
            None => builder.input(name, ty)?,
        };
        replaced.set(*input, new);
    }
    for value in graph.live_values() {
        if !matches!(graph[value].op, Op::Input(..)) {
            builder.set_label(graph[value].label.clone());
            replaced.set(value, builder.copy(&graph, value, &replaced)?);
        }
    }
    let outputs = graph.outputs().iter().map(|(name, value)| (name.clone(), replaced[*value]));
    let largest = weights.iter().max_by_key(|&(name, weight)| (weight.constant.bytes(), name));
    let store = largest.map(|(_, weight)| weight.store.clone()).unwrap_or_default();
    Ok(Model::with_store(builder.finish(outputs)?.into(), limits, store))
}
