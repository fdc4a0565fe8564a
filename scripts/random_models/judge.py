"""The verdict on one case.

graphc passes if it agrees with ONNX Runtime. Otherwise the slower reference evaluator decides,
unless the family distrusts it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

import graphc

from .case import Case
from .draft import Draft, Oracle
from .dtypes import F64, FLOATS, Array
from .engines import Outcome, Settings, run_graphc, run_runtime
from .reference import Reference
from .tolerance import difference, roundoff


class Verdict(IntEnum):
    PASSED = 0
    OVERRULED = 1
    """graphc agrees with the reference, and ONNX Runtime does not."""
    UNJUDGED = 2
    """No oracle runs the case."""
    DISPUTED = 3
    """graphc agrees with ONNX Runtime, but the reference does not, and is not distrusted."""
    REFUSED = 4
    WRONG = 5
    CRASHED = 6

    @property
    def is_finding(self) -> bool:
        return self >= Verdict.DISPUTED


@dataclass(frozen=True, order=True)
class Ruling:
    verdict: Verdict
    reason: str = ""


Announce = Callable[[Oracle | None], None]
"""Says which oracle is about to run, or that graphc is, so that a crash can be attributed."""


def judge(case: Case, settings: Settings, without: set[Oracle], announce: Announce) -> Ruling:
    """The worst ruling on any run in any process."""
    without = without | case.distrusted
    announce(None)
    try:
        processes = run_graphc(case, settings)
    except ChildProcessError as error:
        return Ruling(Verdict.CRASHED, str(error))
    announce(Oracle.RUNTIME)
    left_out: list[Outcome] = [LookupError("left out")] * len(case.drafts)
    expected = left_out if Oracle.RUNTIME in without else run_runtime(case)
    announce(Oracle.REFERENCE)
    has_reference = Oracle.REFERENCE not in without
    worst = Ruling(Verdict.PASSED)
    for outcomes in processes:
        for run, (g, got, want) in enumerate(zip(case.drafts, outcomes, expected, strict=True)):
            ruling = _judge_run(case, g, got, want, has_reference, settings.asks_both)
            if ruling.verdict > worst.verdict:
                where = f"run {run}" + (" after a fork" if case.broods else "")
                worst = Ruling(ruling.verdict, f"{where}: {ruling.reason}")
    return worst


def _judge_run(
    case: Case, g: Draft, got: Outcome, want: Outcome, has_reference: bool, asks_both: bool
) -> Ruling:
    is_clean = isinstance(got, graphc.Error) and type(got) is not graphc.Error
    if isinstance(got, Exception) and not is_clean:
        return Ruling(Verdict.CRASHED, _brief(got))
    if g.is_invalid:
        return Ruling(Verdict.PASSED) if is_clean else Ruling(Verdict.WRONG, "an error is due")
    if not isinstance(want, Exception) and isinstance(got, Exception):
        return Ruling(Verdict.REFUSED, _brief(got))

    from_runtime = None
    if not isinstance(want, Exception) and not isinstance(got, Exception):
        dtypes, wanted_dtypes = ([str(y.dtype) for y in side] for side in (got, want))
        if dtypes != wanted_dtypes:
            return Ruling(Verdict.WRONG, f"the types are {dtypes}, not {wanted_dtypes}")
        from_runtime = _first_difference(got, want, _direct_bounds(case, g, want))
        if from_runtime is None and not (asks_both and not g.is_large):
            return Ruling(Verdict.PASSED)
    try:
        if not has_reference:
            raise LookupError("left out")
        reference = Reference(case, g)
        if isinstance(got, Exception):
            return Ruling(Verdict.REFUSED, _brief(got))
        from_reference = _against(reference, case, g, got)
    except Exception as error:
        if isinstance(want, Exception):
            return Ruling(Verdict.UNJUDGED, f"{_brief(want)}; the reference: {_brief(error)}")
        if from_runtime is None:
            return Ruling(Verdict.PASSED)
        return Ruling(Verdict.WRONG, f"by ONNX Runtime alone, {from_runtime}")

    if isinstance(want, Exception):
        if from_reference is None:
            return Ruling(Verdict.PASSED)
        return Ruling(Verdict.WRONG, f"by the reference alone, {from_reference}")
    # Once a chain has met an infinity, the oracles differ in which results are NaN.
    outputs = [*want, *reference.outputs]
    if from_runtime is None and any(np.isnan(y.astype(F64)).any() for y in outputs):
        return Ruling(Verdict.PASSED)
    if from_reference is not None:
        return Ruling(Verdict.WRONG if from_runtime else Verdict.DISPUTED, from_reference)
    if from_runtime and (dissent := _against(reference, case, g, want)):
        return Ruling(Verdict.OVERRULED, dissent)
    return Ruling(Verdict.PASSED)


def _against(reference: Reference, case: Case, g: Draft, got: list[Array]) -> str | None:
    stated = {y.name: y.inferred_dtype for y in g.results}
    for port, y in zip(case.model.graph.output, got, strict=True):
        if (dtype := stated[port.name]) is not None and y.dtype != dtype:
            return f"{port.name} is {y.dtype}, not {dtype}"
    exact = reference.outputs
    if any(y.shape != want.shape for y, want in zip(got, exact, strict=True)):
        return _first_difference(got, exact, [np.zeros(y.shape) for y in exact])
    own, why = _direct_bounds(case, g, exact, got), None
    for spreads in reference.spreads():
        why = _first_difference(got, exact, [a + b for a, b in zip(own, spreads, strict=True)])
        if why is None:
            break
    return why


def _direct_bounds(
    case: Case, g: Draft, want: list[Array], typed: list[Array] | None = None
) -> list[Array]:
    """The errors of an output's ancestors, added up as if no node amplified them.

    Against the exact result they count once, and against another engine's twice.
    """
    bounds = []
    for port, y, like in zip(case.model.graph.output, want, typed or want, strict=True):
        needed, wide, bound = {port.name}, y.astype(F64), np.zeros(y.shape)
        for node, error in zip(reversed(g.nodes), reversed(g.errors), strict=True):
            if needed.intersection(node.output):
                needed.update(node.input)
                bound += error.bound(wide, like.dtype)
                if typed is None and error.floor == "peak" and like.dtype.itemsize == 2:
                    # ONNX Runtime's own kernels for 16-bit floats round their intermediates.
                    peak = np.abs(wide[np.isfinite(wide)]).max(initial=0.0)
                    bound += roundoff(like.dtype) * peak if like.dtype in FLOATS else 0.0
        bounds.append(bound if typed or like.dtype not in FLOATS else np.asarray(2 * bound))
    return bounds


def _first_difference(got: list[Array], want: list[Array], bounds: list[Array]) -> str | None:
    for index, triple in enumerate(zip(got, want, bounds, strict=True)):
        if why := difference(*triple):
            return f"output {index}: {why}"
    return None


def _brief(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
