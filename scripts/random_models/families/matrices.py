"""Matmuls, and transforms of signals."""

from __future__ import annotations

from ..draft import Draft, Tensor, code_of
from ..dtypes import F32, FLOATS, I32, I64
from ..family import family, step
from ..tolerance import FORMULA, Error


@step("MatMul", least_rank=1, share=2)
def times_a_weight(g: Draft, name: str, x: Tensor) -> None:
    depth, columns = x.shape[-1], g.size(g.pick(5, 70), 64)
    shape = g.pick([depth, columns], [*g.broadcastable(x.shape[:-2]), depth, columns], [depth])
    g.op(name, x, g.data(x.dtype, shape, max(depth, 1) ** -0.5, fed=0.4))


@family("Gemm", share=3, large=0.05)
def gemm(g: Draft, name: str) -> None:
    dtype = g.dtype(name, among=FLOATS) if g.is_large else g.dtype(name)
    rows, depth, columns = g.extent(20, 256), g.size(70, 2048), g.size(70, 2048)
    flips_a, flips_b = g.flag(), g.flag()
    a = g.data(dtype, [depth, rows] if flips_a else [rows, depth])
    b = g.weight(dtype, [columns, depth] if flips_b else [depth, columns], depth**-0.5)
    c = g.weight(dtype, g.broadcastable([rows, columns]))
    factors = (None, 1.0, 2.0, *(0.0, -0.37) * (dtype in FLOATS))
    named = {"alpha": g.pick(*factors), "beta": g.pick(*factors)}
    g.op(name, a, b, g.maybe(c) if g.opset >= 11 else c, transA=flips_a, transB=flips_b, **named)


@family("GroupedMatMul", large=0)
def grouped_matmul(g: Draft, name: str) -> None:
    dtype, flips = g.dtype(name), g.flag()
    rows, groups, depth, columns = g.extent(), g.size(4), g.size(20), g.size(20)
    weights = g.weight(dtype, [groups, columns, depth] if flips else [groups, depth, columns])
    chosen = g.data(g.pick(I32, I64), [rows, g.size(3)], within=(0, groups - 1))
    bias = g.maybe(g.weight(dtype, [groups, columns]))
    g.op(name, g.data(dtype, [rows, depth]), weights, chosen, bias, transB=flips)


@family("Einsum", share=2)
def einsum(g: Draft, name: str) -> None:
    dtype, extents = g.dtype(name), {letter: g.extent(5, 16) for letter in "abcdE"}
    terms = ["".join(g.shuffled("abcdE")[: g.integer(1, 3)]) for _ in range(g.integer(1, 3))]
    if g.chance(0.15):
        terms[0] += terms[0][0]
    letters = g.shuffled(sorted(set("".join(terms))))
    dots, batch = ("...", [g.extent(3)]) if g.chance(0.3) else ("", [])
    result = g.pick("", "->" + dots + "".join(letters[: g.integer(0, len(letters))]))
    inputs = [g.data(dtype, [*batch, *map(extents.__getitem__, t)], fed=0.8) for t in terms]
    g.op(name, *inputs, equation=g.pick(",", ", ").join(dots + term for term in terms) + result)


@family("Det", large=0)
def determinant(g: Draft, name: str) -> None:
    side = g.size(5)
    g.op(name, g.data(g.dtype(name), [*g.shape(0, 2), side, side]))


# The standard defines these through angles in f32, which are as large as 4 pi.
WINDOWED = Error(32, "one", is_single=True)


@family("BlackmanWindow HammingWindow HannWindow")
def window(g: Draft, name: str) -> None:
    size, dtype = g.constant(g.extent(40, 1024) + 1, g.pick(I32, I64)), g.pick(None, *FLOATS)
    named = {"periodic": g.flag(), "alpha": g.maybe(0.54), "beta": g.maybe(0.46)}
    g.op(name, size, output_datatype=dtype and code_of(dtype), error=WINDOWED, **named)


@family("MelWeightMatrix")
def mel_weights(g: Draft, name: str) -> None:
    rate, dtype = g.pick(8000, 16000, 44100), g.pick(I32, I64)
    counts = (g.constant(n, dtype) for n in (g.size(8, 80), g.pick(16, 64, 400), rate))
    edges = (g.constant(hertz, F32) for hertz in (g.real(0, 300), g.real(3000, rate / 2 - 1)))
    g.op(name, *counts, *edges, output_datatype=g.maybe(code_of(F32)), error=FORMULA)


@family("DFT")
def fourier(g: Draft, name: str) -> None:
    shape = [g.extent(3), *(g.extent(12, 256) + 1 for _ in range(g.integer(1, 2)))]
    axis, inverse, one_sided = g.integer(1, len(shape) - 1), g.flag(), g.flag()
    parts = (2 if inverse else 1) if one_sided else g.integer(1, 2)
    x = g.data(g.dtype(name), [*shape, parts])
    length = g.maybe(g.constant(g.integer(2, 16)))
    axis = g.signed(axis, x.rank)
    g.op(name, x, length, axis=axis, inverse=inverse, onesided=one_sided)


@family("STFT")
def short_time_fourier(g: Draft, name: str) -> None:
    dtype, frame, one_sided = g.dtype(name), g.size(16, 400) + 1, g.flag()
    parts = g.integer(1, 2) if one_sided == 0 else 1
    x = g.data(dtype, [g.extent(2), frame + g.extent(30, 4000) - 1, parts])
    taper = g.maybe(g.weight(dtype, [frame]))
    length = g.constant(frame) if taper is None or g.chance() else None
    g.op(name, x, g.constant(g.size(6, 160)), taper, length, onesided=one_sided)
