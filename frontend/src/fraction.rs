//! Shape arithmetic that goes through floats, such as `floor(h * 0.5)` or `ceil(h / 32)`.
//!
//! A float is followed as a fraction while no op rounds it: its denominator is a power of two, and
//! guards keep its numerator within the float's significand. Dividing by another constant does
//! round, but by less than the quotient's distance from any other whole number. So such a quotient
//! may still be made whole, and nothing else.

use graphc_ir::Function::{self, *};
use graphc_ir::{DType, Dim, Guard};
use itertools::Itertools;

use crate::Tracer;

/// The bound on an f32's exact integers. Sizes never need more of an f64.
const LARGEST: i64 = 1 << f32::MANTISSA_DIGITS;

/// A polynomial over a positive constant.
#[derive(Clone, Debug)]
pub(crate) struct Fraction {
    pub numerator: Dim,
    denominator: i64,
}

impl From<Dim> for Fraction {
    fn from(numerator: Dim) -> Self {
        Self { numerator, denominator: 1 }
    }
}

impl Fraction {
    /// The float exactly, unless that takes too many digits.
    pub fn of_float(float: f64) -> Option<Self> {
        let mut powers = (0..=f32::MANTISSA_DIGITS).map(|exponent| 1_i64 << exponent);
        let denominator = powers.find(|&power| (float * power as f64).fract() == 0.0)?;
        let numerator = float * denominator as f64;
        (numerator.abs() <= LARGEST as f64)
            .then(|| Self { numerator: (numerator as i64).into(), denominator })
    }

    /// Whether the float that it stands for was not rounded.
    fn is_exact(&self) -> bool {
        self.denominator.count_ones() == 1
    }

    fn simplified(self) -> Self {
        self.numerator.div_exact(&self.denominator.into()).map_or(self, Self::from)
    }

    /// The nearest whole number, or the even one of two. The denominator is 1 or even.
    fn nearest(&self) -> Dim {
        let Self { numerator, denominator } = self;
        if *denominator == 1 {
            return numerator.clone();
        }
        let is_odd = numerator.div_floor(*denominator) - numerator.div_floor(2 * denominator) * 2;
        (numerator + (denominator / 2 - 1) + is_odd).div_floor(*denominator)
    }
}

impl Tracer {
    /// A function that takes or gives floats, if a fraction can stand for its result.
    pub(crate) fn apply_to_floats(
        &mut self,
        function: Function,
        dtype: DType,
        operands: &[Fraction],
    ) -> Option<Fraction> {
        let result = match (function, operands) {
            (Floor, [x]) => x.numerator.div_floor(x.denominator).into(),
            (Ceil, [x]) => x.numerator.div_ceil(x.denominator).into(),
            (Cast, [x]) if dtype.is_integer() => {
                self.apply(Div, DType::I64, &[x.numerator.clone(), x.denominator.into()])?.into()
            }
            _ if !operands.iter().all(Fraction::is_exact) => return None,
            (Cast, [x]) if dtype.is_float() => x.clone(),
            (Round, [x]) => x.nearest().into(),
            (Select, [condition, yes, no]) => {
                if condition.numerator == 0 { no } else { yes }.clone()
            }
            (Mul, [a, b]) => Fraction {
                numerator: self.apply(Mul, DType::I64, &[a, b].map(|x| x.numerator.clone()))?,
                denominator: a.denominator * b.denominator,
            },
            (Div, [a, b]) => self.quotient(a, b)?,
            (Neg | Abs | Add | Sub | Min | Max | Equal | Less | LessEqual, _) => {
                let common = operands.iter().map(|x| x.denominator).max()?;
                let numerators = operands.iter().map(|x| &x.numerator * (common / x.denominator));
                let numerator = self.apply(function, DType::I64, &numerators.collect_vec())?;
                Fraction { numerator, denominator: if dtype.is_float() { common } else { 1 } }
            }
            _ => return None,
        };
        let result = result.simplified();
        let margins = [&result.numerator, &-&result.numerator].map(|x| x + (LARGEST - 1));
        let extents = self.extents();
        let fits = result.denominator <= LARGEST
            && margins.iter().all(|margin| extents.hint(margin) >= 0)
            && margins.into_iter().all(|margin| extents.assume(Guard::NonNegative(margin)));
        fits.then_some(result)
    }

    fn quotient(&mut self, a: &Fraction, b: &Fraction) -> Option<Fraction> {
        let numerator = &a.numerator * b.denominator;
        match b.numerator.as_constant() {
            Some(0) => None,
            Some(divisor) => Some(Fraction {
                numerator: numerator * divisor.signum(),
                denominator: a.denominator * divisor.abs(),
            }),
            None => {
                let numerator = numerator.div_exact(&b.numerator)?;
                let is_defined = !self.extents().equal(&b.numerator, &Dim::ZERO);
                is_defined.then_some(Fraction { numerator, denominator: a.denominator })
            }
        }
    }
}
