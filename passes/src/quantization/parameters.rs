//! Looking at constant scales, zero points and biases, but never at weights.

use std::collections::HashMap;

use graphc_ir::{Graph, Op, Sizes, Tensor, Value, interpret};

/// Enough for one f32 for each column of the widest real matrices.
const MOST_BYTES: usize = 1 << 20;

/// The most nodes that may go into one parameter.
const MOST_NODES: usize = 24;

/// The elements of `value`, if it is a constant that takes little work.
pub(super) fn evaluate(graph: &Graph, value: Value) -> Option<Tensor> {
    let is_cheap = |value: Value| {
        let node = &graph[value];
        (node.op.is_view() || matches!(node.op, Op::Constant(_) | Op::Map(..) | Op::Concat { .. }))
            && node.is_constant
            && node.ty.bytes().as_usize().is_some_and(|bytes| bytes <= MOST_BYTES)
    };
    let (mut visited, mut gives_up) = (0, false);
    graph.ancestors([value], |value| {
        visited += 1;
        gives_up |= visited > MOST_NODES || !is_cheap(value);
        gives_up
    });
    if gives_up {
        return None;
    }
    // A file that can't be read is reported when the constant is packed.
    interpret::run_from(graph, HashMap::new(), &[value], &Sizes::new()).ok()?.pop()
}

/// The extremes of a constant that is not empty and holds only finite numbers.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub least: f64,
    pub greatest: f64,
    /// The least magnitude other than 0, or infinity if there is none.
    pub finest: f64,
}

impl Bounds {
    /// The greatest magnitude.
    pub fn absmax(self) -> f64 {
        self.greatest.max(-self.least)
    }

    /// The value that every element has, if they are all the same.
    pub fn uniform(self) -> Option<f64> {
        (self.least == self.greatest).then_some(self.least)
    }
}

/// The [`Bounds`] of one graph's values, each found once.
#[derive(Default)]
pub(super) struct Parameters(HashMap<Value, Option<Bounds>>);

impl Parameters {
    pub fn bounds(&mut self, graph: &Graph, value: Value) -> Option<Bounds> {
        *self.0.entry(value).or_insert_with(|| {
            let elements = evaluate(graph, value)?.to_floats().ok()?;
            let all = || elements.iter().copied();
            all().all(f64::is_finite).then_some(Bounds {
                least: all().reduce(f64::min)?,
                greatest: all().reduce(f64::max)?,
                finest: all().map(f64::abs).filter(|&x| x != 0.0).fold(f64::INFINITY, f64::min),
            })
        })
    }

    pub fn uniform(&mut self, graph: &Graph, value: Value) -> Option<f64> {
        self.bounds(graph, value)?.uniform()
    }

    /// Whether a scale may be applied after a sum, and not to each of its terms.
    pub fn may_move(&mut self, graph: &Graph, scale: Value) -> bool {
        !graph[scale].is_constant || self.bounds(graph, scale).is_some()
    }
}
