//! Models: what a front end makes, before shapes are known.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use itertools::Itertools;

use crate::{
    Builder, DType, Dim, Earlier, Extents, FileVersion, Function, Graph, Guard, Limits, Op, Probe,
    Replacements, Result, Shape, Sizes, Symbol, Type, Value, bail, ensure, excess_precision,
};

/// Whether a call must give an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It must. This also stands for every output.
    Required,
    /// The model can do without it.
    Optional,
    /// The model has a value of its own for it.
    Defaulted,
}

/// An input or output of a model, as declared.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Port {
    pub name: String,
    /// Always known for an input.
    pub dtype: Option<DType>,
    /// `None` if not even the rank is declared. An output's is only a hint.
    pub shape: Option<Shape>,
    pub presence: Presence,
}

/// A front end's form of a model.
pub trait Source: fmt::Debug + Send + Sync {
    /// Builds the model's nodes on those of its inputs that are given, and returns its outputs.
    fn build(&self, builder: &mut Builder, inputs: &[Option<Value>]) -> Result<Vec<Value>>;

    /// Whether axes of the same name must have the same extent. If not, names are only hints.
    fn binds_names(&self) -> bool;
}

/// A model that is not yet specialised.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Model {
    pub inputs: Vec<Port>,
    /// A name that is listed twice is one output of each graph.
    pub outputs: Vec<Port>,
    /// Typical values for its symbols, where it states any.
    pub typical: Sizes,
    /// What the file says of itself: its producer, its description and so on.
    pub metadata: BTreeMap<String, String>,
    /// Whether it draws random numbers, and so wants [`Model::DRAW_SYMBOLS`] left open.
    pub is_random: bool,
    /// The file that it was loaded from.
    pub file: Option<FileVersion>,
    /// The files of its external data, by name.
    pub data_files: BTreeMap<String, FileVersion>,
    pub source: Box<dyn Source>,
}

/// What a model is specialised on.
#[derive(Clone, Debug, Default)]
pub struct Bindings {
    /// The shape of each input that is given. The symbols in them stay open.
    pub shapes: Vec<Shape>,
    /// The positions of the others.
    pub omitted: BTreeSet<usize>,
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
    /// Its inputs are the model's that are given, then values that earlier stages carried.
    pub graph: Graph,
    /// `None` in the last stage, whose outputs are the model's.
    pub probe: Option<Probe>,
}

impl Model {
    /// The symbol that counts a session's runs.
    pub const RUN: &str = "number of the run";
    /// The symbol that stands for the seed of random operators which have none of their own.
    pub const SEED: &str = "seed of the run";
    /// The symbols that random numbers depend on.
    pub const DRAW_SYMBOLS: [&str; 2] = [Self::RUN, Self::SEED];

    /// The first stage that `bindings` have no answer from.
    pub fn specialise(&self, bindings: &Bindings) -> Result<Stage> {
        let mut builder = Builder::new(Extents::new(bindings.typical.clone()), bindings.limits);
        builder.resume_after(bindings.earlier.clone());
        let mut inputs = vec![None; self.inputs.len()];
        let mut shapes = bindings.shapes.iter();
        for position in (0..inputs.len()).filter(|position| !bindings.omitted.contains(position)) {
            let Port { name, dtype, .. } = &self.inputs[position];
            let Some(dtype) = *dtype else { bail!(Invalid, "input {name} has no type") };
            let Some(shape) = shapes.next() else { bail!(Internal, "input {name} has no shape") };
            inputs[position] = Some(builder.input(name, Type::new(dtype, shape))?);
        }

        let outputs = self.source.build(&mut builder, &inputs);
        let (probe, outputs) = if builder.has_ended_stage() {
            builder.stage_outputs().map(|(probe, outputs)| (Some(probe), outputs))?
        } else {
            let names = self.outputs.iter().map(|port| port.name.clone());
            (None, names.zip(outputs?).unique_by(|(name, _)| name.clone()).collect())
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
    fn build(&self, builder: &mut Builder, inputs: &[Option<Value>]) -> Result<Vec<Value>> {
        let Some(inputs) = inputs.iter().copied().collect::<Option<Vec<_>>>() else {
            bail!(Internal, "an input of a graph is omitted")
        };
        let mut symbols = BTreeMap::new();
        for (&(_, own), &given) in self.inputs().iter().zip(&inputs) {
            for (declared, bound) in self.shape(own).iter().zip(builder.shape(given)) {
                symbols.extend(declared.as_symbol().map(|symbol| (symbol.clone(), bound)));
            }
        }
        symbols.extend(Model::DRAW_SYMBOLS.map(|name| (name.into(), builder.draw_symbol(name))));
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
        replay(self, builder, &inputs, &symbols)
    }

    fn binds_names(&self) -> bool {
        true
    }
}

impl From<Graph> for Model {
    fn from(graph: Graph) -> Self {
        let port = |(name, value): &(String, Value)| {
            let Type { dtype, shape } = graph[*value].ty.clone();
            Port {
                name: name.clone(),
                dtype: Some(dtype),
                shape: Some(shape),
                presence: Presence::Required,
            }
        };
        Self {
            inputs: graph.inputs().iter().map(port).collect(),
            outputs: graph.outputs().iter().map(port).collect(),
            typical: graph.extents().symbols().clone(),
            metadata: BTreeMap::new(),
            is_random: graph.extents().symbols().contains_key(Self::RUN),
            file: None,
            data_files: BTreeMap::new(),
            source: Box::new(graph),
        }
    }
}
