"""Element types, as graphc, ONNX and NumPy name them."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import numpy as np

from ._errors import UnsupportedError


class ElementType(NamedTuple):
    own: str
    onnx: str
    number: int
    """In ``onnx.TensorProto``."""
    numpy: str


TYPES = [
    ElementType("f32", "float", 1, "float32"),
    ElementType("u8", "uint8", 2, "uint8"),
    ElementType("i8", "int8", 3, "int8"),
    ElementType("u16", "uint16", 4, "uint16"),
    ElementType("i16", "int16", 5, "int16"),
    ElementType("i32", "int32", 6, "int32"),
    ElementType("i64", "int64", 7, "int64"),
    ElementType("bool", "bool", 9, "bool"),
    ElementType("f16", "float16", 10, "float16"),
    ElementType("f64", "double", 11, "float64"),
    ElementType("u32", "uint32", 12, "uint32"),
    ElementType("u64", "uint64", 13, "uint64"),
    ElementType("bf16", "bfloat16", 16, "bfloat16"),
]
_BY_OWN_NAME = {kind.own: kind for kind in TYPES}
_BY_OTHER_NAME: dict[str | int, ElementType] = {
    key: kind for kind in TYPES for key in (kind.number, kind.numpy, f"tensor({kind.onnx})")
}


def element_type(given: Any) -> ElementType:
    """The type that ONNX's number, a name such as ``"tensor(float)"`` or a NumPy type means."""
    is_named = isinstance(given, int) or (isinstance(given, str) and given.endswith(")"))
    key = given if is_named else np.dtype(given).name
    if key not in _BY_OTHER_NAME:
        raise UnsupportedError(f"graphc has no element type {key}")
    return _BY_OTHER_NAME[key]


def tensor_type(dtype: str | None) -> str:
    return f"tensor({_BY_OWN_NAME[dtype].onnx if dtype else 'undefined'})"


def numpy_type(dtype: str | None) -> np.dtype[Any] | None:
    if dtype == "bf16":
        importlib.import_module("ml_dtypes")
    return np.dtype(_BY_OWN_NAME[dtype].numpy) if dtype else None
