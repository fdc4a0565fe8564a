//! Builds one block of a Llama-style decoder, with grouped heads, rotary embeddings and a KV cache.
//! It reads a prompt at once, and then one token at a time.
//!
//! ```sh
//! cargo run --release --example decoder_block
//! ```

use graphc::{Builder, DType, Extent, Model, Options, Result, Session, Tensor, Value, shape};

const WIDTH: usize = 128;
const HIDDEN: usize = 352;
const HEADS: usize = 4;
const KEY_HEADS: usize = 2;
const HEAD_SIZE: usize = WIDTH / HEADS;

/// Made-up numbers. For real ones, `graphc::Weights` opens a safetensors file.
fn wave(shape: &[usize], amplitude: f32) -> Result<Tensor> {
    let numbers = (0..shape.iter().product()).map(|index| (index as f32 * 0.7).sin() * amplitude);
    Tensor::from_vec(shape, numbers.collect())
}

fn linear(graph: &mut Builder, x: Value, inputs: usize, outputs: usize) -> Result<Value> {
    let weight = graph.weight(&wave(&[inputs, outputs], 1.0 / inputs as f32)?.into())?;
    graph.matmul(x, weight)
}

/// A projection of `x`, as `[1, heads, new, HEAD_SIZE]`.
fn heads(graph: &mut Builder, x: Value, count: usize) -> Result<Value> {
    let x = linear(graph, x, WIDTH, count * HEAD_SIZE)?;
    let x = graph.reshape(x, &shape![1, "new", count, HEAD_SIZE])?;
    graph.transpose(x, &[0, 2, 1, 3])
}

/// The cosines and sines of the new tokens' positions, as `[new, HEAD_SIZE]`.
fn rotations(graph: &mut Builder) -> Result<[Value; 2]> {
    let (steps, first) = (graph.iota("new")?, graph.size("past")?);
    let positions = graph.add(steps, first)?;
    let positions = graph.cast(positions, DType::F32)?;
    let positions = graph.reshape(positions, &shape!["new", 1])?;
    let frequency = |i| 1e4_f32.powf(-2.0 * (i % (HEAD_SIZE / 2)) as f32 / HEAD_SIZE as f32);
    let frequencies = Tensor::from_vec(&[HEAD_SIZE], (0..HEAD_SIZE).map(frequency).collect())?;
    let frequencies = graph.constant(frequencies.view())?;
    let angles = graph.mul(positions, frequencies)?;
    Ok([graph.cos(angles)?, graph.sin(angles)?])
}

fn block() -> Result<Model> {
    let mut builder = Builder::new();
    let graph = &mut builder;
    let x = graph.input("x", DType::F32, &shape![1, "new", WIDTH])?;
    let cache = shape![1, KEY_HEADS, "past", HEAD_SIZE];
    let past_keys = graph.input("past.keys", DType::F32, &cache)?;
    let past_values = graph.input("past.values", DType::F32, &cache)?;

    graph.label("attention");
    let normed = graph.rms_norm(x, 1e-5)?;
    let [cos, sin] = rotations(graph)?;
    let (q, k) = (heads(graph, normed, HEADS)?, heads(graph, normed, KEY_HEADS)?);
    let (q, k) = (graph.rotary(q, cos, sin)?, graph.rotary(k, cos, sin)?);
    let v = heads(graph, normed, KEY_HEADS)?;
    let (keys, values) = (graph.concat(&[past_keys, k], 2)?, graph.concat(&[past_values, v], 2)?);
    let mask = graph.causal_mask("new", Extent::from("past") + "new", None)?;
    let y = graph.attention(q, keys, values, Some(mask), (HEAD_SIZE as f32).sqrt().recip())?;
    let y = graph.transpose(y, &[0, 2, 1, 3])?;
    let y = graph.reshape(y, &graph.shape(x)?)?;
    let y = linear(graph, y, WIDTH, WIDTH)?;
    let x = graph.add(x, y)?;

    graph.label("mlp");
    let normed = graph.rms_norm(x, 1e-5)?;
    let (gate, up) = (linear(graph, normed, WIDTH, HIDDEN)?, linear(graph, normed, WIDTH, HIDDEN)?);
    let gate = graph.silu(gate)?;
    let y = graph.mul(gate, up)?;
    let y = linear(graph, y, HIDDEN, WIDTH)?;
    let y = graph.add(x, y)?;
    builder.finish(&[("y", y), ("present.keys", keys), ("present.values", values)])
}

fn main() -> Result<()> {
    let session = Session::new(&block()?, &Options::new().carry("present.*", "past.*"))?;
    let mut state = session.new_state();
    for tokens in [7, 1, 1, 1, 1] {
        let outputs = state.run(&[("x", wave(&[1, tokens, WIDTH], 1.0)?.view())])?;
        let cached = state.get("past.keys")?.map_or(0, |keys| keys.shape()[2]);
        println!("{cached} cached: {:.3?}", &outputs["y"].as_slice::<f32>()?[..4]);
    }
    println!("compilations: {}", session.compilations());
    Ok(())
}
