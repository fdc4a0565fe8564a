//! Losses of classifiers.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    as_indices, extent_of, filled, gather, insert_axis, remove_axis, widen,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::{Result, Value};
use itertools::Itertools;

use super::indexing::{checked, take_along};
use super::normalization::log_softmax;
use super::reduction::sum;
use crate::call::Call;
use crate::operator::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", 3, "ignore_index reduction", |b, call| {
        let logarithms = widen(b, call.input(0)?)?;
        likelihood_loss(b, call, logarithms)
    }),
    many("SoftmaxCrossEntropyLoss", 3, "ignore_index reduction", cross_entropy),
];

fn cross_entropy(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let scores = call.input(0)?;
    let wide = widen(b, scores)?;
    let logarithms = log_softmax(b, wide, 1)?;
    Ok(vec![likelihood_loss(b, call, logarithms)?, b.cast(logarithms, b.dtype(scores))?])
}

/// The node's loss, given the logarithms of the probabilities `[N, classes, ..]`.
fn likelihood_loss(b: &mut Tracer, call: &Call, logarithms: Value) -> Result<Value> {
    let (labels, dtype) = (as_indices(b, call.input(1)?)?, b.dtype(logarithms));
    let is_ignored = match call.get::<i64>("ignore_index")? {
        Some(ignored) => compute(b, of(labels).equals(ignored))?,
        None => b.scalar(graphc_ir::DType::Bool, 0.0)?,
    };
    let labels = compute(b, of(is_ignored).select(0.0, labels))?;
    let labels = checked(b, labels, &extent_of(b, logarithms, 1)?)?;
    let weights = match call.optional(2) {
        Some(weights) => gather(b, weights, 0, labels)?,
        None => filled(b, dtype, 1.0, &b.shape(labels))?,
    };
    let weights = compute(b, of(is_ignored).select(0.0, weights).cast(dtype))?;
    let labels = insert_axis(b, labels, 1)?;
    let chosen = take_along(b, logarithms, 1, labels)?;
    let losses = of(is_ignored).select(0.0, -of(remove_axis(b, chosen, 1)?) * weights);

    let axes = (0..b.rank(weights)).collect_vec();
    let mut total = |terms| {
        let total = sum(b, terms, &axes)?;
        b.reshape(total, &[]).map(of)
    };
    let loss = match call.choice("reduction", &["mean", "sum", "none"].map(|name| (name, name)))? {
        "mean" => total(losses)? / total(of(weights))?,
        "sum" => total(losses)?,
        _ => losses,
    };
    compute(b, loss.cast(b.dtype(call.input(0)?)))
}
