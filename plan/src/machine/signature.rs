//! The blocks that each routine reads and writes.

use graphc_ir::DType::{self, F32, I32, I64, U8};
use graphc_ir::Reduction;

use super::{Routine, WindowKind};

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

/// One block of a kernel call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Argument {
    pub name: &'static str,
    pub contents: Contents,
    pub is_optional: bool,
}

/// The blocks of a routine, in the order in which its kernels take them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Signature {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
}

impl Contents {
    /// Whether elements of `dtype` may be passed as these.
    pub fn admits(self, dtype: DType) -> bool {
        self == Self::Elements(dtype) || self == Self::Bits(dtype.size())
    }
}

const fn block(name: &'static str, dtype: DType) -> Argument {
    Argument { name, contents: Contents::Elements(dtype), is_optional: false }
}

const fn optional(name: &'static str, dtype: DType) -> Argument {
    Argument { is_optional: true, ..block(name, dtype) }
}

const fn bits(name: &'static str, size: usize) -> Argument {
    Argument { name, contents: Contents::Bits(size), is_optional: false }
}

impl Routine {
    /// Its blocks. A tile has arguments of another form, and none of these.
    pub fn signature(self) -> Signature {
        let operands = |dtypes: Vec<DType>| {
            ["a", "b", "c"].into_iter().zip(dtypes).map(|(name, x)| block(name, x)).collect()
        };
        let unary = |x, y| (vec![block("x", x)], vec![block("y", y)]);
        let reduced = |by: Reduction, dtype| if by.function().is_some() { dtype } else { I64 };
        let (inputs, outputs) = match self {
            Self::Copy { size } => (vec![bits("x", size)], vec![bits("y", size)]),
            Self::Map { function, subject, result } => {
                (operands(function.operand_types(subject)), vec![block("y", result)])
            }
            Self::Clamped { function } => {
                (operands(function.operand_types(F32)), vec![block("y", F32)])
            }
            Self::AddQuantized { dtype } => (operands(vec![dtype; 2]), vec![block("y", dtype)]),
            Self::Lookup => (vec![bits("x", 1), bits("table", 1)], vec![bits("y", 1)]),
            Self::Reduce { reduction, dtype } => unary(dtype, reduced(reduction, dtype)),
            Self::ReduceAcross { reduction } => unary(F32, reduced(reduction, F32)),
            Self::Scan { dtype, .. } => unary(dtype, dtype),
            Self::Sort { dtype, .. } | Self::Top { dtype, .. } => unary(dtype, I64),
            Self::Norm { .. } => (
                vec![
                    block("x", F32),
                    optional("residual", F32),
                    optional("weight", F32),
                    optional("bias", F32),
                ],
                vec![
                    block("y", F32),
                    optional("sum", F32),
                    optional("mean", F32),
                    optional("inverse_deviation", F32),
                ],
            ),
            Self::Softmax => unary(F32, F32),
            Self::Rotary => {
                (["x", "cos", "sin"].map(|name| block(name, F32)).into(), vec![block("y", F32)])
            }
            Self::QuantizeRows => (vec![block("x", F32)], vec![bits("y", 1), block("scale", F32)]),
            Self::AttentionWeights => (
                vec![block("scores", F32), optional("mask", F32)],
                vec![block("weights", F32), block("factor", F32)],
            ),
            Self::LiveKeys => (vec![block("mask", F32)], vec![block("range", DType::U64)]),
            Self::Window { kind, dtype } => {
                let is_weighted = kind == WindowKind::Weighted;
                let taps = Argument { name: "taps", contents: Contents::Taps, is_optional: false };
                let weight = Argument { is_optional: !is_weighted, ..block("weight", F32) };
                (
                    vec![block("x", dtype), taps, weight, optional("bias", F32)],
                    vec![block("y", if is_weighted { F32 } else { dtype })],
                )
            }
            Self::Pack { packing, from } => {
                let side = |name, dtype| Argument {
                    is_optional: !packing.encoding.is_scaled(),
                    ..block(name, dtype)
                };
                (
                    vec![block("b", from), side("scale", F32), side("zero", from)],
                    vec![block("panel", U8), optional("column_sums", I32)],
                )
            }
            Self::Widen { .. } => unary(U8, U8),
            Self::Tile(_) => (Vec::new(), Vec::new()),
        };
        Signature { inputs, outputs }
    }
}
