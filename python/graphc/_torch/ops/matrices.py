"""Matmuls. The IR has fast kernels for them only in f32 and in bytes."""

from __future__ import annotations

from typing import Any

import torch

from ..builder import Value
from ..sizes import is_fixed
from .elementwise import scaled
from .normalization import as_f32
from .table import Call, translates


def _product(a: Value, b: Value, dtype: Any = torch.float32) -> Value:
    return a.builder.node("matmul", [a, b], dtype, (*a.shape[:-1], b.shape[-1]))


@translates("mm bmm mv dot")
def matmul(call: Call, a: Value, b: Value) -> Value:
    a, b = as_f32(a), as_f32(b)
    source = [it for it in call.arguments if isinstance(it, torch.Tensor)][-1]
    has_one_row = a.rank == b.rank > 1 and is_fixed(a.shape[-2], 1)
    if has_one_row and is_fixed(source.stride(-2), 1) and not call.builder.has_constant_weights:
        # Packing a weight for one row would cost more than the product. This reads it once.
        return (b.moved(-1, -2) * a).reduce("sum", [b.rank - 1])
    if b.codes and a.rank == b.rank == 2 and not is_fixed(b.shape[0], 0):
        parameters = (call.builder.operand(1, a.dtype), call.builder.operand(0, torch.int8))
        shape = (a.shape[0], b.shape[1])
        return a.apply(
            "quantized_matmul", shape, b.codes, *parameters, bits=8, group=int(b.shape[0])
        )
    return _product(a if a.rank > 1 else a.along(1, 2), b if b.rank > 1 else b.along(0, 2))


@translates("addmm baddbmm addmv")
def addmm(call: Call, x: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    product = scaled(call, matmul(call, a, b).reshape(call.shape), alpha)
    # With a beta of 0, not even NaN comes through.
    return product if is_fixed(beta, 0) else product + scaled(call, x, beta)


@translates("_int_mm")
def int_mm(call: Call, a: Value, b: Value) -> Value:
    return _product(a, b, torch.int32)


@translates("_weight_int8pack_mm")
def int8_weight_mm(call: Call, x: Value, codes: Value, scales: Value) -> Value:
    return matmul(call, x, codes.permute([1, 0]).to(torch.float32)) * scales.wide()
