//! Elements as exact numbers.

use graphc_ir::DType;
use half::{bf16, f16};

/// An element of any type.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Sample {
    Int(i128),
    Float(f64),
}

pub use Sample::{Float, Int};

/// A float type's significant bits, least normal exponent and greatest value.
fn format(dtype: DType) -> (i32, i32, f64) {
    match dtype {
        DType::F16 => (11, -14, f16::MAX.into()),
        DType::BF16 => (8, -126, bf16::MAX.into()),
        DType::F32 => (24, -126, f32::MAX.into()),
        _ => (53, -1022, f64::MAX),
    }
}

/// The distance between floats of this type around `x`.
pub fn ulp(dtype: DType, x: f64) -> f64 {
    let (precision, least, _) = format(dtype);
    libm::ldexp(1.0, libm::ilogb(x).clamp(least, 1023) + 1 - precision)
}

/// Whether `actual` is `expected`, NaN if that is, or within `tolerance` of a finite one.
pub fn is_close(actual: f64, expected: f64, tolerance: f64) -> bool {
    actual == expected
        || (actual.is_nan() && expected.is_nan())
        || (expected.is_finite() && (actual - expected).abs() <= tolerance)
}

impl Sample {
    pub fn float(self) -> f64 {
        match self {
            Int(x) => x as f64,
            Float(x) => x,
        }
    }

    pub fn int(self) -> i128 {
        match self {
            Int(x) => x,
            Float(x) => x as i128,
        }
    }

    pub fn is_nan(self) -> bool {
        self.float().is_nan()
    }

    /// Equal, or both NaN.
    pub fn is(self, other: Self) -> bool {
        self == other || (self.is_nan() && other.is_nan())
    }

    /// `Cast`.
    pub fn to(self, dtype: DType) -> Self {
        match (self, dtype.range()) {
            _ if dtype == DType::Bool => Int((self.float() != 0.0).into()),
            (Int(x), Some((low, high))) => {
                Int(x.wrapping_sub(low).rem_euclid(high - low + 1) + low)
            }
            (Float(x), Some((low, high))) => Int((x as i128).clamp(low, high)),
            (Float(x), None) if !x.is_finite() => self,
            (Float(x), None) => {
                let rounded = (x / ulp(dtype, x)).round_ties_even() * ulp(dtype, x);
                Float(if rounded.abs() > format(dtype).2 { x * f64::INFINITY } else { rounded })
            }
            (Int(x), None) => {
                let length = 128 - x.unsigned_abs().leading_zeros() as i32;
                let step = 1i128 << (length - format(dtype).0).max(0);
                let (steps, twice_rest) = (x.div_euclid(step), 2 * x.rem_euclid(step));
                let up = twice_rest > step || (twice_rest == step && steps % 2 != 0);
                Float(((steps + i128::from(up)) * step) as f64).to(dtype)
            }
        }
    }

    /// `Quantize`.
    pub fn quantized(self, scale: f32, zero: i128, dtype: DType) -> Self {
        let steps = (self.float() as f32 / scale).round_ties_even() as i64;
        let (low, high) = dtype.range().unwrap();
        Int((i128::from(steps) + zero).clamp(low, high))
    }

    pub fn from_bits(dtype: DType, bits: u64) -> Self {
        match dtype {
            DType::F16 => Float(f16::from_bits(bits as u16).into()),
            DType::BF16 => Float(bf16::from_bits(bits as u16).into()),
            DType::F32 => Float(f32::from_bits(bits as u32).into()),
            DType::F64 => Float(f64::from_bits(bits)),
            DType::Bool => Int((bits as u8).into()),
            _ => Int(bits.into()).to(dtype),
        }
    }

    pub fn to_bits(self, dtype: DType) -> u64 {
        match (self.to(dtype), dtype) {
            (Int(x), _) => x as u64,
            (Float(x), DType::F16) => f16::from_f32(x as f32).to_bits().into(),
            (Float(x), DType::BF16) => bf16::from_f32(x as f32).to_bits().into(),
            (Float(x), DType::F32) => (x as f32).to_bits().into(),
            (Float(x), _) => x.to_bits(),
        }
    }

    /// A float from −1 to 1, or any integer with a bias to the extremes.
    pub fn ordinary(dtype: DType) -> Self {
        match (dtype.range(), fastrand::u8(..4)) {
            (None, _) => Float(fastrand::f64() * 2.0 - 1.0).to(dtype),
            (Some((low, _)), 0) => Int(low),
            (Some((_, high)), 1) => Int(high),
            (Some((low, high)), _) => Int(fastrand::i128(low..=high)),
        }
    }

    /// Any value, with a bias to special ones, small integers and ties of rounding.
    pub fn awkward(dtype: DType) -> Self {
        const SPECIAL: [f64; 12] = [
            f64::NAN,
            f64::INFINITY,
            0.0,
            1.0,
            1e-40,
            88.7,
            88.8,
            103.9,
            65520.0,
            2147483648.0,
            3.4e38,
            1e300,
        ];
        let sign = if fastrand::bool() { 1 } else { -1 };
        let near_tie = (fastrand::i128(..1 << 12) & 0xfff | 1) << fastrand::u32(..52);
        let value = match fastrand::u8(..7) {
            0 => Float(SPECIAL[fastrand::usize(..SPECIAL.len())] * sign as f64),
            1 => Float(f64::from(fastrand::i32(-600..600)) / 2.0),
            2 => Int(fastrand::i128(-3..=3)),
            3 => Int(sign * near_tie + fastrand::i128(-1..=1)),
            4 => Float(fastrand::f64() * 8.0 * sign as f64),
            5 => Self::ordinary(dtype),
            _ => Self::from_bits(
                dtype,
                fastrand::u64(..) & if dtype == DType::Bool { 1 } else { !0 },
            ),
        };
        value.to(dtype)
    }
}
