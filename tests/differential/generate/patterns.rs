//! The moves that add a composite, as one op or spelled out as exporters do.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use graphc_ir::Function::*;
use graphc_ir::{
    Attention, Causal, DType, Dim, Norm, NormPart, Op, Reduction, Result, RowFunction,
    RowQuantization, Span, Value,
};
use strum::VariantArray;

use super::Generator;

const F32: DType = DType::F32;

impl Generator {
    fn rows(&mut self) -> Result<Value> {
        let x = self.subject(Some(F32), 1..5)?;
        if !self.one_in(3) {
            return Ok(x);
        }
        let residual = self.beside(x, F32)?;
        self.map(Add, &[x, residual])
    }

    /// The axis that a pattern works along: the last, unless it slips.
    fn row_axis(&mut self, x: Value) -> usize {
        let rank = self.b.rank(x);
        if self.slips() { self.rng.usize(..rank) } else { rank - 1 }
    }

    fn reduce(&mut self, reduction: Reduction, x: Value) -> Result<Value> {
        let axis = self.row_axis(x);
        let reduced = self.b.reduce(reduction, x, &[axis])?;
        self.inner(reduced)
    }

    fn mean(&mut self, x: Value) -> Result<Value> {
        let axis = self.row_axis(x);
        let mean = self.b.mean(x, &[axis])?;
        self.inner(mean)
    }

    pub(super) fn composite(&mut self) -> Result<Value> {
        let x = self.rows()?;
        let (centered, epsilon) = (self.rng.bool(), self.pick(&[1e-5_f32, 0.1]).into());
        let (dtype, shift) = self.pick(&[(DType::I8, 0), (DType::U8, 128)]);
        let (levels, least_peak) = (127.0.into(), self.pick(&[0.0_f32, 0.5]).into());
        let (low, nan) = (self.pick(&[-127, -128, -100]), self.pick(&[0, shift]));
        let rows = RowQuantization { levels, least_peak, low, high: 127, shift, nan };
        let norm = |part| Op::Norm(Norm { centered, epsilon, part });
        let mut ops = match self.rng.u8(..5) {
            0 => {
                let unary = RowFunction::VARIANTS.iter().copied().filter(|it| it.arity() == 1);
                vec![Op::Row(self.pick(&unary.collect::<Vec<_>>()))]
            }
            1 => vec![Op::QuantizeRows(rows, dtype), Op::RowScale(rows)],
            2 => [NormPart::Rows, NormPart::Mean, NormPart::InverseDeviation].map(norm).to_vec(),
            _ => vec![norm(NormPart::Rows)],
        };
        self.rng.shuffle(&mut ops);
        let mut y = x;
        for op in ops.drain(self.rng.usize(..ops.len())..) {
            y = self.b.add(op, &[x])?;
            self.pool.push(y);
        }
        self.epilogue(y)
    }

    pub(super) fn spelled_norm(&mut self) -> Result<Value> {
        let mut x = self.rows()?;
        if self.rng.bool() {
            let mean = self.mean(x)?;
            x = self.map(Sub, &[x, mean])?;
        }
        let squares =
            if self.rng.bool() { self.map(Mul, &[x, x])? } else { self.map_with(Pow, x, 2.0)? };
        let variance = self.mean(squares)?;
        let variance = self.map_with(Add, variance, 1e-3)?;
        let deviation = self.map(Sqrt, &[variance])?;
        let y = if self.rng.bool() {
            self.map(Div, &[x, deviation])?
        } else {
            let one = self.b.scalar(F32, 1.0)?;
            let inverse = self.map(Div, &[one, deviation])?;
            self.map(Mul, &[x, inverse])?
        };
        self.epilogue(y)
    }

    fn spelled_softmax(&mut self, x: Value) -> Result<Value> {
        let max = self.reduce(Reduction::Max, x)?;
        let shifted = if self.slips() { x } else { self.map(Sub, &[x, max])? };
        let weights = self.map(Exp, &[shifted])?;
        let total = self.reduce(Reduction::Sum, weights)?;
        self.map(Div, &[weights, total])
    }

    pub(super) fn spelled_activation(&mut self) -> Result<Value> {
        let x = self.rows()?;
        let curve = match self.rng.u8(..4) {
            0 => return self.spelled_softmax(x),
            1 => {
                let (gate, other) = (self.map(Sigmoid, &[x])?, self.beside(x, F32)?);
                let silu = self.map(Mul, &[x, gate])?;
                return if self.rng.bool() { Ok(silu) } else { self.map(Mul, &[silu, other]) };
            }
            2 => {
                let scaled = self.map_with(Div, x, SQRT_2)?;
                self.map(Erf, &[scaled])?
            }
            _ => {
                let cube = self.map_with(Pow, x, 3.0)?;
                let cube = self.map_with(Mul, cube, 0.044715)?;
                let sum = self.map(Add, &[x, cube])?;
                let scaled = self.map_with(Mul, sum, FRAC_2_PI.sqrt())?;
                self.map(Tanh, &[scaled])?
            }
        };
        let mut factors = [x, self.map_with(Add, curve, 1.0)?, self.b.scalar(F32, 0.5)?];
        self.rng.shuffle(&mut factors);
        let first = self.map(Mul, &factors[..2])?;
        self.map(Mul, &[first, factors[2]])
    }

    pub(super) fn spelled_row_quantization(&mut self) -> Result<Value> {
        let x = self.rows()?;
        let magnitude = self.map(Abs, &[x])?;
        let mut max = self.reduce(Reduction::Max, magnitude)?;
        if self.rng.bool() {
            max = self.map_with(Max, max, 1e-5)?;
        }
        let scale = self.map_with(Div, max, 127.0)?;
        let q = self.map(Div, &[x, scale])?;
        let mut q = self.map(Round, &[q])?;
        if self.rng.bool() {
            q = self.map_with(Max, q, -127.0)?;
            q = self.map_with(Min, q, 127.0)?;
        }
        let q = self.b.cast(q, DType::I8)?;
        let shape = [self.b.shape(x).remove(self.b.rank(x) - 1), self.extent()];
        let w = self.weight(DType::I8, &shape)?;
        let y = self.b.add(Op::MatMul, &[q, w])?;
        let y = self.b.cast(y, F32)?;
        let y = self.map(Mul, &[y, scale])?;
        self.epilogue(y)
    }

    pub(super) fn rotary(&mut self) -> Result<Value> {
        let half = self.fixed_extent();
        let mut shape = self.shape(2);
        let mut angles = self.part_of(&shape);
        angles.resize(2, Dim::ONE);
        [&mut shape, &mut angles].into_iter().for_each(|shape| shape.push((2 * half).into()));
        let (x, cos, sin) =
            (self.operand(F32, &shape)?, self.weight(F32, &angles)?, self.weight(F32, &angles)?);
        if self.rng.bool() {
            return self.b.add(Op::Row(RowFunction::Rotary), &[x, cos, sin]);
        }
        let first = self.b.slice_axis(x, 2, Span::new(0, half))?;
        let second = self.b.slice_axis(x, 2, Span::new(half, half))?;
        let mut halves = [self.map(Neg, &[second])?, first];
        if self.slips() {
            halves.reverse();
        }
        let turned = self.b.concat(&halves, 2)?;
        let terms = [self.map(Mul, &[x, cos])?, self.map(Mul, &[turned, sin])?];
        self.map(Add, &terms)
    }

    /// Which scores are live: at random, or a band, and often none in some row.
    fn live_scores(&mut self, scores: &[Dim]) -> Result<Value> {
        if self.rng.bool() {
            let mut shape = self.part_of(scores);
            shape.resize(4, Dim::ONE);
            return self.operand(DType::Bool, &shape);
        }
        let [queries, keys] = [2, 3].map(|axis| self.b.add(Op::Iota(scores[axis].clone()), &[]));
        let queries =
            self.b.reshape(queries?, &[Dim::ONE, Dim::ONE, scores[2].clone(), Dim::ONE])?;
        let edge = self.b.map_with(Add, queries, self.rng.i8(-2..40).into())?;
        let sides = if self.rng.bool() { [keys?, edge] } else { [edge, keys?] };
        self.b.map(LessEqual, &sides)
    }

    fn mask(&mut self, scores: &[Dim]) -> Result<Value> {
        let (live, dead) =
            (self.live_scores(scores)?, self.pick(&[f32::MIN, f32::MIN, f32::NEG_INFINITY, -1e4]));
        let open =
            if self.one_in(4) { self.beside(live, F32)? } else { self.b.scalar(F32, 0.0)? };
        let dead = self.b.scalar(F32, dead.into())?;
        self.map(Select, &[live, open, dead])
    }

    pub(super) fn attention(&mut self) -> Result<Value> {
        let (batch, groups, each) =
            (self.short_extent(), self.rng.usize(1..3), self.pick(&[1, 1, 2, 3]));
        let queries = if self.one_in(3) { Dim::ONE } else { self.extent() };
        let (keys, head_size, width) = (self.extent(), self.extent(), self.extent());
        let scores = [batch.clone(), (groups * each).into(), queries, keys.clone()];
        self.check_size(&scores)?;
        let q = self.operand(F32, &[&scores[..3], std::slice::from_ref(&head_size)].concat())?;
        let k = self.operand(F32, &[batch.clone(), groups.into(), keys.clone(), head_size])?;
        let v = self.operand(F32, &[batch, groups.into(), keys, width])?;
        let (scale, zero_nan) = (self.pick(&[0.125_f32, 0.3, 1.0, 2.0, -0.5]), self.rng.bool());
        if self.rng.bool() {
            let mut operands = vec![q, k, v];
            if !self.one_in(4) {
                operands.push(self.mask(&scores)?);
            }
            let causal = self.one_in(2).then(|| Causal {
                offset: match self.one_in(3) {
                    true => Dim::from(self.rng.i64(-2..4)),
                    false => &scores[3] - &scores[2],
                },
                window: self.one_in(2).then(|| self.rng.usize(0..20)),
                fill: self.pick(&[f32::MIN, f32::NEG_INFINITY]).into(),
            });
            let attention =
                Attention { scale: scale.into(), mask_replaces: self.rng.bool(), zero_nan, causal };
            return self.b.add(Op::Attention(attention), &operands);
        }
        let (k, v) = (self.repeat_heads(k, each)?, self.repeat_heads(v, each)?);
        let (k, scales_first) = (self.b.transpose(k, &[0, 1, 3, 2])?, self.rng.bool());
        let q = if scales_first { self.map_with(Mul, q, scale.into())? } else { q };
        let mut x = self.b.matmul(q, k)?;
        x = if scales_first { self.inner(x)? } else { self.map_with(Mul, x, scale.into())? };
        for _ in 0..self.rng.u8(..3) {
            x = if self.rng.bool() {
                let mask = self.mask(&scores)?;
                self.map(Add, &[x, mask])?
            } else {
                let dead = self.pick(&[f32::MIN, f32::NEG_INFINITY, 0.0]);
                let operands = [self.live_scores(&scores)?, x, self.b.scalar(F32, dead.into())?];
                self.map(Select, &operands)?
            };
        }
        x = if self.rng.bool() {
            self.spelled_softmax(x)?
        } else {
            self.b.add(Op::Row(RowFunction::Softmax), &[x])?
        };
        if zero_nan {
            let fill = if self.slips() { 1.0 } else { 0.0 };
            let operands = [self.map(IsNan, &[x])?, self.b.scalar(F32, fill)?, x];
            x = self.map(Select, &operands)?;
        }
        self.b.matmul(x, v)
    }

    fn repeat_heads(&mut self, x: Value, each: usize) -> Result<Value> {
        let mut shape = self.b.shape(x);
        let (heads, axis) = (&shape[1] * each, if self.slips() { 1 } else { 2 });
        shape.insert(axis, Dim::ONE);
        let x = self.b.reshape(x, &shape)?;
        shape[axis] = each.into();
        let x = self.b.broadcast(x, &shape)?;
        shape.splice(1..3, [heads]);
        self.b.reshape(x, &shape)
    }
}
