//! The ops that work along an axis.

use std::cmp::Ordering;

use super::movement::transpose;
use super::number::{Number, with_number};
use crate::{DType, Reduction, Result, Tensor};

/// `x` with `axes` moved to the end, and the number of elements that they span.
fn with_last(x: &Tensor, axes: &[usize]) -> Result<(Tensor, usize)> {
    let kept = (0..x.shape().len()).filter(|axis| !axes.contains(axis));
    let permutation: Vec<_> = kept.chain(axes.iter().copied()).collect();
    Ok((transpose(x, &permutation)?, axes.iter().map(|&axis| x.shape()[axis]).product()))
}

/// Undoes `with_last` for one axis.
fn with_last_at(x: &Tensor, axis: usize) -> Result<Tensor> {
    let last = x.shape().len() - 1;
    let mut permutation: Vec<_> = (0..last).collect();
    permutation.insert(axis, last);
    transpose(x, &permutation)
}

pub(super) fn reduce(by: Reduction, axes: &[usize], x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    fn rows<N: Number>(by: Reduction, x: &Tensor, width: usize, shape: &[usize]) -> Result<Tensor> {
        let (all, dtype) = (N::read(x)?, x.dtype());
        let rows = (0..shape.iter().product()).map(|row: usize| &all[row * width..][..width]);
        if by.function().is_some() {
            let fold = |row: &[N]| {
                row.iter().fold(N::identity(by, dtype), |total, &x| total.combine(x, by, dtype))
            };
            return N::write(dtype, shape, rows.map(fold));
        }
        let wanted = if by == Reduction::ArgMin { Ordering::Less } else { Ordering::Greater };
        let search = |row: &[N]| {
            (0..width)
                .fold(0, |best, i| if row[i].beats(row[best], wanted, dtype) { i } else { best })
        };
        Tensor::from_integers(DType::I64, shape, rows.map(|row| search(row) as i64))
    }
    let (x, width) = with_last(x, axes)?;
    with_number!(x.dtype(), rows(by, &x, width, shape))
}

pub(super) fn scan(by: Reduction, axis: usize, x: &Tensor) -> Result<Tensor> {
    fn rows<N: Number>(by: Reduction, x: &Tensor, width: usize) -> Result<Tensor> {
        let mut all = N::read(x)?;
        for row in all.chunks_mut(width) {
            (1..width).for_each(|i| row[i] = row[i - 1].combine(row[i], by, x.dtype()));
        }
        N::write(x.dtype(), x.shape(), all.into_iter())
    }
    let (x, width) = with_last(x, &[axis])?;
    with_last_at(&with_number!(x.dtype(), rows(by, &x, width))?, axis)
}

pub(super) fn sort(axis: usize, descending: bool, x: &Tensor) -> Result<Tensor> {
    fn rows<N: Number>(descending: bool, x: &Tensor, width: usize) -> Result<Tensor> {
        let all = N::read(x)?;
        Tensor::build(DType::I64, x.shape(), |bytes| {
            let positions: &mut [i64] = bytemuck::cast_slice_mut(bytes);
            for (positions, row) in positions.chunks_mut(width).zip(all.chunks(width)) {
                (0..).zip(&mut *positions).for_each(|(position, slot)| *slot = position);
                // A stable sort would allocate, and abort if it could not.
                positions.sort_unstable_by(|&a, &b| {
                    let order = row[a as usize].order(row[b as usize], x.dtype());
                    if descending { order.reverse() } else { order }.then(a.cmp(&b))
                });
            }
            Ok(())
        })
    }
    let (x, width) = with_last(x, &[axis])?;
    with_last_at(&with_number!(x.dtype(), rows(descending, &x, width))?, axis)
}

pub(super) fn suppress(overlaps: &Tensor, wanted: &Tensor) -> Result<Tensor> {
    let n = wanted.shape()[wanted.shape().len() - 1];
    Tensor::build(DType::Bool, wanted.shape(), |kept| {
        kept.copy_from_slice(wanted.bytes());
        for (kept, overlaps) in kept.chunks_mut(n).zip(overlaps.bytes().chunks(n * n)) {
            for (i, row) in overlaps.chunks(n).enumerate() {
                if kept[i] != 0 {
                    (i + 1..n).for_each(|j| kept[j] &= 1 - row[j]);
                }
            }
        }
        Ok(())
    })
}
