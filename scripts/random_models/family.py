"""The table of families: functions that each draw random uses of an operator or a pattern."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .draft import Draft, Oracle, Tensor, dtypes_of, schema_of
from .dtypes import ALL, FLOATS, DType

OLDEST_OPSET, NEWEST_OPSET = 7, 29
RUNTIME_OPSET = 28
"""The newest that ONNX Runtime loads."""

Draw = Callable[[Draft, str], object]
Apply = Callable[[Draft, str, Tensor], object]


@dataclass(frozen=True)
class Family:
    name: str
    draw: Draw
    opsets: Sequence[int]
    share: int
    """Its cases in each round of a batch."""
    large_share: float


@dataclass(frozen=True)
class Step:
    """An operator that can follow another."""

    operator: str
    apply: Apply
    least_rank: int
    among: Sequence[DType]
    trusted_since: int
    """The first opset in which the reference evaluator is right about it."""
    jumps: bool
    """Whether the last bit of its input can change its result by much."""

    def fits(self, g: Draft, x: Tensor) -> bool:
        is_typed = x.dtype in self.among and x.dtype in dtypes_of(self.operator, g.opset)
        can_be_judged = g.opset >= self.trusted_since and (x.is_exact or not self.jumps)
        return is_typed and x.rank >= self.least_rank and can_be_judged


FAMILIES: dict[str, Family] = {}
STEPS: list[Step] = []


def opsets_of(operator: str, since: int) -> list[int]:
    """Each opset that changed the operator, and as often the newest that both oracles run it in."""
    schemas = {n: schema_of(operator, n) for n in range(since, NEWEST_OPSET + 1)}
    valid = {n: schema for n, schema in schemas.items() if schema and not schema.deprecated}
    if not valid:
        return [n for n in (since, 21, 23) if n >= since]
    changes = sorted({max(schema.since_version, since) for schema in valid.values()})
    usual = max((n for n in valid if n <= RUNTIME_OPSET), default=max(valid))
    return changes + [usual] * len(changes)


def family(
    names: str, *, since: int = OLDEST_OPSET, share: int = 1, large: float = 0.02
) -> Callable[[Draw], Draw]:
    """Registers a function for each of `names`: operators as in docs/operators.md, or patterns.

    It is called with a draft and the name. `large` is the share of cases with real models' sizes.
    """

    def register(draw: Draw) -> Draw:
        for name in names.split():
            assert name not in FAMILIES, f"{name} has two families"
            FAMILIES[name] = Family(name, draw, opsets_of(name, since), share, large)
        return draw

    return register


def step(
    names: str,
    *,
    least_rank: int = 0,
    among: Sequence[DType] = ALL,
    trusted_since: int = OLDEST_OPSET,
    jumps: bool = False,
    extremes: bool = False,
    empty: bool = True,
    share: int = 1,
) -> Callable[[Apply], Apply]:
    """Registers operators that take any tensor: each as a family, and as a link in chains.

    `extremes` and `empty` say whether its own family feeds it such values, and empty tensors.
    """

    def register(apply: Apply) -> Apply:
        def draw(g: Draft, name: str) -> None:
            dtype, shape = g.dtype(name, among=among), g.shape(least_rank, empty=empty)
            x = g.data(dtype, shape, g.magnitude, extremes=g.chance(0.3) and extremes, fed=0.9)
            g.distrust(Oracle.REFERENCE, g.opset < trusted_since)
            apply(g, name, x)

        family(names, share=share)(draw)
        for name in names.split():
            STEPS.append(Step(name, apply, least_rank, among, trusted_since, jumps))
        return apply

    return register


def extend(g: Draft, links: int) -> None:
    """Chains steps to the last node's first result, while its type and shape are known."""
    for _ in range(links):
        x = g.latest()
        if x.inferred_shape is None or 0 in x.shape or g.is_invalid or g.is_closed:
            return
        # Only the reference can tell how far a chain amplifies an error.
        if not x.is_exact and (Oracle.REFERENCE in g.distrusted or x.dtype not in FLOATS):
            return
        if fitting := [link for link in STEPS if link.fits(g, x)]:
            link = g.pick(*fitting)
            link.apply(g, link.operator, x)
