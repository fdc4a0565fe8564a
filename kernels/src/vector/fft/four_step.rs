//! The four-step FFT, which fills vectors from one signal and works on pieces that fit the cache.
//!
//! The signal is taken as a matrix. Its columns are transformed, a vector of them at a time. The
//! result is transposed and multiplied by twiddle factors, and its columns are transformed again.

use std::f64::consts::TAU;

use super::stockham::{Complex, Lanes, multiply, transform};
use crate::scratch::Scratch;
use crate::simd::MAX_LANES;
use crate::vector::reals::{Real, Reals};

/// The powers of `exp(−2πi / n)`. Each is the product of two from tables of about `√n`, which is
/// far cheaper than a sine and nearly as accurate.
pub struct Roots<'a> {
    fine: &'a [Complex<f64>],
    coarse: &'a [Complex<f64>],
    fine_bits: u32,
}

impl<'a> Roots<'a> {
    pub fn new(n: usize, scratch: &mut Scratch<'a>) -> Self {
        let fine_bits = n.ilog2().div_ceil(2);
        let mut table = |count: usize, step: usize| {
            // SAFETY: any bits are floats.
            let table = unsafe { scratch.take(count) };
            for (index, root) in table.iter_mut().enumerate() {
                let (im, re) = libm::sincos(-TAU * ((index * step) as f64 / n as f64));
                *root = Complex { re, im };
            }
            &*table
        };
        let step = 1 << fine_bits;
        Self { fine: table(step, 1), coarse: table(n.div_ceil(step), step), fine_bits }
    }

    /// For an exponent below `n`.
    #[inline(always)]
    pub fn power<T: Real>(&self, exponent: usize) -> Complex<T> {
        let fine = self.fine[exponent & (self.fine.len() - 1)];
        let Complex { re, im } = self.coarse[exponent >> self.fine_bits].times(fine);
        Complex { re: T::of(re), im: T::of(im) }
    }
}

/// The tables and the working memory for one length.
pub struct FourStep<'a, R: Reals> {
    r: R,
    /// The roots of unity for the matrix's height, and those for its width.
    roots: [&'a [Complex<R::Scalar>]; 2],
    /// For each vector of rows, their elements in each column.
    transposed: &'a mut [Lanes<R>],
    /// One for each element of `transposed`.
    twiddles: &'a [Lanes<R>],
    columns: [&'a mut [Lanes<R>]; 2],
}

/// The height and width that leave the fewest lanes idle, with neither above `4√n`.
fn sides(n: usize, lanes: usize) -> [usize; 2] {
    let heights = (1..=n.isqrt()).rev().take_while(|height| 16 * height * height >= n);
    let shapes = heights.filter(|&height| n.is_multiple_of(height)).map(|it| [it, n / it]);
    let vectors = |&[a, b]: &[usize; 2]| a * b.div_ceil(lanes) + b * a.div_ceil(lanes);
    shapes.min_by_key(vectors).expect("no prime factor is above 16")
}

impl<'a, R: Reals> FourStep<'a, R> {
    /// For a product of [`PRIMES`](super::stockham::PRIMES).
    #[inline(always)]
    pub fn new(r: R, n: usize, scratch: &mut Scratch<'a>) -> Self {
        let (all, [height, width]) = (Roots::new(n, scratch), sides(n, R::LANES));
        let roots = [(height, width), (width, height)].map(|(side, other)| {
            // SAFETY: any bits are floats.
            let roots = unsafe { scratch.take(side) };
            (0..).zip(&mut *roots).for_each(|(index, root)| *root = all.power(index * other));
            &*roots
        });
        let vectors = height.div_ceil(R::LANES) * width;
        // SAFETY: any bits are vectors of floats.
        let [twiddles, transposed, column, spare] =
            [vectors, vectors, width, width].map(|count| unsafe { scratch.take(count) });
        for (top, twiddles) in (0..).step_by(R::LANES).zip(twiddles.chunks_mut(width)) {
            let count = R::LANES.min(height - top);
            for (column, twiddle) in twiddles.iter_mut().enumerate() {
                // Written a lane at a time where it stays, since a load would wait for the stores.
                let lanes = std::ptr::from_mut::<Lanes<R>>(twiddle).cast::<R::Scalar>();
                for lane in 0..R::LANES {
                    let root = all.power(if lane < count { (top + lane) * column } else { 0 });
                    // SAFETY: a complex vector is its real lanes and then its imaginary ones.
                    unsafe { (*lanes.add(lane), *lanes.add(R::LANES + lane)) = (root.re, root.im) };
                }
            }
        }
        Self { r, roots, transposed, twiddles, columns: [column, spare] }
    }

    /// Replaces a signal with its DFT. With the two parts exchanged, that is the inverse DFT.
    #[inline(always)]
    pub fn run(&mut self, re: &mut [R::Scalar], im: &mut [R::Scalar]) {
        let n = self.roots[0].len() * self.roots[1].len();
        let signal = Complex { re: re[..n].as_mut_ptr(), im: im[..n].as_mut_ptr() };
        self.r.enabled(
            #[inline(always)]
            // SAFETY: both parts have `n` elements.
            || unsafe {
                self.first_half(signal);
                self.second_half(signal);
            },
        );
    }

    /// # Safety
    /// `signal` has the length that this was made for.
    #[inline(always)]
    unsafe fn first_half(&mut self, signal: Complex<*mut R::Scalar>) {
        let (r, height, width) = (self.r, self.roots[0].len(), self.roots[1].len());
        let ([column, spare], zero) = (&mut self.columns, r.splat(Real::of(0.0)));
        for_vectors!(R, (left, count) in 0..width => {
            for (row, x) in column[..height].iter_mut().enumerate() {
                let at = row * width + left;
                // SAFETY: these elements are in that row of the matrix.
                *x = unsafe {
                    Complex { re: r.load(signal.re.add(at), count), im: r.load(signal.im.add(at), count) }
                };
            }
            let spectrum = transform(r, column, spare, self.roots[0]);
            for (tile, rows) in spectrum.chunks(R::LANES).enumerate() {
                let (mut re, mut im) = ([zero; MAX_LANES], [zero; MAX_LANES]);
                for lane in 0..R::LANES {
                    if let Some(row) = rows.get(lane) {
                        (re[lane], im[lane]) = (row.re, row.im);
                    }
                }
                r.transpose(&mut re);
                r.transpose(&mut im);
                let to = &mut self.transposed[tile * width + left..][..count];
                let twiddles = &self.twiddles[tile * width + left..][..count];
                for lane in 0..count {
                    to[lane] = multiply(r, Complex { re: re[lane], im: im[lane] }, twiddles[lane]);
                }
            }
        });
    }

    /// # Safety
    /// `signal` has the length that this was made for.
    #[inline(always)]
    unsafe fn second_half(&mut self, signal: Complex<*mut R::Scalar>) {
        let (r, height, width) = (self.r, self.roots[0].len(), self.roots[1].len());
        for_vectors!(R, (top, count) in 0..height => {
            let column = &mut self.transposed[top / R::LANES * width..][..width];
            for (row, y) in transform(r, column, self.columns[0], self.roots[1]).iter().enumerate() {
                // SAFETY: these elements are in that row of the transposed matrix.
                unsafe {
                    r.store(signal.re.add(row * height + top), count, y.re);
                    r.store(signal.im.add(row * height + top), count, y.im);
                }
            }
        });
    }
}
