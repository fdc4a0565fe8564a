//! The kernel calls of a program: one for each node, unless a kernel does the work of several.

use std::collections::BTreeMap;

use graphc_heuristics::{Question, Topic};
use graphc_ir::{Dim, Graph, Norm, NormPart, Op, Recipe, Reduction, Result, Value, Window, bail};
use graphc_passes::Context;
use graphc_plan::machine::{Argument, Clamp, NormStrategy, Routine, Scalars, WindowKind};
use strum::VariantArray;

use super::combine::Combiner;
use super::lookups;
use crate::fuse::is_widened_by_window;

/// A kernel call on values, which have no places yet.
pub(crate) struct Instruction {
    pub routine: Routine,
    /// The blocks that are read or written at the positions of the step's loops.
    pub values: BTreeMap<Argument, Value>,
    pub scalars: Scalars,
    pub load: Option<Load>,
}

/// Memory that an instruction reads in a pattern of its own.
pub(crate) enum Load {
    Gather {
        table: Value,
        indices: Value,
        axis: usize,
    },
    /// The pixels of `x` under a sliding kernel, and a depthwise conv's weights.
    Window {
        x: Value,
        kernel: Vec<Dim>,
        window: Window,
        weights: Option<Value>,
    },
    /// A table with an entry for each byte.
    Table(Recipe),
}

impl Instruction {
    /// A call that takes a function's `operands`, and gives `result`.
    pub fn new(routine: Routine, operands: &[Value], result: Value) -> Self {
        let operands = Argument::OPERANDS.into_iter().zip(operands.iter().copied());
        Self { values: operands.chain([(Argument::Y, result)]).collect(), ..Self::bare(routine) }
    }

    /// A call on no values.
    pub fn bare(routine: Routine) -> Self {
        Self { routine, values: BTreeMap::new(), scalars: Scalars::None, load: None }
    }

    pub fn result(&self) -> Option<Value> {
        self.values.get(&Argument::Y).copied()
    }

    pub fn values_read(&self) -> impl Iterator<Item = Value> {
        self.values.range(..Argument::Y).map(|(_, &value)| value)
    }
}

/// The instructions that compute `members`, in order.
pub(super) fn select(
    graph: &Graph,
    members: &[Value],
    context: &mut Context,
) -> Result<Vec<Instruction>> {
    let mut combiner = Combiner { graph, members, list: Vec::new() };
    let lookups = lookups::find(graph, members);
    for &value in members {
        if let Some(lookup) = lookups.iter().find(|lookup| lookup.maps.contains(&value)) {
            if value == lookup.result() {
                combiner.list.push(lookup.instruction(graph)?);
            }
        } else if !combiner.extend_earlier(value) {
            combiner.push(instruction(graph, value, context)?, value);
        }
    }
    Ok(combiner.list)
}

fn instruction(graph: &Graph, value: Value, context: &mut Context) -> Result<Instruction> {
    let (node, operands) = (&graph[value], &graph[value].operands);
    let dtype = graph[operands[0]].ty.dtype;
    let plain = |routine| Instruction::new(routine, operands, value);
    let part = |routine, scalars| Instruction {
        values: [(Argument::X, operands[0]), (result_argument(&node.op), value)].into(),
        scalars,
        ..Instruction::bare(routine)
    };
    Ok(match node.op {
        Op::Map(function, result) => {
            let subject = graph[operands[operands.len() - 1]].ty.dtype;
            plain(Routine::Map { function, subject, result })
        }
        Op::Reduce { reduction, .. } => plain(Routine::Reduce { reduction, dtype }),
        Op::Scan { reduction, .. } => plain(Routine::Scan { reduction, dtype }),
        Op::Sort { descending, .. } => plain(Routine::Sort { descending, dtype }),
        Op::Row(function) => plain(Routine::Row(function)),
        Op::Norm(Norm { centered, epsilon, .. }) => {
            let strategy = norm_strategy(graph, value, centered, context);
            part(Routine::Norm { centered, strategy }, Scalars::Epsilon(epsilon))
        }
        Op::RowScale(quantization) | Op::QuantizeRows(quantization, _) => {
            part(Routine::QuantizeRows, Scalars::RowQuantization(quantization))
        }
        Op::Gather { axis } => Instruction {
            load: Some(Load::Gather { table: operands[0], indices: operands[1], axis }),
            ..Instruction::new(Routine::Copy { size: dtype.size() }, &[], value)
        },
        Op::Pool { reduction, ref kernel, ref window } => {
            let kind = if reduction == Reduction::Max { WindowKind::Max } else { WindowKind::Sum };
            sliding(graph, value, kind, kernel.iter().copied().map(Dim::from).collect(), window)?
        }
        Op::Conv { ref window, .. } => {
            let shape = graph.shape(operands[1]);
            sliding(graph, value, WindowKind::Weighted, shape[1..shape.len() - 1].to_vec(), window)?
        }
        Op::Input(..)
        | Op::Constant(_)
        | Op::Iota(_)
        | Op::Extents(_)
        | Op::MatMul
        | Op::QuantizedMatMul(_)
        | Op::Reshape(_)
        | Op::Transpose(_)
        | Op::Broadcast(_)
        | Op::Slice(_)
        | Op::Pad(_)
        | Op::Concat { .. }
        | Op::Scatter { .. }
        | Op::Suppress
        | Op::NonMaxSuppression { .. }
        | Op::RoiAlign(_)
        | Op::Fft { .. }
        | Op::Bind(_)
        | Op::Control(_)
        | Op::Result(..)
        | Op::RangeEnd(_)
        | Op::Append
        | Op::Attention(_) => bail!(Internal, "{} can't be part of a program", node.op.name()),
    })
}

fn norm_strategy(
    graph: &Graph,
    norm: Value,
    centered: bool,
    context: &mut Context,
) -> NormStrategy {
    let target = &context.settings.target;
    let exists =
        |&strategy: &NormStrategy| target.find(Routine::Norm { centered, strategy }).is_some();
    let strategies: Vec<_> = NormStrategy::VARIANTS.iter().copied().filter(exists).collect();
    let (width, rows) = graph.shape(graph[norm].operands[0]).split_last().expect("it has an axis");
    let features = [
        ("width", graph.extents().hint(width)),
        ("rows", graph.extents().hint(&rows.iter().product())),
        ("centered", centered.into()),
        ("lanes", target.isa.lanes() as i64),
        ("l1", target.caches.l1 as i64),
    ];
    let question = Question::new(Topic::NormStrategy, features, &strategies);
    strategies[context.ask(&graph[norm].label, question)]
}

/// A pool or a depthwise conv.
fn sliding(
    graph: &Graph,
    value: Value,
    kind: WindowKind,
    kernel: Vec<Dim>,
    window: &Window,
) -> Result<Instruction> {
    let (x, weights) = (graph[value].operands[0], graph[value].operands.get(1).copied());
    let x = if is_widened_by_window(graph, x) { graph[x].operands[0] } else { x };
    let count: Dim = kernel.iter().product();
    let Some(taps) = count.as_constant().and_then(|count| i32::try_from(count).ok()) else {
        bail!(Limit, "a window of {count} taps is too large")
    };
    Ok(Instruction {
        scalars: Scalars::Window { taps, clamp: Clamp::default() },
        load: Some(Load::Window { x, kernel, window: window.clone(), weights }),
        ..Instruction::new(Routine::Window { kind, dtype: graph[x].ty.dtype }, &[], value)
    })
}

/// Which output of its kernel a node is.
pub(super) fn result_argument(op: &Op) -> Argument {
    match op {
        Op::RowScale(_) => Argument::RowFactor,
        Op::Norm(Norm { part: NormPart::Mean, .. }) => Argument::Mean,
        Op::Norm(Norm { part: NormPart::InverseDeviation, .. }) => Argument::InverseDeviation,
        _ => Argument::Y,
    }
}
