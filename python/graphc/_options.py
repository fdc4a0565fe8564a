"""ONNX Runtime's settings.

One that can't change a result is accepted. One that would, and that graphc lacks, is an error.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from threading import get_ident, main_thread
from typing import NoReturn

from ._errors import UnsupportedError

CPU_PROVIDER = "CPUExecutionProvider"

_seed: int | None = None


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


class ExecutionOrder(IntEnum):
    """graphc orders its steps itself."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _lacks(feature: str) -> NoReturn:
    raise UnsupportedError(f"graphc lacks {feature}, which would change results")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f'there is no config entry "{key}"')
    return entries[key]


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """The thread count and the config entries decide how a session runs."""

    intra_op_num_threads: int = 0
    """The threads of one run. 0 or less means one for each core that the process may use."""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_per_session_threads: bool = True
    enable_profiling: bool = False
    """No profile is written, and a session warns of that."""
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    """It gets a copy of the model, since graphc optimises that for each shape as it runs."""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set one of graphc's options, such as ``graphc.quantize``, or one of ONNX Runtime's."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value that was set."""
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Have a session's ports show this size in place of the name."""
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Do nothing: graphc specialises on the sizes that it is given."""

    def has_providers(self) -> bool:
        """None can be added."""
        return False

    def add_initializer(self, name: str, value: object) -> None:
        """Raise :class:`UnsupportedError`."""
        _lacks("add_initializer")

    def add_external_initializers(self, names: object, values: object) -> None:
        """Raise :class:`UnsupportedError`."""
        _lacks("add_external_initializers")

    def add_external_initializers_from_files_in_memory(self, *files: object) -> None:
        """Raise :class:`UnsupportedError`."""
        _lacks("add_external_initializers_from_files_in_memory")

    def register_custom_ops_library(self, path: str) -> None:
        """Raise :class:`UnsupportedError`."""
        _lacks("custom operators")


@dataclass(slots=True, kw_only=True)
class RunOptions:
    """Only :attr:`terminate` has an effect."""

    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    # Runs read this without the GIL.
    _terminate: bytearray = field(default_factory=lambda: bytearray(1), init=False, repr=False)

    @property
    def terminate(self) -> bool:
        """While this is set, runs with these options stop and raise :class:`CancelledError`."""
        return bool(self._terminate[0])

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._terminate[0] = bool(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Only keep it: the entries tune ONNX Runtime's arenas and other devices."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """The value that was set."""
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> None:
        """Raise :class:`UnsupportedError`."""
        _lacks("LoRA adapters")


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


def set_default_logger_verbosity(verbosity: int) -> None:
    """Do nothing, as :func:`set_default_logger_severity`."""


def disable_telemetry_events() -> None:
    """Do nothing: graphc reports to nobody."""


def enable_telemetry_events() -> None:
    """Do nothing: graphc reports to nobody."""


def set_seed(seed: int) -> None:
    """Set the ``seed`` of the sessions that are opened without one from now on."""
    global _seed
    _seed = seed % 2**64


def default_seed() -> int | None:
    return _seed
