"""Ops that make a tensor, or a copy of one. The result has their options, such as the type."""

from __future__ import annotations

from typing import Any

import torch

from ..builder import Operand, Value
from .table import Call, translates


@translates("zeros zeros_like new_zeros")
@translates("empty.memory_format empty_like empty_strided empty_permuted")
@translates("new_empty new_empty_strided")
def zeros(call: Call, *_: Any, **options: Any) -> Value:
    return call.builder.full(call.shape, 0, call.dtype)


@translates("ones ones_like new_ones")
def ones(call: Call, *_: Any, **options: Any) -> Value:
    return call.builder.full(call.shape, 1, call.dtype)


@translates("full full_like new_full scalar_tensor fill.Scalar fill.Tensor prims.fill")
def full(call: Call, *arguments: Operand, **options: Any) -> Value:
    return call.builder.full(call.shape, arguments[-1], call.dtype)


@translates("arange arange.start arange.start_step")
def arange(call: Call, *bounds: Any, **options: Any) -> Value:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return iota(call, call.shape[0], start=start, step=step)


@translates("prims.iota")
def iota(call: Call, length: Any, *, start: Any, step: Any, **options: Any) -> Value:
    positions = call.builder.iota(length)
    if call.dtype.is_floating_point and not all(isinstance(x, int) for x in (start, step)):
        positions = positions.to(torch.float64)
    return positions.map("mul", step).map("add", start)


@translates("clone alias detach lift_fresh lift_fresh_copy prims.clone prims.view_of")
@translates("alias_copy detach_copy")
def identity(call: Call, x: Value, **options: Any) -> Value:
    return x


@translates("_to_copy prims.convert_element_type")
def convert(call: Call, x: Value, *_: Any, **options: Any) -> Value:
    # torch wraps a float that is beyond u8, and the IR would saturate.
    wraps = x.dtype.is_floating_point and call.dtype == torch.uint8
    return x.to(torch.int64) if wraps else x


@translates("copy")
def copy(call: Call, target: Value, x: Value, non_blocking: bool = False) -> Value:
    x = convert(call, x).to(call.dtype)
    return x.reshape(x.shape[max(x.rank - target.rank, 0) :]).expand(call.shape)
