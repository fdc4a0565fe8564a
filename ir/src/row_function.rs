//! Functions of whole rows, and their definitions.

use crate::Function::*;
use crate::{Builder, Dim, Reduction, Result, RowAxes, Span, Value};

/// What a row op computes for each row along the last axis. It takes f32 rows of one width, and
/// gives another. Operands after the first broadcast to it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub enum RowFunction {
    /// `exp(x) / Σ exp(x)`.
    Softmax,
    /// `x − log Σ exp(x)`.
    LogSoftmax,
    /// `(x, cos, sin)`: `x · cos + concat(−x₂, x₁) · sin`, for the halves of a row.
    Rotary,
}

impl RowFunction {
    /// The number of operands.
    pub const fn arity(self) -> usize {
        if matches!(self, Self::Rotary) { 3 } else { 1 }
    }

    /// Whether it takes rows of this width.
    pub fn takes_width(self, width: &Dim) -> bool {
        self != Self::Rotary || width.as_usize().is_some_and(|width| width % 2 == 0)
    }

    /// Whether its definition sees a row only through reductions, and so holds in any layout.
    pub const fn only_reduces(self) -> bool {
        !matches!(self, Self::Rotary)
    }

    /// Builds what it means.
    pub fn define(self, b: &mut Builder, rows: &impl RowAxes, operands: &[Value]) -> Result<Value> {
        let x = operands[0];
        match self {
            Self::Softmax => {
                let shifted = below_max(b, rows, x)?;
                let weights = b.map(Exp, &[shifted])?;
                let total = rows.reduce(b, Reduction::Sum, weights)?;
                b.map(Div, &[weights, total])
            }
            Self::LogSoftmax => {
                let shifted = below_max(b, rows, x)?;
                let weights = b.map(Exp, &[shifted])?;
                let total = rows.reduce(b, Reduction::Sum, weights)?;
                let logarithm = b.map(Log, &[total])?;
                b.map(Sub, &[shifted, logarithm])
            }
            Self::Rotary => {
                let (last, half) = (b.rank(x) - 1, rows.length(b, x).div_floor(2));
                let first = b.slice_axis(x, last, Span::new(0, &half))?;
                let second = b.slice_axis(x, last, Span::new(&half, &half))?;
                let negated = b.map(Neg, &[second])?;
                let turned = b.concat(&[negated, first], last)?;
                let terms = [b.map(Mul, &[x, operands[1]])?, b.map(Mul, &[turned, operands[2]])?];
                b.map(Add, &terms)
            }
        }
    }
}

/// Each element less the greatest of its row, which keeps `exp` from overflowing.
fn below_max(b: &mut Builder, rows: &impl RowAxes, x: Value) -> Result<Value> {
    let greatest = rows.reduce(b, Reduction::Max, x)?;
    b.map(Sub, &[x, greatest])
}
