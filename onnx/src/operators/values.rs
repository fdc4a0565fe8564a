//! Operators that make values from nothing, or give them another type.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    as_constant, axis_in, filled, insert_axis, iota, known_floats, known_integer, pick, shape_of,
    single, widen,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::Function::{Bitcast, Cast, Ceil};
use graphc_ir::{Constant, DType, Dim, Op, Result, Value, ensure};

use crate::call::Call;
use crate::operator::{Operator, many, one};
use crate::tensors::dtype_of;

pub const OPERATORS: &[Operator] = &[
    one(
        "Constant",
        0,
        "value sparse_value value_float value_floats value_int value_ints",
        |b, call| b.constant(call.node.constant_value()?),
    ),
    one("ConstantOfShape", 1, "value", constant_of_shape),
    one("EyeLike", 1, "dtype k", eye_like),
    one("Range", 3, "stash_type", range),
    one("OneHot", 3, "axis", one_hot),
    one("Cast", 1, "to saturate round_mode", cast),
    one("CastLike", 2, "saturate round_mode", cast_like),
    one("BitCast", 1, "to", bit_cast),
    many("Dropout", 3, "ratio seed is_test", dropout).note("Not in training mode."),
];

fn constant_of_shape(b: &mut Tracer, call: &Call) -> Result<Value> {
    let shape = b.integers(call.input(0)?)?;
    let element = match call.get::<&Constant>("value")? {
        Some(value) => b.constant(value.reshaped(&[])?)?,
        None => b.scalar(DType::F32, 0.0)?,
    };
    b.broadcast(element, &shape)
}

fn eye_like(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let [rows, columns] = shape_of(b, x)?;
    let diagonal = of(iota(b, columns, 1, 2)?) - iota(b, rows, 0, 2)?;
    let dtype = call.dtype("dtype")?.unwrap_or(b.dtype(x));
    compute(b, diagonal.equals(call.get_or("k", 0_i64)?).cast(dtype))
}

/// A scalar as an extent, if it is plainly a whole number. Floats often are: a length, cast.
fn whole_number(b: &mut Tracer, mut x: Value) -> Result<Option<Dim>> {
    const LARGEST_EXACT: f64 = (1 << 24) as f64;
    while let (Op::Reshape(_), [operand]) = (&b.graph()[x].op, &b.graph()[x].operands[..]) {
        x = *operand;
    }
    if let (Op::Map(Cast, DType::F32 | DType::F64), &[operand]) =
        (&b.graph()[x].op, &b.graph()[x].operands[..])
        && b.dtype(operand).is_integer()
        && !b.depends_on_data(operand)
    {
        let number = single(b.integers(operand)?)?;
        let bound = Dim::from(LARGEST_EXACT as i64);
        let is_exact =
            b.extents().at_most(&number, &bound) && b.extents().at_most(&-&bound, &number);
        return Ok(is_exact.then_some(number));
    }
    if b.dtype(x).is_integer() && !b.depends_on_data(x) {
        return single(b.integers(x)?).map(Some);
    }
    if as_constant(b, x).is_none() {
        return Ok(None);
    }
    let number = single(known_floats(b, x)?)?;
    Ok((number.fract() == 0.0 && number.abs() <= LARGEST_EXACT).then(|| (number as i64).into()))
}

fn range(b: &mut Tracer, call: &Call) -> Result<Value> {
    let dtype = b.dtype(call.input(0)?);
    let mut scalar = |position| {
        let x = b.reshape(call.input(position)?, &[])?;
        widen(b, x)
    };
    let (start, limit, delta) = (scalar(0)?, scalar(1)?, scalar(2)?);
    let (first, last, step) =
        (whole_number(b, start)?, whole_number(b, limit)?, whole_number(b, delta)?);
    let count = if let (Some(first), Some(last), Some(step)) = (&first, &last, &step) {
        let step = b.extents().pin(step)?;
        ensure!(step != 0, Invalid, "its step is 0");
        let count = ((last - first) * step.signum()).div_ceil(step.saturating_abs());
        b.extents().max(&count, &Dim::ZERO)
    } else {
        let steps = (of(limit) - start).cast(DType::F64) / of(delta).cast(DType::F64);
        let count = compute(b, steps.then(Ceil).cast(DType::I64).max(0.0))?;
        b.data_extent(count)?
    };
    let mut values = of(iota(b, count, 0, 1)?).cast(b.dtype(start));
    if step != Some(Dim::ONE) {
        values = values * delta;
    }
    compute(b, values.plus((first != Some(Dim::ZERO)).then_some(start)).cast(dtype))
}

fn one_hot(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [indices, depth, values] = call.inputs()?;
    let depth = b.cast(depth, DType::I64)?;
    let depth = single(b.integers(depth)?)?;
    let rank = b.rank(indices) + 1;
    let axis = axis_in(call.get_or("axis", -1)?, rank)?;
    let indices = b.cast(indices, DType::I64)?;
    let indices = insert_axis(b, indices, axis)?;
    let wrapped = of(indices).below(0.0).select(of(indices) + &depth, indices);
    let is_hot = wrapped.equals(iota(b, depth, axis, rank)?);
    let (off, on) = (pick(b, values, 0, 0)?, pick(b, values, 0, 1)?);
    compute(b, is_hot.select(on, off))
}

fn cast(b: &mut Tracer, call: &Call) -> Result<Value> {
    b.stated_cast(call.input(0)?, dtype_of(call.require("to")?)?)
}

fn cast_like(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, like] = call.inputs()?;
    let is_narrow = super::quantization::holds_nibbles(b, like);
    ensure!(!is_narrow, Unsupported, "casting to 4-bit integers is not supported");
    b.stated_cast(x, b.dtype(like))
}

fn bit_cast(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (x, dtype) = (call.input(0)?, dtype_of(call.require("to")?)?);
    let is_byte = |dtype: DType| dtype.size() == 1;
    if [dtype, b.dtype(x)].contains(&DType::Bool) && is_byte(dtype) && is_byte(b.dtype(x)) {
        return b.cast(x, dtype);
    }
    b.add(Op::Map(Bitcast, dtype), &[x])
}

fn dropout(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    if let Some(is_training) = call.optional(2)
        && known_integer(b, is_training)? != 0
    {
        let ratio = call.optional(1).map(|ratio| known_floats(b, ratio)).transpose()?;
        ensure!(ratio == Some(vec![0.0]), Unsupported, "training mode is not supported");
    }
    let mask_type = if call.opset() < 10 { b.dtype(x) } else { DType::Bool };
    Ok(vec![x, filled(b, mask_type, 1.0, &b.shape(x))?])
}
