"""Ops that move elements by their positions alone."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from ..builder import DTYPES, Operand, Value
from ..layout import Layout
from ..sizes import Size, Unsupported, is_fixed
from .table import Call, translates


@translates("view _unsafe_view _reshape_alias view_copy unsqueeze")
@translates("squeeze squeeze.dim squeeze.dims prims.squeeze prims.split_dim prims.collapse_view")
def reshape(call: Call, x: Value, *_: Any) -> Value:
    return x.reshape(call.shape)


@translates("view.dtype")
def bitcast(call: Call, x: Value, dtype: Any) -> Value:
    if x.dtype.itemsize != dtype.itemsize or torch.bool in (x.dtype, dtype):
        raise Unsupported("a bitcast changes the shape, or is of truths")
    return call.builder.node("bitcast", [x], dtype, x.shape, to=DTYPES[dtype])


@translates("expand")
def expand(call: Call, x: Value, size: Any, implicit: bool = False) -> Value:
    return x.expand(call.shape)


@translates("prims.broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Value, shape: Sequence[Size], axes: Sequence[int]) -> Value:
    sizes = dict(zip(axes, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(call.shape)


@translates("permute prims.transpose")
def permute(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([x.axis(dim) for dim in dims])


@translates("t transpose.int")
def transpose(call: Call, x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    swap = {x.axis(dim0): x.axis(dim1), x.axis(dim1): x.axis(dim0)}
    return x.permute([swap.get(axis, axis) for axis in range(x.rank)])


def _position(index: Size | None, size: Size) -> Size:
    """Where a slice starts."""
    if index is None:
        return 0
    if index < 0:
        return size + index if size + index >= 0 else 0
    return index if index <= size else size


@translates("slice.Tensor")
def slice_(
    call: Call, x: Value, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Value:
    axis = x.axis(dim)
    return x.slice(axis, _position(start, x.shape[axis]), call.shape[axis], int(step))


@translates("select.int")
def select(call: Call, x: Value, dim: int, index: Size) -> Value:
    axis = x.axis(dim)
    return x.slice(axis, _position(index, x.shape[axis]), 1)


@translates("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes")
def split(call: Call, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    axis = x.axis(dim)
    counts = [part.shape[axis] for part in call.results]
    return [x.slice(axis, *span) for span in zip(accumulate([0, *counts]), counts, strict=False)]


@translates("unbind.int")
def unbind(call: Call, x: Value, dim: int = 0) -> list[Value]:
    return [x.slice(x.axis(dim), index, 1) for index in range(len(call.results))]


@translates("cat prims.cat")
def cat(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector may be among tensors of any rank.
    parts = [x.to(call.dtype) for x in tensors if not any(is_fixed(size, 0) for size in x.shape)]
    return call.builder.concat(parts, parts[0].axis(dim))


@translates("stack")
def stack(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    axis = dim % len(call.shape)
    return cat(call, [x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in tensors], axis)


@translates("slice_scatter")
def slice_scatter(
    call: Call,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Size = None,
    end: Size = None,
    step: Size = 1,
) -> Value:
    axis, part = x.axis(dim), part.to(x.dtype)
    first, count = _position(start, x.shape[axis]), part.shape[axis]
    if step != 1:
        rows = x.moved(axis, 0)
        positions = call.builder.iota(count) * step + first
        return rows.apply("scatter", rows.shape, positions, part.moved(axis, 0)).moved(0, axis)
    after = x.slice(axis, first + count, x.shape[axis] - first - count)
    return cat(call, [x.slice(axis, 0, first), part, after], axis)


@translates("select_scatter")
def select_scatter(call: Call, x: Value, part: Value, dim: int, index: Size) -> Value:
    return slice_scatter(call, x, part.reshape(x.shape_with(x.axis(dim), 1)), dim, index)


@translates("flip prims.rev")
def flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for axis in map(x.axis, dims if x.rank else ()):
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@translates("roll")
def roll(call: Call, x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    x = x if dims and x.rank else x.merged()
    for shift, axis in zip(shifts, map(x.axis, dims or [0]), strict=True):
        size = x.shape[axis]
        cut = _position(-shift, size) if -size <= shift <= size else -shift % size
        x = cat(call, [x.slice(axis, cut, size - cut), x.slice(axis, 0, cut)], axis)
    return x


@translates("repeat")
def repeat(call: Call, x: Value, repeats: Sequence[Size]) -> Value:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    tiles = [size for pair in zip(repeats, sizes, strict=True) for size in pair]
    return x.reshape([it for size in sizes for it in (1, size)]).expand(tiles)


@translates("constant_pad_nd")
def constant_pad(call: Call, x: Value, pad: Sequence[Size], value: Operand = 0) -> Value:
    widths = [*pad, *[0] * (2 * x.rank - len(pad))]
    before, after = widths[-2::-2], widths[::-2]
    added = [[width if width >= 0 else 0 for width in side] for side in (before, after)]
    x = x.pad(added[0], added[1], value)
    for axis, width in enumerate(before):
        x = x.slice(axis, 0 if width >= 0 else -width, call.shape[axis])
    return x


@translates("unfold")
def unfold(call: Call, x: Value, dimension: int, size: Size, step: Size) -> Value:
    if not x.rank:
        return x
    axis, iota = x.axis(dimension), call.builder.iota
    windows = iota(call.shape[axis], 0, 2) * step + iota(size, 1, 2)
    return x.gather(axis, windows).moved(axis + 1, -1)


@translates("as_strided prims.as_strided")
def as_strided(
    call: Call, x: Value, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size = None
) -> Value:
    source = call.arguments[0]
    layout = Layout.of(source)
    start = 0 if storage_offset is None else storage_offset - source.storage_offset()
    last = start + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if not (layout.is_dense(source) and start >= 0 and last < source.numel()):
        raise Unsupported("the view reaches beyond its tensor")
    positions = call.builder.operand(start, torch.int64)
    for axis, step in enumerate(stride):
        positions += call.builder.iota(size[axis], axis, len(size)) * step
    return x.permute(layout.order).merged().gather(0, positions)


def _triangle(call: Call, x: Value, diagonal: Size, is_upper: bool) -> Value:
    rows, columns = (call.builder.iota(x.shape[axis - 2], axis, 2) for axis in (0, 1))
    is_kept: Value = rows + diagonal <= columns if is_upper else columns <= rows + diagonal
    return is_kept.select(x, 0)


@translates("triu")
def triu(call: Call, x: Value, diagonal: Size = 0) -> Value:
    return _triangle(call, x, diagonal, True)


@translates("tril")
def tril(call: Call, x: Value, diagonal: Size = 0) -> Value:
    return _triangle(call, x, diagonal, False)
