//! The discrete Fourier transform. Its plain sum would take hours on a minute of sound.

use std::f64::consts::PI;

use crate::{Result, Tensor, collect_fallibly};

type Complex = [f64; 2];

fn times([a, b]: Complex, [c, d]: Complex) -> Complex {
    [a * c - b * d, a * d + b * c]
}

/// `exp(πi · numerator / denominator)`.
fn phasor(numerator: f64, denominator: usize) -> Complex {
    let (sin, cos) = (PI * numerator / denominator as f64).sin_cos();
    [cos, sin]
}

/// The DFT of a power of two of points in place, given the first half of as many roots of unity.
fn radix_2(x: &mut [Complex], roots: &[Complex]) {
    let n = x.len();
    for index in 1..n {
        let mirrored = index.reverse_bits() >> (usize::BITS - n.ilog2());
        if index < mirrored {
            x.swap(index, mirrored);
        }
    }
    for half in (0..n.ilog2()).map(|level| 1 << level) {
        for (even, odd) in x.chunks_mut(2 * half).map(|both| both.split_at_mut(half)) {
            for (even, odd, &root) in
                itertools::izip!(even, odd, roots.iter().step_by(n / 2 / half))
            {
                let ([a, b], [c, d]) = (*even, times(*odd, root));
                (*even, *odd) = ([a + c, b + d], [a - c, b - d]);
            }
        }
    }
}

/// Bluestein's method, which serves every length: a cyclic convolution with a chirp.
pub(super) fn fft(is_inverse: bool, x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let (&[.., n, parts], &[.., count, _]) = (x.shape(), shape) else {
        unreachable!("it has rows")
    };
    if n == 0 {
        return Tensor::zeros(x.dtype(), shape);
    }
    let (length, sign) = ((2 * n).next_power_of_two(), if is_inverse { 1.0 } else { -1.0 });
    let roots = collect_fallibly((0..length / 2).map(|k| phasor(-(k as f64), length / 2)))?;
    let square = |k: usize| ((k as u128).pow(2) % (2 * n as u128)) as f64;
    let chirp = collect_fallibly((0..n).map(|k| phasor(sign * square(k), n)))?;
    let tap = |k: usize| chirp.get(k.min(length - k)).map_or([0.0; 2], |&[re, im]| [re, -im]);
    let mut filter = collect_fallibly((0..length).map(|k| tap(k).map(|it| it / length as f64)))?;
    radix_2(&mut filter, &roots);

    let mut signal = collect_fallibly(filter.iter().copied())?;
    let mut result = collect_fallibly((0..x.elements() / parts / n * count).map(|_| [0.0; 2]))?;
    for (row, spectrum) in x.to_floats()?.chunks(n * parts).zip(result.chunks_mut(count)) {
        signal.fill([0.0; 2]);
        for (point, given, &chirp) in itertools::izip!(&mut signal, row.chunks(parts), &chirp) {
            *point = times([given[0], given.get(1).copied().unwrap_or(0.0)], chirp);
        }
        radix_2(&mut signal, &roots);
        signal.iter_mut().zip(&filter).for_each(|(point, &by)| *point = times(*point, by));
        // Read backwards, a DFT is the inverse one.
        radix_2(&mut signal, &roots);
        for (k, y) in spectrum.iter_mut().enumerate() {
            *y = times(signal[(length - k) % length], chirp[k]);
        }
        for k in [0, n / 2].into_iter().filter(|k| parts == 1 && 2 * k % n == 0) {
            spectrum[k][1] = 1e-23 * spectrum[n / 2 - k][0] - 1e-18 * spectrum[k][0];
        }
    }
    Tensor::from_floats(x.dtype(), shape, result.into_iter().flatten())
}
