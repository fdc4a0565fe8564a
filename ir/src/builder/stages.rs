//! Ending a stage where a shape or a branch depends on data.
//!
//! A front end builds its model from the start for every stage. When it asks for something that
//! only a run can tell, the graph so far becomes a stage that computes the answer. The next build
//! is given that answer, and takes what the stage computed on the way as inputs.

use std::collections::{BTreeMap, BTreeSet};

use super::Builder;
use crate::{DType, Dim, Graph, Op, Result, Tensor, Value, bail, ensure, error};

/// What a stage is run to find out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeKind {
    /// A tensor. The next stage is specialised on its elements.
    Contents,
    /// An i64 of rank 0, which is an extent of the next stage, named as the probe is.
    Extent,
}

/// The first output of a stage that is not the last. Its other outputs are carried on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Probe {
    pub name: String,
    pub kind: ProbeKind,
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
pub(super) struct Stages {
    earlier: Earlier,
    checkpoints: BTreeMap<String, Value>,
    probes: usize,
    pending: Option<(Probe, Value)>,
}

impl Builder {
    pub(crate) fn resume_after(&mut self, earlier: Earlier) {
        self.stages.earlier = earlier;
    }

    /// Offers `value` to be carried from one stage to the next, until it is released, and returns
    /// what to use in its place. `name` is unique within the model.
    ///
    /// This only saves time: what is not carried is computed again.
    pub fn checkpoint(&mut self, name: &str, value: Value) -> Result<Value> {
        let name = format!("carried {name}");
        if self.stages.earlier.carried.contains(&name) {
            return self.input(&name, self.graph[value].ty.clone());
        }
        self.stages.checkpoints.insert(name, value);
        Ok(value)
    }

    /// Says that nothing will read the checkpoint `name` any more.
    pub fn release(&mut self, name: &str) {
        self.stages.checkpoints.remove(&format!("carried {name}"));
    }

    /// The value of `count`, an integer of rank 0 that is not negative, as an extent.
    ///
    /// It may end the stage as [`contents`](Self::contents) does, but the next one can leave the
    /// extent open and so serve every count.
    pub fn data_extent(&mut self, count: Value) -> Result<Dim> {
        let ty = &self.graph[count].ty;
        ensure!(ty.dtype.is_integer() && ty.rank() == 0, Invalid, "a count is needed, not {ty}");
        let count = self.cast(count, DType::I64)?;
        if !self.depends_on_data(count) {
            return Ok(self.integers(count)?.remove(0));
        }
        let name = self.next_probe_name();
        match self.stages.earlier.extents.get(&name) {
            Some(extent) => Ok(extent.clone()),
            None => self.end_stage(Probe { name, kind: ProbeKind::Extent }, count),
        }
    }

    pub(super) fn probe_contents(&mut self, value: Value) -> Result<Tensor> {
        let name = self.next_probe_name();
        match self.stages.earlier.contents.get(&name) {
            Some(contents) => Ok(contents.clone()),
            None => self.end_stage(Probe { name, kind: ProbeKind::Contents }, value),
        }
    }

    fn next_probe_name(&mut self) -> String {
        self.stages.probes += 1;
        format!("data {}", self.stages.probes)
    }

    fn end_stage<T>(&mut self, probe: Probe, value: Value) -> Result<T> {
        self.stages.pending.get_or_insert((probe, value));
        Err(error!(Unsupported, "a shape depends on data"))
    }

    pub(crate) fn has_ended_stage(&self) -> bool {
        self.stages.pending.is_some()
    }

    /// The stage that answers the pending probe.
    pub(crate) fn finish_stage(mut self) -> Result<(Graph, Probe)> {
        let Some((probe, value)) = self.stages.pending.take() else {
            bail!(Internal, "no stage has ended")
        };
        let computed = self.graph.ancestors([value], |_| false);
        let mut outputs = vec![(probe.name.clone(), value)];
        outputs.extend(std::mem::take(&mut self.stages.checkpoints).into_iter().filter(
            |&(_, x)| {
                computed.binary_search(&x).is_ok()
                    && !matches!(self.graph[x].op, Op::Input(..))
                    && self.depends_on_data(x)
            },
        ));
        Ok((self.finish(outputs)?, probe))
    }
}
