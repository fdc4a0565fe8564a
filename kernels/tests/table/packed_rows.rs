//! The formats of activations. What a microkernel makes of them is judged with the microkernels.

use graphc_ir::DType::{F32, I8};
use graphc_ir::QuantizedMatMul;
use graphc_plan::machine::{Routine, RowFormat};
use itertools::iproduct;

use crate::Tested;
use crate::matrix::Matrix;

const BLOCK: usize = QuantizedMatMul::BLOCK;

/// The rows of `x` in the format of a `PackRows` kernel.
pub fn packed(subject: Tested, x: &Matrix) -> Matrix {
    let Routine::PackRows(format) = subject.kernel.routine else { unreachable!() };
    let bytes = Matrix::new(I8, (x.shape.0, format.row_bytes(x.shape.1)));
    subject.call(x.shape, &[x.block], &[bytes.block], &[]);
    bytes
}

/// The scale and the integers of the block of `x` that holds `column`.
fn quantized(x: &Matrix, row: usize, column: usize) -> (f32, [i8; BLOCK]) {
    let block: [f32; BLOCK] =
        std::array::from_fn(|at| x.float(row, column / BLOCK * BLOCK + at) as f32);
    let absmax = block.map(f32::abs).into_iter().max_by(f32::total_cmp).unwrap();
    let scale = absmax / 127.0;
    (scale, block.map(|x| (x / scale).round_ties_even().clamp(-127.0, 127.0) as i8))
}

/// What an element of `x` stands for in a format.
pub fn meaning(format: Option<RowFormat>, x: &Matrix, row: usize, column: usize) -> f64 {
    if format != Some(RowFormat::Blocks) {
        return x.float(row, column);
    }
    let (scale, integers) = quantized(x, row, column);
    f64::from(scale) * f64::from(integers[column % BLOCK])
}

pub fn pack(subject: Tested) {
    for (rows, blocks, style) in iproduct!([0, 1, 3], 0..4, 0..5) {
        let x = Matrix::input(F32, (rows, blocks * BLOCK));
        let x = match style {
            0 => x.awkward(),
            1 => x.ordinary().spoiled(),
            // Ties, zeros, and scales that are denormal.
            _ => x.with_floats(|_, column| {
                let half = if column % BLOCK == 0 { 254 } else { fastrand::i32(-254..=254) };
                f64::from(half) * [0.5, 0.0, 1e-44][style - 2]
            }),
        };
        let bytes = packed(subject, &x);
        for (row, block) in iproduct!(0..rows, 0..blocks) {
            let byte = |at: usize| bytes.bits(row, block * RowFormat::BLOCK_BYTES + at) as u8;
            let float =
                |at: usize| f32::from_ne_bytes(std::array::from_fn(|index| byte(at + index)));
            let (scale, integers) = quantized(&x, row, block * BLOCK);
            assert_eq!(std::array::from_fn(|at| byte(at) as i8), integers);
            assert!(float(BLOCK) == scale || (float(BLOCK).is_nan() && scale.is_nan()));
            assert_eq!(-float(BLOCK + 4), integers.map(f32::from).iter().sum::<f32>());
        }
    }
}
