//! The `.gir` text form of a graph, which `docs/ir.md` describes.
//!
//! ```
//! use graphc_ir::{Limits, text};
//!
//! let source = "gir 1
//! dim rows = 4
//!
//! input x : f32[rows, 8]
//! %0 = constant f32[8, 2] random(7, -1.0, 1.0)
//! %1 = matmul(%x, %0) : f32[rows, 2] @projection
//! %2 = max(%1, 0.0) : f32[rows, 2]
//! output y = %2
//! ";
//! let graph = text::parse(source, None, Limits::default())?;
//! assert_eq!(text::print(&graph), source);
//! # Ok::<(), graphc_ir::Error>(())
//! ```

mod attributes;
mod constants;
mod cursor;
mod dims;
mod elements;
mod parse;
mod print;

pub use parse::parse;
pub use print::print;

/// The version of the format that is printed, and the newest that is read.
pub const VERSION: u64 = 1;
