//! Compares sentences by their meaning, with a BERT-style encoder such as MiniLM.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use graphc::{Model, Options, Session, TensorView};
use tokenizers::{Encoding, PaddingParams, Result, Tokenizer};

const SAMPLE: [&str; 4] = [
    "The ferry leaves the harbour at seven.",
    "A boat departs from the port in the morning.",
    "Add the flour and stir until smooth.",
    "Mix the ingredients well before baking.",
];

/// Prints the cosine similarity of every pair of sentences
#[derive(Parser)]
struct Args {
    /// A folder with model.onnx and tokenizer.json
    folder: PathBuf,

    /// The sentences to compare
    #[arg(default_values = SAMPLE)]
    sentences: Vec<String>,
}

/// The direction of the mean of a sentence's token vectors. Those of its padding are zeros.
fn pool(tokens: &[f32], width: usize) -> Vec<f32> {
    let mut sum = vec![0.0; width];
    for token in tokens.chunks(width) {
        sum.iter_mut().zip(token).for_each(|(sum, value)| *sum += value);
    }
    let length = dot(&sum, &sum).sqrt();
    sum.iter().map(|value| value / length).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn embed(model: &Model, batch: &[Encoding]) -> Result<Vec<Vec<f32>>> {
    let stack = |field: fn(&Encoding) -> &[u32]| -> Vec<i64> {
        batch.iter().flat_map(field).map(|&value| value.into()).collect()
    };
    let shape = [batch.len(), batch[0].len()];
    let columns = [
        ("input_ids", stack(Encoding::get_ids)),
        ("attention_mask", stack(Encoding::get_attention_mask)),
        ("token_type_ids", stack(Encoding::get_type_ids)),
    ];
    let mut inputs = Vec::new();
    for (name, values) in &columns {
        if model.inputs().iter().any(|port| port.name == *name) {
            inputs.push((*name, TensorView::new(&shape, values)?));
        }
    }

    let outputs = Session::new(model, &Options::new().padding_mask("attention_mask"))?
        .run_only(&["last_hidden_state"], &inputs)?;
    let states = &outputs["last_hidden_state"];
    let width = *states.shape().last().ok_or("the model gives a scalar")?;
    let sentences = states.as_slice::<f32>()?.chunks(shape[1] * width);
    Ok(sentences.map(|tokens| pool(tokens, width)).collect())
}

fn compare(args: &Args) -> Result<()> {
    let model = Model::load(args.folder.join("model.onnx"))?;
    let mut tokenizer = Tokenizer::from_file(args.folder.join("tokenizer.json"))
        .map_err(|cause| format!("can't read tokenizer.json: {cause}"))?;
    // Pads to the longest sentence, and no further.
    tokenizer.with_padding(Some(PaddingParams::default()));
    let vectors = embed(&model, &tokenizer.encode_batch(args.sentences.clone(), true)?)?;
    for (vector, sentence) in vectors.iter().zip(&args.sentences) {
        vectors.iter().for_each(|other| print!("{:6.3} ", dot(vector, other)));
        println!(" {sentence}");
    }
    Ok(())
}

fn main() -> ExitCode {
    let outcome = compare(&Args::parse()).inspect_err(|error| eprintln!("error: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
