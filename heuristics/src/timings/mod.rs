//! Measured times of choices, and the CSV file that holds them: a row per shape and choice.

mod read;
mod write;

use std::fmt;

pub use write::TimingsWriter;

use crate::{Advisor, Question};

/// The newest version of the file that can be read, and the one that is written.
const VERSION: u32 = 1;

const COLUMNS: [&str; 7] =
    ["version", "cpu", "isa", "question", "features", "choice", "nanoseconds"];

/// What timings were taken on, and so what they hold for.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Machine {
    /// The processor's model.
    pub cpu: String,
    /// The most capable instruction set that was in use.
    pub isa: String,
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with {}", self.cpu, self.isa)
    }
}

/// A question, and how long each of its candidates took.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    question: Question,
    nanoseconds: Vec<f64>,
}

impl Sample {
    /// `None` unless there are candidates, and each has a positive time.
    pub fn new(question: Question, nanoseconds: Vec<f64>) -> Option<Self> {
        let is_sound = question.candidates().count() == nanoseconds.len()
            && !nanoseconds.is_empty()
            && nanoseconds.iter().all(|time| time.is_finite() && *time > 0.0);
        is_sound.then_some(Self { question, nanoseconds })
    }

    /// What was asked.
    pub fn question(&self) -> &Question {
        &self.question
    }

    /// Each candidate, with its nanoseconds.
    pub fn times(&self) -> impl Iterator<Item = (&str, f64)> {
        self.question.candidates().zip(self.nanoseconds.iter().copied())
    }

    /// The nanoseconds of `choice`, if it is a candidate.
    pub fn time(&self, choice: &str) -> Option<f64> {
        self.times().find(|&(name, _)| name == choice).map(|(_, time)| time)
    }

    /// The fastest candidate, with its nanoseconds.
    pub fn best(&self) -> (&str, f64) {
        self.times().min_by(|a, b| a.1.total_cmp(&b.1)).expect("there is a candidate")
    }

    /// What the cost model chooses.
    pub(crate) fn usual_choice(&self) -> String {
        Advisor::default().decide(self.question.clone()).answer.choice
    }

    /// The time of `choice` over the best. If it is no candidate, the cost model chooses.
    pub(crate) fn regret(&self, choice: Option<&str>) -> f64 {
        let time =
            choice.and_then(|name| self.time(name)).or_else(|| self.time(&self.usual_choice()));
        time.expect("the cost model chooses a candidate") / self.best().1
    }
}

/// The contents of a file of timings.
#[derive(Clone, Debug, PartialEq)]
pub struct Timings {
    /// Where they were taken.
    pub machine: Machine,
    /// One for each distinct question, in an order that does not depend on that of the rows.
    pub samples: Vec<Sample>,
}
