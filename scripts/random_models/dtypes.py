"""Element types, and random arrays of them."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL = np.dtype(bool)
F16, BF16, F32, F64 = (np.dtype(t) for t in ("f2", ml_dtypes.bfloat16, "f4", "f8"))
I4, I8, I16, I32, I64 = (np.dtype(t) for t in (ml_dtypes.int4, "i1", "i2", "i4", "i8"))
U4, U8, U16, U32, U64 = (np.dtype(t) for t in (ml_dtypes.uint4, "u1", "u2", "u4", "u8"))

FLOATS: tuple[DType, ...] = (F16, BF16, F32, F64)
INTEGERS: tuple[DType, ...] = (I8, I16, I32, I64, U8, U16, U32, U64)
ALL: tuple[DType, ...] = (*FLOATS, *INTEGERS, BOOL)


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    if dtype == BOOL:
        return 0, 1
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def random_array(
    rng: np.random.Generator,
    dtype: DType,
    shape: tuple[int, ...],
    *,
    scale: float,
    within: tuple[float, float] | None,
    extremes: bool,
) -> Array:
    """Normal floats or small integers, or uniform ones `within` a range that includes its ends.

    With `extremes`, about one element in eight lies at an edge of the type or of a rounding.
    """
    values: Array
    if dtype not in FLOATS:
        least, most = limits(dtype)
        low, high = within or (-9, 9)
        low, high = max(int(low), least), min(int(high), most)
        wide = np.uint64 if dtype == U64 else np.int64
        values = rng.integers(low, high, shape, wide, endpoint=True)
        edges = np.array([least, most, 0, 1, most - 1, most // 2 + 1, least + 1], wide)
    else:
        if within:
            values = rng.uniform(*within, shape)
        else:
            values = rng.standard_normal(shape, np.float64 if dtype == F64 else np.float32) * scale
        edges = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 1e-4])
    if extremes:
        values = np.where(rng.random(shape) < 1 / 8, rng.choice(edges, shape), values)
    return np.asarray(values).astype(dtype)
