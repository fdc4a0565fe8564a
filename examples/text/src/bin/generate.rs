//! Chats with a Llama-style model such as SmolLM2, whose key-value cache stays inside a `State`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use graphc::{KvCache, Model, Options, Precision, Quantization, Session, State, Tensor};
use tokenizers::{DecodeStream, Result, Tokenizer};

const END_OF_TURN: &str = "<|im_end|>";
/// The turn that takes back the one before it, and its reply.
const UNDO: &str = "/undo";

/// Streams a model's most likely replies
#[derive(Parser)]
struct Args {
    /// A folder with tokenizer.json, and with model.onnx or a Hugging Face checkpoint
    folder: PathBuf,

    /// What you say, turn by turn [default: each line of standard input]
    turns: Vec<String>,

    /// Make each turn a conversation of its own, and answer them all in one batch
    #[arg(long, requires = "turns")]
    apart: bool,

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

    /// Keep keys and values in f16
    #[arg(long)]
    f16_cache: bool,

    /// Threads to run on, or 0 for every CPU
    #[arg(long, value_name = "N", default_value_t = 0)]
    threads: usize,

    /// Print the numbers of the tokens, and not their text
    #[arg(long)]
    ids: bool,
}

/// All that the model has read of one conversation.
#[derive(Clone)]
struct Conversation {
    state: State,
    length: usize,
}

struct Decoder {
    session: Session,
    tokenizer: Tokenizer,
    takes_positions: bool,
}

impl Decoder {
    fn open(args: &Args) -> Result<Self> {
        let exported = args.folder.join("model.onnx");
        let model = Model::load(if exported.exists() { &exported } else { &args.folder })?;
        let tokenizer = Tokenizer::from_file(args.folder.join("tokenizer.json"))
            .map_err(|cause| format!("can't read tokenizer.json: {cause}"))?;
        let mut options = (Options::new().threads(args.threads))
            .carry("present.*", "past_key_values.*")
            .last_only("logits")
            .kv_cache(if args.f16_cache { KvCache::F16 } else { KvCache::Exact });
        if args.quantize {
            options = options.quantize(Quantization::W8A8);
        }
        if args.bf16 {
            options = options.precision(Precision::Bf16);
        }
        let takes_positions = model.inputs().iter().any(|port| port.name == "position_ids");
        Ok(Self { session: Session::new(&model, &options)?, tokenizer, takes_positions })
    }

    fn inputs(&self, start: usize, tokens: &[u32]) -> Result<Vec<(&'static str, Tensor)>> {
        let end = start + tokens.len();
        let row = |values: Vec<i64>| Tensor::new(&[1, values.len()], &values);
        let mut inputs = vec![
            ("input_ids", row(tokens.iter().map(|&token| token.into()).collect())?),
            ("attention_mask", row(vec![1; end])?),
        ];
        if self.takes_positions {
            inputs.push(("position_ids", row((start as i64..end as i64).collect())?));
        }
        Ok(inputs)
    }

    /// Has each conversation read more tokens, and returns the likeliest one to follow in each.
    fn read(&self, batch: &mut [(&mut Conversation, Vec<u32>)]) -> Result<Vec<u32>> {
        let tensors = batch.iter().map(|(own, tokens)| self.inputs(own.length, tokens));
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let views: Vec<Vec<_>> = tensors
            .iter()
            .map(|own| own.iter().map(|(name, x)| (*name, x.view())).collect())
            .collect();
        let steps =
            batch.iter_mut().zip(&views).map(|((own, _), views)| (&mut own.state, &views[..]));
        let outputs = self.session.run_batch(&mut steps.collect::<Vec<_>>())?;
        batch.iter_mut().for_each(|(own, tokens)| own.length += tokens.len());
        outputs.iter().map(|outputs| likeliest(outputs["logits"].as_slice()?)).collect()
    }

    fn encode(&self, text: String) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, false)?.get_ids().to_vec())
    }

    /// Has each conversation reply to its turn, and shows each token with its conversation's number.
    /// One whose reply has ended leaves the batch.
    fn reply(
        &self,
        turns: Vec<(&mut Conversation, &str)>,
        most: usize,
        mut show: impl FnMut(usize, u32) -> Result<()>,
    ) -> Result<()> {
        let end =
            self.tokenizer.token_to_id(END_OF_TURN).ok_or("the tokenizer has no <|im_end|>")?;
        let (mut batch, mut numbers) = (Vec::new(), Vec::from_iter(0..turns.len()));
        for (conversation, turn) in turns {
            // Each prompt begins by ending the turn before it.
            let prompt = format!(
                "{END_OF_TURN}\n<|im_start|>user\n{turn}{END_OF_TURN}\n<|im_start|>assistant\n"
            );
            batch.push((conversation, self.encode(prompt)?));
        }
        let (read, start) = (batch.iter().map(|own| own.1.len()).sum::<usize>(), Instant::now());
        let mut tokens = self.read(&mut batch)?;
        let (waited, start, mut written) = (start.elapsed(), Instant::now(), 0);
        for _ in 0..most {
            let all = numbers.into_iter().zip(batch).zip(tokens).filter(|&(_, token)| token != end);
            (numbers, batch) =
                all.map(|((number, (own, _)), token)| (number, (own, vec![token]))).unzip();
            if batch.is_empty() {
                break;
            }
            numbers.iter().zip(&batch).try_for_each(|(&number, (_, new))| show(number, new[0]))?;
            written += batch.len();
            tokens = self.read(&mut batch)?;
        }
        eprintln!(
            "\n[read {read} tokens in {waited:.2?}, wrote {written} at {:.1} tokens/s; compilations: {}]",
            written as f64 / start.elapsed().as_secs_f64(),
            self.session.compilations(),
        );
        Ok(())
    }
}

fn likeliest(logits: &[f32]) -> Result<u32> {
    let best =
        logits.iter().zip(0..).reduce(|best, next| if next.0 > best.0 { next } else { best });
    Ok(best.ok_or("the logits are empty")?.1)
}

/// The next thing that the user types, unless the input has ended.
fn ask() -> Option<io::Result<String>> {
    if io::stdin().is_terminal() {
        eprint!("> ");
    }
    io::stdin().lines().next()
}

fn chat(args: &Args) -> Result<()> {
    let decoder = Decoder::open(args)?;
    let mut conversation = Conversation { state: decoder.session.new_state(), length: 0 };
    let opening = decoder.encode(format!("<|im_start|>system\n{}", args.system))?;
    decoder.read(&mut [(&mut conversation, opening)])?;
    let mut out = io::stdout();
    let piece = |stream: &mut DecodeStream<_, _, _, _, _>, token: u32| -> Result<String> {
        Ok(if args.ids { format!("{token} ") } else { stream.step(token)?.unwrap_or_default() })
    };

    if args.apart {
        // The branches share the pages of what they have read so far.
        let mut branches = vec![conversation; args.turns.len()];
        let new_reply = |_| (decoder.tokenizer.decode_stream(true), String::new());
        let mut replies = Vec::from_iter(args.turns.iter().map(new_reply));
        let turns = branches.iter_mut().zip(args.turns.iter().map(String::as_str));
        decoder.reply(turns.collect(), args.max_tokens, |number, token| {
            let (stream, text) = &mut replies[number];
            piece(stream, token).map(|piece| text.push_str(&piece))
        })?;
        return Ok(replies.iter().try_for_each(|(_, text)| writeln!(out, "{text}"))?);
    }

    let (typed, mut lengths) =
        (std::iter::from_fn(|| args.turns.is_empty().then(ask).flatten()), Vec::new());
    for turn in args.turns.iter().cloned().map(Ok).chain(typed) {
        let turn = turn?;
        if turn == UNDO {
            conversation.length = lengths.pop().unwrap_or(conversation.length);
            conversation.state.truncate(conversation.length)?;
            continue;
        }
        lengths.push(conversation.length);
        let mut stream = decoder.tokenizer.decode_stream(true);
        decoder.reply(vec![(&mut conversation, &turn)], args.max_tokens, |_, token| {
            write!(out, "{}", piece(&mut stream, token)?)?;
            Ok(out.flush()?)
        })?;
        writeln!(out)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let outcome = chat(&Args::parse()).inspect_err(|error| eprintln!("error: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
