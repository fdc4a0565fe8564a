//! Building a model from Rust.

mod arithmetic;
mod attention;
mod control;
mod movement;
mod quantization;
mod window;

use std::sync::atomic::{AtomicU64, Ordering};

use graphc_frontend::Tracer;
use graphc_ir::{self as ir, Constant, DType, Dim, Limits, Op, Origin, Result, Type, ensure};
use itertools::Itertools;

pub use self::quantization::Quantized;
pub use self::window::Window;
use crate::{Extent, Model, TensorView, Weight};

/// What a named extent is first taken to be while shapes are checked. Each gets a size of its own.
const FIRST_SIZE_HINT: i64 = 17;

/// A tensor of a graph that is being built.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    scope: u64,
    node: ir::Value,
}

/// Builds a [`Model`] op by op.
///
/// Operands broadcast as in NumPy, along axes whose extent is a fixed 1. Where two named extents
/// meet, as in `[n, 4] + [m, 4]`, or a slice or a window must fit in one, each run is checked for it.
///
/// A method fails if no sizes could make its operands suit it, with an error that names the op and
/// the shapes, and then leaves the graph as it was. The `.gir` text form, which
/// [`Model::from_gir`] reads, offers every op of the compiler.
#[derive(Debug)]
pub struct Builder {
    /// The graph's own, and one for each body that it is in.
    scopes: Vec<u64>,
    graph: Tracer,
}

fn new_scope() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The polynomial of an extent, whose names are declared if they are new.
fn dim(graph: &mut Tracer, extent: impl Into<Extent>) -> Dim {
    let (dim, extents) = (extent.into().dim(), graph.extents());
    for symbol in dim.symbols() {
        extents.declare(symbol, FIRST_SIZE_HINT + extents.symbols().len() as i64);
    }
    dim
}

fn dims(graph: &mut Tracer, shape: &[Extent]) -> Vec<Dim> {
    shape.iter().map(|extent| dim(graph, extent)).collect()
}

impl Builder {
    /// Starts an empty graph.
    pub fn new() -> Self {
        Self::with_limits(Limits::default())
    }

    /// As [`new`](Self::new), under other limits, which also hold for the model's sessions.
    pub fn with_limits(limits: Limits) -> Self {
        Self { scopes: vec![new_scope()], graph: Tracer::declaring(limits) }
    }

    fn node(&self, value: Value) -> Result<ir::Value> {
        let is_in_scope = self.scopes.contains(&value.scope);
        ensure!(is_in_scope, Invalid, "a value belongs to another builder, or to a finished body");
        Ok(value.node)
    }

    fn nodes(&self, values: &[Value]) -> Result<Vec<ir::Value>> {
        values.iter().map(|&value| self.node(value)).collect()
    }

    fn value(&self, node: ir::Value) -> Value {
        Value { scope: self.scopes[self.scopes.len() - 1], node }
    }

    /// Builds the method `op` whole or not at all, and names it and its operands in an error.
    fn attempt<T>(
        &mut self,
        op: &str,
        operands: &[Value],
        build: impl FnOnce(&mut Tracer, &[ir::Value]) -> Result<T>,
    ) -> Result<T> {
        let operands = self.nodes(operands).map_err(|error| error.within(op))?;
        self.graph.atomically(|graph| build(graph, &operands)).map_err(|error| {
            let types = operands.iter().map(|&operand| &self.graph.graph()[operand].ty);
            let call = format!("{op}({})", { types }.join(", "));
            let error =
                if error.to_string().starts_with(&call) { error } else { error.within(call) };
            self.graph.label().iter().fold(error, ir::Error::within)
        })
    }

    fn apply<const N: usize>(
        &mut self,
        op: &str,
        operands: [Value; N],
        build: impl FnOnce(&mut Tracer, [ir::Value; N]) -> Result<ir::Value>,
    ) -> Result<Value> {
        let node =
            self.attempt(op, &operands, |graph, _| build(graph, operands.map(|x| x.node)))?;
        Ok(self.value(node))
    }

    /// Names the ops that are added from now on, in errors, profiles and `explain`.
    pub fn label(&mut self, label: &str) {
        self.graph.set_label((!label.is_empty()).then(|| label.into()));
    }

    /// The type of the elements of `x`.
    pub fn dtype(&self, x: Value) -> Result<DType> {
        Ok(self.graph.dtype(self.node(x)?))
    }

    /// The extent of each axis of `x`.
    pub fn shape(&self, x: Value) -> Result<Vec<Extent>> {
        Ok(self.graph.shape(self.node(x)?).into_iter().map(Extent::of).collect())
    }

    /// Adds an input.
    pub fn input(&mut self, name: &str, dtype: DType, shape: &[Extent]) -> Result<Value> {
        ensure!(self.scopes.len() == 1, Invalid, "the input {name:?} is added inside a body");
        self.apply("input", [], |graph, []| {
            let shape = dims(graph, shape);
            graph.input(name, Type { dtype, shape })
        })
    }

    /// Adds a copy of `tensor` as a constant.
    pub fn constant(&mut self, tensor: TensorView) -> Result<Value> {
        self.apply("constant", [], |graph, []| graph.constant(tensor.copied()?))
    }

    /// Adds a constant without a copy. A large one in a file is read only when it is packed.
    pub fn weight(&mut self, Weight(weight): &Weight) -> Result<Value> {
        // Passes look into a small constant only if it is in memory.
        let is_read_now =
            weight.bytes() <= Constant::SMALL && matches!(weight.origin(), Origin::File { .. });
        self.apply("weight", [], |graph, []| match is_read_now {
            true => graph.constant(weight.load()?),
            false => graph.constant(weight.clone()),
        })
    }

    /// Adds a constant without axes: `number`, [cast](Self::cast) to `dtype`.
    pub fn scalar(&mut self, dtype: DType, number: f64) -> Result<Value> {
        self.apply("scalar", [], |graph, []| graph.scalar(dtype, number))
    }

    /// The size of an extent in each run, as an i64 without axes.
    pub fn size(&mut self, extent: impl Into<Extent>) -> Result<Value> {
        self.apply("size", [], |graph, []| {
            let dim = dim(graph, extent);
            graph.extent(&dim, DType::I64)
        })
    }

    /// `0, 1, 2, ..` as an i64 vector.
    pub fn iota(&mut self, length: impl Into<Extent>) -> Result<Value> {
        self.apply("iota", [], |graph, []| {
            let length = dim(graph, length);
            graph.add(Op::Iota(length), &[])
        })
    }

    /// Names the outputs, and returns the model.
    pub fn finish(self, outputs: &[(&str, Value)]) -> Result<Model> {
        let limits = *self.graph.graph().limits();
        Ok(Model::new(self.declared(outputs)?, limits))
    }

    pub(crate) fn declared(
        self,
        outputs: &[(impl AsRef<str>, Value)],
    ) -> Result<graphc_frontend::Model> {
        ensure!(self.scopes.len() == 1, Invalid, "a model is finished inside a body");
        let named =
            outputs.iter().map(|(name, value)| Ok((name.as_ref().to_owned(), self.node(*value)?)));
        let named = named.collect::<Result<_>>()?;
        Ok(self.graph.declared(named)?.into())
    }
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}
