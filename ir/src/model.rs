//! Models: what a front end makes, before shapes are known.

use std::collections::BTreeMap;
use std::fmt;

use crate::{
    Builder, DType, Dim, Earlier, Extents, Function, Graph, Guard, Limits, Op, Probe, Replacements,
    Result, Shape, Sizes, Symbol, Type, Value, ensure, excess_precision,
};

/// An input or output of a model, as declared.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Port {
    pub name: String,
    /// Always known for an input.
    pub dtype: Option<DType>,
    /// `None` if not even the rank is declared. An output's is only a hint.
    pub shape: Option<Shape>,
}

/// A front end's form of a model.
pub trait Source: fmt::Debug + Send + Sync {
    /// Builds the model's nodes on `inputs`, and returns its outputs.
    fn build(&self, builder: &mut Builder, inputs: &[Value]) -> Result<Vec<Value>>;
}

/// A model that is not yet specialised.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Model {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Typical values for its symbols, where it states any.
    pub typical: Sizes,
    /// What the file says of itself: its producer, its description and so on.
    pub metadata: BTreeMap<String, String>,
    /// Whether it draws random numbers, and so wants [`Model::RUN`] left open.
    pub is_random: bool,
    pub source: Box<dyn Source>,
}

/// What a model is specialised on.
#[derive(Clone, Debug, Default)]
pub struct Bindings {
    /// The shape of each input. The symbols in them stay open.
    pub shapes: Vec<Shape>,
    /// The typical value of each open symbol.
    pub typical: Sizes,
    /// What earlier stages have found.
    pub earlier: Earlier,
    /// Bounds on the graph.
    pub limits: Limits,
}

/// One stage of a model, specialised.
#[derive(Clone, Debug)]
pub struct Stage {
    /// Its inputs are the model's, then values that earlier stages carried.
    pub graph: Graph,
    /// `None` in the last stage, whose outputs are the model's.
    pub probe: Option<Probe>,
}

impl Model {
    /// The symbol that counts a session's runs.
    pub const RUN: &str = "number of the run";

    /// The first stage that `bindings` have no answer from.
    pub fn specialise(&self, bindings: &Bindings) -> Result<Stage> {
        let mut builder = Builder::new(Extents::new(bindings.typical.clone()), bindings.limits);
        builder.resume_after(bindings.earlier.clone());
        ensure!(bindings.shapes.len() == self.inputs.len(), Internal, "an input has no shape");
        let mut inputs = Vec::new();
        for (Port { name, dtype, .. }, shape) in self.inputs.iter().zip(&bindings.shapes) {
            let Some(dtype) = *dtype else { crate::bail!(Invalid, "input {name} has no type") };
            inputs.push(builder.input(name, Type::new(dtype, shape))?);
        }

        let outputs = self.source.build(&mut builder, &inputs);
        let (probe, outputs) = if builder.has_ended_stage() {
            builder.stage_outputs().map(|(probe, outputs)| (Some(probe), outputs))?
        } else {
            (None, self.outputs.iter().map(|port| port.name.clone()).zip(outputs?).collect())
        };
        let stated_casts = std::mem::take(&mut builder.stated_casts);
        let graph = excess_precision::widen(builder.finish(outputs)?, &stated_casts)?;
        Ok(Stage { graph: with_equal_extents_merged(graph)?, probe })
    }
}

/// Rewrites the graph without the symbols that its guards determine, so that extents which are
/// equal also look equal to the passes.
fn with_equal_extents_merged(graph: Graph) -> Result<Graph> {
    let solved = graph.extents().solve();
    if solved.is_empty() {
        return Ok(graph);
    }
    let mut builder = Builder::new(graph.extents().clone(), *graph.limits());
    let mut inputs = Vec::new();
    for (name, input) in graph.inputs() {
        let Type { dtype, shape } = &graph[*input].ty;
        let shape = shape.iter().map(|dim| dim.substitute(&solved));
        inputs.push(builder.input(name, Type::new(*dtype, shape))?);
    }
    let outputs = replay(&graph, &mut builder, &inputs, &solved)?;
    builder.finish(graph.outputs().iter().map(|(name, _)| name.clone()).zip(outputs))
}

/// Builds the live nodes of `graph` again, with symbols replaced.
fn replay(
    graph: &Graph,
    builder: &mut Builder,
    inputs: &[Value],
    symbols: &BTreeMap<Symbol, Dim>,
) -> Result<Vec<Value>> {
    let mut replaced = Replacements::new(graph);
    for value in graph.live_values() {
        let node = &graph[value];
        let operands = replaced.of(&node.operands);
        builder.set_label(node.label.clone());
        let new = match node.op.map_dims(|dim| dim.substitute(symbols)) {
            Op::Input(position, ty) => builder.reshape(inputs[position], &ty.shape),
            Op::Reshape(shape) if node.op.is_open() => builder.reshape(operands[0], &shape),
            Op::Map(Function::Cast, dtype) => builder.stated_cast(operands[0], dtype),
            op => builder.add(op, &operands),
        };
        let place = |error: crate::Error| match &node.label {
            Some(label) => error.within(label),
            None => error,
        };
        replaced.set(value, new.map_err(place)?);
    }
    Ok(graph.outputs().iter().map(|&(_, value)| replaced[value]).collect())
}

/// A graph is a model whose dimensions are its symbols, and which requires its guards.
impl Source for Graph {
    fn build(&self, builder: &mut Builder, inputs: &[Value]) -> Result<Vec<Value>> {
        let mut symbols = BTreeMap::new();
        for (&(_, own), &given) in self.inputs().iter().zip(inputs) {
            for (declared, bound) in self.shape(own).iter().zip(builder.shape(given)) {
                symbols.extend(declared.as_symbol().map(|symbol| (symbol.clone(), bound)));
            }
        }
        if self.extents().symbols().contains_key(Model::RUN) {
            symbols.insert(Model::RUN.into(), builder.run_number());
        }
        for (symbol, value) in self.extents().solve() {
            let value = value.substitute(&symbols);
            symbols.entry(symbol).or_insert(value);
        }
        for guard in self.extents().guards() {
            let dim = guard.dim().substitute(&symbols);
            let holds = builder.extents().assume(match guard {
                Guard::Zero(_) => Guard::Zero(dim),
                Guard::NonZero(_) => Guard::NonZero(dim),
                Guard::NonNegative(_) => Guard::NonNegative(dim),
            });
            ensure!(holds, Input, "the model requires that {guard}");
        }
        replay(self, builder, inputs, &symbols)
    }
}

impl From<Graph> for Model {
    fn from(graph: Graph) -> Self {
        let port = |(name, value): &(String, Value)| {
            let Type { dtype, shape } = graph[*value].ty.clone();
            Port { name: name.clone(), dtype: Some(dtype), shape: Some(shape) }
        };
        Self {
            inputs: graph.inputs().iter().map(port).collect(),
            outputs: graph.outputs().iter().map(port).collect(),
            typical: graph.extents().symbols().clone(),
            metadata: BTreeMap::new(),
            is_random: graph.extents().symbols().contains_key(Self::RUN),
            source: Box::new(graph),
        }
    }
}
