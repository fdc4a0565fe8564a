"""Convs and pools. The IR has their channels last, and its passes cancel the transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..builder import Value
from ..sizes import Shape, Size, Unsupported
from .movement import constant_pad, flip
from .normalization import as_f32
from .table import Call, translates


def _per_axis(values: Size | Sequence[Size], count: int) -> list[int]:
    listed = values if isinstance(values, Sequence) else [values]
    return [int(value) for value in listed] * (count // len(listed))


def _conv(x: Value, w: Value, sides: Shape, groups: int, **window: Any) -> Value:
    """On ``[N, C, spatial..]`` and ``[O, C / groups, kernel..]``, giving ``[N, spatial.., O]``."""
    w = w.reshape([int(size) for size in w.shape])
    x = x.reshape(x.shape_with(1, w.shape[1] * groups)).moved(1, -1)
    shape = (x.shape[0], *sides, w.shape[0])
    return x.apply("conv", shape, w.moved(1, -1), groups=groups, **window)


@translates("convolution")
def convolution(
    call: Call,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
) -> Value:
    x, w, groups = as_f32(x), as_f32(w), int(groups)
    strides, pads, dilations = (_per_axis(it, w.rank - 2) for it in (stride, padding, dilation))
    if not transposed:
        window = {"strides": strides, "dilations": dilations, "before": pads, "after": pads}
        y = _conv(x, w, call.shape[2:], groups, **window)
    elif max(dilations) == 1:
        y = _transposed(call, x, w, strides, groups).moved(-1, 1)
        widths: list[Size] = []
        for pad, own, size in zip(pads, y.shape[2:], call.shape[2:], strict=True):
            widths = [-pad, size - own + pad, *widths]
        y = constant_pad(call, y, widths).moved(1, -1)
    else:
        raise Unsupported("a transposed conv with dilation")
    return (y if bias is None else y + bias.wide()).moved(-1, 1)


def _transposed(call: Call, x: Value, w: Value, strides: list[int], groups: int) -> Value:
    """An uncropped transposed conv, as a conv with an output for each phase of the stride."""
    count, (channels, outputs, *kernel) = len(strides), map(int, w.shape)
    taps = [math.ceil(size / stride) for size, stride in zip(kernel, strides, strict=True)]
    pairs = list(zip(taps, strides, strict=True))
    excess = [a * b - size for (a, b), size in zip(pairs, kernel, strict=True)]
    w = w.pad([0] * w.rank, [0, 0, *excess])
    w = w.reshape([groups, channels // groups, outputs, *(it for pair in pairs for it in pair)])
    tap_axes, phase_axes = range(3, w.rank, 2), range(4, w.rank, 2)
    w = flip(call, w, tap_axes).permute([0, *phase_axes, 2, 1, *tap_axes]).merged(0, count + 2)

    pads = [size - 1 for size in taps]
    sides = tuple(side + pad for side, pad in zip(x.shape[2:], pads, strict=True))
    y = _conv(x, w, sides, groups, before=pads, after=pads)
    y = y.reshape((x.shape[0], *sides, groups, *strides, outputs))
    interleaved = [it for axis in range(1, count + 1) for it in (axis, axis + count + 1)]
    y = y.permute([0, *interleaved, count + 1, y.rank - 1])
    whole = [side * stride for side, stride in zip(sides, strides, strict=True)]
    return y.reshape((x.shape[0], *whole, groups * outputs))


class _Pool:
    """A window over the last ``count`` axes."""

    def __init__(
        self, call: Call, count: int, kernel: Any, stride: Any, padding: Any, ceil_mode: bool
    ) -> None:
        self.count, self.sides = count, call.shape[-count:]
        self.kernel, self.pads = _per_axis(kernel, count), _per_axis(padding, count)
        self.strides = _per_axis(stride or kernel, count)
        self.overhangs = [stride - 1 if ceil_mode else 0 for stride in self.strides]

    def apply(self, op: str, x: Value, pads: list[int], dilation: Any = 1) -> Value:
        """Pool ``[C, spatial..]`` or ``[N, C, spatial..]``, to the latter."""
        x = x.along(self.count + 2 - x.rank, self.count + 2).moved(1, -1)
        dilations = _per_axis(dilation, self.count)
        after = [pad + overhang for pad, overhang in zip(pads, self.overhangs, strict=True)]
        sides = [
            (x.shape[axis + 1] + pads[axis] + after[axis] - dilations[axis] * (size - 1) - 1)
            // self.strides[axis]
            + 1
            if self.overhangs[axis]
            else self.sides[axis]
            for axis, size in enumerate(self.kernel)
        ]
        window = {"strides": self.strides, "dilations": dilations, "before": pads, "after": after}
        y = x.apply(op, (x.shape[0], *sides, x.shape[-1]), kernel=self.kernel, **window)
        # A last window that starts in the padding does not count.
        for axis, side in enumerate(self.sides, 1):
            y = y.slice(axis, 0, side)
        return y.moved(-1, 1)


def _max_pool(
    count: int,
    call: Call,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Value | None]:
    pool = _Pool(call, count, kernel, stride, padding, ceil_mode)
    return [pool.apply("pool_max", x.wide(), pool.pads, dilation), None]


def _average_pool(
    count: int,
    call: Call,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    pool = _Pool(call, count, kernel, stride, padding, ceil_mode)
    sums = pool.apply("pool_sum", x.wide(), pool.pads)
    if divisor_override or not (ceil_mode or (any(pool.pads) and not count_include_pad)):
        return sums / (divisor_override or math.prod(pool.kernel))
    counted = pool.pads if count_include_pad else [0] * count
    sides = [side + 2 * pad for side, pad in zip(x.shape[-count:], counted, strict=True)]
    ones = call.builder.full((1, *sides), 1, sums.dtype)
    return sums / pool.apply("pool_sum", ones, [0] * count if count_include_pad else pool.pads)


def _adaptive_pool(reduction: str, x: Value, sides: Sequence[Size]) -> Value:
    """The ``sum`` of each window is divided by its size."""
    for axis, side in enumerate(map(int, sides), x.rank - len(sides)):
        size, iota = x.shape[axis], x.builder.iota
        if isinstance(size, int) and size % side == 0:
            windows = x.reshape(x.shape_with(axis, side, size // side))
            lengths = x.builder.operand(size // side, x.dtype)
        else:
            starts = iota(side, 0, 2) * size / side
            ends = ((iota(side, 0, 2) + 1) * size + (side - 1)) / side
            # Each window is read as if it were the longest that there can be.
            positions = starts + iota((size + side - 1) // side + 1, 1, 2)
            windows = x.gather(axis, positions.map("min", ends - 1))
            if reduction == "sum":
                windows = (positions < ends).along(axis, windows.rank).select(windows, 0)
            lengths = (ends - starts).to(x.dtype).along(axis, windows.rank)
        pooled = windows.reduce(reduction, [axis + 1])
        x = (pooled / lengths if reduction == "sum" else pooled).reshape(x.shape_with(axis, side))
    return x


@translates("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(call: Call, x: Value, sides: Sequence[Size]) -> Value:
    return _adaptive_pool("sum", x.wide(), sides)


@translates("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(call: Call, x: Value, sides: Sequence[Size]) -> list[Value | None]:
    return [_adaptive_pool("max", x.wide(), sides), None]


for _count in (2, 3):
    translates(f"max_pool{_count}d_with_indices")(partial(_max_pool, _count))
    translates(f"avg_pool{_count}d")(partial(_average_pool, _count))
