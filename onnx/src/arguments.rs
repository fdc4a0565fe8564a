//! Arguments that a node may give in several ways.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{axis_in, known_integers};
use graphc_ir::{Result, Shape, Value};

use crate::call::Call;

/// The axis of `x` that the node's `axis` attribute names.
pub fn axis_of(b: &Tracer, call: &Call, x: Value, default: i64) -> Result<usize> {
    axis_in(call.get_or("axis", default)?, b.rank(x))
}

/// An optional input. Exporters also omit one by giving a tensor without elements.
pub fn non_empty(b: &Tracer, call: &Call, position: usize) -> Option<Value> {
    call.optional(position).filter(|&x| b.graph()[x].ty.elements() != 0)
}

/// A list that older opsets give as an attribute and newer ones as an input.
pub fn listed(b: &mut Tracer, call: &Call, name: &str, input: usize) -> Result<Option<Vec<i64>>> {
    match call.optional(input) {
        Some(x) => known_integers(b, x).map(Some),
        None => Ok(call.get::<&[i64]>(name)?.map(<[i64]>::to_vec)),
    }
}

/// As [`listed`], for a list that may involve symbolic dimensions.
pub fn listed_dims(b: &mut Tracer, call: &Call, name: &str, input: usize) -> Result<Option<Shape>> {
    match call.optional(input) {
        Some(x) => b.integers(x).map(Some),
        None => Ok(call.get::<&[i64]>(name)?.map(|list| list.iter().map(|&n| n.into()).collect())),
    }
}
