"""Ops on each element."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..builder import Operand, Value
from ..sizes import Unsupported, is_fixed
from .table import Call, translates


def _function(name: str, call: Call, *operands: Operand) -> Value:
    return call.builder.map(name, *map(call.promoted, operands))


def _arithmetic(name: str, logical: str, call: Call, x: Operand, y: Operand) -> Value:
    return _function(logical if call.dtype == torch.bool else name, call, x, y)


def _rounding(name: str, call: Call, x: Value) -> Value:
    return _function(name, call, x) if x.dtype.is_floating_point else x


def _logical(name: str, call: Call, *operands: Value) -> Value:
    return call.builder.map(name, *(x.to(torch.bool) for x in operands))


def _comparison(compare: Callable[[Value, Value], Value], call: Call, *operands: Operand) -> Value:
    x, y = (0.0 if isinstance(it, torch.SymFloat) else it for it in call.arguments)
    common = torch.result_type(*(0 if isinstance(it, torch.SymInt) else it for it in (x, y)))
    common = torch.uint8 if common == torch.bool else common
    return compare(*(call.builder.operand(it, common).wide() for it in operands))


for _name in (
    "abs acos acosh asin asinh atan atanh cos cosh erf exp log log1p neg sin sinh sqrt tan tanh"
).split():
    translates(f"{_name} prims.{_name}")(partial(_function, _name))
for _name in ("sigmoid", "silu"):
    translates(_name)(partial(_function, _name))
for _name in ("floor", "ceil", "round"):
    translates(f"{_name} prims.{_name}")(partial(_rounding, _name))
for _name in ("and", "or", "xor"):
    _bitwise = f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar bitwise_{_name}.Scalar_Tensor"
    translates(f"{_bitwise} prims.bitwise_{_name}")(partial(_function, _name))
    translates(f"logical_{_name}")(partial(_logical, _name))
for _name, _side in (("shl", "left"), ("shr", "right")):
    _shift = f"bitwise_{_side}_shift.Tensor bitwise_{_side}_shift.Tensor_Scalar"
    _operator = f"__{_side[0]}shift__.Tensor __{_side[0]}shift__.Scalar"
    translates(f"{_shift} {_operator}")(partial(_function, _name))
for _name, _compare in {
    "eq": Value.equals,
    "ne": lambda x, y: ~x.equals(y),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}.items():
    translates(f"{_name}.Tensor {_name}.Scalar prims.{_name}")(partial(_comparison, _compare))
translates("bitwise_not prims.bitwise_not")(partial(_function, "not"))
translates("logical_not")(partial(_logical, "not"))
translates("mul.Tensor mul.Scalar prims.mul")(partial(_arithmetic, "mul", "and"))
translates("maximum clamp_min clamp_min.Tensor prims.maximum")(partial(_arithmetic, "max", "or"))
translates("minimum clamp_max clamp_max.Tensor prims.minimum")(partial(_arithmetic, "min", "and"))


def scaled(call: Call, x: Operand, factor: Any) -> Value:
    return call.promoted(x) if is_fixed(factor, 1) else _arithmetic("mul", "and", call, x, factor)


@translates("add.Tensor add.Scalar prims.add")
def add(call: Call, x: Operand, y: Operand, alpha: Any = 1) -> Value:
    return _arithmetic("add", "or", call, x, scaled(call, y, alpha))


@translates("sub.Tensor sub.Scalar prims.sub")
def sub(call: Call, x: Operand, y: Operand, alpha: Any = 1) -> Value:
    return call.promoted(x) - scaled(call, y, alpha)


@translates("rsub.Tensor rsub.Scalar")
def rsub(call: Call, x: Operand, y: Operand, alpha: Any = 1) -> Value:
    return sub(call, y, x, alpha)


def _divisor(call: Call, y: Operand) -> Value:
    """An integer 0 fails the run, by way of an index, so that eager mode raises its error."""
    divisor = call.promoted(y)
    if call.dtype.is_floating_point or (isinstance(y, int) and 0 < abs(y) < 256):
        return divisor
    return divisor + call.builder.full((1,), 0, call.dtype).gather(0, divisor.equals(0))


def _is_short(remainder: Value, divisor: Value) -> Value:
    """Whether a quotient that was rounded towards zero lies above its floor."""
    return ~remainder.equals(0) & ((remainder < 0) ^ (divisor < 0))


@translates("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode prims.div")
def div(call: Call, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(call, x, y)
    quotient = call.promoted(x) / _divisor(call, y)
    return trunc(call, quotient.to(call.dtype)) if rounding_mode else quotient


@translates("floor_divide floor_divide.Scalar")
def floor_divide(call: Call, x: Operand, y: Operand) -> Value:
    a, b = call.promoted(x), _divisor(call, y)
    rest = a.map("rem", b)
    excess = _is_short(rest, b).to(a.dtype)
    if not call.dtype.is_floating_point:
        return a / b - excess
    # The floor of a rounded quotient may be one too many. This one is whole but for its rounding.
    return b.equals(0).select(a / b, ((a - rest) / b - excess).map("round"))


@translates("fmod.Tensor fmod.Scalar prims.fmod")
def fmod(call: Call, x: Operand, y: Operand) -> Value:
    return call.promoted(x).map("rem", _divisor(call, y))


@translates("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor prims.remainder")
def remainder(call: Call, x: Operand, y: Operand) -> Value:
    divisor = _divisor(call, y)
    rest = call.promoted(x).map("rem", divisor)
    return _is_short(rest, divisor).select(rest + divisor, rest)


_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.map("sqrt"),
    -0.5: lambda x: 1 / x.map("sqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@translates("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar prims.pow")
def power(call: Call, x: Operand, y: Operand) -> Value:
    if isinstance(y, int | float) and y in _POWERS and call.dtype.is_floating_point:
        return _POWERS[y](call.promoted(x))
    return _function("pow", call, x, y)


@translates("rsqrt prims.rsqrt")
def rsqrt(call: Call, x: Value) -> Value:
    return 1 / call.promoted(x).map("sqrt")


@translates("reciprocal prims.reciprocal")
def reciprocal(call: Call, x: Value) -> Value:
    return 1 / call.promoted(x)


@translates("exp2 prims.exp2")
def exp2(call: Call, x: Value) -> Value:
    return _function("pow", call, 2, x)


@translates("expm1 prims.expm1")
def expm1(call: Call, x: Value) -> Value:
    # Unlike exp(x) - 1, this loses no digits near 0.
    x = call.promoted(x)
    return (x * 0.5).map("tanh") * (x.map("exp") + 1)


def _logarithm(base: int, call: Call, x: Value) -> Value:
    # By way of f64, so that a power of the base gives a whole number, which a floor may follow.
    if call.dtype == torch.float64:
        raise Unsupported("there is no wider type")
    return x.to(torch.float64).map("log") / math.log(base)


translates("log2")(partial(_logarithm, 2))
translates("log10")(partial(_logarithm, 10))


@translates("trunc prims.trunc")
def trunc(call: Call, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x
    x = x.wide()
    return (x < 0).select(x.map("ceil"), x.map("floor"))


@translates("sign sgn")
def sign(call: Call, x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype).wide() - (x < 0).to(x.dtype).wide()


@translates("isnan")
def isnan(call: Call, x: Value) -> Value:
    return ~x.equals(x) if not x.dtype.is_floating_point else x.wide().map("is_nan")


@translates("isinf")
def isinf(call: Call, x: Value) -> Value:
    floats = x.wide() if x.dtype.is_floating_point else x.to(torch.float32)
    return floats.map("abs").equals(math.inf)


@translates("where.self prims.where")
def where(call: Call, condition: Value, x: Operand, y: Operand) -> Value:
    chosen, otherwise = (call.builder.operand(it, call.dtype) for it in (x, y))
    return condition.to(torch.bool).select(chosen, otherwise)


@translates("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(call: Call, x: Value, mask: Value, value: Operand) -> Value:
    return where(call, mask, value, x)


@translates("clamp clamp.Tensor")
def clamp(call: Call, x: Value, min: Operand = None, max: Operand = None) -> Value:
    x = x if min is None else _arithmetic("max", "or", call, x, min)
    return x if max is None else _arithmetic("min", "and", call, x, max)


@translates("hardtanh")
def hardtanh(call: Call, x: Value, min_val: Any = -1, max_val: Any = 1) -> Value:
    return clamp(call, x, min_val, max_val)


@translates("relu")
def relu(call: Call, x: Value) -> Value:
    return clamp(call, x, 0)


@translates("leaky_relu")
def leaky_relu(call: Call, x: Value, negative_slope: Any = 0.01) -> Value:
    x = x.wide()
    return (x > 0).select(x, x * negative_slope)


@translates("hardsigmoid")
def hardsigmoid(call: Call, x: Value) -> Value:
    return clamp(call, x.wide() * (1 / 6) + 0.5, 0, 1)


@translates("hardswish")
def hardswish(call: Call, x: Value) -> Value:
    return x.wide() * hardsigmoid(call, x)


@translates("gelu")
def gelu(call: Call, x: Value, approximate: str = "none") -> Value:
    return _function("gelu_tanh" if approximate == "tanh" else "gelu", call, x)
