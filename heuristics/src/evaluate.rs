//! Judging a heuristic by timings.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use crate::{Heuristic, Sample, Timings, Topic};

/// A choice is correct if it takes at most this many times as long as the best.
pub const NEAR_ENOUGH: f64 = 1.02;

/// The time of some choices over that of the best ones. 1 is perfect.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Regret {
    /// The geometric mean over the shapes.
    #[serde(rename = "geomean_regret")]
    pub geomean: f64,
    /// That of the shape which lost most.
    #[serde(rename = "worst_regret")]
    pub worst: f64,
}

impl Regret {
    pub(crate) fn of(regrets: impl IntoIterator<Item = f64>) -> Self {
        let regrets = regrets.into_iter().collect_vec();
        let logarithms: f64 = regrets.iter().map(|regret| regret.ln()).sum();
        Self {
            geomean: (logarithms / regrets.len().max(1) as f64).exp(),
            worst: regrets.into_iter().fold(1.0, f64::max),
        }
    }
}

/// How a heuristic did on one topic. Where it is unsure, the cost model chooses for it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Evaluation {
    /// The time that it loses.
    #[serde(flatten)]
    pub regret: Regret,
    /// The question on which it loses most.
    pub worst_shape: String,
    /// Its answers that are [near enough](NEAR_ENOUGH) to the best.
    pub correct: usize,
    /// Its other answers.
    pub wrong: usize,
    /// The questions that it passed on.
    pub unsure: usize,
    /// For each choice that was fastest, how often each answer was given, or `unsure`.
    pub confusion: BTreeMap<String, BTreeMap<String, usize>>,
    /// The time that the cost model loses.
    pub cost_model: Regret,
    /// The time lost by forcing each choice.
    pub fixed: BTreeMap<String, Regret>,
}

/// Judges `heuristic` on each topic that has timings.
pub fn evaluate(timings: &Timings, heuristic: &dyn Heuristic) -> BTreeMap<Topic, Evaluation> {
    let topics = timings.samples.iter().into_group_map_by(|sample| sample.question().topic());
    topics.into_iter().map(|(topic, samples)| (topic, judge(&samples, heuristic))).collect()
}

fn judge(samples: &[&Sample], heuristic: &dyn Heuristic) -> Evaluation {
    let always = |choice| Regret::of(samples.iter().map(|sample| sample.regret(choice)));
    let choices = samples.iter().flat_map(|sample| sample.question().candidates()).unique();
    let (mut regrets, mut confusion) = (Vec::new(), BTreeMap::<_, BTreeMap<_, _>>::new());
    let (mut correct, mut wrong, mut unsure) = (0, 0, 0);
    for sample in samples {
        let choice = heuristic.choose(sample.question()).map(|answer| answer.choice);
        let choice = choice.filter(|choice| sample.time(choice).is_some());
        let regret = sample.regret(choice.as_deref());
        match choice {
            None => unsure += 1,
            Some(_) if regret <= NEAR_ENOUGH => correct += 1,
            Some(_) => wrong += 1,
        }
        let answers = confusion.entry(sample.best().0.to_owned()).or_default();
        *answers.entry(choice.unwrap_or_else(|| "unsure".to_owned())).or_default() += 1;
        regrets.push(regret);
    }
    let worst = regrets.iter().position_max_by(|a, b| a.total_cmp(b)).expect("there are samples");
    Evaluation {
        regret: Regret::of(regrets),
        worst_shape: samples[worst].question().to_string(),
        correct,
        wrong,
        unsure,
        confusion,
        cost_model: always(None),
        fixed: choices.map(|choice| (choice.to_owned(), always(Some(choice)))).collect(),
    }
}
