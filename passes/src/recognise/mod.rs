//! `recognise`: finds norms, softmax, GELU and SiLU that an exporter has spelled out.
//!
//! Each is a function of one tensor, built around a root, exponential or similar *landmark*. A
//! node shortly after a landmark is traced back to the tensor that it is a function of, and the
//! region between them is rewritten until it takes the form of a definition.

mod definitions;
mod region;

use std::collections::BTreeMap;

use definitions::{Meaning, Parameter, Recognised};
use graphc_ir::{
    Builder, DType, Dim, Function, Graph, Op, Reduction, Replacements, Result, RowFunction, Value,
};
use region::Region;
use rustc_hash::FxHashMap;

use crate::matching::{applied, replace, unbroadcast};
use crate::{Context, views};

/// The most steps from a landmark to the end of its definition.
const REACH: u8 = 5;

/// The most different regions of a graph that are rewritten. Real models have a handful.
const MOST_SEARCHES: usize = 1000;

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let mut solved = FxHashMap::default();
    let mut matches = BTreeMap::new();
    let mut reach = vec![0_u8; graph.len()];
    for value in graph.computed_values().filter(|&value| region::may_hold(graph, value)) {
        let node = &graph[value];
        let inherited = node.operands.iter().map(|operand| reach[operand.index()]).max();
        let inherited = inherited.unwrap_or(0);
        reach[value.index()] =
            if region::is_landmark(graph, value) { REACH } else { inherited.saturating_sub(1) };
        let may_end = matches!(node.op, Op::Map(Function::Mul | Function::Div | Function::Add, _));
        if inherited == 0 || !may_end {
            continue;
        }
        let found = region::ending_in(graph, value).into_iter().find_map(|region| {
            let key = (region.expression.clone(), region.count);
            if solved.len() == MOST_SEARCHES && !solved.contains_key(&key) {
                return None;
            }
            let solve = || definitions::recognise(&region.expression, region.count);
            let recognised = (*solved.entry(key).or_insert_with(solve))?;
            if region.axes.len() > 1 {
                context.refuse(node, "a norm or softmax", "its reductions have different axes");
                return None;
            }
            Some((region, recognised))
        });
        match found {
            Some(found) => {
                reach[value.index()] = 0;
                matches.insert(value, found);
            }
            None if divides_exponentials_by_their_sum(graph, value) => {
                let why = "the row's maximum is not subtracted, so it overflows differently";
                context.refuse(node, "softmax", why);
            }
            None => {}
        }
    }
    replace(graph, &matches, |builder, _, (region, recognised), replaced| {
        build(builder, region, recognised, replaced)
    })
}

fn divides_exponentials_by_their_sum(graph: &Graph, value: Value) -> bool {
    applied(graph, value, Function::Div).is_some_and(|[weights, total]| {
        let total = &graph[unbroadcast(graph, total)];
        applied::<1>(graph, weights, Function::Exp).is_some()
            && matches!(total.op, Op::Reduce { reduction: Reduction::Sum, .. })
            && total.operands == [weights]
    })
}

fn build(
    builder: &mut Builder,
    region: &Region,
    recognised: &Recognised,
    replaced: &Replacements,
) -> Result<Value> {
    let x = replaced[region.leaves[0]];
    let mut result = match recognised.meaning {
        Meaning::Activation(function) => builder.map(function, &[x])?,
        Meaning::Norm(norm) => along(builder, Op::Norm(norm), x, &region.axes[0])?,
        Meaning::Softmax => along(builder, Op::Row(RowFunction::Softmax), x, &region.axes[0])?,
    };
    let affine = [(Function::Mul, recognised.weight), (Function::Add, recognised.bias)];
    for (function, operand) in affine {
        let operand = match operand {
            Some(Parameter::Leaf(position)) => replaced[region.leaves[position]],
            Some(Parameter::Number(number)) => builder.scalar(DType::F32, number)?,
            None => continue,
        };
        result = builder.add(Op::Map(function, DType::F32), &[result, operand])?;
    }
    Ok(result)
}

/// Applies an op that works on the last axis to `axes` of `x`.
fn along(builder: &mut Builder, op: Op, x: Value, axes: &[usize]) -> Result<Value> {
    let kept = (0..builder.rank(x)).filter(|axis| !axes.contains(axis));
    let permutation: Vec<_> = kept.chain(axes.iter().copied()).collect();
    let moved = views::transpose(builder, x, &permutation)?;
    let shape = builder.shape(moved);
    let (outer, row) = shape.split_at(shape.len() - axes.len());
    let rows = views::reshape(builder, moved, &[outer, &[row.iter().product::<Dim>()]].concat())?;
    let result = builder.add(op, &[rows])?;
    let result = views::reshape(builder, result, &shape)?;
    views::transpose(builder, result, &views::inverse(&permutation))
}
