//! The routines on boxes, against the interpreter.

use graphc_ir::DType::{F32, I32, I64};
use graphc_ir::{Op, RoiAlign, Sizes, Tensor, Type, interpret};
use graphc_kernels::abi::Block;
use graphc_plan::machine::Routine;
use itertools::iproduct;

use crate::matrix::{Matrix, extents, scratch};
use crate::value::is_close;
use crate::{Tested, WIDTHS};

fn tensor(x: &Matrix, shape: &[usize]) -> Tensor {
    Tensor::from_floats(x.dtype, shape, (0..x.shape.0).flat_map(|row| x.floats(row))).unwrap()
}

fn interpret(op: &Op, operands: &[Tensor; 3], ty: &Type) -> Vec<f64> {
    interpret::evaluate(op, &operands.each_ref(), ty, &Sizes::new()).unwrap().to_floats().unwrap()
}

pub fn suppress(subject: Tested) {
    let settings = [[0.0, f64::NAN], [0.25, 0.0], [0.5, -1.0], [1.0, f64::NEG_INFINITY]];
    for (n, count, settings) in iproduct!(WIDTHS.into_iter().chain([700]), [0, 3, 200], settings) {
        // Few values make for ties, both of scores and with the thresholds.
        let scores = Matrix::new(F32, (2, n)).with_floats(|_, _| match fastrand::i8(-3..5) {
            4 => -0.0,
            score => score.into(),
        });
        let boxes = Matrix::new(F32, (2, 4 * n)).with_floats(|_, _| fastrand::i8(-1..7).into());
        let (scores, boxes, centered) = (scores.spoiled(), boxes.spoiled(), fastrand::bool());
        let thresholds = Matrix::input(F32, (2, 2)).with_floats(|_, at| settings[at]);
        let (y, extents) = (Matrix::new(I32, (2, 1 + count)), extents(&[1 + count]));
        let scratch = scratch(subject.kernel.routine, n);
        let inputs = [scores.block, boxes.block, thresholds.block, extents.block];
        subject.call(scores.shape, &inputs, &[y.block, scratch.block], &[centered.into()]);

        let operands =
            [tensor(&boxes, &[2, n, 4]), tensor(&scores, &[2, 1, n]), tensor(&thresholds, &[2])];
        let op = Op::NonMaxSuppression { centered, count: count.into() };
        let expected = interpret(&op, &operands, &Type::new(I32, [2, 1, 1 + count]));
        assert_eq!([y.floats(0), y.floats(1)].concat(), expected, "{n} boxes, {settings:?}");
    }
}

pub fn roi_align(subject: Tested) {
    let Routine::RoiAlign { dtype } = subject.kernel.routine else { unreachable!() };
    let places = [
        [0.3, 1.1, 2.5, 1.7],
        [-1.5, -2.0, 8.0, 7.0],
        [-40.25, -31.0, 90.0, 77.5],
        [2.0, 2.0, -1.5, 0.0],
        [50.0, f64::NAN, 2.0, 2.0],
    ];
    for (channels, samples, max) in iproduct!(WIDTHS, [0, 1, 6], [false, true]) {
        let (rows, bins) = (places.len(), [fastrand::usize(1..4), 2]);
        let [height, width] = [fastrand::usize(..5), fastrand::usize(1..6)];
        let x = Matrix::input(dtype, (rows, height * width * channels)).ordinary().spoiled();
        let boxes = Matrix::new(dtype, (rows, 4)).with_floats(|row, at| places[row][at]);
        let y = Matrix::new(dtype, (rows, bins[0] * bins[1] * channels));
        let extents = extents(&[channels, 1, height, width]);
        let parameters = [bins[0], bins[1], samples, max.into()].map(|it| it as i32);
        let inputs = [x.block, boxes.block, extents.block];
        subject.call((rows, channels), &inputs, &[y.block], &parameters);
        let (pixels, from_planes) = (height * width, Matrix::new(dtype, y.shape));
        let planes = Matrix::new(dtype, x.shape);
        let planes = planes.with(|row, at| x.get(row, at % pixels * channels + at / pixels));
        let column_stride = (pixels * dtype.size()) as isize;
        let inputs = [Block { column_stride, ..planes.block }, boxes.block, extents.block];
        subject.call((rows, channels), &inputs, &[from_planes.block], &parameters);

        let images = Tensor::from_integers(I64, &[rows], 0..).unwrap();
        let operands =
            [tensor(&x, &[rows, height, width, channels]), tensor(&boxes, &[rows, 4]), images];
        let ty = Type::new(dtype, [rows, bins[0], bins[1], channels]);
        let expected = interpret(&Op::RoiAlign(RoiAlign { bins, samples, max }), &operands, &ty);
        let tolerance = if dtype == F32 { 1e-6 } else { 1e-14 };
        for ((row, at), expected) in y.positions().zip(expected) {
            for actual in [y.float(row, at), from_planes.float(row, at)] {
                assert!(is_close(actual, expected, tolerance), "{actual} is not {expected}");
            }
        }
    }
}
