//! Graph rewrites.

#![forbid(unsafe_code)]

mod algebra;
mod attention;
mod context;
mod cse;
mod dce;
mod demand;
mod fold;
mod fold_scales;
mod gemm_format;
mod im2col;
pub mod kv_cache;
pub mod layout;
mod legalise;
mod loops;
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

pub use context::{Context, KvCache, Note, Precision, Quantization, Settings};
pub use demand::Reads;
pub use gemm_format::{GemmFormat, GemmSelector};
pub use pipeline::{
    ELEMENTWISE_FUSION, EPILOGUE_FUSION, LOWERING_SWITCHES, MEMORY_REUSE, NARROW_WEIGHTS, PASSES,
    Pass, optimise,
};
pub use views::inverse;
