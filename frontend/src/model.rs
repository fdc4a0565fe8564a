//! Models: what a front end makes, before shapes are known.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use graphc_ir::{
    Constant, DType, Extents, FileVersion, Graph, Limits, Result, Shape, Sizes, Type, Value, bail,
};
use itertools::Itertools;

use crate::graph_source::with_equal_extents_merged;
use crate::speculation::MOST_REPAIRS;
use crate::{Earlier, GraphBreak, Speculation, Tracer};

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
    fn build(&self, tracer: &mut Tracer, inputs: &[Option<Value>]) -> Result<Vec<Value>>;

    /// Whether axes of the same name must have the same extent. If not, names are only hints.
    fn binds_names(&self) -> bool;

    /// If `symbol` was made up for an axis without a proper name, what the file has there: nothing,
    /// or a mark such as `?`.
    fn placeholder(&self, _symbol: &str) -> Option<&str> {
        None
    }

    /// The op of each of its nodes, as its format names them.
    fn ops(&self) -> Vec<String>;

    /// Its constants.
    fn weights(&self) -> Vec<&Constant>;
}

/// A model that is not yet specialised.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Model {
    pub inputs: Vec<Port>,
    /// A name that is listed twice is one output of each graph.
    pub outputs: Vec<Port>,
    /// Size hints for its symbols, where it states any.
    pub size_hints: Sizes,
    /// What the file says of itself: its producer, its description and so on.
    pub metadata: BTreeMap<String, String>,
    /// Whether it draws random numbers, and so wants [`Model::DRAW_SYMBOLS`] to stay symbolic.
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
    /// The shape of each input that is given. Their symbols stay symbolic.
    pub shapes: Vec<Shape>,
    /// The positions of the others.
    pub omitted: BTreeSet<usize>,
    /// The size hint of each of those symbols.
    pub size_hints: Sizes,
    /// What earlier segments have found.
    pub earlier: Earlier,
    /// Bounds on the graph.
    pub limits: Limits,
}

/// The part of a model between two graph breaks, specialised.
#[derive(Clone, Debug)]
pub struct Segment {
    /// Its inputs are the model's that are given, then the live values of earlier segments.
    pub graph: Graph,
    /// `None` in the last segment, whose outputs are the model's.
    pub graph_break: Option<GraphBreak>,
    /// What it was built on, and so the later segments must be.
    pub speculation: Speculation,
}

impl Model {
    /// The symbol that counts a session's runs.
    pub const RUN: &str = "number of the run";
    /// The symbol that stands for the seed of random operators which have none of their own.
    pub const SEED: &str = "seed of the run";
    /// The symbols that random numbers depend on.
    pub const DRAW_SYMBOLS: [&str; 2] = [Self::RUN, Self::SEED];

    /// The first segment whose graph break `bindings` do not resolve, or else the last.
    pub fn specialise(&self, bindings: &Bindings) -> Result<Segment> {
        let (mut earlier, mut repairs) = (bindings.earlier.clone(), 0);
        loop {
            let extents = Extents::new(bindings.size_hints.clone());
            let mut tracer = Tracer::new(extents, bindings.limits, earlier);
            let error = match self.trace(&mut tracer, bindings) {
                Ok(outputs) => return finish(tracer, None, outputs),
                Err(_) if tracer.has_graph_break() => {
                    let (graph_break, outputs) = tracer.segment_outputs()?;
                    return finish(tracer, Some(graph_break), outputs);
                }
                Err(error) => error,
            };
            // A guess may be at fault. If no better one is in sight, the run must tell.
            repairs += 1;
            if repairs > MOST_REPAIRS || !tracer.repair(0) {
                let Some(last) = tracer.sites.guessed.pop() else { return Err(error) };
                if !tracer.earlier.speculation.demoted.insert(last) {
                    return Err(error);
                }
            }
            earlier = tracer.earlier;
        }
    }

    fn trace(&self, tracer: &mut Tracer, bindings: &Bindings) -> Result<Vec<(String, Value)>> {
        let mut inputs = vec![None; self.inputs.len()];
        let mut shapes = bindings.shapes.iter();
        for position in (0..inputs.len()).filter(|position| !bindings.omitted.contains(position)) {
            let Port { name, dtype, .. } = &self.inputs[position];
            let Some(dtype) = *dtype else { bail!(Invalid, "input {name} has no type") };
            let Some(shape) = shapes.next() else { bail!(Internal, "input {name} has no shape") };
            inputs[position] = Some(tracer.input(name, Type::new(dtype, shape))?);
        }
        let names = self.outputs.iter().map(|port| port.name.clone());
        let outputs = names.zip(self.source.build(tracer, &inputs)?);
        Ok(outputs.unique_by(|(name, _)| name.clone()).collect())
    }
}

fn finish(
    tracer: Tracer,
    graph_break: Option<GraphBreak>,
    outputs: Vec<(String, Value)>,
) -> Result<Segment> {
    let speculation = tracer.earlier.speculation.clone();
    let graph = with_equal_extents_merged(tracer.finish(outputs)?)?;
    Ok(Segment { graph, graph_break, speculation })
}
