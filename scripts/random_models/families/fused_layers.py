"""ONNX Runtime's fused float layers, and the experimental operators that only it still runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..draft import Draft, Tensor
from ..dtypes import F16, F32, I8, I32, U8, limits
from ..family import family
from ..tolerance import EXACT, FORMULA, Error

LAYERED = Error(64, "peak")
"""Several sums, each of which reads the one before."""


@family("com.microsoft.Gelu com.microsoft.QuickGelu com.microsoft.BiasGelu com.microsoft.FastGelu")
def gelu(g: Draft, name: str) -> None:
    # Further out, ONNX Runtime's sigmoid is too coarse.
    x = g.data(F32, g.shape(1), within=(-4, 4))
    has_bias = name.endswith("BiasGelu") or (name.endswith("FastGelu") and g.chance())
    alpha = g.maybe(g.real(0.5, 2)) if name.endswith("QuickGelu") else None
    g.op(name, x, g.weight(F32, x.shape[-1:]) if has_bias else None, alpha=alpha, error=FORMULA)


@family("com.microsoft.FusedMatMul")
def fused_matmul(g: Draft, name: str) -> None:
    batch = [g.extent(3) for _ in range(g.integer(0, 2))]
    rows, depth, columns = g.extent(9, 200), g.size(20, 700), g.size(20, 500)
    factors = []
    flags: dict[str, Any] = {}
    for side, matrix in ("A", [rows, depth]), ("B", [depth, columns]):
        turns, mixes = g.chance(), g.chance(0.3) and bool(batch)
        first, second = matrix[::-1] if turns else matrix
        factors.append(g.data(F32, [first, *batch, second] if mixes else [*batch, first, second]))
        flags |= {f"trans{side}": int(turns), f"transBatch{side}": int(mixes)}
    g.op(name, *factors, alpha=g.maybe(g.real(-2, 2)), **flags)


@family("com.microsoft.FusedGemm")
def fused_gemm(g: Draft, name: str) -> None:
    rows, depth, columns, turns = g.extent(9, 200), g.size(20, 700), g.size(20, 500), g.flag()
    w = g.weight(F32, [columns, depth] if turns else [depth, columns], depth**-0.5)
    activation, parameters = g.pick(("Relu", 0), ("Tanh", 0), ("LeakyRelu", 1), ("HardSigmoid", 2))
    given = {f"activation_{key}": g.real(0.1, 0.6) for key in ("alpha", "beta")[:parameters]}
    x, bias = g.data(F32, [rows, depth]), g.maybe(g.weight(F32, [columns]))
    factors = {key: g.maybe(g.real(0.5, 2)) for key in ("alpha", "beta")}
    g.op(name, x, w, bias, transB=turns, activation=activation, error=LAYERED, **factors, **given)


@family("com.microsoft.FusedConv")
def fused_conv(g: Draft, name: str) -> None:
    groups, inner, outer, taps = g.size(2), g.size(4, 32), g.size(4, 32), g.pick(1, 3)
    shape = [g.extent(2), g.extent(7, 40), g.extent(7, 40)]
    activation, parameters = g.pick(
        ("Relu", None), ("Sigmoid", None), ("LeakyRelu", [0.2]), ("Clip", [-0.5, 1.0])
    )
    g.op(
        name,
        g.data(F32, [shape[0], groups * inner, *shape[1:]]),
        g.weight(F32, [groups * outer, inner, taps, taps], inner**-0.5 / taps),
        g.maybe(g.weight(F32, [groups * outer])),
        g.maybe(g.data(F32, [shape[0], groups * outer, *shape[1:]])),
        group=groups,
        pads=[taps // 2] * 4,
        activation=activation,
        activation_params=parameters,
        error=LAYERED,
    )


@family("com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization")
def skip_norm(g: Draft, name: str) -> None:
    dtype, shape = g.pick(F32, F32, F16), [g.extent(3), g.extent(6, 200), 8 + g.size(30, 1024)]
    skip = g.data(dtype, g.pick(shape, shape, [1, *shape[1:]], shape[1:]))
    count = 1 if "Simplified" in name else 2
    vectors = [
        g.weight(dtype, shape[2:]),
        *(g.maybe(g.weight(dtype, shape[2:])) for _ in range(count)),
    ]
    g.op(name, g.data(dtype, shape), skip, *vectors, epsilon=g.pick(None, 1e-5, 0.1))


@family("com.microsoft.EmbedLayerNormalization com.microsoft.QEmbedLayerNormalization")
def embed_norm(g: Draft, name: str) -> None:
    shape, width, words = [g.extent(3), g.extent(6, 200)], 8 + g.size(30, 768), g.size(30, 3000)
    is_plain, has_segments = ".Embed" in name, g.chance()
    dtype = F32 if is_plain else g.pick(U8, I8)
    within = None if is_plain else limits(dtype)

    def each(tensors: list[Tensor]) -> list[Tensor | None]:
        """One for each table and for the norm's two vectors."""
        return [*tensors[:2], tensors[2] if has_segments else None, *tensors[3:]]

    ids, segments = (g.data(I32, shape, within=(0, most)) for most in (words - 1, 1))
    shapes = [[words, width], [200, width], [2, width], [width], [width]]
    inputs = [ids, segments if has_segments else None]
    inputs += each([g.weight(dtype, table, within=within) for table in shapes])
    ends = g.rng().integers(0, shape[1], (shape[0], 1), endpoint=True)
    inputs.append(g.maybe(g.constant(np.arange(shape[1]) < ends, I32, 0.9)))
    if is_plain:
        positions = g.data(I32, [g.pick(1, shape[0]), shape[1]], within=(0, 199))
        inputs.append(g.maybe(positions))
    else:
        inputs += each([g.weight(F32, [], within=(0.005, 0.02)) for _ in shapes])
        inputs += each([g.weight(dtype, [], within=within) for _ in shapes])
    g.node(name, *inputs, outputs=g.pick(2, 2 + is_plain), epsilon=g.pick(None, 1e-5, 0.1))


@family("com.microsoft.CausalConvWithState")
def causal_conv(g: Draft, name: str) -> None:
    batch, length, taps, dilation = g.extent(3), g.extent(7, 300), g.size(4), g.pick(None, 1, 2, 3)
    is_last = g.flag()
    channels = [g.size(5, 1500), *[2] * g.integer(0, is_last or 0)]
    x, past = (
        g.data(F32, [batch, n, *channels] if is_last else [batch, *channels, n])
        for n in (length, (taps - 1) * (dilation or 1))
    )
    count = int(np.prod(channels))
    g.node(
        name,
        x,
        g.weight(F32, [count, 1, taps]),
        g.maybe(g.weight(F32, [count])),
        g.maybe(past),
        outputs=2,
        activation=g.pick(None, "none", "silu", "swish"),
        channels_last=is_last,
        dilation=dilation,
    )


@family("com.microsoft.LinearAttention")
def linear_attention(g: Draft, name: str) -> None:
    batch, length, depth, width = g.extent(2), g.extent(5, 16), g.size(6, 128), g.size(6, 128)
    fewest = g.size(2, 8)
    heads = fewest * g.size(2)
    readers, key_heads = g.pick(fewest, heads, 2 * heads), g.pick(fewest, heads)
    rule = g.pick("linear", "gated", "delta", "gated_delta")
    decay = g.data(F32, [batch, length, heads * g.pick(1, depth)], within=(-1, 0))
    rate = g.data(F32, [batch, length, g.pick(1, heads)], within=(0, 1))
    g.node(
        name,
        g.data(F32, [batch, length, readers * depth]),
        g.data(F32, [batch, length, key_heads * depth], 0.6 * depth**-0.5),
        g.data(F32, [batch, length, heads * width]),
        g.maybe(g.data(F32, [batch, heads, depth, width])),
        decay if "gated" in rule else g.maybe(decay, 0.1),
        rate if "delta" in rule else g.maybe(rate, 0.1),
        outputs=2,
        error=LAYERED,
        q_num_heads=readers,
        kv_num_heads=heads,
        update_rule=rule,
        scale=g.maybe(g.real(0.1, 1)),
        chunk_size=g.maybe(16),
    )


@family("com.microsoft.MoE com.microsoft.QMoE", share=2)
def experts(g: Draft, name: str) -> None:
    is_plain, activation = (
        name.endswith(".MoE"),
        g.pick("relu", "gelu", "silu", "identity", "swiglu"),
    )
    is_gated, count = activation == "swiglu", g.pick(1, 3, 4, 8, 16)
    dtype, block = F32 if is_plain else g.pick(F32, F32, F16), g.pick(None, 16, 32)
    unit = 1 if is_plain else block or 8
    width, inner = (unit * g.size(3 + 9 * is_plain, 512 // unit) for _ in range(2))
    leading = g.pick([g.extent(3)], [g.extent(30, 200)], [g.extent(3), g.extent(6, 60)])
    tokens, bits, has_zeros = int(np.prod(leading)), g.pick(2, 4, 4, 8), g.chance()
    # ONNX Runtime quantises the activations that meet blocks of bytes, or long ones of 2 bits.
    block = None if bits == 8 or (bits, block) == (2, 32) else block
    layers: list[Tensor | None] = []
    zeros: list[Tensor | None] = []
    for rows, depth in (inner * (1 + is_gated), width), (width, inner):
        if is_plain:
            layers.append(g.weight(dtype, [count, rows, depth], depth**-0.5))
        else:
            size = depth**-0.5 * 2.0 ** (1 - bits)
            scale_shape = [count, rows, depth // block] if block else [count, rows]
            layers.append(g.weight(U8, [count, rows, depth * bits // 8], within=limits(U8)))
            layers.append(g.weight(dtype, scale_shape, within=(size, 2 * size)))
            zero_shape = [*scale_shape[:-1], -(-scale_shape[-1] * bits // 8)]
            zeros.append(g.weight(U8, zero_shape, within=limits(U8)) if has_zeros else None)
        layers.append(g.maybe(g.weight(dtype, [count, rows], 0.3)))
    if not is_plain:
        weights = g.data(dtype, [tokens, count], within=(0.1, 1))
        layers += [None, None, None, *zeros, None, g.maybe(weights, 0.3)]
    g.op(
        name,
        g.data(dtype, [*leading, width]),
        g.data(dtype, [tokens, count]),
        *layers,
        error=LAYERED,
        k=g.integer(1, min(count, 3)),
        normalize_routing_weights=g.flag(),
        activation_type=activation,
        swiglu_fusion=1 if is_gated else None,
        swiglu_limit=g.maybe(g.real(0.5, 7)),
        activation_alpha=g.maybe(1.702),
        activation_beta=g.maybe(1.0),
        expert_weight_bits=None if is_plain else bits,
        block_size=None if is_plain else block,
    )


@family("Affine ScaledTanh ParametricSoftplus Scale ImageScaler Crop DynamicSlice")
def experimental(g: Draft, name: str) -> None:
    g.opset = g.pick(7, 8, 9)
    channels = g.size(4)
    x = g.data(F32, [g.extent(2), channels, 4 + g.extent(5, 200), 4 + g.extent(5, 200)])
    if name == "Crop":
        size = g.maybe(g.integers(2, 1, 3))
        g.op(name, x, border=g.integers(4, 0, 2), scale=size, error=EXACT)
    elif name == "DynamicSlice":
        axes = g.axes(4)
        starts, ends = (g.constant(g.integers(len(axes), -6, 9)) for _ in range(2))
        g.op(name, x, starts, ends, g.maybe(g.constant(axes)), error=EXACT)
    elif name in ("Scale", "ImageScaler"):
        bias = [g.real(-2, 2) for _ in range(channels)] if name == "ImageScaler" else None
        g.op(name, x, scale=g.real(-2, 2), bias=bias, error=FORMULA)
    else:
        g.op(name, x, alpha=g.real(-2, 2), beta=g.real(-2, 2), error=FORMULA)
