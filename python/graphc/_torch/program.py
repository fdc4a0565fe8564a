"""A region as graphc has loaded it, with some of its inputs perhaps frozen."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .. import _native
from .._options import stops
from .layout import Layout
from .region import Port, Text

LOG = logging.getLogger("graphc")


def _views(ports: Iterable[Port]) -> list[tuple[int, Layout]]:
    return [(at, port.layout) for at, port in enumerate(ports) if not port.layout.is_plain()]


class Program:
    """It opens a session for each number of threads that torch is set to."""

    def __init__(
        self, text: Text, host: _native.Host, frozen: Mapping[int, _native.Weight]
    ) -> None:
        named = {text.inputs[at].value.name[1:]: weight for at, weight in frozen.items()}
        self._model = host.load(text.source, named)
        self._runners: dict[int, _native.Runner] = {}
        self._places = [at for at in range(len(text.inputs)) if at not in frozen]
        self._input_views = _views(text.inputs[at] for at in self._places)
        self._output_views = _views(text.outputs)

    def run(self, arguments: Sequence[Any], numbers: list[Any], outputs: Sequence[Any]) -> None:
        """``arguments`` start with all of the region's inputs, and ``numbers`` follow those."""
        inputs, targets = [arguments[at] for at in self._places] + numbers, list(outputs)
        for tensors, views in (inputs, self._input_views), (targets, self._output_views):
            for at, layout in views:
                tensors[at] = layout.stored(tensors[at])
        threads = torch.get_num_threads()
        if threads not in self._runners:
            self._runners[threads] = self._model.open(threads)
            if LOG.isEnabledFor(logging.INFO):
                LOG.info("%s", self._runners[threads].explain(inputs))
        self._runners[threads].run(stops(None), inputs, targets)
