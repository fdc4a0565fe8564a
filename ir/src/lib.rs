//! graphc's graph IR.
//!
//! A [`Builder`] makes a [`Graph`], which the passes rewrite, the [interpreter](interpret) defines,
//! and the [text] form stores.

#![forbid(unsafe_code)]

mod builder;
mod cancellation;
mod constant;
mod continuity;
mod control;
mod data_file;
mod data_folder;
mod decompose;
mod dim;
mod dtype;
mod error;
mod extents;
mod function;
mod graph;
mod hint_search;
mod host_memory;
mod infer;
pub mod interpret;
mod limits;
mod op;
mod quantized_matmul;
mod recipe;
mod row_function;
mod tensor;
pub mod text;
mod types;

pub use builder::Builder;
pub use cancellation::{cancellable, check_cancelled};
pub use constant::{Constant, Origin};
pub use control::{Body, Control, Flow, uneven_trips};
pub use data_file::{DataFile, FileVersion};
pub use data_folder::DataFolder;
pub use decompose::{RowAxes, decompose};
pub use dim::{Dim, Factor, Sizes, Symbol, Term};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use extents::{Extents, Guard, Leeway};
pub use function::{Function, Reduction};
pub use graph::{Graph, Node, Replacements, Value};
pub use limits::Limits;
pub use op::{
    Attention, Causal, Norm, NormPart, Op, Real, RoiAlign, RowQuantization, Span, Window,
};
pub use quantized_matmul::QuantizedMatMul;
pub use recipe::Recipe;
pub use row_function::RowFunction;
pub use tensor::{Tensor, Words, byte_count, collect_fallibly};
pub use types::{List, Name, Shape, Type};
