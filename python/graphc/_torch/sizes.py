"""torch's symbolic numbers: as extents of the IR, and as functions that a call evaluates.

Comparing two of them adds a guard to Dynamo's graph, so a translation may branch on one freely.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

Size: TypeAlias = Any
"""An ``int`` or a ``torch.SymInt``."""
Shape: TypeAlias = tuple[Size, ...]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Unsupported(Exception):
    """The op has no translation for these arguments."""


def expression(number: Any) -> Any:
    """What a symbolic number stands for. Any other is itself."""
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def settled(size: Size) -> Size:
    """An ``int`` if torch knows by now that the size is fixed."""
    return int(size) if isinstance(size, torch.SymInt) and size.node.expr.is_number else size


def hint(size: Size) -> int:
    """The size in the call that is being compiled. Asking adds no guard."""
    value = size.node.hint if isinstance(size, SYMBOLIC) else size
    if value is None:
        raise Unsupported("a size depends on data")
    return int(value)


def is_fixed(size: Size, value: int) -> bool:
    """Whether the size is ``value`` in every call."""
    return bool(expression(size) == value)


def are_same(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Whether two shapes are spelled alike."""
    return list(map(expression, a)) == list(map(expression, b))


def free_symbols(numbers: Iterable[Any]) -> list[Any]:
    """The symbols that these expressions mention, in a fixed order."""
    found = {s for it in numbers if isinstance(it, sympy.Basic) for s in it.free_symbols}
    return sorted(found, key=str)


def evaluator(symbols: Sequence[Any], result: Any) -> Callable[..., Any]:
    """A function of ``symbols`` that gives ``result``: an expression, or nested lists of them."""

    def source(item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(source, item))}]"
        return str(PythonPrinter().doprint(item) if isinstance(item, sympy.Basic) else item)

    text = f"lambda {', '.join(map(str, symbols))}: {source(result)}"
    function: Callable[..., Any] = eval(text, {"math": math, "torch": torch})
    return function


class Dimensions:
    """The symbolic dimensions of one graph of the IR.

    An extent there is a polynomial with quotients by constants. Each other part of an expression
    becomes a dimension of its own, whose size the call works out.
    """

    def __init__(self) -> None:
        self.names: dict[Any, str] = {}
        self.hints: dict[str, int] = {}

    def extent(self, size: Size) -> str:
        """``size`` in the text form."""
        if not isinstance(size, torch.SymInt):
            return str(int(size))
        hint(size)
        return self._sum(size.node.expr, size.node.shape_env)

    def _sum(self, whole: Any, shapes: Any) -> str:
        if whole in self.names:
            return self.names[whole]
        whole = whole.replace(
            lambda it: isinstance(it, Mod | PythonMod) and _divides_by_constant(it),
            lambda it: it.args[0] - it.args[1] * FloorDiv(*it.args),
        )
        terms = [it.as_coeff_Mul() for it in sympy.Add.make_args(sympy.expand(whole))]
        if not all(coefficient.is_Integer for coefficient, _ in terms):
            return self._dimension(whole, shapes)
        return " + ".join(self._term(number, product, shapes) for number, product in terms)

    def _term(self, coefficient: Any, product: Any, shapes: Any) -> str:
        factors = [] if coefficient == 1 else [str(coefficient)]
        for factor in sympy.Mul.make_args(product) if product != 1 else ():
            base, power = factor.as_base_exp()
            if not (power.is_Integer and power > 0):
                base, power = factor, 1
            if isinstance(base, FloorDiv) and _divides_by_constant(base):
                factors += [f"div({self._sum(base.args[0], shapes)}, {base.args[1]})"] * power
            else:
                factors += [self._dimension(base, shapes)] * power
        return "*".join(factors) or "1"

    def _dimension(self, part: Any, shapes: Any) -> str:
        if part not in self.names:
            if not shapes.evaluate_expr(sympy.Ge(part, 0)):
                return f"-1*{self._dimension(-part, shapes)}"
            name = self.names[part] = f"d{len(self.names)}"
            self.hints[name] = int(part.xreplace(shapes.backed_var_to_val))
        return self.names[part]


def _divides_by_constant(quotient: Any) -> bool:
    return bool(quotient.args[1].is_Integer and quotient.args[1] > 0)
