//! Tests of the importer, on models that are built in code and run by the interpreter.

mod control;
mod documentation;
mod experimental;
mod experts;
mod files;
mod fused;
mod fused_attention;
mod operators;
mod refusals;
mod shapes;
mod support;
mod windows;
