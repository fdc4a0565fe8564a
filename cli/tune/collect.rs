//! `graphc tune collect`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use graphc::internal::{Compiled, Trial, Watcher, settings_for};
use graphc::{Isa, Options, Session, TensorView};
use graphc_heuristics::{Question, Sample, TimingsWriter, Topic};
use graphc_ir::{Result, Sizes, ensure};
use graphc_passes::Note;
use graphc_tune::{Stopwatch, machine};
use indicatif::ProgressBar;
use itertools::Itertools;
use strum::VariantArray;

use super::shapes;
use crate::bench::parse_seconds;
use crate::flags::{PartArgs, isa_parser};
use crate::inputs::InputArgs;
use crate::overwrite::{files_of, keep_apart};
use crate::{Outcome, log, table};

/// If so many probes in a row raise no question, its topic has one candidate on this machine.
const MOST_MISSES: usize = 40;

/// Times every choice on sampled shapes, or on those of some models
///
/// Each shape's rows are saved as soon as it is timed, so Ctrl-C loses nothing.
#[derive(clap::Args)]
pub(super) struct Args {
    /// Time these models' shapes, until all are done or the time is up
    #[arg(value_name = "MODEL")]
    models: Vec<PathBuf>,

    #[command(flatten)]
    part: PartArgs,

    /// The file to create or add to
    #[arg(long, short, value_name = "FILE.csv")]
    output: PathBuf,

    /// How long to go on
    #[arg(long, value_name = "S", default_value = "120", value_parser = parse_seconds)]
    seconds: Duration,

    /// Time only these questions [default: all]
    #[arg(long, value_name = "QUESTION", value_delimiter = ',', value_parser = topic_parser())]
    question: Vec<Topic>,

    /// The threads that models will run on [default: every CPU that the process may use]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,

    /// Use no kernel beyond this instruction set [default: GRAPHC_ISA, or the best]
    #[arg(long, value_parser = isa_parser())]
    isa: Option<Isa>,

    #[command(flatten)]
    inputs: InputArgs,
}

fn topic_parser() -> impl TypedValueParser<Value = Topic> {
    PossibleValuesParser::new(Topic::VARIANTS.iter().map(Topic::to_string))
        .try_map(|name| name.parse::<Topic>())
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    let options =
        args.isa.into_iter().fold(Options::new().threads(args.threads.unwrap_or(0)), Options::isa);
    let settings = settings_for(&options)?;
    let topics = if args.question.is_empty() { Topic::VARIANTS } else { &args.question };
    let has_inputs = args.inputs.input.is_some() || !args.inputs.dim.is_empty();
    ensure!(!has_inputs || !args.models.is_empty(), Input, "--input and --dim need a MODEL");
    let mut asked = Asked(Vec::new());
    for path in &args.models {
        let model = args.part.load(path, graphc::Limits::default())?;
        keep_apart(&args.output, files_of(&model).chain(args.inputs.input.clone()))?;
        let mut compile = || {
            let inputs = args.inputs.tensors(&model)?;
            let views = inputs.iter().map(|(name, x)| (name.as_str(), x.view())).collect_vec();
            Trial::new(&Session::new(&model, &options)?, &views)?.run_into(None, Some(&mut asked))
        };
        compile().map_err(|error| error.within(path.display()))?;
    }

    let mut collector = Collector {
        writer: TimingsWriter::open(&args.output, machine(&settings.target))?,
        stopwatch: Stopwatch::new(&settings.target),
        bar: log::progress(ProgressBar::new(1000), "{wide_bar} {percent:>3}%  {msg}"),
        start: Instant::now(),
        duration: args.seconds,
        counts: BTreeMap::new(),
    };
    let outcome = if args.models.is_empty() {
        collector.sample(topics, settings.threads)
    } else {
        let wanted = asked.0.iter().filter(|question| topics.contains(&question.topic()));
        collector.replay(&wanted.unique().collect_vec())
    };
    collector.bar.finish_and_clear();
    outcome?;

    let count = |topic| collector.counts.get(topic).copied().unwrap_or(0).to_string();
    let rows = topics.iter().map(|topic| [topic.to_string(), count(topic)]);
    table::print(out, ["question", ">new shapes"], rows)?;
    Ok(writeln!(out, "\nSaved in {}.", args.output.display())?)
}

/// The questions that models raise.
struct Asked(Vec<Question>);

impl Watcher for Asked {
    fn segment(&mut self, compiled: &Compiled, _: &[TensorView], _: &Sizes) -> Result<()> {
        self.0.extend(compiled.artifact.provenance.notes.iter().filter_map(|note| match note {
            Note::Chose { decision, .. } => Some(decision.question.clone()),
            Note::Skipped { .. } | Note::Refused { .. } => None,
        }));
        Ok(())
    }
}

struct Collector<'a> {
    writer: TimingsWriter,
    stopwatch: Stopwatch<'a>,
    bar: ProgressBar,
    start: Instant,
    duration: Duration,
    counts: BTreeMap<Topic, usize>,
}

impl Collector<'_> {
    fn has_time(&self) -> bool {
        self.start.elapsed() < self.duration
    }

    /// Saves any times, and moves the bar to the share of the time or of the work that is done.
    fn record(&mut self, question: &Question, times: Option<Vec<f64>>, done: f64) -> Result<()> {
        if let Some(sample) = times.and_then(|times| Sample::new(question.clone(), times)) {
            self.writer.add(&sample)?;
            *self.counts.entry(question.topic()).or_default() += 1;
        }
        let done = done.max(self.start.elapsed().div_duration_f64(self.duration));
        self.bar.set_position((done * 1000.0) as u64);
        self.bar.set_message(format!("{} shapes", self.counts.values().sum::<usize>()));
        Ok(())
    }

    /// Shares the time evenly among the topics.
    fn sample(&mut self, topics: &[Topic], threads: usize) -> Result<()> {
        let mut rng = fastrand::Rng::new();
        // No probe stands for a loop.
        let topics = topics.iter().filter(|&&topic| topic != Topic::Unroll);
        let mut turns = topics.map(|&topic| (Duration::ZERO, topic, 0)).collect_vec();
        while self.has_time()
            && let Some((spent, topic, misses)) = turns.iter_mut().min()
        {
            let (start, probe) = (Instant::now(), shapes::draw(*topic, &mut rng));
            *misses += 1;
            if let Some(question) = self.stopwatch.ask(&probe, *topic, threads)? {
                let times = self.stopwatch.time(&probe, &question)?;
                self.record(&question, times, 0.0)?;
                *misses = 0;
            }
            *spent += start.elapsed();
            turns.retain(|&(.., misses)| misses < MOST_MISSES);
        }
        Ok(())
    }

    fn replay(&mut self, questions: &[&Question]) -> Result<()> {
        for (index, question) in questions.iter().enumerate() {
            if !self.has_time() {
                let left = questions.len() - index;
                tracing::warn!("time ran out with {left} shapes left");
                break;
            }
            let times = self.stopwatch.time_question(question)?;
            self.record(question, times, (index + 1) as f64 / questions.len() as f64)?;
        }
        Ok(())
    }
}
