//! Pooling and depthwise convolution over channels-last pixels.

use graphc_ir::Element;

use crate::abi::BlockArgs;
use crate::reference::Primitive;
use crate::simd::Simd;

/// The byte offsets of a window's taps.
#[inline(always)]
unsafe fn taps(arguments: &BlockArgs) -> &[isize] {
    match arguments.parameters[0] as usize {
        0 => &[],
        // SAFETY: by the contract, the second input is an array of that many.
        count => unsafe { std::slice::from_raw_parts(arguments.inputs[1].row(0), count) },
    }
}

/// Enough pixels at a time to hide the latency of a multiply-add.
const PIXELS: usize = 8;

/// What a window does with its pixels.
struct Fold<S, Weight, Combine, Finish> {
    s: S,
    start: f32,
    /// Of a tap, a column and a count of lanes.
    weight: Weight,
    /// Of the outcome so far, a pixel and its weight.
    combine: Combine,
    /// Of the outcome of all taps, a column and a count of lanes.
    finish: Finish,
}

impl<S: Simd, Weight, Combine, Finish> Fold<S, Weight, Combine, Finish>
where
    Weight: Fn(usize, usize, usize) -> S::Vector,
    Combine: Fn(S::Vector, S::Vector, S::Vector) -> S::Vector,
    Finish: Fn(S::Vector, usize, usize) -> S::Vector,
{
    #[inline(always)]
    fn new(s: S, start: f32, weight: Weight, combine: Combine, finish: Finish) -> Self {
        Self { s, start, weight, combine, finish }
    }

    /// Runs the window over `T`, as f32.
    #[inline(always)]
    unsafe fn slide<T: Element>(self, arguments: &BlockArgs) {
        // SAFETY: the contract is the same, and the taps are as each case needs.
        unsafe {
            let (taps, pixel_bytes) = (taps(arguments), arguments.inputs[0].row_stride);
            let step = if let [first, second, ..] = taps { second - first } else { 0 };
            let come_in = |run: usize, stride: isize| {
                let is_even = |run: &[isize]| run.windows(2).all(|two| two[1] - two[0] == step);
                step * stride == pixel_bytes
                    && taps.len().is_multiple_of(run)
                    && taps.chunks(run).all(is_even)
            };
            if come_in(3, 1) {
                self.by_runs::<T, 3, 1>(arguments, step);
            } else if come_in(3, 2) {
                self.by_runs::<T, 3, 2>(arguments, step);
            } else if come_in(5, 1) {
                self.by_runs::<T, 5, 1>(arguments, step);
            } else if come_in(7, 1) {
                self.by_runs::<T, 7, 1>(arguments, step);
            } else {
                self.by_runs::<T, 1, 1>(arguments, pixel_bytes);
            }
        }
    }

    /// For taps that come in runs of `RUN`, `step` bytes apart, and rows that are `STRIDE` such steps
    /// apart. Neighbouring windows then overlap, and what they share is loaded once.
    #[inline(always)]
    unsafe fn by_runs<T: Element, const RUN: usize, const STRIDE: usize>(
        &self,
        arguments: &BlockArgs,
        step: isize,
    ) {
        let &BlockArgs { rows, columns, inputs: [x, ..], outputs: [y, ..], .. } = arguments;
        let s = self.s;
        // SAFETY: by the contract, each pixel has these columns, in `y` and under each tap of `x`. No
        // read goes beyond the last row's run, and what rows past that come to is not stored.
        unsafe {
            let taps = taps(arguments);
            for first in (0..rows).step_by(PIXELS) {
                let (pixels, last) = (rows - first, (rows - first - 1) * STRIDE + RUN - 1);
                let line: [*const T; 2 * PIXELS + 1] = std::array::from_fn(|at| {
                    x.row::<T>(first)
                        .wrapping_byte_offset(at.min(last) as isize * step)
                        .cast_const()
                });
                for_vectors!(S, (column, count) in 0..columns => {
                    let mut outcomes = [s.splat(self.start); PIXELS];
                    for run in 0..taps.len() / RUN {
                        let (offset, mut weights) = (taps[run * RUN], [s.zero(); RUN]);
                        unrolled!(for tap in 0..RUN => weights[tap] = (self.weight)(run * RUN + tap, column, count));
                        unrolled!(for pixel in 0..PIXELS => unrolled!(for tap in 0..RUN => {
                            let at = line[pixel * STRIDE + tap].wrapping_add(column);
                            let x = s.load(at.wrapping_byte_offset(offset), count);
                            let x = if const { T::DTYPE.is_float() } { x } else { s.int_to_float(x) };
                            outcomes[pixel] = (self.combine)(outcomes[pixel], x, weights[tap]);
                        }));
                    }
                    unrolled!(for pixel in 0..PIXELS => if pixel < pixels {
                        let result = (self.finish)(outcomes[pixel], column, count);
                        s.store(y.row::<f32>(first + pixel).add(column), count, result);
                    });
                });
            }
        }
    }
}

/// Defines a window without weights.
macro_rules! pool {
    ($(#[$doc:meta])* $name:ident, $start:expr, $combine:ident) => {
        $(#[$doc])*
        #[inline(always)]
        pub unsafe fn $name<S: Simd>(s: S, arguments: &BlockArgs) {
            let fold = Fold::new(
                s,
                $start,
                #[inline(always)] |_, _, _| s.zero(),
                #[inline(always)] |so_far, pixel, _| s.$combine(so_far, pixel),
                #[inline(always)] |outcome, _, _| outcome,
            );
            // SAFETY: the contract is the same.
            unsafe { fold.slide::<f32>(arguments) }
        }
    };
}

pool! {
    /// The `Max` window of f32.
    max, f32::NEG_INFINITY, max
}
pool! {
    /// The `Sum` window.
    sum, 0.0, add
}

/// The `Weighted` window.
#[inline(always)]
pub unsafe fn weighted<S: Simd, T: Element>(s: S, arguments: &BlockArgs) {
    let ([_, _, weights, bias], low, high) =
        (arguments.inputs, arguments.float(1), arguments.float(2));
    // SAFETY: by the contract, each tap's weights and any bias have every column.
    unsafe {
        Fold::new(
            s,
            0.0,
            #[inline(always)]
            |tap, column, count| s.load(weights.row::<f32>(tap).add(column), count),
            #[inline(always)]
            |sum, pixel, weight| s.mul_add(pixel, weight, sum),
            #[inline(always)]
            |mut sum, column, count| {
                if bias.is_present() {
                    sum = s.add(sum, s.load(bias.row::<f32>(0).add(column), count));
                }
                s.clamp(sum, low, high)
            },
        )
        .slide::<T>(arguments)
    }
}

/// The `Max` window of any type, in runs of up to `RUN` channels that the compiler vectorises.
#[inline(always)]
pub unsafe fn plain_max<S, T: Primitive, const RUN: usize>(_: S, arguments: &BlockArgs) {
    // SAFETY: the contract is the same, and each run fits.
    unsafe {
        match arguments.columns {
            columns if columns >= RUN => max_in_runs::<T, RUN>(arguments),
            16.. if RUN > 16 => max_in_runs::<T, 16>(arguments),
            _ => max_in_runs::<T, 1>(arguments),
        }
    }
}

#[inline(always)]
unsafe fn max_in_runs<T: Primitive, const RUN: usize>(arguments: &BlockArgs) {
    for row in 0..arguments.rows {
        let (x, y) = (arguments.inputs[0].row::<T>(row), arguments.outputs[0].row::<T>(row));
        for column in (0..arguments.columns).step_by(RUN) {
            let column = column.min(arguments.columns - RUN);
            let mut greatest = [T::LEAST; RUN];
            // SAFETY: the last run was moved back to end with the pixel's columns.
            unsafe {
                for &offset in taps(arguments) {
                    let run: [T; RUN] = *x.wrapping_add(column).wrapping_byte_offset(offset).cast();
                    for index in 0..RUN {
                        greatest[index] = greatest[index].greater(run[index]);
                    }
                }
                *y.add(column).cast() = greatest;
            }
        }
    }
}
