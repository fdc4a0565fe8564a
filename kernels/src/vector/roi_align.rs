//! Pooling boxes of an image into bins, by bilinear samples. Vectors run along the channels.

use std::ops::Range;

use graphc_ir::RoiAlign;

use super::reals::{OneLane, Real, Reals, Singles};
use crate::abi::BlockArgs;
use crate::simd::Simd;

/// `RoiAlign` in f32.
#[inline(always)]
pub unsafe fn singles<S: Simd>(s: S, arguments: &BlockArgs) {
    // SAFETY: by the contract.
    unsafe {
        // Reloading a mostly masked store would take longer than a few scalar channels do.
        match arguments.inputs[0].column_stride == 4 && arguments.columns >= 4 {
            true => roi_align(Singles(s), arguments),
            false => roi_align(OneLane::<f32>::default(), arguments),
        }
    }
}

/// `RoiAlign` in f64.
pub unsafe fn doubles<S>(_: S, arguments: &BlockArgs) {
    // SAFETY: by the contract.
    unsafe { roi_align(OneLane::<f64>::default(), arguments) }
}

/// The samples of one bin along one axis.
struct Samples<T> {
    start: T,
    size: T,
    count: usize,
    /// Of the image.
    extent: usize,
}

impl<T: Real> Samples<T> {
    /// Those of the first of `bins`. A `count` of 0 asks for one in each pixel.
    #[inline(always)]
    fn new(start: T, length: T, bins: usize, count: usize, extent: usize) -> Self {
        let size = length / T::of(bins as f64);
        let adaptive = (size.into().ceil() as usize).min(RoiAlign::MOST_SAMPLES);
        Self { start, size, count: if count == 0 { adaptive } else { count }, extent }
    }

    /// Those of a later bin.
    #[inline(always)]
    fn of_bin(&self, bin: usize) -> Self {
        Self { start: self.start + T::of(bin as i64 as f64) * self.size, ..*self }
    }

    #[inline(always)]
    fn position(&self, sample: usize) -> f64 {
        let middle = T::of(sample as i64 as f64 + 0.5);
        (self.start + middle * self.size / T::of(self.count as i64 as f64)).into()
    }

    /// Includes all that read the image. A box may be far larger than that, so the ends are found
    /// by bisection.
    #[inline(always)]
    fn range(&self) -> Range<usize> {
        if self.count <= self.extent || self.size < T::of(0.0) {
            return 0..self.count;
        }
        let first_not = |is_before: &dyn Fn(f64) -> bool| {
            let (mut low, mut high) = (0, self.count);
            while low < high {
                let middle = low.midpoint(high);
                (low, high) = if is_before(self.position(middle)) {
                    (middle + 1, high)
                } else {
                    (low, middle)
                };
            }
            low
        };
        first_not(&|at| at < -1.0)..first_not(&|at| at <= self.extent as f64)
    }

    /// The two pixels around a sample and their weights, if it reads the image.
    #[inline(always)]
    fn taps(&self, sample: usize) -> Option<[(usize, T); 2]> {
        let (at, last) = (self.position(sample), self.extent.checked_sub(1)? as i64);
        if !(at >= -1.0 && at <= (last + 1) as f64) {
            return None;
        }
        let low = (at as i64).clamp(0, last);
        let fraction = T::of(if at > 0.0 && low < last { at - low as f64 } else { 0.0 });
        Some([(low as usize, T::of(1.0) - fraction), (last.min(low + 1) as usize, fraction)])
    }
}

#[inline(always)]
unsafe fn roi_align<R: Reals>(r: R, arguments: &BlockArgs) {
    let ([x, boxes, extents, _], channels) = (arguments.inputs, arguments.columns);
    let [bins_down, bins_across, count, takes_max] =
        [0, 1, 2, 3].map(|at| arguments.parameters[at] as usize);
    // SAFETY: by the contract, these are the extents.
    let [_, _, height, width] = unsafe { *extents.row::<[usize; 4]>(0) };
    let are_adjacent = x.column_stride == size_of::<R::Scalar>() as isize;
    let strides = if R::LANES > 1 || are_adjacent { [channels, 1] } else { [1, height * width] };
    for row in 0..arguments.rows {
        // SAFETY: by the contract, the row has a box.
        let [left, top, across, down] = unsafe { *boxes.row::<[R::Scalar; 4]>(row) };
        let rows = Samples::new(top, down, bins_down, count, height);
        let columns = Samples::new(left, across, bins_across, count, width);
        let (image, mut y) = (x.row(row), arguments.outputs[0].row::<R::Scalar>(row));
        for bin_row in 0..bins_down {
            for bin_column in 0..bins_across {
                let samples = [&rows.of_bin(bin_row), &columns.of_bin(bin_column)];
                // SAFETY: by the contract, the image and the bins are dense, with these channels.
                unsafe {
                    match takes_max {
                        0 => pool::<R, false>(r, (image, strides), samples, y, channels),
                        _ => pool::<R, true>(r, (image, strides), samples, y, channels),
                    }
                }
                y = y.wrapping_add(channels);
            }
        }
    }
}

/// Writes one bin.
///
/// # Safety
/// `y` has `channels` elements, and so has each pixel of `image`, which has the samples' extents.
/// With several lanes, its channels are adjacent.
#[inline(always)]
unsafe fn pool<R: Reals, const MAX: bool>(
    r: R,
    (image, [pixel_stride, channel_stride]): (*const R::Scalar, [usize; 2]),
    [rows, columns]: [&Samples<R::Scalar>; 2],
    y: *mut R::Scalar,
    channels: usize,
) {
    let (all, mut taken) = (rows.count as u64 * columns.count as u64, 0);
    let share = R::Scalar::of(1.0 / all as i64 as f64);
    let (zero, column_range) = (r.splat(Real::of(0.0)), columns.range());
    for row in rows.range() {
        let Some(vertical) = rows.taps(row) else { continue };
        for column in column_range.clone() {
            let Some(horizontal) = columns.taps(column) else { continue };
            let (mut pixels, mut weights) = ([image; 4], [zero; 4]);
            unrolled!(for corner in 0..4 => {
                let ((row, down), (column, across)) = (vertical[corner / 2], horizontal[corner % 2]);
                pixels[corner] = image.wrapping_add((row * columns.extent + column) * pixel_stride);
                weights[corner] = r.splat(if MAX { down * across } else { down * across * share });
            });
            // SAFETY: the taps lie within the image, and the caller vouches for the channels.
            unsafe {
                for_vectors!(R, (channel, count) in 0..channels => {
                    let at = channel * channel_stride;
                    let mut sample = r.mul(r.load(pixels[0].add(at), count), weights[0]);
                    unrolled!(for corner in 0..3 => {
                        let (x, weight) = (r.load(pixels[corner + 1].add(at), count), weights[corner + 1]);
                        sample = if MAX { r.max(sample, r.mul(x, weight)) } else { r.mul_add(x, weight, sample) };
                    });
                    if taken > 0 {
                        let earlier = r.load(y.add(channel), count);
                        sample = if MAX { r.max(earlier, sample) } else { r.add(earlier, sample) };
                    }
                    r.store(y.add(channel), count, sample);
                });
            }
            taken += 1;
        }
    }
    // A sample outside the image is 0, and so is a bin without samples.
    if taken == 0 || (MAX && taken < all) {
        // SAFETY: the caller vouches for the channels.
        unsafe {
            for_vectors!(R, (channel, count) in 0..channels => {
                let earlier = if taken == 0 { zero } else { r.load(y.add(channel), count) };
                r.store(y.add(channel), count, r.max(earlier, zero));
            });
        }
    }
}
