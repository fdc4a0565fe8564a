//! Vector arithmetic for the kernels that serve both f32 and f64.

use std::marker::PhantomData;
use std::ops::{Add, Div, Mul, Sub};

use crate::reference::Primitive;
use crate::simd::{MAX_LANES, Simd};

/// f32 or f64.
pub trait Real:
    Primitive
    + Default
    + Into<f64>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    /// The nearest one to `x`.
    fn of(x: f64) -> Self;
}

impl Real for f32 {
    #[inline(always)]
    fn of(x: f64) -> Self {
        x as Self
    }
}

impl Real for f64 {
    #[inline(always)]
    fn of(x: f64) -> Self {
        x
    }
}

/// The part of [`Simd`] that does not depend on the width of a lane. Each item means what it
/// means there.
pub trait Reals: Copy {
    const LANES: usize;
    type Scalar: Real;
    type Vector: Copy;

    fn enabled(self, body: impl FnOnce());
    unsafe fn load(self, from: *const Self::Scalar, count: usize) -> Self::Vector;
    unsafe fn store(self, to: *mut Self::Scalar, count: usize, x: Self::Vector);
    fn splat(self, x: Self::Scalar) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn transpose(self, square: &mut [Self::Vector; MAX_LANES]);
}

/// Defines methods as expressions.
macro_rules! methods {
    ($this:ident: $($name:ident($($operand:ident: $type:ident),*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($this, $($operand: Self::$type),*) -> Self::Vector {
            $body
        }
    )*};
}

/// The f32 vectors of an instruction set.
#[derive(Clone, Copy)]
pub struct Singles<S>(pub S);

impl<S: Simd> Reals for Singles<S> {
    const LANES: usize = S::LANES;
    type Scalar = f32;
    type Vector = S::Vector;

    #[inline(always)]
    fn enabled(self, body: impl FnOnce()) {
        self.0.enabled(body);
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32, count: usize) -> S::Vector {
        // SAFETY: the caller vouches for the elements.
        unsafe { self.0.load(from, count) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, count: usize, x: S::Vector) {
        // SAFETY: the caller vouches for the elements.
        unsafe { self.0.store(to, count, x) }
    }

    methods! { self:
        splat(x: Scalar) = self.0.splat(x);
        add(a: Vector, b: Vector) = self.0.add(a, b);
        sub(a: Vector, b: Vector) = self.0.sub(a, b);
        mul(a: Vector, b: Vector) = self.0.mul(a, b);
        max(a: Vector, b: Vector) = self.0.max(a, b);
        mul_add(a: Vector, b: Vector, c: Vector) = self.0.mul_add(a, b, c);
    }

    #[inline(always)]
    fn transpose(self, square: &mut [S::Vector; MAX_LANES]) {
        self.0.transpose(square);
    }
}

/// One number at a time.
#[derive(Clone, Copy, Default)]
pub struct OneLane<T>(PhantomData<T>);

impl<T: Real> Reals for OneLane<T> {
    const LANES: usize = 1;
    type Scalar = T;
    type Vector = T;

    #[inline(never)]
    fn enabled(self, body: impl FnOnce()) {
        body();
    }

    #[inline(always)]
    unsafe fn load(self, from: *const T, count: usize) -> T {
        // SAFETY: the caller vouches for the element.
        if count == 0 { T::of(0.0) } else { unsafe { from.read_unaligned() } }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut T, count: usize, x: T) {
        if count > 0 {
            // SAFETY: the caller vouches for the element.
            unsafe { to.write_unaligned(x) }
        }
    }

    methods! { self:
        splat(x: Scalar) = x;
        add(a: Vector, b: Vector) = a + b;
        sub(a: Vector, b: Vector) = a - b;
        mul(a: Vector, b: Vector) = a * b;
        max(a: Vector, b: Vector) = a.greater(b);
        mul_add(a: Vector, b: Vector, c: Vector) = a * b + c;
    }

    #[inline(always)]
    fn transpose(self, _: &mut [T; MAX_LANES]) {}
}
