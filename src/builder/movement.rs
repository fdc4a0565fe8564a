//! The builder's ops that only move elements.

use graphc_frontend::emit::pad_axis;
use graphc_ir::{Op, Result, Span, ensure};

use super::{Builder, Value, dim, dims};
use crate::Extent;

/// Moving elements.
impl Builder {
    /// The same elements in another shape.
    pub fn reshape(&mut self, x: Value, shape: &[Extent]) -> Result<Value> {
        self.apply("reshape", [x], |graph, [x]| {
            let shape = dims(graph, shape);
            graph.reshape(x, &shape)
        })
    }

    /// `x` with its axis `permutation[i]` as axis `i`.
    pub fn transpose(&mut self, x: Value, permutation: &[usize]) -> Result<Value> {
        self.apply("transpose", [x], |graph, [x]| graph.transpose(x, permutation))
    }

    /// `x` repeated to fill `shape`.
    pub fn broadcast(&mut self, x: Value, shape: &[Extent]) -> Result<Value> {
        self.apply("broadcast", [x], |graph, [x]| {
            let shape = dims(graph, shape);
            graph.broadcast(x, &shape)
        })
    }

    /// `count` adjacent elements along an axis, from `start` on. They must all exist.
    pub fn slice(
        &mut self,
        x: Value,
        axis: usize,
        start: impl Into<Extent>,
        count: impl Into<Extent>,
    ) -> Result<Value> {
        self.strided_slice(x, axis, start, count, 1)
    }

    /// The `count` elements `start`, `start + step`, .. along an axis. The step may be negative.
    pub fn strided_slice(
        &mut self,
        x: Value,
        axis: usize,
        start: impl Into<Extent>,
        count: impl Into<Extent>,
        step: i64,
    ) -> Result<Value> {
        self.apply("slice", [x], |graph, [x]| {
            let span = Span { start: dim(graph, start), count: dim(graph, count), step };
            graph.slice_axis(x, axis, span)
        })
    }

    /// `x` with this many of `fill` before and after it along an axis.
    pub fn pad(
        &mut self,
        x: Value,
        axis: usize,
        before: impl Into<Extent>,
        after: impl Into<Extent>,
        fill: f64,
    ) -> Result<Value> {
        self.apply("pad", [x], |graph, [x]| {
            ensure!(axis < graph.rank(x), Invalid, "there is no axis {axis}");
            let widths = (dim(graph, before), dim(graph, after));
            pad_axis(graph, x, axis, widths, fill)
        })
    }

    /// `parts` joined along an axis.
    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let node = self.attempt("concat", parts, |graph, parts| graph.concat(parts, axis))?;
        Ok(self.value(node))
    }

    /// NumPy's `take` with i64 indices. An index out of range makes a run fail.
    pub fn gather(&mut self, x: Value, indices: Value, axis: usize) -> Result<Value> {
        let op = Op::Gather { axis };
        self.apply("gather", [x, indices], |graph, operands| graph.add(op, &operands))
    }
}
