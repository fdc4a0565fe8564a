"""The standard's quantised operators, and the patterns that quantisers make of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..draft import Draft, Oracle, Tensor, code_of
from ..dtypes import BF16, F16, F32, I4, I8, I16, I32, U4, U8, U16, DType, limits
from ..family import family
from ..tolerance import EXACT, REQUANTIZED, Error
from .windows import conv_shapes

DYNAMIC = Error(2, steps=1)
"""The scale is a rounded quotient, and the codes follow it."""


def codes(g: Draft, dtype: DType, shape: Sequence[int], fed: float = 1.0) -> Tensor:
    """Integers over the whole range of their type. Those of 4 bits can only be initializers."""
    return g.data(dtype, shape, within=limits(dtype), fed=0.0 if dtype in (I4, U4) else fed)


def scale(g: Draft, shape: Sequence[int] = (), dtype: DType = F32, around: float = 0.02) -> Tensor:
    return g.weight(dtype, shape, within=(around / 2, around * 2))


def code_type(g: Draft) -> DType:
    return g.pick(I8, U8, *(I16, U16, I4, U4, I8, U8) * (g.opset >= 21))


def real_type(g: Draft) -> DType:
    return g.pick(F32, F32, *(F16, BF16) * (g.opset >= 19))


def granularity(
    g: Draft, shape: Sequence[int], depth: int | None = None
) -> tuple[list[int], dict[str, Any]]:
    """The shape of the scales of a tensor, an axis or its blocks, and the attributes for that.

    Quantisers mostly cut a weight into blocks along its `depth` axis.
    """
    kind, axis = g.integer(0, (g.opset >= 13) + (g.opset >= 21)), g.axis(len(shape))
    if depth is not None and g.chance():
        kind, axis = 2, depth
    if kind < 2:
        return ([shape[axis]], {"axis": axis}) if kind else ([], {})
    block, blocks = g.pick(2, 3, 16, 32, 32), list(shape)
    blocks[axis] = -(-shape[axis] // block)
    return blocks, {"axis": axis, "block_size": block}


def dequantized(g: Draft, shape: Sequence[int], real: DType, depth: int | None = None) -> Tensor:
    """A weight if it has a `depth` axis, and otherwise mostly an input."""
    dtype, fed = code_type(g), 0.8 if depth is None else 0.0
    if depth is not None and g.chance(0.8):
        dtype = g.pick(I8, U8, I4, U4)
    scales, named = granularity(g, shape, depth)
    q, zero = codes(g, dtype, shape, fed), g.maybe(codes(g, dtype, scales, fed=0.1))
    step = max(1 / limits(dtype)[1], 1e-3)
    if g.opset >= 23 and g.chance(0.3):
        factor, named["output_dtype"] = scale(g, scales, real_type(g), step), code_of(real)
    elif g.chance(0.8):
        factor = g.stored(real, scales, within=(step / 2, step * 2))
    else:
        factor = scale(g, scales, real, step)
    return g.op("DequantizeLinear", q, factor, zero, **named)


@family("DequantizeLinear", share=2)
def dequantize(g: Draft, name: str) -> None:
    shape = [g.size(9, 64) for _ in range(g.integer(1, 3))]
    if g.chance(0.1):
        g.op(name, g.data(I32, shape, within=(-(2**30), 2**30)), scale(g))
    else:
        dequantized(g, shape, real_type(g))


@family("QuantizeLinear", share=3)
def quantize(g: Draft, name: str) -> None:
    dtype, real, shape = code_type(g), real_type(g), [g.size(9, 64) for _ in range(g.integer(1, 3))]
    scales, named = granularity(g, shape)
    if g.chance() or dtype in (I4, U4):
        # Quotients are exact, and many are ties.
        x = g.constant(g.rng().integers(-200, 200, shape) / 8, real, fed=1)
        factor, error = g.constant(g.rng(False).choice([0.25, 0.125, 1 / 32], scales), real), EXACT
    else:
        x, factor, error = g.data(real, shape), scale(g, scales, real), REQUANTIZED
    zero = g.maybe(codes(g, dtype, scales, fed=0.1), 0.7 if g.opset >= 21 or dtype == U8 else 1)
    stated = code_of(dtype) if zero is None or g.chance() else None
    extra = {"output_dtype": stated, "saturate": g.maybe(1), "precision": g.maybe(code_of(real))}
    q = g.op(name, x, factor, zero, error=error, **named, **extra)
    if dtype in (I4, U4):
        g.op("DequantizeLinear", q, g.constant(1, F32))


@family("DynamicQuantizeLinear")
def dynamic_quantize(g: Draft, name: str) -> None:
    x = g.data(F32, g.shape(1), g.magnitude, g.pick(None, None, (0, 3), (-3, -1)))
    g.node(name, x, outputs=3, error=DYNAMIC)


def zero_point(g: Draft, x: Tensor, shape: Sequence[int] = ()) -> Tensor:
    return codes(g, x.dtype, shape, fed=0.2)


def factors(g: Draft) -> tuple[Tensor, Tensor]:
    rows, depth, columns = g.extent(20, 128), g.size(70, 1024), g.size(70, 1024)
    batch = [g.extent(3, 1) for _ in range(g.integer(0, 2))]
    a = codes(g, g.pick(U8, U8, I8), [*batch, rows, depth])
    dtype, shape = g.pick(I8, I8, U8), [*g.pick([], [], batch), depth, columns]
    # ONNX Runtime may judge a large case alone, and without VNNI it saturates on larger weights.
    within = (-64, 64) if dtype == I8 and g.is_large else limits(dtype)
    return a, g.data(dtype, shape, within=within, fed=0.3)


@family("MatMulInteger", share=3, large=0.04)
def matmul_integer(g: Draft, name: str) -> None:
    a, b = factors(g)
    columns = g.pick((), b.shape[-1:]) if b.rank == 2 else ()
    g.op(name, a, b, g.maybe(zero_point(g, a)), g.maybe(zero_point(g, b, columns)))


def requantized(
    g: Draft, x: Tensor, w: Tensor, channels: Sequence[int], depth: int
) -> list[Tensor]:
    """The eight inputs of a quantised matmul or conv, whose output scale seldom saturates."""
    return [
        *(x, scale(g), zero_point(g, x)),
        *(w, scale(g, channels), zero_point(g, w, channels)),
        *(scale(g, around=0.1 * depth**0.5), zero_point(g, x)),
    ]


@family("QLinearMatMul", share=2, large=0.04)
def qlinear_matmul(g: Draft, name: str) -> None:
    a, b = factors(g)
    columns = g.pick((), b.shape[-1:]) if b.rank == 2 else ()
    g.op(name, *requantized(g, a, b, columns, a.shape[-1]))


@family("ConvInteger QLinearConv", share=3, large=0.04)
def integer_conv(g: Draft, name: str) -> None:
    shape, kernel, named = conv_shapes(g)
    x, w = codes(g, g.pick(U8, U8, I8), shape), codes(g, g.pick(I8, I8, U8), kernel, fed=0.15)
    if name == "ConvInteger":
        g.op(name, x, w, g.maybe(zero_point(g, x)), g.maybe(zero_point(g, w)), **named)
    else:
        channels = g.pick([], kernel[:1])
        g.distrust(Oracle.REFERENCE, x.rank != 4)
        if x.rank != 4 and w.dtype == I8:
            # Without VNNI, ONNX Runtime saturates the sum of two products of larger weights.
            w = g.data(I8, kernel, within=(-64, 64), fed=0.15)
        inputs = requantized(g, x, w, channels, math.prod(kernel[1:]))
        g.op(name, *inputs, g.maybe(g.weight(I32, kernel[:1], within=(-9999, 9999))), **named)


@family("quantized-weights", since=21, share=6, large=0.2)
def quantized_weights(g: Draft, _: str) -> None:
    real, depth, columns = real_type(g), g.size(130, 1024), g.size(70, 1024)
    x = g.data(real, [*g.pick([], [1]), g.extent(9, 16), depth])
    if g.chance(0.7):
        g.op("MatMul", x, dequantized(g, [depth, columns], real, depth=0))
    else:
        g.op("MatMul", x, g.op("Transpose", dequantized(g, [columns, depth], real, depth=1)))


@family("quantized-layer", since=13, share=4, large=0.04)
def quantized_layer(g: Draft, _: str) -> None:
    """A matmul or conv between dequantisation and quantisation, which graphc runs in integers."""
    if is_conv := g.chance():
        shape, kernel, named = conv_shapes(g)
        axis = 0
    else:
        depth = g.size(70, 1024)
        shape, kernel, named, axis = [g.extent(20, 128), depth], [depth, g.size(70, 1024)], {}, 1
    x, w = codes(g, g.pick(U8, I8), shape), codes(g, I8, kernel, fed=0)
    inputs = requantized(g, x, w, g.pick([], [kernel[axis]]), math.prod(kernel) // kernel[axis])
    reals = g.op("DequantizeLinear", *inputs[:3]), g.op("DequantizeLinear", *inputs[3:6], axis=axis)
    y = g.op("Conv" if is_conv else "MatMul", *reals, **named)
    y = g.op("Relu", y) if g.chance() else y
    if g.chance(0.7):
        g.op("QuantizeLinear", y, *inputs[6:], error=REQUANTIZED)
