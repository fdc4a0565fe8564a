//! Rotary position embedding.

use super::math;
use crate::abi::BlockArgs;
use crate::simd::Simd;

/// `Rotary`. Both halves are read before either is written, so `y` may be `x`.
#[inline(always)]
pub unsafe fn rotary<S: Simd>(s: S, arguments: &BlockArgs) {
    let ([x, cos, sin, _], half) = (arguments.inputs, arguments.columns / 2);
    for row in 0..arguments.rows {
        let (x, cos, sin) = (x.row::<f32>(row), cos.row::<f32>(row), sin.row::<f32>(row));
        let y = arguments.outputs[0].row::<f32>(row);
        // SAFETY: by the contract, all four rows have twice `half` columns.
        unsafe {
            for_vectors!(S, (column, count) in 0..half => {
                let (low, high) = (s.load(x.add(column), count), s.load(x.add(column + half), count));
                for (at, own, other) in [(column, low, math::neg(s, high)), (column + half, high, low)] {
                    let turned = s.mul(other, s.load(sin.add(at), count));
                    s.store(y.add(at), count, s.mul_add(own, s.load(cos.add(at), count), turned));
                }
            });
        }
    }
}
