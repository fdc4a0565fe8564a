//! Single elements, written so that every bit survives.

use half::{bf16, f16};

use super::cursor::Cursor;
use crate::{DType, Real, Result, Tensor};

/// One element of a tensor, as its bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Literal {
    pub dtype: DType,
    bits: u64,
}

impl Literal {
    pub fn from_bytes(dtype: DType, bytes: &[u8]) -> Self {
        Self { dtype, bits: bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)) }
    }

    pub fn from_f32(x: f32) -> Self {
        Self { dtype: DType::F32, bits: x.to_bits().into() }
    }

    pub fn bytes(self) -> impl Iterator<Item = u8> + Clone {
        self.bits.to_le_bytes().into_iter().take(self.dtype.size())
    }

    /// A tensor with this in every place.
    pub fn splat(self, shape: &[usize]) -> Result<Tensor> {
        Tensor::build(self.dtype, shape, |bytes| {
            bytes.iter_mut().zip(self.bytes().cycle()).for_each(|(slot, byte)| *slot = byte);
            Ok(())
        })
    }

    /// The value of a float.
    fn float(self) -> f64 {
        match self.dtype {
            DType::F16 => f16::from_bits(self.bits as u16).to_f64(),
            DType::BF16 => bf16::from_bits(self.bits as u16).to_f64(),
            DType::F32 => f32::from_bits(self.bits as u32).into(),
            _ => f64::from_bits(self.bits),
        }
    }

    /// What `nan` stands for: quiet, positive, and without a payload.
    fn nan(dtype: DType) -> Self {
        let bits = match dtype {
            DType::F16 => 0x7e00,
            DType::BF16 => 0x7fc0,
            DType::F32 => 0x7fc0 << 16,
            _ => 0x7ff8 << 48,
        };
        Self { dtype, bits }
    }

    fn sign_bit(self) -> u64 {
        1 << (8 * self.dtype.size() - 1)
    }
}

impl std::fmt::Display for Literal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.dtype.range() {
            Some(_) if self.dtype == DType::Bool => write!(f, "{}", self.bits != 0),
            Some((0, _)) => write!(f, "{}", self.bits),
            Some(_) => {
                write!(f, "{}", (self.bits ^ self.sign_bit()).wrapping_sub(self.sign_bit()) as i64)
            }
            None if *self == Self::nan(self.dtype) => f.write_str("nan"),
            None if self.float().is_nan() => write!(f, "{:#x}", self.bits),
            None if self.dtype == DType::F64 => write!(f, "{:?}", self.float()),
            None => write!(f, "{:?}", self.float() as f32),
        }
    }
}

impl Cursor<'_> {
    pub fn literal(&mut self, dtype: DType) -> Result<Literal> {
        let start = *self;
        let all_ones = u64::MAX >> (64 - 8 * dtype.size());
        let bits = if dtype == DType::Bool {
            Some(self.keyword::<bool>("`true` or `false`")?.into())
        } else if let Some(digits) = self.peek_word().strip_prefix("0x") {
            self.word();
            u64::from_str_radix(digits, 16).ok().filter(|&bits| bits <= all_ones)
        } else if let Some((least, most)) = dtype.range() {
            let integer: i128 = self.integer()?;
            (least..=most).contains(&integer).then_some(integer as u64 & all_ones)
        } else {
            let is_negative = self.eat("-");
            let magnitude = self.magnitude(dtype)?;
            magnitude.map(|x| if is_negative { x.bits | x.sign_bit() } else { x.bits })
        };
        let bits = bits.ok_or_else(|| start.error(format_args!("this is no value of {dtype}")))?;
        Ok(Literal { dtype, bits })
    }

    /// A float without its sign, unless it overflows.
    fn magnitude(&mut self, dtype: DType) -> Result<Option<Literal>> {
        let is_infinite = self.peek_word() == "inf";
        if self.eat_word("nan") {
            return Ok(Some(Literal::nan(dtype)));
        }
        let literal = match dtype {
            DType::F32 => Literal::from_f32(self.keyword("a number")?),
            _ => {
                let rounded = Tensor::from_floats(dtype, &[], [self.keyword("a number")?])?;
                Literal::from_bytes(dtype, rounded.bytes())
            }
        };
        Ok((is_infinite || literal.float().is_finite()).then_some(literal))
    }

    pub fn real(&mut self) -> Result<Real> {
        Ok(f32::from_bits(self.literal(DType::F32)?.bits as u32).into())
    }

    pub fn double(&mut self) -> Result<f64> {
        Ok(self.literal(DType::F64)?.float())
    }
}
