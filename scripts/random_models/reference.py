"""onnx's reference evaluator, run in f64, and the error that each of its results allows.

How far rounding can move an output depends on the whole graph and on the data. So the graph is run
again a few times with each node's own error injected, and the spread of the outputs is measured.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx.reference import ReferenceEvaluator

from .case import Case
from .draft import Draft
from .dtypes import F32, F64, FLOATS, Array
from .tolerance import Error, roundoff

TRIALS = 24
MARGIN = 2
"""Injected errors have random signs and partly cancel, where real ones need not."""


class Reference:
    def __init__(self, case: Case, g: Draft) -> None:
        self._draft, self._outputs = g, [output.name for output in case.model.graph.output]
        self._nodes = ReferenceEvaluator(case.model).rt_nodes_
        self._dtypes = {y.name: y.inferred_dtype for y in g.results}
        self.outputs = self._evaluate(None)

    def spreads(self) -> Iterator[list[Array]]:
        """How far each element of each output has moved so far, after each trial.

        It is NaN where rounding decides whether the element is finite.
        """
        spreads = [np.zeros(y.shape) for y in self.outputs]
        yield spreads
        for trial in range(TRIALS if any(error.roundings for error in self._draft.errors) else 0):
            noisy = self._evaluate(np.random.default_rng(trial))
            for index, (exact, moved) in enumerate(zip(self.outputs, noisy, strict=True)):
                exact, moved = exact.astype(F64), moved.astype(F64)
                is_same = (exact == moved) | (np.isnan(exact) & np.isnan(moved))
                distance = np.where(is_same, 0.0, np.abs(exact - moved))
                distance[np.isinf(distance)] = np.nan
                spreads[index] = np.maximum(spreads[index], distance)
            yield [np.asarray(MARGIN * spread) for spread in spreads]

    def _evaluate(self, noise: np.random.Generator | None) -> list[Array]:
        g = self._draft
        values: dict[str, Array | None] = {"": None, **g.arrays}
        is_widened: set[str] = set()
        for node, error in zip(self._nodes, g.errors, strict=True):
            inputs = [values[name] for name in node.input]
            widens = error.roundings > 0 or not is_widened.isdisjoint(node.input)
            if widens and not node.need_context():
                inputs = [self._operand(name, values[name], error, noise) for name in node.input]
                is_widened.update(node.output)
            context = {"context": values} if node.need_context() else {}
            for name, y in zip(node.output, node.run(*inputs, **context), strict=False):
                values[name] = self._result(name, y, error, noise)
        return [np.asarray(values[name]) for name in self._outputs]

    def _operand(
        self, name: str, x: Array | None, error: Error, noise: np.random.Generator | None
    ) -> Array | None:
        if not isinstance(x, np.ndarray) or x.dtype not in FLOATS:
            return x
        wide = x.astype(F64)
        if noise is None or name in self._draft.parameters:
            return wide
        if name in self._dtypes:
            # The standard leaves open the sign of a computed zero.
            wide = np.where(wide == 0, noise.choice([-0.0, 0.0], x.shape), wide)
        if error.floor != "peak":
            return wide
        # Where terms cancel, a sum is only as good as the exact sum of slightly different terms.
        stated = self._dtypes.get(name, x.dtype)
        is_double = stated is not None and stated == F64 and not error.is_single
        size = 4 * roundoff(F64 if is_double else F32)
        # Where a term or its square overflows, the order of the terms decides what is finite.
        is_huge = np.abs(wide) > np.sqrt(np.finfo(F64 if is_double else F32).max)
        moved = wide * (1 + size * noise.uniform(-1, 1, x.shape))
        return np.where(is_huge & np.isfinite(wide), np.nan, moved)

    def _result(
        self, name: str, y: Array, error: Error, noise: np.random.Generator | None
    ) -> Array:
        dtype = self._dtypes[name]
        if not isinstance(y, np.ndarray):
            return y
        if y.dtype not in FLOATS:
            # NumPy widens the sums of integers, which wrap in ONNX.
            return y if dtype is None else y.astype(dtype)
        if not error.roundings:
            return y
        dtype, y = y.dtype if dtype is None else dtype, y.astype(F64)
        if noise is not None:
            stays = (y == 0) & (error.floor == "none")
            y = y + np.where(stays, 0.0, error.bound(y, dtype)) * noise.choice([-1.0, 1.0], y.shape)
        # 16-bit floats have the range of f32 between nodes.
        narrow = y.astype(F64 if dtype == F64 else F32)
        return np.where(np.isinf(narrow), narrow, y)
