//! graphc's intermediate representations.

#![forbid(unsafe_code)]

mod dtype;
mod error;
mod function;
pub mod machine;

pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use function::{Function, Reduction};
