//! Chats with a Llama-style model such as SmolLM2, whose key-value cache stays inside a `State`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use graphc::{Model, Options, Precision, Quantization, Session, State, TensorView};
use tokenizers::{Result, Tokenizer};

const END_OF_TURN: &str = "<|im_end|>";

/// Streams a model's most likely replies
#[derive(Parser)]
struct Args {
    /// A folder with model.onnx and tokenizer.json
    folder: PathBuf,

    /// What you say, turn by turn [default: each line of standard input]
    turns: Vec<String>,

    /// What the model is told first
    #[arg(long, value_name = "TEXT", default_value = "You are a helpful assistant.")]
    system: String,

    /// The most tokens of one reply
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,

    /// Quantise a float model to W8A8 while compiling it
    #[arg(long)]
    quantize: bool,

    /// Multiply floats in bf16, where the CPU can
    #[arg(long)]
    bf16: bool,

    /// Threads to run on, or 0 for every CPU
    #[arg(long, value_name = "N", default_value_t = 0)]
    threads: usize,

    /// Print the numbers of the tokens, and not their text
    #[arg(long)]
    ids: bool,
}

/// A model, and all that it has read so far.
struct Decoder {
    state: State,
    length: usize,
    takes_positions: bool,
}

impl Decoder {
    /// Reads more tokens, and returns the one that is most likely to follow.
    fn read(&mut self, tokens: &[u32]) -> Result<u32> {
        let total = self.length + tokens.len();
        let ids: Vec<i64> = tokens.iter().map(|&token| token.into()).collect();
        let positions: Vec<i64> = (self.length as i64..total as i64).collect();
        let (shape, mask_shape, mask) = ([1, tokens.len()], [1, total], vec![1_i64; total]);
        let mut inputs = vec![
            ("input_ids", TensorView::new(&shape, &ids)?),
            ("attention_mask", TensorView::new(&mask_shape, &mask)?),
        ];
        if self.takes_positions {
            inputs.push(("position_ids", TensorView::new(&shape, &positions)?));
        }

        let outputs = self.state.run(&inputs)?;
        self.length = total;
        let logits = outputs.get("logits").ok_or("the model has no logits")?;
        let vocabulary = logits.shape().last().copied().unwrap_or(1).max(1);
        let last = logits.as_slice::<f32>()?.rchunks(vocabulary).next().unwrap_or_default();
        let best =
            last.iter().zip(0..).reduce(|best, next| if next.0 > best.0 { next } else { best });
        Ok(best.ok_or("the logits are empty")?.1)
    }
}

fn open(model: &Model, args: &Args) -> Result<Session> {
    let mut options = Options::new().threads(args.threads).carry("present.*", "past_key_values.*");
    if args.quantize {
        options = options.quantize(Quantization::W8A8);
    }
    if args.bf16 {
        options = options.precision(Precision::Bf16);
    }
    Ok(Session::new(model, &options)?)
}

/// The next thing that the user types, unless the input has ended.
fn ask() -> Option<io::Result<String>> {
    if io::stdin().is_terminal() {
        eprint!("> ");
    }
    io::stdin().lines().next()
}

fn chat(args: &Args) -> Result<()> {
    let model = Model::load(args.folder.join("model.onnx"))?;
    let tokenizer = Tokenizer::from_file(args.folder.join("tokenizer.json"))
        .map_err(|cause| format!("can't read tokenizer.json: {cause}"))?;
    let end = tokenizer.token_to_id(END_OF_TURN).ok_or("the tokenizer has no <|im_end|>")?;
    let session = open(&model, args)?;
    let takes_positions = model.inputs().iter().any(|port| port.name == "position_ids");
    let mut decoder = Decoder { state: session.new_state(), length: 0, takes_positions };

    let typed = std::iter::from_fn(|| args.turns.is_empty().then(ask).flatten());
    let mut opening = format!("<|im_start|>system\n{}", args.system);
    let mut out = io::stdout();
    for turn in args.turns.iter().cloned().map(Ok).chain(typed) {
        // Each prompt begins by ending the turn before it.
        let (opening, turn) = (std::mem::take(&mut opening), turn?);
        let prompt = format!(
            "{opening}{END_OF_TURN}\n<|im_start|>user\n{turn}{END_OF_TURN}\n<|im_start|>assistant\n"
        );
        let (prompt, start) = (tokenizer.encode(prompt, false)?, Instant::now());
        let mut token = decoder.read(prompt.get_ids())?;
        let (waited, start) = (start.elapsed(), Instant::now());

        let (mut text, mut count) = (tokenizer.decode_stream(true), 0);
        while token != end && count < args.max_tokens {
            let piece = if args.ids { Some(format!("{token} ")) } else { text.step(token)? };
            write!(out, "{}", piece.unwrap_or_default())?;
            out.flush()?;
            token = decoder.read(&[token])?;
            count += 1;
        }
        writeln!(out)?;
        eprintln!(
            "[read {} tokens in {waited:.2?}, wrote {count} at {:.1} tokens/s; \
             {} in all, compilations: {}]",
            prompt.len(),
            count as f64 / start.elapsed().as_secs_f64(),
            decoder.length,
            session.compilations(),
        );
    }
    Ok(())
}

fn main() -> ExitCode {
    let outcome = chat(&Args::parse()).inspect_err(|error| eprintln!("error: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
