"""graphc's names, and those of ONNX Runtime's that only configure its own machinery."""

from enum import IntEnum
from typing import Any

from graphc import *  # noqa: F403
from graphc import __version__ as _own_version
from graphc import get_available_providers as get_all_providers  # noqa: F401
from graphc._native import ONNX_RUNTIME_VERSION as _VERSION


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class _Description:
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """Keep nothing: all memory is the CPU's, and a compiled plan lays it out."""


class OrtArenaCfg(_Description):
    """The settings of an arena."""


class OrtMemoryInfo(_Description):
    """A kind of memory."""


def create_and_register_allocator(info: OrtMemoryInfo, arena: OrtArenaCfg | None) -> None:
    """Do nothing: sessions have their own working memory."""


def set_global_thread_pool_sizes(intra_op_num_threads: int, inter_op_num_threads: int) -> None:
    """Do nothing: sessions always share their threads, and each says how many it uses."""


def preload_dlls(*arguments: Any, **keywords: Any) -> None:
    """Do nothing: graphc needs no library of CUDA's."""


def get_version_string() -> str:
    return _VERSION


def get_build_info() -> str:
    return f"graphc {_own_version}"
