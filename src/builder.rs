//! Building a model from Rust.

use std::sync::atomic::{AtomicU64, Ordering};

use graphc_ir::{
    DType, Dim, Extents, Function, Limits, Norm, NormPart, Op, Reduction, Result, RowFunction,
    Type, ensure,
};

use crate::{Extent, Model, TensorView};

/// What a named extent is taken to be while shapes are checked. Each gets a size of its own.
const FIRST_SIZE_HINT: i64 = 17;

/// A tensor of a graph that is being built.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    builder: u64,
    node: graphc_ir::Value,
}

/// Builds a [`Model`] op by op. Operands broadcast as in NumPy.
///
/// Each method fails if its operands' types or shapes don't suit it. The `.gir` text form, which
/// [`Model::from_gir`] reads, offers every op of the compiler.
#[derive(Debug)]
pub struct Builder {
    id: u64,
    graph: graphc_ir::Builder,
}

macro_rules! elementwise {
    ($($(#[$doc:meta])* $name:ident($($operand:ident),*) = $function:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&mut self, $($operand: Value),*) -> Result<Value> {
            self.apply([$($operand),*], |graph, operands| graph.map(Function::$function, &operands))
        }
    )*};
}

impl Builder {
    /// Starts an empty graph.
    pub fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let graph = graphc_ir::Builder::new(Extents::default(), Limits::default());
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), graph }
    }

    fn node(&self, value: Value) -> Result<graphc_ir::Value> {
        ensure!(value.builder == self.id, Invalid, "a value belongs to another builder");
        Ok(value.node)
    }

    fn apply<const N: usize>(
        &mut self,
        operands: [Value; N],
        build: impl FnOnce(&mut graphc_ir::Builder, [graphc_ir::Value; N]) -> Result<graphc_ir::Value>,
    ) -> Result<Value> {
        operands.iter().try_for_each(|&operand| self.node(operand).map(drop))?;
        Ok(Value {
            builder: self.id,
            node: build(&mut self.graph, operands.map(|operand| operand.node))?,
        })
    }

    fn dims(&mut self, shape: &[Extent]) -> Vec<Dim> {
        let extents = self.graph.extents();
        let dim = |extent: &Extent| match extent {
            Extent::Fixed(size) => Dim::from(*size),
            Extent::Named(name) => extents
                .declare(name.as_str().into(), FIRST_SIZE_HINT + extents.symbols().len() as i64),
        };
        shape.iter().map(dim).collect()
    }

    /// Adds an input.
    pub fn input(&mut self, name: &str, dtype: DType, shape: &[Extent]) -> Result<Value> {
        let shape = self.dims(shape);
        self.apply([], |graph, []| graph.input(name, Type { dtype, shape }))
    }

    /// Adds a copy of `tensor` as a constant.
    pub fn constant(&mut self, tensor: TensorView) -> Result<Value> {
        self.apply([], |graph, []| graph.constant(tensor.copied()?))
    }

    elementwise! {
        /// `a + b`.
        add(a, b) = Add;
        /// `a − b`.
        sub(a, b) = Sub;
        /// `a · b`.
        mul(a, b) = Mul;
        /// `a / b`.
        div(a, b) = Div;
        /// The greater of `a` and `b`, or NaN if either is.
        max(a, b) = Max;
        /// The lesser of `a` and `b`, or NaN if either is.
        min(a, b) = Min;
        /// `eˣ`.
        exp(x) = Exp;
        /// `√x`.
        sqrt(x) = Sqrt;
        /// The hyperbolic tangent.
        tanh(x) = Tanh;
        /// `1 / (1 + e⁻ˣ)`.
        sigmoid(x) = Sigmoid;
        /// The exact GELU, `x · Φ(x)`.
        gelu(x) = Gelu;
        /// `x · sigmoid(x)`.
        silu(x) = Silu;
    }

    /// The greater of `x` and 0.
    pub fn relu(&mut self, x: Value) -> Result<Value> {
        self.apply([x], |graph, [x]| graph.map_with(Function::Max, x, 0.0))
    }

    /// Converts `x`. Floats are rounded towards zero and saturated to become integers.
    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        self.apply([x], |graph, [x]| graph.cast(x, dtype))
    }

    /// NumPy's `matmul`. 8-bit integers give i32, and 16-bit floats give f32.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        self.apply([a, b], |graph, [a, b]| graph.matmul(a, b))
    }

    /// The sum over `axes`, which keep an extent of 1.
    pub fn sum(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        self.apply([x], |graph, [x]| graph.reduce(Reduction::Sum, x, axes))
    }

    /// Softmax over the last axis of an f32 tensor.
    pub fn softmax(&mut self, x: Value) -> Result<Value> {
        self.apply([x], |graph, [x]| graph.add(Op::Row(RowFunction::Softmax), &[x]))
    }

    /// Layer norm over the last axis of an f32 tensor, without weight or bias.
    pub fn layer_norm(&mut self, x: Value, epsilon: f32) -> Result<Value> {
        self.norm(x, true, epsilon)
    }

    /// RMS norm over the last axis of an f32 tensor, without weight.
    pub fn rms_norm(&mut self, x: Value, epsilon: f32) -> Result<Value> {
        self.norm(x, false, epsilon)
    }

    fn norm(&mut self, x: Value, centered: bool, epsilon: f32) -> Result<Value> {
        let norm = Norm { centered, epsilon: epsilon.into(), part: NormPart::Rows };
        self.apply([x], |graph, [x]| graph.add(Op::Norm(norm), &[x]))
    }

    /// The same elements in another shape.
    pub fn reshape(&mut self, x: Value, shape: &[Extent]) -> Result<Value> {
        let shape = self.dims(shape);
        self.apply([x], |graph, [x]| graph.reshape(x, &shape))
    }

    /// `x` with its axis `permutation[i]` as axis `i`.
    pub fn transpose(&mut self, x: Value, permutation: &[usize]) -> Result<Value> {
        self.apply([x], |graph, [x]| graph.transpose(x, permutation))
    }

    /// `parts` joined along an axis.
    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let parts = parts.iter().map(|&part| self.node(part)).collect::<Result<Vec<_>>>()?;
        self.apply([], |graph, []| graph.concat(&parts, axis))
    }

    /// NumPy's `take` with i64 indices. An index out of range makes a run fail.
    pub fn gather(&mut self, x: Value, indices: Value, axis: usize) -> Result<Value> {
        self.apply([x, indices], |graph, operands| graph.add(Op::Gather { axis }, &operands))
    }

    /// Names the outputs, and returns the model.
    pub fn finish(self, outputs: &[(&str, Value)]) -> Result<Model> {
        let named = |&(name, value): &(&str, Value)| Ok((name.to_owned(), self.node(value)?));
        let outputs = outputs.iter().map(named).collect::<Result<Vec<_>>>()?;
        Ok(Model::new(self.graph.finish(outputs)?.into(), Limits::default()))
    }
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}
