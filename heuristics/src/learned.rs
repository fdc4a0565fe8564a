//! Decision trees, and the JSON file that holds them.

use std::collections::BTreeMap;
use std::path::Path;

use graphc_ir::{Result, error, text};
use serde::{Deserialize, Serialize};

use crate::question::check_name;
use crate::{Answer, Heuristic, Machine, Question, Topic, check_version};

/// The newest version of the file that can be read, and the one that is written.
const VERSION: u32 = 1;

/// A decision tree for one topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Tree {
    /// Passes the question on.
    Unsure,
    /// Makes a choice that did best on this many measured shapes, taken together.
    Choose { choice: String, shapes: usize },
    /// Goes on by one of the question's features.
    If { feature: String, at_most: i64, then: Box<Tree>, otherwise: Box<Tree> },
}

impl Tree {
    /// The answer, unless it is unsure, a feature is missing or the choice is no candidate.
    pub fn answer(&self, question: &Question) -> Option<Answer> {
        let (mut tree, mut path) = (self, Vec::new());
        loop {
            match tree {
                Self::Unsure => return None,
                Self::Choose { choice, shapes } => {
                    let cases = if path.is_empty() { "" } else { " with " };
                    let reason =
                        format!("it did best on {shapes} shapes{cases}{}", path.join(", "));
                    let is_candidate = question.candidates().any(|name| name == choice);
                    return is_candidate.then(|| Answer::new(choice, reason));
                }
                Self::If { feature, at_most, then, otherwise } => {
                    let holds = question.feature(feature)? <= *at_most;
                    path.push(format!("{feature} {} {at_most}", if holds { "<=" } else { ">" }));
                    tree = if holds { then } else { otherwise };
                }
            }
        }
    }

    /// A misspelt choice or feature would silently make the tree unsure.
    fn check_names(&self) -> Result<()> {
        match self {
            Self::Unsure => Ok(()),
            Self::Choose { choice, .. } => check_name("choice", choice),
            Self::If { feature, then, otherwise, .. } => {
                check_name("feature", feature).and(then.check_names()).and(otherwise.check_names())
            }
        }
    }

    /// The number of its leaves.
    pub fn leaves(&self) -> usize {
        match self {
            Self::If { then, otherwise, .. } => then.leaves() + otherwise.leaves(),
            _ => 1,
        }
    }
}

/// A heuristic that was learned from timings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Learned {
    /// Where the timings were taken.
    pub machine: Machine,
    /// It is unsure of any topic that has no tree.
    pub trees: BTreeMap<Topic, Tree>,
}

impl Learned {
    /// Reads a file. If it was learned on another machine, this warns and returns `None`.
    pub fn load_for(path: &Path, machine: &Machine) -> Result<Option<Self>> {
        let learned =
            Self::parse(&text::read(path)?.0).map_err(|error| error.within(path.display()))?;
        if learned.machine != *machine {
            let (path, other) = (path.display(), &learned.machine);
            tracing::warn!("{path} is set aside: it was learned on {other}, and not on {machine}");
            return Ok(None);
        }
        Ok(Some(learned))
    }

    /// Reads the text of a file.
    pub fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(expecting = "an object with a version")]
        struct Versioned {
            version: f64,
        }
        let malformed =
            |cause| error!(Input, "this is not a heuristic from `graphc tune train`: {cause}");
        let Versioned { version } = serde_json::from_str(text).map_err(malformed)?;
        check_version("this heuristic has", version, VERSION)?;
        let learned: Self = serde_json::from_str(text).map_err(malformed)?;
        learned.trees.values().try_for_each(Tree::check_names)?;
        Ok(learned)
    }

    /// The text of its file.
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct Versioned<'a> {
            version: u32,
            #[serde(flatten)]
            learned: &'a Learned,
        }
        let file = Versioned { version: VERSION, learned: self };
        serde_json::to_string_pretty(&file).expect("every key is a string") + "\n"
    }
}

impl Heuristic for Learned {
    fn name(&self) -> &str {
        "learned tree"
    }

    fn choose(&self, question: &Question) -> Option<Answer> {
        self.trees.get(&question.topic())?.answer(question)
    }
}
