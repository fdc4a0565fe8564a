//! Symbolic dimensions: small polynomials over named symbols.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::{fmt, iter, ops};

/// The name of a symbolic dimension. Its value is never negative.
pub type Symbol = Arc<str>;

/// A value for each of some symbols.
pub type Sizes = BTreeMap<Symbol, i64>;

/// One factor of a [`Term`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Factor {
    /// A symbol.
    Symbol(Symbol),
    /// A polynomial over a positive constant, rounded down: what strides and tiles need.
    Quotient(Dim, i64),
}

/// A product of factors, times a coefficient.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    /// Sorted.
    pub factors: Vec<Factor>,
    /// Never 0.
    pub coefficient: i64,
}

/// An integer polynomial over symbols, and usually just a constant.
///
/// The form is canonical, so `==` is equality for all values of the symbols. Coefficients
/// saturate; a saturated size is far beyond what [`Type`](crate::Type) accepts.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim {
    terms: Option<Arc<[Term]>>,
    constant: i64,
}

impl Dim {
    /// The constant 0.
    pub const ZERO: Self = Self { terms: None, constant: 0 };
    /// The constant 1.
    pub const ONE: Self = Self { terms: None, constant: 1 };

    /// A symbolic dimension.
    pub fn symbol(name: impl Into<Symbol>) -> Self {
        Self::factor(Factor::Symbol(name.into()))
    }

    fn factor(factor: Factor) -> Self {
        Self::from_terms([Term { factors: vec![factor], coefficient: 1 }])
    }

    fn from_terms(terms: impl IntoIterator<Item = Term>) -> Self {
        // By degree first, so that the last term leads in long division.
        let mut sums = BTreeMap::<_, i64>::new();
        for Term { factors, coefficient } in terms {
            let sum = sums.entry((factors.len(), factors)).or_default();
            *sum = sum.saturating_add(coefficient);
        }
        let constant = sums.remove(&(0, Vec::new())).unwrap_or(0);
        let terms: Vec<_> = (sums.into_iter().filter(|&(_, coefficient)| coefficient != 0))
            .map(|((_, factors), coefficient)| Term { factors, coefficient })
            .collect();
        Self { terms: (!terms.is_empty()).then(|| terms.into()), constant }
    }

    /// The terms that hold symbols.
    pub fn terms(&self) -> &[Term] {
        self.terms.as_deref().unwrap_or_default()
    }

    /// The term that holds no symbol.
    pub fn constant_term(&self) -> i64 {
        self.constant
    }

    fn all_terms(&self) -> impl Iterator<Item = Term> + Clone {
        let constant = Term { factors: Vec::new(), coefficient: self.constant };
        (self.constant != 0).then_some(constant).into_iter().chain(self.terms().iter().cloned())
    }

    /// The value, if no symbol is involved.
    pub fn as_constant(&self) -> Option<i64> {
        self.terms.is_none().then_some(self.constant)
    }

    /// The value, if it is a constant that is not negative.
    pub fn as_usize(&self) -> Option<usize> {
        self.as_constant()?.try_into().ok()
    }

    /// The symbol, if that is all there is.
    pub fn as_symbol(&self) -> Option<&Symbol> {
        match self.terms() {
            [Term { factors, coefficient: 1 }] if self.constant == 0 => match &factors[..] {
                [Factor::Symbol(symbol)] => Some(symbol),
                _ => None,
            },
            _ => None,
        }
    }

    /// Every symbol involved.
    pub fn symbols(&self) -> BTreeSet<Symbol> {
        let of_factor = |factor: &Factor| match factor {
            Factor::Symbol(symbol) => BTreeSet::from([symbol.clone()]),
            Factor::Quotient(dividend, _) => dividend.symbols(),
        };
        self.terms().iter().flat_map(|term| &term.factors).flat_map(of_factor).collect()
    }

    /// Whether it involves a symbol that `is_sought`.
    pub fn mentions(&self, is_sought: &impl Fn(&Symbol) -> bool) -> bool {
        self.terms().iter().flat_map(|term| &term.factors).any(|factor| match factor {
            Factor::Symbol(symbol) => is_sought(symbol),
            Factor::Quotient(dividend, _) => dividend.mentions(is_sought),
        })
    }

    /// A rough size of the expression, for limits on it.
    pub fn complexity(&self) -> usize {
        let of_factor = |factor: &Factor| match factor {
            Factor::Symbol(_) => 1,
            Factor::Quotient(dividend, _) => 1 + dividend.complexity(),
        };
        self.terms().iter().flat_map(|term| &term.factors).map(of_factor).sum()
    }

    /// The value at `sizes`, unless a symbol is missing or the value overflows.
    pub fn evaluate(&self, sizes: &Sizes) -> Option<i64> {
        self.terms().iter().try_fold(self.constant, |sum, term| {
            let product = term.factors.iter().try_fold(term.coefficient, |product, factor| {
                product.checked_mul(match factor {
                    Factor::Symbol(symbol) => *sizes.get(symbol)?,
                    Factor::Quotient(dividend, by) => dividend.evaluate(sizes)?.div_euclid(*by),
                })
            });
            sum.checked_add(product?)
        })
    }

    /// Replaces the symbols that `replacements` names.
    pub fn substitute(&self, replacements: &BTreeMap<Symbol, Dim>) -> Self {
        let replace = |factor: &Factor| match factor {
            Factor::Symbol(symbol) => {
                replacements.get(symbol).cloned().unwrap_or_else(|| Self::factor(factor.clone()))
            }
            Factor::Quotient(dividend, by) => dividend.substitute(replacements).div_floor(*by),
        };
        let replace_in =
            |term: &Term| term.factors.iter().map(replace).product::<Dim>() * term.coefficient;
        self.terms().iter().map(replace_in).sum::<Dim>() + self.constant
    }

    /// Whether the form alone shows that the value is never negative.
    pub fn is_surely_non_negative(&self) -> bool {
        let factor_is = |factor: &Factor| match factor {
            Factor::Symbol(_) => true,
            Factor::Quotient(dividend, _) => dividend.is_surely_non_negative(),
        };
        let term_is = |term: &Term| term.coefficient > 0 && term.factors.iter().all(factor_is);
        (self.constant >= 0 && self.terms().iter().all(term_is))
            || self.relaxed().is_some_and(|bound| bound.is_surely_non_negative())
    }

    /// A polynomial with one quotient fewer, which is negative wherever `self` is. The quotient is
    /// taken at its worst: `by · div(a, by)` lies between `a - by + 1` and `a`.
    fn relaxed(&self) -> Option<Self> {
        let (index, dividend, by) =
            self.terms().iter().enumerate().rev().find_map(|(index, term)| {
                let [Factor::Quotient(dividend, by)] = &term.factors[..] else { return None };
                Some((index, dividend, *by))
            })?;
        let term = &self.terms()[index];
        let fits = self.is_narrow() && dividend.is_narrow() && Self::from(by).is_narrow();
        fits.then(|| {
            let worst = if term.coefficient > 0 { dividend - (by - 1) } else { dividend.clone() };
            (self - Self::from_terms([term.clone()])) * by + worst * term.coefficient + (by - 1)
        })
    }

    /// Whether sums of a few products of its coefficients are sure not to saturate.
    fn is_narrow(&self) -> bool {
        let coefficients = self.terms().iter().map(|term| term.coefficient);
        coefficients.chain([self.constant]).all(|coefficient| coefficient.unsigned_abs() <= 1 << 30)
    }

    /// The greater of this and 0, for a value that is known to lie in `-bound..bound`.
    pub fn positive_part(&self, bound: i64) -> Self {
        if self.is_surely_non_negative() {
            self.clone()
        } else if (-self).is_surely_non_negative() {
            Self::ZERO
        } else {
            self * (self.div_floor(bound) + 1)
        }
    }

    /// Divides by a positive constant, rounding down.
    pub fn div_floor(&self, divisor: i64) -> Self {
        assert!(divisor > 0, "callers check the divisor");
        let (whole, rest): (Vec<_>, Vec<_>) =
            self.terms().iter().cloned().partition(|term| term.coefficient % divisor == 0);
        let divide = |term: Term| Term { coefficient: term.coefficient / divisor, ..term };
        let whole =
            Self::from_terms(whole.into_iter().map(divide)) + self.constant.div_euclid(divisor);
        if rest.is_empty() {
            return whole;
        }
        let rest = Self::from_terms(rest) + self.constant.rem_euclid(divisor);
        // One division does for two in a row, so a chain of strides has one form and stays short.
        if let [Term { factors, coefficient: 1 }] = rest.terms()
            && let [Factor::Quotient(inner, by)] = &factors[..]
            && inner.is_narrow()
            && let Some(both @ ..=0x4000_0000) = by.checked_mul(divisor)
        {
            return whole + (inner + rest.constant * by).div_floor(both);
        }
        whole + Self::factor(Factor::Quotient(rest, divisor))
    }

    /// Divides by a positive constant, rounding up.
    pub fn div_ceil(&self, divisor: i64) -> Self {
        (self + (divisor - 1)).div_floor(divisor)
    }

    /// The polynomial that gives `self` when multiplied by `divisor`, if there is one.
    pub fn div_exact(&self, divisor: &Self) -> Option<Self> {
        const MOST_TERMS: usize = 64;
        let lead = divisor.all_terms().last()?;
        let (mut quotient, mut rest) = (Self::ZERO, self.clone());
        for _ in 0..MOST_TERMS {
            let Some(mut term) = rest.all_terms().last() else { return Some(quotient) };
            for factor in &lead.factors {
                term.factors.remove(term.factors.iter().position(|other| other == factor)?);
            }
            if term.coefficient.checked_rem(lead.coefficient)? != 0 {
                return None;
            }
            term.coefficient /= lead.coefficient;
            let term = Self::from_terms([term]);
            rest = rest - &term * divisor;
            quotient = quotient + term;
        }
        None
    }

    fn plus(&self, other: &Self) -> Self {
        let constant = self.constant.saturating_add(other.constant);
        match (&self.terms, &other.terms) {
            (terms, None) | (None, terms) => Self { terms: terms.clone(), constant },
            _ => Self::from_terms(self.all_terms().chain(other.all_terms())),
        }
    }

    fn minus(&self, other: &Self) -> Self {
        self.plus(&-other)
    }

    fn times(&self, other: &Self) -> Self {
        if let (Some(a), Some(b)) = (self.as_constant(), other.as_constant()) {
            return a.saturating_mul(b).into();
        }
        Self::from_terms(itertools::iproduct!(self.all_terms(), other.all_terms()).map(|(a, b)| {
            Term {
                coefficient: a.coefficient.saturating_mul(b.coefficient),
                factors: itertools::merge(a.factors, b.factors).collect(),
            }
        }))
    }
}

impl From<i64> for Dim {
    fn from(constant: i64) -> Self {
        Self { terms: None, constant }
    }
}

impl From<i32> for Dim {
    fn from(constant: i32) -> Self {
        i64::from(constant).into()
    }
}

impl From<usize> for Dim {
    fn from(constant: usize) -> Self {
        i64::try_from(constant).unwrap_or(i64::MAX).into()
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl PartialEq<i64> for Dim {
    fn eq(&self, other: &i64) -> bool {
        self.as_constant() == Some(*other)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $by:ident),*) => {$(
        impl<T: Into<Dim>> ops::$operator<T> for &Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.$by(&other.into())
            }
        }
        impl<T: Into<Dim>> ops::$operator<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.$by(&other.into())
            }
        }
    )*};
}

operators!(Add add plus, Sub sub minus, Mul mul times);

impl ops::Neg for &Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        self * -1
    }
}

impl<T: Into<Dim>> iter::Sum<T> for Dim {
    fn sum<I: Iterator<Item = T>>(dims: I) -> Self {
        dims.fold(Self::ZERO, |sum, dim| sum + dim)
    }
}

impl<T: Into<Dim>> iter::Product<T> for Dim {
    fn product<I: Iterator<Item = T>>(dims: I) -> Self {
        dims.fold(Self::ONE, |product, dim| product * dim)
    }
}

impl fmt::Display for Factor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(symbol) => write!(f, "{}", crate::Name(symbol)),
            Self::Quotient(dividend, divisor) => write!(f, "div({dividend}, {divisor})"),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, term) in self.terms().iter().enumerate() {
            f.write_str(match (index, term.coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            if term.coefficient.unsigned_abs() != 1 {
                write!(f, "{}*", term.coefficient.unsigned_abs())?;
            }
            f.write_str(&itertools::join(&term.factors, "*"))?;
        }
        match self.constant {
            constant if self.terms.is_none() => write!(f, "{constant}"),
            0 => Ok(()),
            constant if constant < 0 => write!(f, " - {}", constant.unsigned_abs()),
            constant => write!(f, " + {constant}"),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_polynomials_have_one_form() {
        let (a, b) = (Dim::symbol("a"), Dim::symbol("b"));
        assert_eq!((&a + &b) * (&a - &b), &a * &a - &b * &b);
        assert_eq!(&a + 3 - &a, 3);
        assert_eq!(((&a + 1) * &b * 2 - 5).to_string(), "2*b + 2*a*b - 5");
    }

    #[test]
    fn exact_division_finds_polynomial_quotients() {
        let (a, b) = (Dim::symbol("a"), Dim::symbol("b"));
        let total = &a + &b + 1;
        assert_eq!((&total * &b * 192).div_exact(&(&total * 3)), Some(&b * 64));
        assert_eq!((&a * 3).div_exact(&2.into()), None);
        assert_eq!(a.div_exact(&b), None);
        assert_eq!(a.div_exact(&Dim::ZERO), None);
    }

    #[test]
    fn quotients_round_down() {
        let dim = (Dim::symbol("n") * 3 - 7).div_floor(2);
        for n in 0..9 {
            let sizes = Sizes::from([("n".into(), n)]);
            assert_eq!(dim.evaluate(&sizes), Some((3 * n - 7).div_euclid(2)));
        }
        assert_eq!((Dim::symbol("n") * 4 + 1).div_floor(2), Dim::symbol("n") * 2);
    }

    #[test]
    fn a_chain_of_strides_is_one_quotient() {
        let n = Dim::symbol("n");
        assert_eq!(n.div_ceil(2).div_ceil(2).div_ceil(3), n.div_ceil(12));
    }

    #[test]
    fn signs_of_quotients_are_proved_only_where_they_hold() {
        let n = Dim::symbol("n");
        assert!((n.div_ceil(4) * 4 - &n).is_surely_non_negative());
        assert!((n.div_ceil(32) * 2 - n.div_ceil(16)).is_surely_non_negative());
        let divisors = itertools::iproduct!(1..5, 1..5, -3..4, -4..5, -2..3, -3..4);
        for (inner, outer, shift, times, linear, constant) in divisors {
            let quotient = (n.div_floor(inner) + shift).div_floor(outer);
            let dim = quotient * times + &n * linear + constant;
            let is_sure = dim.is_surely_non_negative();
            for n in 0..20_i64 {
                let value = (n / inner + shift).div_euclid(outer) * times + n * linear + constant;
                assert_eq!(dim.evaluate(&Sizes::from([("n".into(), n)])), Some(value));
                assert!(value >= 0 || !is_sure, "{dim} is {value} at {n}");
            }
        }
    }
}
