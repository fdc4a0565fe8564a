//! Random numbers, as a hash of the seed, the run, the node, the trip and the element's position.

use std::f64::consts::TAU;

use graphc_frontend::emit::iota;
use graphc_frontend::formula::{Formula, compute, of};
use graphc_frontend::{Model, Tracer};
use graphc_ir::Function::{Cos, Log, Sqrt, Xor};
use graphc_ir::{DType, Dim, Result, Shape, Tensor, Value, ensure};

use crate::call::Call;
use crate::operator::{Operator, one};

const SEEDS: &str = "Each run draws anew. Sessions repeat their draws only with a `seed`: the node's, or else the option.";

pub const OPERATORS: &[Operator] = &[
    one("RandomNormal", 0, "dtype mean scale seed shape", normal).note(SEEDS),
    one("RandomNormalLike", 1, "dtype mean scale seed", normal).note(SEEDS),
    one("RandomUniform", 0, "dtype high low seed shape", uniform).note(SEEDS),
    one("RandomUniformLike", 1, "dtype high low seed", uniform).note(SEEDS),
];

/// The bits of a float that is drawn from 0 to 1.
const BITS: usize = 24;

fn result_type(b: &Tracer, call: &Call) -> Result<(DType, Shape)> {
    let (usual, shape) = match call.optional(0) {
        Some(like) => (b.dtype(like), b.shape(like)),
        None => {
            (DType::F32, call.require::<Vec<usize>>("shape")?.into_iter().map(Dim::from).collect())
        }
    };
    let dtype = call.dtype("dtype")?.unwrap_or(usual);
    ensure!(dtype.is_float(), Invalid, "it can't draw {dtype}");
    Ok((dtype, shape))
}

fn word(b: &mut Tracer, bits: u64) -> Result<Value> {
    b.constant(Tensor::from_slice(&[], &[bits])?)
}

/// Output `index` of the SplitMix64 generator that starts from `state`.
fn split_mix(b: &mut Tracer, state: Value, index: Value) -> Result<Value> {
    let stepped = of(index).cast(DType::U64) * word(b, 0x9e37_79b9_7f4a_7c15)? + state;
    let mut bits = compute(b, stepped)?;
    for (shift, factor) in [(30_usize, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)]
    {
        let mixed = (of(bits) >> shift).with(Xor, bits) * word(b, factor)?;
        bits = compute(b, mixed)?;
    }
    Ok(bits)
}

/// Two independent numbers for each element, from 0 to below 1.
fn draw(b: &mut Tracer, call: &Call, shape: &[Dim]) -> Result<[Formula; 2]> {
    let mut bits = match call.get::<f64>("seed")? {
        Some(seed) => word(b, seed.to_bits())?,
        None => b.extent(&b.draw_symbol(Model::SEED), DType::U64)?,
    };
    for index in [b.draw_symbol(Model::RUN), b.next_draw().into()] {
        let index = b.extent(&index, DType::I64)?;
        bits = split_mix(b, bits, index)?;
    }
    for trip in b.trip_indices() {
        bits = split_mix(b, bits, trip)?;
    }
    let positions = iota(b, shape.iter().product::<Dim>(), 0, 1)?;
    let positions = b.reshape(positions, shape)?;
    let bits = split_mix(b, bits, positions)?;
    let unit = |shift: usize| {
        ((of(bits) >> shift) & ((1_usize << BITS) - 1)).cast(DType::F32) / (1_usize << BITS)
    };
    Ok([unit(0), unit(32)])
}

fn uniform(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (dtype, shape) = result_type(b, call)?;
    let (low, high) = (call.get_or("low", 0.0)?, call.get_or("high", 1.0)?);
    let [unit, _] = draw(b, call, &shape)?;
    compute(b, (unit * (high - low) + low).cast(dtype))
}

/// By the Box-Muller transform.
fn normal(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (dtype, shape) = result_type(b, call)?;
    let (mean, scale) = (call.get_or("mean", 0.0)?, call.get_or("scale", 1.0)?);
    let [first, second] = draw(b, call, &shape)?;
    let radius = ((of(1.0) - first).then(Log) * -2.0).then(Sqrt);
    compute(b, (radius * (second * TAU).then(Cos) * scale + mean).cast(dtype))
}
