//! The report on a compiled model: what was fused, chosen and refused.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Display, Formatter};
use std::hash::Hash;
use std::sync::Arc;

use graphc_driver::Provenance;
use graphc_heuristics::Decision;
use graphc_ir::{Graph, Name, Op, Result, Sizes};
use graphc_passes::Note;
use graphc_plan::{HostWork, Plan, Weight, Work};
use itertools::Itertools;
use serde::{Serialize, Serializer};

use crate::session::{Compiled, Watcher};
use crate::{Isa, Session, State, TensorView, Topic};

const MOST_LISTED_STEPS: usize = 4;

impl Session {
    /// Compiles what a run on these inputs would need, and describes it for a person: each step
    /// with its nodes and kernels, each choice with its reason, and each fusion that was refused.
    ///
    /// The wording may change in any release.
    pub fn explain(&self, inputs: &[(&str, TensorView)]) -> Result<String> {
        let mut report = Explanation::new(self);
        self.watch(inputs, None, Some(&mut report)).map(|()| report.to_string())
    }
}

impl State {
    /// As [`Session::explain`], for the next run through this state.
    pub fn explain(&mut self, inputs: &[(&str, TensorView)]) -> Result<String> {
        let mut report = Explanation::new(self.session());
        self.watch(inputs, None, Some(&mut report)).map(|()| report.to_string())
    }
}

/// The report as data. Its fields are the keys of `graphc explain --json`.
#[derive(Serialize)]
pub struct Explanation {
    isa: String,
    threads: usize,
    segments: Vec<Segment>,
}

/// The part of a model between two graph breaks.
#[derive(Serialize)]
struct Segment {
    specialised_on: BTreeMap<String, i64>,
    size_hints: BTreeMap<String, i64>,
    guards: Vec<String>,
    nodes_imported: usize,
    nodes_optimised: usize,
    weight_bytes: usize,
    /// `None` if the interpreter runs the whole graph.
    steps: Option<Vec<Step>>,
    skipped: Vec<Labelled<Skip>>,
    choices: Vec<Labelled<Choice>>,
    refusals: Vec<Labelled<Refusal>>,
}

type Step = Labelled<Nest>;

/// An entry, and the label of the node that it is about. Equal layers differ only in that.
#[derive(Serialize, PartialEq, Eq, Hash)]
struct Labelled<T> {
    label: Option<String>,
    #[serde(flatten)]
    entry: T,
}

#[derive(Serialize, PartialEq, Eq, Hash)]
struct Nest {
    summary: String,
    nodes: Vec<String>,
    kernels: Vec<Kernel>,
    interpreted: bool,
    /// Those of a loop or a branch.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    bodies: Vec<BodySteps>,
}

#[derive(Serialize, PartialEq, Eq, Hash)]
struct BodySteps {
    when: &'static str,
    steps: Vec<Step>,
}

#[derive(Serialize, PartialEq, Eq, Hash)]
struct Kernel {
    name: String,
    tuned: bool,
}

#[derive(Serialize, PartialEq, Eq, Hash)]
struct Choice {
    question: Topic,
    #[serde(serialize_with = "as_map")]
    features: Vec<(String, i64)>,
    candidates: Vec<String>,
    choice: String,
    by: String,
    reason: String,
}

/// The matmuls, convs and attentions that compute only some rows.
#[derive(Serialize, PartialEq, Eq, Hash)]
struct Skip {
    gemms: usize,
    rows: String,
}

#[derive(Serialize, PartialEq, Eq, Hash)]
struct Refusal {
    what: String,
    why: String,
}

fn as_map<S: Serializer>(pairs: &[(String, i64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(name, value)| (name, value)))
}

impl Explanation {
    pub(crate) fn new(session: &Session) -> Self {
        let settings = &session.0.settings;
        let isa = settings.target.isa.to_string();
        Self { isa, threads: settings.threads, segments: Vec::new() }
    }
}

impl Watcher for Explanation {
    fn segment(&mut self, compiled: &Compiled, _: &[TensorView], _: &Sizes) -> Result<()> {
        self.segments.push(Segment::of(compiled));
        Ok(())
    }

    fn restart(&mut self) {
        self.segments.clear();
    }
}

impl Segment {
    fn of(compiled: &Compiled) -> Self {
        let Provenance { imported, optimised, notes } = &compiled.artifact.provenance;
        let plan = compiled.executable.as_ref().map(|executable| executable.plan());
        let by_name =
            |sizes: &Sizes| sizes.iter().map(|(name, &size)| (name.to_string(), size)).collect();
        let computed = |graph: &Graph| {
            graph.computed_values().filter(|&x| !matches!(graph[x].op, Op::Input(..))).count()
        };
        let (mut skipped, mut choices, mut refusals) = (Vec::new(), Vec::new(), Vec::new());
        for note in notes {
            match note {
                Note::Chose { label, decision } => choices.push(labelled(label, decision.into())),
                Note::Skipped { label, gemms, rows } => {
                    skipped.push(labelled(label, Skip { gemms: *gemms, rows: rows.clone() }));
                }
                Note::Refused { label, what, why } => {
                    refusals
                        .push(labelled(label, Refusal { what: what.clone(), why: why.clone() }));
                }
            }
        }
        let weights =
            plan.iter().flat_map(|plan| plan.with_bodies()).flat_map(|plan| &plan.weights);
        choices.sort_by_key(|choice: &Labelled<Choice>| choice.entry.question);
        Self {
            specialised_on: by_name(&compiled.bound),
            size_hints: by_name(optimised.extents().symbols()),
            guards: optimised.extents().guards().iter().map(ToString::to_string).collect(),
            nodes_imported: computed(imported),
            nodes_optimised: computed(optimised),
            weight_bytes: weights.unique().map(Weight::bytes).sum(),
            steps: plan.map(|plan| steps(plan, optimised)),
            skipped,
            choices,
            refusals,
        }
    }
}

fn labelled<T>(label: &Option<Arc<str>>, entry: T) -> Labelled<T> {
    Labelled { label: label.as_deref().map(str::to_owned), entry }
}

fn steps(plan: &Plan, graph: &Graph) -> Vec<Step> {
    plan.steps.iter().map(|own| step(own, plan, graph)).collect()
}

fn step(step: &graphc_plan::Step, plan: &Plan, graph: &Graph) -> Step {
    let mut bodies = Vec::new();
    if let Work::Host(HostWork::Control(position)) = step.nest.work {
        let (control, source) = (&plan.controls[position], graph.control(step.nodes[0]));
        let pairs = control.bodies.iter().zip(source.iter().flat_map(|source| &source.bodies));
        let body = |(at, (plan, graph)): (usize, (&Arc<Plan>, &graphc_ir::Body))| BodySteps {
            when: control.flow.describe(at),
            steps: steps(plan, graph),
        };
        bodies.extend(pairs.enumerate().map(body));
    }
    let ops = step.nodes.iter().sorted().map(|&value| &graph[value].op);
    let nodes = ops.filter(|op| !matches!(op, Op::Constant(_))).map(|op| op.name().to_string());
    let kernels = step.nest.kernels().into_iter().unique();
    let kernels =
        kernels.map(|it| Kernel { name: it.to_string(), tuned: it.isa != Isa::Reference });
    let nest = Nest {
        summary: step.nest.summary(),
        nodes: nodes.collect(),
        kernels: kernels.collect(),
        interpreted: matches!(step.nest.work, Work::Host(HostWork::Interpret(..))),
        bodies,
    };
    labelled(&step.label, nest)
}

impl From<&Decision> for Choice {
    fn from(Decision { question, answer, by, .. }: &Decision) -> Self {
        Self {
            question: question.topic(),
            features: question.features().map(|(name, value)| (name.to_owned(), value)).collect(),
            candidates: question.candidates().map(str::to_owned).collect(),
            choice: answer.choice.clone(),
            by: by.clone(),
            reason: answer.reason.clone(),
        }
    }
}

/// A number with its noun.
struct Count(usize, &'static str);

impl Display for Count {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.0, self.1, if self.0 == 1 { "" } else { "s" })
    }
}

/// Gathers the values that have equal keys, in the order in which the keys first come.
pub fn fold<K: Clone + Eq + Hash, V>(pairs: impl IntoIterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let (mut groups, mut positions) = (Vec::<(K, Vec<V>)>::new(), HashMap::new());
    for (key, value) in pairs {
        let position = *positions.entry(key).or_insert_with_key(|key| {
            groups.push((key.clone(), Vec::new()));
            groups.len() - 1
        });
        groups[position].1.push(value);
    }
    groups
}

/// Each distinct entry, with its positions, and words on where it came first and how often.
fn distinct<T: Eq + Hash>(all: &[Labelled<T>]) -> impl Iterator<Item = (&T, Vec<usize>, String)> {
    fold(all.iter().map(|it| &it.entry).zip(0..)).into_iter().map(|(entry, positions)| {
        let first = positions.iter().find_map(|&at: &usize| all[at].label.as_deref());
        let places = match (first, positions.len()) {
            (Some(label), 1) => format!(", at {}", Name(label)),
            (Some(label), count) => format!(", at {} and {} more", Name(label), count - 1),
            (None, 1) => String::new(),
            (None, count) => format!(", {count} times"),
        };
        (entry, positions, places)
    })
}

impl Display for Explanation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "compiled for {} and {}", self.isa, Count(self.threads, "thread"))?;
        for (number, segment) in (1..).zip(&self.segments) {
            if self.segments.len() > 1 {
                writeln!(f, "\nsegment {number} of {}", self.segments.len())?;
            }
            segment.write_dimensions(f)?;
            match &segment.steps {
                Some(steps) => segment.write_steps(f, steps)?,
                None => writeln!(f, "the whole graph runs on the interpreter, which is slow")?,
            }
            segment.write_notes(f)?;
        }
        Ok(())
    }
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name, if self.tuned { "" } else { " (not tuned)" })
    }
}

impl Segment {
    fn write_dimensions(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let bound = |(name, size): (&String, _)| format!("{} = {size}", Name(name));
        let hinted = |(name, size): (&String, _)| format!("{} (size hint {size})", Name(name));
        let lists = [
            ("specialised on", self.specialised_on.iter().map(bound).join(", ")),
            ("symbolic", self.size_hints.iter().map(hinted).join(", ")),
            ("guards", self.guards.join(", ")),
        ];
        let mut given = lists.iter().filter(|(_, list)| !list.is_empty());
        given.try_for_each(|(title, list)| writeln!(f, "{title}: {list}"))
    }

    fn write_steps(&self, f: &mut Formatter<'_>, steps: &[Step]) -> fmt::Result {
        writeln!(
            f,
            "{}, {} after the passes, in {} ({} interpreted), with {:.1} MB of weights",
            Count(self.nodes_imported, "node"),
            self.nodes_optimised,
            Count(steps.len(), "step"),
            count_interpreted(steps),
            self.weight_bytes as f64 / 1e6,
        )?;
        writeln!(f, "\nSteps")?;
        list_steps(f, steps, "  ")
    }

    fn write_notes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if !self.skipped.is_empty() {
            writeln!(f, "\nSkipped")?;
        }
        for (Skip { gemms, rows }, _, places) in distinct(&self.skipped) {
            writeln!(f, "  all but {rows}, in {}{places}", Count(*gemms, "GEMM"))?;
        }
        writeln!(f, "\nChoices{}", if self.choices.is_empty() { ": none" } else { "" })?;
        for (entry, _, places) in distinct(&self.choices) {
            let Choice { question, features, candidates, choice, by, reason } = entry;
            let features = features.iter().map(|(name, value)| format!("{name}={value}"));
            let others = candidates.iter().filter(|&candidate| candidate != choice);
            writeln!(f, "  {question}={choice}{places}")?;
            writeln!(f, "      given    {}", features.format(" "))?;
            writeln!(f, "      over     {}", others.format(", "))?;
            writeln!(f, "      by       {by}: {reason}")?;
        }
        writeln!(f, "\nRefused{}", if self.refusals.is_empty() { ": nothing" } else { "" })?;
        distinct(&self.refusals).try_for_each(|(Refusal { what, why }, _, places)| {
            writeln!(f, "  {what}{places}\n      because  {why}")
        })
    }
}

fn count_interpreted(steps: &[Step]) -> usize {
    let within = |step: &Step| {
        step.entry.bodies.iter().map(|body| count_interpreted(&body.steps)).sum::<usize>()
    };
    steps.iter().map(|step| usize::from(step.entry.interpreted) + within(step)).sum()
}

fn list_steps(f: &mut Formatter<'_>, steps: &[Step], indent: &str) -> fmt::Result {
    for (Nest { summary, nodes, kernels, interpreted, bodies }, positions, places) in
        distinct(steps)
    {
        let listed = positions.iter().take(MOST_LISTED_STEPS).join(", ");
        let more = if positions.len() > MOST_LISTED_STEPS { ", .." } else { "" };
        let nodes = if nodes.is_empty() { "none: it moves data" } else { &nodes.join(", ") };
        let kernels = match &kernels[..] {
            [] if *interpreted => "none: it runs on the interpreter, which is slow",
            [] => "none",
            _ => &kernels.iter().join(", "),
        };
        writeln!(f, "{indent}{listed}{more}: {summary}{places}")?;
        writeln!(f, "{indent}    nodes    {nodes}\n{indent}    kernels  {kernels}")?;
        for BodySteps { when, steps } in bodies {
            writeln!(f, "{indent}    {when}")?;
            list_steps(f, steps, &format!("{indent}      "))?;
        }
    }
    Ok(())
}
