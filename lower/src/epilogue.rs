//! Finds the ops after a product that its tile can do in registers.

use graphc_ir::{DType, Function, Op, Result, Value};
use graphc_passes::matching::{self, number, other_operand};
use graphc_plan::Epilogue;
use graphc_plan::machine::{Stage, Tile};

use crate::Lowering;
use crate::placement::has_adjacent_columns;
use crate::step::Draft;

/// A tile's epilogue, as it grows along the sole users of a product.
pub(crate) struct Chain {
    pub epilogue: Epilogue,
    /// The nodes that the tile computes. It stores the last.
    pub covered: Vec<Value>,
    last: Option<Stage>,
}

/// A stage that a node could be, with what it needs.
enum Link {
    /// A conversion to f32, which the stages after it imply.
    Float,
    Operands(Stage, Vec<Value>),
    Low(f32),
    High(f32),
    Store(DType, Option<(f32, i32)>),
}

impl Lowering<'_, '_> {
    pub(crate) fn chain(
        &mut self,
        root: Value,
        members: &[Value],
        tile: &Tile,
        draft: &mut Draft,
    ) -> Result<Chain> {
        let graph = self.graph;
        let mut chain = Chain { epilogue: Epilogue::default(), covered: vec![root], last: None };
        let mut current = root;
        while let Some(user) = graph.sole_user(current).filter(|user| members.contains(user))
            && let Some(link) = self.link(current, user, members, &chain.epilogue)
        {
            let stage = match link {
                Link::Float => Stage::Store(DType::F32),
                Link::Operands(stage, _) => stage,
                Link::Low(_) | Link::High(_) => Stage::Clamp,
                Link::Store(dtype, _) => Stage::Store(dtype),
            };
            // The two scales commute, and so do the two bounds once `link` has checked them.
            let is_in_order = chain.last.is_none_or(|last| match (last, stage) {
                (Stage::ColumnScale, Stage::RowScale) | (Stage::Clamp, Stage::Clamp) => true,
                _ => last < stage,
            });
            if !is_in_order {
                break;
            }
            if !tile.stages.contains(&stage) {
                self.context.refuse(
                    &graph[user],
                    format!("{stage} in registers"),
                    format!("the tile {tile} lacks it"),
                );
                break;
            }

            let epilogue = &mut chain.epilogue;
            match &link {
                Link::Float => {}
                Link::Operands(_, values) => {
                    let slots = match stage {
                        Stage::ColumnZero => {
                            vec![&mut epilogue.row_sums, &mut epilogue.column_zero]
                        }
                        Stage::RowScale => vec![&mut epilogue.row_scale],
                        Stage::ColumnScale => vec![&mut epilogue.column_scale],
                        Stage::Bias => vec![&mut epilogue.bias],
                        _ => vec![&mut epilogue.residual],
                    };
                    for (slot, &value) in slots.into_iter().zip(values) {
                        let view = self.view_that(value, has_adjacent_columns)?;
                        *slot = Some(draft.read(&view.broadcast(graph.shape(root))));
                    }
                    if stage == Stage::ColumnZero {
                        chain.covered.push(graph[user].operands[1]);
                    }
                }
                &Link::Low(low) => epilogue.low = Some(low.into()),
                &Link::High(high) => epilogue.high = Some(high.into()),
                &Link::Store(_, quantize) => {
                    epilogue.quantize = quantize.map(|(scale, zero)| (scale.into(), zero))
                }
            }
            if !matches!(link, Link::Float) {
                chain.last = chain.last.max(Some(stage));
            }
            chain.covered.push(user);
            current = user;
        }
        Ok(chain)
    }

    /// What `user` would be, given the stages so far.
    fn link(
        &self,
        current: Value,
        user: Value,
        members: &[Value],
        so_far: &Epilogue,
    ) -> Option<Link> {
        let graph = self.graph;
        let Op::Map(function, dtype) = graph[user].op else { return None };
        let operands = &graph[user].operands;
        let is_per_row = |x: Value| matching::is_per_row(graph.shape(x));
        let is_per_column = |x: Value| matching::is_per_column(graph.shape(x));
        let scalar = |x: Value| number(graph, x).map(|number| number as f32);
        let other = other_operand(graph, user, current).filter(|other| !members.contains(other));
        let bound = || scalar(other?).filter(|bound| !bound.is_nan());
        let stage = |stage, other| Some(Link::Operands(stage, vec![other]));
        match (graph[current].ty.dtype, function) {
            (DType::I32, Function::Cast) if dtype == DType::F32 => Some(Link::Float),
            (DType::I32, Function::Sub) if operands[0] == current => {
                let correction = &graph[operands[1]];
                let &[sums, zero] = &correction.operands[..] else { return None };
                let is_correction = correction.op == Op::Map(Function::Mul, DType::I32)
                    && members.contains(&operands[1])
                    && graph.sole_user(operands[1]) == Some(user)
                    && !members.contains(&sums)
                    && !members.contains(&zero);
                (is_correction && is_per_row(sums) && is_per_column(zero))
                    .then(|| Link::Operands(Stage::ColumnZero, vec![sums, zero]))
            }
            (DType::F32, Function::Mul) if so_far.row_scale.is_none() && is_per_row(other?) => {
                stage(Stage::RowScale, other?)
            }
            (DType::F32, Function::Mul) if is_per_column(other?) => {
                stage(Stage::ColumnScale, other?)
            }
            (DType::F32, Function::Add) if so_far.bias.is_none() && is_per_column(other?) => {
                stage(Stage::Bias, other?)
            }
            (DType::F32, Function::Add)
                if graph.shape(other?).last() == graph.shape(current).last() =>
            {
                stage(Stage::Residual, other?)
            }
            (DType::F32, Function::Max) if so_far.low.is_none() => {
                bound().filter(|&low| so_far.high.is_none_or(|high| low <= high.0)).map(Link::Low)
            }
            (DType::F32, Function::Min) if so_far.high.is_none() => {
                bound().filter(|&high| so_far.low.is_none_or(|low| low.0 <= high)).map(Link::High)
            }
            (DType::F32, Function::Cast) if matches!(dtype, DType::F16 | DType::BF16) => {
                Some(Link::Store(dtype, None))
            }
            (DType::F32, Function::Quantize) if operands[0] == current && dtype.size() == 1 => {
                Some(Link::Store(dtype, Some((scalar(operands[1])?, scalar(operands[2])? as i32))))
            }
            _ => None,
        }
    }
}
