//! GEMM microkernels, and the layout of the weights that they read.

use std::fmt;

use graphc_ir::{DType, QuantizedMatMul};

use super::{CACHE_LINE, Groups};

/// No microkernel has a greater MR.
pub const MAX_MR: usize = 8;

/// How one weight is stored in a panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Encoding {
    F32,
    BF16,
    F16,
    I16,
    I8,
    /// As `I8`, for weights from −64 to 64, which quantisers make when told to use 7 bits. Two
    /// products of them and bytes add up within 16 bits.
    I7,
    /// `i8` weights, each raised by 128.
    U8,
    /// Codes of 8 bits that stand for the f32 `(code − zero) · scale`, in [`Groups`]. They are
    /// stored without a sign: an `i8` code is raised by [half its range](Self::sign_offset).
    Scaled8,
    /// The same with 4 bits.
    Scaled4,
    /// The same with 2 bits.
    Scaled2,
}

impl Encoding {
    /// The greatest magnitude of an `I7` weight.
    pub const I7_BOUND: u8 = 64;

    /// Bits per weight.
    pub const fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::BF16 | Self::F16 | Self::I16 => 16,
            Self::I8 | Self::I7 | Self::U8 | Self::Scaled8 => 8,
            Self::Scaled4 => 4,
            Self::Scaled2 => 2,
        }
    }

    /// The encoding for codes of so many bits, which are at most 8.
    pub const fn scaled(bits: usize) -> Self {
        match bits {
            ..=2 => Self::Scaled2,
            3 | 4 => Self::Scaled4,
            5.. => Self::Scaled8,
        }
    }

    /// What a scaled encoding adds to codes of type `from`.
    pub const fn sign_offset(self, from: DType) -> i32 {
        if matches!(from, DType::I8) { 1 << (self.bits() - 1) } else { 0 }
    }

    /// Whether the accumulators are i32.
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I16 | Self::I8 | Self::I7 | Self::U8)
    }

    /// Whether weights come in groups that share a scale and a zero point.
    pub const fn is_scaled(self) -> bool {
        matches!(self, Self::Scaled8 | Self::Scaled4 | Self::Scaled2)
    }
}

/// The layout of a `K × N` matrix as panels of NR columns each.
///
/// A panel advances along K, `interleave` rows at a time, so it can be entered at any multiple of
/// that (of the group, if scaled). The order within those rows is the kernels' own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Packing {
    /// How a weight is stored.
    pub encoding: Encoding,
    /// NR: the columns of a full panel.
    pub nr: usize,
    /// A narrower last panel is filled with zeros up to a multiple of this many columns.
    pub lanes: usize,
    /// Every K and group is a multiple of this.
    pub interleave: usize,
}

impl Packing {
    /// The bytes that one column takes for `k` rows, which is a whole number of groups.
    pub const fn column_bytes(&self, k: usize, groups: Groups) -> usize {
        let headers = if self.encoding.is_scaled() { k / groups.size as usize } else { 0 };
        k * self.encoding.bits() / 8 + headers * groups.header_bytes()
    }

    /// Whether an f32 matrix of this many columns, dense along both axes, is its own panel.
    pub fn leaves_unchanged(&self, columns: usize) -> bool {
        (self.encoding, self.interleave) == (Encoding::F32, 1)
            && columns <= self.nr
            && columns.is_multiple_of(self.lanes)
    }

    /// The packing that [`Routine::Widen`](super::Routine::Widen) turns this one into.
    pub const fn widened(self) -> Self {
        Self { encoding: Encoding::F32, interleave: 1, ..self }
    }
}

impl fmt::Display for Packing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.encoding, self.nr)?;
        if self.interleave > 1 { write!(f, "x{}", self.interleave) } else { Ok(()) }
    }
}

/// A layout that [`Routine::PackRows`](super::Routine::PackRows) gives each row of activations, for
/// a microkernel that does not read them as they are. It takes all of K in one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum RowFormat {
    /// f32 rounded to int8 in blocks, as [`QuantizedMatMul`] defines it. Each block is followed by
    /// two f32: its scale, and minus the sum of its integers.
    Blocks,
    /// `i8` values as a sum of parts in which no two neighbours add up beyond ±128, so that their
    /// products with two bytes add up within 16 bits. Most rows need little besides the first part.
    Split,
}

impl RowFormat {
    /// The bytes of one of `Blocks`.
    pub const BLOCK_BYTES: usize = QuantizedMatMul::BLOCK + 8;

    /// The type of the activations that it is made of.
    pub const fn source(self) -> DType {
        match self {
            Self::Blocks => DType::F32,
            Self::Split => DType::I8,
        }
    }

    /// Every K is a multiple of this.
    pub const fn k_multiple(self) -> usize {
        match self {
            Self::Blocks => QuantizedMatMul::BLOCK,
            Self::Split => 4,
        }
    }

    /// The bytes that a row of `k` activations may take.
    pub const fn row_bytes(self, k: usize) -> usize {
        match self {
            Self::Blocks => k / QuantizedMatMul::BLOCK * Self::BLOCK_BYTES,
            // An odd number of cache lines spreads the rows over the cache's sets.
            Self::Split => ((5 * k + 16).div_ceil(CACHE_LINE) | 1) * CACHE_LINE,
        }
    }
}

/// An op that a microkernel can apply to its accumulators while they are in registers, in this
/// order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum EpilogueOp {
    /// Subtracts the activations' zero point (per row) times the weights' column sum, in i32.
    RowZero,
    /// Subtracts the activations' row sum times the weights' zero point (per column), in i32.
    ColumnZero,
    /// Multiplies by a scale per row. From here on the accumulators are f32.
    RowScale,
    /// Multiplies by a scale per column.
    ColumnScale,
    /// Adds a bias per column.
    Bias,
    /// Adds a block of the same shape.
    Residual,
    /// Keeps within two bounds, and lets NaN through.
    Clamp,
    /// Converts to this type: by `Quantize` to 8 bits, and otherwise by `Cast`.
    #[strum(to_string = "store-{0}")]
    Store(DType),
}

/// A kernel that multiplies MR rows of activations by a panel of NR columns of weights, which gives
/// one tile of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Microkernel {
    /// MR: the most rows that it takes. It also takes any fewer, and any part of a panel.
    pub mr: usize,
    /// The type of the activations. Beside 8-bit weights, `I16` stands for widened bytes.
    pub activations: DType,
    /// The layout of the weights.
    pub packing: Packing,
    /// The epilogue ops that it has. Every microkernel can also store its accumulators as they are.
    pub epilogue: &'static [EpilogueOp],
}

impl Microkernel {
    /// The layout of its activations, unless they are plain rows.
    pub const fn row_format(&self) -> Option<RowFormat> {
        match self.activations {
            DType::I8 if self.packing.encoding.is_scaled() => Some(RowFormat::Blocks),
            DType::I8 if matches!(self.packing.encoding, Encoding::U8) => Some(RowFormat::Split),
            _ => None,
        }
    }

    /// The type of its accumulators.
    pub const fn accumulator(&self) -> DType {
        if self.packing.encoding.is_integer() { DType::I32 } else { DType::F32 }
    }

    /// Every K and group is a multiple of this.
    pub fn k_multiple(&self) -> usize {
        self.row_format().map_or(self.packing.interleave, RowFormat::k_multiple)
    }
}

impl fmt::Display for Microkernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}.{}", self.activations, self.mr, self.packing)
    }
}
