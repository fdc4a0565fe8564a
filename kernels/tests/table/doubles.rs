//! The f64 matmul, against plain sums.

use graphc_ir::DType::F64;
use itertools::iproduct;

use crate::Tested;
use crate::matrix::{Matrix, extents};

pub fn multiply(subject: Tested) {
    for (m, k, n) in iproduct!([0, 1, 6, 13], [0, 1, 5, 256, 300], [0, 1, 8, 19]) {
        // Small integers, whose sums are exact in any order.
        let number = |_, _| fastrand::i8(..).into();
        let x = Matrix::new(F64, (m, k)).with_floats(number);
        let matrices = Matrix::input(F64, (m, k * n)).with_floats(number);
        let (y, extents) = (Matrix::new(F64, (m, n)), extents(&[n]));
        subject.call((m, k), &[x.block, matrices.block, extents.block], &[y.block], &[]);
        for (row, column) in y.positions() {
            let terms = (0..k).map(|at| x.float(row, at) * matrices.float(row, at * n + column));
            assert_eq!(y.float(row, column), terms.sum::<f64>(), "{m} × {k} × {n}");
        }
    }
}
