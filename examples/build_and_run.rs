//! Builds a small classifier in Rust, and runs it on batches of several sizes.
//!
//! ```sh
//! cargo run --release --example build_and_run
//! ```

use graphc::{Builder, DType, Model, Options, Result, Session, TensorView, TensorViewMut, Value};

const FEATURES: usize = 16;
const HIDDEN: usize = 64;
const CLASSES: usize = 3;

/// Made-up numbers between -1 and 1.
fn wave(count: usize) -> Vec<f32> {
    (0..count).map(|index| (index as f32 * 0.7).sin()).collect()
}

fn linear(graph: &mut Builder, x: Value, inputs: usize, outputs: usize) -> Result<Value> {
    let weight = graph.constant(TensorView::new(&[inputs, outputs], &wave(inputs * outputs))?)?;
    let bias = graph.constant(TensorView::new(&[outputs], &wave(outputs))?)?;
    let product = graph.matmul(x, weight)?;
    graph.add(product, bias)
}

fn classifier() -> Result<Model> {
    let mut graph = Builder::new();
    let features = graph.input("features", DType::F32, &["batch".into(), FEATURES.into()])?;
    let hidden = linear(&mut graph, features, FEATURES, HIDDEN)?;
    let hidden = graph.gelu(hidden)?;
    let scores = linear(&mut graph, hidden, HIDDEN, CLASSES)?;
    let probabilities = graph.softmax(scores)?;
    graph.finish(&[("probabilities", probabilities)])
}

fn main() -> Result<()> {
    // With a symbolic batch, one compilation serves every size.
    let session = Session::new(&classifier()?, &Options::new().open_dim("batch"))?;

    let (shape, features) = ([4, FEATURES], wave(4 * FEATURES));
    let inputs = [("features", TensorView::new(&shape, &features)?)];
    println!("{}", session.explain(&inputs)?);
    for row in session.run(&inputs)?["probabilities"].as_slice::<f32>()?.chunks(CLASSES) {
        println!("{row:.3?}");
    }

    // A run can also write straight into memory of your own.
    for batch in [2, 7, 100] {
        let mut probabilities = vec![0.0_f32; batch * CLASSES];
        session.run_into(
            &[("features", TensorView::new(&[batch, FEATURES], &wave(batch * FEATURES))?)],
            &mut [("probabilities", TensorViewMut::new(&[batch, CLASSES], &mut probabilities)?)],
        )?;
        println!("the last of {batch}: {:.3?}", &probabilities[(batch - 1) * CLASSES..]);
    }
    println!("compilations: {}", session.compilations());
    Ok(())
}
