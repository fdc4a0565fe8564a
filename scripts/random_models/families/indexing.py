"""Gathers, scatters and selections."""

from __future__ import annotations

import math

import numpy as np

from ..draft import Draft, Tensor
from ..dtypes import BOOL, F32, I32, I64
from ..family import family, step
from ..tolerance import EXACT, SUMMED


def indices(g: Draft, shape: list[int], extent: int) -> Tensor:
    least = -extent if g.opset >= 11 else 0
    return g.data(g.pick(I32, I64), shape, within=(least, extent - 1), fed=0.6)


@step("Gather", least_rank=1, empty=False, share=2)
def gather(g: Draft, name: str, x: Tensor) -> None:
    axis = g.maybe(g.axis(x.rank), 0.8)
    shape = [g.extent(4) for _ in range(g.integer(0, 2))]
    g.op(name, x, indices(g, shape, x.shape[axis or 0]), axis=axis)


@step("GatherElements", least_rank=1, empty=False)
def gather_elements(g: Draft, name: str, x: Tensor) -> None:
    axis, is_partial = g.axis(x.rank), g.chance(0.3)
    shape = [g.integer(1, n) if is_partial else n for n in x.shape]
    shape[axis] = g.extent(5)
    g.op(name, x, indices(g, shape, x.shape[axis]), axis=axis)


@step("GatherND", least_rank=1, empty=False)
def gather_nd(g: Draft, name: str, x: Tensor) -> None:
    batch = g.integer(0, x.rank - 1) if g.opset >= 12 else 0
    extents = np.array(x.shape[batch : g.integer(batch + 1, x.rank)])
    shape = [*x.shape[:batch], *(g.extent(3) for _ in range(g.integer(0, 2))), len(extents)]
    at = g.constant(g.rng().integers(-extents, extents, shape), fed=0.7)
    g.op(name, x, at, batch_dims=batch or None)


def reduction(g: Draft, x: Tensor) -> str | None:
    if g.opset < 16 or x.dtype == BOOL:
        return None
    later = ("max", "min") * (g.opset >= 18) + ("mean",) * (g.opset >= 29)
    return g.pick(None, "none", "add", "mul", *later)


@step("Scatter", least_rank=1, trusted_since=11, empty=False)
@step("ScatterElements", least_rank=1, empty=False)
def scatter_elements(g: Draft, name: str, x: Tensor) -> None:
    axis, how = g.axis(x.rank), reduction(g, x)
    shape, extent = [g.integer(1, n) for n in x.shape], x.shape[axis]
    # Without a reduction, the result for a repeated index is not defined.
    whole = [extent if at == axis % x.rank else n for at, n in enumerate(shape)]
    at = g.rng().random(whole).argsort(axis).take(range(shape[axis]), axis)
    at = at // 2 if how not in (None, "none") else at
    at = at - extent * (g.chance() and g.opset >= 11)
    inputs = g.constant(at, g.pick(I32, I64), fed=0.7), g.data(x.dtype, shape)
    g.op(name, x, *inputs, axis=axis, reduction=how, error=SUMMED if how else EXACT)


@step("ScatterND", least_rank=1, empty=False)
def scatter_nd(g: Draft, name: str, x: Tensor) -> None:
    depth, how = g.integer(1, x.rank), reduction(g, x)
    places = math.prod(x.shape[:depth])
    flat = g.rng().permutation(places)[: g.extent(6, 300)]
    flat = flat // 2 if how not in (None, "none") else flat
    at = np.stack(np.unravel_index(flat, x.shape[:depth]), -1) - np.multiply(
        x.shape[:depth], g.chance()
    )
    inputs = g.constant(at, fed=0.7), g.data(x.dtype, [len(flat), *x.shape[depth:]])
    g.op(name, x, *inputs, reduction=how, error=SUMMED if how else EXACT)


@step("TensorScatter", least_rank=2, empty=False)
def tensor_scatter(g: Draft, name: str, x: Tensor) -> None:
    axis, mode = g.signed(g.integer(1, x.rank - 1), x.rank), g.pick(None, "linear", "circular")
    shape, room = list(x.shape), x.shape[axis]
    shape[axis] = g.integer(1, room)
    last = 2 * room if mode == "circular" else room - shape[axis]
    starts = g.maybe(g.data(I64, x.shape[:1], within=(0, last)), 0.8)
    g.op(name, x, g.data(x.dtype, shape), starts, axis=axis, mode=mode)


@step("ReverseSequence", least_rank=2, empty=False)
def reverse_sequence(g: Draft, name: str, x: Tensor) -> None:
    time = g.integer(0, 1)
    lengths = g.data(I64, [x.shape[1 - time]], within=(0, x.shape[time]), fed=0.7)
    g.op(name, x, lengths, time_axis=time, batch_axis=1 - time)


@family("index-out-of-range", since=13)
def index_out_of_range(g: Draft, _: str) -> None:
    x = g.data(F32, [g.extent(), g.extent()])
    rows, columns = x.shape
    beyond = g.pick(rows, rows + 7, -rows - 1, 2**40)
    at = g.constant([[beyond]], fed=0.8)
    match g.integer(0, 5):
        case 0:
            g.op("Gather", x, at)
        case 1:
            g.op("GatherElements", x, at)
        case 2:
            g.op("GatherND", x, at)
        case 3:
            g.op("ScatterElements", x, at, g.data(F32, [1, 1]))
        case 4:
            g.op("ScatterND", x, at, g.data(F32, [1, columns]))
        case _:
            g.op("ReverseSequence", x, g.constant([g.pick(rows + 1, -1)] * columns, fed=0.8))
    g.is_invalid = True


@step("TopK", least_rank=1, jumps=True, empty=False)
def top_k(g: Draft, name: str, x: Tensor) -> None:
    axis = g.maybe(g.axis(x.rank))
    count = g.integer(1, x.shape[-1 if axis is None else axis])
    inputs, k = ([x], count) if g.has(name, "k") else ([x, g.constant([count])], None)
    g.node(name, *inputs, outputs=2, axis=axis, k=k, largest=g.flag(), sorted=g.maybe(1))


@family("NonMaxSuppression", large=0)
def non_max_suppression(g: Draft, name: str) -> None:
    batch, count, is_centred = g.extent(2), g.extent(30), g.flag()
    boxes = g.data(F32, [batch, count, 4], within=(0.2, 1))
    scores = g.data(F32, [batch, g.extent(3), count], within=(0, 1))
    limits = [
        g.constant([g.integer(0, 12)]),
        g.constant([g.real(0, 0.8)], F32),
        g.constant([g.real(0, 0.8)], F32),
    ]
    g.op(name, boxes, scores, *limits[: g.pick(0, 1, 2, 3, 3, 3)], center_point_box=is_centred)
