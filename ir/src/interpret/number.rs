//! The two kinds of number that the interpreter computes with.

use std::cmp::Ordering;

use crate::{DType, Reduction, Result, Tensor};

/// `f64` for every float type, and `i64` for the others, where a `u64` keeps its bits.
pub(super) trait Number: Copy + Default {
    fn read(tensor: &Tensor) -> Result<Vec<Self>>;
    fn write(dtype: DType, shape: &[usize], all: impl Iterator<Item = Self>) -> Result<Tensor>;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn is_nan(self) -> bool;
    /// The order of two values of `dtype`, with NaN above all others.
    fn order(self, other: Self, dtype: DType) -> Ordering;
    /// The result of reducing no elements.
    fn identity(reduction: Reduction, dtype: DType) -> Self;

    /// Whether `self` takes the place of `best` in a search for the least or greatest.
    fn beats(self, best: Self, wanted: Ordering, dtype: DType) -> bool {
        !best.is_nan() && (self.is_nan() || self.order(best, dtype) == wanted)
    }

    fn combine(self, other: Self, reduction: Reduction, dtype: DType) -> Self {
        let pick = |wanted| if other.beats(self, wanted, dtype) { other } else { self };
        match reduction {
            Reduction::Sum => self.plus(other),
            Reduction::Product => self.times(other),
            Reduction::Min | Reduction::ArgMin => pick(Ordering::Less),
            Reduction::Max | Reduction::ArgMax => pick(Ordering::Greater),
        }
    }
}

/// Calls a function that is generic over [`Number`] with the kind that suits a dtype.
macro_rules! with_number {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        if $dtype.is_float() { $function::<f64>($($argument),*) } else { $function::<i64>($($argument),*) }
    };
}
pub(super) use with_number;

impl Number for f64 {
    fn read(tensor: &Tensor) -> Result<Vec<Self>> {
        tensor.to_floats()
    }

    fn write(dtype: DType, shape: &[usize], all: impl Iterator<Item = Self>) -> Result<Tensor> {
        Tensor::from_floats(dtype, shape, all)
    }

    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn minus(self, other: Self) -> Self {
        self - other
    }

    fn times(self, other: Self) -> Self {
        self * other
    }

    fn is_nan(self) -> bool {
        self.is_nan()
    }

    fn order(self, other: Self, _: DType) -> Ordering {
        self.partial_cmp(&other).unwrap_or_else(|| self.is_nan().cmp(&other.is_nan()))
    }

    fn identity(reduction: Reduction, _: DType) -> Self {
        match reduction {
            Reduction::Sum => 0.0,
            Reduction::Product => 1.0,
            Reduction::Min | Reduction::ArgMin => f64::INFINITY,
            Reduction::Max | Reduction::ArgMax => f64::NEG_INFINITY,
        }
    }
}

impl Number for i64 {
    fn read(tensor: &Tensor) -> Result<Vec<Self>> {
        tensor.to_integers()
    }

    fn write(dtype: DType, shape: &[usize], all: impl Iterator<Item = Self>) -> Result<Tensor> {
        Tensor::from_integers(dtype, shape, all)
    }

    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn minus(self, other: Self) -> Self {
        self.wrapping_sub(other)
    }

    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }

    fn is_nan(self) -> bool {
        false
    }

    fn order(self, other: Self, dtype: DType) -> Ordering {
        if dtype == DType::U64 { (self as u64).cmp(&(other as u64)) } else { self.cmp(&other) }
    }

    fn identity(reduction: Reduction, dtype: DType) -> Self {
        let (least, greatest) = dtype.range().unwrap_or_default();
        match reduction {
            Reduction::Sum => 0,
            Reduction::Product => 1,
            Reduction::Min | Reduction::ArgMin => greatest as i64,
            Reduction::Max | Reduction::ArgMax => least as i64,
        }
    }
}
