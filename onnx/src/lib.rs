//! The ONNX importer.
//!
//! Loading decodes a file and resolves it into a program: its nodes in order, with functions
//! inlined and names turned into slots. Each specialisation replays that program into a
//! [`Builder`](graphc_ir::Builder), where every operator becomes a few ops of the IR.

mod call;
mod emit;
mod file;
mod formula;
mod operators;
mod ports;
mod program;
mod proto;
mod replay;
mod resolve;
mod schedule;
mod skim;
mod tensors;
#[cfg(test)]
mod tests;

pub use file::{from_bytes, load};
