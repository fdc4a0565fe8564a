//! Graph breaks: ending a segment of the model where a shape or a branch depends on data.
//!
//! A front end builds its model from the start for every segment. When it asks for something that
//! only a run can tell, the graph so far becomes a segment that computes it: the break's condition.
//! The next build is given the condition's value, and takes the segment's other live values as
//! inputs.

use std::collections::{BTreeMap, BTreeSet};

use graphc_ir::{DType, Dim, Op, Result, Symbol, Tensor, Type, Value, bail, ensure, error};

use crate::excess_precision::boundary_type;
use crate::{Speculation, Tracer};

/// An integer from this magnitude on is no size, but a way to say "to the end".
const LEAST_SENTINEL: u64 = 1 << 40;

/// What the condition of a graph break is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakKind {
    /// A tensor. The next segment is specialised on its elements.
    Contents,
    /// A few i64s. The next segment is specialised on their signs, and their magnitudes are among
    /// its dimensions.
    Integers,
}

/// The end of a segment that is not the last. The segment's first output is the condition, and the
/// others are live values for later segments.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct GraphBreak {
    pub name: String,
    pub kind: BreakKind,
}

impl GraphBreak {
    /// What the next segment is specialised on, and the dimensions that it gains.
    pub fn resolve(&self, condition: Tensor) -> Result<(Tensor, Vec<(Symbol, i64)>)> {
        if self.kind == BreakKind::Contents {
            return Ok((condition, Vec::new()));
        }
        let (mut signs, mut sizes) = (condition.to_integers()?, Vec::new());
        for (position, integer) in signs.iter_mut().enumerate() {
            if integer.unsigned_abs() < LEAST_SENTINEL {
                sizes.push((element_name(&self.name, position), integer.abs()));
                *integer = if *integer < 0 { -1 } else { 1 };
            }
        }
        Ok((Tensor::from_slice(condition.shape(), &signs)?, sizes))
    }
}

pub(crate) fn element_name(name: &str, position: usize) -> Symbol {
    format!("{name}[{position}]").into()
}

/// What the earlier segments of a run have found.
#[derive(Clone, Debug, Default)]
pub struct Earlier {
    /// What each graph break [specialises on](GraphBreak::resolve), by name.
    pub contents: BTreeMap<String, Tensor>,
    /// The dimensions that they gave: constants, or symbols of the same name.
    pub extents: BTreeMap<Symbol, Dim>,
    /// The run-time symbols of those segments, which are plain symbols of this one.
    pub defined: BTreeSet<Symbol>,
    /// The names of the live values that those segments computed.
    pub live_values: BTreeSet<String>,
    /// What they were built on.
    pub speculation: Speculation,
}

#[derive(Debug, Default)]
pub(crate) struct Breaks {
    checkpoints: BTreeMap<String, Value>,
    pending: Option<(GraphBreak, Value)>,
}

impl Tracer {
    /// Lets `value` be passed from one segment to the next, until it is released, and returns what
    /// to use in its place. `name` is unique within the model.
    ///
    /// This only saves time: a value that is not passed on is computed again.
    pub fn checkpoint(&mut self, name: &str, value: Value) -> Result<Value> {
        let name = format!("carried {name}");
        let Type { dtype, shape } = self.graph()[value].ty.clone();
        // Every segment must see what a list of sizes is made of, to give its parts the same names.
        let is_list = self.is_short_list(value) && self.joins_lists(value);
        if is_list || self.is_read_in_context(value) {
            return Ok(value);
        }
        if !self.earlier.live_values.contains(&name) {
            self.breaks.checkpoints.insert(name, value);
        } else if !shape.iter().any(|dim| self.graph().extents().is_run_time(dim)) {
            let input = self.input(&name, Type { dtype: boundary_type(dtype), shape })?;
            return self.cast(input, dtype);
        }
        Ok(value)
    }

    /// Says that nothing will read the checkpoint `name` any more.
    pub fn release(&mut self, name: &str) {
        self.breaks.checkpoints.remove(&format!("carried {name}"));
    }

    /// The value of `count`, an integer of rank 0 that is not negative, as an extent. Unlike
    /// [`count`](Self::count) it needs no guess, since it breaks the graph to learn a hint.
    pub fn data_extent(&mut self, count: Value) -> Result<Dim> {
        let ty = &self.graph()[count].ty;
        ensure!(ty.dtype.is_integer() && ty.rank() == 0, Invalid, "a count is needed, not {ty}");
        let extent = self.integers(count)?.remove(0);
        let is_count = self.extents().at_most(&Dim::ZERO, &extent);
        ensure!(
            is_count,
            Input,
            "the data gives an extent of {}",
            self.graph().extents().hint(&extent)
        );
        Ok(extent)
    }

    pub(crate) fn break_for_contents(&mut self, value: Value) -> Result<Tensor> {
        let name = self.sites.next_name("data");
        self.break_graph(&name, BreakKind::Contents, value)
    }

    pub(crate) fn break_for_integers(&mut self, name: &str, value: Value) -> Result<Vec<Dim>> {
        let value = self.cast(value, DType::I64)?;
        let signs = self.break_graph(name, BreakKind::Integers, value)?.to_integers()?;
        let integer = |(position, sign): (usize, i64)| match sign {
            -1 | 1 => &self.earlier.extents[&element_name(name, position)] * sign,
            sentinel => sentinel.into(),
        };
        Ok(signs.into_iter().enumerate().map(integer).collect())
    }

    /// Breaks the graph with nothing to learn but its run-time symbols, which every segment hands on.
    pub(crate) fn break_for_sizes(&mut self, last: &Symbol) -> Result<()> {
        let nothing = self.scalar(DType::Bool, 0.0)?;
        self.break_graph(last, BreakKind::Contents, nothing).map(drop)
    }

    /// What an earlier segment found at this break, or else the error that ends this one there.
    fn break_graph(&mut self, name: &str, kind: BreakKind, value: Value) -> Result<Tensor> {
        ensure!(self.sites.depth == 0, Unsupported, "a body needs a constant that data gives");
        if let Some(found) = self.earlier.contents.get(name) {
            return Ok(found.clone());
        }
        self.breaks.pending.get_or_insert((GraphBreak { name: name.to_owned(), kind }, value));
        Err(error!(Unsupported, "a shape depends on data"))
    }

    pub(crate) fn has_graph_break(&self) -> bool {
        self.breaks.pending.is_some()
    }

    /// The pending graph break, and the outputs of the segment that it ends.
    pub(crate) fn segment_outputs(&mut self) -> Result<(GraphBreak, Vec<(String, Value)>)> {
        let Some((graph_break, value)) = self.breaks.pending.take() else {
            bail!(Internal, "there is no graph break")
        };
        let computed = self.graph().ancestors(self.graph().binders().chain([value]), |_| false);
        let mut outputs = vec![(graph_break.name.clone(), value)];
        for (name, x) in std::mem::take(&mut self.breaks.checkpoints) {
            let node = &self.graph()[x];
            let source = if let Op::Result(..) = node.op { node.operands[0] } else { x };
            if computed.binary_search(&source).is_ok()
                && !matches!(node.op, Op::Input(..))
                && self.depends_on_data(x)
            {
                outputs.push((name, self.cast(x, boundary_type(self.dtype(x)))?));
            }
        }
        Ok((graph_break, outputs))
    }
}
