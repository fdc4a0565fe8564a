//! What makes the method exact on bytes.
//!
//! Transformed inputs reach 100 · 255 and transformed weights 144 · 128, so both fit in 16 bits.
//! The accumulators wrap, and are right modulo 2³². Dividing out the gain of 9 · 2⁶ leaves 26 bits.

use graphc_ir::Function::{Mul, Shr, Sub};
use graphc_ir::{Builder, Constant, DType, Graph, Op, Result, Value};

use super::transform::GAIN;
use crate::GemmSelector;
use crate::matching::{is_byte, is_single, small_constant, unbroadcast};

const LOST_BITS: u32 = GAIN.trailing_zeros();

/// Multiplying by this divides a multiple of the gain's odd part by that part.
const INVERSE: i32 = 0x38e3_8e39;
const _: () = assert!(INVERSE.wrapping_mul(GAIN >> LOST_BITS) == 1);

/// The most that an output's weights of one sign may add up to, for its sum to fit what is left.
const MOST_WEIGHT: u64 = (i32::MAX >> LOST_BITS) as u64 / 255;

/// Whether the operands of a conv are bytes and signed bytes, of which only the first is offset,
/// and the target would widen them to 16 bits anyway.
pub(super) fn suits(graph: &Graph, operands: &[Value], formats: &GemmSelector) -> bool {
    let dtype = |position: usize| graph[operands[position]].ty.dtype;
    let is_zero = |x| {
        small_constant(graph, unbroadcast(graph, x))
            .is_some_and(|x| x.bytes().iter().all(|&byte| byte == 0))
    };
    let has_plain_zeros = match operands[2..] {
        [x_zero, w_zero] => {
            dtype(2) == dtype(0) && is_single(graph.shape(x_zero)) && is_zero(w_zero)
        }
        _ => true,
    };
    is_byte(dtype(0)) && dtype(1) == DType::I8 && has_plain_zeros && formats.widens_bytes()
}

/// Whether no input can make a sum with the weights `w` overflow 26 bits.
pub(super) fn accumulators_fit(graph: &Graph, w: Value) -> Result<bool> {
    let taps = graph.shape(w)[1..].iter().filter_map(|extent| extent.as_usize()).product::<usize>();
    if (taps as u64).saturating_mul(128) <= MOST_WEIGHT {
        return Ok(true);
    }
    let Some(weights) = stored_by_output(graph, w) else { return Ok(false) };
    let fits = |weights: &[u8]| {
        let total = |sign: i32| -> u64 {
            weights.iter().map(|w| (sign * i32::from(w.cast_signed())).max(0) as u64).sum()
        };
        total(1).max(total(-1)) <= MOST_WEIGHT
    };
    Ok(weights.load()?.bytes().chunks(taps).all(fits))
}

/// The constant that holds the weights of each output of `w` together, in any order.
fn stored_by_output(graph: &Graph, mut w: Value) -> Option<&Constant> {
    loop {
        match &graph[w].op {
            Op::Constant(constant) => return Some(constant),
            Op::Transpose(axes) if axes[0] == 0 => w = graph[w].operands[0],
            _ => return None,
        }
    }
}

/// The input less its zero point as i32, and the weights as i16.
pub(super) fn widened(b: &mut Builder, operands: &[Value]) -> Result<[Value; 2]> {
    let mut x = b.cast(operands[0], DType::I32)?;
    if let Some(&zero) = operands.get(2) {
        let zero = b.reshape(zero, &[])?;
        let zero = b.cast(zero, DType::I32)?;
        x = b.map(Sub, &[x, zero])?;
    }
    Ok([x, b.cast(operands[1], DType::I16)?])
}

/// Divides wrapped accumulators by the gain.
pub(super) fn without_gain(b: &mut Builder, accumulators: Value) -> Result<Value> {
    let accumulators = b.map_with(Mul, accumulators, INVERSE.into())?;
    b.map_with(Shr, accumulators, LOST_BITS.into())
}
