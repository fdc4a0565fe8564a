//! The passes that bring quantised arithmetic into the forms that lowering fuses, which
//! `docs/quantization.md` describes.

pub(crate) mod activations;
mod parameters;
pub(crate) mod rows;
pub(crate) mod scale_fusion;
mod spread;
pub(crate) mod weights;

use graphc_ir::{DType, Dim, Function, Graph, Node, Op, Value};

use crate::matching::is_non_negative;

/// Why a rewrite that was in sight is not made.
type Refusal = &'static str;

/// The least and greatest value of an integer type.
fn range(dtype: DType) -> (f64, f64) {
    let (least, greatest) = dtype.range().unwrap_or_default();
    (least as f64, greatest as f64)
}

/// The function that computes `value` and its operands, if it is elementwise.
fn as_map(graph: &Graph, value: Value) -> Option<(Function, &[Value])> {
    match &graph[value] {
        Node { op: Op::Map(function, _), operands, .. } => Some((*function, operands)),
        _ => None,
    }
}

/// Whether `terms` products of at most `absmax` each, added to `start`, are sure to fit an i32.
fn sum_fits(graph: &Graph, terms: &Dim, absmax: f64, start: f64) -> bool {
    let most_terms = ((f64::from(i32::MAX) - start) / absmax).floor() as i64;
    is_non_negative(graph, &(Dim::from(most_terms) - terms))
}
