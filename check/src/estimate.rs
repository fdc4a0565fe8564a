//! A value as the interpreter gives it, and how far a correct implementation may be from that.

use std::fmt;

use graphc_ir::{DType, List, Op, Result, Sizes, Tensor, Type, interpret};
use itertools::izip;

/// The error bound of an element that could be anything, NaN included. It is finite, so that a
/// product with 0 is 0, and so large that a product with the least f32 is still [`UNBOUNDED_FROM`].
pub(crate) const ANYTHING: f64 = 1e150;
pub(crate) const UNBOUNDED_FROM: f64 = 1e60;

/// The distance from 1 to the next float. A float's ULP is at most that share of it.
pub(crate) fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => half::f16::EPSILON.to_f64(),
        DType::BF16 => half::bf16::EPSILON.to_f64(),
        DType::F32 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    }
}

/// The least normal and the greatest finite value of a float type.
pub(crate) fn normal_range(dtype: DType) -> (f64, f64) {
    match dtype {
        DType::F16 => (half::f16::MIN_POSITIVE.to_f64(), half::f16::MAX.to_f64()),
        DType::BF16 => (half::bf16::MIN_POSITIVE.to_f64(), half::bf16::MAX.to_f64()),
        DType::F32 => (f32::MIN_POSITIVE.into(), f32::MAX.into()),
        _ => (f64::MIN_POSITIVE, f64::MAX),
    }
}

/// How far apart two elements are. Two NaNs are alike, and so are equal infinities.
pub(crate) fn distance(a: f64, b: f64) -> f64 {
    if a == b || (a.is_nan() && b.is_nan()) { 0.0 } else { (a - b).abs().min(ANYTHING) }
}

pub(crate) fn doubles(shape: &[usize], all: impl IntoIterator<Item = f64>) -> Result<Tensor> {
    Tensor::from_floats(DType::F64, shape, all)
}

/// Applies an op that has no symbolic dimension.
pub(crate) fn apply(
    op: &Op,
    operands: &[&Tensor],
    dtype: DType,
    shape: &[usize],
) -> Result<Tensor> {
    interpret::evaluate(op, operands, &Type::new(dtype, shape.iter().copied()), &Sizes::new())
}

/// The elements of `tensor`, repeated to fill `shape`.
pub(crate) fn spread(tensor: &Tensor, shape: &[usize]) -> Result<Vec<f64>> {
    if tensor.shape() == shape {
        return tensor.to_floats();
    }
    let op = Op::Broadcast(shape.iter().map(|&extent| extent.into()).collect());
    apply(&op, &[tensor], tensor.dtype(), shape)?.to_floats()
}

#[derive(Clone)]
pub(crate) struct Estimate {
    pub value: Tensor,
    /// For each element, as f64. `None` means that the very bits are known: with a bound of 0, the
    /// sign of a zero and the payload of a NaN are not.
    pub bound: Option<Tensor>,
}

impl From<Tensor> for Estimate {
    fn from(value: Tensor) -> Self {
        Self { value, bound: None }
    }
}

impl Estimate {
    pub fn new(value: Tensor, bound: Vec<f64>) -> Result<Self> {
        if !value.dtype().is_float() && bound.iter().all(|&bound| bound == 0.0) {
            return Ok(value.into());
        }
        let (_, greatest) = normal_range(value.dtype());
        let settle = |(x, bound): (f64, f64)| {
            let may_overflow = x.is_finite() && x.abs() + bound > greatest;
            if bound < UNBOUNDED_FROM && !may_overflow { bound } else { ANYTHING }
        };
        let bound = doubles(value.shape(), value.to_floats()?.into_iter().zip(bound).map(settle))?;
        Ok(Self { value, bound: Some(bound) })
    }

    pub fn bound_tensor(&self) -> Result<Tensor> {
        self.bound.clone().map_or_else(|| Tensor::zeros(DType::F64, self.value.shape()), Ok)
    }

    /// Whether some element may have another value.
    pub fn is_doubtful(&self) -> bool {
        self.bounds().iter().any(|&bound| bound > 0.0)
    }

    fn bounds(&self) -> &[f64] {
        self.bound.as_ref().and_then(Tensor::as_slice).unwrap_or_default()
    }

    pub fn is_finite(&self) -> Result<bool> {
        Ok(self.value.to_floats()?.iter().all(|x| x.is_finite()))
    }

    /// The same, but that the elements for which `holds` could be anything.
    pub fn unbounded_where(self, holds: impl Fn(f64) -> bool) -> Result<Self> {
        let pairs = self.value.to_floats()?.into_iter().zip(self.bound_tensor()?.to_floats()?);
        Self::new(
            self.value,
            pairs.map(|(x, bound)| if holds(x) { ANYTHING } else { bound }).collect(),
        )
    }

    /// The number of elements that could be anything.
    pub fn unbounded(&self) -> usize {
        self.bounds().iter().filter(|&&bound| bound == ANYTHING).count()
    }

    /// Whether most elements are known to within a few percent.
    pub fn is_sharp(&self) -> Result<bool> {
        let is_vague = |(x, bound): &(f64, &f64)| **bound > (0.03 * x.abs()).min(UNBOUNDED_FROM);
        let vague = self.value.to_floats()?.into_iter().zip(self.bounds()).filter(is_vague).count();
        Ok(2 * vague <= self.value.elements())
    }

    /// The first element at which no value suits both `self` and `actual`.
    pub fn difference(&self, actual: &Self) -> Result<Option<Difference>> {
        if self.value == actual.value {
            return Ok(None);
        }
        let dtype = self.value.dtype();
        let bits = self.value.bytes().chunks(dtype.size());
        let are_same = bits.zip(actual.value.bytes().chunks(dtype.size())).map(|(a, b)| a == b);
        let bound = |x: &Self, index: usize| x.bounds().get(index).copied().unwrap_or(0.0);
        let mut wrong = izip!(0.., are_same, self.value.to_floats()?, actual.value.to_floats()?)
            .filter(|&(_, are_same, ..)| !are_same)
            .map(|(index, _, a, b)| (index, a, b, bound(self, index) + bound(actual, index)))
            // Large integers that differ can be the same f64.
            .filter(|&(_, a, b, allowed)| {
                distance(a, b) > allowed || (allowed == 0.0 && !dtype.is_float())
            });
        Ok(wrong.next().map(|(index, expected, actual, allowed)| Difference {
            position: position(index, self.value.shape()),
            expected,
            actual,
            allowed,
            others: wrong.count(),
        }))
    }
}

fn position(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut position = shape.to_vec();
    for index in position.iter_mut().rev() {
        (*index, flat) = (flat % *index, flat / *index);
    }
    position
}

/// An element that is out of bounds.
#[derive(Clone)]
pub(crate) struct Difference {
    position: Vec<usize>,
    expected: f64,
    actual: f64,
    allowed: f64,
    others: usize,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { position, expected, actual, allowed, others } = self;
        write!(f, "element {} is {actual:?}, and should be {expected:?}", List(position))?;
        if *allowed > 0.0 {
            write!(f, " ± {allowed:.1e}")?;
        }
        if *others > 0 { write!(f, "; {others} more differ") } else { Ok(()) }
    }
}
