//! Elementary functions of f32 vectors.
//!
//! Errors are in units in the last place (ULP) of the exact result, unless they say otherwise.

use std::f32::consts::{FRAC_1_PI, FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E, PI, SQRT_2};

use super::coefficients::{ERF_FAR, ERF_NEAR, EXP, EXP2, NORMAL_REACH, NORMAL_ROOT};
use crate::simd::{MAX_LANES, Simd};

/// Adding this to a small number rounds it to an integer, which then lies in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;
/// As [`ROUNDER`], but the low bits are the exponent field of that power of two.
const BIASED_ROUNDER: f32 = ROUNDER + 127.0;
/// What `log 2` loses by being an f32.
const LN_2_REST: f32 = (std::f64::consts::LN_2 - LN_2 as f64) as f32;

/// `−x`.
#[inline(always)]
pub fn neg<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    s.xor(x, s.splat(-0.0))
}

/// `|x|`.
#[inline(always)]
pub fn abs<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    s.and(x, s.int_splat(i32::MAX))
}

#[inline(always)]
fn with_sign_of<S: Simd>(s: S, magnitude: S::Vector, x: S::Vector) -> S::Vector {
    s.or(magnitude, s.and(x, s.splat(-0.0)))
}

/// A polynomial by its coefficients, lowest degree first.
#[inline(always)]
pub fn polynomial<S: Simd, const N: usize>(
    s: S,
    x: S::Vector,
    coefficients: [f32; N],
) -> S::Vector {
    let mut sum = s.splat(coefficients[N - 1]);
    for degree in (0..N - 1).rev() {
        sum = s.mul_add(sum, x, s.splat(coefficients[degree]));
    }
    sum
}

/// `2ⁿ` for a whole `n` from −126 to 127.
#[inline(always)]
fn power_of_two<S: Simd>(s: S, n: S::Vector) -> S::Vector {
    s.shift_left(s.add(n, s.splat(BIASED_ROUNDER)), 23)
}

/// [`Simd::times_power_of_two`] as two factors, each of which is a normal number.
#[inline(always)]
pub fn times_power_of_two<S: Simd>(s: S, x: S::Vector, n: S::Vector) -> S::Vector {
    let half = s.sub(s.scale_add(n, 0.5, s.splat(ROUNDER)), s.splat(ROUNDER));
    s.mul(s.mul(x, power_of_two(s, half)), power_of_two(s, s.sub(n, half)))
}

/// `(n, m)` such that `exp(x) = 2ⁿ · (1 + m)`.
#[inline(always)]
fn split_exp<S: Simd>(s: S, x: S::Vector) -> (S::Vector, S::Vector) {
    let n = s.sub(s.scale_add(x, LOG2_E, s.splat(ROUNDER)), s.splat(ROUNDER));
    let r = s.scale_add(n, -LN_2_REST, s.scale_add(n, -LN_2, x));
    (n, s.mul_add(s.mul(r, r), polynomial(s, r, EXP), r))
}

/// `exp(x)` within 2 ULP.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    let (n, m) = split_exp(s, s.clamp(x, -105.0, 89.0));
    s.times_power_of_two(s.add(m, s.splat(1.0)), n)
}

/// [`Simd::decay`] by building an exponent field, which is 0 at the lower bound.
#[inline(always)]
pub fn decay<S: Simd>(s: S, x: S::Vector, rate: f32) -> S::Vector {
    let x = s.at_least(x, s.splat(-127.0 / rate));
    let biased = s.mul_add(x, s.splat(rate), s.splat(BIASED_ROUNDER));
    let fraction = s.mul_add(x, s.splat(rate), s.sub(s.splat(BIASED_ROUNDER), biased));
    let power = s.mul_add(polynomial(s, fraction, EXP2), fraction, s.splat(1.0));
    s.mul(power, s.shift_left(biased, 23))
}

/// `log(x)` within 3 ULP.
#[inline(always)]
pub fn log<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    let is_tiny = s.less(x, s.splat(f32::MIN_POSITIVE));
    let normal = s.select(is_tiny, s.mul(x, s.splat(8_388_608.0)), x);
    // x = 2ⁿ · m with m from √½ to √2, and log m = 2 atanh((m − 1) / (m + 1)).
    let n = s.shift_right(s.int_sub(normal, s.splat(FRAC_1_SQRT_2)), 23);
    let m = s.int_sub(normal, s.shift_left(n, 23));
    let n = s.sub(s.int_to_float(n), s.select(is_tiny, s.splat(23.0), s.zero()));
    let t = s.div(s.sub(m, s.splat(1.0)), s.add(m, s.splat(1.0)));
    let square = s.mul(t, t);
    let series = s.mul(square, polynomial(s, square, [2.0 / 3.0, 0.4, 2.0 / 7.0, 2.0 / 9.0]));
    // As 2t = (m − 1) − t(m − 1), the rounding of t touches only the smaller terms.
    let f = s.sub(m, s.splat(1.0));
    let y = s.scale_add(n, LN_2, s.mul_add(t, s.sub(series, f), f));
    let y = s.select(s.less(x, s.splat(f32::INFINITY)), y, x);
    let y = s.select(s.equal(x, s.zero()), s.splat(f32::NEG_INFINITY), y);
    s.select(s.less(x, s.zero()), s.splat(f32::NAN), y)
}

/// `sin(x)`, or `cos(x)` if `COS`, within 3 ULP.
#[inline(always)]
pub fn sine<S: Simd, const COS: bool>(s: S, x: S::Vector) -> S::Vector {
    /// Three floats that add up to π closely enough for operands up to `LARGEST`.
    const PI_PARTS: [f32; 3] = [PI, -8.742_278e-8, -3.430_249e-15];
    const LARGEST: f32 = 100_000.0;
    const LARGEST_IN_F64: f32 = 1e13;
    /// Taylor's series of `(sin r − r) / r³`, in `r²`.
    const SERIES: [f32; 6] = [
        -1.0 / 6.0,
        1.0 / 120.0,
        -1.0 / 5_040.0,
        1.0 / 362_880.0,
        -1.0 / 39_916_800.0,
        1.0 / 6_227_020_800.0,
    ];
    // cos x = sin(x + π/2), and each half turn changes the sign.
    let phase = s.splat(if COS { 0.5 } else { 0.0 });
    let mut turns = s.add(s.scale_add(x, FRAC_1_PI, phase), s.splat(ROUNDER));
    let n = s.sub(s.sub(turns, s.splat(ROUNDER)), phase);
    let mut r = x;
    unrolled!(for part in 0..3 => r = s.scale_add(n, -PI_PARTS[part], r));
    let is_far = s.less(s.splat(LARGEST), abs(s, x));
    if s.bits(is_far) != 0 {
        let [far_turns, far_r] = half_turns::<S, COS>(s, x);
        (turns, r) = (s.select(is_far, far_turns, turns), s.select(is_far, far_r, r));
    }
    let square = s.mul(r, r);
    let y = s.mul_add(s.mul(r, square), polynomial(s, square, SERIES), r);
    let y = s.xor(s.clamp(y, -1.0, 1.0), s.shift_left(turns, 31));

    let is_huge = s.less(s.splat(LARGEST_IN_F64), abs(s, x));
    if s.bits(is_huge) == 0 {
        return y;
    }
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: the array holds a vector.
    unsafe {
        s.store(lanes.as_mut_ptr(), S::LANES, x);
        lanes = lanes.map(if COS { libm::cosf } else { libm::sinf });
        s.select(is_huge, s.load(lanes.as_ptr(), S::LANES), y)
    }
}

/// The half turns that [`sine`] takes off `x`, in the low bits, and what is left. It works in f64,
/// in a loop that the compiler vectorises.
#[inline(always)]
fn half_turns<S: Simd, const COS: bool>(s: S, x: S::Vector) -> [S::Vector; 2] {
    use std::f64::consts::{FRAC_1_PI, PI};

    use super::doubles::ROUNDER;
    const PI_REST: f64 = 1.224_646_799_147_353_2e-16;
    let phase = if COS { 0.5 } else { 0.0 };
    let (mut rests, mut counts) = ([0.0_f32; MAX_LANES], [0_u32; MAX_LANES]);
    // SAFETY: each array holds a vector.
    unsafe {
        s.store(rests.as_mut_ptr(), S::LANES, x);
        for lane in 0..S::LANES {
            let x = f64::from(rests[lane]);
            let turns = x.mul_add(FRAC_1_PI, phase) + ROUNDER;
            let n = turns - ROUNDER - phase;
            rests[lane] = n.mul_add(-PI_REST, n.mul_add(-PI, x)) as f32;
            counts[lane] = turns.to_bits() as u32;
        }
        [s.load(counts.as_ptr(), S::LANES), s.load(rests.as_ptr(), S::LANES)]
    }
}

/// `tanh(x)` within 3 ULP.
#[inline(always)]
pub fn tanh<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    let (n, m) = split_exp(s, s.at_most(abs(s, s.add(x, x)), s.splat(20.0)));
    let power = power_of_two(s, n);
    let exp_less_one = s.mul_add(power, m, s.sub(power, s.splat(1.0)));
    with_sign_of(s, s.div(exp_less_one, s.add(exp_less_one, s.splat(2.0))), x)
}

/// `numerator / (1 + exp(−x))`.
#[inline(always)]
fn logistic<S: Simd>(s: S, numerator: S::Vector, x: S::Vector) -> S::Vector {
    /// Up to this magnitude, the exponential and its inverse are normal numbers.
    const MODERATE: f32 = 86.0;
    let one = s.splat(1.0);
    let (n, m) = split_exp(s, s.at_least(neg(s, x), s.splat(-MODERATE)));
    let power = power_of_two(s, n);
    let y = s.div(numerator, s.mul_add(power, m, s.add(power, one)));
    let is_far = s.less(x, s.splat(-MODERATE));
    if s.bits(is_far) == 0 {
        return y;
    }
    s.select(is_far, s.mul(numerator, exp(s, x)), y)
}

/// `1 / (1 + exp(−x))` within 3 ULP.
#[inline(always)]
pub fn sigmoid<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    logistic(s, s.splat(1.0), x)
}

/// `x · sigmoid(x)` within 4 ULP, as long as the sigmoid is a normal number.
#[inline(always)]
pub fn silu<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    logistic(s, x, x)
}

/// `erf(x)` within 2 ULP.
#[inline(always)]
pub fn erf<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    let (one, magnitude) = (s.splat(1.0), s.at_most(abs(s, x), s.splat(4.0)));
    let near = polynomial(s, s.mul(magnitude, magnitude), ERF_NEAR);
    let near = s.mul_add(near, magnitude, magnitude);
    let far = s.sub(one, s.decay(polynomial(s, s.sub(magnitude, one), ERF_FAR), 1.0));
    with_sign_of(s, s.select(s.less_equal(one, magnitude), far, near), x)
}

/// [`Simd::gelu`] without tables, as `x/2 + |x| · (½ − Φ(−|x|))`.
#[inline(always)]
pub fn gelu<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    let negative = s.or(x, s.splat(-0.0));
    let root = polynomial(s, s.at_least(negative, s.splat(-NORMAL_REACH)), NORMAL_ROOT);
    let square = s.mul(root, root);
    s.mul_add(negative, s.mul_add(square, square, s.splat(-0.5)), s.mul(x, s.splat(0.5)))
}

/// GELU's tanh form within 4 ULP of `x`.
#[inline(always)]
pub fn gelu_tanh<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    // ½(1 + tanh u) is the sigmoid of 2u.
    const SLOPE: f32 = FRAC_2_SQRT_PI * SQRT_2;
    let doubled = s.mul(x, polynomial(s, s.mul(x, x), [SLOPE, SLOPE * 0.044715]));
    let (one, small) = (s.splat(1.0), s.decay(s.or(doubled, s.splat(-0.0)), LOG2_E));
    s.div(s.mul(x, s.select(s.less(x, s.zero()), small, one)), s.add(small, one))
}
