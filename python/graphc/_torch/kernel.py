"""A compiled region, as a function of torch's tensors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import torch

from .. import _native
from .freezing import Freezer
from .program import LOG, Program
from .region import Port, Text
from .sizes import evaluator, expression, free_symbols


def _strides(port: Port) -> list[Any]:
    """Eager mode's, unless they leave gaps."""
    tensor, order = port.node.meta["val"], port.layout.order
    if port.layout.is_dense(tensor):
        return list(tensor.stride())
    steps = list(accumulate(reversed(port.value.shape), mul, initial=1))
    return [steps[len(order) - 1 - order.index(axis)] for axis in range(len(order))]


class Kernel:
    """Takes the region's inputs and then the values of ``symbols``, and gives its outputs."""

    def __init__(self, text: Text, host: _native.Host, weights: Collection[Any]) -> None:
        """The inputs whose nodes are among ``weights`` are frozen."""
        LOG.debug("%s", text.source)
        self._program = Program(text, host, {})
        frozen = [at for at, port in enumerate(text.inputs) if port.node in weights]
        self._freezer = Freezer(text, host, frozen) if frozen else None
        self._input_count = len(text.inputs)
        self._scalar_types = [value.dtype for value in text.scalars.values()]
        self._output_types = [port.value.dtype for port in text.outputs]

        outputs = [
            [list(map(expression, it)) for it in (port.node.meta["val"].shape, _strides(port))]
            for port in text.outputs
        ]
        numbers = (number for output in outputs for part in output for number in part)
        self.symbols = free_symbols([*text.sizes, *text.scalars, *numbers])
        self._evaluate = evaluator(self.symbols, [text.sizes, list(text.scalars), outputs])

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        sizes, scalars, layouts = self._evaluate(*arguments[self._input_count :])
        numbers = [torch.empty(0, size, dtype=torch.uint8, device="cpu") for size in sizes]
        for scalar, dtype in zip(scalars, self._scalar_types, strict=True):
            numbers.append(torch.scalar_tensor(scalar, dtype=dtype, device="cpu"))
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            for (shape, strides), dtype in zip(layouts, self._output_types, strict=True)
        ]
        program = self._freezer.program_for(arguments) if self._freezer else self._program
        program.run(arguments, numbers, outputs)
        return outputs
