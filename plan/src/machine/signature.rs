//! The arguments of each routine: its blocks by name, and its scalars.

use graphc_ir::DType::{self, F32, F64, I8, I32, I64, U8, U64};
use graphc_ir::{Real, Reduction, RoiAlign, RowQuantization};

use super::{Groups, Routine, WindowKind};

/// The name of a block that a kernel reads or writes. [`Routine`] says what each means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum Argument {
    /// The first operand, and often the only one.
    X,
    Second,
    Third,
    Table,
    Taps,
    Residual,
    Weight,
    Bias,
    Mask,
    Band,
    Scale,
    Zero,
    Boxes,
    Thresholds,
    Extents,
    /// The main result. It and those after it are written.
    Y,
    Sum,
    Mean,
    InverseDeviation,
    RowFactor,
    ColumnSums,
    /// Working memory, of [`Routine::scratch_bytes`].
    Scratch,
}

impl Argument {
    /// A function's operands, in order.
    pub const OPERANDS: [Self; 3] = [Self::X, Self::Second, Self::Third];

    /// Whether the kernel writes it.
    pub fn is_output(self) -> bool {
        self >= Self::Y
    }
}

/// What a kernel takes the bytes of a block for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Elements of this type.
    Elements(DType),
    /// Elements of any type of this size, which are only moved or are either kind of byte.
    Bits(usize),
    /// The byte offsets of a window's taps.
    Taps,
}

impl Contents {
    /// Whether a block that holds `given` may be passed as this.
    pub fn admits(self, given: Self) -> bool {
        self == given || matches!(given, Self::Elements(dtype) if self == Self::Bits(dtype.size()))
    }
}

/// One block of a routine's signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Formal {
    pub argument: Argument,
    pub contents: Contents,
    pub is_optional: bool,
}

const fn block(argument: Argument, dtype: DType) -> Formal {
    Formal { argument, contents: Contents::Elements(dtype), is_optional: false }
}

const fn optional(argument: Argument, dtype: DType) -> Formal {
    Formal { is_optional: true, ..block(argument, dtype) }
}

const fn bits(argument: Argument, size: usize) -> Formal {
    Formal { argument, contents: Contents::Bits(size), is_optional: false }
}

impl Routine {
    /// Its inputs and then its outputs, each in the order of `BlockArgs`. A GEMM microkernel has
    /// arguments of another form, and none of these.
    pub fn signature(self) -> Vec<Formal> {
        use Argument::*;
        let function = |operands: &[DType], result| {
            let operands = Argument::OPERANDS.into_iter().zip(operands);
            operands.map(|(name, &dtype)| block(name, dtype)).chain([block(Y, result)]).collect()
        };
        let reduced = |by: Reduction, dtype| if by.function().is_some() { dtype } else { I64 };
        match self {
            Self::Copy { size } => vec![bits(X, size), bits(Y, size)],
            Self::Map { function: map, subject, result } => {
                function(&map.operand_types(subject), result)
            }
            Self::Clamped { function: map } => function(&map.operand_types(F32), F32),
            Self::AddQuantized { dtype } => function(&[dtype; 2], dtype),
            Self::Lookup => vec![bits(X, 1), bits(Table, 1), bits(Y, 1)],
            Self::Reduce { reduction, dtype } => function(&[dtype], reduced(reduction, dtype)),
            Self::ReduceAcross { reduction } => function(&[F32], reduced(reduction, F32)),
            Self::Scan { dtype, .. } => function(&[dtype], dtype),
            Self::Sort { dtype, .. } => function(&[dtype], I64),
            Self::Top { dtype, .. } => vec![block(X, dtype), block(Extents, U64), block(Y, I64)],
            Self::Fft { dtype } => {
                vec![block(X, dtype), block(Extents, U64), block(Y, dtype), block(Scratch, U8)]
            }
            Self::DoubleMatMul => {
                vec![block(X, F64), block(Second, F64), block(Extents, U64), block(Y, F64)]
            }
            Self::NonMaxSuppression => vec![
                block(X, F32),
                block(Boxes, F32),
                block(Thresholds, F32),
                block(Extents, U64),
                block(Y, I32),
                block(Scratch, U8),
            ],
            Self::RoiAlign { dtype } => {
                vec![block(X, dtype), block(Boxes, dtype), block(Extents, U64), block(Y, dtype)]
            }
            Self::Norm { .. } => vec![
                block(X, F32),
                optional(Residual, F32),
                optional(Weight, F32),
                optional(Bias, F32),
                block(Y, F32),
                optional(Sum, F32),
                optional(Mean, F32),
                optional(InverseDeviation, F32),
            ],
            Self::Row(row) => function(&vec![F32; row.arity()], F32),
            Self::QuantizeRows => vec![block(X, F32), bits(Y, 1), block(RowFactor, F32)],
            Self::AttentionWeights => {
                let inputs = [block(X, F32), optional(Mask, F32), optional(Band, I64)];
                [&inputs[..], &[block(Y, F32), optional(RowFactor, F32), optional(Sum, F32)]]
                    .concat()
            }
            Self::MergeAttention => vec![block(X, F32), block(Extents, U64), block(Y, F32)],
            Self::LiveKeys => vec![optional(Mask, F32), optional(Band, I64), block(Y, U64)],
            Self::Window { kind, dtype } => {
                let is_weighted = kind == WindowKind::Weighted;
                vec![
                    block(X, dtype),
                    Formal { argument: Taps, contents: Contents::Taps, is_optional: false },
                    Formal { is_optional: !is_weighted, ..block(Weight, F32) },
                    optional(Bias, F32),
                    block(Y, if is_weighted { F32 } else { dtype }),
                ]
            }
            Self::Pack { packing, from } => {
                let is_optional = !packing.encoding.is_scaled();
                vec![
                    block(X, from),
                    Formal { is_optional, ..block(Scale, F32) },
                    optional(Zero, F32),
                    block(Y, U8),
                    optional(ColumnSums, I32),
                ]
            }
            Self::PackRows(format) => function(&[format.source()], I8),
            Self::Widen { .. } => function(&[U8], U8),
            Self::Gemm(_) => Vec::new(),
        }
    }
}

/// The bounds of a clamp: a result is raised to `low`, and then lowered to `high`. NaN stays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Clamp {
    pub low: Real,
    pub high: Real,
}

impl Default for Clamp {
    fn default() -> Self {
        Self { low: f32::NEG_INFINITY.into(), high: f32::INFINITY.into() }
    }
}

/// The scalar arguments of a call. Each variant names the routines that take it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Scalars {
    #[default]
    None,
    /// `Clamped`.
    Clamp(Clamp),
    /// `AddQuantized`: the scale and zero point of each operand, and of the result.
    Quantizations([(Real, i32); 3]),
    /// `Fft`.
    Fft { is_real: bool, inverse: bool },
    /// `NonMaxSuppression`: whether a box is its centre and its size.
    Centered(bool),
    /// `RoiAlign`.
    RoiAlign(RoiAlign),
    /// `Norm`.
    Epsilon(Real),
    /// `QuantizeRows`.
    RowQuantization(RowQuantization),
    /// `AttentionWeights` and `MergeAttention`.
    Attention { scale: Real, mask_replaces: bool, zero_nan: bool, fill: Real },
    /// `Window`.
    Window { taps: i32, clamp: Clamp },
    /// `Pack` and `Widen`.
    Groups(Groups),
}

impl Scalars {
    /// The `parameters` of `BlockArgs`: integers, and the bits of floats.
    pub fn words(self) -> Vec<i32> {
        let bits = |x: Real| x.to_bits().cast_signed();
        match self {
            Self::None => Vec::new(),
            Self::Clamp(Clamp { low, high }) => vec![bits(low), bits(high)],
            Self::Quantizations(all) => {
                all.into_iter().flat_map(|(scale, zero)| [bits(scale), zero]).collect()
            }
            Self::Fft { is_real, inverse } => vec![is_real.into(), inverse.into()],
            Self::Centered(centered) => vec![centered.into()],
            Self::RoiAlign(RoiAlign { bins: [down, across], samples, max }) => {
                vec![down as i32, across as i32, samples as i32, max.into()]
            }
            Self::Epsilon(epsilon) => vec![bits(epsilon)],
            Self::RowQuantization(RowQuantization {
                levels,
                least_peak,
                low,
                high,
                shift,
                nan,
            }) => {
                vec![bits(levels), bits(least_peak), low, high, shift, nan]
            }
            Self::Attention { scale, mask_replaces, zero_nan, fill } => {
                vec![bits(scale), mask_replaces.into(), zero_nan.into(), bits(fill)]
            }
            Self::Window { taps, clamp } => vec![taps, bits(clamp.low), bits(clamp.high)],
            Self::Groups(groups) => groups.words().to_vec(),
        }
    }
}
