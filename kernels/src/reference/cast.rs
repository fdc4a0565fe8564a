//! `Cast` between any two types, with one rounding at most.

use half::{bf16, f16};

/// Any element, without loss. Inlining removes the tag.
#[derive(Clone, Copy)]
pub enum Exact {
    Signed(i64),
    Unsigned(u64),
    Single(f32),
    Double(f64),
}

/// A type that can be cast from and to.
pub trait Castable {
    /// The same value.
    fn exact(self) -> Exact;
    /// The value that `Cast` gives.
    fn nearest(value: Exact) -> Self;
}

/// `Cast`.
#[inline(always)]
pub fn cast<X: Castable, Y: Castable>(x: X) -> Y {
    Y::nearest(x.exact())
}

macro_rules! castable {
    ($($variant:ident: $($type:ty),* => |$value:ident| $nearest:expr;)*) => {$($(
        impl Castable for $type {
            #[inline(always)]
            fn exact(self) -> Exact {
                Exact::$variant(self.into())
            }

            #[inline(always)]
            fn nearest($value: Exact) -> Self {
                $nearest
            }
        }
    )*)*};
}

/// Rust's `as` means what `Cast` does.
macro_rules! native {
    ($value:ident) => {
        match $value {
            Exact::Signed(x) => x as Self,
            Exact::Unsigned(x) => x as Self,
            Exact::Single(x) => x as Self,
            Exact::Double(x) => x as Self,
        }
    };
}

castable! {
    Signed: i8, i16, i32, i64, u8, u16, u32 => |value| native!(value);
    Unsigned: u64 => |value| native!(value);
    Single: f32 => |value| native!(value);
    Double: f64 => |value| native!(value);
    Single: f16, bf16 => |value| Self::from_f32(rounded_to_odd(value));
    Signed: bool => |value| match value {
        Exact::Signed(x) => x != 0,
        Exact::Unsigned(x) => x != 0,
        Exact::Single(x) => x != 0.0,
        Exact::Double(x) => x != 0.0,
    };
}

/// The neighbouring f32 with an odd last bit, unless the value is an f32. A second rounding, to
/// fewer bits, then gives what one rounding would have.
#[inline(never)]
fn rounded_to_odd(value: Exact) -> f32 {
    let odd_double = |x: u64| match x >> 53 {
        0 => x as f64,
        _ => (x & !0x7ff | u64::from(x & 0x7ff != 0) << 11) as f64,
    };
    let double = match value {
        Exact::Single(x) => return x,
        Exact::Double(x) => x,
        Exact::Unsigned(x) => odd_double(x),
        Exact::Signed(x) => odd_double(x.unsigned_abs()).copysign(x as f64),
    };
    let single = double as f32;
    if f64::from(single) == double || double.is_nan() {
        return single;
    }
    let towards_zero = single.to_bits() - u32::from(f64::from(single).abs() > double.abs());
    f32::from_bits(towards_zero | 1)
}
