"""Standing in for the package ``onnxruntime``."""

import importlib
import sys
from pathlib import Path

STAND_IN = Path(__file__).with_name("_stand_in")
"""A folder for ``sys.path``, with a package of that name and its metadata."""


def is_installed() -> bool:
    return hasattr(sys.modules.get("onnxruntime"), "__graphc_version__")


def install() -> None:
    """Make ``import onnxruntime`` give graphc, here and in the workers of ``multiprocessing``.

    Call it before any library imports ONNX Runtime. It changes no option.
    """
    loaded = sys.modules.get("onnxruntime")
    if loaded is not None and not is_installed():
        raise ImportError("onnxruntime has been imported already; call graphc.install() first")
    if str(STAND_IN) not in sys.path[:1]:
        sys.path.insert(0, str(STAND_IN))
    # `None` there blocks the import. Once it is imported, no later change of the path matters.
    if loaded is None:
        sys.modules.pop("onnxruntime", None)
    importlib.import_module("onnxruntime")
