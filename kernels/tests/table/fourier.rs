//! The FFT, against the DFT's plain sum.

use std::f64::consts::TAU;

use graphc_ir::DType;
use graphc_plan::machine::Routine;
use itertools::{Itertools, iproduct};

use crate::Tested;
use crate::matrix::{Matrix, extents, scratch};

fn transform(subject: Tested, x: &Matrix, [is_real, inverse]: [bool; 2], count: usize) -> Matrix {
    let shape = (x.shape.0, x.shape.1 / if is_real { 1 } else { 2 });
    let y = Matrix::new(x.dtype, (shape.0, 2 * count));
    let (extents, scratch) = (extents(&[count]), scratch(subject.kernel.routine, shape.1));
    let flags = [is_real.into(), inverse.into()];
    subject.call(shape, &[x.block, extents.block], &[y.block, scratch.block], &flags);
    y
}

pub fn fft(subject: Tested) {
    let Routine::Fft { dtype } = subject.kernel.routine else { unreachable!() };
    let epsilon = if dtype == DType::F32 { f32::EPSILON.into() } else { f64::EPSILON };
    // Powers of each radix, their products, primes, and lengths that Bluestein's method pads most.
    let long = [97, 125, 243, 257, 343, 400, 441, 512, 1009, 1537, 2048, 2401, 4410, 6145];
    for (n, is_real) in iproduct!((0..=50).chain(long), [false, true]) {
        let (inverse, parts) = (fastrand::bool(), if is_real { 1 } else { 2 });
        let count = if fastrand::bool() { n / 2 + 1 } else { n };
        let x = Matrix::input(dtype, (2, n * parts)).ordinary();
        let y = transform(subject, &x, [is_real, inverse], count);
        let turn = if inverse { TAU } else { -TAU };
        let roots = (0..n).map(|j| (turn * j as f64 / n as f64).sin_cos()).collect_vec();
        for row in 0..2 {
            let signal = x.floats(row);
            let norm = signal.iter().map(|x| x * x).sum::<f64>().sqrt();
            // The plain sum has errors of its own, which show in f64.
            let tolerance = (16.0 * epsilon + (n as f64).sqrt() * 2.0 * f64::EPSILON) * norm;
            for k in (0..count).filter(|&k| k == 0 || 2 * k == n || fastrand::usize(..=n) < 64) {
                let mut expected = [0.0; 2];
                for (j, point) in signal.chunks(parts).enumerate() {
                    let ((sin, cos), im) = (roots[j * k % n], point.get(1).unwrap_or(&0.0));
                    expected[0] += point[0] * cos - im * sin;
                    expected[1] += point[0] * sin + im * cos;
                }
                let actual = [0, 1].map(|part| y.float(row, 2 * k + part));
                let error = (actual[0] - expected[0]).hypot(actual[1] - expected[1]);
                assert!(error <= tolerance, "{actual:?} is not {expected:?} at {k} of {n}");
                let is_real = is_real && (k == 0 || 2 * k == n);
                let is_tiny = actual[1].abs() <= 2e-18 * (n as f64).sqrt() * norm;
                assert!(!is_real || is_tiny, "frequency {k} of {n} is not real");
                if is_real && actual[0].abs() > 1e-3 * norm {
                    let slope = actual[1] / actual[0];
                    assert!((-2e-18..0.0).contains(&slope), "{actual:?} at {k} of {n}");
                }
            }
        }
    }

    for n in [1, 2, 11, 64, 400] {
        let x = Matrix::new(dtype, (2, n));
        let x = x.with_floats(|row, at| if (row, at) == (0, 0) { f64::NAN } else { 1.0 });
        let y = transform(subject, &x, [true, false], n);
        assert!(y.floats(0).iter().all(|y| y.is_nan()), "NaN is lost among {n}");
        assert!(y.floats(1).iter().all(|y| y.is_finite()), "NaN reaches the next row of {n}");
    }
}
