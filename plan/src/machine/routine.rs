//! What kernels compute. `graphc_kernels::abi` says how they are called.

use std::fmt;

use graphc_ir::{DType, Function, Reduction, RowFunction};

use super::{Microkernel, Packing};

/// How a norm kernel walks its rows.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
pub enum NormStrategy {
    /// One element at a time.
    Scalar,
    /// Vectors along each row.
    AlongRow,
    /// One row in each lane, for narrow rows.
    AcrossRows,
    /// Moments of pieces that fit L1, merged, for rows that do not.
    Blocked,
}

/// What a window kernel does with the pixels under its taps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum WindowKind {
    /// Takes the greatest, or NaN if there is one.
    Max,
    /// Adds them.
    Sum,
    /// Adds them, each times its own weight for that channel: a depthwise conv.
    Weighted,
}

/// The job of one kernel.
///
/// Every routine but [`Tile`](Self::Microkernel) works on blocks of `rows × columns` elements. The lists
/// below give its inputs, then its outputs, then its parameters, in order; `?` marks a block
/// that may be absent. A block's columns are adjacent unless its routine says otherwise. A
/// *column* has one element per row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Routine {
    /// `(x) → (y)` for elements of `size` bytes. Both take any strides, so it also transposes
    /// and fills.
    Copy { size: usize },
    /// `(operands..) → (y)`. An operand may have a column stride of 0, and `y` may be the very
    /// block of an operand. For f16 and bf16 there is only `Cast`, to and from every type;
    /// `Bitcast` is a `Copy`.
    Map { function: Function, subject: DType, result: DType },
    /// The f32 `Map` of a function, with `(low: f32, high: f32)`: each result is then raised to
    /// `low` and lowered to `high`. NaN stays.
    Clamped { function: Function },
    /// `(a, b) → (y)` with the `(scale: f32, zero)` of each in turn, for one 8-bit type: the
    /// `Quantize` of the sum of two `Dequantize`s. Its blocks are as a `Map`'s.
    AddQuantized { dtype: DType },
    /// `(x, table) → (y)` for bytes: each picks one of the table's 256. `x` and `y` are as a
    /// `Map`'s.
    Lookup,
    /// `(x) → (column)`, along each row. Like `Scan` and `Sort`, not for f16 or bf16.
    Reduce { reduction: Reduction, dtype: DType },
    /// `Reduce` for an f32 `x` whose rows are adjacent and whose columns are not, with a row in
    /// each lane. It has no `Product`, and finds positions among at most 2³¹ columns.
    ReduceAcross { reduction: Reduction },
    /// `(x) → (y)`: the running reduction along each row.
    Scan { reduction: Reduction, dtype: DType },
    /// `(x) → (i64 positions)`: each row's stable order, with NaN as the greatest value.
    Sort { descending: bool, dtype: DType },
    /// `(x) → (i64 positions)` with `(count)`: the first few of `Sort`'s, and at most all.
    Top { descending: bool, dtype: DType },
    /// `(x, residual?, weight?, bias?) → (y, sum?, mean column?, inverse deviation column?)`
    /// with `(epsilon: f32)`, in f32: `y = norm(x + residual) · weight + bias`. `sum` receives
    /// `x + residual`, and is present exactly when `residual` is. No output overlaps an input.
    Norm { centered: bool, strategy: NormStrategy },
    /// `(x, second?, third?) → (y)` in f32, for a function of rows. `y` overlaps no input.
    Row(RowFunction),
    /// `(x) → (q, scale column)` with `(levels: f32, least_peak: f32, low, high, shift, nan)`,
    /// from f32 to bytes: see [`RowQuantization`](graphc_ir::RowQuantization).
    QuantizeRows,
    /// `(scores, mask?) → (weights, column)` with `(scale: f32, mask_replaces, zero_nan)`, in
    /// f32, where `weights` is the very block of `scores`. It is the softmax of an
    /// [`Attention`](graphc_ir::Attention), less its division: `weights = exp(s − max s)`, and the
    /// column is `1 / Σ weights`. A row that `zero_nan` clears has weights of 0 and a factor of 1.
    AttentionWeights,
    /// `(mask) → (two usizes)`: a range of columns outside which the f32 mask is at most −1e38
    /// in every row. It is all columns unless every row has a value above −1e30.
    LiveKeys,
    /// `(x, taps, weights?, bias?) → (y)` with `(taps: count, low: f32, high: f32)`. Rows are
    /// pixels and columns are channels. `taps` is an array of `isize` byte offsets from `x`, and
    /// `weights` has a row per tap. `Weighted` adds the bias, then clamps; all of it is f32
    /// but `x`, which may be bytes.
    Window { kind: WindowKind, dtype: DType },
    /// `(b, scale?, zero?) → (panel, i32 column sums?)` with `(group)`: lays out one panel.
    /// Rows are the depth, `b` holds `from` with any strides, and `columns` is at most the
    /// packing's. `scale` (f32) and `zero` (`from`) have a row per group and any strides; they
    /// are given for scaled encodings only. Floats are rounded to the encoding, ties to even.
    Pack { packing: Packing, from: DType },
    /// `(panel) → (panel)` with `(group)`: `rows` of depth of a narrow panel, laid out again in
    /// f32 with the same columns and lanes. It gives what the narrow tile would multiply by.
    Widen { packing: Packing },
    /// A GEMM tile. It stays the last variant, where [`Target::microkernels`](super::Target::microkernels) looks.
    Gemm(Microkernel),
}

impl Routine {
    /// Whether each result depends on the operands' elements at its own position alone.
    pub const fn is_elementwise(self) -> bool {
        matches!(
            self,
            Self::Map { .. } | Self::Clamped { .. } | Self::AddQuantized { .. } | Self::Lookup
        )
    }
}

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Copy { size } => write!(f, "copy.b{}", 8 * size),
            Self::Map { function: Function::Cast, subject, result } => {
                write!(f, "cast.{subject}.{result}")
            }
            Self::Map { function, subject, .. } => write!(f, "{function}.{subject}"),
            Self::Clamped { function } => write!(f, "clamped-{function}.f32"),
            Self::AddQuantized { dtype } => write!(f, "add-quantized.{dtype}"),
            Self::ReduceAcross { reduction } => write!(f, "reduce-{reduction}-across.f32"),
            Self::Reduce { reduction, dtype } => write!(f, "reduce-{reduction}.{dtype}"),
            Self::Scan { reduction, dtype } => write!(f, "scan-{reduction}.{dtype}"),
            Self::Sort { descending: false, dtype } => write!(f, "sort-up.{dtype}"),
            Self::Sort { descending: true, dtype } => write!(f, "sort-down.{dtype}"),
            Self::Top { descending: false, dtype } => write!(f, "least.{dtype}"),
            Self::Top { descending: true, dtype } => write!(f, "greatest.{dtype}"),
            Self::Norm { centered: true, strategy } => write!(f, "layer-norm.{strategy}"),
            Self::Norm { centered: false, strategy } => write!(f, "rms-norm.{strategy}"),
            Self::Lookup => f.write_str("lookup"),
            Self::Row(function) => f.write_str(&function.to_string().replace('_', "-")),
            Self::QuantizeRows => f.write_str("quantize-rows"),
            Self::AttentionWeights => f.write_str("attention-weights"),
            Self::LiveKeys => f.write_str("live-keys"),
            Self::Window { kind, dtype } => write!(f, "window-{kind}.{dtype}"),
            Self::Pack { packing, from } => write!(f, "pack.{from}.{packing}"),
            Self::Widen { packing } => write!(f, "widen.{packing}"),
            Self::Gemm(tile) => write!(f, "gemm.{tile}"),
        }
    }
}
