//! Building graphs.

mod arithmetic;
mod indexing;
mod movement;
mod unify;

use std::sync::Arc;

use crate::{
    Constant, Control, DType, Dim, Extents, Graph, Limits, Node, Op, Replacements, Result, Shape,
    Tensor, Type, Value,
};

/// Appends nodes to a graph.
///
/// [`add`](Self::add) takes an op just as it is. The other methods follow NumPy's broadcasting,
/// settle questions about symbolic dimensions under guards, and leave out ops that change nothing.
#[derive(Debug)]
pub struct Builder {
    pub(crate) graph: Graph,
    label: Option<Arc<str>>,
}

impl Builder {
    /// A builder of an empty graph.
    pub fn new(extents: Extents, limits: Limits) -> Self {
        let mut graph = Graph::default();
        (graph.extents, graph.limits) = (extents, limits);
        Self { graph, label: None }
    }

    /// A builder that goes on with the nodes of `graph`, which is to get other outputs.
    pub fn resume(mut graph: Graph) -> Self {
        graph.forget_outputs();
        Self { graph, label: None }
    }

    /// The graph so far.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The symbolic dimensions, to ask questions of.
    pub fn extents(&mut self) -> &mut Extents {
        &mut self.graph.extents
    }

    /// Labels the nodes that are added from now on.
    pub fn set_label(&mut self, label: Option<Arc<str>>) {
        self.label = label;
    }

    /// The element type of `value`.
    pub fn dtype(&self, value: Value) -> DType {
        self.graph[value].ty.dtype
    }

    /// The shape of `value`.
    pub fn shape(&self, value: Value) -> Shape {
        self.graph.shape(value).to_vec()
    }

    /// The number of axes of `value`.
    pub fn rank(&self, value: Value) -> usize {
        self.graph[value].ty.rank()
    }

    /// Adds a node, if its operands suit it.
    pub fn add(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        self.graph.push(op, operands, self.label.clone())
    }

    /// Within a [rebuild](Graph::rebuild) of `graph`, adds its node `value` as it is, on what the
    /// operands became. They have kept their types, so this need not check them again.
    pub fn copy(&mut self, graph: &Graph, value: Value, replaced: &Replacements) -> Result<Value> {
        let Node { op, operands, ty, .. } = &graph[value];
        self.graph.push_typed(op.clone(), replaced.of(operands), ty.clone(), self.label.clone())
    }

    /// Adds a loop or a branch, and returns its results.
    pub fn control(&mut self, control: Control, operands: &[Value]) -> Result<Vec<Value>> {
        let types = control.results.clone();
        let node = self.add(Op::Control(Box::new(control)), operands)?;
        types
            .into_iter()
            .enumerate()
            .map(|(at, ty)| self.add(Op::Result(at, ty), &[node]))
            .collect()
    }

    /// Goes back to when the graph had `len` nodes and these `extents`.
    pub fn rewind(&mut self, len: usize, extents: Extents) {
        self.graph.truncate(len);
        self.graph.extents = extents;
    }

    /// The label of the nodes that are being added.
    pub fn label(&self) -> &Option<Arc<str>> {
        &self.label
    }

    /// Adds the next input.
    pub fn input(&mut self, name: &str, ty: Type) -> Result<Value> {
        let value = self.graph.push(Op::Input(self.graph.inputs.len(), ty), &[], None)?;
        self.graph.inputs.push((name.to_owned(), value));
        Ok(value)
    }

    /// Adds a constant.
    pub fn constant(&mut self, constant: impl Into<Constant>) -> Result<Value> {
        self.add(Op::Constant(constant.into()), &[])
    }

    /// Adds a constant of rank 0: `value`, cast to `dtype`. The cast is left to do if it
    /// rounds to 16 bits, so that the value can keep its excess precision.
    pub fn scalar(&mut self, dtype: DType, value: f64) -> Result<Value> {
        let rounded = Tensor::from_floats(dtype, &[], [value])?;
        if dtype.is_half() && rounded.to_floats()? != [value] {
            let wide = self.scalar(DType::F32, value)?;
            return self.cast(wide, dtype);
        }
        self.constant(rounded)
    }

    /// Adds an i64 vector of extents.
    pub fn vector(&mut self, dims: &[Dim]) -> Result<Value> {
        match dims.iter().map(Dim::as_constant).collect::<Option<Vec<_>>>() {
            Some(integers) => self.constant(Tensor::from_slice(&[dims.len()], &integers)?),
            None => self.add(Op::Extents(dims.to_vec()), &[]),
        }
    }

    /// Adds an extent as a value of rank 0.
    pub fn extent(&mut self, dim: &Dim, dtype: DType) -> Result<Value> {
        match dim.as_constant() {
            Some(constant) if dtype.is_half() => return self.scalar(dtype, constant as f64),
            Some(constant) => return self.constant(Tensor::from_integers(dtype, &[], [constant])?),
            None => {}
        }
        let vector = self.vector(std::slice::from_ref(dim))?;
        let scalar = self.reshape(vector, &[])?;
        self.cast(scalar, dtype)
    }

    /// Names the outputs, and returns the graph.
    pub fn finish(mut self, outputs: impl IntoIterator<Item = (String, Value)>) -> Result<Graph> {
        self.graph.set_outputs(outputs.into_iter().collect())?;
        Ok(self.graph)
    }
}
