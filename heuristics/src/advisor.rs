//! Putting a question to one heuristic after another.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::{Answer, CostModel, Heuristic, Question, Topic};

/// A question, and how it was settled.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Decision {
    pub question: Question,
    /// The position of the chosen candidate.
    pub index: usize,
    pub answer: Answer,
    /// The name of the heuristic that answered.
    pub by: String,
}

/// Heuristics in the order in which they are asked. The cost model comes after them all.
#[derive(Clone, Default)]
pub struct Advisor(pub Vec<Arc<dyn Heuristic>>);

impl Advisor {
    /// The first usable answer to a question that has at least one candidate.
    pub fn decide(&self, question: Question) -> Decision {
        let ask = |heuristic: &dyn Heuristic| {
            let reply = || Some((heuristic.choose(&question)?, heuristic.name().to_owned()));
            let (answer, by) = catch_unwind(AssertUnwindSafe(reply)).ok()??;
            let index = question.candidates().position(|name| name == answer.choice);
            if index.is_none() {
                tracing::warn!(
                    "{by} chose {:?}, which is no candidate of {question}",
                    answer.choice
                );
            }
            Some((index?, answer, by))
        };
        let (index, answer, by) = (self.0.iter().find_map(|heuristic| ask(&**heuristic)))
            .or_else(|| ask(&CostModel))
            .expect("the cost model answers every question");
        Decision { question, index, answer, by }
    }
}

/// Always makes one choice, wherever it is a candidate.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Forced {
    pub topic: Topic,
    pub choice: String,
}

impl Heuristic for Forced {
    fn name(&self) -> &str {
        "force"
    }

    fn choose(&self, question: &Question) -> Option<Answer> {
        (question.topic() == self.topic && question.candidates().any(|name| name == self.choice))
            .then(|| Answer::new(&self.choice, "the user said so"))
    }
}
