"""Arithmetic, logic, activations and casts."""

from __future__ import annotations

from ..draft import Draft, Tensor, code_of, dtypes_of
from ..dtypes import ALL, BF16, BOOL, F16, F32, FLOATS, I32, I64, INTEGERS, DType, limits
from ..family import family, step
from ..tolerance import EXACT, FORMULA, ROUNDED


def partner(g: Draft, x: Tensor, within: tuple[float, float] | None = None) -> Tensor:
    """A second operand that broadcasts with `x`."""
    shape = g.broadcastable(x.shape)
    if g.chance(0.1) and not g.is_large:
        shape = [2, *(n if n != 1 else 3 for n in x.shape)]
    return g.data(x.dtype, shape, within=within, fed=0.5)


@step("Abs Neg Relu Identity Not BitwiseNot", extremes=True)
@step(
    """Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Sigmoid Sin Sinh
    Sqrt Tanh""",
    among=FLOATS,
    extremes=True,
)
@step("HardSwish Mish Softplus Softsign", among=FLOATS)
@step("Ceil Floor Round Sign IsNaN Reciprocal Tan", jumps=True, extremes=True)
def unary(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x)


@step("IsInf", jumps=True, extremes=True)
def is_inf(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, detect_negative=g.flag(), detect_positive=g.flag())


@step("Celu Elu HardSigmoid LeakyRelu Selu Swish")
@step("ThresholdedRelu Shrink", among=FLOATS, jumps=True)
def activation(g: Draft, name: str, x: Tensor) -> None:
    parameters = ("alpha", "beta", "gamma", "bias", "lambd")
    g.op(name, x, **{key: g.maybe(g.real(0.1, 2)) for key in parameters})


@step("Gelu")
def gelu(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, approximate=g.pick(None, "none", "tanh"))


@step("GeGLU SwiGLU")
def gated(g: Draft, name: str, x: Tensor) -> None:
    alpha, approximate = g.maybe(g.real(0.5, 2)), g.pick(None, "none", "tanh")
    g.op(name, x, g.data(x.dtype, x.shape), alpha=alpha, approximate=approximate)


@step("PRelu")
def prelu(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, g.weight(x.dtype, g.broadcastable(x.shape)))


@step("Add Sub Mul", extremes=True, share=2)
@step("And Or Xor BitwiseAnd BitwiseOr BitwiseXor", extremes=True)
@step("Equal Greater GreaterOrEqual Less LessOrEqual", jumps=True, extremes=True)
def binary(g: Draft, name: str, x: Tensor) -> None:
    other = x if x.is_exact and g.chance(0.15) else partner(g, x)
    g.op(name, *g.shuffled([x, other]))


def divisor(g: Draft, x: Tensor) -> Tensor:
    """Never 0, nor the -1 by which the least integer overflows."""
    is_signed = x.dtype in FLOATS or limits(x.dtype)[0] < 0
    return partner(g, x, (-9, -2) if g.chance() and is_signed else (1, 9))


@step("Div", extremes=True)
def divide(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, partner(g, x) if x.dtype in FLOATS else divisor(g, x))


@step("Mod", jumps=True)
def modulo(g: Draft, name: str, x: Tensor) -> None:
    fmod = 1 if x.dtype in FLOATS and g.opset < 28 else g.flag()
    g.op(name, x, divisor(g, x), fmod=fmod, error=EXACT if fmod else FORMULA)


@step("Pow", among=FLOATS)
def power(g: Draft, name: str, x: Tensor) -> None:
    dtype = g.pick(x.dtype, x.dtype, F32, I32, I64) if g.opset >= 12 else x.dtype
    # A negative power has a pole, where the error of an inexact input has no bound.
    least = -3 if x.is_exact else 0
    if g.chance(0.7):
        exponent = g.pick(2, 2, 3, 0.5, -1, -0.5, 1, 0, 1.5, -2)
        g.op(name, x, g.constant(max(exponent, least), dtype))
    else:
        g.op(name, x, g.data(dtype, g.broadcastable(x.shape), within=(least, 3), fed=0.5))


@family("integer-power", since=12)
def integer_power(g: Draft, _: str) -> None:
    shape = g.shape()
    exponent = g.data(g.pick(I32, I64, F32), g.broadcastable(shape), within=(0, 5), fed=0.5)
    exponent = g.op("Floor", exponent) if exponent.dtype == F32 else exponent
    g.op("Pow", g.data(g.pick(I32, I64), shape), exponent)


@step("BitShift", extremes=True)
def shift(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, partner(g, x, (0, 8 * x.dtype.itemsize - 1)), direction=g.pick("LEFT", "RIGHT"))


@step("Max Min", extremes=True)
@step("Mean Sum")
def variadic(g: Draft, name: str, x: Tensor) -> None:
    shapes = [g.broadcastable(x.shape) if g.opset > 7 else x.shape for _ in range(g.integer(0, 3))]
    g.op(name, *g.shuffled([x, *(g.data(x.dtype, shape, fed=0.5) for shape in shapes)]))


@step("Clip", extremes=True)
def clip(g: Draft, name: str, x: Tensor) -> None:
    least = 0 if x.dtype in INTEGERS and limits(x.dtype)[0] == 0 else -2
    bounds = [g.maybe(g.real(least, 1), 0.8), g.maybe(g.real(0, 6), 0.8)]
    if g.has(name, "min"):
        g.op(name, x, min=bounds[0] or 0.0, max=bounds[1] or 6.0)
    else:
        g.op(name, x, *(None if at is None else g.constant(at, x.dtype) for at in bounds))


@family("Where")
def where(g: Draft, name: str) -> None:
    shape, dtype = g.shape(empty=True), g.dtype(name, 1)
    sides = [g.data(dtype, g.broadcastable(shape), extremes=True, fed=0.7) for _ in range(2)]
    g.op(name, g.data(BOOL, g.broadcastable(shape), fed=0.8), *sides)


def castable(g: Draft, source: DType, target: DType) -> Tensor:
    """A float that is out of an integer's range has no defined cast to it."""
    shape = g.shape(empty=True)
    if source in FLOATS and target in INTEGERS:
        low, high = limits(target)
        return g.data(source, shape, within=(max(low, -60_000) * 0.99, min(high, 60_000) * 0.99))
    return g.data(source, shape, g.magnitude, (-3000, 3000) if g.chance() else None, extremes=True)


@family("Cast CastLike", share=3)
def cast(g: Draft, name: str) -> None:
    source, target = g.dtype(name), g.pick(*dtypes_of(name, g.opset))
    x = castable(g, source, target)
    # Between ops, a 16-bit float keeps f32, so what follows may see it rounded or not.
    is_chained = target in (F16, BF16) and g.chance()
    g.is_closed = target in (F16, BF16) and not is_chained
    error = ROUNDED if is_chained else EXACT
    # These two attributes only concern floats of 8 bits.
    idle = {"saturate": g.maybe(1), "round_mode": g.pick(None, "up", "nearest")}
    if name == "Cast":
        g.op(name, x, to=code_of(target), error=error, **idle)
    else:
        # The reference fails at this attribute, and so could not judge a chain.
        g.is_closed |= idle["round_mode"] is not None and not is_chained
        idle["round_mode"] = None if is_chained else idle["round_mode"]
        g.op(name, x, g.data(target, [1], fed=0.5), error=error, **idle)


@family("BitCast")
def bit_cast(g: Draft, name: str) -> None:
    source = g.dtype(name, among=FLOATS + INTEGERS)
    target = g.pick(*(t for t in ALL if t.itemsize == source.itemsize and t != BOOL))
    g.op(name, g.data(source, g.shape(1), within=(0, 120)), to=code_of(target))


@step("Dropout")
def dropout(g: Draft, name: str, x: Tensor) -> None:
    if g.has(name, "ratio"):
        g.op(name, x, ratio=g.maybe(0.3))
    else:
        ratio, training = g.constant(0.3, F32), g.constant(False, BOOL)
        inputs = [x, ratio, training][: g.integer(1, 3)]
        g.node(name, *inputs, outputs=g.integer(1, 2), seed=g.maybe(3))
