//! Kernels that are written once, over [`Simd`](crate::simd::Simd).
//!
//! Each is unsafe for the one reason: its arguments must be as [`abi`](crate::abi) and
//! [`Routine`](graphc_plan::machine::Routine) describe them. Comments call that "the contract".

pub mod across;
pub mod attention;
pub mod coefficients;
pub mod convert;
pub mod copy;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod doubles;
pub mod fft;
pub mod map;
pub mod math;
pub mod norm;
pub mod reals;
pub mod reduce;
pub mod roi_align;
pub mod rotary;
pub mod softmax;
pub mod suppression;
pub mod window;

/// Declares the block kernels that every implementation of `Simd` has.
macro_rules! block_rows {
    ($set:tt) => {{
        use graphc_ir::DType::{F32, I8, U8};
        use graphc_plan::machine::{NormStrategy::*, Routine::*, WindowKind};
        use graphc_ir::{Function, Reduction, RowFunction};
        rows! { $set
            Copy { size: 1 } => $crate::vector::copy::copy::<_, u8>;
            Copy { size: 2 } => $crate::vector::copy::copy::<_, u16>;
            Copy { size: 4 } => $crate::vector::copy::copy::<_, u32>;
            Copy { size: 8 } => $crate::vector::copy::copy::<_, u64>;
            Clamped { function: Function::Add } => $crate::vector::map::clamped_sum;
            Clamped { function: Function::MulAdd } => $crate::vector::map::clamped_mul_add;
            Clamped { function: Function::Max } => $crate::vector::map::clamped_max;
            AddQuantized { dtype: U8 } => $crate::vector::convert::add_quantized::<_, u8>;
            AddQuantized { dtype: I8 } => $crate::vector::convert::add_quantized::<_, i8>;
            ReduceAcross { reduction: Reduction::Sum } => $crate::vector::across::reduce::<_, $crate::vector::across::Sum>;
            ReduceAcross { reduction: Reduction::Min } => $crate::vector::across::reduce::<_, $crate::vector::across::LaneExtreme<false>>;
            ReduceAcross { reduction: Reduction::Max } => $crate::vector::across::reduce::<_, $crate::vector::across::LaneExtreme<true>>;
            ReduceAcross { reduction: Reduction::ArgMin } => $crate::vector::across::reduce::<_, $crate::vector::across::LanePosition<false>>;
            ReduceAcross { reduction: Reduction::ArgMax } => $crate::vector::across::reduce::<_, $crate::vector::across::LanePosition<true>>;
            Norm { centered: true, strategy: AlongRow } => $crate::vector::norm::along_row::<_, true>;
            Norm { centered: false, strategy: AlongRow } => $crate::vector::norm::along_row::<_, false>;
            Norm { centered: true, strategy: AcrossRows } => $crate::vector::norm::across_rows::<_, true>;
            Norm { centered: false, strategy: AcrossRows } => $crate::vector::norm::across_rows::<_, false>;
            Norm { centered: true, strategy: Blocked } => $crate::vector::norm::blocked::<_, true>;
            Norm { centered: false, strategy: Blocked } => $crate::vector::norm::blocked::<_, false>;
            Row(RowFunction::Softmax) => $crate::vector::softmax::softmax;
            Row(RowFunction::LogSoftmax) => $crate::vector::softmax::log_softmax;
            AttentionWeights => $crate::vector::attention::attention_weights;
            MergeAttention => $crate::vector::attention::merge_attention;
            LiveKeys => $crate::vector::attention::live_keys;
            Row(RowFunction::Rotary) => $crate::vector::rotary::rotary;
            Fft { dtype: F32 } => $crate::vector::fft::singles;
            NonMaxSuppression => $crate::vector::suppression::suppress;
            RoiAlign { dtype: F32 } => $crate::vector::roi_align::singles;
            QuantizeRows => $crate::vector::convert::quantize_rows;
            PackRows(graphc_plan::machine::RowFormat::Blocks) => $crate::gemm::blocks::pack_rows;
            Window { kind: WindowKind::Max, dtype: F32 } => $crate::vector::window::max;
            Window { kind: WindowKind::Max, dtype: U8 } => $crate::vector::window::plain_max::<_, u8, 64>;
            Window { kind: WindowKind::Max, dtype: I8 } => $crate::vector::window::plain_max::<_, i8, 64>;
            Window { kind: WindowKind::Sum, dtype: F32 } => $crate::vector::window::sum;
            Window { kind: WindowKind::Weighted, dtype: F32 } => $crate::vector::window::weighted::<_, f32>;
            Window { kind: WindowKind::Weighted, dtype: U8 } => $crate::vector::window::weighted::<_, u8>;
            Window { kind: WindowKind::Weighted, dtype: I8 } => $crate::vector::window::weighted::<_, i8>;
        }
    }};
}

/// Declares maps, one `Function(operands) -> result = |token| expression;` each.
macro_rules! vector_maps {
    ($set:tt $($function:ident($($operand:ident: $type:ty),*) -> $result:ty = |$s:ident| $body:expr;)*) => {
        rows! { $set $(
            map_routine!($function, <($($type,)*) as $crate::vector::map::Subject>::Type, $result) =>
                vector_maps!(@kernel $set ($($operand: $type),*) -> $result = |$s| $body);
        )*}
    };
    (@kernel [$table:ident, $isa:ident, $token:ty, $compiled:meta] ($($operand:ident: $type:ty),*) -> $result:ty = |$s:ident| $body:expr) => {
        std::convert::identity(#[inline(always)] |$s: $token, arguments| {
            #[allow(unused_imports)]
            use $crate::{simd::Simd, vector::{convert, math}};
            $crate::vector::map::map::<_, ($($type,)*), $result, _>(
                $s,
                arguments,
                #[inline(always)] |[$($operand),*]| $body,
            )
        })
    };
}

/// Declares maps of f64, one `Function => function;` each.
macro_rules! double_maps {
    ($set:tt $($function:ident => $scalar:ident;)*) => {
        rows! { $set $(
            map_routine!($function, f64, f64) => std::convert::identity(#[inline(always)] |_, arguments| {
                use $crate::vector::doubles;
                doubles::map(arguments, #[inline(always)] |x| doubles::$scalar(x))
            });
        )*}
    };
}

/// Declares every block kernel of a real vector instruction set.
macro_rules! vector_rows {
    ($set:tt) => {{
        use graphc_plan::machine::Routine::Reduce;
        use graphc_ir::{DType::F32, Reduction};
        block_rows!($set);
        rows! { $set
            graphc_plan::machine::Routine::DoubleMatMul => $crate::gemm::doubles::multiply;
            Reduce { reduction: Reduction::Sum, dtype: F32 } => $crate::vector::reduce::sum;
            Reduce { reduction: Reduction::Min, dtype: F32 } => $crate::vector::reduce::extreme::<_, false>;
            Reduce { reduction: Reduction::Max, dtype: F32 } => $crate::vector::reduce::extreme::<_, true>;
            Reduce { reduction: Reduction::ArgMin, dtype: F32 } => $crate::vector::reduce::position::<_, false>;
            Reduce { reduction: Reduction::ArgMax, dtype: F32 } => $crate::vector::reduce::position::<_, true>;
        }
        double_maps! { $set
            Exp => exp;
            Tanh => tanh;
            Sigmoid => sigmoid;
        }
        vector_maps! { $set
            Add(a: f32, b: f32) -> f32 = |s| s.add(a, b);
            Sub(a: f32, b: f32) -> f32 = |s| s.sub(a, b);
            Mul(a: f32, b: f32) -> f32 = |s| s.mul(a, b);
            Div(a: f32, b: f32) -> f32 = |s| s.div(a, b);
            Min(a: f32, b: f32) -> f32 = |s| s.min(a, b);
            Max(a: f32, b: f32) -> f32 = |s| s.max(a, b);
            MulAdd(a: f32, b: f32, c: f32) -> f32 = |s| s.mul_add(a, b, c);
            Neg(x: f32) -> f32 = |s| math::neg(s, x);
            Abs(x: f32) -> f32 = |s| math::abs(s, x);
            Sqrt(x: f32) -> f32 = |s| s.sqrt(x);
            Floor(x: f32) -> f32 = |s| s.floor(x);
            Ceil(x: f32) -> f32 = |s| math::neg(s, s.floor(math::neg(s, x)));
            Round(x: f32) -> f32 = |s| s.round(x);
            Exp(x: f32) -> f32 = |s| math::exp(s, x);
            Log(x: f32) -> f32 = |s| math::log(s, x);
            Sin(x: f32) -> f32 = |s| math::sine::<_, false>(s, x);
            Cos(x: f32) -> f32 = |s| math::sine::<_, true>(s, x);
            Erf(x: f32) -> f32 = |s| math::erf(s, x);
            Tanh(x: f32) -> f32 = |s| math::tanh(s, x);
            Sigmoid(x: f32) -> f32 = |s| math::sigmoid(s, x);
            Gelu(x: f32) -> f32 = |s| s.gelu(x);
            GeluTanh(x: f32) -> f32 = |s| math::gelu_tanh(s, x);
            Silu(x: f32) -> f32 = |s| math::silu(s, x);
            SiluMul(a: f32, b: f32) -> f32 = |s| s.mul(math::silu(s, a), b);
            Select(truth: bool, a: f32, b: f32) -> f32 = |s| s.select(convert::to_mask(s, truth), a, b);
            IsNan(x: f32) -> bool = |s| convert::to_bool(s, s.is_nan(x));
            Equal(a: f32, b: f32) -> bool = |s| convert::to_bool(s, s.equal(a, b));
            Less(a: f32, b: f32) -> bool = |s| convert::to_bool(s, s.less(a, b));
            LessEqual(a: f32, b: f32) -> bool = |s| convert::to_bool(s, s.less_equal(a, b));
            Cast(x: f32) -> u8 = |s| convert::to_byte::<_, u8>(s, x);
            Cast(x: f32) -> i8 = |s| convert::to_byte::<_, i8>(s, x);
            Cast(x: f32) -> i32 = |s| convert::to_i32(s, x);
            Cast(x: f32) -> half::bf16 = |s| x;
            Cast(x: f32) -> half::f16 = |s| x;
            Cast(x: bool) -> f32 = |s| s.int_to_float(x);
            Cast(x: u8) -> f32 = |s| s.int_to_float(x);
            Cast(x: i8) -> f32 = |s| s.int_to_float(x);
            Cast(x: i32) -> f32 = |s| s.int_to_float(x);
            Cast(x: half::bf16) -> f32 = |s| x;
            Cast(x: half::f16) -> f32 = |s| x;
            Cast(x: u8) -> i16 = |s| x;
            Cast(x: i8) -> i16 = |s| x;
            Cast(x: i32) -> i16 = |s| x;
            Cast(x: u8) -> i32 = |s| x;
            Cast(x: i8) -> i32 = |s| x;
            Quantize(x: f32, scale: f32, zero: u8) -> u8 = |s| convert::quantize::<_, u8>(s, x, scale, zero);
            Quantize(x: f32, scale: f32, zero: i8) -> i8 = |s| convert::quantize::<_, i8>(s, x, scale, zero);
            Add(a: i32, b: i32) -> i32 = |s| s.int_add(a, b);
            Sub(a: i32, b: i32) -> i32 = |s| s.int_sub(a, b);
            Mul(a: i32, b: i32) -> i32 = |s| s.int_mul(a, b);
            MulAdd(a: i32, b: i32, c: i32) -> i32 = |s| s.int_add(s.int_mul(a, b), c);
            Xor(a: u8, b: u8) -> u8 = |s| s.xor(a, b);
            Xor(a: i8, b: i8) -> i8 = |s| s.xor(a, b);
            Dequantize(q: u8, scale: f32, zero: u8) -> f32 = |s| convert::dequantize(s, q, scale, zero);
            Dequantize(q: i8, scale: f32, zero: i8) -> f32 = |s| convert::dequantize(s, q, scale, zero);
        }
    }};
}
