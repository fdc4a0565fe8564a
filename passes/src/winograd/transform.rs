//! The three transforms of F(4, 3), for the points 0, 1, −1, 2, −2 and ∞.

use graphc_ir::Function::{Add, MulAdd, Sub};
use graphc_ir::{Builder, DType, Result, Tensor, Value};
use itertools::iproduct;

/// The side of a patch of results, and of the patch of input that it needs.
pub(super) const RESULTS: usize = 4;
pub(super) const INPUTS: usize = 6;

/// The weights' transform along one axis, times 24. Its last row is a quarter of the usual one, to
/// keep integers small, and [`products`] makes up for that.
const WEIGHTS: [[i32; 3]; INPUTS] =
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]];

/// Integer weights are not divided by this, so their results come out so many times too large.
pub(super) const GAIN: i32 = 24 * 24;

/// `w [O, 3, 3, C]` as 36 matrices `[C, O]` of its type.
pub(super) fn weights(b: &mut Builder, w: Value) -> Result<Value> {
    let (dtype, shape) = (b.dtype(w), b.shape(w));
    let divisor = if dtype == DType::F32 { GAIN } else { 1 };
    let factors = iproduct!(WEIGHTS, WEIGHTS)
        .flat_map(|(across, down)| iproduct!(down, across))
        .map(|(a, b)| f64::from(a * b) / f64::from(divisor));
    let transform = b.constant(Tensor::from_floats(dtype, &[INPUTS * INPUTS, 9], factors)?)?;
    let taps = b.reshape(w, &[shape[0].clone(), 9.into(), shape[3].clone()])?;
    let transformed = b.matmul(transform, taps)?;
    let transformed = b.cast(transformed, dtype)?;
    b.transpose(transformed, &[1, 2, 0])
}

/// `factor · x + y`.
fn scaled_add(b: &mut Builder, factor: f64, x: Value, y: Value) -> Result<Value> {
    let factor = b.scalar(b.dtype(x), factor)?;
    b.map(MulAdd, &[x, factor, y])
}

/// Here and below, terms are shared so that all results are connected, and fuse into one step.
pub(super) fn input(
    b: &mut Builder,
    [d0, d1, d2, d3, d4, d5]: [Value; INPUTS],
) -> Result<[Value; INPUTS]> {
    let (even, odd) = (b.map(Sub, &[d4, d2])?, b.map(Sub, &[d3, d1])?);
    let (plus_two, minus_two) = (scaled_add(b, 2.0, odd, even)?, scaled_add(b, -2.0, odd, even)?);
    let (low, high) = (b.map(Sub, &[d0, d2])?, b.map(Sub, &[d5, d3])?);
    let (first, last) = (scaled_add(b, 4.0, low, even)?, scaled_add(b, -4.0, odd, high)?);
    let (even, odd) = (scaled_add(b, -3.0, d2, even)?, scaled_add(b, -3.0, d1, odd)?);
    Ok([first, b.map(Add, &[even, odd])?, b.map(Sub, &[even, odd])?, plus_two, minus_two, last])
}

pub(super) fn products(
    b: &mut Builder,
    [m0, m1, m2, m3, m4, m5]: [Value; INPUTS],
) -> Result<[Value; RESULTS]> {
    let (sum_one, sum_two) = (b.map(Add, &[m1, m2])?, b.map(Add, &[m3, m4])?);
    let both = b.map(Add, &[sum_one, sum_two])?;
    let (first, third) = (b.map(Add, &[both, m0])?, scaled_add(b, 4.0, sum_two, sum_one)?);
    let (gap_one, gap_two) = (scaled_add(b, -2.0, m2, sum_one)?, scaled_add(b, -2.0, m4, sum_two)?);
    let (second, most) =
        (scaled_add(b, 2.0, gap_two, gap_one)?, scaled_add(b, 8.0, gap_two, gap_one)?);
    Ok([first, second, third, scaled_add(b, 4.0, m5, most)?])
}
