//! The vector operations that kernels are written in.
//!
//! An intrinsic is inlined only into a function that has its CPU feature. So everything between
//! [`Token::enabled`] and an intrinsic, closures included, is `#[inline(always)]`.

use graphc_ir::Element;

use crate::vector::math;

/// No vector has more lanes.
pub const MAX_LANES: usize = 16;

/// A value that proves that this CPU has an instruction set.
pub trait Token: Copy {
    /// # Safety
    /// This CPU has the instruction set.
    unsafe fn new() -> Self;

    /// Runs `body` in a function of its own, which is compiled for the instruction set.
    fn enabled(self, body: impl FnOnce());
}

/// Declares a [`Token`] for some target features.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! token {
    ($(#[$doc:meta])* $name:ident = $features:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name(());

        impl $crate::simd::Token for $name {
            #[inline(always)]
            unsafe fn new() -> Self {
                Self(())
            }

            #[inline(always)]
            fn enabled(self, body: impl FnOnce()) {
                #[target_feature(enable = $features)]
                #[inline(never)]
                unsafe fn run(body: impl FnOnce()) {
                    body()
                }
                // SAFETY: `self` proves the features.
                unsafe { run(body) }
            }
        }
    };
}

/// Defines methods of [`Simd`] as expressions of intrinsics that touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($operand:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($operand: $type),*) -> $result {
            // SAFETY: `self` proves the features.
            unsafe { $body }
        }
    )*};
}

/// A loop of at most 8 turns that is always unrolled, so that what it indexes stays in registers.
macro_rules! unrolled {
    (for $index:ident in 0..$count:expr => $body:expr) => {
        unrolled!(@ $index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (@ $index:ident, $count:expr, $body:expr, $($turn:literal)*) => {{$(
        if const { $turn < $count } {
            // The remainder keeps the turns that are compiled away within bounds, for the lints.
            let $index: usize = const { $turn % $count };
            $body;
        }
    )*}};
}

/// Runs a body for each vector of `start..end`, given its first column and its count of lanes.
/// The body is compiled twice, so that the count is a constant for every vector but the last.
macro_rules! for_vectors {
    ($simd:ty, ($column:ident, $count:ident) in $range:expr => $body:expr) => {{
        let std::ops::Range { start: mut $column, end } = $range;
        let tail = (end - $column) % <$simd>::LANES;
        while $column < end - tail {
            let $count = <$simd>::LANES;
            $body;
            $column += $count;
        }
        if tail > 0 {
            let $count = tail;
            $body;
        }
    }};
}

/// Operations on vectors of 32-bit lanes. A lane is an f32 unless the operation says otherwise.
pub trait Simd: Token {
    /// The lanes in a vector.
    const LANES: usize;
    /// A vector.
    type Vector: Copy;
    /// A truth for each lane.
    type Mask: Copy;

    /// Reads `count` elements of up to 32 bits: floats as f32 and the rest as i32. The other
    /// lanes are 0.
    ///
    /// # Safety
    /// The elements can be read, aligned or not, and `count` is at most `LANES`.
    unsafe fn load<T: Element>(self, from: *const T, count: usize) -> Self::Vector;
    /// The reverse of [`load`](Self::load). Floats round ties to even and integers wrap.
    ///
    /// # Safety
    /// The elements can be written, aligned or not, and `count` is at most `LANES`.
    unsafe fn store<T: Element>(self, to: *mut T, count: usize, x: Self::Vector);

    /// `x` in every lane.
    fn splat(self, x: f32) -> Self::Vector;
    /// `a + b`.
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a − b`.
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a · b`.
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a / b`.
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a · b + c`. Only portable vectors round twice.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `√x`.
    fn sqrt(self, x: Self::Vector) -> Self::Vector;
    /// Rounds down.
    fn floor(self, x: Self::Vector) -> Self::Vector;
    /// Rounds ties to even.
    fn round(self, x: Self::Vector) -> Self::Vector;
    /// The greater. It is NaN if `x` is, and may be `x` if only `low` is.
    fn at_least(self, x: Self::Vector, low: Self::Vector) -> Self::Vector;
    /// The lesser. It is NaN if `x` is, and may be `x` if only `high` is.
    fn at_most(self, x: Self::Vector, high: Self::Vector) -> Self::Vector;

    /// Bitwise and.
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Bitwise or.
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Bitwise exclusive or.
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The wrapping sum of i32 lanes.
    fn int_add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The wrapping difference of i32 lanes.
    fn int_sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The wrapping product of i32 lanes.
    fn int_mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The greater of i32 lanes.
    fn int_max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Shifts i32 lanes by fewer than 32 bits.
    fn shift_left(self, x: Self::Vector, bits: i32) -> Self::Vector;
    /// Shifts i32 lanes by fewer than 32 bits, keeping their sign.
    fn shift_right(self, x: Self::Vector, bits: i32) -> Self::Vector;
    /// From i32 to f32.
    fn int_to_float(self, x: Self::Vector) -> Self::Vector;
    /// From f32 to i32, towards zero. A lane out of range gives anything.
    fn truncate_to_int(self, x: Self::Vector) -> Self::Vector;

    /// `a < b`.
    fn less(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    /// `a ≤ b`.
    fn less_equal(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    /// `a = b`.
    fn equal(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    /// Whether each lane is NaN.
    fn is_nan(self, x: Self::Vector) -> Self::Mask;
    /// True in the first `count` lanes.
    fn first(self, count: usize) -> Self::Mask;
    /// `a` where the mask is true, and `b` elsewhere.
    fn select(self, mask: Self::Mask, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// A bit for each lane, from the lowest.
    fn bits(self, mask: Self::Mask) -> u32;

    /// The sum of the lanes.
    fn total(self, x: Self::Vector) -> f32;
    /// The sum of each vector's lanes, all added in the same order.
    fn totals(self, x: [Self::Vector; 4]) -> [f32; 4];
    /// The greatest lane. With a NaN, it is any lane.
    fn greatest(self, x: Self::Vector) -> f32;
    /// Transposes the first `LANES` vectors.
    fn transpose(self, square: &mut [Self::Vector; MAX_LANES]);

    /// Zero in every lane, as f32 and as i32.
    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    /// An i32 in every lane.
    #[inline(always)]
    fn int_splat(self, x: i32) -> Self::Vector {
        self.splat(f32::from_bits(x as u32))
    }

    /// [`mul_add`](Self::mul_add) with the same `b` in every lane.
    #[inline(always)]
    fn scale_add(self, a: Self::Vector, b: f32, c: Self::Vector) -> Self::Vector {
        self.mul_add(a, self.splat(b), c)
    }

    /// The greater, or NaN if either is.
    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.select(self.is_nan(b), b, self.at_least(a, b))
    }

    /// The lesser, or NaN if either is.
    #[inline(always)]
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.select(self.is_nan(b), b, self.at_most(a, b))
    }

    /// Keeps within two bounds, and lets NaN through.
    #[inline(always)]
    fn clamp(self, x: Self::Vector, low: f32, high: f32) -> Self::Vector {
        self.at_most(self.at_least(x, self.splat(low)), self.splat(high))
    }

    /// The first `count` lanes of `x`, and `filler` in the others.
    #[inline(always)]
    fn keep(self, count: usize, x: Self::Vector, filler: Self::Vector) -> Self::Vector {
        if count == Self::LANES { x } else { self.select(self.first(count), x, filler) }
    }

    /// `x · 2ⁿ`, for `x` near 1 and a whole `n` within ±250.
    #[inline(always)]
    fn times_power_of_two(self, x: Self::Vector, n: Self::Vector) -> Self::Vector {
        math::times_power_of_two(self, x, n)
    }

    /// `2^(x · rate)` for `x ≤ 0` and a positive `rate`, within 4 ULP once that product is
    /// rounded. It is exactly 1 at 0, and exactly 0 for an exponent below −127.
    #[inline(always)]
    fn decay(self, x: Self::Vector, rate: f32) -> Self::Vector {
        math::decay(self, x, rate)
    }

    /// GELU within 4 ULP of `x`.
    #[inline(always)]
    fn gelu(self, x: Self::Vector) -> Self::Vector {
        math::gelu(self, x)
    }
}
