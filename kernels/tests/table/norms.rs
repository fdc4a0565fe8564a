//! Norms and softmax.

use graphc_ir::DType::F32;
use graphc_kernels::abi::Block;
use graphc_plan::machine::Routine;
use itertools::{Itertools, iproduct};

use crate::matrix::{Matrix, block, maybe};
use crate::rows::Band;
use crate::value::is_close;
use crate::{Tested, WIDTHS, bits};

const EPSILON: f32 = 1e-5;

/// Ordinary rows, and the kinds that careless sums get wrong.
fn hard_rows(shape: (usize, usize)) -> Matrix {
    Matrix::new(F32, shape).with_floats(|row, column| match row % 6 {
        0 => 30000.0 + f64::from(fastrand::u8(..4)),
        1 => 1234.567,
        2 if column == 0 => 5000.0,
        3 => column as f64 / 8.0,
        _ => fastrand::f64() * 4.0 - 1.0,
    })
}

pub fn norm(subject: Tested) {
    let Routine::Norm { centered, .. } = subject.kernel.routine else { unreachable!() };
    let narrow = WIDTHS[1..].iter().map(|&columns| (fastrand::usize(6..23), columns));
    for shape in narrow.chain([(0, 5), (1, 26), (5, 300), (4, 8300)]) {
        let x = if shape.0 > 8 { hard_rows(shape).spoiled() } else { hard_rows(shape) };
        let residual = maybe(|| Matrix::input(F32, shape).ordinary());
        let [weight, bias] = [(); 2].map(|()| maybe(|| Matrix::input(F32, shape).ordinary()));
        let (y, sum) =
            (Matrix::new(F32, shape), residual.as_ref().map(|_| Matrix::new(F32, shape)));
        let [means, factors] = [(); 2].map(|()| maybe(|| Matrix::new(F32, (shape.0, 1))));
        let inputs = [x.block, block(&residual), block(&weight), block(&bias)];
        let outputs = [y.block, block(&sum), block(&means), block(&factors)];
        subject.call(shape, &inputs, &outputs, &[bits(EPSILON)]);

        for row in 0..shape.0 {
            let or = |matrix: &Option<Matrix>, absent| {
                matrix.as_ref().map_or(vec![absent; shape.1], |matrix| matrix.floats(row))
            };
            let added = x.floats(row).into_iter().zip(or(&residual, 0.0));
            let added = added.map(|(a, b)| f64::from((a + b) as f32)).collect_vec();
            let mean = if centered { added.iter().sum::<f64>() / shape.1 as f64 } else { 0.0 };
            let variance = added.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / shape.1 as f64;
            let factor = 1.0 / (variance + f64::from(EPSILON)).sqrt();
            let (weights, biases) = (or(&weight, 1.0), or(&bias, 0.0));
            for (column, actual) in y.floats(row).into_iter().enumerate() {
                let unit = (added[column] - mean) * factor;
                let tolerance = if variance == 0.0 { 0.0 } else { 4e-6 * (1.0 + unit.abs()) };
                let expected = unit * weights[column] + biases[column];
                assert!(
                    is_close(actual, expected, tolerance),
                    "{actual}, not {expected}, in row {row} of {shape:?}"
                );
                assert!(sum.iter().all(|sum| is_close(sum.float(row, column), added[column], 0.0)));
            }
            let spread = mean.abs() + variance.sqrt();
            assert!(means.iter().all(|it| is_close(it.float(row, 0), mean, 1e-6 * spread)));
            assert!(factors.iter().all(|it| is_close(it.float(row, 0), factor, 4e-6 * factor)));
        }
        if shape.0 > 1 {
            let [part, sum] = [(); 2].map(|()| Matrix::new(F32, (shape.0 / 2, shape.1)));
            let sum = if residual.is_some() { sum.block } else { Block::ABSENT };
            let rest = inputs.map(|block| match block.data.is_null() {
                true => block,
                false => Block { data: block.data.wrapping_offset(block.row_stride), ..block },
            });
            subject.call(part.shape, &rest, &[part.block, sum], &[bits(EPSILON)]);
            part.assert_part_of(&y, (1, 0));
        }
    }
}

fn assert_softmax(scores: &[f64], actual: impl Iterator<Item = f64>, zero_nan: bool) {
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = scores.iter().map(|score| (score - max).exp()).sum();
    for (score, actual) in scores.iter().zip_eq(actual) {
        let expected = if zero_nan && sum.is_nan() { 0.0 } else { (score - max).exp() / sum };
        // Rounding a score, or its distance from the maximum, moves the result in proportion.
        let error = expected * (1e-6 + 2e-7 * (max - score + max.abs().min(50.0)));
        let tolerance = if expected == 0.0 { 0.0 } else { error + f64::from(f32::MIN_POSITIVE) };
        assert!(is_close(actual, expected, tolerance), "{actual} is not {expected}");
    }
}

pub fn softmax(subject: Tested) {
    let widths = WIDTHS.into_iter().chain([4200]);
    for (columns, scale) in iproduct!(widths, [0.125, 1.0, -3.0]) {
        let shape = (if columns > 1000 { 2 } else { fastrand::usize(5..20) }, columns);
        let x = Matrix::new(F32, shape).with_floats(|row, _| match row % 7 {
            1 => fastrand::f64() * 200.0 - 1e4,
            2 => f64::NEG_INFINITY,
            3 => [-3.4e38, 3e37, 0.0][fastrand::usize(..3)],
            _ => fastrand::f64() * 20.0 - 10.0,
        });
        let x = x.spoiled();
        let y = Matrix::new(F32, shape).with(|row, column| x.get(row, column));
        let last = Matrix::new(F32, (1, columns)).with(|_, column| x.get(shape.0 - 1, column));
        if subject.kernel.routine != Routine::AttentionWeights {
            subject.call(shape, &[x.block], &[y.block], &[]);
            subject.call(last.shape, &[last.block], &[last.block], &[]);
            last.assert_part_of(&y, (shape.0 - 1, 0));
            (0..shape.0)
                .for_each(|row| assert_softmax(&x.floats(row), y.floats(row).into_iter(), false));
            continue;
        }

        let mask = maybe(|| {
            let choices = [0.0, 0.0, -2.5, -3.4e38, f64::NEG_INFINITY];
            Matrix::input(F32, shape).with_floats(|_, _| choices[fastrand::usize(..5)])
        });
        let (replaces, zero_nan, factors) =
            (fastrand::bool(), fastrand::bool(), Matrix::new(F32, (shape.0, 1)));
        // A live key that scores as low as the fill is outside the contract of a band.
        let band = Band::random(columns);
        let is_judged = |row: usize| row % 7 != 3 || (0..columns).all(|x| band.sees(row, x));
        let fill = [f32::MIN, f32::NEG_INFINITY][fastrand::usize(..2)];
        let parameters = [bits(scale), replaces.into(), zero_nan.into(), bits(fill)];
        subject.call(
            shape,
            &[y.block, block(&mask), band.block(0)],
            &[y.block, factors.block],
            &parameters,
        );
        let last_mask = mask.as_ref().map_or(Block::ABSENT, |mask| mask.from(shape.0 - 1, 0));
        let factor = Matrix::new(F32, (1, 1));
        subject.call(
            last.shape,
            &[last.block, last_mask, band.block(shape.0 - 1)],
            &[last.block, factor.block],
            &parameters,
        );
        last.assert_part_of(&y, (shape.0 - 1, 0));
        factor.assert_part_of(&factors, (shape.0 - 1, 0));
        for row in (0..shape.0).filter(|&row| is_judged(row)) {
            let score = |column| {
                let scaled = x.float(row, column) as f32 * scale;
                let mask = mask.as_ref().map_or(0.0, |mask| mask.float(row, column) as f32);
                let mask = if band.sees(row, column) { mask } else { fill };
                f64::from(if replaces && mask != 0.0 { mask } else { scaled + mask })
            };
            let mut unseen = (0..columns).filter(|&column| !band.sees(row, column));
            if unseen.any(|column| !x.float(row, column).is_finite()) {
                // Nor need a skipped key's NaN show.
                continue;
            }
            let weights = y.floats(row).into_iter().map(|weight| weight * factors.float(row, 0));
            assert_softmax(&(0..columns).map(score).collect_vec(), weights, zero_nan);
        }
    }
}
