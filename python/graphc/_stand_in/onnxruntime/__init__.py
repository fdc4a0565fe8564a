"""graphc, under the name and the version of ONNX Runtime."""

from pkgutil import extend_path

import graphc as _graphc
from graphc._native import ONNX_RUNTIME_VERSION as __version__  # noqa: F401

from .capi._pybind_state import *  # noqa: F403

__graphc_version__ = _graphc.__version__

# If the real package is installed, its tools are found there, such as `quantization`. They are
# plain Python, and its engine is in `capi`, which is found here first.
__path__ = extend_path(__path__, __name__)  # noqa: F405


def __getattr__(name: str) -> object:
    raise AttributeError(f"graphc stands in for onnxruntime, and lacks {name!r}")
