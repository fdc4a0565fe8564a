"""Attention and recurrent layers."""

from __future__ import annotations

import numpy as np

from ..draft import Draft, Oracle, code_of
from ..dtypes import BOOL, F32, F64, I32, I64
from ..family import family


@family("Attention", share=5, large=0.04)
def attention(g: Draft, name: str) -> None:
    dtype, batch, kv_heads = g.dtype(name), g.extent(2, 1), g.size(2, 4)
    heads, width, value_width = kv_heads * g.size(3), g.size(20, 128), g.size(20, 128)
    queries = g.extent(9, 256)
    keys, is_flat = g.pick(queries, g.extent(20, 256)), g.chance()

    def shape(count: int, length: int, size: int) -> list[int]:
        return [batch, length, count * size] if is_flat else [batch, count, length, size]

    q = g.data(dtype, shape(heads, queries, width))
    k, v = (g.data(dtype, shape(kv_heads, keys, size)) for size in (width, value_width))
    past = g.extent(9, 256) if g.chance(0.4) else 0
    caches = [g.data(dtype, [batch, kv_heads, past, size]) for size in (width, value_width)]
    leading = g.pick([], [], [1, 1], [batch, 1], [batch, heads], [heads])
    mask_shape = [*leading, queries, past + keys]
    mask = g.pick(None, g.data(dtype, mask_shape), g.data(BOOL, mask_shape))
    counts = g.maybe(g.data(I64, [batch], within=(1, keys)), 0.3 * (g.opset >= 24 and not past))
    shows_scores = bool(past) and g.chance()
    softcap, shown = g.maybe(g.real(1, 9), 0.3), g.integer(0, 3) if shows_scores else None
    g.distrust(Oracle.REFERENCE, softcap and shown == 0)
    g.node(
        name,
        *(q, k, v, mask),
        *(caches if past else [None, None, counts]),
        outputs=4 if shows_scores else 3 if past else 1,
        q_num_heads=heads if is_flat else None,
        kv_num_heads=kv_heads if is_flat else None,
        is_causal=g.flag(),
        scale=g.maybe(g.real(0.05, 0.5)),
        softcap=softcap,
        softmax_precision=g.maybe(code_of(F64 if dtype == F64 else F32), 0.2),
        qk_matmul_output_mode=shown,
        left_window_size=g.maybe(g.integer(-1, 5), 0.3),
        right_window_size=g.maybe(g.integer(-1, 5), 0.3),
    )


@family("RotaryEmbedding", share=2)
def rotary(g: Draft, name: str) -> None:
    dtype, batch, length, heads = g.dtype(name), g.extent(2), g.extent(6, 128), g.size(3, 12)
    half, is_flat = g.size(20, 64), g.chance()
    turned = g.maybe(g.integer(1, half))
    shape = [batch, length, heads * 2 * half] if is_flat else [batch, heads, length, 2 * half]
    positions = g.maybe(g.data(I64, [batch, length], within=(0, 299)), 0.7)
    rows = [300] if positions else [batch, length]
    tables = (g.weight(dtype, [*rows, turned or half], within=(-1, 1)) for _ in range(2))
    named = {"num_heads": heads if is_flat else None, "rotary_embedding_dim": turned and 2 * turned}
    g.op(name, g.data(dtype, shape), *tables, positions, interleaved=g.flag(), **named)


@family("LinearAttention", share=2, large=0)
def linear_attention(g: Draft, name: str) -> None:
    dtype, batch, length, kv_heads = g.dtype(name), g.extent(2), g.extent(4), g.size(2)
    more = kv_heads * g.size(2)
    value_heads = g.maybe(more) if g.has(name, "v_num_heads") else None
    heads, states = (kv_heads, value_heads) if value_heads else (more, kv_heads)
    width, value_width = g.size(6), g.size(6)
    widths = (heads * width, kv_heads * width, states * value_width)
    q, k, v = (g.data(dtype, [batch, length, size], 0.5) for size in widths)
    rule = g.pick(None, "linear", "gated", "delta", "gated_delta")
    decay = g.data(dtype, [batch, length, g.pick(states, states * width)], within=(-2, 0))
    beta = g.data(dtype, [batch, length, g.pick(states, 1)], within=(0, 1))
    g.node(
        name,
        *(q, k, v, g.maybe(g.data(dtype, [batch, states, width, value_width]))),
        decay if "gated" in (rule or "gated") else None,
        beta if "delta" in (rule or "delta") else None,
        outputs=g.integer(2, 3) if g.opset >= 29 else 2,
        q_num_heads=heads,
        kv_num_heads=kv_heads,
        v_num_heads=value_heads,
        update_rule=rule,
        scale=g.maybe(0.3),
        chunk_size=g.maybe(2),
    )


ACTIVATIONS = {
    **dict.fromkeys(("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"), 0),
    **dict.fromkeys(("LeakyRelu", "Elu"), 1),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "Affine"), 2),
}
"""How many of alpha and beta each takes."""


@family("RNN GRU LSTM", share=2, large=0.01)
def recurrent(g: Draft, name: str) -> None:
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[name]
    dtype, steps, batch = g.pick(F32, g.float_type(name)), g.extent(3, 8), g.extent(3)
    width, hidden = g.size(9, 256), g.size(9, 256)
    direction = g.pick(None, "forward", "reverse", "bidirectional")
    ways = 2 if direction == "bidirectional" else 1
    # ONNX Runtime lacks the layout with the batch first, and the reference lacks the extras.
    is_batch_first = g.has(name, "layout") and not g.is_large and g.chance(0.2)
    extra = 0.0 if is_batch_first else 0.3

    x = g.data(dtype, [batch, steps, width] if is_batch_first else [steps, batch, width])
    weights = [g.weight(dtype, [ways, gates * hidden, n], 0.5 * n**-0.5) for n in (width, hidden)]
    bias = g.maybe(g.weight(dtype, [ways, 2 * gates * hidden], 0.3))
    lengths = g.rng().integers(0, steps, batch, endpoint=True)
    if g.chance(0.1):
        lengths[-1] = g.pick(steps + 1, steps + 9, -1)
    stated = g.maybe(g.constant(lengths, I32, fed=0.8), extra)
    g.is_invalid = stated is not None and not np.all((lengths >= 0) & (lengths <= steps))
    state = [batch, ways, hidden] if is_batch_first else [ways, batch, hidden]
    rest = [g.maybe(g.data(dtype, state, 0.5)) for _ in range(2 if name == "LSTM" else 1)]
    if name == "LSTM":
        rest.append(g.maybe(g.weight(dtype, [ways, 3 * hidden], 0.3)))
    chosen = g.maybe([g.pick(*ACTIVATIONS) for _ in range(ways * functions)], extra)
    alphas, betas = (
        [g.real(0.2, 0.9) for function in chosen or () if ACTIVATIONS[function] > nth]
        for nth in range(2)
    )
    clip, coupled = g.maybe(g.real(0.3, 2), extra), g.maybe(1, extra)
    g.distrust(Oracle.REFERENCE, stated or chosen or clip or (coupled and name == "LSTM"))
    g.node(
        name,
        *(x, *weights, bias, stated, *rest),
        outputs=g.integer(1, 3 if name == "LSTM" else 2),
        hidden_size=hidden,
        direction=direction,
        layout=int(is_batch_first),
        activations=chosen,
        activation_alpha=alphas or None,
        activation_beta=betas or None,
        clip=clip,
        input_forget=coupled,
        linear_before_reset=g.flag(),
    )
