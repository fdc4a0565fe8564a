"""The operators that ONNX Runtime's quantisers write. It is their only oracle."""

from __future__ import annotations

import numpy as np

from ..draft import Draft, Tensor
from ..dtypes import BOOL, F16, F32, I4, I8, I16, I32, I64, U4, U8, U16, DType, limits
from ..family import family
from ..tolerance import EXACT, REQUANTIZED, ROUNDED, SUMMED, Error


def codes(g: Draft, dtype: DType, shape: list[int], fed: float = 1.0) -> Tensor:
    return g.data(dtype, shape, within=limits(dtype), fed=fed)


def weights(g: Draft, dtype: DType, shape: list[int]) -> Tensor:
    # Without VNNI, ONNX Runtime saturates the sum of two products of larger signed weights.
    within = (-64, 64) if dtype == I8 and len(shape) > 1 else limits(dtype)
    return g.data(dtype, shape, within=within, fed=0.15)


def scales(g: Draft, shape: list[int], size: float = 0.02, dtype: DType = F32) -> Tensor:
    return g.weight(dtype, shape, within=(size / 2, size * 2))


def parameters(g: Draft, dtype: DType, size: float = 0.02) -> list[Tensor]:
    """A scale and a zero point for a whole tensor."""
    return [scales(g, [], size), weights(g, dtype, [])]


def quantized(g: Draft, dtype: DType, shape: list[int]) -> list[Tensor]:
    return [codes(g, dtype, shape), *parameters(g, dtype)]


@family("com.microsoft.QuantizeLinear com.microsoft.DequantizeLinear")
def linear(g: Draft, name: str) -> None:
    dtype, shape = g.pick(U8, I8, U16, I16), g.shape(1)
    axis = g.maybe(g.axis(len(shape)))
    each = [] if axis is None else [shape[axis]]
    decodes = "Dequantize" in name
    x = codes(g, dtype, shape) if decodes else g.data(F32, shape)
    error = ROUNDED if decodes else EXACT
    g.op(name, x, scales(g, each), weights(g, dtype, each), axis=axis, error=error)


@family("com.microsoft.MatMulIntegerToFloat com.microsoft.DynamicQuantizeMatMul", share=2)
def integer_matmul(g: Draft, name: str) -> None:
    depth, columns, kind = g.size(40, 1500), g.size(9, 1500), g.pick(U8, I8)
    # As many rows as columns, where a scale for each could be taken for the other.
    shape = [*[g.extent(3)] * g.integer(0, 1), g.pick(columns, g.extent(9, 200)), depth]
    each = g.pick([], [columns])
    w, scale, zero = weights(g, kind, [depth, columns]), scales(g, each), weights(g, kind, each)
    bias = g.maybe(g.weight(F32, [columns]))
    if "Dynamic" in name:
        g.op(name, g.data(F32, shape), w, scale, g.maybe(zero), bias)
        return
    # ONNX Runtime would multiply a bias by the rows' scales.
    both = g.shuffled([scale, scales(g, g.pick([], [1], [] if bias else [*shape[:-1], 1]))])
    g.op(name, codes(g, U8, shape), w, *both, g.maybe(weights(g, U8, [])), g.maybe(zero), bias)


@family("com.microsoft.QGemm")
def gemm(g: Draft, name: str) -> None:
    rows, depth, columns = g.extent(9, 200), g.size(40, 1500), g.size(9, 1000)
    (left, right), each = g.pick((U8, U8), (U8, I8), (I8, I8)), g.pick([], [columns])
    turns_left, turns_right, requantizes = g.flag(), g.flag(), g.chance()
    g.op(
        name,
        *quantized(g, left, [depth, rows] if turns_left else [rows, depth]),
        weights(g, right, [columns, depth] if turns_right else [depth, columns]),
        scales(g, each),
        weights(g, right, each),
        g.maybe(g.weight(I32, [columns], within=(-9999, 9999))),
        *(parameters(g, left, 0.1 * depth**0.5) if requantizes else []),
        error=REQUANTIZED if requantizes else SUMMED,
        alpha=g.maybe(g.real(0.5, 2)),
        transA=turns_left,
        transB=turns_right,
    )


@family("com.microsoft.DynamicQuantizeLSTM", large=0)
def lstm(g: Draft, name: str) -> None:
    """One step, since the last bit of a state could change its code in the next."""
    batch, depth, hidden, kind = g.extent(3), g.size(9), g.size(9), g.pick(U8, I8)
    direction = g.pick("forward", "reverse", "bidirectional")
    sides = 1 + (direction == "bidirectional")
    each, middle = g.pick([sides], [sides, 4 * hidden]), 128 * (kind == U8)
    g.node(
        name,
        g.data(F32, [1, batch, depth]),
        *(weights(g, kind, [sides, rows, 4 * hidden]) for rows in (depth, hidden)),
        g.maybe(g.weight(F32, [sides, 8 * hidden])),
        None,
        *(g.maybe(g.data(F32, [sides, batch, hidden])) for _ in range(2)),
        None,
        *(
            x
            for _ in "WR"
            for x in (scales(g, each, 0.004), g.constant(np.full(each, middle), kind))
        ),
        outputs=3,
        error=Error(16, "one"),
        hidden_size=hidden,
        direction=direction,
    )


@family("com.microsoft.MatMulNBits", share=3, large=0.1)
def matmul_bits(g: Draft, name: str) -> None:
    dtype, bits, block = g.pick(F32, F16), g.pick(2, 4, 4, 8), g.pick(16, 32, 128)
    depth, columns = g.pick(block * g.size(4, 4096 // block), g.size(200, 3000)), g.size(20, 1500)
    blocks = -(-depth // block)
    zeros = g.pick(
        None,
        weights(g, U8, [columns, -(-blocks * bits // 8)]),
        g.weight(dtype, [columns, blocks], within=(0, 2**bits - 1)) if bits < 8 else None,
    )
    # With group indices, ONNX Runtime ignores packed zero points.
    may_group = bits == 4 and (zeros is None or zeros.dtype != U8)
    rng, ordered = g.rng(is_fed=False), np.arange(depth) // block
    groups = g.pick(ordered, rng.permutation(ordered), rng.integers(0, blocks, depth))
    x = g.data(dtype, [*[g.extent(2)] * g.integer(0, 1), g.extent(5, 70), depth])
    steps = scales(g, g.pick([columns, blocks], [columns * blocks]), 2.0**-bits, dtype)
    # With int8 activations, ONNX Runtime overlooks scales and zero points that are inputs.
    is_fed = any(x is not None and x.name in g.fed for x in (steps, zeros))
    level = None if is_fed else g.pick(None, 4)
    g.op(
        name,
        # Signs lose nothing as int8, however an engine cuts them into blocks.
        g.op("Sign", x) if level else x,
        weights(g, U8, [columns, blocks, block * bits // 8]),
        steps,
        zeros,
        g.maybe(g.constant(groups, I32), 0.4 * may_group),
        g.maybe(g.weight(dtype, [columns])),
        K=depth,
        N=columns,
        bits=bits,
        block_size=block,
        accuracy_level=level,
    )


@family("com.microsoft.MatMulBnb4", large=0.05)
def matmul_levels(g: Draft, name: str) -> None:
    depth, columns, block = g.size(100, 2048), g.size(20, 1500), g.pick(16, 64, 256)
    x = g.data(F32, [*[g.extent(2)] * g.integer(0, 1), g.extent(5, 70), depth])
    packed, peaks = (
        weights(g, U8, [-(-depth * columns // 2)]),
        scales(g, [-(-depth * columns // block)]),
    )
    g.op(name, x, packed, peaks, K=depth, N=columns, block_size=block, quant_type=g.pick(0, 1))


@family("com.microsoft.GatherBlockQuantized", large=0.05)
def gather_blocks(g: Draft, name: str) -> None:
    kind, block, dtype = g.pick(U8, U4, I4), g.pick(16, 32), g.pick(F32, F16)
    shape = [g.size(40, 4000), *[g.size(3)] * g.integer(0, 1), 8 * g.size(9, 64)]
    bits, last = g.pick(2, 4, 8) if kind == U8 else 4, len(shape) - 1
    axis, blocked = (0, last) if kind == U8 else (g.integer(0, last), g.integer(0, last))
    each = [-(-n // block) if i == blocked else n for i, n in enumerate(shape)]

    def packed(dims: list[int]) -> Tensor:
        stored = [*dims[:-1], -(-dims[-1] * bits // 8)] if kind == U8 else dims
        return codes(g, kind, stored, fed=0)

    bound = shape[axis]
    g.op(
        name,
        packed(shape),
        g.data(
            g.pick(I32, I64), [g.extent(4) for _ in range(g.size(2))], within=(-bound, bound - 1)
        ),
        scales(g, each, dtype=dtype),
        g.maybe(packed(each)),
        error=ROUNDED,
        bits=bits,
        block_size=block,
        gather_axis=axis,
        quantize_axis=blocked,
    )


@family("com.microsoft.QLinearAdd com.microsoft.QLinearMul com.microsoft.QLinearWhere")
def binary(g: Draft, name: str) -> None:
    dtype, shape = g.pick(U8, I8), g.shape(1)
    first, second = g.shuffled([shape, g.broadcastable(shape)])
    inputs = [
        *quantized(g, dtype, first),
        *quantized(g, dtype, second),
        *parameters(g, dtype, 0.04),
    ]
    if name.endswith("Where"):
        # ONNX Runtime crashes on parameters that are no constants.
        for position in 1, 2, 4, 5, 6, 7:
            fixed = 0.01 * position if position in (1, 4, 6) else g.integer(*limits(dtype))
            inputs[position] = g.constant(fixed, inputs[position].dtype, fed=0)
        inputs.insert(0, g.data(BOOL, g.broadcastable(shape)))
    g.op(name, *inputs, error=REQUANTIZED)


@family("com.microsoft.QLinearSigmoid com.microsoft.QLinearLeakyRelu")
def activation(g: Draft, name: str) -> None:
    dtype, alpha = g.pick(U8, I8), g.maybe(g.real(0, 2)) if name.endswith("Relu") else None
    inputs = [*quantized(g, dtype, g.shape(1)), *parameters(g, dtype, 0.01)]
    g.op(name, *inputs, alpha=alpha, error=REQUANTIZED)


@family("com.microsoft.QLinearSoftmax")
def softmax(g: Draft, name: str) -> None:
    dtype, shape = g.pick(U8, I8), g.shape(1)
    result = [g.constant(1 / 256, F32, 0), g.constant(limits(dtype)[0], dtype, 0)]
    inputs = [*quantized(g, dtype, shape), *result]
    g.op(name, *inputs, axis=g.axis(len(shape)), opset=g.pick(11, 13), error=REQUANTIZED)


@family("com.microsoft.QLinearConcat")
def concat(g: Draft, name: str) -> None:
    dtype, shape = g.pick(U8, I8), g.shape(1)
    axis, inputs = g.axis(len(shape)), parameters(g, dtype)
    for _ in range(g.integer(1, 3)):
        shape[axis] = g.extent(4)
        inputs += quantized(g, dtype, shape)
    g.op(name, *inputs, axis=axis, error=REQUANTIZED)


def image(g: Draft, channels: int, axes: int, is_last: int | None) -> list[int]:
    """A shape that holds any kernel of `window`."""
    spatial = [4 + g.extent(5, round(3000 ** (1 / axes))) for _ in range(axes)]
    return [g.extent(2), *spatial, channels] if is_last else [g.extent(2), channels, *spatial]


def window(g: Draft, axes: int, *, dilates: bool) -> dict[str, list[int] | None]:
    kernel = g.integers(axes, 1, 3)
    return {
        "kernel_shape": kernel,
        "pads": g.maybe([g.integer(0, taps // 2) for taps in kernel * 2]),
        "strides": g.maybe(g.integers(axes, 1, 3)),
        "dilations": g.maybe(g.integers(axes, 1, 2), 0.3 * dilates),
    }


@family("com.microsoft.QLinearAveragePool com.microsoft.QLinearGlobalAveragePool")
def average_pool(g: Draft, name: str) -> None:
    dtype, axes, is_last = g.pick(U8, I8), g.size(3), g.pick(0, 1)
    inputs = [*quantized(g, dtype, image(g, g.size(5, 100), axes, is_last)), *parameters(g, dtype)]
    sliding = {"count_include_pad": g.flag(), **window(g, axes, dilates=False)}
    g.op(
        name,
        *inputs,
        channels_last=is_last,
        error=REQUANTIZED,
        **{} if "Global" in name else sliding,
    )


@family("com.microsoft.NhwcMaxPool")
def max_pool(g: Draft, name: str) -> None:
    axes = g.size(3)
    x = codes(g, g.pick(U8, I8), image(g, g.size(20, 100), axes, True))
    g.op(name, x, ceil_mode=g.flag(), error=EXACT, **window(g, axes, dilates=True))


@family("com.microsoft.QLinearConv", share=2)
def conv(g: Draft, name: str) -> None:
    (left, right), axes, is_last = (
        g.pick((U8, U8), (U8, I8), (I8, I8)),
        g.pick(1, 2, 2, 3),
        g.flag(),
    )
    groups, inner, outer = g.pick(
        (1, g.size(9, 64), g.size(9, 64)), (g.size(20, 96), 1, 1), (2, 3, 2)
    )
    sliding = window(g, axes, dilates=True)
    shape = [groups * outer, inner, *(sliding["kernel_shape"] or [])]
    g.op(
        name,
        *quantized(g, left, image(g, groups * inner, axes, is_last)),
        weights(g, right, shape),
        scales(g, g.pick([], shape[:1])),
        g.constant(g.pick(0, 3) + 128 * (right == U8), right),
        *parameters(g, left, 0.1 * float(np.prod(shape[1:])) ** 0.5),
        g.maybe(g.weight(I32, shape[:1], within=(-9999, 9999))),
        error=REQUANTIZED,
        channels_last=is_last,
        group=groups,
        **sliding,
    )
