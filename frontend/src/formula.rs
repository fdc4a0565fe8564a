//! Elementwise arithmetic, written with operators: `compute(b, (of(x) * 0.5 + y).max(0.0))`.

use std::ops;

use graphc_ir::{DType, Dim, Function, Result, Value};

use crate::Tracer;

/// An expression that is yet to be built. Its operands broadcast as in NumPy.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum Formula {
    Value(Value),
    /// Takes the type of the operands beside it, or f32 if they have none; so does `Extent`.
    Number(f64),
    Extent(Dim),
    Apply(Function, Vec<Formula>),
    Cast(Box<Formula>, DType),
}

/// Starts a formula.
pub fn of(operand: impl Into<Formula>) -> Formula {
    operand.into()
}

/// Builds a formula.
pub fn compute(b: &mut Tracer, formula: Formula) -> Result<Value> {
    formula.build(b, DType::F32)
}

impl Formula {
    fn is_literal(&self) -> bool {
        matches!(self, Self::Number(_) | Self::Extent(_))
    }

    fn build(&self, b: &mut Tracer, mut literal_type: DType) -> Result<Value> {
        match self {
            Self::Value(value) => Ok(*value),
            Self::Number(number) => b.scalar(literal_type, *number),
            Self::Extent(dim) => b.extent(dim, literal_type),
            Self::Cast(operand, dtype) => {
                let operand = operand.build(b, *dtype)?;
                b.cast(operand, *dtype)
            }
            Self::Apply(function, operands) => {
                let mut values = Vec::with_capacity(operands.len());
                for (position, operand) in operands.iter().enumerate() {
                    if !operand.is_literal() {
                        let value = operand.build(b, literal_type)?;
                        if (*function, position) != (Function::Select, 0) {
                            literal_type = b.dtype(value);
                        }
                        values.push(value);
                    }
                }
                for (position, operand) in operands.iter().enumerate() {
                    if operand.is_literal() {
                        values.insert(position, operand.build(b, literal_type)?);
                    }
                }
                b.map(*function, &values)
            }
        }
    }

    /// A function of one operand.
    pub fn then(self, function: Function) -> Self {
        Self::Apply(function, vec![self])
    }

    /// A function of two operands.
    pub fn with(self, function: Function, other: impl Into<Self>) -> Self {
        Self::Apply(function, vec![self, other.into()])
    }

    /// Converted to another type.
    pub fn cast(self, dtype: DType) -> Self {
        Self::Cast(Box::new(self), dtype)
    }

    /// `yes` where this condition holds, and `no` elsewhere.
    pub fn select(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        Self::Apply(Function::Select, vec![self, yes.into(), no.into()])
    }

    /// Times a factor, which is left out if it is 1.
    pub fn scaled(self, factor: f64) -> Self {
        if factor == 1.0 { self } else { self * factor }
    }

    /// Plus a term that may be omitted.
    pub fn plus(self, term: Option<impl Into<Self>>) -> Self {
        term.into_iter().fold(self, |sum, term| sum + term)
    }

    /// The lesser of two.
    pub fn min(self, other: impl Into<Self>) -> Self {
        self.with(Function::Min, other)
    }

    /// The greater of two.
    pub fn max(self, other: impl Into<Self>) -> Self {
        self.with(Function::Max, other)
    }

    /// Raised to `low`, and then lowered to `high`.
    pub fn clamp(self, low: impl Into<Self>, high: impl Into<Self>) -> Self {
        self.max(low).min(high)
    }

    /// `self == other`.
    pub fn equals(self, other: impl Into<Self>) -> Self {
        self.with(Function::Equal, other)
    }

    /// `self < other`.
    pub fn below(self, other: impl Into<Self>) -> Self {
        self.with(Function::Less, other)
    }

    /// `self > other`.
    pub fn above(self, other: impl Into<Self>) -> Self {
        other.into().below(self)
    }

    /// `self <= other`.
    pub fn at_most(self, other: impl Into<Self>) -> Self {
        self.with(Function::LessEqual, other)
    }

    /// `self >= other`.
    pub fn at_least(self, other: impl Into<Self>) -> Self {
        other.into().at_most(self)
    }
}

macro_rules! conversions {
    ($($from:ty => $variant:ident),*) => {$(
        impl From<$from> for Formula {
            fn from(operand: $from) -> Self {
                Self::$variant(operand.into())
            }
        }
    )*};
}

conversions!(Value => Value, f64 => Number, Dim => Extent, &Dim => Extent, i64 => Extent, usize => Extent);

macro_rules! binary_operators {
    ($($operator:ident $method:ident $function:ident),*) => {$(
        impl<T: Into<Formula>> ops::$operator<T> for Formula {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.with(Function::$function, other)
            }
        }
    )*};
}

binary_operators! {
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem,
    BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr
}

impl ops::Neg for Formula {
    type Output = Self;
    fn neg(self) -> Self {
        self.then(Function::Neg)
    }
}

impl ops::Not for Formula {
    type Output = Self;
    fn not(self) -> Self {
        self.then(Function::Not)
    }
}
