//! The ops that move elements without looking at them.

use super::number::{Number, with_number};
use crate::{Error, Reduction, Result, Tensor, error};

/// Row-major strides, in elements.
pub(super) fn strides(shape: &[usize]) -> Vec<i64> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as i64).collect()
}

/// The offset of every index of `shape`, in row-major order.
pub(super) fn offsets<'a>(
    shape: &'a [usize],
    strides: &'a [i64],
    mut offset: i64,
) -> impl Iterator<Item = usize> + 'a {
    let mut index = vec![0; shape.len()];
    (0..shape.iter().product()).map(move |_| {
        let current = offset as usize;
        for axis in (0..shape.len()).rev() {
            index[axis] += 1;
            offset += strides[axis];
            if index[axis] < shape[axis] {
                break;
            }
            index[axis] = 0;
            offset -= strides[axis] * shape[axis] as i64;
        }
        current
    })
}

/// The elements of `x` at `start` plus each index of `shape` times `strides`.
fn strided(x: &Tensor, shape: &[usize], strides: &[i64], start: i64) -> Result<Tensor> {
    fn copy_rows<const SIZE: usize>(
        source: &[u8],
        target: &mut [u8],
        starts: impl Iterator<Item = usize>,
        (width, step): (usize, i64),
    ) {
        let source = source.as_chunks::<SIZE>().0;
        for (row, start) in target.as_chunks_mut::<SIZE>().0.chunks_mut(width.max(1)).zip(starts) {
            match step {
                0 => row.fill(source[start]),
                1 => row.copy_from_slice(&source[start..][..width]),
                2.. => {
                    let spaced = source[start..].iter().step_by(step as usize);
                    row.iter_mut().zip(spaced).for_each(|(x, &element)| *x = element);
                }
                _ => (0..)
                    .zip(row)
                    .for_each(|(i, x)| *x = source[(start as i64 + i * step) as usize]),
            }
        }
    }
    let outer = shape.len().saturating_sub(1);
    let row = (shape.last().copied().unwrap_or(1), strides.last().copied().unwrap_or(0));
    let starts = offsets(&shape[..outer], &strides[..outer], start);
    Tensor::build(x.dtype(), shape, |target| {
        match x.dtype().size() {
            1 => copy_rows::<1>(x.bytes(), target, starts, row),
            2 => copy_rows::<2>(x.bytes(), target, starts, row),
            4 => copy_rows::<4>(x.bytes(), target, starts, row),
            _ => copy_rows::<8>(x.bytes(), target, starts, row),
        }
        Ok(())
    })
}

pub(super) fn transpose(x: &Tensor, permutation: &[usize]) -> Result<Tensor> {
    if permutation.is_sorted() {
        return Ok(x.clone());
    }
    let own = strides(x.shape());
    let (shape, strides): (Vec<_>, Vec<_>) =
        permutation.iter().map(|&axis| (x.shape()[axis], own[axis])).unzip();
    strided(x, &shape, &strides, 0)
}

/// The strides with which `shape` is read when it is broadcast to `rank` axes.
pub(super) fn broadcast_strides(shape: &[usize], rank: usize) -> Vec<i64> {
    let own = strides(shape).into_iter().zip(shape).map(|(s, &n)| if n == 1 { 0 } else { s });
    std::iter::repeat_n(0, rank - shape.len()).chain(own).collect()
}

pub(super) fn broadcast(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    if x.shape() == shape {
        return Ok(x.clone());
    }
    strided(x, shape, &broadcast_strides(x.shape(), shape.len()), 0)
}

/// `spans` holds each axis's start and step.
pub(super) fn slice(x: &Tensor, spans: &[(i64, i64)], shape: &[usize]) -> Result<Tensor> {
    let own = strides(x.shape());
    let start = spans.iter().zip(&own).map(|((start, _), stride)| start * stride).sum();
    let step = |axis: usize| if shape[axis] > 1 { spans[axis].1 * own[axis] } else { 0 };
    strided(x, shape, &(0..shape.len()).map(step).collect::<Vec<_>>(), start)
}

pub(super) fn pad(x: &Tensor, fill: &Tensor, starts: &[i64], shape: &[usize]) -> Result<Tensor> {
    let size = x.dtype().size();
    let strides = strides(shape);
    let start = starts.iter().zip(&strides).map(|(start, stride)| start * stride).sum();
    let outer = shape.len().saturating_sub(1);
    let row_bytes = x.shape().last().unwrap_or(&1) * size;
    let starts = offsets(&x.shape()[..outer], &strides[..outer], start);
    Tensor::build(x.dtype(), shape, |target| {
        if fill.bytes().iter().any(|&byte| byte != 0) {
            target.chunks_mut(size).for_each(|element| element.copy_from_slice(fill.bytes()));
        }
        for (row, start) in x.bytes().chunks(row_bytes.max(1)).zip(starts) {
            target[start * size..][..row_bytes].copy_from_slice(row);
        }
        Ok(())
    })
}

/// Joins `chunks`, which are exactly enough to fill `shape`.
fn from_chunks<'a>(
    like: &Tensor,
    shape: &[usize],
    chunks: impl Iterator<Item = &'a [u8]>,
) -> Result<Tensor> {
    Tensor::build(like.dtype(), shape, |target| {
        let mut filled = 0;
        for chunk in chunks {
            target[filled..][..chunk.len()].copy_from_slice(chunk);
            filled += chunk.len();
        }
        Ok(())
    })
}

/// Chunk `index` of `x`, when it is cut before `axis`.
fn chunk(x: &Tensor, axis: usize, index: usize) -> &[u8] {
    let bytes = x.shape()[axis..].iter().product::<usize>() * x.dtype().size();
    &x.bytes()[index * bytes..][..bytes]
}

pub(super) fn concat(parts: &[&Tensor], axis: usize, shape: &[usize]) -> Result<Tensor> {
    let outer = 0..shape[..axis].iter().product();
    from_chunks(parts[0], shape, outer.flat_map(|i| parts.iter().map(move |x| chunk(x, axis, i))))
}

/// The error for an index that lies outside its axis.
pub fn out_of_range(index: i64, extent: i64) -> Error {
    error!(Input, "index {index} is out of range for an axis of extent {extent}")
}

fn positions(indices: &Tensor, extent: usize) -> Result<Vec<usize>> {
    let extent = extent as i64;
    let position = |index: i64| match index {
        _ if index < -extent || index >= extent => Err(out_of_range(index, extent)),
        _ => Ok(index.rem_euclid(extent) as usize),
    };
    indices.to_integers()?.into_iter().map(position).collect()
}

pub(super) fn gather(x: &Tensor, indices: &Tensor, axis: usize, shape: &[usize]) -> Result<Tensor> {
    let extent = x.shape()[axis];
    let positions = positions(indices, extent)?;
    let picks = itertools::iproduct!(0..shape[..axis].iter().product::<usize>(), &positions);
    from_chunks(x, shape, picks.map(|(outer, at)| chunk(x, axis + 1, outer * extent + at)))
}

pub(super) fn scatter(
    combine: Option<Reduction>,
    x: &Tensor,
    indices: &Tensor,
    updates: &Tensor,
) -> Result<Tensor> {
    fn combined<N: Number>(
        by: Reduction,
        x: &Tensor,
        at: &[usize],
        updates: &Tensor,
    ) -> Result<Tensor> {
        let (mut all, updates) = (N::read(x)?, N::read(updates)?);
        let width = x.shape()[1..].iter().product::<usize>();
        for (update, position) in updates.chunks(width.max(1)).zip(at) {
            for (old, &new) in all[position * width..].iter_mut().zip(update) {
                *old = old.combine(new, by, x.dtype());
            }
        }
        N::write(x.dtype(), x.shape(), all.into_iter())
    }
    let positions = positions(indices, x.shape()[0])?;
    if let Some(reduction) = combine {
        return with_number!(x.dtype(), combined(reduction, x, &positions, updates));
    }
    Tensor::build(x.dtype(), x.shape(), |target| {
        target.copy_from_slice(x.bytes());
        for (index, position) in positions.into_iter().enumerate() {
            let update = chunk(updates, 1, index);
            target[position * update.len()..][..update.len()].copy_from_slice(update);
        }
        Ok(())
    })
}
