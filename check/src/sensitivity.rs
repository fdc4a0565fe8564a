//! How far two correct results may lie apart, judged for each output by what it is computed from.

use std::collections::HashMap;

use graphc_ir::Function::*;
use graphc_ir::{Graph, Op, Reduction, Value};

use crate::estimate::epsilon;

/// What rounding errors can do to a value. A greater one allows more.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Sensitivity {
    /// Every implementation gives the same number.
    #[default]
    Exact,
    /// It has rounding errors, and passes through no type coarser than this relative spacing.
    Smooth(f64),
    /// Such a value is compared or rounded to an integer on the way, which may flip.
    Discontinuous,
}

impl Sensitivity {
    /// How far an f32 model's output may be from the interpreter's, as a share of its absmax.
    const TOLERANCE: f64 = 1e-3;

    /// The distance allowed between two results, as a share of the greatest element.
    pub fn tolerance(self) -> f64 {
        match self {
            Self::Exact => 0.0,
            Self::Smooth(spacing) => Self::TOLERANCE + spacing,
            Self::Discontinuous => f64::INFINITY,
        }
    }

    pub(crate) fn or(self, other: Self) -> Self {
        if other > self { other } else { self }
    }
}

/// That of each output of `graph`, given that of the inputs which earlier segments computed.
pub(crate) fn of_outputs(
    graph: &Graph,
    earlier: &HashMap<String, Sensitivity>,
) -> Vec<Sensitivity> {
    let mut all = vec![Sensitivity::Exact; graph.len()];
    for (name, input) in graph.inputs() {
        all[input.index()] = earlier.get(name).copied().unwrap_or_default();
    }
    // Any node may involve the run-time symbols before it.
    let mut of_sizes = Sensitivity::Exact;
    for value in graph.live_values() {
        let node = &graph[value];
        let inherited =
            node.operands.iter().fold(all[value.index()], |so_far, x| so_far.or(all[x.index()]));
        let inherited = inherited.or(of_sizes);
        let is_inexact = inherited != Sensitivity::Exact || graph.control(value).is_some();
        // A box's size decides how many samples it has.
        let may_jump = match node.op {
            Op::RoiAlign(_) => all[node.operands[1].index()] != Sensitivity::Exact,
            _ => is_inexact && graph.is_discontinuous(value),
        };
        all[value.index()] = inherited.or(if may_jump {
            Sensitivity::Discontinuous
        } else if node.ty.dtype.is_float() && (is_inexact || may_round_otherwise(&node.op)) {
            Sensitivity::Smooth(epsilon(node.ty.dtype))
        } else {
            Sensitivity::Exact
        });
        if !node.op.binds().is_empty() && all[value.index()] == Sensitivity::Discontinuous {
            of_sizes = Sensitivity::Discontinuous;
        }
    }
    graph.outputs().iter().map(|(_, output)| all[output.index()]).collect()
}

/// Whether the kernels give `value` the interpreter's very bits, when no pass has rewritten it.
pub(crate) fn is_correctly_rounded(graph: &Graph, value: Value) -> bool {
    match &graph[value].op {
        _ if !graph[value].ty.dtype.is_float() => true,
        Op::Map(Div | Rem | Sqrt | Dequantize, _) | Op::RowScale(_) => true,
        // Lowering fuses a product with a sum.
        Op::Map(Mul, _) => {
            graph.users(value).all(|user| !matches!(graph[user].op, Op::Map(Add, _)))
        }
        op => !may_round_otherwise(op),
    }
}

/// Whether compiled code may give other floats than the interpreter, for the same operands.
fn may_round_otherwise(op: &Op) -> bool {
    match op {
        Op::Input(..) | Op::RangeEnd(_) => false,
        Op::Map(function, _) => !matches!(
            function,
            Neg | Abs
                | Sign
                | Floor
                | Ceil
                | Round
                | Add
                | Sub
                | Min
                | Max
                | Select
                | Cast
                | Bitcast
        ),
        Op::Reduce { reduction, .. } | Op::Scan { reduction, .. } | Op::Pool { reduction, .. } => {
            !matches!(reduction, Reduction::Min | Reduction::Max)
        }
        _ => !op.is_movement(),
    }
}
