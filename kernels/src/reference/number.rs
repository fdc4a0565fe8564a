//! Scalar arithmetic that several types share.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

/// An integer, f32 or f64.
pub trait Primitive: Copy + PartialOrd {
    /// What sums and products run in.
    type Total: Copy;
    /// The least value, or minus infinity.
    const LEAST: Self;
    /// The greatest value, or infinity.
    const GREATEST: Self;
    /// The sum and the product of no elements.
    const EMPTY: [Self::Total; 2];

    /// `total + self`.
    fn added_to(self, total: Self::Total) -> Self::Total;
    /// `total · self`.
    fn multiplied_into(self, total: Self::Total) -> Self::Total;
    /// A total as an element.
    fn from_total(total: Self::Total) -> Self;
    /// A key of the same size and order, in which the zeros are equal and NaN is greatest.
    fn rank(self) -> u64;

    /// Whether this is NaN.
    #[inline(always)]
    fn is_unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// The greater, or NaN if either is.
    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if other > self || other.is_unordered() { other } else { self }
    }

    /// The lesser, or NaN if either is.
    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        if other < self || other.is_unordered() { other } else { self }
    }
}

/// An integer.
pub trait Integer: TryInto<u32> {
    /// As a count of bits, where anything out of range is a large count.
    #[inline(always)]
    fn shift_count(self) -> u32 {
        self.try_into().unwrap_or(u32::MAX)
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Integer for $type {}

        impl Primitive for $type {
            type Total = Self;
            const LEAST: Self = Self::MIN;
            const GREATEST: Self = Self::MAX;
            const EMPTY: [Self; 2] = [0, 1];

            #[inline]
            fn added_to(self, total: Self) -> Self {
                total.wrapping_add(self)
            }

            #[inline]
            fn multiplied_into(self, total: Self) -> Self {
                total.wrapping_mul(self)
            }

            #[inline]
            fn from_total(total: Self) -> Self {
                total
            }

            #[inline]
            fn rank(self) -> u64 {
                self.abs_diff(Self::MIN).into()
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Primitive for $type {
            type Total = f64;
            const LEAST: Self = Self::NEG_INFINITY;
            const GREATEST: Self = Self::INFINITY;
            const EMPTY: [f64; 2] = [0.0, 1.0];

            #[inline]
            fn added_to(self, total: f64) -> f64 {
                total + f64::from(self)
            }

            #[inline]
            fn multiplied_into(self, total: f64) -> f64 {
                total * f64::from(self)
            }

            #[inline]
            fn from_total(total: f64) -> Self {
                total as Self
            }

            #[inline]
            fn rank(self) -> u64 {
                let (middle, magnitude) = (Self::to_bits(-0.0), self.abs().to_bits());
                u64::from(match self {
                    _ if self.is_nan() => !0,
                    ..0.0 => middle - magnitude,
                    _ => middle + magnitude,
                })
            }
        }
    )*};
}

integers!(u8, u16, u32, u64, i8, i16, i32, i64);
floats!(f32, f64);

/// The low 64 bits of `Pow` on integers.
#[inline(never)]
pub fn power(base: i128, exponent: i128) -> u64 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut result, mut square, mut left) = (1u64, base as u64, exponent.unsigned_abs());
    while left > 0 {
        result = if left & 1 == 1 { result.wrapping_mul(square) } else { result };
        (square, left) = (square.wrapping_mul(square), left >> 1);
    }
    result
}

/// `Quantize` of a quotient, before it saturates.
pub fn quantize(quotient: f32, zero: f64) -> f64 {
    if quotient.is_nan() { zero } else { f64::from(quotient.round_ties_even()) + zero }
}

/// `Sigmoid`.
pub fn sigmoid(x: f64) -> f64 {
    let small = libm::exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// `Gelu`.
pub fn gelu(x: f64) -> f64 {
    x * (0.5 * libm::erfc(-x * FRAC_1_SQRT_2))
}

/// `GeluTanh`, where `½(1 + tanh u)` is the sigmoid of `2u`.
pub fn gelu_tanh(x: f64) -> f64 {
    x * sigmoid(FRAC_2_SQRT_PI * SQRT_2 * (x + 0.044715 * x * x * x))
}
