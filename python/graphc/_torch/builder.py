"""Writes a graph in the IR's text form, and keeps the type of each value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from .sizes import (
    SYMBOLIC,
    Dimensions,
    Shape,
    Size,
    Unsupported,
    are_same,
    expression,
    hint,
    is_fixed,
    settled,
)

DType: TypeAlias = Any
Operand: TypeAlias = Any
"""A ``Value``, or a number that may be symbolic."""

DTYPES = {
    torch.bool: "bool",
    **{getattr(torch, f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    torch.bfloat16: "bf16",
}
HALVES = (torch.float16, torch.bfloat16)
_PREDICATES = ("equal", "less", "less_equal", "is_nan")


def widened(dtype: DType) -> DType:
    """The type that torch does the arithmetic of ``dtype`` in."""
    return torch.float32 if dtype in HALVES else dtype


def _element(number: Any, dtype: DType) -> str:
    if isinstance(number, complex):
        raise Unsupported("a complex number")
    if dtype == torch.bool:
        return "true" if number else "false"
    if dtype.is_floating_point:
        with np.errstate(over="ignore"):
            return str(np.float64(number) if dtype == torch.float64 else np.float32(number))
    limits = torch.iinfo(dtype)
    return str((int(number) - limits.min) % 2**limits.bits + limits.min)


class Builder:
    """The nodes of one graph, as lines of text."""

    def __init__(self, has_constant_weights: bool) -> None:
        self.has_constant_weights = has_constant_weights
        self.lines: list[str] = []
        self.dimensions = Dimensions()
        self.scalars: dict[Any, Value] = {}
        """The inputs that hold symbolic numbers which are no extents."""
        self._count = 0

    def new_value(self, dtype: DType, shape: Sequence[Size]) -> Value:
        """A name for an input or a node."""
        if dtype not in DTYPES:
            raise Unsupported(str(dtype))
        self._count += 1
        return Value(self, f"%v{self._count}", dtype, shape)

    def type_of(self, value: Value) -> str:
        return DTYPES[value.dtype] + self._attribute(value.shape)

    def node(
        self, op: str, operands: Sequence[Value], dtype: DType, shape: Shape, /, **attributes: Any
    ) -> Value:
        """Add a node whose result has this type."""
        items = [operand.name for operand in operands]
        items += [f"{name}={self._attribute(value)}" for name, value in attributes.items()]
        result = self.new_value(dtype, shape)
        self.lines.append(f"{result.name} = {op}({', '.join(items)})")
        return result

    def _attribute(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._attribute, value))}]"
        if isinstance(value, bool | float):
            return _element(value, torch.bool if isinstance(value, bool) else torch.float32)
        return value if isinstance(value, str) else self.dimensions.extent(value)

    def constant(self, elements: Sequence[Any], dtype: DType, shape: Shape) -> Value:
        result = self.new_value(dtype, shape)
        listed = ", ".join(_element(number, dtype) for number in elements)
        self.lines.append(f"{result.name} = constant {self.type_of(result)} [{listed}]")
        return result

    def operand(self, x: Operand, dtype: DType) -> Value:
        """A value or a number, as ``dtype``."""
        x = settled(x)
        if isinstance(x, Value):
            return x.to(dtype)
        if isinstance(x, torch.SymInt) and x.node.hint is not None:
            return self.node("extents", [], torch.int64, (1,), dims=[x]).reshape(()).to(dtype)
        if isinstance(x, SYMBOLIC):
            held = torch.float64 if isinstance(x, torch.SymFloat) else torch.int64
            return self.scalars.setdefault(expression(x), self.new_value(held, ())).to(dtype)
        if dtype in HALVES:
            return self.operand(x, torch.float32).to(dtype)
        return Value(self, f"{DTYPES[dtype]} {_element(x, dtype)}", dtype, ())

    def full(self, shape: Shape, x: Operand, dtype: DType) -> Value:
        return self.operand(x, dtype).expand(shape)

    def iota(self, length: Size, axis: int = 0, rank: int = 1) -> Value:
        """``0, 1, 2, ..`` along one of ``rank`` axes."""
        return self.node("iota", [], torch.int64, (length,), length=length).along(axis, rank)

    def map(self, function: str, *operands: Operand) -> Value:
        """An elementwise op that broadcasts as torch does. Numbers take the last value's type."""
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.operand(x, dtype) for x in operands]
        shape = broadcast_shape(values)
        values = [x.aligned(shape) if x.rank else x for x in values]
        return self.node(function, values, torch.bool if function in _PREDICATES else dtype, shape)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        first = parts[0]
        if len(parts) == 1:
            return first
        parts = [part.reshape(first.shape_with(axis, part.shape[axis])) for part in parts]
        shape = first.shape_with(axis, sum(part.shape[axis] for part in parts))
        return self.node("concat", parts, first.dtype, shape, axis=axis)


def broadcast_shape(values: Sequence[Value]) -> Shape:
    """What they broadcast to. torch has guards on which of their sizes are 1."""
    rank = max(x.rank for x in values)
    axes = zip(*((1,) * (rank - x.rank) + x.shape for x in values), strict=True)
    return tuple(max(sizes, key=lambda it: (hint(it) != 1, not is_fixed(it, 1))) for sizes in axes)


class Value:
    """An operand in the text, with its type. Its operators take values of that type, or numbers."""

    def __init__(self, builder: Builder, name: str, dtype: DType, shape: Sequence[Size]) -> None:
        self.builder, self.name, self.dtype = builder, name, dtype
        self.shape: Shape = tuple(map(settled, shape))
        self.rank = len(shape)
        self.codes: Value | None = None
        """The i8 value that this float equals, if it is a cast of one."""

    def apply(self, op: str, shape: Shape, /, *others: Value, **attributes: Any) -> Value:
        """An op on this value and ``others``, whose result has the same element type."""
        return self.builder.node(op, [self, *others], self.dtype, shape, **attributes)

    def map(self, function: str, *others: Operand) -> Value:
        return self.builder.map(function, self, *others)

    def to(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        source = self.codes if self.codes and dtype.is_floating_point else self
        cast = self.builder.node("cast", [source], dtype, self.shape, to=DTYPES.get(dtype, ""))
        cast.codes = source if source.dtype == torch.int8 and dtype.is_floating_point else None
        return cast

    def wide(self) -> Value:
        """As f32 if it is a 16-bit float."""
        return self.to(widened(self.dtype))

    def axis(self, dim: int) -> int:
        """One of torch's ``dim`` arguments, which may count from the end."""
        return int(dim) % max(self.rank, 1)

    def shape_with(self, axis: int, *sizes: Size) -> Shape:
        """The shape, with ``sizes`` in place of one axis."""
        return (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def reshape(self, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        return self if are_same(shape, self.shape) else self.apply("reshape", shape, shape=shape)

    def merged(self, start: int = 0, stop: int | None = None) -> Value:
        """With the axes from ``start`` up to ``stop`` made one."""
        after = () if stop is None else self.shape[stop:]
        return self.reshape((*self.shape[:start], math.prod(self.shape[start:stop]), *after))

    def along(self, axis: int, rank: int) -> Value:
        """With axes of size 1 before and after its own, so that those start at ``axis``."""
        return self.reshape((1,) * axis + self.shape + (1,) * (rank - axis - self.rank))

    def aligned(self, shape: Shape) -> Value:
        """With each extent 1, or spelled as in ``shape``, to which it broadcasts."""
        pairs = zip((1,) * (len(shape) - self.rank) + self.shape, shape, strict=True)
        return self.reshape(
            [1 if is_fixed(own, 1) or hint(own) != hint(size) else size for own, size in pairs]
        )

    def expand(self, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        x = self.aligned(shape) if self.rank else self
        return x if are_same(shape, x.shape) else x.apply("broadcast", shape, shape=shape)

    def permute(self, axes: Sequence[int]) -> Value:
        if list(axes) == list(range(self.rank)):
            return self
        return self.apply("transpose", tuple(self.shape[axis] for axis in axes), axes=list(axes))

    def moved(self, axis: int, to: int) -> Value:
        """With one axis in another place."""
        others = [own for own in range(self.rank) if own != self.axis(axis)]
        others.insert(self.axis(to), self.axis(axis))
        return self.permute(others)

    def slice(self, axis: int, start: Size, count: Size, step: int = 1) -> Value:
        if step == 1 and is_fixed(start, 0) and are_same([count], [self.shape[axis]]):
            return self
        shape, axes = self.shape_with(axis, count), range(self.rank)
        starts = [start if own == axis else 0 for own in axes]
        steps = [step if own == axis else 1 for own in axes]
        return self.apply("slice", shape, starts=starts, counts=shape, steps=steps)

    def pad(self, before: Sequence[Size], after: Sequence[Size], fill: Operand = 0) -> Value:
        shape = tuple(map(sum, zip(before, self.shape, after, strict=True)))
        filler = self.builder.operand(fill, self.dtype)
        return self.apply("pad", shape, filler, before=list(before), after=list(after))

    def gather(self, axis: int, indices: Value) -> Value:
        """A negative index counts from the end, and one out of range fails the run."""
        shape = self.shape_with(axis, *indices.shape)
        return self.apply("gather", shape, indices.to(torch.int64), axis=axis)

    def reduce(self, reduction: str, axes: Sequence[int]) -> Value:
        """The axes keep an extent of 1."""
        if not axes:
            return self
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        dtype = torch.int64 if reduction.startswith("arg") else self.dtype
        return self.builder.node(f"reduce_{reduction}", [self], dtype, shape, axes=sorted(axes))

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        return self.map("select", chosen, otherwise)

    def equals(self, other: Operand) -> Value:
        return self.map("equal", other)

    def __neg__(self) -> Value:
        return self.map("neg")

    def __invert__(self) -> Value:
        return self.map("not")

    def __add__(self, other: Operand) -> Value:
        return self.map("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.map("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self.map("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.map("div", other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.map("div", other, self)

    def __and__(self, other: Operand) -> Value:
        return self.map("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.map("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.map("xor", other)

    def __lt__(self, other: Operand) -> Value:
        return self.map("less", other)

    def __le__(self, other: Operand) -> Value:
        return self.map("less_equal", other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.map("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.map("less_equal", other, self)
