//! Stockham's FFT, with a signal in each lane. It sorts as it goes, from one array into another.

use crate::vector::reals::{Real, Reals};

/// The primes that have a butterfly.
pub const PRIMES: [usize; 4] = [2, 3, 5, 7];

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Complex<T> {
    pub re: T,
    pub im: T,
}

impl<T: Real> Complex<T> {
    #[inline(always)]
    pub fn times(self, other: Self) -> Self {
        let Self { re, im } = self;
        Self { re: re * other.re - im * other.im, im: re * other.im + im * other.re }
    }
}

/// A complex number in each lane.
pub type Lanes<R> = Complex<<R as Reals>::Vector>;

#[inline(always)]
pub fn multiply<R: Reals>(r: R, a: Lanes<R>, b: Lanes<R>) -> Lanes<R> {
    let re = r.sub(r.mul(a.re, b.re), r.mul(a.im, b.im));
    Complex { re, im: r.mul_add(a.re, b.im, r.mul(a.im, b.re)) }
}

/// `a + b` and `a − b`.
#[inline(always)]
fn sum_and_difference<R: Reals>(r: R, a: Lanes<R>, b: Lanes<R>) -> (Lanes<R>, Lanes<R>) {
    let sum = Complex { re: r.add(a.re, b.re), im: r.add(a.im, b.im) };
    (sum, Complex { re: r.sub(a.re, b.re), im: r.sub(a.im, b.im) })
}

/// `a + ib` and `a − ib`.
#[inline(always)]
fn plus_and_minus_i<R: Reals>(r: R, a: Lanes<R>, b: Lanes<R>) -> (Lanes<R>, Lanes<R>) {
    let plus = Complex { re: r.sub(a.re, b.im), im: r.add(a.im, b.re) };
    (plus, Complex { re: r.add(a.re, b.im), im: r.sub(a.im, b.re) })
}

/// `total + x · factor`.
#[inline(always)]
fn accumulate<R: Reals>(r: R, total: Lanes<R>, x: Lanes<R>, factor: R::Scalar) -> Lanes<R> {
    let factor = r.splat(factor);
    Complex { re: r.mul_add(x.re, factor, total.re), im: r.mul_add(x.im, factor, total.im) }
}

/// The DFT of 2, 4 or an odd number of points, given that many roots of unity.
#[inline(always)]
fn butterfly<R: Reals, const RADIX: usize>(
    r: R,
    mut x: [Lanes<R>; RADIX],
    roots: &[Complex<R::Scalar>; RADIX],
) -> [Lanes<R>; RADIX] {
    let mut y = x;
    match (&x[..], &mut y[..]) {
        (&[a, b], [first, second]) => (*first, *second) = sum_and_difference(r, a, b),
        (&[a, b, c, d], [first, second, third, fourth]) => {
            let (even, odd) = (sum_and_difference(r, a, c), sum_and_difference(r, b, d));
            (*first, *third) = sum_and_difference(r, even.0, odd.0);
            (*fourth, *second) = plus_and_minus_i(r, even.1, odd.1);
        }
        // Opposite points meet conjugate roots, so their sum takes the cosines and their
        // difference the sines.
        _ => {
            for j in 1..RADIX.div_ceil(2) {
                (x[j], x[RADIX - j]) = sum_and_difference(r, x[j], x[RADIX - j]);
                y[0] = sum_and_difference(r, y[0], x[j]).0;
            }
            let zero = r.splat(Real::of(0.0));
            for k in 1..RADIX.div_ceil(2) {
                let (mut cosines, mut sines) = (x[0], Complex { re: zero, im: zero });
                for j in 1..RADIX.div_ceil(2) {
                    cosines = accumulate(r, cosines, x[j], roots[j * k % RADIX].re);
                    sines = accumulate(r, sines, x[RADIX - j], roots[j * k % RADIX].im);
                }
                (y[k], y[RADIX - k]) = plus_and_minus_i(r, cosines, sines);
            }
        }
    }
    y
}

/// Splits each of `stride` interleaved transforms into `RADIX` shorter ones, and returns how many
/// there are then.
#[inline(always)]
fn pass<R: Reals, const RADIX: usize>(
    r: R,
    (from, to): (&[Lanes<R>], &mut [Lanes<R>]),
    roots: &[Complex<R::Scalar>],
    stride: usize,
) -> usize {
    let part = roots.len() / RADIX;
    assert!(from.len() >= roots.len() && to.len() >= roots.len() && part.is_multiple_of(stride));
    let own = std::array::from_fn(|j| roots[j * part]);
    let mut start = 0;
    while start < part {
        for offset in 0..stride {
            // SAFETY: `start + offset` is below `part`, so every index is below `RADIX * part`.
            unsafe {
                let mut x = [*from.get_unchecked(start + offset); RADIX];
                unrolled!(for j in 0..RADIX => x[j] = *from.get_unchecked(start + offset + j * part));
                let mut y = butterfly::<R, RADIX>(r, x, &own);
                if start > 0 {
                    unrolled!(for j in 0..RADIX => if j > 0 {
                        let Complex { re, im } = *roots.get_unchecked(j * start);
                        y[j] = multiply(r, y[j], Complex { re: r.splat(re), im: r.splat(im) });
                    });
                }
                let first = RADIX * start + offset;
                unrolled!(for j in 0..RADIX => *to.get_unchecked_mut(first + j * stride) = y[j]);
            }
        }
        start += stride;
    }
    stride * RADIX
}

/// The DFT of `signal`, which ends up there or in `spare`. It has as many points as there are
/// `roots` of unity, and that is a product of [`PRIMES`].
#[inline(always)]
pub fn transform<'a, R: Reals>(
    r: R,
    mut signal: &'a mut [Lanes<R>],
    mut spare: &'a mut [Lanes<R>],
    roots: &[Complex<R::Scalar>],
) -> &'a [Lanes<R>] {
    r.enabled(
        #[inline(always)]
        || {
            let (mut stride, mut left) = (1, roots.len());
            while left > 1 {
                let arrays = (&*signal, &mut *spare);
                (stride, left) = match left {
                    _ if left % 4 == 0 => (pass::<R, 4>(r, arrays, roots, stride), left / 4),
                    _ if left % 2 == 0 => (pass::<R, 2>(r, arrays, roots, stride), left / 2),
                    _ if left % 3 == 0 => (pass::<R, 3>(r, arrays, roots, stride), left / 3),
                    _ if left % 5 == 0 => (pass::<R, 5>(r, arrays, roots, stride), left / 5),
                    _ => (pass::<R, 7>(r, arrays, roots, stride), left / 7),
                };
                std::mem::swap(&mut signal, &mut spare);
            }
        },
    );
    &signal[..roots.len()]
}
