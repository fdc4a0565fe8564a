//! Matmuls, convolutions and pools.

use super::movement::{broadcast, broadcast_strides, offsets, strides};
use super::number::{Number, with_number};
use crate::tensor::collect_fallibly;
use crate::{DType, Reduction, Result, Tensor, Window};

/// Operand 0 or 1 of a matmul or conv, less its zero point.
fn centered<N: Number>(operands: &[&Tensor], position: usize) -> Result<Vec<N>> {
    let mut elements = N::read(operands[position])?;
    if let Some(zero) = operands.get(position + 2) {
        let zeros = N::read(&broadcast(zero, operands[position].shape())?)?;
        elements.iter_mut().zip(zeros).for_each(|(x, zero)| *x = x.minus(zero));
    }
    Ok(elements)
}

fn filled<N: Number>(shape: &[usize], with: N) -> Result<Vec<N>> {
    collect_fallibly(std::iter::repeat_n(with, shape.iter().product()))
}

pub(super) fn matmul(operands: &[&Tensor], dtype: DType, shape: &[usize]) -> Result<Tensor> {
    fn multiply<N: Number>(operands: &[&Tensor], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let (a, b) = (centered::<N>(operands, 0)?, centered::<N>(operands, 1)?);
        let rank = shape.len();
        let (m, k, n) = (shape[rank - 2], operands[0].shape()[rank - 1], shape[rank - 1]);
        let [a_strides, b_strides] = [0, 1].map(|i| broadcast_strides(operands[i].shape(), rank));
        let batch = &shape[..rank - 2];
        let starts = offsets(batch, &a_strides, 0).zip(offsets(batch, &b_strides, 0));

        // A few rows at a time, so that each row of `b` is fetched once for all of them.
        const ROWS: usize = 8;
        let mut accumulators = filled(shape, N::default())?;
        for (matrix, (a_start, b_start)) in accumulators.chunks_mut(m * n).zip(starts) {
            for (block, rows) in matrix.chunks_mut(ROWS * n).enumerate() {
                for (inner, b_row) in b[b_start..][..k * n].chunks(n).enumerate() {
                    for (row, accumulators) in (block * ROWS..).zip(rows.chunks_mut(n)) {
                        let x = a[a_start + row * k + inner];
                        accumulators
                            .iter_mut()
                            .zip(b_row)
                            .for_each(|(sum, &w)| *sum = sum.plus(x.times(w)));
                    }
                }
            }
        }
        N::write(dtype, shape, accumulators.into_iter())
    }
    with_number!(dtype, multiply(operands, dtype, shape))
}

/// Calls `visit` with each output pixel, each tap of the kernel, and the input pixel under that
/// tap unless it is padding.
fn each_tap(
    input: &[usize],
    output: &[usize],
    kernel: &[usize],
    window: &Window,
    mut visit: impl FnMut(usize, usize, Option<usize>),
) {
    let (input, output) = (&input[..input.len() - 1], &output[..output.len() - 1]);
    let (pixel_strides, tap_strides) = (strides(output), strides(kernel));
    let taps = 0..kernel.iter().product::<usize>();
    for (pixel, tap) in itertools::iproduct!(0..output.iter().product::<usize>(), taps) {
        let along = |axis: usize| pixel / pixel_strides[axis] as usize % output[axis];
        let source = (0..kernel.len()).try_fold(along(0), |source, axis| {
            let offset = tap / tap_strides[axis] as usize % kernel[axis] * window.dilations[axis];
            let padded = along(axis + 1) * window.strides[axis] + offset;
            let before = window.padding[axis].0.as_usize().expect("the caller evaluates it");
            let at = padded.checked_sub(before).filter(|&at| at < input[axis + 1])?;
            Some(source * input[axis + 1] + at)
        });
        visit(pixel, tap, source);
    }
}

pub(super) fn conv(
    window: &Window,
    groups: usize,
    operands: &[&Tensor],
    dtype: DType,
    shape: &[usize],
) -> Result<Tensor> {
    fn convolve<N: Number>(
        window: &Window,
        groups: usize,
        operands: &[&Tensor],
        dtype: DType,
        shape: &[usize],
    ) -> Result<Tensor> {
        let (x, w) = (centered::<N>(operands, 0)?, centered::<N>(operands, 1)?);
        let &[outputs, ref kernel @ .., group_inputs] = operands[1].shape() else { unreachable!() };
        let taps: usize = kernel.iter().product();
        let padding = filled(&[groups, group_inputs], N::default())?;
        let mut accumulators = filled(shape, N::default())?;
        each_tap(operands[0].shape(), shape, kernel, window, |pixel, tap, source| {
            let channels =
                source.map_or(&padding[..], |source| &x[source * groups * group_inputs..]);
            for (output, sum) in accumulators[pixel * outputs..][..outputs].iter_mut().enumerate() {
                let inputs =
                    &channels[output / (outputs / groups) * group_inputs..][..group_inputs];
                let weights = &w[(output * taps + tap) * group_inputs..];
                *sum = inputs.iter().zip(weights).fold(*sum, |sum, (&x, &w)| sum.plus(x.times(w)));
            }
        });
        N::write(dtype, shape, accumulators.into_iter())
    }
    with_number!(dtype, convolve(window, groups, operands, dtype, shape))
}

pub(super) fn pool(
    by: Reduction,
    kernel: &[usize],
    window: &Window,
    x: &Tensor,
    shape: &[usize],
) -> Result<Tensor> {
    fn slide<N: Number>(
        by: Reduction,
        kernel: &[usize],
        window: &Window,
        x: &Tensor,
        shape: &[usize],
    ) -> Result<Tensor> {
        let (all, channels) = (N::read(x)?, shape[shape.len() - 1]);
        let mut totals = filled(shape, N::identity(by, x.dtype()))?;
        each_tap(x.shape(), shape, kernel, window, |pixel, _, source| {
            let inputs = source.map_or(&[][..], |source| &all[source * channels..][..channels]);
            for (total, &input) in totals[pixel * channels..].iter_mut().zip(inputs) {
                *total = total.combine(input, by, x.dtype());
            }
        });
        N::write(x.dtype(), shape, totals.into_iter())
    }
    with_number!(x.dtype(), slide(by, kernel, window, x, shape))
}
