//! Models: what a front end makes, before shapes are known.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use graphc_ir::{
    Constant, DType, Extents, FileVersion, Graph, Limits, Result, Shape, Sizes, Type, Value, bail,
};
use itertools::Itertools;

use crate::graph_source::with_equal_extents_merged;
use crate::{Earlier, GraphBreak, Tracer};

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
        let mut tracer = Tracer::new(
            Extents::new(bindings.size_hints.clone()),
            bindings.limits,
            bindings.earlier.clone(),
        );
        let mut inputs = vec![None; self.inputs.len()];
        let mut shapes = bindings.shapes.iter();
        for position in (0..inputs.len()).filter(|position| !bindings.omitted.contains(position)) {
            let Port { name, dtype, .. } = &self.inputs[position];
            let Some(dtype) = *dtype else { bail!(Invalid, "input {name} has no type") };
            let Some(shape) = shapes.next() else { bail!(Internal, "input {name} has no shape") };
            inputs[position] = Some(tracer.input(name, Type::new(dtype, shape))?);
        }

        let outputs = self.source.build(&mut tracer, &inputs);
        let (graph_break, outputs) = if tracer.has_graph_break() {
            tracer.segment_outputs().map(|(graph_break, outputs)| (Some(graph_break), outputs))?
        } else {
            let names = self.outputs.iter().map(|port| port.name.clone());
            (None, names.zip(outputs?).unique_by(|(name, _)| name.clone()).collect())
        };
        let graph = tracer.finish(outputs)?;
        Ok(Segment { graph: with_equal_extents_merged(graph)?, graph_break })
    }
}
