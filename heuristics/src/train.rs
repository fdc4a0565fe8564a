//! Fitting decision trees to timings.
//!
//! A tree only has to correct the cost model. It is grown to predict how each choice compares
//! with the cost model's, and pruned by the time that its answers lose, with being unsure as one
//! of the answers. How hard to prune is settled on shapes that are held out.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::{Learned, Regret, Sample, Timings, Topic, Tree};

const FOLDS: usize = 5;
const MOST_DEPTH: usize = 8;
const LEAST_LEAF: usize = 3;

/// What a leaf must save to be kept, as a sum of logarithms of time. The last keeps none.
const PRICES: [f64; 7] = [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, f64::INFINITY];

/// How much slower than the cost model's a choice is no longer matters to growth beyond this.
const HOPELESS: f64 = 0.1;

/// How the tree of one topic came out.
#[derive(Clone, Debug, PartialEq)]
pub struct Training {
    /// The shapes that it was fitted to.
    pub shapes: usize,
    /// That of trees which had not seen the shape that they were judged on.
    pub held_out: Regret,
    /// That of the cost model alone.
    pub cost_model: Regret,
}

/// Fits a tree for each topic that has timings.
pub fn train(timings: &Timings) -> (Learned, BTreeMap<Topic, Training>) {
    let mut learned = Learned { machine: timings.machine.clone(), trees: BTreeMap::new() };
    let mut reports = BTreeMap::new();
    for (topic, samples) in timings.samples.iter().into_group_map_by(|x| x.question().topic()) {
        let (tree, report) = fit(topic, &samples);
        learned.trees.insert(topic, tree);
        reports.insert(topic, report);
    }
    (learned, reports)
}

fn fit(topic: Topic, samples: &[&Sample]) -> (Tree, Training) {
    let questions = || samples.iter().map(|sample| sample.question());
    let grower = Grower {
        choices: questions().flat_map(|x| x.candidates()).sorted().dedup().collect(),
        features: questions().flat_map(|x| x.features()).map(|x| x.0).sorted().dedup().collect(),
        margin: topic.margin().ln(),
    };
    let cases = samples.iter().map(|sample| grower.case(sample)).collect_vec();

    // A sample is a whole shape with all its choices, so no shape is on both sides.
    let mut regrets = PRICES.map(|_| Vec::new());
    for fold in 0..FOLDS {
        let (held_out, seen): (Vec<_>, Vec<_>) = (0..cases.len()).partition(|i| i % FOLDS == fold);
        let grown = grower.grow(seen.iter().map(|&index| &cases[index]).collect(), 0);
        for (price, regrets) in PRICES.into_iter().zip(&mut regrets) {
            let (tree, _) = grown.prune(price);
            regrets.extend(held_out.iter().map(|&index| {
                let answer = tree.answer(samples[index].question());
                samples[index].regret(answer.as_ref().map(|answer| &*answer.choice))
            }));
        }
    }
    // Among equals, the highest price gives the smallest tree.
    let judged = PRICES.into_iter().zip(regrets.map(Regret::of)).rev();
    let (price, held_out) =
        judged.min_by(|a, b| a.1.geomean.total_cmp(&b.1.geomean)).expect("there are prices");
    let cost_model = Regret::of(samples.iter().map(|sample| sample.regret(None)));
    let (tree, _) = grower.grow(cases.iter().collect(), 0).prune(price);
    (tree, Training { shapes: samples.len(), held_out, cost_model })
}

/// A sample as numbers.
struct Case {
    features: Vec<Option<i64>>,
    /// For each choice, the logarithm of its time over that of the cost model's choice.
    losses: Vec<f64>,
}

struct Grower<'a> {
    choices: Vec<&'a str>,
    features: Vec<&'a str>,
    margin: f64,
}

/// A node of a tree that is not yet pruned.
struct Grown<'a> {
    /// Its best choice as a leaf, with the sum of its losses.
    choice: &'a str,
    loss: f64,
    shapes: usize,
    split: Option<(&'a str, i64, Box<[Grown<'a>; 2]>)>,
}

impl<'a> Grower<'a> {
    fn case(&self, sample: &Sample) -> Case {
        let usual_choice = sample.usual_choice();
        let usual = sample.regret(Some(&usual_choice)) * sample.best().1;
        let loss = |&choice: &&str| match sample.time(choice) {
            Some(time) if choice != usual_choice => (time / usual).ln() + self.margin,
            _ => 0.0,
        };
        Case {
            features: self.features.iter().map(|name| sample.question().feature(name)).collect(),
            losses: self.choices.iter().map(loss).collect(),
        }
    }

    fn grow(&self, cases: Vec<&Case>, depth: usize) -> Grown<'a> {
        let total = |choice: usize| cases.iter().map(|case| case.losses[choice]).sum::<f64>();
        let totals = self.choices.iter().enumerate().map(|(index, &name)| (name, total(index)));
        let (choice, loss) = totals.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are choices");
        let splits = (0..self.features.len())
            .filter(|_| depth < MOST_DEPTH && cases.len() >= 2 * LEAST_LEAF)
            .filter_map(|feature| Some((feature, self.threshold(&cases, feature)?)));
        let split = splits.max_by(|a, b| a.1.1.total_cmp(&b.1.1)).map(|(feature, (at_most, _))| {
            let (low, high) =
                cases.iter().partition(|case| case.features[feature] <= Some(at_most));
            let sides = [low, high].map(|side| self.grow(side, depth + 1));
            (self.features[feature], at_most, Box::new(sides))
        });
        Grown { choice, loss, shapes: cases.len(), split }
    }

    /// Where a feature best separates the losses, and a score that grows with the variance that
    /// this explains. `None` if some case lacks the feature.
    fn threshold(&self, cases: &[&Case], feature: usize) -> Option<(i64, f64)> {
        let valued = cases.iter().map(|&case| Some((case.features[feature]?, case)));
        let mut sorted = valued.collect::<Option<Vec<_>>>()?;
        sorted.sort_by_key(|&(value, _)| value);
        let add = |sums: &mut [f64], case: &Case, sign: f64| {
            sums.iter_mut()
                .zip(&case.losses)
                .for_each(|(sum, loss)| *sum += sign * loss.min(HOPELESS));
        };
        let energy =
            |sums: &[f64], count: usize| sums.iter().map(|x| x * x).sum::<f64>() / count as f64;
        let [mut low, mut high] = [(); 2].map(|()| vec![0.0; self.choices.len()]);
        cases.iter().for_each(|case| add(&mut high, case, 1.0));

        let pairs = sorted.iter().tuple_windows().zip(1..);
        let thresholds = pairs.filter_map(|((&(value, case), &(next, _)), below)| {
            add(&mut low, case, 1.0);
            add(&mut high, case, -1.0);
            let above = cases.len() - below;
            (value < next && below.min(above) >= LEAST_LEAF)
                .then(|| (value.midpoint(next - 1), energy(&low, below) + energy(&high, above)))
        });
        thresholds.max_by(|a, b| a.1.total_cmp(&b.1))
    }
}

impl Grown<'_> {
    /// The subtree that loses least when an answer costs `price` and a split a quarter of that.
    fn prune(&self, price: f64) -> (Tree, f64) {
        let mut best = (Tree::Unsure, 0.0);
        if self.loss + price < 0.0 {
            let leaf = Tree::Choose { choice: self.choice.to_owned(), shapes: self.shapes };
            best = (leaf, self.loss + price);
        }
        if let Some((feature, at_most, sides)) = &self.split {
            let [(then, low), (otherwise, high)] = sides.each_ref().map(|side| side.prune(price));
            let loss = low + high + price / 4.0;
            if loss < best.1 {
                let (then, otherwise) = (Box::new(then), Box::new(otherwise));
                let feature = (*feature).to_owned();
                best = (Tree::If { feature, at_most: *at_most, then, otherwise }, loss);
            }
        }
        best
    }
}
