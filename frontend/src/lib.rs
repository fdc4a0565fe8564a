//! What every front end shares.
//!
//! A front end makes a [`Model`], whose [`Source`] builds its nodes in a [`Tracer`] for each set of
//! shapes. [`emit`] and [`formula`] spell common steps in the IR.

#![forbid(unsafe_code)]

mod body;
mod control;
pub mod emit;
mod excess_precision;
pub mod formula;
mod fraction;
mod graph_breaks;
mod graph_source;
mod model;
mod partial_evaluation;
pub mod quantized;
pub mod safetensors;
mod speculation;
mod tracer;

pub use control::Trip;
pub use graph_breaks::{BreakKind, Earlier, GraphBreak};
pub use graph_source::solve_extent;
pub use model::{Bindings, Model, Port, Presence, Segment, Source};
pub use speculation::Speculation;
pub use tracer::Tracer;
