//! A matmul by quantised weights: its attributes, its type and its definition.

use crate::Function::{Div, Mul, Sub};
use crate::infer::broadcasts_to;
use crate::{Builder, DType, Dim, Op, Result, RowQuantization, Span, Type, Value, bail, ensure};

/// The attributes of [`Op::QuantizedMatMul`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QuantizedMatMul {
    /// 2, 4 or 8. Only so many low bits of each code count, and the highest of them is the sign of
    /// an `i8` code.
    pub bits: usize,
    /// How many codes along K share a scale and a zero point. The last group may be shorter.
    pub group: usize,
    /// Whether each [block](Self::BLOCK) of activations is first rounded to int8, with a scale of
    /// its own. Groups are then whole blocks, and zero points are integers.
    pub int8_activations: bool,
}

impl QuantizedMatMul {
    /// How many int8 activations along K share a scale.
    pub const BLOCK: usize = 32;

    /// The most codes in a group.
    pub const LARGEST_GROUP: usize = 1 << 30;

    /// The same with int8 activations, or why weights of `k` rows and such zero points take none.
    pub fn with_int8_activations(self, k: &Dim, zeros: DType) -> Result<Self, &'static str> {
        let is_one_group = k.as_usize().is_some_and(|k| k <= self.group);
        let group = self.group.next_multiple_of(Self::BLOCK);
        if zeros.is_float() {
            Err("the zero points are floats")
        } else if group != self.group && !is_one_group {
            Err("the groups are no multiple of 32 weights")
        } else {
            Ok(Self { group, int8_activations: true, ..self })
        }
    }

    pub(crate) fn infer(self, [x, codes, scales, zeros]: [&Type; 4]) -> Result<Type> {
        let Self { bits, group, int8_activations } = self;
        let ([rows @ .., _, k], [codes_k, n]) = (&x.shape[..], &codes.shape[..]) else {
            bail!(Invalid, "it takes matrices, and only the first may be batched")
        };
        ensure!(k == codes_k, Invalid, "the inner extents {k} and {codes_k} differ");
        ensure!(matches!(bits, 2 | 4 | 8), Invalid, "codes have 2, 4 or 8 bits, and not {bits}");
        let is_sane = (1..=Self::LARGEST_GROUP).contains(&group);
        ensure!(is_sane, Invalid, "a group has from 1 to 2^30 codes");
        let are_fit = [x.dtype, scales.dtype] == [DType::F32; 2]
            && matches!(codes.dtype, DType::U8 | DType::I8);
        ensure!(are_fit, Invalid, "it takes f32 activations and scales, and u8 or i8 codes");
        let are_fit =
            zeros.dtype == codes.dtype || [codes.dtype, zeros.dtype] == [DType::U8, DType::F32];
        ensure!(are_fit, Invalid, "zero points have the codes' type, or are f32 beside u8 codes");
        let per_group = [k.div_ceil(group as i64), n.clone()];
        ensure!(
            broadcasts_to(scales, &per_group) && broadcasts_to(zeros, &per_group),
            Invalid,
            "scales and zero points must broadcast to [{}, {n}]",
            per_group[0]
        );
        ensure!(
            !int8_activations || (group % Self::BLOCK == 0 && !zeros.dtype.is_float()),
            Invalid,
            "int8 activations need integer zero points, and groups that are a multiple of 32"
        );
        Ok(Type::new(DType::F32, x.shape[..=rows.len()].iter().chain([n])))
    }

    pub(crate) fn define(self, b: &mut Builder, operands: &[Value]) -> Result<Value> {
        let &[x, codes, scales, zeros] = operands else { bail!(Internal, "it has four operands") };
        let rows = b.add(Op::Iota(b.shape(codes).remove(0)), &[])?;
        let group_of = b.map_with(Div, rows, self.group as f64)?;
        let mut per_row = |parameter: Value| {
            let floats = b.cast(parameter, DType::F32)?;
            match b.shape(floats).first() {
                Some(groups) if *groups != 1 => b.add(Op::Gather { axis: 0 }, &[floats, group_of]),
                _ => Ok(floats),
            }
        };
        let (scales, zeros) = (per_row(scales)?, per_row(zeros)?);
        let levels = b.low_bits(codes, self.bits)?;
        let levels = b.cast(levels, DType::F32)?;
        let centred = b.map(Sub, &[levels, zeros])?;
        let weights = b.map(Mul, &[centred, scales])?;
        let x = if self.int8_activations { rounded_in_blocks(b, x)? } else { x };
        b.add(Op::MatMul, &[x, weights])
    }
}

/// `x`, with each block of its rows quantised to int8 and dequantised again.
fn rounded_in_blocks(b: &mut Builder, x: Value) -> Result<Value> {
    let (shape, block) = (b.shape(x), QuantizedMatMul::BLOCK);
    let (last, k) = (shape.len() - 1, &shape[shape.len() - 1]);
    let blocks = k.div_ceil(block as i64);
    let mut widths = vec![(Dim::ZERO, Dim::ZERO); shape.len()];
    widths[last].1 = &blocks * block - k;
    let zero = b.scalar(DType::F32, 0.0)?;
    let padded = b.pad(x, widths, zero)?;
    let split = b.reshape(padded, &[&shape[..last], &[blocks, block.into()]].concat())?;
    let scales = b.add(Op::RowScale(RowQuantization::INT8), &[split])?;
    let levels = b.add(Op::QuantizeRows(RowQuantization::INT8, DType::I8), &[split])?;
    let levels = b.cast(levels, DType::F32)?;
    let rounded = b.map(Mul, &[levels, scales])?;
    let rounded = b.reshape(rounded, &b.shape(padded))?;
    b.slice_axis(rounded, last, Span::whole(k))
}
