//! The fast Fourier transform, at any length.
//!
//! Each call makes its own tables, so nothing depends on the length before it runs.

mod four_step;
mod stockham;

use graphc_ir::DType;
use graphc_plan::machine::Routine;

use self::four_step::{FourStep, Roots};
use self::stockham::{Complex, PRIMES};
use super::reals::{OneLane, Real, Reals, Singles};
use crate::abi::BlockArgs;
use crate::scratch::Scratch;
use crate::simd::Simd;

/// `Fft` in f32.
#[inline(always)]
pub unsafe fn singles<S: Simd>(s: S, arguments: &BlockArgs) {
    // SAFETY: by the contract.
    unsafe { fft(Singles(s), DType::F32, arguments) }
}

/// `Fft` in f64.
pub unsafe fn doubles<S>(_: S, arguments: &BlockArgs) {
    // SAFETY: by the contract.
    unsafe { fft(OneLane::<f64>::default(), DType::F64, arguments) }
}

#[inline(always)]
unsafe fn fft<R: Reals>(r: R, dtype: DType, arguments: &BlockArgs) {
    let (n, zero) = (arguments.columns, R::Scalar::of(0.0));
    let [is_real, is_inverse] = [0, 1].map(|at| arguments.parameters[at] != 0);
    // SAFETY: by the contract, the extents start with the result's.
    let count = unsafe { *arguments.inputs[1].row::<usize>(0) };
    // SAFETY: by the contract, each row of the result has that many complex numbers.
    let result = |row| unsafe {
        std::slice::from_raw_parts_mut(arguments.outputs[0].row::<[R::Scalar; 2]>(row), count)
    };
    if n == 0 || count == 0 {
        return (0..arguments.rows).filter(|_| count > 0).for_each(|it| result(it).fill([zero; 2]));
    }

    let length = if is_smooth(n) { n } else { smooth_from(2 * n - 1) };
    // SAFETY: by the contract.
    let scratch = &mut unsafe { Scratch::of(Routine::Fft { dtype }, arguments) };
    let mut four_step = FourStep::new(r, length, scratch);
    let bluestein =
        if length == n { None } else { Some(Bluestein::new(n, length, &mut four_step, scratch)) };
    // SAFETY: any bits are floats.
    let [re, im] = [(); 2].map(|()| unsafe { scratch.take::<R::Scalar>(length) });

    for row in 0..arguments.rows {
        let x = arguments.inputs[0].row::<R::Scalar>(row);
        if is_real {
            // SAFETY: by the contract, the row has `n` numbers.
            re[..n].copy_from_slice(unsafe { std::slice::from_raw_parts(x, n) });
            im[..n].fill(zero);
        } else {
            // SAFETY: by the contract, the row has `n` pairs.
            split(unsafe { std::slice::from_raw_parts(x.cast(), n) }, re, im);
        }
        let parts = if is_inverse { (&mut *im, &mut *re) } else { (&mut *re, &mut *im) };
        match &bluestein {
            None => four_step.run(parts.0, parts.1),
            Some(bluestein) => bluestein.run(&mut four_step, parts.0, parts.1),
        }
        // A rounding error would decide the phase of these frequencies, so `Op::Fft` defines it.
        for at in [0, n / 2].into_iter().filter(|at| is_real && 2 * at % n == 0) {
            im[at] = R::Scalar::of(1e-23 * re[n / 2 - at].into() - 1e-18 * re[at].into());
        }
        join(re, im, result(row));
    }
}

#[inline(always)]
fn split<T: Copy>(pairs: &[[T; 2]], re: &mut [T], im: &mut [T]) {
    for ((pair, re), im) in pairs.iter().zip(re).zip(im) {
        [*re, *im] = *pair;
    }
}

#[inline(always)]
fn join<T: Copy>(re: &[T], im: &[T], pairs: &mut [[T; 2]]) {
    for ((pair, &re), &im) in pairs.iter_mut().zip(re).zip(im) {
        *pair = [re, im];
    }
}

/// Whether `n` has only prime factors that have a butterfly.
fn is_smooth(mut n: usize) -> bool {
    for prime in PRIMES {
        while n.is_multiple_of(prime) {
            n /= prime;
        }
    }
    n == 1
}

/// A smooth number from `least` up to a third more.
fn smooth_from(least: usize) -> usize {
    let [a, b, c] = [1, 3, 5].map(|odd| odd * least.div_ceil(odd).next_power_of_two());
    a.min(b).min(c)
}

/// Bluestein's method. Since `2jk = j² + k² − (k − j)²`, a DFT of any length is a convolution with
/// a chirp, which two FFTs of a smooth length compute.
struct Bluestein<'a, T> {
    /// `exp(−πi j² / n)`.
    chirp: Complex<&'a [T]>,
    /// The DFT of the chirp's conjugate, over its length.
    filter: Complex<&'a [T]>,
}

impl<'a, T: Real> Bluestein<'a, T> {
    #[inline(always)]
    fn new<R: Reals<Scalar = T>>(
        n: usize,
        length: usize,
        four_step: &mut FourStep<R>,
        scratch: &mut Scratch<'a>,
    ) -> Self {
        let roots = Roots::new(2 * n, scratch);
        // SAFETY: any bits are floats.
        let [chirp_re, chirp_im, re, im] =
            [n, n, length, length].map(|count| unsafe { scratch.take::<T>(count) });
        re.fill(T::of(0.0));
        im.fill(T::of(0.0));
        let (mut square, scale) = (0, 1.0 / length as f64);
        for j in 0..n {
            let root = roots.power::<f64>(square);
            (chirp_re[j], chirp_im[j]) = (T::of(root.re), T::of(root.im));
            for at in [j, if j == 0 { 0 } else { length - j }] {
                (re[at], im[at]) = (T::of(root.re * scale), T::of(-root.im * scale));
            }
            square += 2 * j + 1;
            square -= if square >= 2 * n { 2 * n } else { 0 };
        }
        four_step.run(re, im);
        Self { chirp: Complex { re: chirp_re, im: chirp_im }, filter: Complex { re, im } }
    }

    /// Replaces the start of a signal that has the filter's length with its DFT.
    #[inline(always)]
    fn run<R: Reals<Scalar = T>>(&self, four_step: &mut FourStep<R>, re: &mut [T], im: &mut [T]) {
        modulate(re, im, self.chirp);
        re[self.chirp.re.len()..].fill(T::of(0.0));
        im[self.chirp.re.len()..].fill(T::of(0.0));
        four_step.run(re, im);
        modulate(re, im, self.filter);
        four_step.run(im, re);
        modulate(re, im, self.chirp);
    }
}

/// Multiplies the start of a signal by `factors`.
#[inline(always)]
fn modulate<T: Real>(re: &mut [T], im: &mut [T], factors: Complex<&[T]>) {
    for ((re, im), (&cos, &sin)) in re.iter_mut().zip(im).zip(factors.re.iter().zip(factors.im)) {
        Complex { re: *re, im: *im } =
            Complex { re: *re, im: *im }.times(Complex { re: cos, im: sin });
    }
}
