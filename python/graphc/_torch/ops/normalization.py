"""Norms and softmax, which stay whole. In f64, torch's decompositions stand in for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..builder import Value
from ..sizes import Size, Unsupported
from .table import Call, translates


def as_f32(x: Value) -> Value:
    """The operand of one of the IR's composites."""
    x = x.wide()
    if x.dtype != torch.float32:
        raise Unsupported(str(x.dtype))
    return x


def _row_function(name: str, call: Call, x: Value, dim: int, half_to_float: bool = False) -> Value:
    rows = as_f32(x if x.rank else x.merged()).moved(dim, -1)
    return rows.apply(name, rows.shape).moved(-1, dim)


translates("_softmax")(partial(_row_function, "softmax"))
translates("_log_softmax")(partial(_row_function, "log_softmax"))


@translates("_safe_softmax")
def safe_softmax(call: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    x = as_f32(x.to(call.dtype))
    is_masked = x.reduce("max", [x.axis(dim)] if x.rank else []).equals(-math.inf)
    return is_masked.select(0, _row_function("softmax", call, x, dim))


def _normalised(rows: Value, eps: float) -> list[Value]:
    """The rows, and the mean and the inverse deviation of each."""
    norm, each = partial(rows.apply, "layer_norm", epsilon=float(eps)), (*rows.shape[:-1], 1)
    return [norm(rows.shape), norm(each, part="mean"), norm(each, part="inverse_deviation")]


def _affine(x: Value, weight: Value | None, bias: Value | None, axis: int) -> Value:
    x = x if weight is None else x * weight.to(x.dtype).along(axis, x.rank)
    return x if bias is None else x + bias.to(x.dtype).along(axis, x.rank)


@translates("native_layer_norm")
def layer_norm(
    call: Call,
    x: Value,
    shape: Sequence[Size],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> list[Value]:
    axis = x.rank - len(shape)
    rows, *statistics = _normalised(as_f32(x).merged(axis), eps)
    return [_affine(rows.reshape(x.shape), weight, bias, axis), *statistics]


@translates("native_group_norm")
def group_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    eps: float,
) -> list[Value]:
    grouped = as_f32(x).reshape((batch, groups, channels // groups * pixels))
    rows, *statistics = _normalised(grouped, eps)
    return [_affine(rows.reshape(x.shape), weight, bias, 1), *statistics]


@translates("_native_batch_norm_legit_no_training")
def batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> list[Value | None]:
    scale = _affine(1 / (call.promoted(variance) + eps).map("sqrt"), weight, None, 0)
    shift = _affine(-call.promoted(mean), scale, bias, 0)
    return [_affine(x.wide(), scale, shift, 1), None, None]
