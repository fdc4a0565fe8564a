//! What a pass asks, and the trait that answers.

use std::borrow::Cow;
use std::fmt;

use graphc_ir::{Result, ensure};

/// A kind of choice.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
    serde::Serialize,
    serde::Deserialize,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Topic {
    /// Whether to pad a matmul's operands.
    PadMm,
    /// How a layer norm or RMS norm walks its rows.
    NormStrategy,
    /// Which microkernel (MR × NR) a matmul or conv uses.
    GemmTile,
    /// How a matmul or conv is cut to fit the caches.
    GemmBlocking,
    /// Whether a step is worth several threads.
    Threads,
    /// Whether a loop of a known number of trips is written out.
    Unroll,
}

impl Topic {
    /// How many times faster a choice must be measured to be, to overrule the cost model's.
    pub(crate) fn margin(self) -> f64 {
        // Another NR may mean another copy of the weights, so it has more to prove.
        if self == Self::GemmTile { 1.05 } else { 1.01 }
    }
}

/// One choice that the compiler faces. Every candidate gives the right result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Question {
    topic: Topic,
    features: Vec<(Cow<'static, str>, i64)>,
    candidates: Vec<String>,
}

impl Question {
    #[doc(hidden)]
    pub fn new(
        topic: Topic,
        features: impl IntoIterator<Item = (impl Into<Cow<'static, str>>, i64)>,
        candidates: impl IntoIterator<Item: ToString>,
    ) -> Self {
        let candidates = candidates.into_iter().map(|name| name.to_string()).collect();
        let features = features.into_iter().map(|(name, value)| (name.into(), value)).collect();
        Self { topic, features, candidates }
    }

    /// What is being chosen.
    pub fn topic(&self) -> Topic {
        self.topic
    }

    /// The numbers that describe the case, by name. Later releases may add more.
    pub fn features(&self) -> impl Iterator<Item = (&str, i64)> {
        self.features.iter().map(|(name, value)| (&**name, *value))
    }

    /// One of the [`features`](Self::features).
    pub fn feature(&self, name: &str) -> Option<i64> {
        self.features().find(|&(own, _)| own == name).map(|(_, value)| value)
    }

    /// The names of the possible answers.
    pub fn candidates(&self) -> impl Iterator<Item = &str> {
        self.candidates.iter().map(String::as_str)
    }
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.topic)?;
        self.features().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

/// Checks that a choice or a feature from a file is spelled as the compiler's are.
pub(crate) fn check_name(kind: &str, name: &str) -> Result<()> {
    const LONGEST: usize = 64;
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    let is_name = (1..=LONGEST).contains(&name.len()) && name.bytes().all(is_allowed);
    ensure!(is_name, Input, "{name:?} is not the name of a {kind}");
    Ok(())
}

/// A heuristic's choice.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Answer {
    /// The name of a candidate.
    pub choice: String,
    /// Why, for a person to read.
    pub reason: String,
}

impl Answer {
    /// Chooses the candidate named `choice`.
    pub fn new(choice: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { choice: choice.into(), reason: reason.into() }
    }
}

/// Chooses among ways of computing the same thing.
///
/// An answer that names no candidate, or a panic, counts as being unsure.
pub trait Heuristic: Send + Sync {
    /// What reports call it.
    fn name(&self) -> &str;

    /// Answers, or returns `None` to pass the question to the next heuristic.
    fn choose(&self, question: &Question) -> Option<Answer>;
}
