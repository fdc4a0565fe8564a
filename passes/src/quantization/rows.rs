//! `row-quantization`: finds symmetric per-row quantisation that is spelled out.

use std::collections::BTreeMap;

use graphc_ir::Function;
use graphc_ir::Function::*;
use graphc_ir::{DType, Graph, Op, Reduction, Result, RowQuantization, Value};

use super::parameters::Parameters;
use super::{Refusal, as_map, range};
use crate::Context;
use crate::matching::{is_byte, is_non_negative, number, replace};

/// Longer chains of clamps or reshapes are not followed.
const MOST_STEPS: usize = 8;

/// Replaces each such quantisation and its scale with `QuantizeRows` and `RowScale`.
pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let mut found = BTreeMap::new();
    for value in graph.computed_values() {
        match recognise(graph, value) {
            None => {}
            Some(Err(why)) => context.refuse(&graph[value], "quantising rows in one kernel", why),
            Some(Ok(QuantizedRows { x, scale, quantization })) => {
                found.insert(value, (Op::QuantizeRows(quantization, graph[value].ty.dtype), x));
                found.entry(scale).or_insert((Op::RowScale(quantization), x));
            }
        }
    }
    replace(graph, &found, |builder, value, (op, x), new| {
        let rows = builder.add(op.clone(), &[new[*x]])?;
        builder.reshape(rows, graph.shape(value))
    })
}

struct QuantizedRows {
    x: Value,
    /// Where the scales are first complete, in whatever shape.
    scale: Value,
    quantization: RowQuantization,
}

/// What is done to `x / scale`: `clamp(round(..), low, high) + shift`, or `nan`.
struct Rounding {
    x: Value,
    scale: Value,
    low: f64,
    high: f64,
    shift: f64,
    nan: f64,
    /// How the graph departs from that formula.
    flaw: Option<Refusal>,
}

fn recognise(graph: &Graph, value: Value) -> Option<Result<QuantizedRows, Refusal>> {
    let Rounding { x, scale, low, high, shift, nan, flaw } = rounding(graph, value)?;
    let complete = without_reshapes(graph, scale);
    let (floor, quotient) = optional(graph, complete, Max);
    let (function, absmax, number) = with_number(graph, quotient)?;
    let (least_peak, absmax) = optional(graph, without_reshapes(graph, absmax), Max);
    let Op::Reduce { reduction: Reduction::Max, axes } = &graph[absmax].op else { return None };
    if !matches!(function, Div | Mul) || as_map(graph, graph[absmax].operands[0])? != (Abs, &[x]) {
        return None;
    }
    let (width, rows) = graph.shape(x).split_last()?;
    let is_per_row = *axes == [rows.len()]
        && graph.shape(scale) == graph.shape(absmax)
        && graph.shape(value) == graph.shape(x);
    let levels = if function == Div { number as f32 } else { 1.0 / number as f32 };
    let is_power_of_two = |x: f32| x.is_normal() && x.to_bits() << 9 == 0;
    let least_peak = least_peak.unwrap_or(0.0) as f32;
    let implied_absmax = floor.map_or(Some(0.0), |floor| dividend_for(floor as f32, levels));

    let checks = [
        (is_per_row, "the absmax is not that of the last axis"),
        (is_non_negative(graph, &(width - 1)), "the rows may be empty"),
        (
            function == Div || is_power_of_two(number as f32),
            "a multiplication is not quite a division",
        ),
        (levels.is_normal() && levels > 0.0, "the absmax is not divided by a positive number"),
        (least_peak >= 0.0 && implied_absmax.is_some(), "no least absmax gives that least scale"),
        (shift.abs() < 256.0, "the zero point is out of range"),
    ];
    if let Some(why) = flaw.or(checks.iter().find(|(holds, _)| !holds).map(|&(_, why)| why)) {
        return Some(Err(why));
    }
    let [low, high, shift, nan] = [low, high, shift, nan].map(|integer| integer as i32);
    let (levels, least_peak) = (levels.into(), least_peak.max(implied_absmax?).into());
    let quantization = RowQuantization { levels, least_peak, low, high, shift, nan };
    Some(Ok(QuantizedRows { x, scale: complete, quantization }))
}

fn rounding(graph: &Graph, value: Value) -> Option<Rounding> {
    let dtype = Some(graph[value].ty.dtype).filter(|&dtype| is_byte(dtype))?;
    let (mut low, mut high) = range(dtype);
    let mut inner = match as_map(graph, value)? {
        (Cast, &[inner]) if graph[inner].ty.dtype == DType::F32 => inner,
        (Quantize, &[x, scale, zero]) => {
            let shift = Parameters::default().uniform(graph, zero)?;
            let (low, high) = (low - shift, high - shift);
            return Some(Rounding { x, scale, low, high, shift, nan: shift, flaw: None });
        }
        _ => return None,
    };

    // From the outside in: the result is always `clamp(inner, low, high) + shift`.
    let (mut shift, mut is_rounded, mut flaw) = (0.0, false, None);
    for _ in 0..MOST_STEPS {
        match as_map(graph, inner)? {
            (Div, &[x, scale]) => {
                let flaw = flaw.or((!is_rounded).then_some("the quotient is not rounded"));
                return Some(Rounding { x, scale, low, high, shift, nan: 0.0, flaw });
            }
            (Round, &[operand]) => (inner, is_rounded) = (operand, true),
            _ => {
                let (function, operand, number) = with_number(graph, inner)?;
                let integer = number.round_ties_even();
                match function {
                    _ if number.is_nan() => return None,
                    Max => low = integer.clamp(low, high),
                    Min => high = integer.clamp(low, high),
                    Add if number.abs() < 256.0 => {
                        (low, high, shift) = (low - integer, high - integer, shift + integer);
                    }
                    _ => return None,
                }
                if function == Add && is_rounded {
                    flaw = Some("the zero point is added before rounding");
                } else if integer != number && !is_rounded {
                    flaw = Some("a bound or the zero point is no integer");
                }
                inner = operand;
            }
        }
    }
    None
}

/// `value` as a function of an operand and a number, in that order.
fn with_number(graph: &Graph, value: Value) -> Option<(Function, Value, f64)> {
    let (function, &[a, b]) = as_map(graph, value)? else { return None };
    let commutes = matches!(function, Add | Mul | Min | Max);
    let in_order = |a, b| Some((function, a, number(graph, b)?));
    in_order(a, b).or_else(|| commutes.then(|| in_order(b, a))?)
}

/// The number with which `function` is applied to give `value`, if it is, and what lies beneath.
fn optional(graph: &Graph, value: Value, function: Function) -> (Option<f64>, Value) {
    match with_number(graph, value) {
        Some((own, operand, number)) if own == function => {
            (Some(number), without_reshapes(graph, operand))
        }
        _ => (None, value),
    }
}

fn without_reshapes(graph: &Graph, value: Value) -> Value {
    let step = |value: Value, _| match graph[value].op {
        Op::Reshape(_) => graph[value].operands[0],
        _ => value,
    };
    (0..MOST_STEPS).fold(value, step)
}

/// A number that gives exactly `quotient` when it is divided by `divisor`. Division keeps order,
/// so a lower bound of the one is then the same as a lower bound of the other.
fn dividend_for(quotient: f32, divisor: f32) -> Option<f32> {
    let near = quotient * divisor;
    [near, near.next_down(), near.next_up()].into_iter().find(|x| x / divisor == quotient)
}
