//! What every pass is given, and the report that it adds to.

use std::collections::BTreeSet;
use std::sync::Arc;

use graphc_heuristics::{Advisor, Decision, Question};
use graphc_ir::Node;
use graphc_plan::machine::Target;

/// The arithmetic of float matmuls and convs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// As the model says.
    #[default]
    Full,
    /// Operands are rounded to bf16 where the CPU has bf16 dot products. Accumulators stay f32.
    Bf16,
}

/// A scheme that turns a model's weight matmuls into integer ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// Symmetric int8, with a scale per row of activations and per column of weights.
    W8A8,
    /// For weights that are quantised already: int8 activations, with a scale for each 32.
    A8,
}

/// How a state holds the keys and values that attention reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvCache {
    /// As the model computes them.
    #[default]
    Exact,
    /// Rounded to f16. A run fails if one is beyond its range.
    F16,
}

/// What the user asked of the compiler.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Settings {
    pub target: Target,
    pub threads: usize,
    pub precision: Precision,
    pub quantization: Option<Quantization>,
    pub kv_cache: KvCache,
    /// Whether the user has said which rows are read, so that a dynamic quantisation takes its
    /// range over those that are computed.
    pub skips_rows: bool,
    /// The names of the passes that are switched off.
    pub disabled: BTreeSet<String>,
    pub advisor: Advisor,
}

impl Settings {
    /// The defaults for one thread of `target`.
    pub fn new(target: Target) -> Self {
        Self {
            target,
            threads: 1,
            precision: Precision::Full,
            quantization: None,
            kv_cache: KvCache::Exact,
            skips_rows: false,
            disabled: BTreeSet::new(),
            advisor: Advisor::default(),
        }
    }

    /// Whether the user has given up some accuracy.
    pub fn is_lossy(&self) -> bool {
        self.quantization.is_some()
            || self.precision != Precision::Full
            || self.kv_cache != KvCache::Exact
    }

    /// Whether the pass of this name is switched on.
    pub fn runs(&self, pass: &str) -> bool {
        !self.disabled.contains(pass)
    }
}

/// One entry of the report. Its `label` is that of the node concerned.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Note {
    /// A heuristic made a choice.
    Chose { label: Option<Arc<str>>, decision: Decision },
    /// This many matmuls, convs and attentions compute only these `rows`.
    Skipped { label: Option<Arc<str>>, gemms: usize, rows: String },
    /// A fusion or a faster kernel was in sight, and could not be had.
    Refused { label: Option<Arc<str>>, what: String, why: String },
}

/// The state of one compilation.
#[allow(missing_docs)]
pub struct Context<'a> {
    pub settings: &'a Settings,
    pub notes: Vec<Note>,
    /// Pairs the position of an input with that of the output which will be its next value.
    pub state: Vec<(usize, usize)>,
    /// Whether `kv-cache` has put the caches of that state in pages.
    pub(crate) has_pages: bool,
    /// Whether the graph is a body whose results may reach a comparison.
    pub(crate) are_outputs_compared: bool,
    /// Whether it is the body of a loop or a branch.
    pub is_in_body: bool,
}

impl<'a> Context<'a> {
    /// A context with an empty report.
    pub fn new(settings: &'a Settings) -> Self {
        Self {
            settings,
            notes: Vec::new(),
            state: Vec::new(),
            has_pages: false,
            are_outputs_compared: false,
            is_in_body: false,
        }
    }

    /// Has a question about the node of this label answered, and returns the chosen candidate's position.
    pub fn ask(&mut self, label: &Option<Arc<str>>, question: Question) -> usize {
        if question.candidates().count() == 1 {
            return 0;
        }
        let decision = self.settings.advisor.decide(question);
        let index = decision.index;
        self.notes.push(Note::Chose { label: label.clone(), decision });
        index
    }

    /// Records that from `node` on, this many GEMMs compute only these `rows`.
    pub(crate) fn skip(&mut self, node: &Node, gemms: usize, rows: String) {
        self.notes.push(Note::Skipped { label: node.label.clone(), gemms, rows });
    }

    /// Records that `what` could not be done at `node`.
    pub fn refuse(&mut self, node: &Node, what: impl Into<String>, why: impl Into<String>) {
        let label = node.label.clone();
        self.notes.push(Note::Refused { label, what: what.into(), why: why.into() });
    }
}
