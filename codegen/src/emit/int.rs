//! Integers of generated code. Arithmetic on known ones is done at once, and emits nothing.

use std::ops;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{InstBuilder, Value, types};
use cranelift_frontend::FunctionBuilder;

/// Lets an [`Int`] append instructions, without naming the builder's lifetime.
pub(super) trait Inserter {
    fn append(&self, emit: &mut dyn FnMut(&mut FunctionBuilder) -> Value) -> Value;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IntForm {
    Known(i64),
    Computed(Value),
}

/// An i64 or an address. Conditions are 0 or 1.
#[derive(Clone, Copy)]
pub(crate) struct Int<'e> {
    pub(super) code: &'e dyn Inserter,
    pub(super) form: IntForm,
}

/// What can stand on the right of an operator.
pub(crate) trait IntoInt: Copy {
    fn beside<'e>(self, left: Int<'e>) -> Int<'e>;
}

impl IntoInt for Int<'_> {
    fn beside<'e>(self, left: Int<'e>) -> Int<'e> {
        Int { form: self.form, ..left }
    }
}

impl IntoInt for usize {
    fn beside<'e>(self, left: Int<'e>) -> Int<'e> {
        left.constant(self as i64)
    }
}

impl<'e> Int<'e> {
    pub fn known(self) -> Option<i64> {
        if let IntForm::Known(value) = self.form { Some(value) } else { None }
    }

    pub fn constant(self, value: i64) -> Self {
        Self { form: IntForm::Known(value), ..self }
    }

    pub(super) fn value(self, builder: &mut FunctionBuilder) -> Value {
        match self.form {
            IntForm::Known(value) => builder.ins().iconst(types::I64, value),
            IntForm::Computed(value) => value,
        }
    }

    fn combine(
        self,
        other: impl IntoInt,
        fold: impl Fn(i64, i64) -> i64,
        emit: impl Fn(&mut FunctionBuilder, Value, Value) -> Value,
    ) -> Self {
        let other = other.beside(self);
        if let (Some(a), Some(b)) = (self.known(), other.known()) {
            return self.constant(fold(a, b));
        }
        let value = self.code.append(&mut |builder| {
            let (a, b) = (self.value(builder), other.value(builder));
            emit(builder, a, b)
        });
        Self { form: IntForm::Computed(value), ..self }
    }

    fn compare(self, condition: IntCC, other: impl IntoInt, fold: fn(&i64, &i64) -> bool) -> Self {
        let emit = |builder: &mut FunctionBuilder, a, b| {
            let holds = builder.ins().icmp(condition, a, b);
            builder.ins().uextend(types::I64, holds)
        };
        self.combine(other, |a, b| fold(&a, &b).into(), emit)
    }

    pub fn is(self, other: impl IntoInt) -> Self {
        self.compare(IntCC::Equal, other, i64::eq)
    }

    pub fn is_not(self, other: impl IntoInt) -> Self {
        self.compare(IntCC::NotEqual, other, i64::ne)
    }

    pub fn is_below(self, other: impl IntoInt) -> Self {
        self.compare(IntCC::SignedLessThan, other, i64::lt)
    }

    /// Whether this lies outside `0..extent`.
    pub fn is_outside(self, extent: Self) -> Self {
        self.compare(IntCC::UnsignedGreaterThanOrEqual, extent, |&a, &b| a as u64 >= b as u64)
    }

    /// `yes` if this condition holds, and else `no`.
    pub fn choose(self, yes: impl IntoInt, no: impl IntoInt) -> Self {
        let (yes, no) = (yes.beside(self), no.beside(self));
        match self.form {
            IntForm::Known(0) => no,
            IntForm::Computed(holds) if yes.form != no.form => {
                let value = self.code.append(&mut |builder| {
                    let (yes, no) = (yes.value(builder), no.value(builder));
                    builder.ins().select(holds, yes, no)
                });
                Self { form: IntForm::Computed(value), ..self }
            }
            _ => yes,
        }
    }

    pub fn min(self, other: impl IntoInt) -> Self {
        self.combine(other, i64::min, |builder, a, b| builder.ins().smin(a, b))
    }

    pub fn max(self, other: impl IntoInt) -> Self {
        self.combine(other, i64::max, |builder, a, b| builder.ins().smax(a, b))
    }

    pub fn div_ceil(self, divisor: impl IntoInt) -> Self {
        let divisor = divisor.beside(self);
        (self + (divisor - 1)) / divisor
    }

    pub fn next_multiple_of(self, multiple: usize) -> Self {
        self.div_ceil(multiple) * multiple
    }

    /// As `/`, for a dividend that may be negative.
    pub fn div_floor(self, divisor: usize) -> Self {
        let magnitude =
            self.is_below(0).choose(self.constant(divisor as i64 - 1) - self, self) / divisor;
        self.is_below(0).choose(self.constant(0) - magnitude, magnitude)
    }
}

impl<T: IntoInt> ops::Add<T> for Int<'_> {
    type Output = Self;
    fn add(self, other: T) -> Self {
        match (self.known(), other.beside(self).known()) {
            (Some(0), _) => other.beside(self),
            (_, Some(0)) => self,
            _ => self.combine(other, i64::wrapping_add, |builder, a, b| builder.ins().iadd(a, b)),
        }
    }
}

impl<T: IntoInt> ops::Sub<T> for Int<'_> {
    type Output = Self;
    fn sub(self, other: T) -> Self {
        match other.beside(self).known() {
            Some(0) => self,
            _ => self.combine(other, i64::wrapping_sub, |builder, a, b| builder.ins().isub(a, b)),
        }
    }
}

impl<T: IntoInt> ops::Mul<T> for Int<'_> {
    type Output = Self;
    fn mul(self, other: T) -> Self {
        match (self.known(), other.beside(self).known()) {
            (Some(0), _) | (_, Some(1)) => self,
            (Some(1), _) | (_, Some(0)) => other.beside(self),
            _ => self.combine(other, i64::wrapping_mul, |builder, a, b| builder.ins().imul(a, b)),
        }
    }
}

/// Neither operand is negative. A divisor of 0, which only empty loops have, counts as 1.
impl<T: IntoInt> ops::Div<T> for Int<'_> {
    type Output = Self;
    fn div(self, divisor: T) -> Self {
        let divisor = divisor.beside(self).max(1);
        match (self.known(), divisor.known()) {
            (Some(0), _) | (_, Some(1)) => self,
            _ => self.combine(divisor, |a, b| a / b, |builder, a, b| builder.ins().udiv(a, b)),
        }
    }
}
