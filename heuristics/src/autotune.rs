//! Answering by timing the candidates.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use crate::{Answer, Heuristic, Question, Sample};

type Measure = dyn Fn(&Question) -> Option<Vec<f64>> + Send + Sync;

/// Times the candidates of each question once, and remembers its answer.
pub struct Autotune {
    measure: Box<Measure>,
    /// Held while measuring, since two measurements at once would disturb each other.
    answers: Mutex<HashMap<Question, Option<Answer>>>,
}

impl Autotune {
    /// `measure` gives the nanoseconds of each candidate, or `None` if it can't time them.
    pub fn new(measure: impl Fn(&Question) -> Option<Vec<f64>> + Send + Sync + 'static) -> Self {
        Self { measure: Box::new(measure), answers: Mutex::default() }
    }

    fn time(&self, question: &Question) -> Option<Answer> {
        let sample = Sample::new(question.clone(), (self.measure)(question)?)?;
        let (usual, (best, least)) = (sample.usual_choice(), sample.best());
        let ratio = sample.time(&usual)? / least;
        Some(if ratio > question.topic().margin() {
            let micros = least / 1e3;
            Answer::new(best, format!("it took {micros:.2} µs, and {usual} {ratio:.2} times that"))
        } else {
            Answer::new(
                usual,
                format!("it took {:.2} µs, and no other was clearly faster", ratio * least / 1e3),
            )
        })
    }
}

impl Heuristic for Autotune {
    fn name(&self) -> &str {
        "autotune"
    }

    fn choose(&self, question: &Question) -> Option<Answer> {
        let mut answers = self.answers.lock().unwrap_or_else(PoisonError::into_inner);
        answers.entry(question.clone()).or_insert_with(|| self.time(question)).clone()
    }
}
