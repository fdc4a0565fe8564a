//! A graph in Graphviz's language, with a box around the nodes of each step.

use std::collections::HashMap;
use std::fmt::{self, Display, Formatter};

use graphc_ir::{Graph, Name, Op, Value};
use graphc_plan::{Step, Work};
use itertools::Itertools;

const LONGEST_LINE: usize = 64;
const PORT_STYLE: &str = "shape=ellipse, fillcolor=\"#fff3c4\"";

/// Lines as one quoted label, in which no character means anything to Graphviz.
fn label(lines: impl IntoIterator<Item: Display>) -> String {
    let escape = |line: String| {
        // The end of a long name says more than its start.
        let excess = line.chars().count().saturating_sub(LONGEST_LINE);
        let cut = if excess > 0 { ".." } else { "" };
        let kept: String = cut.chars().chain(line.chars().skip(excess)).collect();
        kept.replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;")
    };
    format!("\"{}\"", lines.into_iter().map(|line| escape(line.to_string())).join(r"\n"))
}

/// A name without the quotes that would only clutter a picture.
fn plain(name: &str) -> String {
    if name.contains(char::is_control) { Name(name).to_string() } else { name.to_owned() }
}

fn colour(step: &Step) -> &'static str {
    match step.nest.work {
        Work::Gemm(_) => "#cfe2f7",
        Work::Attention(_) => "#e3d7f4",
        Work::Host(_) => "#f8cfcb",
        Work::Rows(_) | Work::Iota(_) => "#d8edd3",
    }
}

pub(super) struct Dot<'a> {
    graph: &'a Graph,
    steps: &'a [Step],
    /// The steps that carry out each node. A node is drawn once in each.
    owners: HashMap<Value, Vec<usize>>,
}

impl<'a> Dot<'a> {
    /// Without `steps`, it draws the graph alone.
    pub fn new(graph: &'a Graph, steps: &'a [Step]) -> Self {
        let owners = steps
            .iter()
            .enumerate()
            .flat_map(|(index, step)| step.nodes.iter().unique().map(move |&value| (value, index)));
        Self { graph, steps, owners: owners.into_group_map() }
    }

    /// The drawing of `value` that step `reader` sees: its own, or else the latest before it.
    fn id(&self, value: Value, reader: Option<usize>) -> String {
        let owners = self.owners.get(&value).map_or(&[][..], Vec::as_slice);
        let earlier = owners.iter().rfind(|&&owner| reader.is_none_or(|reader| owner <= reader));
        match earlier.or(owners.first()) {
            Some(owner) => format!("n{}_{owner}", value.index()),
            None => format!("n{}", value.index()),
        }
    }

    /// Constants are not drawn, but listed in the nodes that use them.
    fn is_drawn(&self, value: Value) -> bool {
        !self.graph[value].is_constant || self.graph.is_output(value)
    }

    fn node(&self, f: &mut Formatter<'_>, value: Value, owner: Option<usize>) -> fmt::Result {
        let (node, id) = (&self.graph[value], self.id(value, owner));
        if let Op::Input(position, _) = node.op {
            let lines = [plain(&self.graph.inputs()[position].0), node.ty.to_string()];
            return writeln!(f, "  {id} [label={}, {PORT_STYLE}]", label(lines));
        }
        let constants = node.operands.iter().map(|&operand| &self.graph[operand]);
        let weights = constants.filter(|it| it.is_constant && it.ty.rank() > 0);
        let lines = [format!("{}  {}", node.op.name(), node.ty)].into_iter();
        let lines = lines.chain(weights.map(|weight| format!("with {}", weight.ty)).unique());
        // What no step carries out is only another way to look at memory.
        let is_view = owner.is_none() && !self.steps.is_empty();
        let style = if is_view { ", style=\"rounded,dashed\", fontcolor=gray40" } else { "" };
        writeln!(f, "  {id} [label={}{style}]", label(lines))
    }

    fn edges(&self, f: &mut Formatter<'_>, value: Value, owner: Option<usize>) -> fmt::Result {
        let operands = self.graph[value].operands.iter().unique();
        operands.filter(|&&operand| self.is_drawn(operand)).try_for_each(|&operand| {
            writeln!(f, "  {} -> {}", self.id(operand, owner), self.id(value, owner))
        })
    }

    fn cluster(&self, f: &mut Formatter<'_>, index: usize, step: &Step) -> fmt::Result {
        let title = [format!("step {index}: {}", step.nest.summary())].into_iter();
        let title = title.chain(step.label.as_deref().map(plain));
        writeln!(f, "subgraph cluster_{index} {{")?;
        writeln!(f, "  label={}; fillcolor=\"{}\"", label(title), colour(step))?;
        let values = step.nodes.iter().copied().unique();
        let values = values.filter(|&value| self.is_drawn(value)).collect_vec();
        values.iter().try_for_each(|&value| self.node(f, value, Some(index)))?;
        if values.is_empty() {
            writeln!(f, "  move{index} [label=\"moves data\"]\n}}")?;
            let mut moved = step.results.iter().filter(|(value, _)| self.is_drawn(*value));
            return moved.try_for_each(|&(value, _)| {
                writeln!(f, "  {} -> move{index} [style=dotted]", self.id(value, Some(index)))
            });
        }
        // An edge inside a cluster would pull its other end in.
        writeln!(f, "}}")?;
        values.iter().try_for_each(|&value| self.edges(f, value, Some(index)))
    }
}

impl Display for Dot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let font = "fontname=Helvetica, fontsize=10";
        writeln!(f, "digraph model {{")?;
        writeln!(f, "  graph [{font}, style=\"rounded,filled\", color=gray60, fillcolor=white]")?;
        writeln!(f, "  graph [labeljust=l, ranksep=0.25]\n  edge [color=gray30, arrowsize=0.6]")?;
        writeln!(f, "  node [{font}, shape=box, style=\"rounded,filled\", fillcolor=white]")?;
        writeln!(f, "  node [height=0.25]")?;
        self.steps.iter().enumerate().try_for_each(|(index, step)| self.cluster(f, index, step))?;
        for value in self.graph.live_values() {
            if self.is_drawn(value) && !self.owners.contains_key(&value) {
                self.node(f, value, None)?;
                self.edges(f, value, None)?;
            }
        }
        for (position, (name, value)) in self.graph.outputs().iter().enumerate() {
            writeln!(f, "  output{position} [label={}, {PORT_STYLE}]", label([plain(name)]))?;
            writeln!(f, "  {} -> output{position}", self.id(*value, None))?;
        }
        writeln!(f, "}}")
    }
}
