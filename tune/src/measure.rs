//! Compiling a probe once for each candidate, and racing the results.
//!
//! The candidates take turns, and are compared within each round. A shared machine changes speed
//! from moment to moment, so their fastest runs alone would reward whichever was lucky once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use graphc_driver::{Artifact, Host, Level, compile};
use graphc_heuristics::{Advisor, Forced, Question, Topic};
use graphc_ir::{Limits, Result, Sizes, Type, text};
use graphc_passes::{Note, PASSES, Precision, Settings};
use graphc_plan::Weight;
use graphc_plan::machine::Target;
use graphc_runtime::{Executable, Memory, Pool, Snapshot, WeightStore, Workspace};
use itertools::Itertools;

use crate::probe::{Matmul, Probe, SUBJECT};

/// A race goes on beyond the least number of rounds while there is time.
const LEAST_ROUNDS: usize = 7;
const MOST_ROUNDS: usize = 100;
const TIME_PER_CANDIDATE: Duration = Duration::from_millis(8);

/// A candidate that is this many times slower than another in three rounds running drops out.
const HOPELESS: f64 = 1.6;

/// A run shorter than this is repeated before it is timed, to warm its code.
const BRIEF_NANOSECONDS: f64 = 100e3;

/// Each byte of an input. As any float type it is a small, normal number.
const FILLING: u8 = 0x3c;

/// Times probes on one target.
pub struct Stopwatch<'a> {
    target: &'a Target,
    workspace: Workspace,
    store: WeightStore,
    /// Memory that is read only to push weights out of the L2 caches.
    ballast: Vec<u8>,
}

impl<'a> Stopwatch<'a> {
    /// A stopwatch that has made no weight yet.
    pub fn new(target: &'a Target) -> Self {
        let ballast = vec![FILLING; 2 * target.caches.l2];
        Self { target, workspace: Workspace::default(), store: WeightStore::default(), ballast }
    }

    /// The nanoseconds of each candidate, unless no probe raises a question like this one.
    pub fn time_question(&mut self, question: &Question) -> Result<Option<Vec<f64>>> {
        Probe::of(question).map_or(Ok(None), |probe| self.time(&probe, question))
    }

    /// The question on `topic` that `probe` raises, if it raises one.
    pub fn ask(&self, probe: &Probe, topic: Topic, threads: usize) -> Result<Option<Question>> {
        let graph = text::parse(&probe.source(), None, Limits::default())?;
        Ok(asked(&compile(graph, &self.settings(probe, topic, threads), Level::Plan)?, topic)
            .cloned())
    }

    /// The nanoseconds that `probe` takes with each candidate, if it has them all.
    pub fn time(&mut self, probe: &Probe, question: &Question) -> Result<Option<Vec<f64>>> {
        // A choice that may order a sum is not told the thread count, and is timed on one thread.
        let (topic, threads) =
            (question.topic(), question.feature("threads").unwrap_or(1) as usize);
        let graph = text::parse(&probe.source(), None, Limits::default())?;
        let (mut settings, mut executables) = (self.settings(probe, topic, threads), Vec::new());
        let pool = Pool::new(threads);
        for choice in question.candidates() {
            settings.advisor = Advisor(vec![Arc::new(Forced { topic, choice: choice.to_owned() })]);
            let artifact = compile(graph.clone(), &settings, Level::Code)?;
            if !asked(&artifact, topic).is_some_and(|asked| asked.candidates().contains(&choice)) {
                return Ok(None);
            }
            let host = Host::new(&settings, &self.store, &pool);
            executables.extend(artifact.load(host)?);
        }
        let Some(plan) = executables.first().map(Executable::plan) else { return Ok(None) };
        let weight_bytes: usize = plan.weights.iter().map(Weight::bytes).sum();
        let track = Track {
            inputs: memory_for(&plan.inputs)?,
            outputs: memory_for(&plan.outputs)?,
            pool,
            // A model with weights of this size has too many of them for L2.
            has_cold_weights: matches!(probe, Probe::Matmul(_))
                && weight_bytes >= self.target.caches.l2 / 16,
            // Padding moves work into the steps before and after.
            times_every_step: topic == Topic::PadMm,
        };
        self.race(&executables, track).map(Some)
    }

    /// Settings under which a probe is lowered as it is written.
    fn settings(&self, probe: &Probe, topic: Topic, threads: usize) -> Settings {
        let is_needed =
            |pass: &str| pass == "precision" || (pass, topic) == ("pad-mm", Topic::PadMm);
        let disabled = PASSES.iter().map(|pass| pass.name).filter(|pass| !is_needed(pass));
        let disabled = disabled.map(str::to_owned).collect();
        let mut settings = Settings { threads, disabled, ..Settings::new(self.target.clone()) };
        if let Probe::Matmul(Matmul { weight_bits: 16, activation_bits, .. }) = *probe {
            if activation_bits == 16 {
                settings.precision = Precision::Bf16;
            }
            // Weights stay narrow only in a model that outgrows the last cache.
            settings.target.caches.l3 = 0;
        }
        settings
    }

    fn race(&mut self, executables: &[Executable], mut track: Track) -> Result<Vec<f64>> {
        let mut times = vec![Vec::<f64>::new(); executables.len()];
        let mut running = (0..executables.len()).collect_vec();
        for executable in executables {
            executable.prepare(&mut self.workspace, &Sizes::new(), track.pool.threads())?;
        }
        // The first run of all pays for the page faults.
        track.run(&executables[0], &mut self.workspace)?;
        let end = Instant::now() + TIME_PER_CANDIDATE * executables.len() as u32;
        for round in
            (0..MOST_ROUNDS).take_while(|&round| round < LEAST_ROUNDS || Instant::now() < end)
        {
            for &index in &running {
                if times[index].last().is_some_and(|&time| time < BRIEF_NANOSECONDS) {
                    track.run(&executables[index], &mut self.workspace)?;
                }
                if track.has_cold_weights {
                    let read = |_, _| _ = std::hint::black_box(self.ballast.contains(&0));
                    track.pool.run(track.pool.threads(), 1, &read);
                }
                times[index].push(track.run(&executables[index], &mut self.workspace)?);
            }
            let rivals = running.clone();
            let trails = |own: usize, rival: usize| {
                round >= 2
                    && (round - 2..=round).all(|at| times[own][at] > HOPELESS * times[rival][at])
            };
            running.retain(|&own| !rivals.iter().any(|&rival| trails(own, rival)));
            running.rotate_left(1);
        }
        Ok(compare(&times, &times[running[0]]))
    }
}

/// Each candidate's usual ratio to one that ran in every round, times a fast run of that one.
fn compare(times: &[Vec<f64>], reference: &[f64]) -> Vec<f64> {
    let fast = mean_between(reference.iter().copied(), 0.0, 0.25);
    let ratio = |own: &[f64]| mean_between(own.iter().zip(reference).map(|(a, b)| a / b), 0.3, 0.7);
    times.iter().map(|own| fast * ratio(own)).collect()
}

/// The mean between two quantiles. Unlike a single value, it is finer than the clock's steps.
fn mean_between(values: impl Iterator<Item = f64>, low: f64, high: f64) -> f64 {
    let sorted = values.sorted_by(f64::total_cmp).collect_vec();
    let count = sorted.len() as f64;
    let part = &sorted[(low * count) as usize..(high * count).ceil() as usize];
    part.iter().sum::<f64>() / part.len() as f64
}

/// The question on `topic` that compiling raised about a probe's subject.
fn asked(artifact: &Artifact, topic: Topic) -> Option<&Question> {
    artifact.provenance.notes.iter().rev().find_map(|note| match note {
        Note::Chose { label, decision } if label.as_deref() == Some(SUBJECT) => {
            Some(&decision.question).filter(|question| question.topic() == topic)
        }
        Note::Chose { .. } | Note::Skipped { .. } | Note::Refused { .. } => None,
    })
}

fn memory_for(ports: &[(String, Type)]) -> Result<Vec<Memory>> {
    let filled = |(_, ty): &(String, Type)| {
        let mut memory =
            Memory::new(ty.bytes().as_usize().expect("a probe has no symbolic dimension"))?;
        memory.bytes_mut().fill(FILLING);
        Ok(memory)
    };
    ports.iter().map(filled).collect()
}

/// What all the candidates of one probe run on.
struct Track {
    inputs: Vec<Memory>,
    outputs: Vec<Memory>,
    pool: Pool,
    has_cold_weights: bool,
    /// Otherwise only the last step is timed.
    times_every_step: bool,
}

impl Track {
    /// Runs a compiled form of the probe once, and returns its nanoseconds.
    fn run(&mut self, executable: &Executable, workspace: &mut Workspace) -> Result<f64> {
        let address = |memory: &mut Memory| memory.bytes_mut().as_mut_ptr().expose_provenance();
        let [inputs, outputs] = [&mut self.inputs, &mut self.outputs]
            .map(|all| all.iter_mut().map(address).collect_vec());
        let (sizes, steps) = (Sizes::new(), executable.plan().steps.len());
        let first_timed = if self.times_every_step { 0 } else { steps - 1 };
        executable.prepare(workspace, &sizes, self.pool.threads())?;
        let (mut start, mut end) = (Instant::now(), None);
        let mut observer = |step: usize, _: &Snapshot| {
            if step + 1 == first_timed {
                start = Instant::now();
            } else if step + 1 == steps {
                end = Some(Instant::now());
            }
            Ok(())
        };
        // SAFETY: a probe has no symbols, and so no guards. Each address is that of aligned memory
        // of its port's size, which this track owns and which holds valid numbers.
        unsafe {
            executable.run(
                workspace,
                &sizes,
                (&inputs, &outputs),
                &self.pool,
                Some(&mut observer),
            )?;
        }
        Ok(end.map_or(0, |end| (end - start).as_nanos()).max(1) as f64)
    }
}
