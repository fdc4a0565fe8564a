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

use std::path::Path;

pub use constants::WeightPlacer;
use encoding_rs::{Encoding, UTF_8};
pub use parse::parse;
pub use print::{dump, print};

use crate::Result;
use crate::data_file::unreadable;

/// The version of the format that is printed, and the newest that is read.
pub const VERSION: u64 = 1;

/// The text of a file, and its encoding: UTF-8, unless a byte order mark says otherwise.
pub fn read(path: &Path) -> Result<(String, &'static Encoding)> {
    let bytes = std::fs::read(path).map_err(|cause| unreadable(path, cause))?;
    let (text, encoding, _) = UTF_8.decode(&bytes);
    Ok((text.into_owned(), encoding))
}
