//! Takes a mask off the weights of an attention, where it comes after the softmax.
//!
//! Speech models set the weights of padded keys to 0, so that a row without keys gives 0 and not
//! NaN. The same comes of masking the values, and then clearing such rows of the result.

use std::collections::BTreeMap;

use graphc_ir::Function::{Less, Mul, Select};
use graphc_ir::{Attention, DType, Graph, Op, Reduction, Result, RowFunction, Value};

use super::pattern::float_matmul;
use crate::matching::{Filled, replace, unbroadcast};
use crate::views;

/// `value` as a tensor of its type with some elements masked by a fill that `suits`.
fn masked(graph: &Graph, value: Value, suits: impl Fn(f64) -> bool) -> Option<Filled> {
    let found = Filled::readings(graph, value).find(|it| suits(it.fill))?;
    let condition = unbroadcast(graph, found.condition);
    (graph[found.x].ty == graph[value].ty).then_some(Filled { condition, ..found })
}

/// The mask on the weights that `matmul` takes, and whether the scores lacked it.
fn late_mask(graph: &Graph, matmul: Value) -> Option<(Filled, bool)> {
    let [weights, _] = float_matmul(graph, matmul)?;
    let late = masked(graph, weights, |fill| fill == 0.0)?;
    let (shape, mask) = (graph.shape(weights), graph.shape(late.condition));
    let suits = graph[late.x].op == Op::Row(RowFunction::Softmax)
        && [weights, late.x].iter().all(|&x| graph.sole_user(x).is_some())
        && shape.len() == graph.shape(matmul).len()
        && mask.last() == shape.last();
    if !suits {
        return None;
    }
    let early = masked(graph, graph[late.x].operands[0], |fill| fill as f32 <= Attention::MASKED);
    let is_new = early.is_none_or(|early| {
        (early.condition, early.keeps_where) != (late.condition, late.keeps_where)
    });
    (!is_new || mask[mask.len() - 2] == 1).then_some((late, is_new))
}

pub(super) fn run(graph: &Graph) -> Result<Graph> {
    let found = graph.computed_values().filter_map(|x| Some((x, late_mask(graph, x)?)));
    replace(graph, &BTreeMap::from_iter(found), |b, matmul, &(mask, is_new), replaced| {
        let rank = graph.shape(matmul).len();
        let (zero, one) = (b.scalar(DType::F32, 0.0)?, b.scalar(DType::F32, 1.0)?);
        let [yes, no] = if mask.keeps_where { [one, zero] } else { [zero, one] };
        let kept = b.map(Select, &[replaced[mask.condition], yes, no])?;
        let mut values = replaced[graph[matmul].operands[1]];
        if is_new {
            let by_key = b.transpose(kept, &views::matrix_transposition(rank))?;
            values = b.with_rank(values, rank)?;
            values = b.map(Mul, &[values, by_key])?;
        }
        let sums = b.add(Op::MatMul, &[replaced[mask.x], values])?;
        let keys = b.reduce(Reduction::Sum, kept, &[rank - 1])?;
        let has_keys = b.map(Less, &[zero, keys])?;
        b.map(Select, &[has_keys, sums, zero])
    })
}
