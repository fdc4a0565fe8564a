//! Graph rewrites, and lowering to a plan.

#![forbid(unsafe_code)]

mod algebra;
mod attention;
mod context;
mod cse;
mod dce;
mod fold;
mod fold_scales;
mod legalise;
mod lower;
mod matching;
mod merge_projections;
mod pad_mm;
mod pipeline;
mod precision;
mod quantization;
mod recognise;
mod rotary;
mod simplify;
mod sink_views;
mod split_taps;
mod views;
mod winograd;

pub use context::{Context, Note, Precision, Quantization, Settings};
pub use lower::{LOWERING_SWITCHES, lower};
pub use pipeline::{PASSES, Pass, optimise};
