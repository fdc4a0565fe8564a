//! Norms and softmax whose rows run down the columns of their operand's memory.
//!
//! An instance or group norm between channels-last convs is one. Spelled out as reductions and
//! maps, it needs no transposition before it or after it.

use graphc_ir::Function::{Add, Div, Exp, Mul, Sqrt, Sub};
use graphc_ir::{Builder, DType, Dim, Norm, NormPart, Op, Reduction, Result, Value};

use crate::views::{self, Arrangement};

/// Fewer columns than this would not fill a vector.
const LEAST_COLUMNS: i64 = 16;

/// The source as `[outer, down, across · within]`. One row takes all of `down` and of `within`.
struct Columns {
    outer: Dim,
    down: Dim,
    across: Dim,
    within: Dim,
}

/// Adds `op` on what `x` is an arrangement of, if `x` is such an arrangement.
pub(super) fn in_source_order(b: &mut Builder, op: &Op, x: Value) -> Result<Option<Value>> {
    let arrangement = Arrangement::of(b.graph(), x);
    let Some([outer, down, across, within]) = arrangement.last_axis_down_columns() else {
        return Ok(None);
    };
    let shape = [outer.clone(), down.clone(), &across * &within];
    let is_whole = matches!(op, Op::Softmax | Op::Norm(Norm { part: NormPart::Rows, .. }));
    if !is_whole || b.extents().typical(&shape[2]) < LEAST_COLUMNS {
        return Ok(None);
    }
    let source_shape = b.shape(arrangement.source());
    let x = views::reshape(b, arrangement.source(), &shape)?;
    let columns = Columns { outer, down, across, within };
    let y = match *op {
        Op::Norm(norm) => columns.norm(b, x, norm)?,
        _ => columns.softmax(b, x)?,
    };
    let y = views::reshape(b, y, &source_shape)?;
    arrangement.with_source(y).build(b).map(Some)
}

impl Columns {
    /// For each column, the reduction of the row that it is part of.
    fn reduce(&self, b: &mut Builder, by: Reduction, x: Value) -> Result<Value> {
        let of_columns = b.reduce(by, x, &[1])?;
        if self.within == 1 {
            return Ok(of_columns);
        }
        let shape = b.shape(of_columns);
        let by_rows = [&self.outer, &self.across, &self.within].map(Dim::clone);
        let parts = b.reshape(of_columns, &by_rows)?;
        let of_rows = b.reduce(by, parts, &[2])?;
        let repeated = b.broadcast(of_rows, &by_rows)?;
        b.reshape(repeated, &shape)
    }

    fn mean(&self, b: &mut Builder, x: Value) -> Result<Value> {
        let total = self.reduce(b, Reduction::Sum, x)?;
        let count = b.extent(&(&self.down * &self.within), DType::F32)?;
        b.map(Div, &[total, count])
    }

    fn norm(&self, b: &mut Builder, mut x: Value, norm: Norm) -> Result<Value> {
        if norm.centered {
            let mean = self.mean(b, x)?;
            x = b.map(Sub, &[x, mean])?;
        }
        let squares = b.map(Mul, &[x, x])?;
        let variance = self.mean(b, squares)?;
        let variance = b.map_with(Add, variance, norm.epsilon.0.into())?;
        let deviation = b.map(Sqrt, &[variance])?;
        b.map(Div, &[x, deviation])
    }

    fn softmax(&self, b: &mut Builder, x: Value) -> Result<Value> {
        let peak = self.reduce(b, Reduction::Max, x)?;
        let shifted = b.map(Sub, &[x, peak])?;
        let weights = b.map(Exp, &[shifted])?;
        let total = self.reduce(b, Reduction::Sum, weights)?;
        b.map(Div, &[weights, total])
    }
}
