//! Questions about symbolic dimensions, and the guards that their answers rest on.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::hint_search::hints_for;
use crate::{Dim, Result, Sizes, Symbol, ensure, error};

/// A condition on symbolic dimensions under which a graph is valid.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Guard {
    Zero(Dim),
    NonZero(Dim),
    NonNegative(Dim),
}

impl Guard {
    /// The polynomial that is tested.
    pub fn dim(&self) -> &Dim {
        let (Self::Zero(dim) | Self::NonZero(dim) | Self::NonNegative(dim)) = self;
        dim
    }

    /// The same condition on another polynomial.
    pub fn map(&self, map: impl FnOnce(&Dim) -> Dim) -> Self {
        match self {
            Self::Zero(dim) => Self::Zero(map(dim)),
            Self::NonZero(dim) => Self::NonZero(map(dim)),
            Self::NonNegative(dim) => Self::NonNegative(map(dim)),
        }
    }

    /// Checks the condition during a run. `site` is the run-time symbol that was defined last.
    pub fn check(&self, sizes: &Sizes, site: Option<&Symbol>) -> Result<()> {
        match self.holds(sizes) {
            true => Ok(()),
            false => {
                Err(error!(Input, "the graph requires that {self}").mispredicts(site.cloned()))
            }
        }
    }

    /// Whether the condition is met at `sizes`.
    pub fn holds(&self, sizes: &Sizes) -> bool {
        self.dim().evaluate(sizes).is_some_and(|value| match self {
            Self::Zero(_) => value == 0,
            Self::NonZero(_) => value != 0,
            Self::NonNegative(_) => value >= 0,
        })
    }
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let relation = match self {
            Self::Zero(_) => "==",
            Self::NonZero(_) => "!=",
            Self::NonNegative(_) => ">=",
        };
        let constant = Dim::from(self.dim().constant_term());
        write!(f, "{} {relation} {}", self.dim() - &constant, -&constant)
    }
}

/// The guards that size hints are changed to meet. Only a model that is being declared has any,
/// since its hints stand for no real sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Leeway {
    /// The hints stay.
    #[default]
    None,
    /// Equalities of one symbolic extent and another.
    Equalities,
    /// Those, and bounds.
    All,
}

/// A graph's symbolic dimensions, each with a size hint.
///
/// A question that the polynomials can't settle is answered from the size hints, and the answer is
/// recorded as a guard.
///
/// A *run-time* symbol is defined by a node, from data. Its guards are checked once it is known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extents {
    hints: Sizes,
    guards: BTreeSet<Guard>,
    pub(crate) run_time: BTreeSet<Symbol>,
    /// What the hints give way to.
    pub leeway: Leeway,
}

impl Extents {
    /// Extents with these symbols and no guard.
    pub fn new(hints: Sizes) -> Self {
        Self { hints, ..Self::default() }
    }

    /// Adds a symbol, unless it exists.
    pub fn declare(&mut self, symbol: Symbol, hint: i64) -> Dim {
        self.hints.entry(symbol.clone()).or_insert(hint);
        Dim::symbol(symbol)
    }

    /// Every symbol, with its size hint.
    pub fn symbols(&self) -> &Sizes {
        &self.hints
    }

    /// The symbols that nodes define.
    pub fn run_time(&self) -> &BTreeSet<Symbol> {
        &self.run_time
    }

    /// Whether `dim` is unknown until some node has run.
    pub fn is_run_time(&self, dim: &Dim) -> bool {
        !self.run_time.is_empty() && dim.mentions(&|symbol| self.run_time.contains(symbol))
    }

    /// The guards that can be checked before a run.
    pub fn entry_guards(&self) -> impl Iterator<Item = &Guard> {
        self.guards.iter().filter(|guard| !self.is_run_time(guard.dim()))
    }

    /// The guards so far.
    pub fn guards(&self) -> &BTreeSet<Guard> {
        &self.guards
    }

    /// The value of `dim` at the size hints, saturated. It commits to nothing, so it may only guide
    /// speed.
    pub fn hint(&self, dim: &Dim) -> i64 {
        dim.evaluate(&self.hints).unwrap_or(i64::MAX)
    }

    /// The magnitude of the [hint](Self::hint), as a size or a stride.
    pub fn size_hint(&self, dim: &Dim) -> usize {
        usize::try_from(self.hint(dim).unsigned_abs()).unwrap_or(usize::MAX)
    }

    /// Changes the hints so that `guard` holds too, if there is the leeway and a way.
    fn give_way_to(&mut self, guard: &Guard) -> bool {
        let has_term = |sign| guard.dim().terms().iter().any(|x| x.coefficient.signum() == sign);
        let may = match guard {
            Guard::Zero(_) => self.leeway != Leeway::None && has_term(1) && has_term(-1),
            Guard::NonNegative(_) => self.leeway == Leeway::All,
            Guard::NonZero(_) => false,
        };
        let found = may.then(|| hints_for(&self.guards, guard, &self.hints)).flatten();
        found.map(|hints| self.hints = hints).is_some()
    }

    /// Records `guard` if it holds at the size hints, and says whether it does.
    pub fn assume(&mut self, guard: Guard) -> bool {
        let holds = guard.holds(&self.hints) || self.give_way_to(&guard);
        let is_sure = match &guard {
            Guard::Zero(dim) => *dim == 0,
            Guard::NonZero(dim) => [dim - 1, -dim - 1].iter().any(Dim::is_surely_non_negative),
            Guard::NonNegative(dim) => dim.is_surely_non_negative(),
        };
        if holds && !is_sure {
            self.guards.insert(guard);
        }
        holds
    }

    /// Whether `a == b`.
    pub fn equal(&mut self, a: &Dim, b: &Dim) -> bool {
        a == b || self.assume(Guard::Zero(a - b)) || {
            self.assume(Guard::NonZero(a - b));
            false
        }
    }

    /// Whether `a <= b`.
    pub fn at_most(&mut self, a: &Dim, b: &Dim) -> bool {
        if let (Some(a), Some(b)) = (a.as_constant(), b.as_constant()) {
            return a <= b;
        }
        self.assume(Guard::NonNegative(b - a)) || {
            self.assume(Guard::NonNegative(a - b - 1));
            false
        }
    }

    /// The lesser of two.
    pub fn min(&mut self, a: &Dim, b: &Dim) -> Dim {
        if self.is_first_the_lesser(a, b) { a.clone() } else { b.clone() }
    }

    /// The greater of two.
    pub fn max(&mut self, a: &Dim, b: &Dim) -> Dim {
        if self.is_first_the_lesser(a, b) { b.clone() } else { a.clone() }
    }

    /// As `at_most`, but a tie may go either way, which makes for weaker guards.
    fn is_first_the_lesser(&mut self, a: &Dim, b: &Dim) -> bool {
        !(a - b).is_surely_non_negative()
            && (self.assume(Guard::NonNegative(b - a)) || !self.assume(Guard::NonNegative(a - b)))
    }

    /// Specialises on `dim`: returns its value at the size hints, under a guard.
    pub fn pin(&mut self, dim: &Dim) -> Result<i64> {
        let value = (dim.evaluate(&self.hints))
            .ok_or_else(|| error!(Limit, "the extent {dim} is too large"))?;
        self.assume(Guard::Zero(dim - value));
        Ok(value)
    }

    /// `a / b`, rounded towards zero.
    pub fn divide(&mut self, a: &Dim, b: &Dim) -> Result<Dim> {
        ensure!(!self.equal(b, &Dim::ZERO), Invalid, "the extent {a} is divided by 0");
        if let Some(quotient) = a.div_exact(b) {
            return Ok(quotient);
        }
        let divisor = self.pin(b)?;
        let sign = if self.at_most(&Dim::ZERO, a) { 1 } else { -1 };
        Ok((a * sign).div_floor(divisor.saturating_abs()) * (sign * divisor.signum()))
    }

    /// Solves the [entry](Self::entry_guards) equalities for as many symbols as it can, in terms of the others.
    pub fn solve(&self) -> BTreeMap<Symbol, Dim> {
        let mut solved = BTreeMap::<Symbol, Dim>::new();
        // The simplest first, since they make the others simple.
        let mut equations: Vec<_> =
            self.entry_guards().filter(|guard| matches!(guard, Guard::Zero(_))).collect();
        equations.sort_by_key(|guard| guard.dim().complexity());
        for equation in equations {
            if let Some(solution) = solve_for_one(&equation.dim().substitute(&solved)) {
                let solution = BTreeMap::from([solution]);
                solved.values_mut().for_each(|dim| *dim = dim.substitute(&solution));
                solved.extend(solution);
            }
        }
        solved
    }
}

/// A symbol of `zero` and its value, provided that the value is plainly an extent too.
fn solve_for_one(zero: &Dim) -> Option<(Symbol, Dim)> {
    zero.terms().iter().rev().find_map(|term| {
        let [crate::Factor::Symbol(symbol)] = &term.factors[..] else { return None };
        let rest = Dim::symbol(symbol.clone()) * term.coefficient - zero;
        let value = rest.div_exact(&term.coefficient.into())?;
        (value.is_surely_non_negative() && !value.symbols().contains(symbol))
            .then(|| (symbol.clone(), value))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unsettled_questions_leave_guards() {
        let mut extents = Extents::default();
        let n = extents.declare("n".into(), 7);
        assert!(extents.at_most(&n, &(&n + 1)) && !extents.equal(&(&n + 2), &Dim::ONE));
        assert!(extents.guards().is_empty());

        assert_eq!(extents.min(&n, &512.into()), n);
        let holds = |n| extents.guards().iter().all(|g| g.holds(&Sizes::from([("n".into(), n)])));
        assert!(holds(512) && !holds(513));
    }

    #[test]
    fn hints_give_way_to_guards_that_some_sizes_meet() {
        let mut extents = Extents { leeway: Leeway::All, ..Extents::default() };
        let [past, new, total, wide] =
            ["past", "new", "total", "wide"].map(|name| extents.declare(name.into(), 17));
        assert!(extents.equal(&total, &(&past + &new)));
        assert!(extents.at_most(&total, &4.into()));
        assert!(extents.equal(&(wide.div_floor(64) * 64), &wide));
        assert!(extents.at_most(&5000.into(), &wide));
        assert!(extents.guards().iter().all(|guard| guard.holds(extents.symbols())));

        assert!(!extents.clone().at_most(&5.into(), &new));
        assert!(!extents.clone().equal(&(&new * 4), &(&new * 5)));
        assert!(!extents.clone().equal(&wide, &6400.into()));
    }

    #[test]
    fn an_extent_that_overflows_equals_no_number() {
        let mut extents = Extents::default();
        let n = extents.declare("n".into(), 1 << 40);
        assert!(!extents.equal(&(&n * &n), &Dim::ONE));
    }

    #[test]
    fn equalities_eliminate_symbols() {
        let mut extents = Extents::default();
        let [past, new, total] =
            [("past", 5), ("new", 2), ("total", 7)].map(|(s, n)| extents.declare(s.into(), n));
        assert!(extents.equal(&total, &(&past + &new)));
        assert_eq!(extents.pin(&(&new * 3)).unwrap(), 6);
        assert_eq!(total.substitute(&extents.solve()), past + 2);
    }
}
