//! Brings the axis of a reduction, scan or sort to the end, where row kernels work.

use graphc_ir::{Builder, Dim, Op, Reduction, Result, Value};

/// Applies an op that keeps the rank to the last axis in place of `axis`.
pub(super) fn along(
    b: &mut Builder,
    x: Value,
    axis: usize,
    op: impl Fn(usize) -> Op,
) -> Result<Value> {
    let last = b.rank(x) - 1;
    let rows = b.move_axis(x, axis, last)?;
    let result = b.add(op(last), &[rows])?;
    b.move_axis(result, last, axis)
}

pub(super) fn reduce(
    b: &mut Builder,
    by: Reduction,
    axes: &[usize],
    mut x: Value,
) -> Result<Value> {
    let mut shape = b.shape(x);
    let mut axes = axes.to_vec();
    // The last axis on its own first: that part fuses with whatever computes `x`.
    if let Some(last) = axes.pop_if(|&mut axis| axis + 1 == shape.len()) {
        x = b.reduce(by, x, &[last])?;
        shape[last] = Dim::ONE;
    }
    if by.function().is_some() {
        axes.retain(|&axis| shape[axis] != 1);
    }
    if axes.is_empty() {
        return Ok(x);
    }
    let kept: Vec<_> = (0..shape.len()).filter(|axis| !axes.contains(axis)).collect();
    let mut flat: Vec<_> = kept.iter().map(|&axis| shape[axis].clone()).collect();
    flat.push(axes.iter().map(|&axis| std::mem::replace(&mut shape[axis], Dim::ONE)).product());
    let rows = b.transpose(x, &[&kept[..], &axes].concat())?;
    let rows = b.reshape(rows, &flat)?;
    let reduced = b.reduce(by, rows, &[kept.len()])?;
    b.reshape(reduced, &shape)
}
