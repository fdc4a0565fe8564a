//! Copies and windows.

use graphc_ir::DType::F32;
use graphc_ir::{DType, Function};
use graphc_plan::machine::{Routine, WindowKind};
use itertools::{Itertools, iproduct};

use crate::maps::evaluate;
use crate::matrix::{Matrix, block, maybe};
use crate::value::{Int, is_close};
use crate::{Tested, WIDTHS, bits};

pub fn copy(subject: Tested) {
    let Routine::Copy { size } = subject.kernel.routine else { unreachable!() };
    let dtype = [DType::U8, DType::U16, DType::U32, DType::U64][size.ilog2() as usize];
    for shape in iproduct!([0, 1, 2, 3, 4, 16, 19, 70], WIDTHS) {
        let (rows, columns) = (shape.0 as isize, shape.1 as isize);
        let layouts =
            [(columns + 1, 1), (1, rows), (-2 * columns, 2), (columns, -1), (1, 0), (0, 1), (0, 0)];
        for from in layouts {
            let x = Matrix::strided(dtype, shape, from).ordinary();
            for to in [layouts[0], (columns, 1), layouts[fastrand::usize(1..4)]] {
                let y = Matrix::strided(dtype, shape, to);
                subject.call(shape, &[x.block], &[y.block], &[]);
                y.assert_part_of(&x, (0, 0));
            }
        }
    }
}

pub fn window(subject: Tested) {
    let Routine::Window { kind, dtype } = subject.kernel.routine else { unreachable!() };
    let kernels = [[1, 1], [2, 2], [3, 3], [1, 9], [2, 5], [1, 7], [3, 1]];
    for (columns, [height, width], stride) in iproduct!(WIDTHS, kernels, [1, 2]) {
        // Each row of the image is a pixel, and each line of it has `length` of them.
        let (shape, taps) = ((fastrand::usize(..19), columns), height * width);
        let length = shape.0.saturating_sub(1) * stride + width;
        let image = Matrix::new(dtype, (height * length, columns)).ordinary().spoiled();
        let (position, reach) = (|tap: usize| tap / width * length + tap % width, width / 2);
        let offsets = Matrix::dense(DType::I64, (1, taps)).with(|_, tap| {
            Int((position(tap) as i128 - reach as i128) * image.block.row_stride as i128)
        });
        let mut x = image.from(reach, 0);
        x.row_stride *= stride as isize;
        let is_weighted = kind == WindowKind::Weighted;
        let weights = is_weighted.then(|| Matrix::new(F32, (taps, columns)).ordinary());
        let bias = maybe(|| Matrix::new(F32, (1, columns)).ordinary()).filter(|_| is_weighted);
        let (low, high) = maybe(|| (-0.25, 0.5)).unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
        let y = Matrix::new(if is_weighted { F32 } else { dtype }, shape);
        let inputs = [x, offsets.block, block(&weights), block(&bias)];
        subject.call(shape, &inputs, &[y.block], &[taps as i32, bits(low), bits(high)]);

        for (row, column) in y.positions() {
            let pixels =
                (0..taps).map(|tap| image.get(row * stride + position(tap), column)).collect_vec();
            let actual = y.get(row, column);
            if kind == WindowKind::Max {
                let greatest =
                    pixels.into_iter().reduce(|a, b| evaluate(Function::Max, dtype, &[a, b]));
                assert!(actual.is(greatest.unwrap()), "{actual:?} is not {greatest:?}");
                continue;
            }
            let weight = |tap| weights.as_ref().map_or(1.0, |weights| weights.float(tap, column));
            let mut sum: f64 = (0..taps).map(|tap| pixels[tap].float() * weight(tap)).sum();
            if is_weighted {
                sum += bias.as_ref().map_or(0.0, |bias| bias.float(0, column));
                sum = sum.clamp(low.into(), high.into());
            }
            let largest_pixel = if dtype == F32 { 1.0 } else { 255.0 };
            assert!(is_close(actual.float(), sum, 2e-6 * largest_pixel), "{actual:?} is not {sum}");
        }
    }
}
