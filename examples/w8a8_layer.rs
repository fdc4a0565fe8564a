//! Builds a W8A8 linear layer as vLLM runs it: int8 weights with a scale for each channel,
//! activations that are quantised token by token, a bias, and a bf16 result.
//!
//! ```sh
//! cargo run --release --example w8a8_layer
//! ```

use graphc::{Builder, DType, Model, Options, Quantized, Result, Session, Tensor, bf16, shape};

const INPUTS: usize = 256;
const OUTPUTS: usize = 512;
const TOKENS: usize = 5;

/// Made-up numbers between -1 and 1.
fn wave(count: usize) -> impl Iterator<Item = f32> {
    (0..count).map(|index| (index as f32 * 0.7).sin())
}

fn layer(weights: &Tensor, scales: &Tensor, bias: &Tensor) -> Result<Model> {
    let mut graph = Builder::new();
    let x = graph.input("x", DType::BF16, &shape!["tokens", INPUTS])?;
    let x = graph.cast(x, DType::F32)?;
    let x = graph.quantize_rows(x, 127.0)?;

    // A checkpoint's weights are [outputs, inputs]. Transposing a weight costs nothing.
    let integers = graph.weight(&weights.clone().into())?;
    let integers = graph.transpose(integers, &[1, 0])?;
    let w = Quantized { integers, scale: graph.constant(scales.view())?, zero: None };

    let y = graph.scaled_matmul(x, w)?;
    let bias = graph.constant(bias.view())?;
    let y = graph.add(y, bias)?;
    let y = graph.cast(y, DType::BF16)?;
    graph.finish(&[("y", y)])
}

fn main() -> Result<()> {
    let integers = wave(OUTPUTS * INPUTS).map(|w| (w * 128.0) as i8);
    let weights = Tensor::from_vec(&[OUTPUTS, INPUTS], integers.collect())?;
    let scales = Tensor::from_vec(&[OUTPUTS], wave(OUTPUTS).map(|s| (s + 2.0) / 1e3).collect())?;
    let bias = Tensor::from_vec(&[OUTPUTS], wave(OUTPUTS).collect())?;
    let session = Session::new(&layer(&weights, &scales, &bias)?, &Options::new())?;

    let x = wave(TOKENS * INPUTS).map(bf16::from_f32);
    let x = Tensor::from_vec(&[TOKENS, INPUTS], x.collect())?;
    // One step quantises. The other is the matmul, with all the rest in its epilogue.
    println!("{}", session.explain(&[("x", x.view())])?);
    println!("{:?}", session.run(&[("x", x.view())])?["y"]);
    Ok(())
}
