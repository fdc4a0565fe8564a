//! The table of operators. Each family's file has its rows, and a function for each.

mod activation;
mod arithmetic;
mod attention;
mod block_quantization;
mod control;
mod convolution;
mod einsum;
mod encoding;
mod experimental;
mod experts;
mod fused_attention;
mod fused_norms;
mod fused_quantization;
mod fused_recurrent;
mod group_query;
mod indexing;
mod kv_cache;
mod linear_attention;
mod loss;
mod matrix;
mod normalization;
mod pooling;
mod quantization;
mod random;
mod recurrent;
mod reduction;
mod resize;
mod rotary;
mod sampling;
mod selection;
mod sequence;
mod shape;
mod signal;
mod slicing;
mod transposed_convolution;
mod values;
mod window;

use std::sync::LazyLock;

use foldhash::HashMap;
use graphc_ir::{Builder, Result, Value};

use crate::call::Call;
use crate::replay::{Item, Replay};

pub use control::IDENTITY;

/// The newest version of the standard operator set.
pub const NEWEST_OPSET: i64 = 29;

const STANDARD: &str = "";
const MICROSOFT: &str = "com.microsoft";

/// For an operator that takes any number of inputs.
const ANY: usize = usize::MAX;

/// Each family's title and operators.
pub const FAMILIES: &[(&str, &[Operator])] = &[
    ("Arithmetic and logic", arithmetic::OPERATORS),
    ("Activations", activation::OPERATORS),
    ("Constants, ranges and casts", values::OPERATORS),
    ("Random numbers", random::OPERATORS),
    ("Shapes", shape::OPERATORS),
    ("Slicing and padding", slicing::OPERATORS),
    ("Gathering and scattering", indexing::OPERATORS),
    ("Reductions", reduction::OPERATORS),
    ("Normalisation", normalization::OPERATORS),
    ("Matrices", matrix::OPERATORS),
    ("Convolution", convolution::OPERATORS),
    ("Pooling", pooling::OPERATORS),
    ("Resizing", resize::OPERATORS),
    ("Sampling", sampling::OPERATORS),
    ("Attention", attention::OPERATORS),
    ("Rotary embedding", rotary::OPERATORS),
    ("Recurrent layers", recurrent::OPERATORS),
    ("Quantisation", quantization::OPERATORS),
    ("Fused attention", fused_attention::OPERATORS),
    ("Fused norms", fused_norms::OPERATORS),
    ("Fused quantisation", fused_quantization::OPERATORS),
    ("Weights in blocks", block_quantization::OPERATORS),
    ("Fused recurrent layers", fused_recurrent::OPERATORS),
    ("Mixtures of experts", experts::OPERATORS),
    ("Signals", signal::OPERATORS),
    ("Losses", loss::OPERATORS),
    ("Codes", encoding::OPERATORS),
    ("Shapes that depend on data", selection::OPERATORS),
    ("Control flow", control::OPERATORS),
    ("Sequences and optional values", sequence::OPERATORS),
    ("Experimental operators of early opsets", experimental::OPERATORS),
];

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
type One = fn(&mut Builder, &Call) -> Result<Value>;
/// Builds several. Those after the last that is wanted may be left out.
type Many = fn(&mut Builder, &Call) -> Result<Vec<Value>>;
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

const fn one(name: &'static str, inputs: usize, attributes: &'static str, f: One) -> Operator {
    row(name, inputs, attributes, Import::One(f))
}

const fn many(name: &'static str, inputs: usize, attributes: &'static str, f: Many) -> Operator {
    row(name, inputs, attributes, Import::Many(f))
}

const fn items(name: &'static str, inputs: usize, attributes: &'static str, f: Items) -> Operator {
    row(name, inputs, attributes, Import::Items(f))
}

impl Operator {
    /// Whether it gives other values in each run.
    pub fn is_random(&self) -> bool {
        random::OPERATORS.iter().any(|row| row.name == self.name)
    }

    const fn microsoft(self) -> Self {
        Self { domain: MICROSOFT, ..self }
    }

    const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }

    /// The attributes that a node may have.
    pub fn attribute_names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.attributes.split_ascii_whitespace()
    }
}

/// Whether this is a name of the standard operators' domain.
pub fn is_standard(domain: &[u8]) -> bool {
    matches!(domain, b"" | b"ai.onnx")
}

/// The operator of this name, if it is supported.
pub fn find(domain: &[u8], name: &[u8]) -> Option<&'static Operator> {
    static BY_NAME: LazyLock<HashMap<[&[u8]; 2], &Operator>> = LazyLock::new(|| {
        let all = FAMILIES.iter().flat_map(|(_, operators)| *operators);
        all.map(|row| ([row.domain.as_bytes(), row.name.as_bytes()], row)).collect()
    });
    let domain = if is_standard(domain) { STANDARD.as_bytes() } else { domain };
    BY_NAME.get(&[domain, name]).copied()
}
