//! Graph rewrites, and lowering to a plan.

#![forbid(unsafe_code)]

mod context;
mod pipeline;

pub use context::{Context, Note, Precision, Quantization, Settings};
pub use pipeline::{PASSES, Pass, optimise};
