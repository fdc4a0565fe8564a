//! Ending a stage where a shape or a branch depends on data.
//!
//! A front end builds its model from the start for every stage. When it asks for something that
//! only a run can tell, the graph so far becomes a stage that computes the answer. The next build
//! is given that answer, and takes what the stage computed on the way as inputs.

use std::collections::{BTreeMap, BTreeSet};

use graphc_ir::{DType, Dim, Op, Result, Tensor, Type, Value, bail, ensure, error};

use crate::Tracer;

/// What a stage is run to find out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakKind {
    /// A tensor. The next stage is specialised on its elements.
    Contents,
    /// An i64 of rank 0, which is an extent of the next stage, named as the probe is.
    Extent,
}

/// The first output of a stage that is not the last. Its other outputs are carried on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct GraphBreak {
    pub name: String,
    pub kind: BreakKind,
}

/// What the earlier stages of a run have found.
#[derive(Clone, Debug, Default)]
pub struct Earlier {
    /// The answers to their probes of contents, by name.
    pub contents: BTreeMap<String, Tensor>,
    /// The answers to their probes of extents: constants, or symbols of the same name.
    pub extents: BTreeMap<String, Dim>,
    /// The names of the values that they computed.
    pub carried: BTreeSet<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Breaks {
    earlier: Earlier,
    checkpoints: BTreeMap<String, Value>,
    probes: usize,
    pending: Option<(GraphBreak, Value)>,
}

impl Breaks {
    pub fn after(earlier: Earlier) -> Self {
        Self { earlier, ..Self::default() }
    }
}

impl Tracer {
    /// Offers `value` to be carried from one stage to the next, until it is released, and returns
    /// what to use in its place. `name` is unique within the model.
    ///
    /// This only saves time: what is not carried is computed again.
    pub fn checkpoint(&mut self, name: &str, value: Value) -> Result<Value> {
        let (name, node) = (format!("carried {name}"), &self.graph()[value]);
        let Type { dtype, shape } = node.ty.clone();
        // Whether a stated cast rounds depends on who reads it, so each stage has its own.
        if dtype.is_half() && (node.op.is_view() || self.stated_casts.contains(&value)) {
            return Ok(value);
        }
        if self.breaks.earlier.carried.contains(&name) {
            let carried = self.input(&name, Type { dtype: carried_type(dtype), shape })?;
            return self.cast(carried, dtype);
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
    /// It may end the stage as [`contents`](Self::contents) does, but the next one can leave the
    /// extent open and so serve every count.
    pub fn data_extent(&mut self, count: Value) -> Result<Dim> {
        let ty = &self.graph()[count].ty;
        ensure!(ty.dtype.is_integer() && ty.rank() == 0, Invalid, "a count is needed, not {ty}");
        let count = self.cast(count, DType::I64)?;
        if !self.depends_on_data(count) {
            return Ok(self.integers(count)?.remove(0));
        }
        let name = self.next_probe_name();
        match self.breaks.earlier.extents.get(&name) {
            Some(extent) => Ok(extent.clone()),
            None => self.end_stage(GraphBreak { name, kind: BreakKind::Extent }, count),
        }
    }

    pub(crate) fn probe_contents(&mut self, value: Value) -> Result<Tensor> {
        let name = self.next_probe_name();
        match self.breaks.earlier.contents.get(&name) {
            Some(contents) => Ok(contents.clone()),
            None => self.end_stage(GraphBreak { name, kind: BreakKind::Contents }, value),
        }
    }

    fn next_probe_name(&mut self) -> String {
        self.breaks.probes += 1;
        format!("data {}", self.breaks.probes)
    }

    fn end_stage<T>(&mut self, graph_break: GraphBreak, value: Value) -> Result<T> {
        self.breaks.pending.get_or_insert((graph_break, value));
        Err(error!(Unsupported, "a shape depends on data"))
    }

    pub(crate) fn has_ended_stage(&self) -> bool {
        self.breaks.pending.is_some()
    }

    /// The pending probe, and the outputs of the stage that answers it.
    pub(crate) fn stage_outputs(&mut self) -> Result<(GraphBreak, Vec<(String, Value)>)> {
        let Some((graph_break, value)) = self.breaks.pending.take() else {
            bail!(Internal, "no stage has ended")
        };
        let computed = self.graph().ancestors([value], |_| false);
        let mut outputs = vec![(graph_break.name.clone(), value)];
        for (name, x) in std::mem::take(&mut self.breaks.checkpoints) {
            if computed.binary_search(&x).is_ok()
                && !matches!(self.graph()[x].op, Op::Input(..))
                && self.depends_on_data(x)
            {
                outputs.push((name, self.cast(x, carried_type(self.dtype(x)))?));
            }
        }
        Ok((graph_break, outputs))
    }
}

/// A value keeps its excess precision from one stage to the next.
fn carried_type(dtype: DType) -> DType {
    if dtype.is_half() { DType::F32 } else { dtype }
}
