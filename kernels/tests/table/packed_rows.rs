//! The formats of activations. What a microkernel makes of them is judged with the microkernels.

use graphc_ir::DType::{F32, I8};
use graphc_ir::QuantizedMatMul;
use graphc_plan::machine::{Routine, RowFormat};
use itertools::iproduct;

use crate::matrix::Matrix;
use crate::value::Int;
use crate::{Tested, WIDTHS};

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

/// Bytes that lie around some centre, with few or many far from it.
pub fn bytes_to_split(shape: (usize, usize)) -> Matrix {
    let centre = [0, 0, -128, 127, fastrand::i128(-128..128)][fastrand::usize(..5)];
    let (spread, rarity) = (1 << fastrand::u32(..9), [2, 3, 30][fastrand::usize(..3)]);
    Matrix::input(I8, shape).with(|_, _| match fastrand::usize(..rarity) {
        0 => Int([-128, -65, -64, 64, 65, 127][fastrand::usize(..6)]),
        _ => Int((centre + fastrand::i128(-spread..=spread)).clamp(-128, 127)),
    })
}

pub fn pack(subject: Tested) {
    let Routine::PackRows(format) = subject.kernel.routine else { unreachable!() };
    match format {
        RowFormat::Blocks => blocks(subject),
        RowFormat::Split => split(subject),
    }
}

/// The parts add up to the row, and none has a pair that could saturate, or two that could
/// overflow if the row is called mild. The words of a wild row are the row too.
fn split(subject: Tested) {
    for (steps, _) in iproduct!(WIDTHS, 0..20) {
        let (k, x) = (4 * steps, bytes_to_split((2, 4 * steps)));
        let bytes = packed(subject, &x);
        for row in 0..2 {
            let four = |at: usize| [0, 1, 2, 3].map(|index| bytes.bits(row, at + index) as u8);
            let [correction, centre, count, kind] =
                [0, 4, 8, 12].map(|at| i32::from_ne_bytes(four(k + at)));
            let remainders = (0..count as usize).map(|index| k + 16 + 8 * index);
            let remainders = remainders.map(|at| (u32::from_ne_bytes(four(at)) as usize, at + 4));
            let mut sums = vec![0; k];
            for (step, at) in (0..steps).map(|step| (step, 4 * step)).chain(remainders) {
                let part = four(at).map(|byte| i32::from(byte as i8));
                assert!((part[0] + part[1]).abs() <= 128 && (part[2] + part[3]).abs() <= 128);
                (0..4).for_each(|index| sums[4 * step + index] += part[index]);
            }
            for (pair, half) in iproduct!(0..usize::from(kind == 1) * steps / 2, [0, 2]) {
                let four =
                    [0, 1, 4, 5].map(|at| i32::from(bytes.bits(row, 8 * pair + half + at) as i8));
                assert!(
                    [1, -1]
                        .iter()
                        .all(|sign| four.iter().map(|x| (sign * x).max(0)).sum::<i32>() <= 128)
                );
            }
            assert!((0..k).all(|at| x.get(row, at) == Int((sums[at] + centre).into())));
            for (step, word) in iproduct!(0..usize::from(kind == 2) * steps, 0..4) {
                let at = 3 * k + 16 + 8 * step + 2 * word;
                let actual = i16::from_ne_bytes([at, at + 1].map(|at| bytes.bits(row, at) as u8));
                assert_eq!(i32::from(actual), sums[4 * step + [0, 2, 1, 3][word]]);
            }
            assert_eq!(correction, -128 * sums.iter().sum::<i32>());
        }
    }
}

fn blocks(subject: Tested) {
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
