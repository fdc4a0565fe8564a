"""Operators that make tensors, or move their elements."""

from __future__ import annotations

import math

import numpy as np
from onnx import numpy_helper

from ..draft import Draft, Oracle, Tensor, code_of
from ..dtypes import ALL, BF16, BOOL, F16, F32, F64, FLOATS, I32, I64, INTEGERS, U8, U32
from ..family import family, step


@step("Shape Size")
def shape_of(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, start=g.maybe(g.integer(-x.rank, 5)), end=g.maybe(g.integer(-x.rank, 5)))


@step("Reshape", share=2)
def reshape(g: Draft, name: str, x: Tensor) -> None:
    dims = g.shuffled([*x.shape, 1])
    cut = g.integer(0, len(dims))
    shape = [*dims[:cut], math.prod(dims[cut:])]
    allow_zero = g.flag() if g.has(name, "allowzero") else None
    if 0 in x.shape and not allow_zero:
        shape = [0] * x.rank
    elif g.chance() and 0 not in x.shape:
        shape[g.integer(0, cut)] = -1
    elif g.chance() and x.rank and not allow_zero:
        shape = [0, -1]
    g.op(name, x, shape=shape, allowzero=allow_zero)


@step("Flatten", least_rank=1, empty=False)
def flatten(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, axis=g.pick(None, g.axis(x.rank), g.axis(x.rank), x.rank))


@step("Unsqueeze", trusted_since=13)
def unsqueeze(g: Draft, name: str, x: Tensor) -> None:
    count = g.integer(1, 2)
    axes = g.shuffled(range(x.rank + count))[:count]
    g.op(name, x, axes=[g.signed(axis, x.rank + count) for axis in axes])


@family("Squeeze")
def squeeze(g: Draft, name: str) -> None:
    shape = g.shape(1)
    axes = g.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    g.op(name, g.data(g.dtype(name), shape), axes=g.maybe(axes, 0.7))


@step("Transpose", least_rank=1, share=2)
def transpose(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, perm=g.maybe(g.shuffled(range(x.rank)), 0.8))


@step("Expand")
def expand(g: Draft, name: str, x: Tensor) -> None:
    shape = [g.pick(1, 3 if n == 1 else n) for n in x.shape]
    g.op(name, x, shape=g.pick([g.extent(3), *shape], shape, shape[1:]))


@step("Tile", least_rank=1)
def tile(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, repeats=[g.pick(1, 1, 1, 2, 1 if g.is_large else 3) for _ in x.shape])


@step("Concat", least_rank=1, share=2)
def concat(g: Draft, name: str, x: Tensor) -> None:
    axis, parts = g.axis(x.rank), [x]
    for _ in range(g.integer(0, 3)):
        shape = list(x.shape)
        shape[axis] = g.pick(g.extent(4, 64), g.size(4), shape[axis], 0)
        parts.append(g.data(x.dtype, shape, fed=0.7))
    g.op(name, *g.shuffled(parts), axis=axis)


@family("concat-with-empty", since=14)
def concat_with_empty(g: Draft, _: str) -> None:
    """Exporters give an empty cache any other extents, and ONNX Runtime accepts that."""
    g.distrust(Oracle.REFERENCE)
    dtype, shape = g.dtype("Concat", among=(F32, I64)), g.shape(2)
    axis, other = g.axis(len(shape)), [g.extent(3) for _ in shape]
    other[axis] = 0
    # Shape inference objects, unless the empty tensor's extents come from data.
    empty = g.op("Reshape", g.data(dtype, [0]), g.constant(other, fed=1), allowzero=1)
    parts = [g.data(dtype, shape), empty]
    g.op("Concat", *g.shuffled(parts), axis=axis)


@family("DepthToSpace SpaceToDepth")
def blocks(g: Draft, name: str) -> None:
    side, n, c = g.integer(1, 3), g.extent(2), g.size(3, 16)
    h, w = g.extent(4, 64), g.extent(4, 64)
    shape = [n, c * side * side, h, w] if name == "DepthToSpace" else [n, c, h * side, w * side]
    g.op(name, g.data(g.dtype(name), shape), blocksize=side, mode=g.pick(None, "DCR", "CRD"))


@step("CenterCropPad", least_rank=1, empty=False)
def center_crop_pad(g: Draft, name: str, x: Tensor) -> None:
    axes = g.maybe(g.axes(x.rank))
    sizes = [max(1, x.shape[axis] + g.integer(-3, 3)) for axis in axes or range(x.rank)]
    g.op(name, x, g.constant(sizes, g.pick(I32, I64)), axes=axes)


@step("Pad", least_rank=1, empty=False, share=2)
def pad(g: Draft, name: str, x: Tensor) -> None:
    mode = g.pick(None, "constant", "edge", "reflect", "wrap" if g.opset >= 19 else None)
    axes = g.maybe(g.axes(x.rank)) if g.opset >= 18 else None
    extents = [x.shape[axis] for axis in axes or range(x.rank)]
    pads = [min(g.pick(0, 0, 1, 2, 3), n - 1 if mode == "reflect" else 3) for n in extents * 2]
    if mode in (None, "constant") and g.chance(0.2):
        pads[0] = -min(extents[0] - 1, 2)
    if g.opset < 11:
        g.op(name, x, pads=pads, mode=mode, value=g.maybe(1.5))
    else:
        fill = g.maybe(g.constant(g.integer(0, 3), x.dtype))
        g.op(name, x, g.constant(pads), fill, mode=mode, axes=axes)


@step("Slice", least_rank=1, share=2)
def slice_(g: Draft, name: str, x: Tensor) -> None:
    axes = g.maybe(g.axes(x.rank), 0.7)
    extents = [x.shape[axis] for axis in axes or range(x.rank)]
    steps = g.maybe([g.pick(1, 1, 2, 3, -1, -2) for _ in extents]) if g.opset >= 10 else None
    starts, ends = [], []
    for extent, by in zip(extents, steps or [1] * len(extents), strict=True):
        low = g.pick(0, 0, 1, -2, extent // 3, -99)
        high = g.pick(extent, -1, 3, 2**62, 2**63 - 1, extent // 2 + 1)
        starts.append(low if by > 0 else high)
        ends.append(high if by > 0 else g.pick(low, -(2**63)))
    g.op(name, x, starts=starts, ends=ends, axes=axes, steps=steps)


@step("Split", least_rank=1, empty=False)
def split(g: Draft, name: str, x: Tensor) -> None:
    axis, count = g.axis(x.rank), g.integer(1, 3)
    extent = x.shape[axis]
    fills_all = (count - 1) * -(-extent // count) < extent
    if g.chance() and (fills_all if g.opset >= 18 else extent % count == 0):
        g.node(name, x, outputs=count, axis=axis, num_outputs=count)
    else:
        edges = [0, *sorted(g.integers(count - 1, 0, extent)), extent]
        g.node(name, x, outputs=count, axis=axis, split=np.diff(edges).tolist())


@step("Trilu", least_rank=2)
def trilu(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, k=g.maybe(g.integer(-5, 5)), upper=g.flag())


@family("Constant", since=9, share=2)
def constant(g: Draft, name: str) -> None:
    floats, ints = [g.real(-9, 9) for _ in range(3)], g.integers(3, 0, 99)
    tensor = numpy_helper.from_array(np.array([ints, ints]).astype(g.pick(*FLOATS, *INTEGERS)))
    if g.opset < 13 and tensor.data_type == code_of(BF16):
        tensor = numpy_helper.from_array(np.array(floats, F32))
    forms = {"value_float": floats[0], "value_floats": floats, "value_int": 7, "value_ints": ints}
    form = g.pick("value", *forms) if g.opset >= 12 else "value"
    g.op(name, **{form: forms.get(form, tensor)})


@family("ConstantOfShape")
def constant_of_shape(g: Draft, name: str) -> None:
    dtype = g.pick(*(t for t in ALL if t != BF16 or g.opset >= 20))
    value = numpy_helper.from_array(np.array([g.integer(0, 9)]).astype(dtype))
    g.op(name, g.constant(g.shape(empty=True)), value=g.maybe(value, 0.8))


@family("EyeLike")
def eye_like(g: Draft, name: str) -> None:
    x = g.data(g.dtype(name), g.shape(2, 2))
    g.op(name, x, dtype=g.maybe(code_of(g.dtype(name))), k=g.maybe(g.integer(-4, 4)))


@family("OneHot")
def one_hot(g: Draft, name: str) -> None:
    depth, shape = g.size(6), g.shape(1, 3)
    reach = (-depth - 1 if g.opset >= 11 else 0, depth + 1)
    indices = g.data(g.pick(I64, I64, I32), shape, within=reach)
    values = g.constant([g.integer(0, 1), g.integer(2, 5)], g.dtype(name, 2))
    axis = g.maybe(g.axis(len(shape) + 1))
    g.op(name, indices, g.constant(depth, g.pick(I64, I64, I32, F32)), values, axis=axis)


@family("Range")
def range_(g: Draft, name: str) -> None:
    dtype, sign = g.dtype(name), g.pick(1, -1)
    unit = 0.25 if dtype in FLOATS else 1
    start, delta = g.integer(-9, 9) * unit, sign * g.integer(1, 4) * unit
    limit = start + sign * (g.extent(30) - 3) * unit
    g.op(name, *(g.constant(n, dtype) for n in (start, limit, delta)), stash_type=g.maybe(1))


@family("RandomNormal RandomNormalLike RandomUniform RandomUniformLike", since=13)
def random_numbers(g: Draft, name: str) -> None:
    """Engines draw other numbers, but agree that the first two moments are within 7 sigma."""
    shape, dtype = [g.integer(40, 60), 100], g.pick(F32, F32, F64)
    centre, width = g.pick((0.0, 1.0), (g.real(-3, 3), g.real(0.5, 3)))
    named = {"mean": centre, "scale": width, "low": centre, "high": centre + width}
    is_normal = "Normal" in name
    mean, deviation = (centre, width) if is_normal else (centre + width / 2, width / 12**0.5)
    like = g.data(g.pick(F16, F32), shape) if "Like" in name else None
    seed = g.maybe(float(g.integer(0, 99)))
    y = g.op(name, like, shape=shape, dtype=code_of(dtype), seed=seed, **named)
    z = g.op("Div", g.op("Sub", y, g.constant(mean, dtype)), g.constant(deviation, dtype))
    excess = g.op("Sub", g.op("Mul", z, z), g.constant(1, dtype))
    g.op("Shape", y)
    for moment in (z, excess):
        distance = g.op("Abs", g.op("ReduceMean", moment))
        g.op("Less", distance, g.constant(7 * (2 / math.prod(shape)) ** 0.5, dtype))
    g.is_closed = True


@family("Pack Unpack")
def codes(g: Draft, name: str) -> None:
    shape, word = g.shape(1, 3, empty=True), g.pick(U8, U32)
    axis, bits = g.maybe(g.axis(len(shape))), g.integer(1, 8)
    grouped = {"radix": g.integer(2, 30), "group_size": g.integer(1, 6)}
    form = g.pick({"bits": bits}, grouped)
    x = g.data(U8, shape, within=(0, form.get("radix", 2**bits) - 1))
    packed = g.op("Pack", x, axis=axis, output_type=code_of(word), **form)
    if name == "Unpack":
        g.op(name, packed, axis=axis, count=shape[-1 if axis is None else axis], **form)


@family("TfIdfVectorizer")
def n_grams(g: Draft, name: str) -> None:
    singles = g.shuffled(range(4))[: g.integer(1, 3)]
    pairs = g.shuffled([(a, b) for a in range(4) for b in range(4)])[: g.integer(1, 4)]
    count, least = len(singles) + len(pairs), g.integer(1, 2)
    weights = g.maybe([g.real(0.5, 2) for _ in range(count)])
    g.op(
        name,
        g.data(g.pick(I32, I64), [*g.shape(0, 1), g.extent(9) + 1], within=(0, 4)),
        mode=g.pick("TF", "IDF", "TFIDF"),
        min_gram_length=least,
        max_gram_length=g.integer(least, 2),
        max_skip_count=g.integer(0, 2),
        pool_int64s=[*singles, *(n for pair in pairs for n in pair)],
        ngram_counts=[0, len(singles)],
        ngram_indexes=g.shuffled(range(count)),
        weights=weights,
    )


@step("Compress", least_rank=1, empty=False)
def compress(g: Draft, name: str, x: Tensor) -> None:
    axis = g.maybe(g.axis(x.rank), 0.7)
    length = math.prod(x.shape) if axis is None else x.shape[axis]
    g.op(name, x, g.data(BOOL, [max(1, length - g.pick(0, 0, 1))], fed=0.7), axis=axis)


@family("NonZero")
def non_zero(g: Draft, name: str) -> None:
    g.op(name, g.data(g.dtype(name), g.shape(1, empty=True), within=(-1, 1), extremes=True))


@family("Unique", large=0)
def unique(g: Draft, name: str) -> None:
    dtype, shape = g.dtype(name), g.shape(1, 3)
    x = g.constant(g.rng().integers(0, g.pick(2, 9), shape), dtype, fed=1)
    g.node(name, x, outputs=g.integer(1, 4), axis=g.maybe(g.axis(x.rank)), sorted=g.flag())
