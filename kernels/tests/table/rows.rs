//! Routines that look at one row at a time.

use graphc_ir::DType::F32;
use graphc_ir::{DType, Op, Reduction, RowFunction, Sizes, Tensor, interpret};
use graphc_kernels::abi::Block;
use graphc_plan::machine::Routine;
use itertools::{Itertools, iproduct};

use crate::maps::evaluate;
use crate::matrix::{Matrix, block, extents, maybe};
use crate::value::{Float, Int, Sample, is_close};
use crate::{Tested, WIDTHS, bits};

fn reduced(reduction: Reduction, dtype: DType, row: &[Sample]) -> Sample {
    use Reduction::*;
    let Some(function) = reduction.function() else {
        let best = reduced(if reduction == ArgMax { Max } else { Min }, dtype, row);
        return Int(row.iter().position(|x| x.is(best)).unwrap_or(0) as i128);
    };
    let start = match reduction {
        Sum => 0.0,
        Product => 1.0,
        Min => f64::INFINITY,
        _ => f64::NEG_INFINITY,
    };
    let wide = if dtype.is_float() { DType::F64 } else { dtype };
    row.iter().fold(Float(start).to(wide), |all, &x| evaluate(function, wide, &[all, x]).to(wide))
}

pub fn reduce(subject: Tested) {
    let (reduction, dtype, is_scan) = match subject.kernel.routine {
        Routine::Reduce { reduction, dtype } => (reduction, dtype, false),
        Routine::Scan { reduction, dtype } => (reduction, dtype, true),
        _ => unreachable!(),
    };
    let result = result_type(reduction, dtype);
    let widths = if is_scan { vec![0, 1, 17] } else { [&WIDTHS[..], &[4500]].concat() };
    for columns in widths {
        let x = Matrix::new(dtype, (2, columns)).ordinary().spoiled();
        let y = Matrix::new(result, (2, if is_scan { columns } else { 1 }));
        subject.call(x.shape, &[x.block], &[y.block], &[]);
        for (row, column) in y.positions() {
            let elements = &x.row(row)[..if is_scan { column + 1 } else { columns }];
            assert_reduces_to(reduction, dtype, elements, y.get(row, column));
        }
    }
}

fn result_type(reduction: Reduction, dtype: DType) -> DType {
    if reduction.function().is_some() { dtype } else { DType::I64 }
}

fn assert_reduces_to(reduction: Reduction, dtype: DType, elements: &[Sample], actual: Sample) {
    let expected = reduced(reduction, dtype, elements);
    let is_rounded_sum = reduction == Reduction::Sum && dtype == F32;
    let tolerance = 2e-7 * elements.iter().map(|x| x.float().abs()).sum::<f64>();
    assert!(
        actual.is(expected.to(result_type(reduction, dtype)))
            || is_rounded_sum && is_close(actual.float(), expected.float(), tolerance),
        "{actual:?} is not {expected:?} for {} columns",
        elements.len()
    );
}

pub fn reduce_across(subject: Tested) {
    let Routine::ReduceAcross { reduction } = subject.kernel.routine else { unreachable!() };
    for (rows, columns) in iproduct!(WIDTHS, [0, 1, 7, 300]) {
        let x = Matrix::strided(F32, (rows, columns), (1, rows as isize + 1));
        // Few values make for ties.
        let x = x.with_floats(|_, _| f64::from(fastrand::i8(-9..9)) / 7.0).spoiled();
        let y = Matrix::new(result_type(reduction, F32), (rows, 1));
        subject.call(x.shape, &[x.block], &[y.block], &[]);
        (0..rows).for_each(|row| assert_reduces_to(reduction, F32, &x.row(row), y.get(row, 0)));
    }
}

pub fn sort(subject: Tested) {
    let (descending, dtype, shares) = match subject.kernel.routine {
        Routine::Sort { descending, dtype } => (descending, dtype, &[1][..]),
        Routine::Top { descending, dtype } => (descending, dtype, &[1, 2, 40][..]),
        _ => unreachable!(),
    };
    for (columns, share) in iproduct!([0, 1, 2, 33, 300], shares) {
        let (x, count) = (Matrix::input(dtype, (2, columns)).awkward(), columns / share);
        // Runs of one value, as in a mask.
        (columns / 3..columns / 2).for_each(|column| x.set(1, column, x.get(1, 0)));
        let (y, extents) = (Matrix::new(DType::I64, (2, count)), extents(&[count]));
        subject.call(x.shape, &[x.block, extents.block], &[y.block], &[]);
        for row in 0..2 {
            let values = x.row(row);
            let expected = (0..columns).sorted_by(|&a, &b| {
                let (a, b) =
                    if descending { (values[b], values[a]) } else { (values[a], values[b]) };
                a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
            });
            assert_eq!(y.row(row), expected.take(count).map(|at| Int(at as i128)).collect_vec());
        }
    }
}

/// Holds a row function to its definition. Those that state a tighter error are held to that too.
pub fn row_function(subject: Tested) {
    let Routine::Row(function) = subject.kernel.routine else { unreachable!() };
    for columns in WIDTHS.into_iter().filter(|&columns| function.takes_width(&columns.into())) {
        let shape = (19, columns);
        let operands =
            (0..function.arity()).map(|_| Matrix::input(F32, shape).ordinary()).collect_vec();
        let y = Matrix::new(F32, shape);
        subject.call(shape, &operands.iter().map(|x| x.block).collect_vec(), &[y.block], &[]);
        let tensor = |x: &Matrix| {
            Tensor::from_floats(
                F32,
                &[shape.0, columns],
                (0..shape.0).flat_map(|row| x.floats(row)),
            )
            .unwrap()
        };
        let operands = operands.iter().map(tensor).collect_vec();
        let (op, ty) = (Op::Row(function), operands[0].ty());
        let expected = interpret::evaluate(&op, &operands.iter().collect_vec(), &ty, &Sizes::new());
        for ((row, at), expected) in y.positions().zip(expected.unwrap().to_floats().unwrap()) {
            let tolerance = 1e-6 * expected.abs().max(1.0);
            assert!(is_close(y.float(row, at), expected, tolerance), "at {row}, {at} of {shape:?}");
        }
    }
    if function == RowFunction::Softmax {
        crate::norms::softmax(subject);
    } else if function == RowFunction::Rotary {
        rotary(subject);
    }
}

fn rotary(subject: Tested) {
    for half in WIDTHS {
        let shape = (3, 2 * half);
        let (x, y) = (Matrix::new(F32, shape).ordinary().spoiled(), Matrix::new(F32, shape));
        let [cos, sin] = [(); 2].map(|()| Matrix::input(F32, shape).ordinary());
        subject.call(shape, &[x.block, cos.block, sin.block], &[y.block], &[]);
        for (row, at) in y.positions() {
            let other = if at < half { -x.float(row, at + half) } else { x.float(row, at - half) };
            let expected = x.float(row, at) * cos.float(row, at) + other * sin.float(row, at);
            assert!(is_close(y.float(row, at), expected, 2e-7), "at {row}, {at} of {shape:?}");
        }
    }
}

pub fn quantize(subject: Tested) {
    let settings = [
        (127.0, 0.0, [-127, 127, 0, 0]),
        (127.0, 1e-5, [-128, 127, 128, 128]),
        (200.0, 0.5, [-100, 90, 3, 7]),
    ];
    for (columns, (levels, least_peak, [low, high, shift, nan])) in iproduct!(WIDTHS, settings) {
        let x = Matrix::new(F32, (5, columns)).with(|row, column| match row {
            0 => Float(0.0),
            1 => Sample::awkward(F32),
            // With this absmax the scale is 1, so the halves are ties.
            2 => Float(if column == 0 { 127.0 } else { f64::from(fastrand::i32(-254..254)) / 2.0 }),
            _ => Sample::ordinary(F32),
        });
        let (q, scales) = (Matrix::new(DType::U8, x.shape), Matrix::new(F32, (5, 1)));
        let parameters = [bits(levels), bits(least_peak), low, high, shift, nan];
        subject.call(x.shape, &[x.block], &[q.block, scales.block], &parameters);
        for row in 0..5 {
            let mut magnitudes = x.floats(row).into_iter().map(|x| Float(x.abs())).collect_vec();
            magnitudes.push(Float(least_peak.into()));
            let scale = reduced(Reduction::Max, F32, &magnitudes).float() as f32 / levels;
            assert!(scales.get(row, 0).is(Float(scale.into())), "the scale of row {row}");
            let bytes =
                x.floats(row).into_iter().map(|x| match (x as f32 / scale).round_ties_even() {
                    steps if steps.is_nan() => nan,
                    steps => (steps as i32).clamp(low, high) + shift,
                });
            assert_eq!(q.row(row), bytes.map(|byte| Int((byte as u8).into())).collect_vec());
        }
    }
}

pub fn live_keys(subject: Tested) {
    for (columns, rows, _) in iproduct!(WIDTHS, 1..4, 0..8) {
        let edge = || fastrand::usize(..=columns);
        let spans = (0..rows).map(|_| edge() / 2..edge()).collect_vec();
        let kinds = [1, 6][fastrand::usize(..2)];
        let mask = maybe(|| {
            Matrix::input(F32, (rows, columns)).with_floats(|row, column| {
                let live = [0.0, 0.0, -5.0, -1e35, f64::NAN, -2e38][fastrand::usize(..kinds)];
                let dead = [f64::NEG_INFINITY, -3.4e38][fastrand::usize(..2)];
                if spans[row].contains(&column) { live } else { dead }
            })
        });
        let (band, found) = (Band::random(columns), Matrix::dense(DType::U64, (1, 3)));
        subject.call((rows, columns), &[block(&mask), band.block(0)], &[found.block], &[]);

        let given = |row, column| mask.as_ref().map_or(0.0, |mask| mask.float(row, column));
        let at = |row, column| if band.sees(row, column) { given(row, column) } else { -3.4e38 };
        let is_live =
            |&column: &usize| (0..rows).map(|row| at(row, column)).any(|x| x > -1e38 || x.is_nan());
        let [start, end] = match (0..rows).all(|row| (0..columns).any(|x| at(row, x) > -1e30)) {
            true => [(0..columns).find(is_live).unwrap(), (0..columns).rfind(is_live).unwrap() + 1],
            false => [0, columns],
        };
        let is_shared = mask.as_ref().is_some_and(|mask| rows == 1 || mask.block.row_stride == 0);
        let is_clear = is_shared && (0..end).all(|column| given(0, column) == 0.0);
        assert_eq!(found.row(0), [start, end, is_clear.into()].map(|x| Int(x as i128)));
    }
}

pub fn merge_attention(subject: Tested) {
    for (columns, parts, zero_nan) in iproduct!(WIDTHS, 0..4, [false, true]) {
        // No part of the last row has a live key.
        let (rows, stride) = (3, columns + 2);
        let x = Matrix::new(F32, (rows, parts * stride)).with_floats(|row, column| {
            match (row + 1 == rows, (column % stride).checked_sub(columns)) {
                (true, Some(0)) => f32::MIN.into(),
                (true, _) => 0.0,
                (false, Some(1)) => 1.0 + fastrand::f64(),
                (false, _) => fastrand::f64() * 8.0 - 4.0,
            }
        });
        let (y, extents) = (Matrix::new(F32, (rows, columns)), extents(&[columns, parts]));
        subject.call(y.shape, &[x.block, extents.block], &[y.block], &[0, 0, zero_nan.into(), 0]);
        for (row, column) in y.positions() {
            let at = |part: usize, column: usize| x.float(row, part * stride + column);
            let total =
                |column| (0..parts).map(|it| at(it, columns).exp() * at(it, column)).sum::<f64>();
            let quotient = total(column) / total(columns + 1);
            let expected =
                if quotient.is_nan() && (zero_nan || parts == 0) { 0.0 } else { quotient };
            assert!(is_close(y.float(row, column), expected, 1e-5), "{row}, {column}");
        }
    }
}

/// The band of an attention kernel, or none.
pub struct Band(Option<Matrix>);

impl Band {
    pub fn random(columns: usize) -> Self {
        let (end, step) = (fastrand::i64(-2..columns as i64 + 3), fastrand::i64(0..2));
        let first = if fastrand::bool() { i64::MIN / 2 } else { end - fastrand::i64(0..40) };
        let from_row = |row: usize, part: usize| {
            Int(i128::from([first + step * row as i64, end + step * row as i64, step][part]))
        };
        Self(maybe(|| Matrix::dense(DType::I64, (20, 3)).with(from_row)))
    }

    /// For a block that starts at `row`.
    pub fn block(&self, row: usize) -> Block {
        self.0.as_ref().map_or(Block::ABSENT, |band| band.from(row, 0))
    }

    pub fn sees(&self, row: usize, column: usize) -> bool {
        self.0.as_ref().is_none_or(|band| match band.row(row)[..] {
            [Int(first), Int(end), _] => (first..end).contains(&(column as i128)),
            _ => unreachable!(),
        })
    }
}
