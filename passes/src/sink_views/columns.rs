//! Norms and softmax whose rows run down the columns of their operand's memory.
//!
//! An instance or group norm between channels-last convs is one. Spelled out as reductions and
//! maps, it needs no transposition before it or after it.

use graphc_heuristics::tuning::rows::LEAST_COLUMNS_ACROSS;
use graphc_ir::{Builder, Dim, NormPart, Op, Reduction, Result, RowAxes, Value};

use crate::views::{self, Arrangement};

/// The source as `[outer, down, across · within]`. One row takes all of `down` and of `within`.
struct Columns {
    outer: Dim,
    down: Dim,
    across: Dim,
    within: Dim,
}

/// Whether `op` works on rows, and sees them only through reductions.
pub(super) fn only_reduces(op: &Op) -> bool {
    matches!(op, Op::Norm(_)) || matches!(op, Op::Row(function) if function.only_reduces())
}

/// Adds `op` on what `x` is an arrangement of, if `x` is such an arrangement.
pub(super) fn in_source_order(b: &mut Builder, op: &Op, x: Value) -> Result<Option<Value>> {
    let arrangement = Arrangement::of(b.graph(), x);
    let Some([outer, down, across, within]) = arrangement.last_axis_down_columns() else {
        return Ok(None);
    };
    let shape = [outer.clone(), down.clone(), &across * &within];
    let is_part = matches!(op, Op::Norm(norm) if norm.part != NormPart::Rows);
    if is_part || b.extents().hint(&shape[2]) < LEAST_COLUMNS_ACROSS {
        return Ok(None);
    }
    let source_shape = b.shape(arrangement.source());
    let x = views::reshape(b, arrangement.source(), &shape)?;
    let columns = Columns { outer, down, across, within };
    let y = match *op {
        Op::Norm(norm) => columns.norm(b, norm, x)?,
        Op::Row(function) => function.define(b, &columns, &[x])?,
        _ => return Ok(None),
    };
    let y = views::reshape(b, y, &source_shape)?;
    arrangement.with_source(y).build(b).map(Some)
}

impl RowAxes for Columns {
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

    fn length(&self, _: &Builder, _: Value) -> Dim {
        &self.down * &self.within
    }
}
