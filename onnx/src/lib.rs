//! The ONNX importer.
//!
//! Loading decodes a file and resolves it into a program: its nodes in order, with functions
//! inlined and names turned into slots. Each specialisation replays that program into a
//! [`Tracer`](graphc_frontend::Tracer), where every operator becomes a few ops of the IR.

mod arguments;
mod call;
mod file;
mod mistaken;
mod operator;
mod operators;
mod ports;
mod program;
mod proto;
mod replay;
mod resolve;
mod schedule;
mod skim;
mod source;
mod tensors;
#[cfg(test)]
mod tests;

pub use file::{from_bytes, load};
