"""Ops that read or write at positions which a tensor gives.

An index out of range fails the run. Eager mode then runs the graph, and raises its own error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..builder import Operand, Value, broadcast_shape
from ..sizes import Size, Unsupported, is_fixed
from .table import Call, translates

_OUT_OF_RANGE = 2**62
_SCATTERS = {
    None: "scatter",
    "add": "scatter_sum",
    "sum": "scatter_sum",
    "multiply": "scatter_product",
    "prod": "scatter_product",
    "amin": "scatter_min",
    "amax": "scatter_max",
}


def _checked(positions: Value, are_valid: Value) -> Value:
    return are_valid.select(positions, _OUT_OF_RANGE)


def _not_negative(indices: Value) -> Value:
    """For the ops in which a negative index is an error, and does not count from the end."""
    indices = indices.to(torch.int64)
    return _checked(indices, indices >= 0)


def _flat_positions(indices: Sequence[Value], sizes: Sequence[Size]) -> Value:
    """The row-major position that an index for each axis stands for."""
    flat, are_valid = indices[0].to(torch.int64), None
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        index = index.to(torch.int64)
        index = (index < 0).select(index + size, index)
        is_valid = (index >= 0) & (index < size)
        are_valid = is_valid if are_valid is None else are_valid & is_valid
        flat = flat * size + index
    if are_valid is None:
        return flat
    # A first index that is far out of range must not wrap around into it.
    first = indices[0].to(torch.int64)
    return _checked(flat, are_valid & (first >= -sizes[0]) & (first < sizes[0]))


@translates("embedding")
def embedding(call: Call, table: Value, indices: Value, *_: Any, **options: Any) -> Value:
    return table.gather(0, _not_negative(indices))


@translates("index_select")
def index_select(call: Call, x: Value, dim: int, indices: Value) -> Value:
    return (x if x.rank else x.merged()).gather(x.axis(dim), _not_negative(indices.merged()))


def _element_positions(x: Value, dim: int, indices: Value) -> Value:
    """The position in ``x`` of each element of ``indices``, which replaces one coordinate."""
    if not x.rank:
        return _not_negative(indices)
    axis, indices = x.axis(dim), indices.to(torch.int64).along(0, x.rank)
    positions = indices * math.prod(x.shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis:
            positions += x.builder.iota(size, other, x.rank) * math.prod(x.shape[other + 1 :])
    return _checked(positions, (indices >= 0) & (indices < x.shape[axis]))


@translates("gather")
def gather(call: Call, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    return x.merged().gather(0, _element_positions(x, dim, indices))


def _scattered(rows: Value, positions: Value, updates: Value, reduce: str | None) -> Value:
    if reduce not in _SCATTERS:
        raise Unsupported(f"a scatter by {reduce}")
    if reduce and rows.dtype == torch.bool:
        rows, updates = rows.to(torch.int64), updates.to(torch.int64)
    return rows.apply(_SCATTERS[reduce], rows.shape, positions, updates)


@translates("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter(
    call: Call,
    x: Value,
    dim: int,
    indices: Value,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if any(is_fixed(size, 0) for size in indices.shape):
        return x
    if not include_self:
        raise Unsupported("a scatter that leaves out what is there")
    updates = call.builder.operand(source, x.dtype)
    for axis, size in enumerate(indices.shape[: updates.rank]):
        updates = updates.slice(axis, 0, size)
    positions = _element_positions(x, dim, indices).merged()
    return _scattered(x.merged(), positions, updates.merged().expand(positions.shape), reduce)


@translates("scatter_add")
def scatter_add(call: Call, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter(call, x, dim, indices, source, "sum")


class _Indexing:
    """NumPy's advanced indexing, in which ``None`` stands for a whole axis."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        self.axes = [axis for axis, index in enumerate(indices) if index is not None]
        self.indices = [index for index in indices if index is not None]
        if any(index.dtype in (torch.bool, torch.uint8) for index in self.indices):
            raise Unsupported("a mask as an index")
        self.shape = broadcast_shape(self.indices)
        are_adjacent = self.axes[-1] - self.axes[0] < len(self.axes)
        self.place = self.axes[0] if are_adjacent else 0
        """Where the axes of the indices come in the result."""
        others = [axis for axis in range(x.rank) if axis not in self.axes]
        self.order = others[: self.place] + self.axes + others[self.place :]
        """The axes of ``x``, with the indexed ones together at that place."""
        self.sizes = [x.shape[axis] for axis in self.axes]

    def is_grid(self) -> bool:
        """Whether each index varies along an axis of its own, as those of a resize do."""
        return len(self.shape) == len(self.axes) and all(
            is_fixed(size, 1) or axis == own
            for own, index in enumerate(self.indices)
            for axis, size in enumerate(index.shape, len(self.shape) - index.rank)
        )


@translates("index.Tensor _unsafe_index.Tensor")
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    it = _Indexing(x, indices)
    x = x.permute(it.order)
    if it.is_grid():
        for axis, positions in enumerate(it.indices, it.place):
            x = x.gather(axis, positions.merged())
        return x
    x = x.merged(it.place, it.place + len(it.axes))
    return x.gather(it.place, _flat_positions(it.indices, it.sizes))


@translates("index_put _unsafe_index_put")
def index_put(
    call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    *whole, mask = indices
    is_masked = mask is not None and mask.dtype == torch.bool and not any(whole)
    if mask is not None and is_masked and not values.rank and not accumulate:
        return mask.along(len(whole), x.rank).select(values.to(x.dtype), x)

    it = _Indexing(x, indices)
    ordered, place = x.permute(it.order), it.place
    rows = ordered.merged(place, place + len(it.axes))
    shape = rows.shape_with(place, *it.shape)
    updates = values.to(x.dtype).reshape(values.shape[max(values.rank - len(shape), 0) :])
    updates = updates.expand(shape).merged(place, place + len(it.shape)).moved(place, 0)
    positions = _flat_positions(it.indices, it.sizes).merged()
    rows = _scattered(rows.moved(place, 0), positions, updates, "sum" if accumulate else None)
    ordered = rows.moved(0, place).reshape(ordered.shape)
    return ordered.permute([it.order.index(axis) for axis in range(x.rank)])


@translates("index_copy")
def index_copy(call: Call, x: Value, dim: int, indices: Value, source: Value) -> Value:
    whole: list[Value | None] = [None] * x.axis(dim)
    x = x if x.rank else x.merged()
    return index_put(call, x, [*whole, _not_negative(indices.merged())], source)
