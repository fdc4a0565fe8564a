//! Transcribes a WAV file with a Whisper checkpoint, 30 seconds at a time, always taking the most
//! likely token.
//!
//! ```sh
//! hf download openai/whisper-tiny --include '*.json' --include model.safetensors --local-dir whisper
//! cargo run --release --example transcribe -- whisper speech.wav
//! ```

use std::collections::HashMap;
use std::f64::consts::{LN_10, TAU};
use std::path::Path;
use std::process::ExitCode;

use graphc::{Builder, DType, Limits, Model, Options, Session, Tensor, TensorView, Window, shape};
use serde::Deserialize;
use serde::de::DeserializeOwned;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Whisper hears 30 s at 16 kHz, as the spectra of 25 ms that begin every 10 ms.
const RATE: usize = 16_000;
const SAMPLES: usize = 30 * RATE;
const WINDOW: usize = 400;
const HOP: usize = 160;
const FREQUENCIES: usize = WINDOW / 2 + 1;

/// The most tokens that Whisper was trained to write for 30 s.
const MOST_TOKENS: usize = 224;

/// What is needed of `generation_config.json`. A model for English alone has no languages or tasks.
#[derive(Deserialize)]
struct Generation {
    decoder_start_token_id: i64,
    no_timestamps_token_id: i64,
    eos_token_id: i64,
    suppress_tokens: Vec<i64>,
    begin_suppress_tokens: Vec<i64>,
    #[serde(default)]
    lang_to_id: HashMap<String, i64>,
    #[serde(default)]
    task_to_id: HashMap<String, i64>,
}

#[derive(Deserialize)]
struct Tokenizer {
    model: Vocabulary,
}

#[derive(Deserialize)]
struct Vocabulary {
    vocab: HashMap<String, i64>,
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || Result::Ok(serde_json::from_slice(&std::fs::read(path)?)?);
    read().map_err(|cause| format!("can't read {}: {cause}", path.display()).into())
}

/// The mean of the file's channels, from -1 to 1.
fn read_sound(path: &str) -> Result<Vec<f32>> {
    let file =
        hound::WavReader::open(path).map_err(|cause| format!("can't read {path}: {cause}"))?;
    let hound::WavSpec { channels, sample_rate, bits_per_sample, sample_format } = file.spec();
    if sample_rate as usize != RATE {
        let advice = format!("`sox {path} -r {RATE} new.wav` converts it");
        return Err(format!("{path} has {sample_rate} samples a second; {advice}").into());
    }
    let full_scale = (f32::from(bits_per_sample) - 1.0).exp2();
    let samples: hound::Result<Vec<f32>> = match sample_format {
        hound::SampleFormat::Float => file.into_samples().collect(),
        hound::SampleFormat::Int => {
            file.into_samples::<i32>().map(|x| Ok(x? as f32 / full_scale)).collect()
        }
    };
    let mean = |frame: &[f32]| frame.iter().sum::<f32>() / f32::from(channels);
    Ok(samples?.chunks(channels.into()).map(mean).collect())
}

/// Triangles of equal area on Slaney's mel scale, as `[FREQUENCIES, bins]`.
fn mel_filters(bins: usize) -> graphc::Result<Tensor> {
    // The scale is linear up to 1 kHz, which is 15 mel, and logarithmic from there.
    let rate = 6.4_f64.ln() / 27.0;
    let top = 15.0 + (RATE as f64 / 2000.0).ln() / rate;
    let edge = |index: usize| match top * index as f64 / (bins + 1) as f64 {
        mel if mel < 15.0 => mel * 1000.0 / 15.0,
        mel => 1000.0 * ((mel - 15.0) * rate).exp(),
    };
    let weight = |at: usize| {
        let hertz = (at / bins * RATE) as f64 / WINDOW as f64;
        let [low, middle, high] = [0, 1, 2].map(|step| edge(at % bins + step));
        let height = ((hertz - low) / (middle - low)).min((high - hertz) / (high - middle));
        (height.max(0.0) * 2.0 / (high - low)) as f32
    };
    Tensor::from_vec(&[FREQUENCIES, bins], (0..FREQUENCIES * bins).map(weight).collect())
}

/// A model from `sound [1, SAMPLES, 1]` to the log-mel `features` that the encoder takes.
fn spectrogram(bins: usize) -> graphc::Result<Model> {
    let mut graph = Builder::new();
    let sound = graph.input("sound", DType::F32, &shape![1, SAMPLES, 1])?;
    let before = graph.strided_slice(sound, 1, WINDOW / 2, WINDOW / 2, -1)?;
    let after = graph.strided_slice(sound, 1, SAMPLES - 2, WINDOW / 2 - HOP, -1)?;
    let mirrored = graph.concat(&[before, sound, after], 1)?;

    // The short-time Fourier transform is a convolution with cosines and sines in a Hann window.
    let mut square = |wave: fn(f64) -> f64| {
        let angle = |turns: usize| TAU * turns as f64 / WINDOW as f64;
        let tap =
            |at: usize| wave(angle(at / WINDOW * (at % WINDOW))) * (1.0 - angle(at).cos()) / 2.0;
        let taps = (0..FREQUENCIES * WINDOW).map(|at| tap(at) as f32).collect();
        let taps = graph.weight(&Tensor::from_vec(&[FREQUENCIES, WINDOW, 1], taps)?.into())?;
        let part = graph.conv(mirrored, taps, &Window::new().strides(&[HOP]), 1)?;
        graph.mul(part, part)
    };
    let (real, imaginary) = (square(f64::cos)?, square(f64::sin)?);
    let (power, filters) = (graph.add(real, imaginary)?, graph.weight(&mel_filters(bins)?.into())?);
    let power = graph.matmul(power, filters)?;

    // Eight decades below the loudest are kept, and four of them make a unit.
    let numbers = [1e-10, 1e-8, 4.0 * LN_10, 1.0].map(|number| graph.scalar(DType::F32, number));
    let [least, range, unit, one] = numbers;
    let loudest = graph.reduce_max(power, &[1, 2])?;
    let floor = graph.mul(loudest, range?).and_then(|floor| graph.max(floor, least?))?;
    let level = graph.max(power, floor).and_then(|power| graph.log(power))?;
    let level = graph.div(level, unit?).and_then(|level| graph.add(level, one?))?;
    let features = graph.transpose(level, &[0, 2, 1])?;
    graph.finish(&[("features", features)])
}

/// The tokens of the text in what the encoder has `heard`.
fn decode(decoder: &Session, heard: &Tensor, rules: &Generation) -> Result<Vec<i64>> {
    // The state projects what was heard in its first step, and keeps that.
    let mut state = decoder.new_state();
    let mut most_likely = |tokens: &[i64], is_allowed: &dyn Fn(&i64) -> bool| {
        let shape = [1, tokens.len()];
        let ids = TensorView::new(&shape, tokens)?;
        let outputs = state.run(&[("input_ids", ids), ("encoder_hidden_states", heard.view())])?;
        let logits = outputs["logits"].as_slice::<f32>()?;
        let last = logits[logits.len() - outputs["logits"].shape()[2]..].iter().zip(0..);
        let best = last.fold((f32::NEG_INFINITY, rules.eos_token_id), |best, (&logit, token)| {
            if logit > best.0 && is_allowed(&token) { (logit, token) } else { best }
        });
        Result::Ok(best.1)
    };

    let mut unread = vec![rules.decoder_start_token_id];
    if let Some(&task) = rules.task_to_id.get("transcribe") {
        let is_language = |token: &i64| rules.lang_to_id.values().any(|own| own == token);
        unread = vec![most_likely(&unread, &is_language)?, task];
    }
    unread.push(rules.no_timestamps_token_id);
    let mut text = Vec::new();
    while text.len() < MOST_TOKENS {
        let early = if text.is_empty() { &rules.begin_suppress_tokens[..] } else { &[] };
        let is_allowed =
            |token: &i64| !early.contains(token) && !rules.suppress_tokens.contains(token);
        unread = vec![most_likely(&unread, &is_allowed)?];
        if unread == [rules.eos_token_id] {
            break;
        }
        text.extend(&unread);
    }
    Ok(text)
}

/// The bytes of each token. A vocabulary spells those that don't print with characters from 256 on.
fn spellings(Tokenizer { model }: Tokenizer) -> HashMap<i64, Vec<u8>> {
    let unprintable = Vec::from_iter((0..=32).chain(127..=160).chain([173_u8]));
    let byte =
        |c: char| u8::try_from(c).ok().or_else(|| unprintable.get(c as usize - 256).copied());
    let spell = |(word, token): (String, i64)| (token, word.chars().filter_map(byte).collect());
    model.vocab.into_iter().map(spell).collect()
}

fn transcribe() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [folder, file] = &arguments[..] else {
        return Err("usage: transcribe FOLDER FILE.wav".into());
    };
    let (folder, sound) = (Path::new(folder), read_sound(file)?);
    let rules = read_json(&folder.join("generation_config.json"))?;
    let spellings = spellings(read_json(&folder.join("tokenizer.json"))?);

    let part = |part| Model::load_part(folder, Some(part), Limits::default());
    let (encoder, options) = (part("encoder")?, Options::new());
    let bins = encoder.inputs()[0].shape.as_ref().and_then(|shape| shape[1].fixed());
    let listener =
        Session::new(&spectrogram(bins.ok_or("the encoder has no mel bins")?)?, &options)?;
    let encoder = Session::new(&encoder, &options)?;
    let decoder =
        Session::new(&part("decoder")?, &options.carry("present.*", "past_key_values.*"))?;

    for piece in sound.chunks(SAMPLES) {
        let mut piece = piece.to_vec();
        piece.resize(SAMPLES, 0.0);
        let features = listener.run(&[("sound", TensorView::new(&[1, SAMPLES, 1], &piece)?)])?;
        let heard = encoder.run(&[("input_features", features["features"].view())])?;
        let tokens = decode(&decoder, &heard["last_hidden_state"], &rules)?;
        let bytes =
            Vec::from_iter(tokens.iter().filter_map(|x| spellings.get(x)).flatten().copied());
        println!("{}", String::from_utf8_lossy(&bytes).trim());
    }
    Ok(())
}

fn main() -> ExitCode {
    let outcome = transcribe().inspect_err(|error| eprintln!("error: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
