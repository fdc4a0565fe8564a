"""The members of ONNX Runtime's sessions that are built on a run and on the model's ports."""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from threading import Thread
from typing import Any

from numpy.typing import NDArray

from . import _native
from ._binding import IOBinding
from ._install import is_installed
from ._options import CPU_PROVIDER, RunOptions, SessionOptions
from ._ports import ModelMetadata, NodeArg, model_metadata, node_arg
from ._source import Loaded
from ._values import OrtValue

Feed = Mapping[str, Any]
Arrays = list[NDArray[Any]]
Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

IGNORED_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


def warn_of_providers(providers: Providers | None) -> None:
    names = [name if isinstance(name, str) else name[0] for name in providers or ()]
    if others := [name for name in names if name != CPU_PROVIDER]:
        warnings.warn(f"graphc runs on the CPU, and not on {', '.join(others)}", stacklevel=3)


def write_files(options: SessionOptions, loaded: Loaded) -> None:
    """Write the files that `options` ask for, or warn."""
    if options.enable_profiling:
        warnings.warn("graphc writes no profile; try `graphc bench --profile`", stacklevel=3)
    if not options.optimized_model_filepath:
        return
    target, origin = Path(options.optimized_model_filepath), loaded.origin()
    is_beside = isinstance(origin, str) and target.parent.samefile(Path(origin).parent)
    if loaded.model.data_files() and not is_beside:
        warnings.warn(f"{target} is not written, since the model's data is elsewhere", stacklevel=3)
    elif isinstance(origin, bytes):
        target.write_bytes(origin)
    elif not (target.exists() and target.samefile(origin)):
        shutil.copyfile(origin, target)


def _copies(ports: list[NodeArg]) -> list[NodeArg]:
    """Callers edit the shapes that they are given."""
    return [NodeArg(port.name, port.type, list(port.shape)) for port in ports]


class Session:
    """Its attributes are private in ONNX Runtime too, but libraries read them all the same."""

    _graphc_run: Callable[..., Arrays]
    """The original ``run``. A subclass may build its own on the other kinds of run."""

    def __init__(
        self, origin: str | bytes | os.PathLike[str], options: SessionOptions, model: _native.Model
    ) -> None:
        def shown(name: str) -> int | str | None:
            declared = model.declared_name(name) if is_installed() else name
            return options._sizes.get(name, declared or None)

        self._model_path = os.fspath(origin) if isinstance(origin, str | os.PathLike) else None
        self._model_bytes = origin if isinstance(origin, bytes) else None
        self._sess_options = options
        self._providers = [CPU_PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {CPU_PROVIDER: {}}
        self._model_meta = model_metadata(model.metadata())
        self._inputs_meta, self._outputs_meta, self._overridable_initializers = (
            [node_arg(*port, shown) for port in ports]
            for ports in (model.inputs(), model.outputs(), model.defaulted_inputs())
        )

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As :meth:`run`, on values."""
        arrays = self._graphc_run(output_names, input_dict_ort_values, run_options)
        return [OrtValue(array) for array in arrays]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        callback: Callable[[Arrays, Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on a new thread, which then calls ``callback(outputs, user_data, error)``."""

        def work(feed: Feed) -> None:
            try:
                outputs, message = self._graphc_run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        Thread(target=work, args=[dict(input_feed)]).start()

    def io_binding(self) -> IOBinding:
        """A binding with nothing bound."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Compute the bound outputs from the bound inputs."""
        iobinding._run(self, run_options)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run needs."""
        return _copies(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which a run gives them."""
        return _copies(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a run may give in place of their initialisers."""
        return _copies(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says of itself."""
        custom = dict(self._model_meta.custom_metadata_map)
        return replace(self._model_meta, custom_metadata_map=custom)

    def get_session_options(self) -> SessionOptions:
        """The options that it was opened with."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The CPU is the only one."""
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The CPU has none."""
        return {CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: object = None
    ) -> None:
        """Warn of any but the CPU."""
        warn_of_providers(providers)

    def disable_fallback(self) -> None:
        """Do nothing: there is no other provider to fall back to."""

    def enable_fallback(self) -> None:
        """Do nothing: there is no other provider to fall back to."""

    def end_profiling(self) -> str:
        """No file's name, since no profile is written."""
        return ""
