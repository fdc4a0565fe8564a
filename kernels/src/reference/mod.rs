//! The rows that run on any CPU. Between them they accept every routine.

mod cast;
mod map;
mod number;
mod portable;
mod reduce;
mod sort;

use graphc_ir::{Element, Reduction};
use graphc_plan::machine::{NormStrategy, Routine, WindowKind};
use half::{bf16, f16};
use libm::Libm;
use number::{Integer, gelu, gelu_tanh, sigmoid};
use portable::{Bf16Singles, PlainDot, Portable, SignedBytes, UnsignedBytes};

use crate::gemm::doubles;
use crate::gemm::floats::Floats;
use crate::table::Table;
use crate::vector::{fft, norm, roi_align, window};
pub use number::Primitive;

/// Declares maps, one `Function(operands) -> result = expression;` each.
macro_rules! maps {
    ($table:ident, $subject:ty: $($function:ident($($operand:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {
        rows! { [$table, Reference, Portable<1>, all()] $(
            map_routine!($function, $subject, $result) => maps!(@kernel ($($operand: $type),*) -> $result = $body);
        )*}
    };
    (@kernel ($($operand:ident: $type:ty),*) -> $result:ty = $body:expr) => {
        std::convert::identity(|_, arguments| {
            #[allow(clippy::needless_range_loop)]
            fn run(y: &mut [$result], $($operand: &[$type]),*) {
                for (index, y) in y.iter_mut().enumerate().take(usize::MAX$(.min($operand.len()))*) {
                    $(let $operand = $operand[index];)*
                    *y = $body;
                }
            }
            map::map(arguments, &[$(size_of::<$type>()),*], size_of::<$result>(), |y, from, count| {
                let [$($operand,)* ..] = from;
                run(
                    std::slice::from_raw_parts_mut(y.cast(), count),
                    $(std::slice::from_raw_parts($operand.cast(), count)),*
                )
            })
        })
    };
}

/// Runs `declarations` with `T` as each type in turn.
macro_rules! for_types {
    ($alias:ident in [$($type:ty),*] $declarations:block) => {$({
        type $alias = $type;
        $declarations
    })*};
}

/// Adds them to the table.
pub fn declare(table: &mut Table) {
    declare_casts(table);
    declare_arithmetic(table);
    declare_integer_functions(table);
    declare_float_functions(table);
    declare_reductions(table);

    block_rows!([table, Reference, Portable<4>, all()]);
    rows! { [table, Reference, Portable<1>, all()]
        Routine::Lookup => map::look_up;
        Routine::DoubleMatMul => doubles::multiply;
        Routine::Fft { dtype: f64::DTYPE } => fft::doubles;
        Routine::RoiAlign { dtype: f64::DTYPE } => roi_align::doubles;
        Routine::Norm { centered: true, strategy: NormStrategy::Scalar } => norm::blocked::<_, true>;
        Routine::Norm { centered: false, strategy: NormStrategy::Scalar } => norm::blocked::<_, false>;
    }
    for_types!(T in [u16, u32, u64, i16, i32, i64, f64] {
        rows! { [table, Reference, Portable<1>, all()]
            Routine::Window { kind: WindowKind::Max, dtype: T::DTYPE } => window::plain_max::<_, T, 1>;
        }
    });

    narrow_rows! { [table, Reference, Portable<8>, all()] Portable<8>, 2 or 2 x 1 x 8 }
    block_microkernels! { [table, Reference, Portable<8>, all()] 1 x 1 x 8 => PlainDot, PlainDot }
    packs! { [table, Reference, Portable<8>, all()]
        F32 / 1, 1 x 8;
        BF16 / 1, 1 x 8;
        I8 / 1, 1 x 8;
    }
    microkernels! { [table, Reference, Portable<8>, all()]
        F32 * F32 / 1, 4 x 1 x 8 => Floats<Portable<8>, f32>;
        BF16 * BF16 / 1, 2 x 1 x 8 => Bf16Singles;
        U8 * I8 / 1, 4 x 1 x 8 => UnsignedBytes;
        I8 * I8 / 1, 4 x 1 x 8 => SignedBytes;
    }
}

fn declare_casts(table: &mut Table) {
    for_types!(X in [bool, u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64] {
        for_types!(Y in [bool, u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64] {
            maps! { table, X: Cast(x: X) -> Y = cast::cast(x); }
        });
    });
}

fn declare_arithmetic(table: &mut Table) {
    for_types!(T in [bool, u8, u16, u32, u64, i8, i16, i32, i64, f32, f64] {
        maps! { table, T:
            Equal(a: T, b: T) -> bool = a == b;
            Select(truth: bool, a: T, b: T) -> T = if truth { a } else { b };
        }
    });
    for_types!(T in [u8, u16, u32, u64, i8, i16, i32, i64, f32, f64] {
        maps! { table, T:
            Min(a: T, b: T) -> T = a.lesser(b);
            Max(a: T, b: T) -> T = a.greater(b);
            Less(a: T, b: T) -> bool = a < b;
            LessEqual(a: T, b: T) -> bool = a <= b;
        }
    });
}

fn declare_integer_functions(table: &mut Table) {
    for_types!(T in [bool, u8, u16, u32, u64, i8, i16, i32, i64] {
        maps! { table, T:
            Not(x: T) -> T = !x;
            And(a: T, b: T) -> T = a & b;
            Or(a: T, b: T) -> T = a | b;
            Xor(a: T, b: T) -> T = a ^ b;
        }
    });
    for_types!(T in [u8, u16, u32, u64, i8, i16, i32, i64] {
        maps! { table, T:
            Neg(x: T) -> T = x.wrapping_neg();
            Abs(x: T) -> T = x.abs_diff(0) as T;
            Sign(x: T) -> T = x.cmp(&0) as T;
            Add(a: T, b: T) -> T = a.wrapping_add(b);
            Sub(a: T, b: T) -> T = a.wrapping_sub(b);
            Mul(a: T, b: T) -> T = a.wrapping_mul(b);
            MulAdd(a: T, b: T, c: T) -> T = a.wrapping_mul(b).wrapping_add(c);
            Div(a: T, b: T) -> T = if b == 0 { 0 } else { a.wrapping_div(b) };
            Rem(a: T, b: T) -> T = if b == 0 { 0 } else { a.wrapping_rem(b) };
            Pow(a: T, b: T) -> T = number::power(a.into(), b.into()) as T;
            Shl(a: T, b: T) -> T = a.unbounded_shl(b.shift_count());
            Shr(a: T, b: T) -> T = a.unbounded_shr(b.shift_count());
        }
    });
    for_types!(T in [u8, u16, u32, i8, i16, i32] {
        maps! { table, T:
            Quantize(x: f32, scale: f32, zero: T) -> T = number::quantize(x / scale, zero.into()) as T;
            Dequantize(q: T, scale: f32, zero: T) -> f32 = (i64::from(q) - i64::from(zero)) as f32 * scale;
        }
    });
}

// The composite functions work in f64, which for one of the two types needs no conversion.
#[allow(clippy::useless_conversion, clippy::unnecessary_cast)]
fn declare_float_functions(table: &mut Table) {
    for_types!(T in [f32, f64] {
        maps! { table, T:
            Neg(x: T) -> T = -x;
            Abs(x: T) -> T = x.abs();
            Sign(x: T) -> T = if x == 0.0 { 0.0 } else { x.signum() };
            Floor(x: T) -> T = x.floor();
            Ceil(x: T) -> T = x.ceil();
            Round(x: T) -> T = x.round_ties_even();
            Sqrt(x: T) -> T = x.sqrt();
            Exp(x: T) -> T = Libm::<T>::exp(x);
            Log(x: T) -> T = Libm::<T>::log(x);
            Log1p(x: T) -> T = Libm::<T>::log1p(x);
            Erf(x: T) -> T = Libm::<T>::erf(x);
            Tanh(x: T) -> T = Libm::<T>::tanh(x);
            Sin(x: T) -> T = Libm::<T>::sin(x);
            Cos(x: T) -> T = Libm::<T>::cos(x);
            Tan(x: T) -> T = Libm::<T>::tan(x);
            Asin(x: T) -> T = Libm::<T>::asin(x);
            Acos(x: T) -> T = Libm::<T>::acos(x);
            Atan(x: T) -> T = Libm::<T>::atan(x);
            Sinh(x: T) -> T = Libm::<T>::sinh(x);
            Cosh(x: T) -> T = Libm::<T>::cosh(x);
            Asinh(x: T) -> T = Libm::<T>::asinh(x);
            Acosh(x: T) -> T = if x < 1.0 { T::NAN } else { Libm::<T>::acosh(x) };
            Atanh(x: T) -> T = Libm::<T>::atanh(x);
            Sigmoid(x: T) -> T = sigmoid(x.into()) as T;
            Gelu(x: T) -> T = gelu(x.into()) as T;
            GeluTanh(x: T) -> T = gelu_tanh(x.into()) as T;
            Silu(x: T) -> T = x * sigmoid(x.into()) as T;
            SiluMul(a: T, b: T) -> T = a * sigmoid(a.into()) as T * b;
            IsNan(x: T) -> bool = x.is_nan();
            Add(a: T, b: T) -> T = a + b;
            Sub(a: T, b: T) -> T = a - b;
            Mul(a: T, b: T) -> T = a * b;
            Div(a: T, b: T) -> T = a / b;
            Rem(a: T, b: T) -> T = a % b;
            Pow(a: T, b: T) -> T = Libm::<T>::pow(a, b);
            MulAdd(a: T, b: T, c: T) -> T = a * b + c;
        }
    });
}

fn declare_reductions(table: &mut Table) {
    use Reduction::*;
    use Routine::{Reduce, Scan, Sort, Top};
    for_types!(T in [u8, u16, u32, u64, i8, i16, i32, i64, f32, f64] {
        let dtype = T::DTYPE;
        rows! { [table, Reference, Portable<1>, all()]
            Reduce { reduction: Sum, dtype } => reduce::reduce::<T, reduce::Sum, false>;
            Reduce { reduction: Product, dtype } => reduce::reduce::<T, reduce::Product, false>;
            Reduce { reduction: Min, dtype } => reduce::reduce::<T, reduce::Extreme<false>, false>;
            Reduce { reduction: Max, dtype } => reduce::reduce::<T, reduce::Extreme<true>, false>;
            Reduce { reduction: ArgMin, dtype } => reduce::reduce::<T, reduce::Position<false>, false>;
            Reduce { reduction: ArgMax, dtype } => reduce::reduce::<T, reduce::Position<true>, false>;
            Scan { reduction: Sum, dtype } => reduce::reduce::<T, reduce::Sum, true>;
            Scan { reduction: Product, dtype } => reduce::reduce::<T, reduce::Product, true>;
            Scan { reduction: Min, dtype } => reduce::reduce::<T, reduce::Extreme<false>, true>;
            Scan { reduction: Max, dtype } => reduce::reduce::<T, reduce::Extreme<true>, true>;
            Scan { reduction: ArgMin, dtype } => reduce::reduce::<T, reduce::Position<false>, true>;
            Scan { reduction: ArgMax, dtype } => reduce::reduce::<T, reduce::Position<true>, true>;
            Sort { descending: false, dtype } => sort::sort::<T, false>;
            Sort { descending: true, dtype } => sort::sort::<T, true>;
            Top { descending: false, dtype } => sort::top::<T, false>;
            Top { descending: true, dtype } => sort::top::<T, true>;
        }
    });
}
