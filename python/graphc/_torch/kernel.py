"""Runs a compiled region on torch's tensors."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import torch

from .. import _native
from .._options import stops
from .freezing import Frozen
from .region import Port, Text
from .sizes import evaluator, expression, free_symbols

_log = logging.getLogger("graphc")


class Sessions:
    """One graph's session for each number of threads that torch is set to."""

    def __init__(self, program: _native.Program) -> None:
        self._program = program
        self._runners: dict[int, _native.Runner] = {}

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        threads = torch.get_num_threads()
        if threads not in self._runners:
            self._runners[threads] = self._program.open(threads)
            if _log.isEnabledFor(logging.INFO):
                _log.info("%s", self._runners[threads].explain(inputs))
        self._runners[threads].run(stops(None), inputs, outputs)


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
        _log.debug("%s", text.source)
        self._sessions = Sessions(host.load(text.source, {}))
        self._input_count = len(text.inputs)
        self._scalar_types = [value.dtype for value in text.scalars.values()]
        self._output_types = [port.value.dtype for port in text.outputs]

        frozen = {at: port for at, port in enumerate(text.inputs) if port.node in weights}
        self._frozen = Frozen(host, text.source, frozen, Sessions) if frozen else None
        self._unfrozen = [at for at in range(len(text.inputs)) if at not in frozen]
        self._input_views, self._output_views = (
            [(at, port.layout) for at, port in enumerate(ports) if not port.layout.is_plain()]
            for ports in ([text.inputs[at] for at in self._unfrozen], text.outputs)
        )

        outputs = [
            [list(map(expression, it)) for it in (port.node.meta["val"].shape, _strides(port))]
            for port in text.outputs
        ]
        numbers = (number for output in outputs for part in output for number in part)
        self.symbols = free_symbols([*text.sizes, *text.scalars, *numbers])
        self._evaluate = evaluator(self.symbols, [text.sizes, list(text.scalars), outputs])

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        sizes, scalars, layouts = self._evaluate(*arguments[self._input_count :])
        sessions = self._frozen.compiled_for(arguments) if self._frozen else self._sessions
        inputs = [arguments[at] for at in self._unfrozen]
        for at, layout in self._input_views:
            inputs[at] = layout.stored(inputs[at])
        inputs += [torch.empty(0, size, dtype=torch.uint8, device="cpu") for size in sizes]
        for scalar, dtype in zip(scalars, self._scalar_types, strict=True):
            inputs.append(torch.scalar_tensor(scalar, dtype=dtype, device="cpu"))

        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            for (shape, strides), dtype in zip(layouts, self._output_types, strict=True)
        ]
        targets = outputs.copy()
        for at, layout in self._output_views:
            targets[at] = layout.stored(targets[at])
        sessions.run(inputs, targets)
        return outputs
