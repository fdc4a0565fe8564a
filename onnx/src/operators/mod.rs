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
mod grams;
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

use crate::operator::{Operator, STANDARD};
use crate::program::OperatorId;
/// The newest version of the standard operator set.
pub const NEWEST_OPSET: i64 = 29;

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
    ("Transposed convolution", transposed_convolution::OPERATORS),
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
    ("Text", grams::OPERATORS),
    ("Shapes that depend on data", selection::OPERATORS),
    ("Control flow", control::OPERATORS),
    ("Sequences and optional values", sequence::OPERATORS),
    ("Experimental operators of early opsets", experimental::OPERATORS),
];

/// Whether this is a name of the standard operators' domain.
pub fn is_standard(domain: &[u8]) -> bool {
    matches!(domain, b"" | b"ai.onnx")
}

/// The operator of this name, if it is supported.
pub fn find(domain: &[u8], name: &[u8]) -> Option<OperatorId> {
    static BY_NAME: LazyLock<HashMap<[&[u8]; 2], OperatorId>> = LazyLock::new(|| {
        let all = FAMILIES.iter().enumerate().flat_map(|(family, (_, operators))| {
            (0..operators.len()).map(move |row| OperatorId {
                family,
                row,
                name: operators[row].name,
            })
        });
        all.map(|id| ([get(id).domain.as_bytes(), id.name.as_bytes()], id)).collect()
    });
    let domain = if is_standard(domain) { STANDARD.as_bytes() } else { domain };
    BY_NAME.get(&[domain, name]).copied()
}

/// The row that [`find`] found.
pub fn get(id: OperatorId) -> &'static Operator {
    &FAMILIES[id.family].1[id.row]
}

/// Whether an operator gives other values in each run.
pub fn is_random(id: OperatorId) -> bool {
    random::OPERATORS.iter().any(|row| row.name == id.name)
}
