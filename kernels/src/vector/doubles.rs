//! Elementary functions of f64. They have no branches, so that the compiler vectorises their loop.

use std::f64::consts::{LN_2, LOG2_E};

use crate::abi::BlockArgs;

/// A `Map` of one operand.
#[inline(always)]
pub unsafe fn map(arguments: &BlockArgs, function: impl Fn(f64) -> f64) {
    /// A run is copied before it is mapped, since the results may overwrite it.
    const RUN: usize = 32;
    let &BlockArgs { rows, columns, inputs: [x, ..], outputs: [y, ..], .. } = arguments;
    let mut run = [0.0; RUN];
    for row in 0..rows {
        for start in (0..columns).step_by(RUN) {
            let count = RUN.min(columns - start);
            // SAFETY: by the contract, both blocks have these columns, or `x` one for them all.
            unsafe {
                match x.column_stride {
                    0 => run.fill(*x.row(row)),
                    _ => run.as_mut_ptr().copy_from_nonoverlapping(x.at(row, start), count),
                }
                for x in &mut run {
                    *x = function(*x);
                }
                y.row::<f64>(row).add(start).copy_from_nonoverlapping(run.as_ptr(), count);
            }
        }
    }
}

/// Adding this to a small number rounds it to an integer, which then lies in the low bits.
pub const ROUNDER: f64 = (3_u64 << 51) as f64;

/// `2ⁿ` for a whole `n` from −1022 to 1023.
#[inline(always)]
fn power_of_two(n: f64) -> f64 {
    f64::from_bits((n + (ROUNDER + 1023.0)).to_bits() << 52)
}

/// `(n, m)` such that `exp(x) = 2ⁿ · (1 + m)`.
#[inline(always)]
fn split_exp(x: f64) -> (f64, f64) {
    /// What `log 2` loses by being an f64.
    const LN_2_REST: f64 = 2.319_046_813_846_299_6e-17;
    /// Taylor's series of `(exp(r) − 1 − r) / r²`.
    const SERIES: [f64; 12] = {
        let (mut terms, mut degree) = ([0.5; 12], 1);
        while degree < terms.len() {
            terms[degree] = terms[degree - 1] / (degree + 2) as f64;
            degree += 1;
        }
        terms
    };
    let n = x.mul_add(LOG2_E, ROUNDER) - ROUNDER;
    let r = n.mul_add(-LN_2_REST, n.mul_add(-LN_2, x));
    // Even and odd terms apart make two short chains in place of a long one.
    let (square, mut even, mut odd) = (r * r, SERIES[10], SERIES[11]);
    unrolled!(for pair in 0..5 => {
        even = even.mul_add(square, SERIES[8 - 2 * pair]);
        odd = odd.mul_add(square, SERIES[9 - 2 * pair]);
    });
    (n, square.mul_add(odd.mul_add(r, even), r))
}

/// `exp(x)` within 2 ULP.
#[inline(always)]
pub fn exp(x: f64) -> f64 {
    let (n, m) = split_exp(x.clamp(-746.0, 710.0));
    let half = n.mul_add(0.5, ROUNDER) - ROUNDER;
    (m + 1.0) * power_of_two(half) * power_of_two(n - half)
}

/// `tanh(x)` within 3 ULP.
#[inline(always)]
pub fn tanh(x: f64) -> f64 {
    let (n, m) = split_exp((x + x).abs().clamp(0.0, 40.0));
    let power = power_of_two(n);
    let exp_less_one = power.mul_add(m, power - 1.0);
    (exp_less_one / (exp_less_one + 2.0)).copysign(x)
}

/// `1 / (1 + exp(−x))` within 3 ULP.
#[inline(always)]
pub fn sigmoid(x: f64) -> f64 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}
