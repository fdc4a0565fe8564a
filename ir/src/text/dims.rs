//! Reading extents, types and guards.

use itertools::Itertools;

use super::cursor::Cursor;
use crate::{Dim, Guard, Name, Result, Sizes, Symbol, Type, error};

/// Bounds the [complexity](Dim::complexity) of an extent, which products could make explode.
const MOST_FACTORS: usize = 2048;

/// Bounds the nesting of `div`, and so the recursion here and in [`Dim`].
const DEEPEST: usize = 128;

impl Cursor<'_> {
    /// An extent over the `declared` symbols.
    pub fn dim(&mut self, declared: &Sizes) -> Result<Dim> {
        self.sum(declared, 0)
    }

    /// One of the `declared` symbols.
    pub fn symbol(&mut self, declared: &Sizes) -> Result<Symbol> {
        let start = *self;
        self.dim(declared)?.as_symbol().cloned().ok_or_else(|| start.expected("a dimension's name"))
    }

    /// `f32[2, n]`.
    pub fn ty(&mut self, declared: &Sizes) -> Result<Type> {
        let dtype = self.keyword("an element type")?;
        Ok(Type { dtype, shape: self.list(|cursor| cursor.dim(declared))? })
    }

    /// A comparison of two extents.
    pub fn guard(&mut self, declared: &Sizes) -> Result<Guard> {
        let left = self.dim(declared)?;
        let relation = ["==", "!=", ">=", "<=", ">", "<"].into_iter().find(|mark| self.eat(mark));
        let relation = relation.ok_or_else(|| self.expected("a comparison"))?;
        let excess = left - self.dim(declared)?;
        Ok(match relation {
            "==" => Guard::Zero(excess),
            "!=" => Guard::NonZero(excess),
            ">=" => Guard::NonNegative(excess),
            "<=" => Guard::NonNegative(-&excess),
            ">" => Guard::NonNegative(excess - 1),
            _ => Guard::NonNegative(-&excess - 1),
        })
    }

    fn sum(&mut self, declared: &Sizes, depth: usize) -> Result<Dim> {
        let (mut terms, mut complexity) = (Vec::new(), 0);
        loop {
            let term = self.term(declared, depth)?;
            complexity += term.complexity();
            self.check_simple(complexity <= MOST_FACTORS)?;
            terms.push(term);
            if self.peek() != Some('-') && !self.eat("+") {
                return Ok(terms.into_iter().tree_reduce(|a, b| a + b).unwrap_or_default());
            }
        }
    }

    fn term(&mut self, declared: &Sizes, depth: usize) -> Result<Dim> {
        let mut after_sign = *self;
        let mut product = if after_sign.eat("-") && !after_sign.is_at_digit() {
            *self = after_sign;
            -&self.factor(declared, depth)?
        } else {
            self.factor(declared, depth)?
        };
        while self.eat("*") {
            let factor = self.factor(declared, depth)?;
            let spread = |a: &Dim, b: &Dim| a.complexity() * (b.terms().len() + 1);
            let bound = spread(&product, &factor) + spread(&factor, &product);
            self.check_simple(bound <= MOST_FACTORS)?;
            product = product * factor;
        }
        Ok(product)
    }

    fn factor(&mut self, declared: &Sizes, depth: usize) -> Result<Dim> {
        let start = *self;
        match self.peek() {
            Some('-' | '0'..='9') => return Ok(self.integer::<i64>()?.into()),
            Some('"' | 'a'..='z' | 'A'..='Z' | '_') => {}
            _ => return Err(self.expected("an extent")),
        }
        let name = self.name()?;
        if name != "div" || !self.eat("(") {
            let undeclared =
                || start.error(format_args!("the dimension {} is not declared", Name(&name)));
            return Ok(Dim::symbol(
                declared.get_key_value(&*name).ok_or_else(undeclared)?.0.clone(),
            ));
        }
        start.check_simple(depth < DEEPEST)?;
        let dividend = self.sum(declared, depth + 1)?;
        self.expect(",")?;
        let at_divisor = *self;
        let divisor = self.integer()?;
        if divisor <= 0 {
            return Err(at_divisor.error("a divisor must be positive"));
        }
        self.expect(")")?;
        Ok(dividend.div_floor(divisor))
    }

    pub fn is_at_digit(self) -> bool {
        self.peek().is_some_and(|c| c.is_ascii_digit())
    }

    fn check_simple(self, is_simple: bool) -> Result<()> {
        if is_simple {
            Ok(())
        } else {
            Err(self.locate(error!(Limit, "the extent is too complex")))
        }
    }
}

/// A guard as people write it: `n <= 512`, and not `-n >= -512`.
pub(super) fn print_guard(guard: &Guard) -> String {
    match guard {
        Guard::NonNegative(dim) if dim.terms().iter().all(|term| term.coefficient < 0) => {
            format!("{} <= {}", Dim::from(dim.constant_term()) - dim, dim.constant_term())
        }
        _ => guard.to_string(),
    }
}
