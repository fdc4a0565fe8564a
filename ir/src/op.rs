//! The operations of a graph.

use ordered_float::OrderedFloat;

use crate::{
    Constant, Control, DType, Dim, Flow, Function, QuantizedMatMul, Reduction, RowFunction, Shape,
    Sizes, Symbol, Type,
};

/// A float that can be part of an op.
pub type Real = OrderedFloat<f32>;

/// What a node computes. Each has one result.
///
/// Operands *broadcast* when each has rank 0 or the result's rank, and each extent is the
/// result's or the constant 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Op {
    /// The graph's input at this position.
    Input(usize, Type),
    /// Elements that are known before the graph runs.
    Constant(Constant),
    /// `0, 1, 2, ..` as an i64 vector of this length.
    Iota(Dim),
    /// These extents as an i64 vector.
    Extents(Vec<Dim>),

    /// A function of operands that broadcast, giving this type.
    Map(Function, DType),
    /// Reduces these ascending axes to extent 1. `ArgMin` and `ArgMax` take exactly one.
    Reduce { reduction: Reduction, axes: Vec<usize> },
    /// The running reduction along an axis, each element included. Not of positions.
    Scan { reduction: Reduction, axis: usize },
    /// The i64 positions that put an axis in order. Ties keep theirs, and NaN is the greatest.
    /// With a `count`, which is at most the extent, only that many of them.
    Sort { axis: usize, descending: bool, count: Option<Dim> },
    /// `x [.., n, 1 or 2] → [.., n, 2]`: the DFT `Σⱼ xⱼ · exp(−2πi jk / n)` of real or complex
    /// floats. `inverse` drops the minus, and does not divide by `n`. `one_sided` gives only the
    /// first `n / 2 + 1` frequencies. An infinity makes each result of its row infinite or NaN.
    ///
    /// Frequencies 0 and `n / 2` of a real signal are real, but each gets the imaginary part
    /// `10⁻²³ · other − 10⁻¹⁸ · own` of their real parts, which is far below rounding. Torch exports
    /// a phase as `atan(im / re) ± π`, where an exact 0 would give −π for torch's π, and 0 / 0.
    Fft { inverse: bool, one_sided: bool },

    /// `(a [.., M, K], b [.., K, N]) → [.., M, N]`, in the operands' accumulator type.
    ///
    /// `b` has rank 2 or the rank of `a`, and the leading axes broadcast. Integer matmuls may also
    /// take `(a_zero, b_zero)`, which are subtracted first. Each has its operand's type or the
    /// result's, and broadcasts to the operand, with an extent of 1 for K.
    MatMul,
    /// `(x [N, spatial.., C], w [O, kernel.., C / groups]) → [N, spatial.., O]`.
    ///
    /// Types and zero points are as for `MatMul`; `x_zero` has rank 0 and fills the padding, and
    /// `w_zero` may vary along O. The extents of `w` are constants.
    Conv { window: Window, groups: usize },
    /// The `Max` or `Sum` of each window of `x [N, spatial.., C]`. Padding takes no part.
    Pool { reduction: Reduction, kernel: Vec<usize>, window: Window },

    /// The same elements in row-major order.
    Reshape(Shape),
    /// Result axis `i` is the operand's axis `permutation[i]`.
    Transpose(Vec<usize>),
    /// Repeats an operand that broadcasts to this shape.
    Broadcast(Shape),
    /// One span of each axis.
    Slice(Vec<Span>),
    /// `(x, fill)`: adds elements before and after each axis. `fill` has rank 0.
    Pad(Vec<(Dim, Dim)>),
    /// Joins one or more operands along an axis.
    Concat { axis: usize },
    /// `(x, i64 indices)`: replaces an axis of `x` with the axes of `indices`. A negative index
    /// counts from the end, and one out of range is an error unless the result is empty.
    Gather { axis: usize },
    /// `(x [n, rest..], i64 indices [m], updates [m, rest..])`: `x` with each update in turn
    /// written to its index, or combined with what is there. Indices are as for `Gather`.
    Scatter { combine: Option<Reduction> },
    /// `(bool overlaps [.., n, n], bool wanted [.., n]) → bool [.., n]`: greedy suppression.
    /// Element `j` is kept if it is wanted and no kept `i < j` has `overlaps[i, j]`.
    Suppress,
    /// `(boxes [B, n, 4], scores [B, C, n], thresholds [2]) → i32 [B, C, 1 + count]`, on f32: how
    /// many boxes each class keeps, which is at most `count`, their positions, and then zeros.
    ///
    /// Boxes are taken by falling score, and ties by position. One is dropped if its intersection
    /// over union with a kept one is above the first threshold, or if its score is NaN or at most
    /// the second. A box is two opposite corners, or if `centered` its centre and its size.
    NonMaxSuppression { centered: bool, count: Dim },
    /// `(x [N, H, W, C], boxes [R, 4], i64 images [R]) → [R, bins.., C]`, on floats. A box is its
    /// left, top, width and height, and `images` are indices as for `Gather`.
    RoiAlign(RoiAlign),

    /// Its i64 operand of rank 0, which must not be negative. Later nodes know that as this symbol.
    Bind(Symbol),
    /// A loop or a branch. Its own value is an i64 of rank 0.
    Control(Box<Control>),
    /// The result of a `Control` at this position.
    Result(usize, Type),

    /// Layer norm or RMS norm over the last axis, without weight or bias. This op and those
    /// after it are composites: f32 ops, each defined by its [decomposition](crate::decompose).
    Norm(Norm),
    /// A function of each row along the last axis.
    Row(RowFunction),
    /// `(q [B, H, S, D], k [B, G, T, D], v [B, G, T, E], mask?, spans?) → [B, H, S, E]`. Each key
    /// head serves `H / G` adjacent query heads. The mask broadcasts to `[B, H, S, T]`.
    ///
    /// With i64 `spans [B, 2]` it is *ragged*: `q`, `k`, `v` and the result are one batch entry
    /// that holds `B` sequences end to end, and each attends to itself alone. A span is where its
    /// sequence ends, and where that begins among the positions of the mask, which is
    /// `[B, H, T, T]`. It is an error if the spans don't fit either.
    Attention(Attention),
    /// The `Min` or `Max` of all elements, with rank 0, as an end of a dynamic quantisation's range.
    /// Unlike a `Reduce`, it may leave out rows that the user says nobody reads.
    RangeEnd(Reduction),
    /// `(cache [B, G, T, D], rows [B, G, S, D]) → [B, G, T + S, D]`: a KV cache with more rows, which
    /// are cast to its type. The cache is held in the rows' type, f32 or f16. If that is f16 and
    /// the cache's is not, an infinite row is an error.
    Append,
    /// The scale of each row along the last axis, which is reduced to extent 1.
    RowScale(RowQuantization),
    /// Each row divided by its `RowScale`, as this 8-bit type.
    QuantizeRows(RowQuantization, DType),
    /// `(x [.., M, K], codes [K, N], scales, zeros) → [.., M, N]`: `x` times the weights
    /// `(code − zero) · scale`. Codes are bytes. Scales and zero points broadcast to `[groups, N]`;
    /// the former are taken to be finite, and the latter have the codes' type or, beside `u8`, f32.
    QuantizedMatMul(QuantizedMatMul),
}

/// The elements `start`, `start + step`, .. of an axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Span {
    pub start: Dim,
    pub count: Dim,
    /// Not 0.
    pub step: i64,
}

impl Span {
    /// `count` adjacent elements.
    pub fn new(start: impl Into<Dim>, count: impl Into<Dim>) -> Self {
        Self { start: start.into(), count: count.into(), step: 1 }
    }

    /// All of an axis.
    pub fn whole(extent: &Dim) -> Self {
        Self::new(0, extent)
    }
}

/// How a kernel slides over the spatial axes. Each list has one entry per such axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// From one position of the kernel to the next.
    pub strides: Vec<usize>,
    /// From one tap of the kernel to the next.
    pub dilations: Vec<usize>,
    /// Before and after.
    pub padding: Vec<(Dim, Dim)>,
}

impl Window {
    /// A window that has no padding.
    pub fn unpadded(strides: Vec<usize>, dilations: Vec<usize>) -> Self {
        Self { padding: vec![(Dim::ZERO, Dim::ZERO); strides.len()], strides, dilations }
    }

    /// Whether it may have any padding.
    pub fn is_padded(&self) -> bool {
        self.padding.iter().any(|(before, after)| *before != 0 || *after != 0)
    }
}

/// The attributes of [`Op::RoiAlign`], which cuts each box into bins and pools a grid of bilinear
/// samples in each. A sample up to a pixel outside the image reads its edge, and one further out is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RoiAlign {
    /// Down and across.
    pub bins: [usize; 2],
    /// Along each side of a bin. 0 stands for that side's length, rounded up.
    pub samples: usize,
    /// Whether a bin is the greatest weighted pixel of its samples, and not their mean.
    pub max: bool,
}

impl RoiAlign {
    /// The most bins or samples along a side. An f32 tells no more of them apart.
    pub const MOST_SAMPLES: usize = 1 << 24;
}

/// The attributes of [`Op::Norm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Norm {
    /// Whether the mean is subtracted (layer norm) or not (RMS norm).
    pub centered: bool,
    /// Added to the variance.
    pub epsilon: Real,
    /// Which result is wanted.
    pub part: NormPart,
}

/// One result of a norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum NormPart {
    /// The normalised rows.
    Rows,
    /// Each row's mean, for a centered norm, with the last axis reduced to extent 1.
    Mean,
    /// Each row's `1 / √(variance + epsilon)`, likewise.
    InverseDeviation,
}

/// The attributes of [`Op::Attention`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// Multiplies `q · kᵀ`.
    pub scale: Real,
    /// Whether a mask element other than 0 replaces its score. Otherwise all are added.
    pub mask_replaces: bool,
    /// Whether NaN from the softmax becomes 0.
    pub zero_nan: bool,
    /// The keys that each query sees, if not all.
    pub causal: Option<Causal>,
}

impl Attention {
    /// A key whose mask is at most this may be skipped, in a row that has a mask above
    /// [`LIVE`](Self::LIVE).
    pub const MASKED: f32 = -1e38;
    /// See [`MASKED`](Self::MASKED).
    pub const LIVE: f32 = -1e30;

    /// Attention to every key, under a mask that is added.
    pub fn new(scale: f32) -> Self {
        Self { scale: scale.into(), mask_replaces: false, zero_nan: false, causal: None }
    }
}

/// The band of keys that the queries of an attention see.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Causal {
    /// The last key that query `i` sees is `i + offset`.
    pub offset: Dim,
    /// How many keys it sees, up to that one. `None` means all.
    pub window: Option<usize>,
    /// The mask of the other keys, which is at most [`Attention::MASKED`]. It shows only in a row
    /// that has no live key.
    pub fill: Real,
}

/// Symmetric quantisation with one scale per row.
///
/// `scale = max(max |x|, least_peak) / levels`, and `q = clamp(round(x / scale), low, high) +
/// shift`. Every `q`, and `nan`, fits the result's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct RowQuantization {
    pub levels: Real,
    pub least_peak: Real,
    pub low: i32,
    pub high: i32,
    pub shift: i32,
    /// `q` where the quotient is NaN, as it is in a row of zeros.
    pub nan: i32,
}

impl RowQuantization {
    /// To `i8` from −127 to 127, which the absmax becomes.
    pub const INT8: Self = Self {
        levels: OrderedFloat(127.0),
        least_peak: OrderedFloat(0.0),
        low: -127,
        high: 127,
        shift: 0,
        nan: 0,
    };
}

impl Op {
    /// Whether the op multiplies its first operand by its second, as a GEMM microkernel does.
    pub fn is_gemm(&self) -> bool {
        matches!(self, Self::MatMul | Self::QuantizedMatMul(_) | Self::Conv { .. })
    }

    /// Whether the result is the first operand's elements, seen through other strides.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape(_) | Self::Transpose(_) | Self::Broadcast(_) | Self::Slice(_))
    }

    /// Whether the op computes nothing: each element of its result is a given one.
    pub fn is_movement(&self) -> bool {
        use Op::*;
        self.is_view()
            || matches!(
                self,
                Constant(_) | Pad(_) | Concat { .. } | Gather { .. } | Scatter { combine: None }
            )
    }

    /// Whether the op is defined by a decomposition into others.
    pub fn is_composite(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Norm(_)
                | Row(_)
                | Attention(_)
                | RangeEnd(_)
                | Append
                | RowScale(_)
                | QuantizeRows(..)
                | QuantizedMatMul(_)
        )
    }

    /// The run-time symbols that the op defines.
    pub fn binds(&self) -> &[Symbol] {
        match self {
            Self::Bind(symbol) => std::slice::from_ref(symbol),
            Self::Control(control) => &control.binds,
            _ => &[],
        }
    }

    /// Whether only a run can give the op's value, even if its operands are constants.
    pub fn needs_a_run(&self) -> bool {
        matches!(self, Self::Input(..) | Self::Bind(_) | Self::Control(_))
    }

    /// Whether some operands of the right types make it fail.
    pub fn may_fail(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Gather { .. }
                | Scatter { .. }
                | Append
                | RoiAlign(_)
                | Bind(_)
                | Control(_)
                | Result(..)
        )
    }

    /// The op with each of its extents replaced.
    pub fn map_dims(&self, mut replace: impl FnMut(&Dim) -> Dim) -> Self {
        let mut op = self.clone();
        let dims: Vec<&mut Dim> = match &mut op {
            Self::Iota(dim) | Self::NonMaxSuppression { count: dim, .. } => vec![dim],
            Self::Sort { count, .. } => count.iter_mut().collect(),
            Self::Input(_, Type { shape: dims, .. })
            | Self::Result(_, Type { shape: dims, .. })
            | Self::Extents(dims)
            | Self::Reshape(dims)
            | Self::Broadcast(dims) => dims.iter_mut().collect(),
            Self::Slice(spans) => {
                spans.iter_mut().flat_map(|span| [&mut span.start, &mut span.count]).collect()
            }
            Self::Pad(widths)
            | Self::Conv { window: Window { padding: widths, .. }, .. }
            | Self::Pool { window: Window { padding: widths, .. }, .. } => {
                widths.iter_mut().flat_map(|(before, after)| [before, after]).collect()
            }
            Self::Attention(Attention { causal, .. }) => {
                causal.iter_mut().map(|causal| &mut causal.offset).collect()
            }
            Self::Control(control) => {
                let results = control.results.iter_mut().flat_map(|ty| &mut ty.shape);
                control.sizes.values_mut().chain(results).collect()
            }
            Self::Constant(_)
            | Self::Bind(_)
            | Self::Map(..)
            | Self::Reduce { .. }
            | Self::Scan { .. }
            | Self::Fft { .. }
            | Self::MatMul
            | Self::QuantizedMatMul(_)
            | Self::Transpose(_)
            | Self::Concat { .. }
            | Self::Gather { .. }
            | Self::Scatter { .. }
            | Self::Suppress
            | Self::RoiAlign(_)
            | Self::Norm(_)
            | Self::Row(_)
            | Self::RangeEnd(_)
            | Self::Append
            | Self::RowScale(_)
            | Self::QuantizeRows(..) => Vec::new(),
        };
        dims.into_iter().for_each(|dim| *dim = replace(dim));
        op
    }

    /// The op with its extents as they are at `sizes`, where that has their symbols.
    pub fn at(&self, sizes: &Sizes) -> Self {
        self.map_dims(|dim| dim.evaluate(sizes).map_or_else(|| dim.clone(), Dim::from))
    }

    /// Whether the op's own extents involve a symbol.
    pub fn is_symbolic(&self) -> bool {
        let mut is_symbolic = false;
        self.map_dims(|dim| {
            is_symbolic |= dim.as_constant().is_none();
            dim.clone()
        });
        is_symbolic
    }

    /// The op's name in the text form.
    pub fn name(&self) -> String {
        let name = match self {
            Self::Map(function, _) => return function.to_string(),
            Self::Row(function) => return function.to_string(),
            Self::Reduce { reduction, .. } => return format!("reduce_{reduction}"),
            Self::Scan { reduction, .. } => return format!("scan_{reduction}"),
            Self::Pool { reduction, .. } => return format!("pool_{reduction}"),
            Self::Scatter { combine: Some(reduction) } => return format!("scatter_{reduction}"),
            Self::RangeEnd(reduction) => return format!("range_{reduction}"),
            Self::Scatter { combine: None } => "scatter",
            Self::Input(..) => "input",
            Self::Constant(_) => "constant",
            Self::Iota(_) => "iota",
            Self::Extents(_) => "extents",
            Self::Sort { .. } => "sort",
            Self::MatMul => "matmul",
            Self::QuantizedMatMul(_) => "quantized_matmul",
            Self::Conv { .. } => "conv",
            Self::Reshape(_) => "reshape",
            Self::Transpose(_) => "transpose",
            Self::Broadcast(_) => "broadcast",
            Self::Slice(_) => "slice",
            Self::Pad(_) => "pad",
            Self::Concat { .. } => "concat",
            Self::Gather { .. } => "gather",
            Self::Suppress => "suppress",
            Self::NonMaxSuppression { .. } => "non_max_suppression",
            Self::RoiAlign(_) => "roi_align",
            Self::Fft { .. } => "fft",
            Self::Bind(_) => "bind",
            Self::Control(control) if control.flow == Flow::If => "if",
            Self::Control(_) => "loop",
            Self::Result(..) => "result",
            Self::Norm(Norm { centered: true, .. }) => "layer_norm",
            Self::Norm(Norm { centered: false, .. }) => "rms_norm",
            Self::Attention(_) => "attention",
            Self::Append => "append",
            Self::RowScale(_) => "row_scale",
            Self::QuantizeRows(..) => "quantize_rows",
        };
        name.to_owned()
    }
}
