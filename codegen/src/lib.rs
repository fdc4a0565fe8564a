//! The JIT: plans to machine code.
//!
//! Cranelift compiles one function for each distinct loop nest of a plan, with its extents and
//! strides as constants.

mod emit;
mod jit;
mod nests;

pub use jit::{Listing, generate, listing};
