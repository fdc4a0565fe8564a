//! The builder that a front end is given.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use graphc_ir::{
    Builder, Constant, DType, Dim, Extents, Function, Graph, Leeway, Limits, Op, Reduction, Result,
    Shape, Span, Type, Value,
};

use crate::excess_precision;
use crate::graph_breaks::{Breaks, Earlier};
use crate::partial_evaluation::Known;
use crate::speculation::Sites;

/// A [`Builder`] that also evaluates shape arithmetic, makes symbols or graph breaks of sizes that
/// depend on data, traces loops and branches, and numbers random draws.
#[derive(Debug)]
pub struct Tracer {
    pub(crate) builder: Builder,
    pub(crate) earlier: Earlier,
    pub(crate) known: HashMap<Value, Known>,
    pub(crate) breaks: Breaks,
    pub(crate) stated_casts: HashSet<Value>,
    pub(crate) sites: Sites,
}

/// Forwards methods to the builder. `DerefMut` would not allow `b.cast(x, b.dtype(y))`.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[doc = concat!("See [`Builder::", stringify!($name), "`].")]
        pub fn $name(&mut self, $($argument: $type),*) -> $result {
            self.builder.$name($($argument),*)
        }
    )*};
}

impl Tracer {
    pub(crate) fn new(extents: Extents, limits: Limits, earlier: Earlier) -> Self {
        let (known, breaks, stated_casts) = Default::default();
        let (builder, sites) = (Builder::new(extents, limits), Sites::new(earlier.defined.clone()));
        Self { builder, earlier, known, breaks, stated_casts, sites }
    }

    /// A tracer of a model that is being declared, whose size hints give way to what its ops need.
    pub fn declaring(limits: Limits) -> Self {
        let mut extents = Extents::default();
        extents.leeway = Leeway::All;
        Self::new(extents, limits, Earlier::default())
    }

    /// Names the outputs of a [declared](Self::declaring) model, and returns its graph as written.
    pub fn declared(mut self, outputs: Vec<(String, Value)>) -> Result<Graph> {
        self.extents().leeway = Leeway::None;
        self.builder.finish(outputs)
    }

    /// What `build` gives. If it fails, it leaves no node and no guard behind.
    pub fn atomically<T>(&mut self, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mark = self.mark();
        build(self).inspect_err(|_| self.rewind(&mark))
    }

    forward! {
        extents() -> &mut Extents;
        set_label(label: Option<Arc<str>>) -> ();
        add(op: Op, operands: &[Value]) -> Result<Value>;
        add_unified(op: Op, operands: &[Value]) -> Result<Value>;
        input(name: &str, ty: Type) -> Result<Value>;
        constant(constant: impl Into<Constant>) -> Result<Value>;
        scalar(dtype: DType, value: f64) -> Result<Value>;
        vector(dims: &[Dim]) -> Result<Value>;
        iota(extent: &Dim, axis: usize, rank: usize) -> Result<Value>;
        extent(dim: &Dim, dtype: DType) -> Result<Value>;
        map(function: Function, operands: &[Value]) -> Result<Value>;
        map_with(function: Function, x: Value, number: f64) -> Result<Value>;
        cast(x: Value, dtype: DType) -> Result<Value>;
        reduce(reduction: Reduction, x: Value, axes: &[usize]) -> Result<Value>;
        mean(x: Value, axes: &[usize]) -> Result<Value>;
        matmul(a: Value, b: Value) -> Result<Value>;
        matmul_with_zeros(a: Value, b: Value, zeros: Option<[Value; 2]>) -> Result<Value>;
        reshape(x: Value, shape: &[Dim]) -> Result<Value>;
        with_rank(x: Value, rank: usize) -> Result<Value>;
        transpose(x: Value, permutation: &[usize]) -> Result<Value>;
        move_axis(x: Value, from: usize, to: usize) -> Result<Value>;
        broadcast_shapes(a: &[Dim], b: &[Dim]) -> Result<Shape>;
        aligned_to(x: Value, shape: &[Dim]) -> Result<Value>;
        broadcast(x: Value, shape: &[Dim]) -> Result<Value>;
        repeat(x: Value, axis: usize, times: Dim) -> Result<Value>;
        slice(x: Value, spans: Vec<Span>) -> Result<Value>;
        slice_axis(x: Value, axis: usize, span: Span) -> Result<Value>;
        pad(x: Value, widths: Vec<(Dim, Dim)>, fill: Value) -> Result<Value>;
        concat(parts: &[Value], axis: usize) -> Result<Value>;
    }

    /// A [cast](Self::cast) that the model itself states. Two in a row round even to 16 bits,
    /// which other values do only as outputs.
    pub fn stated_cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        let cast = self.cast(x, dtype)?;
        self.stated_casts.extend((cast != x).then_some(cast));
        Ok(cast)
    }

    /// Whether it takes the reader of `value` to tell if that is rounded to 16 bits. Each segment
    /// and body then has its own copy.
    pub(crate) fn is_read_in_context(&self, value: Value) -> bool {
        let node = &self.graph()[value];
        node.ty.dtype.is_half() && (node.op.is_view() || self.stated_casts.contains(&value))
    }

    /// The value of one of [`Model::DRAW_SYMBOLS`](crate::Model::DRAW_SYMBOLS), or 0 if nobody
    /// sets it.
    pub fn draw_symbol(&self, symbol: &str) -> Dim {
        let is_set = self.graph().extents().symbols().contains_key(symbol);
        if is_set { Dim::symbol(symbol) } else { Dim::ZERO }
    }

    /// A number for a random node that no earlier one has. It is the same in every segment.
    pub fn next_draw(&mut self) -> i64 {
        self.sites.draws += 1;
        self.sites.draws
    }

    pub(crate) fn into_builder(self) -> Builder {
        self.builder
    }

    /// Names the outputs, and returns the graph with its 16-bit arithmetic widened.
    pub(crate) fn finish(
        self,
        outputs: impl IntoIterator<Item = (String, Value)>,
    ) -> Result<Graph> {
        excess_precision::widen(self.builder.finish(outputs)?, &self.stated_casts)
    }
}

impl std::ops::Deref for Tracer {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}
