"""A graph while a family draws it.

A family is replayed for each run of a session. Its choices and weights come out the same each time,
while its symbolic dimensions and its data differ. So each choice is one draw, whatever its range.
"""

from __future__ import annotations

import random
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, TypeVar

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from .dtypes import ALL, BF16, F16, F32, FLOATS, I64, Array, DType, random_array
from .tolerance import EXACT, Error, error_of

T = TypeVar("T")


class Oracle(Enum):
    RUNTIME = "ONNX Runtime"
    REFERENCE = "the reference evaluator"


@dataclass(frozen=True)
class Tensor:
    """A value in the graph. Where onnx can't infer them, its type and shape are `None`."""

    name: str
    inferred_dtype: DType | None
    inferred_shape: tuple[int, ...] | None
    is_exact: bool = True
    """Whether all engines agree on every bit, so that it is safe to compare or to round."""

    @property
    def dtype(self) -> DType:
        assert self.inferred_dtype is not None, f"{self.name} has no known type"
        return self.inferred_dtype

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.inferred_shape is not None, f"{self.name} has no known shape"
        return self.inferred_shape

    @property
    def rank(self) -> int:
        return len(self.shape)


@cache
def schema_of(operator: str, opset: int) -> onnx.defs.OpSchema | None:
    """The definition of a standard operator in an opset, if it has one there."""
    with suppress(onnx.defs.SchemaError):
        return onnx.defs.get_schema(operator, opset)
    return None


@cache
def dtypes_of(operator: str, opset: int, position: int = 0) -> tuple[DType, ...]:
    """The types that an input may have, of those that graphc has."""
    schema = schema_of(operator, opset)
    if schema is None or schema.deprecated:
        return ()
    names = (onnx.TensorProto.DataType.Name(code_of(dtype)).lower() for dtype in ALL)
    allowed = schema.inputs[position].types
    return tuple(t for t, name in zip(ALL, names, strict=True) if f"tensor({name})" in allowed)


def code_of(dtype: DType) -> int:
    """ONNX's number for a type."""
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class Draft:
    """The nodes and tensors of one run, and the source of every random choice."""

    def __init__(self, seed: str, run: int, opsets: Sequence[int], large_share: float) -> None:
        self._seed, self._run = zlib.crc32(seed.encode()), run
        self._choices, self._extents = random.Random(seed), random.Random(f"{seed} {run}")
        self.opset = self.pick(*opsets)
        self.is_large = self.chance(large_share)
        """Whether sizes are those of real models."""
        self.magnitude = self.pick(1.0, 1.0, 1.0, 4.0, 0.05, 300.0)
        """A scale for data, for families whose results stay well conditioned at any."""
        self.nodes: list[onnx.NodeProto] = []
        self.errors: list[Error] = []
        self.results: list[Tensor] = []
        self.arrays: dict[str, Array] = {}
        self.fed: set[str] = set()
        self.parameters: set[str] = set()
        self.distrusted: set[Oracle] = set()
        self.is_closed = False
        """Whether the graph must stay as drawn, with no further steps or outputs."""
        self.is_invalid = False
        """Whether graphc must refuse this run."""

    # Choices

    def integer(self, low: int, high: int) -> int:
        """From `low` to `high`, both included."""
        return low + int(self._choices.random() * (high - low + 1))

    def integers(self, count: int, low: int, high: int) -> list[int]:
        return [self.integer(low, high) for _ in range(count)]

    def real(self, low: float, high: float) -> float:
        return float(np.float32(self._choices.uniform(low, high)))

    def chance(self, share: float = 0.5) -> bool:
        return self._choices.random() < share

    def pick(self, *options: T) -> T:
        return options[self.integer(0, len(options) - 1)]

    def maybe(self, value: T, share: float = 0.5) -> T | None:
        return value if self.chance(share) else None

    def flag(self) -> int | None:
        """An attribute that is on, off or omitted."""
        return self.pick(None, 0, 1, 1)

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return sorted(items, key=lambda _: self._choices.random())

    def signed(self, axis: int, rank: int) -> int:
        """The axis, counted from either end where the opset allows it."""
        return axis - rank if self.chance() and self.opset >= 11 else axis

    def axis(self, rank: int) -> int:
        return self.signed(self.integer(0, rank - 1), rank)

    def axes(self, rank: int) -> list[int]:
        """At least one axis, in any order."""
        chosen = self.shuffled(range(rank))[: self.integer(1, rank)]
        return [self.signed(axis, rank) for axis in chosen]

    def dtype(self, operator: str, position: int = 0, among: Sequence[DType] = ALL) -> DType:
        """A type for an input of a standard operator, with f32 the likeliest."""
        allowed = [t for t in dtypes_of(operator, self.opset, position) if t in among]
        return self.pick(*allowed, *[F32] * (1 + len(allowed) // 3) * (F32 in allowed))

    def float_type(self, operator: str) -> DType:
        """A float type. Large cases keep to ONNX Runtime's, as the reference is too slow."""
        return self.dtype(operator, among=(F16, F32) if self.is_large else FLOATS)

    # Sizes

    def size(self, small: int = 6, large: int = 0) -> int:
        """An extent that is the same in every run: up to `small`, or in a large case `large`."""
        return self._size(self._choices, small, large)

    def extent(self, small: int = 6, large: int = 0) -> int:
        """As `size`, but it may change from run to run. No attribute should depend on it."""
        fixed, open_ = self.size(small, large), self._size(self._extents, small, large)
        return open_ if self.chance(0.7) else fixed

    def _size(self, source: random.Random, small: int, large: int) -> int:
        share, style = source.random(), source.random()
        if not (self.is_large and large):
            return 1 + int(share * small)
        size = max(1, int(large * 4**-share))
        # Real models have round sizes, and kernels have their edges next to those.
        return size if style < 0.2 or size < 32 else size // 32 * 32 + (style > 0.9)

    def shape(self, least_rank: int = 0, most_rank: int = 4, *, empty: bool = False) -> list[int]:
        """Extents for a tensor of any rank. With `empty`, one is 0 now and then."""
        rank = self.integer(least_rank, most_rank)
        side = round(400_000 ** (1 / max(rank, 1)))
        shape = [self.extent(self.pick(3, 5, 5, 40 if rank < 4 else 9), side) for _ in range(rank)]
        if empty and rank and self.chance(0.04):
            shape[self.integer(0, rank - 1)] = 0
        return shape

    def broadcastable(self, shape: Sequence[int]) -> list[int]:
        """A shape that broadcasts to `shape`."""
        if self.chance(0.4):
            return list(shape)
        return [self.pick(n, n, 1) for n in shape[self.integer(0, len(shape)) :]]

    # Tensors

    def rng(self, is_fed: bool = True) -> np.random.Generator:
        """A source for the next tensor's elements."""
        return np.random.default_rng([self._seed, len(self.arrays), self._run * is_fed])

    def data(
        self,
        dtype: DType,
        shape: Sequence[int],
        scale: float = 1.0,
        within: tuple[float, float] | None = None,
        *,
        extremes: bool = False,
        fed: float = 1.0,
    ) -> Tensor:
        """A random tensor: an input with the chance `fed`, and otherwise an initializer."""
        is_fed = self.chance(fed)
        rng, dims = self.rng(is_fed), tuple(shape)
        array = random_array(rng, dtype, dims, scale=scale, within=within, extremes=extremes)
        return self._source(array, is_fed)

    def weight(
        self,
        dtype: DType,
        shape: Sequence[int],
        scale: float = 1.0,
        within: tuple[float, float] | None = None,
    ) -> Tensor:
        """A random tensor that is mostly an initializer."""
        return self.data(dtype, shape, scale, within, fed=0.15)

    def stored(
        self,
        dtype: DType,
        shape: Sequence[int],
        scale: float = 1.0,
        within: tuple[float, float] | None = None,
    ) -> Tensor:
        """A float initializer. One of f32 is often kept in 16 bits, and cast by the graph."""
        narrow = self.pick(dtype, F16, BF16) if dtype == F32 and self.opset >= 13 else dtype
        weight = self.data(narrow, shape, scale, within, fed=0)
        return weight if narrow == dtype else self.op("Cast", weight, to=code_of(dtype))

    def constant(self, values: ArrayLike, dtype: DType = I64, fed: float = 0.1) -> Tensor:
        """These very values. They become an input if they differ from run to run."""
        tensor = self._source(np.asarray(values).astype(dtype), self.chance(fed))
        self.parameters.add(tensor.name)
        return tensor

    def _source(self, array: Array, is_fed: bool) -> Tensor:
        name = f"x{len(self.arrays)}"
        self.arrays[name] = array
        if is_fed:
            self.fed.add(name)
        return Tensor(name, array.dtype, array.shape)

    # Nodes

    def has(self, operator: str, attribute: str) -> bool:
        schema = schema_of(operator, self.opset)
        return schema is not None and attribute in schema.attributes

    def distrust(self, oracle: Oracle, when: object = True) -> None:
        """Leaves an oracle out of this case, for a reason that docs/onnx.md lists."""
        if when:
            self.distrusted.add(oracle)

    def latest(self) -> Tensor:
        """The first result of the last node."""
        return self.results[-len(self.nodes[-1].output)]

    def op(self, operator: str, *inputs: Tensor | None, **named: Any) -> Tensor:
        """A node with one output."""
        return self.node(operator, *inputs, **named)[0]

    def node(
        self,
        operator: str,
        *inputs: Tensor | None,
        outputs: int = 1,
        error: Error | None = None,
        **named: Any,
    ) -> list[Tensor]:
        """Adds a node, named as in docs/operators.md. Results that nothing reads are outputs.

        `named` holds attributes, of which `None` and those that the opset lacks are left out. A
        list of integers becomes an input in the opsets that made it one.
        """
        domain, _, name = operator.rpartition(".")
        schema = None if domain else schema_of(name, self.opset)
        operands, attributes = list(inputs), {k: v for k, v in named.items() if v is not None}
        if schema is None:
            self.distrust(Oracle.REFERENCE)
        else:
            for position, formal in enumerate(schema.inputs):
                if formal.name in attributes:
                    operands += [None] * (position + 1 - len(operands))
                    operands[position] = self.constant(attributes.pop(formal.name))
            attributes = {k: v for k, v in attributes.items() if k in schema.attributes}
        while operands and operands[-1] is None:
            operands.pop()
        names = [f"y{len(self.results) + index}" for index in range(outputs)]
        reads = [x.name if x else "" for x in operands]
        node = helper.make_node(name, reads, names, domain=domain or None, **attributes)
        given, error = [x for x in operands if x], error or error_of(name)
        types = self._infer(schema, node, given) if schema else {}
        results = []
        for result in names:
            dtype, shape = types.get(result, (None, None))
            is_integer = dtype is not None and dtype not in FLOATS and not error.steps
            is_exact = all(x.is_exact for x in given) and (error == EXACT or is_integer)
            results.append(Tensor(result, dtype, shape, is_exact))
        self.nodes.append(node)
        self.errors.append(error)
        self.results += results
        return results

    def _infer(
        self, schema: onnx.defs.OpSchema, node: onnx.NodeProto, given: list[Tensor]
    ) -> dict[str, tuple[DType, tuple[int, ...] | None]]:
        if any(x.inferred_dtype is None for x in given):
            return {}
        types = {
            x.name: helper.make_tensor_type_proto(code_of(x.dtype), x.inferred_shape) for x in given
        }
        lists = (x.name for x in given if x.name in self.parameters and x.rank < 2)
        known = {name: numpy_helper.from_array(self.arrays[name]) for name in lists}
        try:
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, known)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return {}
        found = {}
        for name, proto in inferred.items():
            if (tensor := proto.tensor_type).elem_type:
                dims = tensor.shape.dim
                is_known = tensor.HasField("shape") and all(d.HasField("dim_value") for d in dims)
                shape = tuple(d.dim_value for d in dims) if is_known else None
                found[name] = (helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)
        return found
