//! Reductions, running totals and sorting.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    as_ordered, as_real, axes_in, axis_in, extent_of, known_integer, pad_axis, reverse, single,
    widen,
};
use graphc_frontend::formula::{Formula, compute, of};
use graphc_ir::Function::{Abs, Exp, Log, Log1p, Sqrt};
use graphc_ir::Reduction::{self, ArgMax, ArgMin, Max, Min, Product, Sum};
use graphc_ir::{Dim, Op, Result, Span, Value, ensure};
use itertools::Itertools;

use super::indexing::take_along;
use crate::arguments::{axis_of, listed};
use crate::call::Call;
use crate::operator::{Operator, many, one};

const REDUCE: &str = "axes keepdims noop_with_empty_axes";
const POSITION: &str = "axis keepdims select_last_index";

pub const OPERATORS: &[Operator] = &[
    one("ReduceSum", 2, REDUCE, |b, call| reduce(b, call, |b, x, axes| b.reduce(Sum, x, axes))),
    one("ReduceProd", 2, REDUCE, |b, call| {
        reduce(b, call, |b, x, axes| b.reduce(Product, x, axes))
    }),
    one("ReduceMax", 2, REDUCE, |b, call| reduce(b, call, |b, x, axes| extreme(b, Max, x, axes))),
    one("ReduceMin", 2, REDUCE, |b, call| reduce(b, call, |b, x, axes| extreme(b, Min, x, axes))),
    one("ReduceMean", 2, REDUCE, |b, call| reduce(b, call, Tracer::mean)),
    one("ReduceL1", 2, REDUCE, |b, call| reduce(b, call, sum_of_magnitudes)),
    one("ReduceL2", 2, REDUCE, |b, call| reduce(b, call, euclidean_norm)),
    one("ReduceSumSquare", 2, REDUCE, |b, call| reduce(b, call, sum_of_squares)),
    one("ReduceLogSum", 2, REDUCE, |b, call| reduce(b, call, log_sum)),
    one("ReduceLogSumExp", 2, REDUCE, |b, call| reduce(b, call, log_sum_exp)),
    one("ArgMax", 1, POSITION, |b, call| position(b, call, ArgMax)),
    one("ArgMin", 1, POSITION, |b, call| position(b, call, ArgMin)),
    one("CumSum", 2, "exclusive reverse", |b, call| running(b, call, Sum, 0.0)),
    one("CumProd", 2, "exclusive reverse", |b, call| running(b, call, Product, 1.0)),
    one("LogCumSumExp", 1, "axis", running_log_sum_exp),
    many("TopK", 2, "axis k largest sorted", top_k),
];

/// Reduces axes to extent 1.
type Reducer = fn(&mut Tracer, Value, &[usize]) -> Result<Value>;

fn reduce(b: &mut Tracer, call: &Call, reducer: Reducer) -> Result<Value> {
    let x = call.input(0)?;
    let mut axes = axes_in(&listed(b, call, "axes", 1)?.unwrap_or_default(), b.rank(x))?;
    if axes.is_empty() && !call.flag("noop_with_empty_axes")? {
        axes.extend(0..b.rank(x));
    }
    let wide = widen(b, x)?;
    let reduced = reducer(b, wide, &axes)?;
    let reduced = b.cast(reduced, b.dtype(x))?;
    drop_unless_kept(b, call, reduced, &axes)
}

fn drop_unless_kept(b: &mut Tracer, call: &Call, x: Value, axes: &[usize]) -> Result<Value> {
    if call.get_or("keepdims", true)? {
        return Ok(x);
    }
    let kept = b.shape(x).into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
    b.reshape(x, &kept.map(|(_, dim)| dim).collect_vec())
}

/// The sum of a formula over `axes`, which keep extent 1.
pub fn sum(b: &mut Tracer, terms: Formula, axes: &[usize]) -> Result<Value> {
    let terms = compute(b, terms)?;
    b.reduce(Sum, terms, axes)
}

fn extreme(b: &mut Tracer, reduction: Reduction, x: Value, axes: &[usize]) -> Result<Value> {
    let x = as_ordered(b, x)?;
    b.reduce(reduction, x, axes)
}

fn sum_of_magnitudes(b: &mut Tracer, x: Value, axes: &[usize]) -> Result<Value> {
    sum(b, of(x).then(Abs), axes)
}

fn sum_of_squares(b: &mut Tracer, x: Value, axes: &[usize]) -> Result<Value> {
    sum(b, of(x) * x, axes)
}

fn euclidean_norm(b: &mut Tracer, x: Value, axes: &[usize]) -> Result<Value> {
    let x = as_real(b, x)?;
    let squares = sum_of_squares(b, x, axes)?;
    b.map(Sqrt, &[squares])
}

fn log_sum(b: &mut Tracer, x: Value, axes: &[usize]) -> Result<Value> {
    let x = as_real(b, x)?;
    let total = b.reduce(Sum, x, axes)?;
    b.map(Log, &[total])
}

fn log_sum_exp(b: &mut Tracer, x: Value, axes: &[usize]) -> Result<Value> {
    let x = as_real(b, x)?;
    let max = b.reduce(Max, x, axes)?;
    let shift = compute(b, of(max).then(Abs).below(f64::INFINITY).select(max, 0.0))?;
    let total = sum(b, (of(x) - shift).then(Exp), axes)?;
    compute(b, of(total).then(Log) + shift)
}

fn position(b: &mut Tracer, call: &Call, reduction: Reduction) -> Result<Value> {
    let x = as_ordered(b, call.input(0)?)?;
    let axis = axis_of(b, call, x, 0)?;
    let found = if call.flag("select_last_index")? {
        let backwards = reverse(b, x, axis)?;
        let from_end = b.reduce(reduction, backwards, &[axis])?;
        compute(b, of(extent_of(b, x, axis as i64)? - 1) - from_end)?
    } else {
        b.reduce(reduction, x, &[axis])?
    };
    drop_unless_kept(b, call, found, &[axis])
}

/// `x` moved `by` places along an axis, with `fill` coming in at the start.
fn delayed(b: &mut Tracer, x: Value, axis: usize, by: i64, fill: f64) -> Result<Value> {
    let padded = pad_axis(b, x, axis, (by.into(), Dim::ZERO), fill)?;
    b.slice_axis(padded, axis, Span::whole(&extent_of(b, x, axis as i64)?))
}

fn running(b: &mut Tracer, call: &Call, reduction: Reduction, identity: f64) -> Result<Value> {
    let [x, axis] = call.inputs()?;
    let axis = axis_in(known_integer(b, axis)?, b.rank(x))?;
    let is_reversed = call.flag("reverse")?;
    let turn = |b: &mut Tracer, x| if is_reversed { reverse(b, x, axis) } else { Ok(x) };
    let terms = widen(b, x)?;
    let mut terms = turn(b, terms)?;
    if call.flag("exclusive")? {
        terms = delayed(b, terms, axis, 1, identity)?;
    }
    let totals = b.add(Op::Scan { reduction, axis }, &[terms])?;
    let totals = turn(b, totals)?;
    b.cast(totals, b.dtype(x))
}

/// Doubles the length of the prefix that each element covers, since no one shift suits them all.
fn running_log_sum_exp(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let axis = axis_of(b, call, x, 0)?;
    let extent = extent_of(b, x, axis as i64)?;
    let (mut totals, mut covered) = (widen(b, x)?, 1_i64);
    while !b.extents().at_most(&extent, &covered.into()) {
        let earlier = delayed(b, totals, axis, covered, f64::NEG_INFINITY)?;
        let high = compute(b, of(totals).max(earlier))?;
        let combined = of(high) + (of(totals).min(earlier) - high).then(Exp).then(Log1p);
        totals = compute(b, of(high).then(Abs).equals(f64::INFINITY).select(high, combined))?;
        covered *= 2;
    }
    b.cast(totals, b.dtype(x))
}

fn top_k(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let axis = axis_of(b, call, x, -1)?;
    let count = match call.optional(1) {
        // Detectors take the lesser of a bound and what they found, which must not recompile.
        Some(count) if b.depends_on_data(count) => {
            let count = b.reshape(count, &[])?;
            b.count(count, b.guess(Some(&extent_of(b, x, axis as i64)?)))?
        }
        Some(count) => single(b.integers(count)?)?,
        None => call.require::<usize>("k")?.into(),
    };
    let extent = extent_of(b, x, axis as i64)?;
    ensure!(b.extents().at_most(&count, &extent), Invalid, "k is {count}, out of only {extent}");
    let descending = call.get_or("largest", true)?;
    let order = b.add(Op::Sort { axis, descending, count: None }, &[x])?;
    let indices = b.slice_axis(order, axis, Span::whole(&count))?;
    Ok(vec![take_along(b, x, axis, indices)?, indices])
}
