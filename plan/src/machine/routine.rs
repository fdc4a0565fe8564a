//! What kernels compute. `graphc_kernels::abi` says how they are called.

use std::fmt;

use graphc_ir::{DType, Function, Reduction, RowFunction};

use super::{Microkernel, Packing, RowFormat};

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
    /// Moments of chunks that fit L1, merged, for rows that do not.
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
/// Every routine but [`Gemm`](Self::Gemm) works on blocks of `rows × columns` elements. Each
/// variant lists its inputs and outputs by their [`Argument`](super::Argument) names, as
/// [`signature`](Self::signature) does, and then its [`Scalars`](super::Scalars). `?` marks a block
/// that may be absent. A block's columns are adjacent unless its routine says otherwise. A *column*
/// is a block with one element per row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Routine {
    /// `(x) → (y)` for elements of `size` bytes. Both take any strides, so it also transposes
    /// and fills.
    Copy { size: usize },
    /// `(x, second?, third?) → (y)`, with as many operands as the function has. An operand may have
    /// a column stride of 0, and `y` may be the very block of an operand. For f16 and bf16 there is
    /// only `Cast`, to and from every type; `Bitcast` is a `Copy`.
    Map { function: Function, subject: DType, result: DType },
    /// The f32 `Map` of a function, with a `Clamp` that is applied to each result.
    Clamped { function: Function },
    /// `(x, second) → (y)` with `Quantizations`, for one 8-bit type: the `Quantize` of the sum of
    /// two `Dequantize`s. Its blocks are as a `Map`'s.
    AddQuantized { dtype: DType },
    /// `(x, table) → (y)` for bytes: each picks one of the table's 256. `x` and `y` are as a
    /// `Map`'s.
    Lookup,
    /// `(x) → (y)` along each row, so `y` is a column. Like `Scan` and `Sort`, not for f16 or bf16.
    Reduce { reduction: Reduction, dtype: DType },
    /// `Reduce` for an f32 `x` whose rows are adjacent and whose columns are not, with a row in
    /// each lane. It has no `Product`, and finds positions among at most 2³¹ columns.
    ReduceAcross { reduction: Reduction },
    /// `(x) → (y)`: the running reduction along each row.
    Scan { reduction: Reduction, dtype: DType },
    /// `(x) → (y)`: the i64 positions of each row's stable order, with NaN as the greatest value.
    Sort { descending: bool, dtype: DType },
    /// `(x, extents) → (y)`: the first few of `Sort`'s positions, and at most all. `extents` are
    /// `usize`s, and start with the length of a row of `y`.
    Top { descending: bool, dtype: DType },
    /// `(x, extents) → (y, scratch)` with an `Fft`, in f32 or f64: the first few frequencies of each
    /// row's DFT. A column is a complex number, but in a real `x`. `extents` are as for `Top`.
    Fft { dtype: DType },
    /// `(x, second, extents) → (y)` in f64: each row of `x` times the dense matrix that starts at
    /// that row of `second`. `extents` are as for `Top`.
    DoubleMatMul,
    /// `(x, boxes, thresholds, extents) → (y, scratch)` with a `Centered`. A row has the f32 scores
    /// `x` of fewer than 2³¹ boxes, four numbers for each box, and two thresholds. `extents` are as
    /// for `Top`.
    NonMaxSuppression,
    /// `(x, boxes, extents) → (y)` with a `RoiAlign`, in f32 or f64. Columns are channels. A row has
    /// an image, the four numbers of a box, and its dense bins. The image is dense, with its channels
    /// last if they are adjacent and otherwise first. `extents` are four `usize`s, which end with its
    /// height and width.
    RoiAlign { dtype: DType },
    /// `(x, residual?, weight?, bias?) → (y, sum?, mean?, inverse_deviation?)` with an `Epsilon`,
    /// in f32: `y = norm(x + residual) · weight + bias`. `sum` receives `x + residual`, and is
    /// present exactly when `residual` is. `mean` and `inverse_deviation` are columns. No output
    /// overlaps an input.
    Norm { centered: bool, strategy: NormStrategy },
    /// `(x, second?, third?) → (y)` in f32, for a function of rows. `y` overlaps no input.
    Row(RowFunction),
    /// `(x) → (y, row_factor)` with a [`RowQuantization`](graphc_ir::RowQuantization), from f32 to
    /// bytes. `row_factor` is the column of scales.
    QuantizeRows,
    /// `(x, mask?, band?) → (y, row_factor?, sum?)` with an `Attention`, in f32, where `y` is the very
    /// block of `x`. It is attention's softmax, less its division: for the scaled and masked scores
    /// `s`, `y = exp(s − max s)`, and `row_factor` is the column `1 / Σ y`. A row that `zero_nan`
    /// clears has a `y` of 0 and a `row_factor` of 1.
    ///
    /// `band` is three i64s: the first column that row 0 sees, one past its last, and how far both
    /// move with each row. The mask of the other columns is `fill`.
    ///
    /// For some of the keys, there is `sum` in place of `row_factor`: the two columns `max s` and
    /// `Σ y`. The maximum is then taken to be at least the least finite f32.
    AttentionWeights,
    /// `(x, extents) → (y)` with an `Attention`: the result of attention from those of some parts of
    /// its keys, whose count is the second of `extents`. A row of `x` holds for each part `y · v`, and
    /// then its `sum`.
    MergeAttention,
    /// `(mask?, band?) → (y)`: `y` is three u64s. The first two are a range of columns outside which
    /// every row is masked, and all columns unless every row has a live one. The third is 1 if
    /// all rows are the same memory, which is zeros up to the end of that range.
    LiveKeys,
    /// `(x, taps, weight?, bias?) → (y)` with a `Window`. Rows are pixels and columns are channels.
    /// `taps` is an array of `isize` byte offsets from `x`, and `weight` has a row per tap.
    /// `Weighted` adds the bias, then clamps; all of it is f32 but `x`, which may be bytes.
    Window { kind: WindowKind, dtype: DType },
    /// `(x, scale?, zero?) → (y, column_sums?)` with `Groups`: lays out one panel in `y`. `x` is
    /// `K × columns`, holds `from` with any strides, and has at most NR columns. `scale` and `zero`
    /// are f32, with a row per group and any strides; they are given where a header holds them.
    /// Floats are rounded to the encoding, ties to even.
    Pack { packing: Packing, from: DType },
    /// `(x) → (y)`: lays out each row of activations for a microkernel.
    PackRows(RowFormat),
    /// `(x) → (y)` with `Groups`: a narrow panel whose K is `rows`, laid out again in f32 with the
    /// same columns and lanes. It gives the weights that the narrow microkernel would use.
    Widen { packing: Packing },
    /// A GEMM microkernel, which takes `GemmArgs`. It stays the last variant, where
    /// [`Target::microkernels`](super::Target::microkernels) looks.
    Gemm(Microkernel),
}

impl Routine {
    /// The size of its `scratch`, if it takes that: so many bytes for each column, and so many more.
    pub fn scratch_bytes(self) -> [usize; 2] {
        match self {
            // Bluestein's method has four complex arrays of up to 8/3 the length, and one of the
            // length. The rest covers the tables and padding, which grow as its square root.
            Self::Fft { dtype } => [32 * dtype.size(), (40 << 10) * dtype.size()],
            // A key for each candidate and five floats for each kept box, on cache lines.
            Self::NonMaxSuppression => [28, 6 * super::CACHE_LINE],
            _ => [0, 0],
        }
    }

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
            Self::Fft { dtype } => write!(f, "fft.{dtype}"),
            Self::DoubleMatMul => f.write_str("matmul.f64"),
            Self::NonMaxSuppression => f.write_str("non-max-suppression"),
            Self::RoiAlign { dtype } => write!(f, "roi-align.{dtype}"),
            Self::Lookup => f.write_str("lookup"),
            Self::Row(function) => f.write_str(&function.to_string().replace('_', "-")),
            Self::QuantizeRows => f.write_str("quantize-rows"),
            Self::AttentionWeights => f.write_str("attention-weights"),
            Self::MergeAttention => f.write_str("merge-attention"),
            Self::LiveKeys => f.write_str("live-keys"),
            Self::Window { kind, dtype } => write!(f, "window-{kind}.{dtype}"),
            Self::Pack { packing, from } => write!(f, "pack.{from}.{packing}"),
            Self::PackRows(format) => write!(f, "pack-rows.{format}"),
            Self::Widen { packing } => write!(f, "widen.{packing}"),
            Self::Gemm(microkernel) => write!(f, "gemm.{microkernel}"),
        }
    }
}
