"""Ops that combine or order the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from ..builder import Value
from ..sizes import Size
from .indexing import gather
from .table import Call, translates

Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> list[int]:
    """None at all stand for every axis."""
    dims = [dims] if isinstance(dims, int) else dims
    return [x.axis(dim) for dim in dims] if dims and x.rank else list(range(x.rank))


def _numeric(x: Value) -> Value:
    """With an axis, and of a type that has an order."""
    x = x.to(torch.uint8) if x.dtype == torch.bool else x.wide()
    return x if x.rank else x.merged()


def _total(
    reduction: str, call: Call, x: Value, dim: Dims = None, *_: Any, **options: Any
) -> Value:
    x = x.to(call.dtype)
    return (x.to(torch.int64) if x.dtype == torch.bool else x.wide()).reduce(
        reduction, _axes(x, dim)
    )


def _extreme(
    reduction: str, call: Call, x: Value, dim: Dims = None, keepdim: bool = False
) -> Value:
    return _numeric(x).reduce(reduction, _axes(x, dim))


def _position(
    reduction: str, call: Call, x: Value, dim: int | None = None, keepdim: bool = False
) -> Value:
    x = _numeric(x.merged() if dim is None else x)
    return x.reduce(f"arg_{reduction}", [x.axis(dim or 0)])


def _extreme_and_position(reduction: str, call: Call, *arguments: Any) -> list[Value]:
    return [_extreme(reduction, call, *arguments), _position(reduction, call, *arguments)]


def _scan(reduction: str, call: Call, x: Value, dim: int, **options: Any) -> Value:
    x = _numeric(x.to(call.dtype))
    return x.apply(f"scan_{reduction}", x.shape, axis=x.axis(dim))


translates("sum sum.dim_IntList")(partial(_total, "sum"))
translates("prod prod.dim_int")(partial(_total, "product"))
translates("cumsum")(partial(_scan, "sum"))
translates("cumprod")(partial(_scan, "product"))
for _name in ("min", "max"):
    translates(f"{_name} a{_name}")(partial(_extreme, _name))
    translates(f"arg{_name}")(partial(_position, _name))
    translates(f"{_name}.dim")(partial(_extreme_and_position, _name))


def _any(truths: Value, dim: Dims) -> Value:
    axes = [] if dim is not None and not isinstance(dim, int) and not dim else _axes(truths, dim)
    return truths.to(torch.uint8).reduce("max", axes).to(torch.bool)


@translates("any any.dim any.dims")
def any_(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _any(x.to(torch.bool), dim)


@translates("all all.dim all.dims")
def all_(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return ~_any(~x.to(torch.bool), dim)


def _count(x: Value, axes: Sequence[int]) -> Size:
    return math.prod(x.shape[axis] for axis in axes)


@translates("mean mean.dim")
def mean(call: Call, x: Value, dim: Dims = None, *_: Any, **options: Any) -> Value:
    axes = _axes(x, dim)
    return call.promoted(x).reduce("sum", axes) / call.promoted(_count(x, axes))


@translates("var_mean.correction")
def var_mean(
    call: Call, x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> list[Value]:
    axes, centre = _axes(x, dim), mean(call, x, dim)
    deviations = x.wide() - centre
    freedom = call.promoted(_count(x, axes)) - (1 if correction is None else correction)
    return [(deviations * deviations).reduce("sum", axes) / freedom.map("max", 0), centre]


@translates("var.correction")
def var(call: Call, *arguments: Any, **options: Any) -> Value:
    return var_mean(call, *arguments, **options)[0]


@translates("std.correction")
def std(call: Call, *arguments: Any, **options: Any) -> Value:
    return var(call, *arguments, **options).map("sqrt")


def _sorted(call: Call, x: Value, dim: int, descending: bool, **count: Size) -> list[Value]:
    keys, axis = _numeric(x), x.axis(dim)
    shape = call.shape or (1,)
    order = call.builder.node(
        "sort", [keys], torch.int64, shape, axis=axis, descending=descending, **count
    )
    return [gather(call, x.reshape(keys.shape), axis, order), order]


@translates("sort sort.stable")
def sort(
    call: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Value]:
    return _sorted(call, x, dim, descending)


@translates("topk")
def topk(
    call: Call, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    return _sorted(call, x, dim, largest, count=k if x.rank else 1)
