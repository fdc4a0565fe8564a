"""A tensor-graph compiler for CPUs, with ONNX Runtime's interface: ``import graphc as ort``."""

from . import _native
from ._errors import (
    CancelledError,
    Error,
    FileError,
    InputError,
    LimitError,
    ModelError,
    UnsupportedError,
)
from ._options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from ._ports import ModelMetadata, NodeArg
from ._session import InferenceSession, State

__version__: str = _native.VERSION
__all__ = [
    "CancelledError",
    "Error",
    "ExecutionMode",
    "FileError",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "LimitError",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "State",
    "UnsupportedError",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]

# Tracebacks and pickles then name each class as users do, wherever it is defined.
for _name in __all__:
    globals()[_name].__module__ = __name__
