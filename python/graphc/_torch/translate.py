"""Translates one op: by the table, or else by way of torch's decomposition of it into others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from .builder import DTYPES, Builder, Value
from .ops import TRANSLATIONS, Call
from .sizes import Unsupported, hint, is_fixed, settled

_MOST_LITERAL_ELEMENTS = 4096
_DEEPEST_DECOMPOSITION = 12
_ROUNDED_RANGES = (torch.ops.aten.linspace, torch.ops.aten.logspace)


def check_tensor(tensor: Any) -> None:
    """Refuse what the IR has no type for."""
    if not isinstance(tensor, FakeTensor):
        raise Unsupported("it is no plain tensor")
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_neg())
    if not (is_dense and tensor.device.type == "cpu" and tensor.dtype in DTYPES):
        raise Unsupported("the tensor's layout, device or type")
    for size in tensor.shape:
        hint(size)


def literal(builder: Builder, tensor: Any) -> Value:
    """A real tensor that the traced code spells out, as a constant."""
    if type(tensor) is not torch.Tensor or tensor.numel() > _MOST_LITERAL_ELEMENTS:
        raise Unsupported("the tensor is no small literal")
    with unset_fake_temporarily():
        return builder.constant(tensor.flatten().tolist(), tensor.dtype, tuple(tensor.shape))


class Translator(TorchDispatchMode):
    """Knows the value of each fake tensor. As a mode, it translates the ops of a decomposition."""

    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self._builder, self._depth = builder, 0
        self._values: dict[int, tuple[Any, Value | None]] = {}

    def define(self, tensor: Any, value: Value | None) -> None:
        # The tensor is kept so that its id is not used again.
        self._values[id(tensor)] = (tensor, value)

    def translate(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> Any:
        """The value of each tensor of ``result``, which ``op`` gave for these fake arguments."""
        if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
            raise Unsupported("it is no pure op")
        results = result if isinstance(result, list | tuple) else [result]
        for tensor in results:
            check_tensor(tensor)
        values = self._results(op, args, kwargs, results)
        values = [
            value and value.to(tensor.dtype).reshape(tensor.shape)
            for value, tensor in zip(values, results, strict=True)
        ]
        return values if results is result else values[0]

    def _results(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Any]
    ) -> Sequence[Value | None]:
        if translation := TRANSLATIONS.get(str(op)):
            if all(any(is_fixed(size, 0) for size in tensor.shape) for tensor in results):
                return [self._builder.full(it.shape, 0, it.dtype) for it in results]
            call = Call(self._builder, args, results)
            try:
                values = translation(call, *self._operands(args), **self._operands(kwargs))
                return values if isinstance(values, list) else [values]
            except Unsupported:
                pass
        if op.overloadpacket in _ROUNDED_RANGES and not results[0].is_floating_point():
            raise Unsupported("its decomposition rounds in another way")
        parts = self._decomposed(op, args, kwargs)
        return list(self._operands(parts if isinstance(parts, list | tuple) else [parts]))

    def _operands(self, arguments: Any) -> Any:
        def operand(argument: Any) -> Any:
            if not isinstance(argument, torch.Tensor):
                return settled(argument)
            if id(argument) not in self._values:
                return literal(self._builder, argument)
            if value := self._values[id(argument)][1]:
                return value
            raise Unsupported("a result is read that is not computed")

        return map_aggregate(arguments, operand)

    def _decomposed(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        is_composite = op.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
        decomposition = op.decompose if is_composite else decomposition_table.get(op)
        # Random numbers must come from torch's generator, in eager mode's order.
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if decomposition is None or is_random or self._depth == _DEEPEST_DECOMPOSITION:
            raise Unsupported(str(op))
        self._depth += 1
        try:
            with detect_fake_mode(args), enable_python_dispatcher(), self:
                parts = decomposition(*args, **kwargs)
        except (RuntimeError, AssertionError, TypeError, ValueError, IndexError) as error:
            # Many decompositions cover only the usual arguments.
            raise Unsupported(str(op)) from error
        finally:
            self._depth -= 1
        if parts is NotImplemented:
            raise Unsupported(str(op))
        return parts

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op._schema.is_mutable:
            raise Unsupported(str(op))
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.define(result, self.translate(op, args, kwargs or {}, result))
        elif isinstance(result, list | tuple) and result and isinstance(result[0], torch.Tensor):
            values = self.translate(op, args, kwargs or {}, result)
            for tensor, value in zip(result, values, strict=True):
                self.define(tensor, value)
        elif torch.Tag.data_dependent_output in op.tags or result is None:
            raise Unsupported(str(op))
        return result
