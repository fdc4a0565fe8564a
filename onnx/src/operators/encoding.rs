//! Packing codes into words, and unpacking them.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    as_indices, extent_of, insert_axis, integer_table, merge_axes, pad_axis, regroup, remove_axis,
    single,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::{DType, Dim, Result, Span, Value, bail, ensure};
use itertools::Itertools;

use super::indexing::checked;
use super::reduction::sum;
use crate::arguments::axis_of;
use crate::call::Call;
use crate::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Pack", 1, "axis bits group_size output_type radix", pack),
    one("Unpack", 2, "axis bits group_size radix", unpack),
];

/// Numbers with a fixed count of digits, the least significant first.
#[derive(Clone, Copy)]
struct Numeral {
    radix: i64,
    digits: usize,
}

impl Numeral {
    fn binary(digits: usize) -> Self {
        Self { radix: 2, digits }
    }

    /// A group of codes as the node describes it, and the same group as bits.
    fn of_codes(call: &Call) -> Result<[Self; 2]> {
        let (radix, digits) = match (call.get("bits")?, call.get("radix")?, call.get("group_size")?)
        {
            (Some(bits @ 1..=8_i64), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256_i64), Some(digits @ 1..64_usize)) => (radix, digits),
            _ => bail!(Invalid, "it needs either bits, or a radix and a group size, in range"),
        };
        let Some(limit) = radix.checked_pow(digits as u32) else {
            bail!(Invalid, "its groups are too large")
        };
        Ok([Self { radix, digits }, Self::binary((limit - 1).ilog2() as usize + 1)])
    }

    fn place_values(self, b: &mut Tracer) -> Result<Value> {
        integer_table(b, &(0..self.digits as u32).map(|place| self.radix.pow(place)).collect_vec())
    }

    /// The numbers whose digits lie along the last axis. Zeros complete the last number.
    fn join(self, b: &mut Tracer, digits: Value) -> Result<Value> {
        let (last, extent) = (b.rank(digits) - 1, extent_of(b, digits, -1)?);
        let count = extent.div_ceil(self.digits as i64);
        let digits = pad_axis(b, digits, last, (Dim::ZERO, &count * self.digits - extent), 0.0)?;
        let digits = regroup(b, digits, last..last + 1, &[count, self.digits.into()])?;
        let terms = of(digits) * self.place_values(b)?;
        let numbers = sum(b, terms, &[last + 1])?;
        remove_axis(b, numbers, last + 1)
    }

    /// Undoes `join`, and keeps the first `count` digits.
    fn split(self, b: &mut Tracer, numbers: Value, count: Option<&Dim>) -> Result<Value> {
        let last = b.rank(numbers) - 1;
        let digits = of(insert_axis(b, numbers, last + 1)?) / self.place_values(b)? % self.radix;
        let digits = compute(b, digits)?;
        let digits = merge_axes(b, digits, last..last + 2)?;
        count.map_or(Ok(digits), |count| b.slice_axis(digits, last, Span::whole(count)))
    }
}

/// Recodes the rows of the node's input along its axis, as i64, into `dtype`.
fn recode(
    b: &mut Tracer,
    call: &Call,
    dtype: DType,
    rows: impl FnOnce(&mut Tracer, Value) -> Result<Value>,
) -> Result<Value> {
    let x = as_indices(b, call.input(0)?)?;
    let (axis, last) = (axis_of(b, call, x, -1)?, b.rank(x) - 1);
    let x = b.move_axis(x, axis, last)?;
    let y = rows(b, x)?;
    let y = b.cast(y, dtype)?;
    b.move_axis(y, last, axis)
}

fn word_of(dtype: DType) -> Result<Numeral> {
    ensure!(matches!(dtype, DType::U8 | DType::U32), Invalid, "words are u8 or u32, not {dtype}");
    Ok(Numeral::binary(8 * dtype.size()))
}

fn pack(b: &mut Tracer, call: &Call) -> Result<Value> {
    let ([codes, bits], dtype) =
        (Numeral::of_codes(call)?, call.dtype("output_type")?.unwrap_or(DType::U8));
    recode(b, call, dtype, |b, x| {
        let x = checked(b, x, &codes.radix.into())?;
        let groups = codes.join(b, x)?;
        let stream = bits.split(b, groups, None)?;
        word_of(dtype)?.join(b, stream)
    })
}

fn unpack(b: &mut Tracer, call: &Call) -> Result<Value> {
    let ([codes, bits], word) = (Numeral::of_codes(call)?, word_of(b.dtype(call.input(0)?))?);
    let count = single(b.integers(call.input(1)?)?)?;
    recode(b, call, DType::U8, |b, words| {
        let stream =
            word.split(b, words, Some(&(count.div_ceil(codes.digits as i64) * bits.digits)))?;
        let groups = bits.join(b, stream)?;
        codes.split(b, groups, Some(&count))
    })
}
