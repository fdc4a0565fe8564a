//! What the public API promises to a program that runs for long, or on bad input.

mod builder;
mod checker;
#[path = "../common/mod.rs"]
mod common;
mod control_flow;
mod data_files;
mod demand;
mod failures;
mod graph_breaks;
mod growth;
mod half_precision;
mod images;
mod integers;
mod large_graphs;
mod options;
mod sessions;
mod state;
mod thresholds;
mod weights;

use graphc::{Options, Session, Tensor};

fn session(has_past: bool, options: Options) -> Session {
    Session::new(&common::transformer(has_past), &options).unwrap()
}

fn run(session: &Session, tokens: &Tensor) -> Tensor {
    session.run(&[("tokens", tokens.view())]).unwrap()["y"].clone()
}

fn floats(tensor: &Tensor) -> &[f32] {
    tensor.as_slice().unwrap()
}

#[track_caller]
fn assert_near(actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() < 1e-4, "element {index} is {actual}, not {expected}");
    }
}
