"""Convolutions and pools."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..draft import Draft, Oracle, Tensor
from ..dtypes import F32, I8, U8, DType
from ..family import family, step
from ..tolerance import SUMMED, Error

WINOGRAD = Error(10 * SUMMED.roundings, "peak")
"""The transforms of a 3x3 conv amplify its rounding errors about tenfold."""


@dataclass(frozen=True)
class Window:
    """A kernel, how it slides, and spatial extents that it fits into."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    auto_pad: str | None
    extents: list[int]

    def attributes(self) -> dict[str, Any]:
        return {
            "strides": self.strides if max(self.strides) > 1 else None,
            "dilations": self.dilations if max(self.dilations) > 1 else None,
            "pads": self.pads if any(self.pads) else None,
            "auto_pad": self.auto_pad,
        }

    def reach(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def positions(self) -> list[int]:
        """How often the kernel fits along each axis, under explicit padding."""
        axes = len(self.kernel)
        padded = [n + self.pads[i] + self.pads[axes + i] for i, n in enumerate(self.extents)]
        return [(n - self.reach(i)) // self.strides[i] + 1 for i, n in enumerate(padded)]


def window(g: Draft, *, axes: int = 0, dilates: bool = True, automatic: bool = True) -> Window:
    axes = axes or (2 if g.is_large else g.pick(1, 2, 2, 2, 3))
    kernel = g.pick([3] * axes, [1] * axes, *[g.integers(axes, 1, 4)] * (1 if g.is_large else 3))
    ones = [1] * axes
    strides = g.pick(ones, ones, [2] * axes, g.integers(axes, 1, 3))
    dilations = g.pick(ones, ones, g.integers(axes, 1, 3)) if dilates else ones
    auto_pad = g.pick(*[None] * 5, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    # ONNX Runtime lacks automatic padding with dilations, and the reference is slow.
    auto_pad = auto_pad if automatic and not (g.is_large and max(dilations) > 1) else None
    pads = g.pick([k // 2 for k in kernel * 2], [g.integer(0, k - 1) for k in kernel * 2])
    pads = pads if auto_pad in (None, "NOTSET") else [0] * 2 * axes
    reaches = ((k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True))
    extents = [reach - 1 + g.extent((0, 30, 8, 3)[axes], 64) for reach in reaches]
    return Window(kernel, strides, dilations, pads, auto_pad, extents)


def conv_shapes(g: Draft) -> tuple[list[int], list[int], dict[str, Any]]:
    """The shapes of a conv's input and weights, and its attributes."""
    w = window(g)
    groups, reads, writes = g.pick(
        (1, g.size(20, 128), g.size(20, 128)),
        (1, g.size(4, 4), g.size(40, 64)),
        (1, g.size(20, 64), g.size(3, 3)),
        (g.size(4, 4), g.size(4, 32), g.size(4, 32)),
        (g.size(20, 256), 1, g.pick(1, 1, 2)),
    )
    named = {"group": groups if groups > 1 else g.maybe(1), "kernel_shape": g.maybe(w.kernel)}
    shape = [g.extent(2, 1), groups * reads, *w.extents]
    return shape, [groups * writes, reads, *w.kernel], w.attributes() | named


def convolve(g: Draft, dtype: DType) -> Tensor:
    shape, kernel, named = conv_shapes(g)
    x, w = g.data(dtype, shape), g.weight(dtype, kernel, math.prod(kernel[1:]) ** -0.5)
    bias = g.maybe(g.weight(dtype, kernel[:1]))
    return g.op("Conv", x, w, bias, error=WINOGRAD if kernel[2:] == [3, 3] else SUMMED, **named)


@family("Conv", share=6, large=0.05)
def conv(g: Draft, name: str) -> None:
    convolve(g, g.float_type(name))


@family("input-smaller-than-kernel", since=11)
def input_smaller_than_kernel(g: Draft, _: str) -> None:
    name, taps = g.pick("Conv", "Conv", "MaxPool", "AveragePool", "LpPool"), g.integer(2, 5)
    x = g.data(F32, [1, 2, g.extent(8), taps])
    weights = g.weight(F32, [3, 2, taps, taps]) if name == "Conv" else None
    g.op(name, x, weights, kernel_shape=[taps, taps], strides=[g.integer(1, 3), 1])
    g.is_invalid = x.shape[2] < taps


@family("ConvTranspose", share=3)
def conv_transpose(g: Draft, name: str) -> None:
    dtype, w, groups = g.float_type(name), window(g), g.pick(1, 1, 2, 3)
    reads, writes = g.size(5, 32), g.size(5, 32)
    has_gaps = any(w.reach(axis) < stride for axis, stride in enumerate(w.strides))
    pads_by_less_than_nothing = has_gaps and "SAME" in (w.auto_pad or "")
    g.distrust(Oracle.REFERENCE, groups > 1 or pads_by_less_than_nothing)
    g.distrust(Oracle.RUNTIME, pads_by_less_than_nothing)
    x = g.data(dtype, [g.extent(2, 1), groups * reads, *(n + 2 for n in w.extents)])
    weights = g.weight(dtype, [groups * reads, writes, *w.kernel])
    extra = g.maybe([g.integer(0, stride - 1) for stride in w.strides])
    named = w.attributes() | {"output_padding": extra, "kernel_shape": g.maybe(w.kernel)}
    if g.chance(0.25) and w.auto_pad != "VALID":
        whole = [(n - 1) * w.strides[i] + w.reach(i) for i, n in enumerate(x.shape[2:])]
        named |= {"output_shape": [n - g.integer(0, 2) for n in whole], "pads": None}
    bias = g.maybe(g.weight(dtype, [groups * writes]))
    g.op(name, x, weights, bias, group=groups, **named)


@family("CausalConvWithState")
def causal_conv(g: Draft, name: str) -> None:
    dtype, batch, channels, taps = g.dtype(name), g.extent(2), g.size(20, 512), g.size(4)
    dilation = g.maybe(g.integer(1, 3)) if g.has(name, "dilation") else None
    x, w = g.data(dtype, [batch, channels, g.extent(8, 64)]), g.weight(dtype, [channels, 1, taps])
    bias = g.maybe(g.weight(dtype, [channels]))
    past = g.maybe(g.data(dtype, [batch, channels, (taps - 1) * (dilation or 1)]))
    activation = g.pick(None, "none", "silu", "swish")
    g.node(name, x, w, bias, past, outputs=2, dilation=dilation, activation=activation)


@family("Col2Im", large=0)
def columns_to_image(g: Draft, name: str) -> None:
    w = window(g, axes=g.pick(2, 2, 3), automatic=False)
    shape = [g.extent(2), g.size(3) * math.prod(w.kernel), math.prod(w.positions())]
    x = g.data(g.float_type(name), shape)
    g.op(name, x, image_shape=w.extents, block_shape=w.kernel, **w.attributes())


@family("DeformConv", large=0)
def deformable_conv(g: Draft, name: str) -> None:
    dtype, w = g.dtype(name), window(g, axes=2, automatic=False)
    # The reference takes milliseconds for each tap.
    w = replace(w, kernel=[min(k, 2) for k in w.kernel], pads=[min(pad, 1) for pad in w.pads])
    w = replace(w, extents=[w.reach(axis) + g.extent(2) - 1 for axis in range(2)])
    batch, groups, offset_groups = g.extent(2), g.size(2), g.size(2)
    channels, taps = groups * offset_groups, offset_groups * math.prod(w.kernel)
    x = g.data(dtype, [batch, channels, *w.extents])
    weights = g.weight(dtype, [groups * g.size(2), channels // groups, *w.kernel])
    offsets = g.data(dtype, [batch, 2 * taps, *w.positions()])
    bias = g.maybe(g.weight(dtype, weights.shape[:1]))
    mask = g.maybe(g.data(dtype, [batch, taps, *w.positions()]))
    named = {"group": groups, "offset_group": offset_groups, "kernel_shape": g.maybe(w.kernel)}
    g.op(name, x, weights, offsets, bias, mask, **named, **w.attributes())


@family("MaxPool AveragePool LpPool", share=3)
def pool(g: Draft, name: str) -> None:
    w, dtype = window(g, dilates=g.has(name, "dilations")), g.float_type(name)
    if name == "MaxPool" and g.opset >= 12 and g.chance(0.2):
        dtype = g.pick(I8, U8)
    x = g.data(dtype, [g.extent(2, 1), g.size(g.pick(3, 3, 20), 64), *w.extents])
    outputs = g.pick(1, 1, 2) if name == "MaxPool" and g.opset >= 8 else 1
    named: dict[str, Any] = {
        key: g.flag() for key in ("ceil_mode", "count_include_pad", "storage_order")
    }
    named["p"] = g.pick(None, 1, 2, 3)
    is_automatic = w.auto_pad not in (None, "NOTSET")
    is_padded = is_automatic or any(w.pads)
    g.distrust(Oracle.REFERENCE, name == "MaxPool" and (outputs == 2 or is_padded))
    g.distrust(Oracle.REFERENCE, is_padded and named["ceil_mode"])
    g.distrust(Oracle.RUNTIME, is_automatic and (named["ceil_mode"] or max(w.dilations) > 1))
    g.node(name, x, outputs=outputs, kernel_shape=w.kernel, **named, **w.attributes())


@step("GlobalAveragePool GlobalMaxPool GlobalLpPool", least_rank=3, empty=False)
def global_pool(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, p=g.pick(None, 1, 2, 3))


@family("MaxUnpool", large=0)
def max_unpool(g: Draft, name: str) -> None:
    w = window(g, dilates=False, automatic=False)
    x = g.data(g.dtype(name), [g.extent(2), g.size(3), *(n + 2 for n in w.extents)])
    axes = len(w.kernel)
    pads = [pad // 2 for pad in w.pads]
    whole = [
        (n - 1) * w.strides[i] + w.kernel[i] - pads[i] - pads[axes + i]
        for i, n in enumerate(x.shape[2:])
    ]
    shape = [*x.shape[:2], *whole]
    at = g.rng().permutation(math.prod(shape))[: math.prod(x.shape)]
    named = {"kernel_shape": w.kernel, "strides": w.strides, "pads": pads}
    g.op(name, x, g.constant(np.reshape(at, x.shape), fed=1), output_shape=g.maybe(shape), **named)
