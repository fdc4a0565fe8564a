//! GEMM microkernels, and the packing of their weights.
//!
//! Every panel has the same layout: step by step along K, then column by column, the `interleave`
//! weights of that step and column. Scaled weights fill a word in each step, as
//! [`floats::position`] says.

pub mod blocks;
pub mod doubles;
pub mod floats;
pub mod header;
pub mod inner_loop;
pub mod microkernel;
pub mod pack;
#[cfg(target_arch = "x86_64")]
pub mod split;
mod walk;

use graphc_ir::DType;
use graphc_plan::machine::{EpilogueOp, Microkernel, Packing, Routine};

/// All microkernels share one epilogue. Those for floats lack its first two ops.
static EPILOGUE: [EpilogueOp; 13] = [
    EpilogueOp::RowZero,
    EpilogueOp::ColumnZero,
    EpilogueOp::RowScale,
    EpilogueOp::ColumnScale,
    EpilogueOp::Bias,
    EpilogueOp::Residual,
    EpilogueOp::Clamp,
    EpilogueOp::Store(DType::F32),
    EpilogueOp::Store(DType::BF16),
    EpilogueOp::Store(DType::F16),
    EpilogueOp::Store(DType::I32),
    EpilogueOp::Store(DType::I8),
    EpilogueOp::Store(DType::U8),
];

/// The description of a microkernel.
pub fn describe(mr: usize, activations: DType, packing: Packing) -> Routine {
    let epilogue = if packing.encoding.is_integer() { &EPILOGUE } else { &EPILOGUE[2..] };
    Routine::Gemm(Microkernel { mr, activations, packing, epilogue })
}

/// A [`Packing`] of `vectors × lanes` columns.
macro_rules! packing {
    ($encoding:ident / $interleave:literal, $vectors:literal x $lanes:literal) => {
        graphc_plan::machine::Packing {
            encoding: graphc_plan::machine::Encoding::$encoding,
            nr: $vectors * $lanes,
            lanes: $lanes,
            interleave: $interleave,
        }
    };
}

/// Declares microkernels, one `activations * encoding / interleave, MR x vectors x lanes => inner
/// loop;` each. NR is `vectors × lanes`.
macro_rules! microkernels {
    ($set:tt $($activations:ident * $encoding:ident / $interleave:literal, $rows:literal x $vectors:literal x $lanes:literal => $inner_loop:ty;)*) => {
        rows! { $set $(
            $crate::gemm::describe(
                $rows,
                graphc_ir::DType::$activations,
                packing!($encoding / $interleave, $vectors x $lanes),
            ) => $crate::gemm::microkernel::run::<_, $inner_loop, $rows, $vectors>;
        )*}
    };
}

/// Declares how to pack, one `encoding / interleave, vectors x lanes;` each, from every type
/// that the encoding can be made of.
macro_rules! packs {
    ($set:tt $($encoding:ident / $interleave:literal, $vectors:literal x $lanes:literal;)*) => {$(
        packs!(@ $set $encoding $interleave, packing!($encoding / $interleave, $vectors x $lanes));
    )*};
    (@ $set:tt F32 $interleave:literal, $packing:expr) => {
        packs!(@from $set $packing, floats::<f32, $interleave>: f32, half::bf16, half::f16)
    };
    (@ $set:tt BF16 $interleave:literal, $packing:expr) => {
        packs!(@from $set $packing, floats::<half::bf16, $interleave>: f32, half::bf16, half::f16)
    };
    (@ $set:tt F16 $interleave:literal, $packing:expr) => {
        packs!(@from $set $packing, floats::<half::f16, $interleave>: f32, half::bf16, half::f16)
    };
    (@ $set:tt I8 $interleave:literal, $packing:expr) => {
        packs!(@from $set $packing, integers::<i8, $interleave>: i8)
    };
    (@ $set:tt U8 $interleave:literal, $packing:expr) => {
        packs!(@from $set $packing, integers::<u8, $interleave>: i8)
    };
    (@ $set:tt I7 $interleave:literal, $packing:expr) => {
        packs!(@ $set I8 $interleave, $packing)
    };
    (@ $set:tt I16 $interleave:literal, $packing:expr) => {
        packs!(@from $set $packing, integers::<i16, $interleave>: i16)
    };
    (@ $set:tt $scaled:ident $interleave:literal, $packing:expr) => {
        packs!(@from $set $packing, scaled::<u32, $interleave>: u8, i8)
    };
    (@from $set:tt $packing:expr, $function:ident::<$stored:ty, $interleave:literal>: $($from:ty),*) => {
        rows! { $set $(
            graphc_plan::machine::Routine::Pack {
                packing: $packing,
                from: <$from as graphc_ir::Element>::DTYPE,
            } => $crate::gemm::pack::$function::<_, $from, $stored, $interleave>;
        )*}
    };
}

/// Declares the microkernels that take f32 activations and narrow weights, and how to pack and
/// widen those. Decoding needs registers, so the 16-bit ones have `few` rows and the scaled
/// `fewer`.
macro_rules! narrow_rows {
    ($set:tt $simd:ty, $few:literal or $fewer:literal x $vectors:literal x $lanes:literal) => {
        narrow_rows! { @narrow $set $simd, $vectors x $lanes:
            BF16 / 2, $few => $crate::gemm::floats::Bf16Pairs;
            F16 / 1, $few => half::f16;
            Scaled8 / 4, $fewer => $crate::gemm::floats::Scaled<8>;
            Scaled4 / 8, $fewer => $crate::gemm::floats::Scaled<4>;
            Scaled2 / 16, $fewer => $crate::gemm::floats::Scaled<2>;
        }
    };
    (@narrow $set:tt $simd:ty, $vectors:literal x $lanes:literal: $($encoding:ident / $interleave:literal, $rows:literal => $weights:ty;)*) => {$(
        microkernels! { $set F32 * $encoding / $interleave, $rows x $vectors x $lanes => $crate::gemm::floats::Floats<$simd, $weights>; }
        packs! { $set $encoding / $interleave, $vectors x $lanes; }
        rows! { $set
            graphc_plan::machine::Routine::Widen { packing: packing!($encoding / $interleave, $vectors x $lanes) } =>
                $crate::gemm::floats::widen::<_, $weights>;
        }
    )*};
}

/// Declares the microkernels for activations in int8 blocks, given a dot product for codes of up to
/// 4 bits and one for whole bytes.
macro_rules! block_microkernels {
    ($set:tt $rows:literal x $vectors:literal x $lanes:literal => $nibbles:ty, $bytes:ty) => {
        microkernels! { $set
            I8 * Scaled8 / 4, $rows x $vectors x $lanes => $crate::gemm::blocks::Blocks<$bytes, 8>;
            I8 * Scaled4 / 8, $rows x $vectors x $lanes => $crate::gemm::blocks::Blocks<$nibbles, 4>;
            I8 * Scaled2 / 16, $rows x $vectors x $lanes => $crate::gemm::blocks::Blocks<$nibbles, 2>;
        }
    };
}
