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

/// Runs a window over `T`, as f32, a few pixels at a time, which share each weight.
///
/// `weight(tap, column, count)` goes to `combine(so_far, pixel, weight)`, and the outcome of all
/// taps to `finish(outcome, column, count)`.
#[inline(always)]
unsafe fn slide<S: Simd, T: Element>(
    s: S,
    arguments: &BlockArgs,
    start: f32,
    weight: impl Fn(usize, usize, usize) -> S::Vector,
    combine: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector,
    finish: impl Fn(S::Vector, usize, usize) -> S::Vector,
) {
    /// Enough to hide the latency of a multiply-add.
    const PIXELS: usize = 8;
    let &BlockArgs { rows, columns, inputs: [x, ..], outputs: [y, ..], .. } = arguments;
    // SAFETY: by the contract, each pixel has these columns, in `y` and under each tap of `x`.
    unsafe {
        let taps = taps(arguments);
        for first in (0..rows).step_by(PIXELS) {
            let (x, y) =
                (x.rows_from::<T, PIXELS>(first, rows), y.rows_from::<f32, PIXELS>(first, rows));
            for_vectors!(S, (column, count) in 0..columns => {
                let mut outcomes = [s.splat(start); PIXELS];
                for (tap, &offset) in taps.iter().enumerate() {
                    let weight = weight(tap, column, count);
                    unrolled!(for pixel in 0..PIXELS => {
                        let at = x[pixel].wrapping_add(column).wrapping_byte_offset(offset);
                        let x = s.load(at, count);
                        let x = if const { T::DTYPE.is_float() } { x } else { s.int_to_float(x) };
                        outcomes[pixel] = combine(outcomes[pixel], x, weight);
                    });
                }
                unrolled!(for pixel in 0..PIXELS => {
                    s.store(y[pixel].add(column), count, finish(outcomes[pixel], column, count));
                });
            });
        }
    }
}

/// Defines a window without weights.
macro_rules! pool {
    ($(#[$doc:meta])* $name:ident, $start:expr, $combine:ident) => {
        $(#[$doc])*
        #[inline(always)]
        pub unsafe fn $name<S: Simd>(s: S, arguments: &BlockArgs) {
            // SAFETY: the contract is the same.
            unsafe {
                slide::<S, f32>(
                    s,
                    arguments,
                    $start,
                    #[inline(always)] |_, _, _| s.zero(),
                    #[inline(always)] |so_far, pixel, _| s.$combine(so_far, pixel),
                    #[inline(always)] |outcome, _, _| outcome,
                )
            }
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
        slide::<S, T>(
            s,
            arguments,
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
