"""What graphc supports, against what the families draw."""

from __future__ import annotations

from pathlib import Path

from .case import Case
from .draft import schema_of
from .dtypes import ALL
from .families import FAMILIES
from .family import NEWEST_OPSET, OLDEST_OPSET

OPERATORS_PAGE = Path(__file__).parents[2] / "docs" / "operators.md"

REFUSED_ATTRIBUTES = {
    "Constant.sparse_value",
    "Constant.value_string",
    "Constant.value_strings",
    "TfIdfVectorizer.pool_strings",
}


def supported_operators() -> list[str]:
    """Read from the page that is generated from the importer's table."""
    rows = (line[2:] for line in OPERATORS_PAGE.read_text().splitlines() if line.startswith("- "))
    return [name for row in rows for name in row.split(". ")[0].split(", ")]


def without_family() -> list[str]:
    return [name for name in supported_operators() if name not in FAMILIES]


def features(case: Case) -> frozenset[str]:
    """The operators, attributes and element types in a case."""
    used = {str(array.dtype) for array in case.drafts[0].arrays.values()}
    for node in case.model.graph.node:
        name = f"{node.domain}.{node.op_type}".lstrip(".")
        used |= {name, *(f"{name}.{attribute.name}" for attribute in node.attribute)}
    return frozenset(used)


def all_features() -> set[str]:
    """Every supported operator and element type, and each attribute that the standard defines."""
    wanted = {str(dtype) for dtype in ALL}
    for name in supported_operators():
        schemas = (schema_of(name, opset) for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1))
        attributes = (a for s in schemas if s and not s.deprecated for a in s.attributes)
        wanted |= {name, *(f"{name}.{attribute}" for attribute in attributes)}
    return wanted - REFUSED_ATTRIBUTES
