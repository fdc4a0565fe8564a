"""What a model declares, in ONNX Runtime's terms, and turning values into its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import InputError
from ._types import numpy_type, tensor_type
from ._values import OrtValue


@dataclass(frozen=True, slots=True)
class NodeArg:
    """An input or output."""

    name: str
    type: str
    """Such as ``"tensor(float)"``."""
    shape: list[Any]
    """Sizes, and the names of the dimensions that may have any. After :func:`install`, one that
    has no name in the file is ``None``."""


@dataclass(frozen=True, slots=True)
class ModelMetadata:
    """What an ONNX file says of itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def node_arg(
    name: str,
    dtype: str | None,
    shape: list[int | str] | None,
    shown: Callable[[str], int | str | None],
) -> NodeArg:
    extents = [shown(extent) if isinstance(extent, str) else extent for extent in shape or ()]
    return NodeArg(name, tensor_type(dtype), extents)


def model_metadata(entries: Mapping[str, str]) -> ModelMetadata:
    prefix = "custom."
    texts = ("producer_name", "graph_name", "domain", "description", "graph_description")
    return ModelMetadata(
        **{key: entries.get(key, "") for key in texts},
        version=int(entries.get("version", 0)),
        custom_metadata_map={
            key.removeprefix(prefix): text
            for key, text in entries.items()
            if key.startswith(prefix)
        },
    )


def to_input(dtypes: Mapping[str, str | None], name: str, value: Any) -> NDArray[Any]:
    """`value` as a contiguous array. Plain lists and numbers take the input's type, if they fit."""
    if isinstance(value, OrtValue):
        value = value.numpy()
    try:
        array = np.asarray(value)
        wanted = None if hasattr(value, "dtype") else numpy_type(dtypes.get(name))
        has_fractions = array.dtype.kind == "f" and array.size > 0
        if wanted is not None and array.dtype.kind in "biuf":
            if not (has_fractions and wanted.kind in "biu"):
                given, array = array, np.asarray(value, wanted)
                # NumPy objects only to Python's own integers, and never for `bool`.
                if wanted.kind in "biu" and not np.array_equal(array, given):
                    raise OverflowError(f"they do not all fit {wanted}")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f'input "{name}" is not an array of numbers: {error}') from error
    if array.dtype == bool:
        # A view of other bytes can hold more than 0 and 1.
        array = array.view(np.uint8) != 0
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
