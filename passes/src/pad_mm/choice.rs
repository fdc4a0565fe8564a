//! The ways in which one matmul can be padded, and the question that picks one.

use std::collections::HashMap;

use graphc_heuristics::tuning::memory::CACHE_WAY;
use graphc_heuristics::{Question, Topic};
use graphc_ir::{DType, Dim, Graph, Op, Result, Value};
use graphc_plan::machine::{CACHE_LINE, Microkernel};

use super::has_neutral;
use crate::layout::aligned_stride;
use crate::{Context, GemmSelector};

/// How a matmul is padded. A symbolic dimension never is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Padding {
    /// What is added to M, K and N.
    pub rows: usize,
    pub k: usize,
    pub columns: usize,
    /// The new row strides, in elements.
    pub operand_strides: [Option<usize>; 2],
    pub result_stride: Option<usize>,
}

/// A matmul that a microkernel will compute.
pub(super) struct Matmul<'a> {
    graph: &'a Graph,
    value: Value,
    microkernel: Microkernel,
    /// The elementwise ops that follow it, each the sole user of the one before.
    pub epilogue: Vec<Value>,
    /// The row stride of the activations, if the padding of an earlier matmul has set it.
    given_stride: Option<usize>,
}

impl<'a> Matmul<'a> {
    pub fn find(
        graph: &'a Graph,
        value: Value,
        strides: &HashMap<Value, usize>,
        formats: &GemmSelector,
    ) -> Result<Option<Self>> {
        let node = &graph[value];
        if node.op != Op::MatMul || node.operands.iter().any(|&x| graph[x].ty.elements() == 0) {
            return Ok(None);
        }
        // Words come only from Winograd's transform, in a layout of its own.
        let format =
            formats.select(value)?.filter(|_| graph[node.operands[0]].ty.dtype != DType::I16);
        let Some(microkernel) = format.map(|format| format.microkernel()) else { return Ok(None) };

        let next = |&x: &Value| {
            let is_elementwise = |&user: &Value| {
                matches!(graph[user].op, Op::Map(..)) && graph.shape(user) == graph.shape(value)
            };
            graph.sole_user(x).filter(is_elementwise)
        };
        let epilogue = std::iter::successors(next(&value), next).collect();
        let given_stride = strides.get(&node.operands[0]).copied();
        Ok(Some(Self { graph, value, microkernel, epilogue, given_stride }))
    }

    fn operand(&self, side: usize) -> Value {
        self.graph[self.value].operands[side]
    }

    fn result(&self) -> Value {
        self.epilogue.last().copied().unwrap_or(self.value)
    }

    /// M, K and N.
    fn extents(&self) -> [&'a Dim; 3] {
        let ([.., m, k], [.., n]) =
            (self.graph.shape(self.operand(0)), self.graph.shape(self.value))
        else {
            unreachable!("matrices have two axes")
        };
        [m, k, n]
    }

    /// A better stride for the rows of `x` once they are `extra` longer, if there is one.
    fn stride(&self, x: Value, extra: usize) -> Option<usize> {
        let ty = &self.graph[x].ty;
        let (width, rows) = ty.shape.split_last()?;
        let (width, line) = (width.as_usize()?, CACHE_LINE / ty.dtype.size());
        let mut stride = (width + extra).next_multiple_of(line);
        if (stride * ty.dtype.size()).is_multiple_of(CACHE_WAY) {
            stride += line;
        }
        (stride != width && rows.iter().any(|extent| *extent != 1)).then_some(stride)
    }

    /// Sets the strides that suit the padded extents.
    fn with_strides(&self, mut padding: Padding, of_operands: bool, of_result: bool) -> Padding {
        let (x, w) = (self.operand(0), self.operand(1));
        // A conversion makes dense rows of its own, and constant weights are packed beforehand.
        let is_read_in_place = self.graph[x].ty.dtype == self.microkernel.activations;
        if of_operands && is_read_in_place && self.given_stride.is_none() {
            padding.operand_strides[0] = self.stride(x, padding.k);
        }
        if of_operands && !self.graph[w].is_constant {
            padding.operand_strides[1] = self.stride(w, padding.columns);
        }
        if of_result {
            padding.result_stride = self.stride(self.result(), padding.columns);
        }
        padding
    }

    fn candidates(&self) -> Vec<(&'static str, Padding)> {
        let [m, k, n] = self.extents();
        let missing = |extent: &Dim, multiple: usize| {
            extent.as_usize().map_or(0, |extent| extent.next_multiple_of(multiple) - extent)
        };
        let operands = &self.graph[self.value].operands;
        let mut aligned = Padding { rows: missing(m, self.microkernel.mr), ..Padding::default() };
        aligned.columns = missing(n, self.microkernel.packing.lanes);
        if (0..2).any(|side| has_neutral(self.graph, operands, side)) {
            aligned.k = missing(k, CACHE_LINE / self.microkernel.activations.size());
        }
        let none = Padding::default();
        let padded = [
            ("pad", self.with_strides(aligned, true, true)),
            ("pad-input", self.with_strides(none, true, false)),
            (
                "pad-output",
                self.with_strides(Padding { columns: aligned.columns, ..none }, false, true),
            ),
        ];
        let padded = padded.into_iter().filter(|&(_, padding)| padding != none);
        [("none", none)].into_iter().chain(padded).collect()
    }

    /// Whether `x` has a layout that its producer can't change.
    fn is_fixed(&self, x: Value) -> bool {
        let op = &self.graph[x].op;
        matches!(op, Op::Input(..)) || op.is_view() || self.is_wanted_elsewhere(x)
    }

    /// Whether an operand would have to be copied into its padding.
    fn copies_input(&self) -> bool {
        (0..2)
            .map(|side| self.operand(side))
            .any(|x| !self.graph[x].is_constant && self.is_fixed(x))
    }

    /// Whether the result would have to be copied out of its padding, or a residual into one.
    fn copies_output(&self) -> bool {
        let graph = self.graph;
        let is_residual = |&x: &Value| {
            graph.shape(x) == graph.shape(self.value)
                && x != self.value
                && self.epilogue.binary_search(&x).is_err()
        };
        self.is_wanted_elsewhere(self.result())
            || self.epilogue.iter().flat_map(|&x| &graph[x].operands).any(is_residual)
    }

    /// Whether `x` is needed in a layout of someone else's choosing.
    fn is_wanted_elsewhere(&self, x: Value) -> bool {
        let has_layout =
            |user| matches!(self.graph[user].op, Op::Reshape(_) | Op::Concat { .. } | Op::Pad(_));
        self.graph.is_output(x) || self.graph.users(x).any(has_layout)
    }

    fn features(&self) -> [(&'static str, i64); 13] {
        let graph = self.graph;
        let hint = |dim: &Dim| graph.extents().hint(dim);
        let [m, k, n] = self.extents().map(hint);
        let shape = graph.shape(self.value);
        let alignment = |stride: Option<usize>, width: i64, dtype: DType| {
            let zeros = stride.map_or(width.trailing_zeros(), usize::trailing_zeros);
            1 << (zeros + dtype.size().ilog2()).min(CACHE_WAY.ilog2())
        };
        // Lowering aligns the rows of some values by itself.
        let usual = |x: Value| aligned_stride(graph, x).filter(|_| !self.is_fixed(x));
        let stride = self.given_stride.or(usual(self.operand(0)));
        let result = self.result();
        [
            ("batch", hint(&shape[..shape.len() - 2].iter().product())),
            ("m", m),
            ("k", k),
            ("n", n),
            ("activation_bits", 8 * self.microkernel.activations.size() as i64),
            ("weight_bits", self.microkernel.packing.encoding.bits() as i64),
            ("result_bits", 8 * graph[result].ty.dtype.size() as i64),
            ("lanes", self.microkernel.packing.lanes as i64),
            ("constant_weights", graph[self.operand(1)].is_constant.into()),
            ("input_alignment", alignment(stride, k, self.microkernel.activations)),
            ("output_alignment", alignment(usual(result), n, graph[result].ty.dtype)),
            ("copies_input", self.copies_input().into()),
            ("copies_output", self.copies_output().into()),
        ]
    }

    pub fn choose(&self, context: &mut Context) -> Padding {
        let candidates = self.candidates();
        let names = candidates.iter().map(|(name, _)| name);
        let question = Question::new(Topic::PadMm, self.features(), names);
        candidates[context.ask(&self.graph[self.value].label, question)].1
    }
}
