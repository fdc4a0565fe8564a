//! The backward analysis that gives each value the part of it that is read.

use std::collections::BTreeMap;

use graphc_ir::{Dim, Graph, Op, Span, Value};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::keys::Keys;
use super::origins;
use super::rows::Grid;
use crate::Context;

/// Some of the rows of a grid.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Rows {
    Span(Span),
    /// Those that this value lists.
    Listed(Value),
    /// In each sequence, from the first row that there is a [`Reason`] for to the last. All grids
    /// of the same extents keep the same rows, so that they are found and gathered once.
    Kept,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Part {
    pub grid: Grid,
    pub rows: Rows,
}

/// What the parts of different values have in common.
pub(super) type Selection = (Rows, [Dim; 2]);

impl Part {
    pub fn selection(&self) -> Selection {
        (self.rows.clone(), self.grid.extents())
    }
}

/// Why rows are kept.
#[derive(Clone, PartialEq)]
pub(super) enum Reason {
    /// This mask is not 0 there, or if the flag is false, is 0.
    Mask(Value, Grid, bool),
    /// They are among these rows. With a batch of 1, that goes for every sequence.
    Among(Selection),
    /// An attention reads them as keys.
    Keys(Keys),
    /// All are kept if this input is not finite, since a product with 0 would not hide that.
    NotFinite(Value),
}

#[derive(Clone, PartialEq)]
enum Demand {
    Nothing,
    Part(Part),
    All,
}

pub(super) struct Analysis {
    /// The part of each value to compute, unless that is all of it.
    pub parts: Vec<Option<Part>>,
    /// For each batch and length, why its rows are kept.
    pub reasons: BTreeMap<[Dim; 2], Vec<Reason>>,
}

/// The analysis while it runs.
pub(super) struct Analyser<'a> {
    pub graph: &'a Graph,
    /// Whether each value is cheap enough to compute before all others, and whole.
    is_cheap: Vec<bool>,
    demands: Vec<Demand>,
    reasons: BTreeMap<[Dim; 2], Vec<Reason>>,
    /// The nodes that needed all of a value of which others read only this.
    obstacles: Vec<(Value, Selection, &'static str)>,
    /// For each value, a node that reads all of it.
    whole_readers: Vec<Option<Value>>,
}

impl Analysis {
    pub fn of(graph: &Graph, context: &mut Context) -> Self {
        let mut analyser = Analyser::new(graph);
        let mut parts = vec![None; graph.len()];
        for value in graph.computed_values().rev() {
            let is_free = matches!(graph[value].op, Op::RangeEnd(_)) && context.settings.skips_rows;
            if !is_free {
                parts[value.index()] = analyser.visit(value);
            }
        }

        // Packing rows pays only for a GEMM. What is then computed whole is right where it is read.
        let gemms = graph.values().filter(|&x| is_gemm(&graph[x].op));
        let gemms = gemms.filter_map(|x| Some((parts[x.index()].as_ref()?.selection(), x)));
        let gemms = gemms.collect_vec();
        let paying: FxHashSet<_> = gemms.iter().map(|(selection, _)| selection).collect();
        for part in &mut parts {
            part.take_if(|part| !paying.contains(&part.selection()));
        }

        for (selection, first) in gemms.iter().unique_by(|(selection, _)| selection) {
            let count = gemms.iter().filter(|(other, _)| other == selection).count();
            context.skip(&graph[*first], count, describe(selection));
        }
        let is_notable = |own: &Selection| own.0 == Rows::Kept || paying.contains(own);
        let obstacles = analyser.obstacles.iter().filter(|(_, own, _)| is_notable(own));
        for (value, own, why) in
            obstacles.unique_by(|(x, own, why)| (graph[*x].op.name(), own, why))
        {
            let (node, what) = (&graph[*value], format!("computing only {}", describe(own)));
            context.refuse(node, what, format!("{} {why}", node.op.name()));
        }
        Self { parts, reasons: analyser.reasons }
    }
}

fn describe((rows, [batch, length]): &Selection) -> String {
    let grid = if *batch == 1 { length.to_string() } else { format!("{batch} × {length}") };
    match rows {
        Rows::Span(span) => format!("{} of {grid} rows", span.count),
        Rows::Listed(_) => format!("the gathered rows of {grid}"),
        Rows::Kept => format!("the rows of {grid} that a mask keeps"),
    }
}

fn is_gemm(op: &Op) -> bool {
    op.is_gemm() || matches!(op, Op::Attention(_))
}

impl<'a> Analyser<'a> {
    fn new(graph: &'a Graph) -> Self {
        let mut is_cheap = vec![true; graph.len()];
        for value in graph.values().filter(|&value| !graph[value].is_constant) {
            let node = &graph[value];
            is_cheap[value.index()] = !is_gemm(&node.op)
                && !matches!(node.op, Op::RangeEnd(_) | Op::Bind(_) | Op::Control(_))
                && node.operands.iter().all(|operand| is_cheap[operand.index()])
                && !node.dims().iter().any(|dim| graph.extents().is_run_time(dim));
        }
        let mut demands = vec![Demand::Nothing; graph.len()];
        graph.outputs().iter().for_each(|(_, output)| demands[output.index()] = Demand::All);
        let (reasons, obstacles, whole_readers) =
            (BTreeMap::new(), Vec::new(), vec![None; graph.len()]);
        Self { graph, is_cheap, demands, reasons, obstacles, whole_readers }
    }

    pub fn is_cheap(&self, value: Value) -> bool {
        self.is_cheap[value.index()]
    }

    /// Passes on what is read of `value`, and returns the part of it to compute.
    fn visit(&mut self, value: Value) -> Option<Part> {
        let (node, mut read) = (&self.graph[value], None);
        if let Demand::Part(part) = self.demands[value.index()].clone() {
            read = Some(part.selection());
            match self.pass(value, part) {
                Ok(part) => return Some(part),
                Err(why) if !self.is_cheap(value) => {
                    self.obstacles.extend(read.clone().map(|read| (value, read, why)));
                }
                Err(_) => {}
            }
        }
        let narrowed = origins::narrowed(self, value);
        for (position, &operand) in node.operands.iter().enumerate() {
            match &narrowed {
                Some((own, part)) if *own == position => self.demand(operand, part.clone()),
                _ => self.demand_all(operand, read.is_none().then_some(value)),
            }
        }
        None
    }

    /// Demands of the operands what this part of `value` reads, or says why that is all of them.
    fn pass(&mut self, value: Value, part: Part) -> Result<Part, &'static str> {
        let node = &self.graph[value];
        if matches!(node.op, Op::Attention(_)) {
            return self.pass_attention(value, part);
        }
        let grids = part.grid.in_operands(self.graph, value).ok_or("mixes them with the others")?;
        if matches!(node.op, Op::Gather { .. })
            && grids[0].is_none()
            && !self.is_cheap(node.operands[0])
        {
            // Its table is better off with a demand of its own.
            return Err("picks them from other rows");
        }
        for (&operand, grid) in node.operands.iter().zip(grids) {
            match grid.filter(|grid| grid.extents() == part.grid.extents()) {
                Some(grid) => self.demand(operand, Part { grid, rows: part.rows.clone() }),
                None => self.demand_all(operand, None),
            }
        }
        Ok(part)
    }

    fn pass_attention(&mut self, value: Value, part: Part) -> Result<Part, &'static str> {
        let (node, shape) = (&self.graph[value], self.graph.shape(value));
        let Op::Attention(attributes) = &node.op else { unreachable!("it is attention") };
        let kept = Part { grid: Grid::of(shape, Some(0), 2), rows: Rows::Kept };
        if !covers(&kept, &part) || node.operands.len() > 4 {
            return Err("does not have them as its queries");
        }
        let keys = Keys::of(self, value);
        let computed = match &part.rows {
            Rows::Span(span) if span.step == 1 || attributes.causal.is_none() => part.clone(),
            _ => keys.as_ref().map(|_| kept.clone()).map_err(|why| *why)?,
        };
        self.demand(node.operands[0], computed.clone());
        node.operands[3..].iter().for_each(|&mask| self.demand_all(mask, None));
        match keys {
            Ok(keys) => {
                self.keep_also(&kept, &part);
                self.keep(&kept.grid, Reason::Keys(keys));
                node.operands[1..3].iter().for_each(|&x| self.demand(x, kept.clone()));
            }
            Err(why) => {
                self.obstacles.push((value, part.selection(), why));
                node.operands[1..3].iter().for_each(|&x| self.demand_all(x, None));
            }
        }
        Ok(computed)
    }

    /// Notes that all of `value` is read, and perhaps by whom.
    pub fn demand_all(&mut self, value: Value, reader: Option<Value>) {
        if let Demand::Part(part) = std::mem::replace(&mut self.demands[value.index()], Demand::All)
        {
            self.blame(value, reader, &part);
        }
        self.whole_readers[value.index()] = self.whole_readers[value.index()].or(reader);
    }

    fn blame(&mut self, value: Value, reader: Option<Value>, part: &Part) {
        let reader = reader.filter(|_| !self.is_cheap(value));
        self.obstacles
            .extend(reader.map(|reader| (reader, part.selection(), "reads the others too")));
    }

    fn demand(&mut self, value: Value, new: Part) {
        self.demands[value.index()] = match self.demands[value.index()].clone() {
            Demand::Nothing => Demand::Part(new),
            Demand::Part(old) if old == new => return,
            Demand::Part(old) if covers(&old, &new) => return self.keep_also(&old, &new),
            Demand::Part(old) if covers(&new, &old) => {
                self.keep_also(&new, &old);
                Demand::Part(new)
            }
            Demand::Part(_) => Demand::All,
            Demand::All => return self.blame(value, self.whole_readers[value.index()], &new),
        };
    }

    /// Has `kept`, which [`covers`] `other`, include its rows.
    fn keep_also(&mut self, kept: &Part, other: &Part) {
        if other.rows != Rows::Kept {
            self.keep(&kept.grid, Reason::Among(other.selection()));
        }
    }

    pub fn keep(&mut self, grid: &Grid, reason: Reason) {
        let reasons = self.reasons.entry(grid.extents()).or_default();
        if !reasons.contains(&reason) {
            reasons.push(reason);
        }
    }
}

/// Whether `kept` is kept rows that can include those of `other`.
fn covers(kept: &Part, other: &Part) -> bool {
    let in_every_sequence = other.rows != Rows::Kept && other.grid.batch.is_none();
    kept.rows == Rows::Kept
        && kept.grid.position == other.grid.position
        && (in_every_sequence || kept.grid.batch == other.grid.batch)
}
