//! Graph breaks: ending a segment of the model where a shape or a branch depends on data.
//!
//! A front end builds its model from the start for every segment. When it asks for something that
//! only a run can tell, the graph so far becomes a segment that computes it: the break's condition.
//! The next build is given the condition's value, and takes the segment's other live values as
//! inputs.

use std::collections::{BTreeMap, BTreeSet};

use graphc_ir::{DType, Dim, Op, Result, Tensor, Type, Value, bail, ensure, error};

use crate::Tracer;

/// What the condition of a graph break is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakKind {
    /// A tensor. The next segment is specialised on its elements.
    Contents,
    /// An i64 of rank 0, which is a dimension of the next segment and has the break's name.
    Extent,
}

/// The end of a segment that is not the last. The segment's first output is the condition, and the
/// others are live values for later segments.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct GraphBreak {
    pub name: String,
    pub kind: BreakKind,
}

/// What the earlier segments of a run have found.
#[derive(Clone, Debug, Default)]
pub struct Earlier {
    /// The conditions that are tensors, by name.
    pub contents: BTreeMap<String, Tensor>,
    /// The conditions that are dimensions: constants, or symbols of the same name.
    pub extents: BTreeMap<String, Dim>,
    /// The names of the live values that those segments computed.
    pub live_values: BTreeSet<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Breaks {
    earlier: Earlier,
    checkpoints: BTreeMap<String, Value>,
    count: usize,
    pending: Option<(GraphBreak, Value)>,
}

impl Breaks {
    pub fn after(earlier: Earlier) -> Self {
        Self { earlier, ..Self::default() }
    }
}

impl Tracer {
    /// Lets `value` be passed from one segment to the next, until it is released, and returns what
    /// to use in its place. `name` is unique within the model.
    ///
    /// This only saves time: a value that is not passed on is computed again.
    pub fn checkpoint(&mut self, name: &str, value: Value) -> Result<Value> {
        let (name, node) = (format!("carried {name}"), &self.graph()[value]);
        let Type { dtype, shape } = node.ty.clone();
        // Whether a stated cast rounds depends on who reads it, so each segment has its own.
        if dtype.is_half() && (node.op.is_view() || self.stated_casts.contains(&value)) {
            return Ok(value);
        }
        if self.breaks.earlier.live_values.contains(&name) {
            let input = self.input(&name, Type { dtype: boundary_type(dtype), shape })?;
            return self.cast(input, dtype);
        }
        self.breaks.checkpoints.insert(name, value);
        Ok(value)
    }

    /// Says that nothing will read the checkpoint `name` any more.
    pub fn release(&mut self, name: &str) {
        self.breaks.checkpoints.remove(&format!("carried {name}"));
    }

    /// The value of `count`, an integer of rank 0 that is not negative, as an extent.
    ///
    /// It may break the graph as [`contents`](Self::contents) does, but the next segment can keep
    /// the dimension symbolic and so serve every count.
    pub fn data_extent(&mut self, count: Value) -> Result<Dim> {
        let ty = &self.graph()[count].ty;
        ensure!(ty.dtype.is_integer() && ty.rank() == 0, Invalid, "a count is needed, not {ty}");
        let count = self.cast(count, DType::I64)?;
        if !self.depends_on_data(count) {
            return Ok(self.integers(count)?.remove(0));
        }
        let name = self.next_break_name();
        match self.breaks.earlier.extents.get(&name) {
            Some(extent) => Ok(extent.clone()),
            None => self.break_graph(GraphBreak { name, kind: BreakKind::Extent }, count),
        }
    }

    pub(crate) fn break_for_contents(&mut self, value: Value) -> Result<Tensor> {
        let name = self.next_break_name();
        match self.breaks.earlier.contents.get(&name) {
            Some(contents) => Ok(contents.clone()),
            None => self.break_graph(GraphBreak { name, kind: BreakKind::Contents }, value),
        }
    }

    fn next_break_name(&mut self) -> String {
        self.breaks.count += 1;
        format!("data {}", self.breaks.count)
    }

    fn break_graph<T>(&mut self, graph_break: GraphBreak, value: Value) -> Result<T> {
        self.breaks.pending.get_or_insert((graph_break, value));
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
        let computed = self.graph().ancestors([value], |_| false);
        let mut outputs = vec![(graph_break.name.clone(), value)];
        for (name, x) in std::mem::take(&mut self.breaks.checkpoints) {
            if computed.binary_search(&x).is_ok()
                && !matches!(self.graph()[x].op, Op::Input(..))
                && self.depends_on_data(x)
            {
                outputs.push((name, self.cast(x, boundary_type(self.dtype(x)))?));
            }
        }
        Ok((graph_break, outputs))
    }
}

/// A value keeps its excess precision from one segment to the next.
fn boundary_type(dtype: DType) -> DType {
    if dtype.is_half() { DType::F32 } else { dtype }
}
