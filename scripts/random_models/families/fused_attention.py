"""ONNX Runtime's attention operators. It is their only oracle."""

from __future__ import annotations

import numpy as np

from ..draft import Draft, Tensor, code_of
from ..dtypes import BOOL, F16, F32, I8, I32, U8, Array, DType, limits
from ..family import family
from ..tolerance import Error

ATTENDED = Error(64, "peak")
"""Two matmuls, with a softmax between them that amplifies the first one's error."""


def key_mask(g: Draft, batch: int, queries: int, keys: int, *, has_starts: bool) -> Tensor | None:
    """A padding mask in any of its forms, or none. Each query keeps a key that is not ahead of it.

    Where all keys are filtered, the scores drown in the filter's rounding.
    """
    rng, form = g.rng(), g.pick("none", "ends", "bounds", "keys", "pairs")
    ends = rng.integers(1, keys, batch, endpoint=True)
    if form == "none":
        return None
    if form == "ends":
        return g.constant(ends, I32, 0.9)
    if form == "bounds":
        starts = (
            np.minimum(rng.integers(0, keys - queries + 1, batch), ends - 1) if has_starts else 0
        )
        offsets = [starts] if has_starts else [np.arange(batch + 1) * n for n in (queries, keys)]
        return g.constant(np.concatenate([ends, *map(np.atleast_1d, offsets)]), I32, 0.9)
    live = rng.random((batch, keys) if form == "keys" else (batch, queries, keys)) < 0.7
    live[..., 0] = True
    return g.constant(live, I32, 0.9)


def score_bias(g: Draft, dtype: DType, shape: list[int]) -> Tensor:
    batch, heads, queries, keys = shape
    return g.data(dtype, [g.pick(1, batch), g.pick(1, heads), queries, keys])


@family("com.microsoft.MultiHeadAttention", share=2)
def multi_head(g: Draft, name: str) -> None:
    batch, heads, depth = g.extent(3), g.size(3, 12), g.size(9, 64)
    width, queries = g.pick(depth, g.size(9, 64)), g.extent(6, 300)
    added, form = g.pick(queries, g.extent(6, 300)), g.pick("new", "new", "past", "split")
    held = (g.extent(6, 500) - 1) * (form == "past")
    width = width if form == "new" else depth
    keys, values = (
        g.data(F32, [batch, heads, added, n] if form == "split" else [batch, added, heads * n])
        for n in (depth, width)
    )
    past = [g.data(F32, [batch, heads, held, depth]) for _ in range(2 * (form == "past"))]
    g.node(
        name,
        g.data(F32, [batch, queries, heads * depth]),
        keys,
        values,
        g.maybe(g.weight(F32, [heads * (2 * depth + width)], 0.3)),
        key_mask(g, batch, queries, held + added, has_starts=False),
        g.maybe(score_bias(g, F32, [batch, heads, queries, held + added])),
        *past,
        outputs=1 if form == "split" else 3 if past else g.pick(1, 3),
        error=ATTENDED,
        num_heads=heads,
        scale=g.maybe(g.real(0.05, 0.3)),
        unidirectional=g.flag(),
        mask_filter_value=g.pick(None, -3.0, -np.inf),
    )


@family("com.microsoft.Attention com.microsoft.QAttention")
def projected(g: Draft, name: str) -> None:
    batch, heads, depth = g.extent(3), g.size(3, 12), g.size(9, 64)
    count, inner, is_plain = g.extent(6, 300), g.size(20, 768), name.endswith(".Attention")
    held = g.maybe(g.extent(6, 300) - 1)
    width = g.pick(depth, g.size(9, 64)) if is_plain and held is None else depth
    sizes, keys = [heads * depth, heads * depth, heads * width], count + (held or 0)
    past = None if held is None else g.data(F32, [2, batch, heads, held, depth])
    bias = g.weight(F32, [sum(sizes)], 0.3)
    mask = key_mask(g, batch, count, keys, has_starts=True)
    inputs: list[Tensor | None]
    if is_plain:
        x, w = g.data(F32, [batch, count, inner]), g.weight(F32, [inner, sum(sizes)], inner**-0.5)
        added = g.maybe(score_bias(g, F32, [batch, heads, count, keys]), 0.5 * (past is None))
        inputs = [x, w, bias, mask, past, added]
    else:
        kind, columns = g.pick(U8, I8), g.pick([], [sum(sizes)])
        middle = sum(limits(kind)) // 2
        inputs = [
            g.data(U8, [batch, count, inner], within=limits(U8)),
            g.weight(kind, [inner, sum(sizes)], within=(middle - 60, middle + 60)),
            bias,
            g.constant(1 / 70, F32),
            g.weight(F32, columns, within=(0.01 * inner**-0.5, 0.03 * inner**-0.5)),
            mask,
            g.weight(U8, [], within=(120, 135)),
            g.weight(kind, columns, within=(middle - 3, middle + 3)),
            past,
        ]
    g.node(
        name,
        *inputs,
        outputs=2 if past or (width == depth and g.chance()) else 1,
        error=ATTENDED,
        num_heads=heads,
        qkv_hidden_sizes=None if width == depth else sizes,
        scale=g.maybe(g.real(0.05, 0.3)),
        unidirectional=g.flag(),
    )


def rotary_tables(g: Draft, dtype: DType, rows: int, pairs: int) -> list[Tensor]:
    angles = g.rng(is_fed=False).uniform(0, 7, (rows, pairs))
    return [g.constant(turn(angles), dtype) for turn in (np.cos, np.sin)]


@family("com.microsoft.RotaryEmbedding")
def rotary(g: Draft, name: str) -> None:
    dtype, batch, count, heads = g.pick(F32, F16), g.extent(3), g.extent(6, 300), g.size(3, 12)
    pairs, is_partial = g.size(6, 32), g.chance()
    depth = 2 * pairs + 2 * g.size(3) * is_partial
    x = g.data(dtype, g.pick([batch, count, heads * depth], [batch, heads, count, depth]))
    positions = g.constant(g.rng().integers(0, 20, g.pick([1], [batch, count])), fed=0.9)
    g.op(
        name,
        x,
        positions,
        *rotary_tables(g, dtype, 400, pairs),
        interleaved=g.flag(),
        num_heads=heads if is_partial else g.maybe(heads),
        rotary_embedding_dim=2 * pairs if is_partial else None,
    )


def keep_rows(g: Draft, x: Tensor, dtype: DType, counts: Array, shape: list[int]) -> None:
    """Makes an output of each entry's first rows, where the others are unspecified."""
    is_kept = np.arange(shape[-2])[:, None] < counts.reshape(-1, *[1] * (len(shape) - 1))
    if dtype in (I8, U8):
        x, dtype = g.op("Cast", x, to=code_of(F32)), F32
    g.op("Where", g.constant(is_kept, BOOL), x, g.constant(0, dtype))


@family("com.microsoft.GroupQueryAttention", since=13, share=4)
def group_query(g: Draft, name: str) -> None:
    dtype, groups, depth = g.pick(F32, F32, F16), g.size(2, 4), 16 * g.size(2, 6)
    heads, bits = groups * g.size(3), g.pick(0, 0, 0, 4, 8)
    phase = g.pick("prompt", "token", "later", "chunk", "shared")
    # ONNX Runtime slides no shared cache, and no rows of fewer than 16 bytes.
    slides = phase != "shared" and (bits != 4 or depth % 32 == 0)
    layout = g.pick("growing", "roomy", "sliding" if slides else "roomy")
    is_causal = layout == "sliding" or phase == "chunk" or g.chance(0.85)
    window = g.size(6, 200) if layout == "sliding" or (is_causal and g.chance(0.3)) else None
    batch = 1 if phase in ("later", "shared") else g.extent(3)
    count = 1 if phase == "token" else g.extent(7, 300)
    total = count + (0 if phase == "prompt" else g.extent(9, 700))
    added = 0 if phase == "shared" else count

    # Some entries are shorter than the longest, and only a chunk says by how many of its tokens.
    rng = g.rng()
    real = (
        rng.integers(1, count, batch, endpoint=True) if phase == "chunk" else np.full(batch, count)
    )
    lengths = total - count + real
    if g.chance() and (phase, layout) != ("prompt", "sliding"):
        lengths[1:] = rng.integers(1 if phase == "prompt" else real, lengths, endpoint=True)[1:]
    held, is_live = total - added, np.minimum(real, lengths)
    resident = lengths
    if layout == "roomy":
        held = total + g.size(4) - 1
    elif layout == "sliding" and window:
        held = window + g.size(4, 50) - 1
        gap = held - window + 1
        resident = lengths - np.maximum(lengths - window, 0) // gap * gap

    stored = {0: dtype, 4: U8, 8: I8}[bits]
    cache_shape = [batch, groups, held, depth // 2 if bits == 4 else depth]
    past = [g.data(stored, cache_shape, within=limits(stored) if bits else None) for _ in range(2)]
    new: list[Tensor | None] = [
        g.data(dtype, [batch, count, (heads + 2 * groups) * depth]),
        None,
        None,
    ]
    if phase == "shared" or g.chance(0.7):
        new = [g.data(dtype, [batch, count, heads * depth])]
        new += [g.data(dtype, [batch, added, groups * depth]) for _ in range(2)]
    # Rounding a key that was turned in another precision could give another code.
    turns = g.chance() and not bits
    tables = rotary_tables(g, dtype, 1100, g.pick(depth // 2, 8)) if turns else [None, None]
    ids = g.constant(g.rng().integers(0, 50, (batch, count)), fed=0.9)
    kind = g.pick("PER_TENSOR", "PER_CHANNEL") if bits else None
    scale_shape = [1, groups, 1, depth] if kind == "PER_CHANNEL" else [1]
    # Powers of two, whose inverses are exact.
    scales = [
        g.constant(2.0 ** (g.rng(False).integers(1, 3, scale_shape) - bits), F32) if bits else None
        for _ in range(2)
    ]
    # ONNX Runtime's kernels differ on where the window of a padding query lies.
    has_loose_rows = phase == "chunk" or (phase == "prompt" and window is not None)
    scores = None if layout == "sliding" or has_loose_rows else g.pick(None, None, 1, 2)
    y, *caches = g.node(
        name,
        *new,
        *past,
        g.constant(lengths - 1, I32, 0.9),
        g.constant(total, I32, 0.9),
        *tables,
        g.maybe(ids, 0.4 * turns),
        g.maybe(score_bias(g, dtype, [batch, heads, count, total]), 0.3),
        g.maybe(g.weight(dtype, [heads]), 0.2),
        *scales,
        None,
        None,
        g.constant(real, I32, 0.9) if phase == "chunk" else None,
        outputs=4 if scores else 3,
        error=ATTENDED,
        num_heads=heads,
        kv_num_heads=groups,
        causal=None if is_causal else 0,
        local_window_size=window,
        sliding_window_cache=1 if layout == "sliding" else None,
        do_rotary=int(turns),
        rotary_interleaved=g.flag(),
        scale=g.maybe(g.real(0.05, 0.2)),
        softcap=g.maybe(g.real(1, 30), 0.2),
        smooth_softmax=g.maybe(1, 0.2),
        qk_output=scores,
        k_quant_type=kind,
        v_quant_type=kind,
        kv_cache_bit_width=bits or None,
    )
    if has_loose_rows:
        keep_rows(g, y, dtype, is_live, [batch, count, heads * depth])
    rows = held if layout == "sliding" else max(held, total)
    for cache in caches[:2]:
        keep_rows(g, cache, stored, resident, [batch, groups, rows, depth])
