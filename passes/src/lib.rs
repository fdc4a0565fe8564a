//! Graph rewrites, and lowering to a plan.

#![forbid(unsafe_code)]

mod algebra;
mod attention;
mod context;
mod cse;
mod dce;
mod fold;
mod fold_scales;
mod matching;
mod merge_projections;
mod pipeline;
mod quantization;
mod recognise;
mod rotary;
mod simplify;
mod sink_views;
mod views;

pub use context::{Context, Note, Precision, Quantization, Settings};
pub use pipeline::{PASSES, Pass, optimise};
