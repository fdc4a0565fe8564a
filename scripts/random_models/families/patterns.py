"""Layers as exporters spell them out, which graphc's passes recognise and fuse."""

from __future__ import annotations

from ..draft import Draft, Tensor
from ..dtypes import BF16, BOOL, F16, F32
from ..family import family
from .reductions import batch_norm
from .windows import convolve


def hidden_states(g: Draft, scale: float) -> Tensor:
    dtype = g.pick(F32, F32, F16, F16, BF16)
    return g.data(dtype, [g.extent(2, 1), g.extent(9, 128), g.size(70, 1024) + 1], scale)


def with_number(g: Draft, operator: str, x: Tensor, number: float) -> Tensor:
    return g.op(operator, x, g.constant(number, x.dtype, fed=0))


def linear(g: Draft, x: Tensor, columns: int) -> Tensor:
    depth = x.shape[-1]
    y = g.op("MatMul", x, g.stored(x.dtype, [depth, columns], depth**-0.5))
    return g.op("Add", y, g.weight(x.dtype, [columns])) if g.chance() else y


def norm(g: Draft, x: Tensor) -> Tensor:
    if g.chance():
        x = g.op("Sub", x, g.op("ReduceMean", x, axes=[-1]))
    squares = with_number(g, "Pow", x, 2) if g.chance() else g.op("Mul", x, x)
    variance = g.op("ReduceMean", squares, axes=[-1])
    deviation = g.op("Sqrt", with_number(g, "Add", variance, 1e-5))
    y = g.op("Div", x, deviation) if g.chance() else g.op("Mul", x, g.op("Reciprocal", deviation))
    return g.op("Mul", y, g.weight(x.dtype, x.shape[-1:]))


def activation(g: Draft, x: Tensor) -> Tensor:
    match g.integer(0, 3):
        case 0:
            return g.op("Relu", x)
        case 1:
            return g.op("Mul", x, g.op("Sigmoid", x))
        case 2:
            gate = g.op("Erf", with_number(g, "Div", x, 2**0.5))
        case _:
            cubic = g.op("Add", x, with_number(g, "Mul", with_number(g, "Pow", x, 3), 0.044715))
            gate = g.op("Tanh", with_number(g, "Mul", cubic, 0.7978845608))
    return with_number(g, "Mul", g.op("Mul", x, with_number(g, "Add", gate, 1)), 0.5)


@family("spelled-norm", since=15, share=4)
def spelled_norm(g: Draft, _: str) -> None:
    norm(g, hidden_states(g, g.magnitude))


@family("spelled-softmax", since=15)
def spelled_softmax(g: Draft, _: str) -> None:
    x, axes = hidden_states(g, g.magnitude), [g.pick(-1, -1, 1)]
    powers = g.op("Exp", g.op("Sub", x, g.op("ReduceMax", x, axes=axes)))
    g.op("Div", powers, g.op("ReduceSum", powers, axes=axes))


@family("feed-forward", since=15, share=3, large=0.03)
def feed_forward(g: Draft, _: str) -> None:
    x, inner = hidden_states(g, 1), g.size(70, 2048)
    normed = norm(g, x) if g.chance() else x
    y = activation(g, linear(g, normed, inner))
    y = g.op("Mul", y, linear(g, normed, inner)) if g.chance() else y
    g.op("Add", x, linear(g, y, x.shape[-1]))


@family("spelled-attention", since=15, share=3, large=0.03)
def spelled_attention(g: Draft, _: str) -> None:
    x, heads, width = hidden_states(g, 1), g.size(3, 8), g.size(20, 64)

    def projected(order: list[int]) -> Tensor:
        split = g.op("Reshape", linear(g, x, heads * width), shape=[0, 0, heads, width])
        return g.op("Transpose", split, perm=order)

    q, k, v = projected([0, 2, 1, 3]), projected([0, 2, 3, 1]), projected([0, 2, 1, 3])
    scores, length = with_number(g, "Mul", g.op("MatMul", q, k), width**-0.5), x.shape[1]
    if g.chance():
        scores = g.op("Add", scores, g.data(x.dtype, [x.shape[0], 1, 1, length]))
    elif g.chance() and g.opset >= 16:
        causal = g.op("Trilu", g.constant([[True] * length] * length, BOOL), upper=0)
        scores = g.op("Where", causal, scores, g.constant(float("-inf"), x.dtype))
    y = g.op("MatMul", g.op("Softmax", scores, axis=-1), v)
    g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3]), shape=[0, 0, -1])


@family("conv-block", since=15, share=3, large=0.03)
def conv_block(g: Draft, _: str) -> None:
    y = convolve(g, g.pick(F32, F32, F16))
    if g.chance():
        batch_norm(g, "BatchNormalization", y)
        y = g.latest()
    if g.chance():
        y = g.op("Add", y, g.data(y.dtype, g.broadcastable(y.shape)))
    activation(g, y)


@family("deep-stack", since=15, share=2, large=0.15)
def deep_stack(g: Draft, _: str) -> None:
    """Many weights. A large case has 20 MB of them, as graphc reads a small file all at once."""
    width = g.pick(128, 160, 192) if g.is_large else g.size(20)
    g.is_closed = g.is_large
    y = g.data(F32, [g.extent(3), width])
    for _layer in range(5_000_000 // width**2 if g.is_large else g.size(8)):
        y = g.op("Add", y, g.op("MatMul", y, g.data(F32, [width, width], 0.3 / width, fed=0)))
