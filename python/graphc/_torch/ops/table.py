"""The table of translations: one function for each ATen op.

A function takes a ``Call`` and the op's arguments, with values in place of tensors. Its result is
then cast and reshaped to what torch says that the op gives. For a result that it does not compute,
it gives ``None``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..builder import Builder, DType, Operand, Value, widened
from ..sizes import Shape

Translation = TypeVar("Translation", bound=Callable[..., Any])

TRANSLATIONS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Call:
    """One use of an op."""

    builder: Builder
    arguments: Sequence[Any]
    """The positional ones, with torch's fake tensors."""
    results: Sequence[Any]
    """Fake tensors too."""

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    @property
    def shape(self) -> Shape:
        return tuple(self.results[0].shape)

    def promoted(self, x: Operand) -> Value:
        """An operand, in the type that the result is computed in."""
        return self.builder.operand(x, widened(self.dtype))


def translates(names: str) -> Callable[[Translation], Translation]:
    """Enter a function for these ops. ``aten.`` and ``.default`` are left out of their names."""

    def enter(function: Translation) -> Translation:
        for name in names.split():
            full = name if name.startswith("prims.") else f"aten.{name}"
            TRANSLATIONS[full if full.count(".") == 2 else f"{full}.default"] = function
        return function

    return enter
