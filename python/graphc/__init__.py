"""A tensor-graph compiler for CPUs, with ONNX Runtime's interface: ``import graphc as ort``."""

from . import _native
from ._binding import IOBinding
from ._errors import (
    CancelledError,
    Error,
    FileError,
    InputError,
    LimitError,
    ModelError,
    UnsupportedError,
)
from ._install import install
from ._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from ._ports import ModelMetadata, NodeArg
from ._session import InferenceSession, State
from ._values import OrtValue

__version__: str = _native.VERSION
__all__ = [
    "CancelledError",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "FileError",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "LimitError",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "State",
    "UnsupportedError",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_available_providers",
    "get_device",
    "install",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

# Tracebacks and pickles then name each class as users do, wherever it is defined.
for _name in __all__:
    globals()[_name].__module__ = __name__
