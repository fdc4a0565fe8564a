//! Gives matmuls and convs the operands that the target's microkernels take.
//!
//! An integer GEMM ends with signed weights whose zero point is 0, and activations of the
//! microkernel's type whose zero point is an i32. What no microkernel takes is left to the
//! interpreter.

use std::collections::HashMap;

use graphc_ir::{
    Builder, DType, Dim, Function, Graph, Op, Reduction, Result, RowQuantization, Sizes, Value,
    interpret,
};
use graphc_plan::machine::Microkernel;

use super::operands::GemmOperands;
use super::quantized::with_whole_groups;
use crate::{GemmSelector, Settings, matching};

/// So many products of 8-bit differences still add up exactly in f32.
const MOST_EXACT_TAPS: usize = (1 << 24) / (255 * 255);

pub(super) struct GemmLegaliser<'a> {
    graph: &'a Graph,
    formats: GemmSelector<'a>,
    /// Activations that several GEMMs share are converted once.
    converted: HashMap<(Value, DType), Value>,
    /// For the i32 accumulators of each depthwise conv, the f32 that they are a cast of.
    float_results: HashMap<Value, Value>,
}

impl<'a> GemmLegaliser<'a> {
    pub(super) fn new(graph: &'a Graph, settings: &'a Settings) -> Self {
        Self {
            graph,
            formats: GemmSelector::new(graph, settings),
            converted: HashMap::new(),
            float_results: HashMap::new(),
        }
    }

    pub(super) fn legalise(
        &mut self,
        b: &mut Builder,
        old: Value,
        operands: &[Value],
    ) -> Result<Value> {
        let mut gemm =
            GemmOperands { op: self.graph[old].op.clone(), x: operands[0], w: operands[1] };
        let is_byte = |x: Value| matching::is_byte(b.dtype(x));
        let dtype = self.graph[old].ty.dtype;
        let microkernel = self.formats.select(old)?.map(|format| format.microkernel());
        if let (&Op::QuantizedMatMul(op), Some(microkernel)) = (&gemm.op, microkernel) {
            return with_whole_groups(b, op, operands, microkernel.k_multiple());
        }
        if let (DType::F32, Some(microkernel)) = (dtype, microkernel) {
            return float(b, gemm, microkernel);
        }
        let zero = |i: usize| operands.get(i + 2).copied();
        // Borders are filled with the zero point, which must then fit the activations.
        let can_pad = !gemm.has_borders() || zero(0).is_none_or(|zero| fits(b, zero, gemm.x));
        let are_bytes = is_byte(gemm.x) && is_byte(gemm.w) && can_pad;
        let cut = gemm.depthwise_taps(b).filter(|_| are_bytes).and_then(|_| exact_cut(b, gemm.w));
        if let Some(cut) = cut.filter(|_| operands.iter().all(|&x| b.dtype(x).size() == 1)) {
            return self.depthwise(b, gemm, [zero(0), zero(1)], cut);
        }
        // The activations of a graph that is already legal may have been widened.
        let are_widened = [gemm.x, gemm.w].map(|x| b.dtype(x)) == [DType::I16, DType::I8]
            && can_pad
            && gemm.depthwise_taps(b).is_none();
        let suits = are_widened || are_bytes && cut.is_none();
        if let Some(microkernel) = microkernel.filter(|_| suits) {
            return self.integer(b, old, microkernel, gemm, [zero(0), zero(1)]);
        }
        if operands.iter().map(|&x| b.dtype(x)).eq([DType::I16; 2])
            && let Some(microkernel) = microkernel
        {
            gemm.pad_k(b, microkernel.packing.interleave)?;
            return gemm.build(b, None);
        }
        gemm.x = centred(b, gemm.x, zero(0), dtype)?;
        gemm.w = centred(b, gemm.w, zero(1), dtype)?;
        gemm.build(b, None)
    }

    /// The f32 that equals `accumulators`, if they were computed as such.
    pub(super) fn as_floats(&self, accumulators: Value) -> Option<Value> {
        self.float_results.get(&accumulators).copied()
    }

    /// An integer depthwise conv gains nothing from dot products, and is exact in f32 for so many taps
    /// along an axis at a time.
    fn depthwise(
        &mut self,
        b: &mut Builder,
        mut gemm: GemmOperands,
        [x_zero, w_zero]: [Option<Value>; 2],
        (axis, most_taps): (usize, usize),
    ) -> Result<Value> {
        gemm.w = centred(b, gemm.w, w_zero, DType::F32)?;
        gemm.repeat_channels(b)?;
        let fill = match x_zero {
            Some(zero) => b.cast(zero, b.dtype(gemm.x))?,
            None => b.scalar(b.dtype(gemm.x), 0.0)?,
        };
        gemm.pad_borders(b, fill)?;
        let mut total = None;
        for mut part in gemm.cut(b, axis, most_taps)? {
            part.x = b.cast(part.x, DType::F32)?;
            let floats = less_zero_point(b, &part, x_zero)?;
            let accumulators = b.cast(floats, DType::I32)?;
            self.float_results.insert(accumulators, floats);
            total = Some(match total {
                Some(total) => b.map(Function::Add, &[total, accumulators])?,
                None => accumulators,
            });
        }
        Ok(total.expect("a kernel has a part"))
    }

    fn integer(
        &mut self,
        b: &mut Builder,
        old: Value,
        microkernel: Microkernel,
        mut gemm: GemmOperands,
        [x_zero, w_zero]: [Option<Value>; 2],
    ) -> Result<Value> {
        let offset = |from: DType, to: DType| match (from, to) {
            (DType::I8, DType::U8) => 128.0,
            (DType::U8, DType::I8) => -128.0,
            _ => 0.0,
        };
        let w_zero = shifted_zero(b, w_zero, offset(b.dtype(gemm.w), DType::I8))?;
        if b.dtype(gemm.w) == DType::U8 {
            gemm.w = with_sign_flipped(b, gemm.w)?;
        }
        let x_zero = shifted_zero(b, x_zero, offset(b.dtype(gemm.x), microkernel.activations))?;
        let old_x = self.graph[old].operands[0];
        let feeds_only_gemms = !self.graph.is_output(old_x)
            && self
                .graph
                .users(old_x)
                .all(|user| matches!(self.graph[user].op, Op::MatMul | Op::Conv { .. }));
        gemm.x = self.convert(b, gemm.x, microkernel.activations, |b, x| {
            match microkernel.activations {
                DType::I16 => b.cast(x, DType::I16),
                dtype if feeds_only_gemms => quantized_as(b, x, dtype),
                _ => with_sign_flipped(b, x),
            }
        })?;

        let mut ones = w_zero.map(|_| gemm.with_ones(b)).transpose()?;
        if ones.is_some() || !gemm.widen_kernel(b, microkernel.packing.interleave)? {
            gemm.pad_k(b, microkernel.packing.interleave)?;
        }
        let fill = match x_zero {
            Some(zero) => b.cast(zero, microkernel.activations)?,
            None => b.scalar(microkernel.activations, 0.0)?,
        };
        gemm.pad_borders(b, fill)?;
        let (Some(w_zero), Some(ones)) = (w_zero, &mut ones) else {
            return gemm.build(b, x_zero);
        };

        // Σ x·(w − z) = Σ x·w − (Σ x)·z, and Σ x is a GEMM with ones.
        ones.pad_k(b, microkernel.packing.interleave)?;
        let row_sums =
            GemmOperands { op: gemm.op.clone(), x: gemm.x, w: ones.w }.build(b, x_zero)?;
        let accumulators = gemm.build(b, x_zero)?;
        let (row_sums, w_zero) = gemm.per_output(b, row_sums, w_zero)?;
        let correction = b.map(Function::Mul, &[row_sums, w_zero])?;
        b.map(Function::Sub, &[accumulators, correction])
    }

    fn convert(
        &mut self,
        b: &mut Builder,
        x: Value,
        dtype: DType,
        convert: impl FnOnce(&mut Builder, Value) -> Result<Value>,
    ) -> Result<Value> {
        if b.dtype(x) == dtype {
            return Ok(x);
        }
        if let Some(&converted) = self.converted.get(&(x, dtype)) {
            return Ok(converted);
        }
        let converted = convert(b, x)?;
        self.converted.insert((x, dtype), converted);
        Ok(converted)
    }
}

/// The longest axis of the kernel `w`, and how many of its taps f32 adds up exactly, if any.
fn exact_cut(b: &Builder, w: Value) -> Option<(usize, usize)> {
    let shape = b.shape(w).iter().map(Dim::as_usize).collect::<Option<Vec<_>>>()?;
    let axis = (1..shape.len() - 1).max_by_key(|&axis| shape[axis])?;
    let others = shape[1..].iter().product::<usize>().checked_div(shape[axis])?;
    Some((axis, MOST_EXACT_TAPS.checked_div(others)?)).filter(|&(_, most)| most > 0)
}

/// An f32 depthwise conv of activations less their zero point: Σ (x − z)·w = Σ x·w + (0 − z)·Σ w.
fn less_zero_point(b: &mut Builder, gemm: &GemmOperands, zero: Option<Value>) -> Result<Value> {
    let floats = gemm.build(b, None)?;
    if zero.is_none() {
        return Ok(floats);
    }
    let shape = b.shape(gemm.w);
    let taps = b.reshape(gemm.w, &[shape[0].clone(), shape[1..].iter().product()])?;
    let totals = b.reduce(Reduction::Sum, taps, &[1])?;
    let totals = b.reshape(totals, &shape[..1])?;
    let origin = b.scalar(DType::F32, 0.0)?;
    let offset = centred(b, origin, zero, DType::F32)?;
    let correction = b.map(Function::Mul, &[totals, offset])?;
    b.map(Function::Add, &[floats, correction])
}

fn float(b: &mut Builder, mut gemm: GemmOperands, microkernel: Microkernel) -> Result<Value> {
    if gemm.depthwise_taps(b).is_some() {
        gemm.repeat_channels(b)?;
    }
    // Narrow weights are chosen only where they need no padding.
    if microkernel.activations == DType::BF16 {
        gemm.pad_k(b, microkernel.packing.interleave)?;
    }
    let zero = b.scalar(b.dtype(gemm.x), 0.0)?;
    gemm.pad_borders(b, zero)?;
    gemm.build(b, None)
}

/// Whether the type of `x` is sure to hold `zero`.
fn fits(b: &Builder, zero: Value, x: Value) -> bool {
    let known = matching::number(b.graph(), zero).zip(b.dtype(x).range());
    b.dtype(zero) == b.dtype(x)
        || known.is_some_and(|(zero, (least, most))| (least..=most).contains(&(zero as i128)))
}

/// An operand less its zero point, as `dtype`.
fn centred(b: &mut Builder, x: Value, zero: Option<Value>, dtype: DType) -> Result<Value> {
    let x = b.cast(x, dtype)?;
    let Some(zero) = zero else { return Ok(x) };
    let zero = b.cast(zero, dtype)?;
    b.map(Function::Sub, &[x, zero])
}

/// A zero point plus `offset`, as i32, unless that is known to be 0.
fn shifted_zero(b: &mut Builder, zero: Option<Value>, offset: f64) -> Result<Option<Value>> {
    let zero = match zero {
        Some(zero) => b.cast(zero, DType::I32)?,
        None => b.scalar(DType::I32, 0.0)?,
    };
    let zero = if offset == 0.0 { zero } else { b.map_with(Function::Add, zero, offset)? };
    if !b.graph()[zero].is_constant {
        return Ok(Some(zero));
    }
    let tensor = interpret::run_from(b.graph(), HashMap::new(), &[zero], &Sizes::new())?.remove(0);
    tensor.bytes().iter().any(|&byte| byte != 0).then(|| b.constant(tensor)).transpose()
}

/// Flips the sign of `x` for free, by having whatever quantised it aim at `dtype`.
fn quantized_as(b: &mut Builder, x: Value, dtype: DType) -> Result<Value> {
    let (op, operands) = (b.graph()[x].op.clone(), b.graph()[x].operands.clone());
    match op {
        Op::QuantizeRows(old, _) => {
            let offset = if dtype == DType::U8 { 128 } else { -128 };
            let new = RowQuantization { shift: old.shift + offset, nan: old.nan + offset, ..old };
            b.add(Op::QuantizeRows(new, dtype), &operands).or_else(|_| with_sign_flipped(b, x))
        }
        Op::Map(Function::Quantize, _) => {
            let zero = with_sign_flipped(b, operands[2])?;
            b.map(Function::Quantize, &[operands[0], operands[1], zero])
        }
        _ => with_sign_flipped(b, x),
    }
}

/// `x` as the other 8-bit type: 128 more if it was signed, and 128 less if not.
fn with_sign_flipped(b: &mut Builder, x: Value) -> Result<Value> {
    let (top_bit, flipped) =
        if b.dtype(x) == DType::I8 { (-128.0, DType::U8) } else { (128.0, DType::I8) };
    let x = b.map_with(Function::Xor, x, top_bit)?;
    b.add(Op::Map(Function::Bitcast, flipped), &[x])
}
