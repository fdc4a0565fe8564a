"""ONNX Runtime's settings. Only the number of threads and ``terminate`` have an effect."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from threading import get_ident, main_thread

CPU_PROVIDER = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    """graphc always optimises in full."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """graphc always runs one step at a time, on all of its threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """Settings that would write files, such as ``enable_profiling``, are left out on purpose."""

    intra_op_num_threads: int = 0
    """The threads of one run. 0 means every CPU that the process may use."""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Do nothing: the entries tune ONNX Runtime's own machinery."""


@dataclass(slots=True, kw_only=True)
class RunOptions:
    """Only :attr:`terminate` has an effect."""

    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    # Runs read this without the GIL.
    _terminate: bytearray = field(default_factory=lambda: bytearray(1), init=False, repr=False)

    @property
    def terminate(self) -> bool:
        """While this is set, runs with these options stop and raise :class:`CancelledError`."""
        return bool(self._terminate[0])

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._terminate[0] = bool(value)


def stops(options: RunOptions | None) -> tuple[bytearray | None, bool]:
    """What may stop a run on this thread: a flag, and whether Ctrl-C does."""
    return getattr(options, "_terminate", None), get_ident() == main_thread().ident


def get_available_providers() -> list[str]:
    """The CPU is the only one."""
    return [CPU_PROVIDER]


def get_device() -> str:
    """Always ``"CPU"``."""
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Do nothing: graphc has no log, and warns through ``warnings``."""
