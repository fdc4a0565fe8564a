"""Attention, which stays whole, and the layer that torch has as one op."""

from __future__ import annotations

import math

import torch

from ..builder import Value
from ..sizes import Unsupported
from .normalization import as_f32, layer_norm
from .table import Call, translates


@translates("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value | None]:
    if dropout_p:
        raise Unsupported("dropout")
    batch, heads, queries, width = q.shape
    heads, groups, keys = int(heads), int(k.shape[1]), k.shape[2]
    q = as_f32(q).reshape((batch, heads, queries, width))
    k, v = (as_f32(x).reshape((batch, groups, keys, x.shape[3])) for x in (k, v))
    band = {"causal": 0} if is_causal else {}
    scale = 1 / math.sqrt(int(width)) if scale is None else float(scale)
    if attn_mask is None:
        return [q.apply("attention", call.shape, k, v, scale=scale, **band), None]

    mask = as_f32(attn_mask).aligned((batch, heads, queries, keys))
    result = q.apply("attention", call.shape, k, v, mask, scale=scale, **band)
    if is_causal:
        is_seen = call.builder.iota(keys, 1, 2) <= call.builder.iota(queries, 0, 2)
        mask = is_seen.select(mask, -math.inf)
    # A query that sees no key gives zeros. The IR's `zero_nan` would also hide an operand's NaN.
    return [mask.reduce("max", [3]).equals(-math.inf).select(0, result), None]


def _linear(x: Value, weight: Value, bias: Value) -> Value:
    shape = (*x.shape[:-1], weight.shape[0])
    return x.apply("matmul", shape, weight.wide().permute([1, 0])) + bias.wide()


@translates("_transformer_encoder_layer_fwd")
def encoder_layer(
    call: Call,
    x: Value,
    width: int,
    heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    out_weight: Value,
    out_bias: Value,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Value,
    norm_bias_1: Value,
    norm_weight_2: Value,
    norm_bias_2: Value,
    up_weight: Value,
    up_bias: Value,
    down_weight: Value,
    down_bias: Value,
    mask: Value | None = None,
    mask_type: int | None = None,
) -> Value:
    x, (batch, length, _), size = as_f32(x), x.shape, int(width // heads)
    masks = []
    if mask is not None:
        # Type 1 masks keys alone. Whatever its element type, a mask hides where it is not 0.
        mask = mask.reshape((batch, 1, 1, length)) if mask_type == 1 else mask
        hidden = mask.aligned((batch, heads, length, length)).to(torch.bool)
        masks.append(hidden.select(-math.inf, call.promoted(0)))

    def attend(x: Value) -> Value:
        merged = _linear(x, qkv_weight, qkv_bias).reshape((batch, length, 3 * heads, size))
        q, k, v = (merged.slice(2, at * heads, heads).moved(2, 1) for at in range(3))
        mixed = q.apply("attention", q.shape, k, v, *masks, scale=size**-0.5)
        return _linear(mixed.moved(1, 2).merged(2), out_weight, out_bias)

    def feed_forward(x: Value) -> Value:
        x = _linear(x, up_weight, up_bias)
        return _linear(x.map("gelu") if use_gelu else x.map("max", 0), down_weight, down_bias)

    for block, weight, bias in [
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ]:
        if norm_first:
            x = x + block(layer_norm(call, x, [width], weight, bias, eps)[0])
        else:
            x = layer_norm(call, x + block(x), [width], weight, bias, eps)[0]
    return x
