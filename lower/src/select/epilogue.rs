//! Finds the ops after a GEMM that its microkernel can do in registers.

use graphc_ir::{DType, Function, Graph, Op, Real, Value};
use graphc_passes::Context;
use graphc_passes::matching::{self, number, other_operand};
use graphc_plan::Epilogue;
use graphc_plan::machine::{EpilogueOp, Microkernel};

/// What one node would add to an epilogue.
#[derive(Clone, Copy)]
enum Link {
    /// A conversion to f32, which the ops after it imply.
    Float,
    /// Subtracts `correction`, which is `row_sums · zero`.
    ColumnZero {
        correction: Value,
        row_sums: Value,
        zero: Value,
    },
    RowScale(Value),
    ColumnScale(Value),
    Bias(Value),
    Residual(Value),
    Low(Real),
    High(Real),
    Store(DType, Option<(Real, i32)>),
}

impl Link {
    fn op(self) -> EpilogueOp {
        match self {
            Self::Float => EpilogueOp::Store(DType::F32),
            Self::ColumnZero { .. } => EpilogueOp::ColumnZero,
            Self::RowScale(_) => EpilogueOp::RowScale,
            Self::ColumnScale(_) => EpilogueOp::ColumnScale,
            Self::Bias(_) => EpilogueOp::Bias,
            Self::Residual(_) => EpilogueOp::Residual,
            Self::Low(_) | Self::High(_) => EpilogueOp::Clamp,
            Self::Store(dtype, _) => EpilogueOp::Store(dtype),
        }
    }
}

/// The longest epilogue along the sole users of `root`, and the node that it stores. The nodes
/// that the microkernel then computes are taken out of `members`.
pub(super) fn select(
    graph: &Graph,
    root: Value,
    members: &mut Vec<Value>,
    microkernel: &Microkernel,
    context: &mut Context,
) -> (Epilogue<Value>, Value) {
    let row_zero = graph[root].operands.get(2).filter(|_| microkernel.accumulator() == DType::I32);
    let mut epilogue = Epilogue { row_zero: row_zero.copied(), ..Epilogue::NONE };
    let (mut covered, mut current, mut last) = (vec![root], root, None);
    while let Some(user) = graph.sole_user(current).filter(|user| members.contains(user))
        && let Some(link) = link(graph, current, user, members, &epilogue)
        && last.is_none_or(|last| may_follow(last, link.op()))
    {
        if !microkernel.epilogue.contains(&link.op()) {
            let why = format!("the microkernel {microkernel} lacks it");
            context.refuse(&graph[user], format!("{} in registers", link.op()), why);
            break;
        }
        match link {
            Link::Float => {}
            Link::ColumnZero { correction, row_sums, zero } => {
                (epilogue.row_sums, epilogue.column_zero) = (Some(row_sums), Some(zero));
                covered.push(correction);
            }
            Link::RowScale(scale) => epilogue.row_scale = Some(scale),
            Link::ColumnScale(scale) => epilogue.column_scale = Some(scale),
            Link::Bias(bias) => epilogue.bias = Some(bias),
            Link::Residual(residual) => epilogue.residual = Some(residual),
            Link::Low(low) => epilogue.low = Some(low),
            Link::High(high) => epilogue.high = Some(high),
            Link::Store(_, quantize) => epilogue.quantize = quantize,
        }
        if !matches!(link, Link::Float) {
            last = last.max(Some(link.op()));
        }
        covered.push(user);
        current = user;
    }
    members.retain(|member| !covered.contains(member));
    (epilogue, current)
}

/// The two scales commute, and so do the two bounds once [`link`] has checked them.
fn may_follow(last: EpilogueOp, next: EpilogueOp) -> bool {
    use EpilogueOp::{Clamp, ColumnScale, RowScale};
    last < next || matches!((last, next), (ColumnScale, RowScale) | (Clamp, Clamp))
}

/// What `user` would add to the epilogue so far, which ends in `current`.
fn link(
    graph: &Graph,
    current: Value,
    user: Value,
    members: &[Value],
    so_far: &Epilogue<Value>,
) -> Option<Link> {
    let Op::Map(function, dtype) = graph[user].op else { return None };
    let operands = &graph[user].operands;
    let is_per_row = |x: Value| matching::is_per_row(graph.shape(x));
    let is_per_column = |x: Value| matching::is_per_column(graph.shape(x));
    let scalar = |x: Value| number(graph, x).map(|number| Real::from(number as f32));
    let other = other_operand(graph, user, current).filter(|other| !members.contains(other));
    let bound = || scalar(other?).filter(|bound| !bound.is_nan());
    match (graph[current].ty.dtype, function) {
        (DType::I32, Function::Cast) if dtype == DType::F32 => Some(Link::Float),
        (DType::I32, Function::Sub) if operands[0] == current => {
            let correction = operands[1];
            let [row_sums, zero] = matching::applied(graph, correction, Function::Mul)?;
            let is_correction = members.contains(&correction)
                && graph.sole_user(correction) == Some(user)
                && !members.contains(&row_sums)
                && !members.contains(&zero);
            (is_correction && is_per_row(row_sums) && is_per_column(zero))
                .then_some(Link::ColumnZero { correction, row_sums, zero })
        }
        (DType::F32, Function::Mul) if so_far.row_scale.is_none() && is_per_row(other?) => {
            other.map(Link::RowScale)
        }
        (DType::F32, Function::Mul) if is_per_column(other?) => other.map(Link::ColumnScale),
        (DType::F32, Function::Add) if so_far.bias.is_none() && is_per_column(other?) => {
            other.map(Link::Bias)
        }
        (DType::F32, Function::Add)
            if graph.shape(other?).last() == graph.shape(current).last() =>
        {
            other.map(Link::Residual)
        }
        (DType::F32, Function::Max) if so_far.low.is_none() => {
            bound().filter(|&low| so_far.high.is_none_or(|high| low <= high)).map(Link::Low)
        }
        (DType::F32, Function::Min) if so_far.high.is_none() => {
            bound().filter(|&high| so_far.low.is_none_or(|low| low <= high)).map(Link::High)
        }
        (DType::F32, Function::Cast) if dtype.is_half() => Some(Link::Store(dtype, None)),
        (DType::F32, Function::Quantize) if operands[0] == current && dtype.size() == 1 => {
            Some(Link::Store(dtype, Some((scalar(operands[1])?, scalar(operands[2])?.0 as i32))))
        }
        _ => None,
    }
}
