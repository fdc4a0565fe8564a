"""How far a correct engine may be from the exact result of each operator."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from .dtypes import F32, F64, FLOATS, Array, DType


@dataclass(frozen=True)
class Error:
    """At most `roundings` times the unit roundoff, relative to the result plus a floor.

    A formula such as `exp(x) - 1` rounds at the size of 1 however small its result is, and a sum
    rounds at the size of its terms, for which the result's peak stands.
    """

    roundings: float
    floor: Literal["none", "one", "peak"] = "none"
    steps: int = 0
    """For integers that are rounded from floats."""
    is_single: bool = False
    """Whether the operator is defined through f32 constants or steps, even for f64 tensors."""

    def bound(self, exact: Array, dtype: DType) -> Array:
        """For each element of a result that is stored as `dtype`."""
        if dtype not in FLOATS:
            return np.full(exact.shape, float(self.steps))
        if not self.roundings:
            return np.zeros(exact.shape)
        size = np.where(np.isfinite(exact), np.abs(exact), 0.0)
        floor = {"none": 0.0, "one": 1.0, "peak": size.max(initial=0.0)}[self.floor]
        computed = F64 if dtype == F64 and not self.is_single else F32
        arithmetic = self.roundings * roundoff(computed) * (size + floor)
        # Approximated functions may flush a denormal result.
        least = max(
            ml_dtypes.finfo(dtype).smallest_subnormal.item(), np.finfo(computed).tiny.item()
        )
        return np.asarray(arithmetic + roundoff(dtype) * size + least)


def roundoff(dtype: DType) -> float:
    """The greatest relative error of one rounding."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


EXACT = Error(0)
ROUNDED = Error(1)
APPROXIMATED = Error(8)
FORMULA = Error(8, "one", is_single=True)
SUMMED = Error(16, "peak")
LAYER = Error(16, "peak", is_single=True)
REQUANTIZED = Error(0, steps=1)

_CLASSES = {
    EXACT: """Abs And ArgMax ArgMin BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
        CastLike Ceil CenterCropPad Clip Compress Concat ConcatFromSequence Constant ConstantOfShape
        ConvInteger DepthToSpace Dropout Equal Expand EyeLike Flatten Floor Gather GatherElements
        GatherND GlobalMaxPool Greater GreaterOrEqual Hardmax Identity IsInf IsNaN Less LessOrEqual
        MatMulInteger Max MaxPool MaxUnpool Min Neg NonMaxSuppression NonZero Not OneHot Optional
        OptionalGetElement OptionalHasElement Or Pack Pad QuantizeLinear ReduceMax ReduceMin Relu
        Reshape ReverseSequence Round Scatter ScatterElements ScatterND SequenceAt SequenceConstruct
        SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Sign Size Slice SpaceToDepth
        Split SplitToSequence Squeeze TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unique
        Unpack Unsqueeze Where Xor""",
    ROUNDED: "Add DequantizeLinear Div Mul PRelu Reciprocal Sqrt Sub",
    Error(1, is_single=True): "LeakyRelu Shrink",
    Error(8, is_single=True): "Erf",
    APPROXIMATED: """Acos Acosh Asin Asinh Atan Atanh Cos Cosh Exp Expm1 Log Log1p Pow Sigmoid
        Sin Sinh Softsign Swish Tan Tanh""",
    FORMULA: "Celu Elu Gelu HardSigmoid HardSwish Mish Selu Softplus",
    SUMMED: """AveragePool Col2Im ConvTranspose CumProd CumSum Det Einsum Gemm GlobalAveragePool
        GlobalLpPool GroupedMatMul LogCumSumExp LogSoftmax LpNormalization LpPool MatMul Mean
        ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd ReduceSum
        ReduceSumSquare Softmax Sum""",
    REQUANTIZED: "QLinearConv QLinearMatMul",
}
_ERRORS = {name: error for error, names in _CLASSES.items() for name in names.split()}


def error_of(operator: str) -> Error:
    """What is not listed is a layer of several steps, with sums among them."""
    return _ERRORS.get(operator, LAYER)


def difference(got: Array, want: Array, bound: Array) -> str | None:
    """Where `got` is further from `want` than `bound`, if anywhere. NaN in `bound` allows all."""
    if got.shape != want.shape:
        return f"the shape is {list(got.shape)}, not {list(want.shape)}"
    if got.dtype not in FLOATS and not bound.any():
        is_right = got == want
    else:
        mine, exact = got.astype(F64), want.astype(F64)
        is_right = (mine == exact) | (np.isnan(mine) & np.isnan(exact)) | np.isnan(bound)
        is_right |= np.abs(mine - exact) <= bound
        if got.dtype in FLOATS:
            # A result at the end of the type's range may round to infinity.
            for edge in (exact - bound, exact + bound):
                is_right |= np.isinf(mine) & (
                    mine == np.asarray(edge).astype(got.dtype).astype(F64)
                )
    if is_right.all():
        return None
    at = tuple(int(index) for index in np.argwhere(~is_right)[0])
    return (
        f"{np.count_nonzero(~is_right)} of {got.size} differ: "
        f"{list(at)} is {got[at]}, not {want[at]} ± {bound[at]:.2g}"
    )
