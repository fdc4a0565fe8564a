//! Reading the parts of an attention out of a graph, from its last matmul back to its first.

use std::mem::discriminant;

use graphc_ir::Function::{Add, Div, IsNan, Mul, Select};
use graphc_ir::{DType, Graph, Op, RowFunction, Shape, Value};
use itertools::Itertools;

use crate::matching::{Filled, applied, either_order, number};
use crate::views::have_same_size;

/// The most nodes between the scores' matmul and the softmax, or between a scale and a matmul.
const MOST_STEPS: usize = 8;

/// An attention as the graph has it.
pub(super) struct Spelling {
    pub(super) queries: MatmulOperand,
    pub(super) transposed_keys: MatmulOperand,
    pub(super) values: MatmulOperand,
    pub(super) scale: f32,
    /// In the order in which they are applied.
    pub(super) masks: Vec<Mask>,
    /// The shape of the scores where they are masked.
    pub(super) scores: Shape,
    pub(super) zero_nan: bool,
}

/// An operand of `matmul`, less its scale: `views` applied in turn to `source`.
pub(super) struct MatmulOperand {
    pub(super) source: Value,
    pub(super) views: Vec<Value>,
    pub(super) matmul: Value,
}

#[derive(Clone, Copy)]
pub(super) enum Mask {
    Added(Value),
    /// Scores are kept where `condition` is `keeps_where`, and elsewhere become `fill`.
    Chosen {
        condition: Value,
        keeps_where: bool,
        fill: f64,
    },
}

impl Mask {
    pub(super) fn operand(&self) -> Value {
        let (Self::Added(operand) | Self::Chosen { condition: operand, .. }) = *self;
        operand
    }
}

/// What one node does to the scores.
#[derive(Clone, Copy)]
enum ScoreOp {
    Reshape,
    Scale(f64),
    Mask(Mask),
}

/// The attention that ends in `root`, or why what looks like one can't be fused.
pub(super) fn ending_in(graph: &Graph, root: Value) -> Option<Result<Spelling, &'static str>> {
    let [weights, v] = float_matmul(graph, root)?;
    let guarded = before_reshape(graph, weights);
    let guard = nan_guard(graph, guarded);
    let softmax = guard.map_or(guarded, |[softmax, _]| softmax);
    if graph[softmax].op != Op::Row(RowFunction::Softmax) {
        return None;
    }
    let (matmul, steps) = trace_scores(graph, graph[softmax].operands[0], MOST_STEPS)?;
    let [q, k] = float_matmul(graph, matmul)?;
    // A matmul by constant weights is better off as a GEMM, which packs them once.
    if [k, v].iter().any(|&x| graph[x].is_constant && graph[x].ty.rank() == 2) {
        return None;
    }

    let mut inner = steps.iter().map(|&(value, _)| value).chain([matmul, guarded, weights]);
    let is_private = inner.all(|value| graph.sole_user(value).is_some())
        && guard.is_none_or(|[softmax, test]| {
            let mut users = graph.users(softmax);
            graph.sole_user(test).is_some()
                && !graph.is_output(softmax)
                && users.all(|user| user == test || user == guarded)
        });
    if !is_private {
        return Some(Err("its scores or weights are also used elsewhere"));
    }
    if graph.shape(root).iter().rev().skip(2).ne(graph.shape(weights).iter().rev().skip(2)) {
        return Some(Err("one set of weights is applied to several sets of values"));
    }
    let (queries, query_scale) = unscaled(graph, q, matmul);
    let (transposed_keys, key_scale) = unscaled(graph, k, matmul);
    let spelling = Spelling {
        queries,
        transposed_keys,
        values: MatmulOperand { source: v, views: Vec::new(), matmul: root },
        scale: 1.0,
        masks: Vec::new(),
        scores: graph.shape(matmul).to_vec(),
        zero_nan: guard.is_some(),
    };
    Some(with_steps(graph, spelling, query_scale * key_scale, &steps))
}

fn with_steps(
    graph: &Graph,
    mut spelling: Spelling,
    mut scale: f64,
    steps: &[(Value, ScoreOp)],
) -> Result<Spelling, &'static str> {
    for &(value, step) in steps {
        let is_masked = !spelling.masks.is_empty();
        match step {
            ScoreOp::Reshape => {}
            ScoreOp::Scale(_) if is_masked => return Err("the scores are scaled after a mask"),
            ScoreOp::Scale(factor) => scale *= factor,
            ScoreOp::Mask(Mask::Chosen { fill: 0.0, .. }) => return Err("a mask sets scores to 0"),
            ScoreOp::Mask(_) if is_masked && spelling.scores != graph.shape(value) => {
                return Err("the scores are reshaped between two masks");
            }
            ScoreOp::Mask(mask) => {
                spelling.scores = graph.shape(value).to_vec();
                spelling.masks.push(mask);
            }
        }
    }
    if !spelling.masks.iter().map(discriminant).all_equal() {
        return Err("one mask is added to the scores and another replaces them");
    }
    spelling.scale = scale as f32;
    if spelling.scale.is_normal() { Ok(spelling) } else { Err("its scale is 0 or not finite") }
}

pub(super) fn float_matmul(graph: &Graph, value: Value) -> Option<[Value; 2]> {
    let node = &graph[value];
    let is_f32 = |&operand: &Value| graph[operand].ty.dtype == DType::F32;
    let is_it = node.op == Op::MatMul && node.operands.iter().all(is_f32);
    node.operands[..].try_into().ok().filter(|_| is_it)
}

/// What `value` is a reshape of, if that keeps its matrices. Otherwise itself.
fn before_reshape(graph: &Graph, value: Value) -> Value {
    let Op::Reshape(shape) = &graph[value].op else { return value };
    let source = graph[value].operands[0];
    let keeps_matrices = shape.len() >= 2
        && graph.shape(source).ends_with(&shape[shape.len() - 2..])
        && have_same_size(shape, graph.shape(source));
    if keeps_matrices { source } else { value }
}

/// `[x, is_nan(x)]`, if `value` is `x` with 0 for NaN.
fn nan_guard(graph: &Graph, value: Value) -> Option<[Value; 2]> {
    let [test, zero, x] = applied(graph, value, Select)?;
    let is_it = applied(graph, test, IsNan) == Some([x])
        && number(graph, zero) == Some(0.0)
        && graph[x].ty == graph[value].ty;
    is_it.then_some([x, test])
}

/// `x` and a number, if `value` is their product.
fn scaled(graph: &Graph, value: Value) -> Option<(Value, f64)> {
    let quotient =
        applied(graph, value, Div).and_then(|[x, by]| Some((x, 1.0 / number(graph, by)?)));
    let product = either_order(graph, value, Mul).find_map(|[x, by]| Some((x, number(graph, by)?)));
    quotient.or(product).filter(|&(x, _)| graph[x].ty == graph[value].ty)
}

/// The matmul that `value` comes from in at most `most` steps, and those steps in order.
fn trace_scores(
    graph: &Graph,
    value: Value,
    most: usize,
) -> Option<(Value, Vec<(Value, ScoreOp)>)> {
    if graph[value].op == Op::MatMul {
        return Some((value, Vec::new()));
    }
    let most = most.checked_sub(1)?;
    last_steps(graph, value).into_iter().find_map(|(scores, step)| {
        let (matmul, mut steps) = trace_scores(graph, scores, most)?;
        steps.push((value, step));
        Some((matmul, steps))
    })
}

/// The ways to read `value` as a step applied to earlier scores.
fn last_steps(graph: &Graph, value: Value) -> Vec<(Value, ScoreOp)> {
    let reshaped = before_reshape(graph, value);
    if reshaped != value {
        return vec![(reshaped, ScoreOp::Reshape)];
    }
    let mut steps = Vec::from_iter(scaled(graph, value).map(|(x, by)| (x, ScoreOp::Scale(by))));
    steps
        .extend(either_order(graph, value, Add).map(|[x, by]| (x, ScoreOp::Mask(Mask::Added(by)))));
    for Filled { x, condition, keeps_where, fill } in Filled::readings(graph, value) {
        steps.push((x, ScoreOp::Mask(Mask::Chosen { condition, keeps_where, fill })));
    }
    steps.retain(|&(x, _)| graph[x].ty == graph[value].ty);
    steps
}

/// An operand of `matmul` without the numbers that it is multiplied by, and their product.
fn unscaled(graph: &Graph, operand: Value, matmul: Value) -> (MatmulOperand, f64) {
    let (mut source, mut views, mut scale) = (operand, Vec::new(), 1.0);
    for _ in 0..MOST_STEPS {
        // What is shared is computed anyway, and may be a cache that is written in place.
        if graph.sole_user(source).is_none() {
            break;
        } else if let Some((x, factor)) = scaled(graph, source) {
            (source, scale) = (x, scale * factor);
        } else if graph[source].op.is_view() {
            views.insert(0, source);
            source = graph[source].operands[0];
        } else {
            break;
        }
    }
    (MatmulOperand { source, views, matmul }, scale)
}
