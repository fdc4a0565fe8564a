//! Graph rewrites.

#![forbid(unsafe_code)]

mod algebra;
mod attention;
mod context;
mod cse;
mod dce;
mod fold;
mod fold_scales;
pub mod layout;
mod legalise;
pub mod matching;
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
pub use pipeline::{PASSES, Pass, optimise};
pub use views::inverse;
