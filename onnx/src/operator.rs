//! One row of the table of operators.

use graphc_frontend::Tracer;
use graphc_ir::{Result, Value};

use crate::call::{Call, Item};
use crate::replay::Replay;

pub const STANDARD: &str = "";
const MICROSOFT: &str = "com.microsoft";

/// For an operator that takes any number of inputs.
pub const ANY: usize = usize::MAX;

/// One row of the table.
#[derive(Debug)]
pub struct Operator {
    pub domain: &'static str,
    pub name: &'static str,
    pub most_inputs: usize,
    /// Those of every opset, separated by spaces. Any other is an error.
    attributes: &'static str,
    pub import: Import,
    /// What users should know, for the documentation.
    #[cfg_attr(not(test), expect(dead_code))]
    pub note: &'static str,
}

/// The function that builds an operator.
#[derive(Clone, Copy, Debug)]
pub enum Import {
    One(One),
    Many(Many),
    Items(Items),
}

/// Builds one tensor from tensors.
type One = fn(&mut Tracer, &Call) -> Result<Value>;
/// Builds several. Those after the last that is wanted may be left out.
type Many = fn(&mut Tracer, &Call) -> Result<Vec<Value>>;
/// Deals in subgraphs, sequences or optional values.
type Items = fn(&mut Replay, &Call) -> Result<Vec<Item>>;

const fn row(
    name: &'static str,
    inputs: usize,
    attributes: &'static str,
    import: Import,
) -> Operator {
    Operator { domain: STANDARD, name, most_inputs: inputs, attributes, import, note: "" }
}

pub const fn one(name: &'static str, inputs: usize, attributes: &'static str, f: One) -> Operator {
    row(name, inputs, attributes, Import::One(f))
}

pub const fn many(
    name: &'static str,
    inputs: usize,
    attributes: &'static str,
    f: Many,
) -> Operator {
    row(name, inputs, attributes, Import::Many(f))
}

pub const fn items(
    name: &'static str,
    inputs: usize,
    attributes: &'static str,
    f: Items,
) -> Operator {
    row(name, inputs, attributes, Import::Items(f))
}

impl Operator {
    pub const fn microsoft(self) -> Self {
        Self { domain: MICROSOFT, ..self }
    }

    pub const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }

    /// The attributes that a node may have.
    pub fn attribute_names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.attributes.split_ascii_whitespace()
    }
}
