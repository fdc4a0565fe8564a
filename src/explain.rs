//! The report on a compiled model: what was fused, chosen and refused.

use std::collections::HashMap;
use std::fmt::{self, Display, Formatter};
use std::hash::Hash;
use std::sync::Arc;

use graphc_driver::Provenance;
use graphc_heuristics::Decision;
use graphc_ir::{Graph, Name, Op, Result, Sizes};
use graphc_passes::Note;
use graphc_plan::{Plan, Step, Weight, Work};
use itertools::Itertools;

use crate::session::{Compiled, Watcher};
use crate::{Isa, Session, TensorView};

const MOST_LISTED_STEPS: usize = 4;

impl Session {
    /// Compiles what a run on these inputs would need, and describes it for a person: each step
    /// with its nodes and kernels, each choice with its reason, and each fusion that was refused.
    ///
    /// The wording may change in any release.
    pub fn explain(&self, inputs: &[(&str, TensorView)]) -> Result<String> {
        let mut stages = Stages::default();
        self.watch(inputs, None, &mut stages)?;
        let (settings, count) = (&self.0.settings, stages.0.len());
        let threads = Count(settings.threads, "thread");
        let mut text = format!("compiled for {} and {threads}\n", settings.target.isa);
        for (index, report) in stages.0.iter().enumerate() {
            if count > 1 {
                text += &format!("\nstage {} of {count}\n", index + 1);
            }
            text += report;
        }
        Ok(text)
    }
}

#[derive(Default)]
struct Stages(Vec<String>);

impl Watcher for Stages {
    fn segment(&mut self, compiled: &Compiled, _: &[TensorView], _: &Sizes) -> Result<()> {
        self.0.push(Report(compiled).to_string());
        Ok(())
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

fn is_interpreted(step: &Step) -> bool {
    matches!(step.nest.work, Work::Interpret(..))
}

/// The kernels of a step, with a mark on those that are not tuned for this CPU.
fn kernels(step: &Step) -> String {
    let kernels = step.nest.kernels();
    let mark = |isa| if isa == Isa::Reference { " (not tuned)" } else { "" };
    match &kernels[..] {
        [] if is_interpreted(step) => "none: it runs on the interpreter, which is slow".into(),
        [] => "none".into(),
        _ => kernels.iter().unique().map(|it| format!("{it}{}", mark(it.isa))).join(", "),
    }
}

fn nodes(step: &Step, graph: &Graph) -> String {
    let ops = step.nodes.iter().sorted().map(|&value| &graph[value].op);
    let names = ops.filter(|op| !matches!(op, Op::Constant(_))).map(Op::name).join(", ");
    if names.is_empty() { "none: it moves data".into() } else { names }
}

/// Where something happened first, and how often.
struct Places<'a>(&'a [&'a Option<Arc<str>>]);

impl Display for Places<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match (self.0.iter().find_map(|label| label.as_deref()), self.0.len()) {
            (Some(label), 1) => write!(f, ", at {}", Name(label)),
            (Some(label), count) => write!(f, ", at {} and {} more", Name(label), count - 1),
            (None, 1) => Ok(()),
            (None, count) => write!(f, ", {count} times"),
        }
    }
}

struct Report<'a>(&'a Compiled);

impl Report<'_> {
    fn extents(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let extents = self.0.artifact.provenance.optimised.extents();
        let bound = self.0.bound.iter().map(|(name, size)| format!("{} = {size}", Name(name)));
        let open = extents.symbols().iter();
        let open = open.map(|(name, size)| format!("{} (typically {size})", Name(name)));
        let lists = [
            ("specialised on", bound.collect_vec()),
            ("left open", open.collect()),
            ("valid while", extents.guards().iter().map(ToString::to_string).collect()),
        ];
        let mut given = lists.iter().filter(|(_, list)| !list.is_empty());
        given.try_for_each(|(title, list)| writeln!(f, "{title}: {}", list.join(", ")))
    }

    fn steps(&self, f: &mut Formatter<'_>, plan: &Plan) -> fmt::Result {
        let Provenance { imported, optimised, .. } = &self.0.artifact.provenance;
        let computed = |graph: &Graph| {
            let nodes = graph.live_values().into_iter().map(|value| &graph[value]);
            nodes.filter(|node| !node.is_constant && !matches!(node.op, Op::Input(..))).count()
        };
        let weights = plan.weights.iter().map(Weight::bytes);
        writeln!(
            f,
            "{}, {} after the passes, in {} ({} interpreted), with {:.1} MB of weights",
            Count(computed(imported), "node"),
            computed(optimised),
            Count(plan.steps.len(), "step"),
            plan.steps.iter().filter(|step| is_interpreted(step)).count(),
            weights.sum::<usize>() as f64 / 1e6,
        )?;

        writeln!(f, "\nSteps")?;
        let alike = plan.steps.iter().enumerate().map(|(index, step)| {
            ((step.nest.summary(), nodes(step, optimised), kernels(step)), index)
        });
        for ((summary, nodes, kernels), steps) in fold(alike) {
            let labels = steps.iter().map(|&index| &plan.steps[index].label).collect_vec();
            let listed = steps.iter().take(MOST_LISTED_STEPS).join(", ");
            let more = if steps.len() > MOST_LISTED_STEPS { ", .." } else { "" };
            writeln!(f, "  {listed}{more}: {summary}{}", Places(&labels))?;
            writeln!(f, "      nodes    {nodes}\n      kernels  {kernels}")?;
        }
        Ok(())
    }

    fn choices(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let choices = self.0.artifact.provenance.notes.iter().filter_map(|note| match note {
            Note::Chose { label, decision: Decision { question, answer, by, .. } } => {
                Some(((question, &answer.choice, by, &answer.reason), label))
            }
            Note::Refused { .. } => None,
        });
        let choices = fold(choices.sorted_by_key(|((question, ..), _)| question.topic()));
        writeln!(f, "\nChoices{}", if choices.is_empty() { ": none" } else { "" })?;
        for ((question, choice, by, reason), labels) in choices {
            let features = question.features().map(|(name, value)| format!("{name}={value}"));
            let others = question.candidates().filter(|candidate| candidate != choice);
            writeln!(f, "  {}={choice}{}", question.topic(), Places(&labels))?;
            writeln!(f, "      given    {}", features.format(" "))?;
            writeln!(f, "      over     {}", others.format(", "))?;
            writeln!(f, "      by       {by}: {reason}")?;
        }
        Ok(())
    }

    fn refusals(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let refusals =
            fold(self.0.artifact.provenance.notes.iter().filter_map(|note| match note {
                Note::Refused { label, what, why } => Some(((what, why), label)),
                Note::Chose { .. } => None,
            }));
        writeln!(f, "\nRefused{}", if refusals.is_empty() { ": nothing" } else { "" })?;
        refusals.iter().try_for_each(|((what, why), labels)| {
            writeln!(f, "  {what}{}\n      because  {why}", Places(labels))
        })
    }
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.extents(f)?;
        match &self.0.executable {
            Some(executable) => self.steps(f, executable.plan())?,
            None => writeln!(f, "the whole graph runs on the interpreter, which is slow")?,
        }
        self.choices(f)?;
        self.refusals(f)
    }
}
