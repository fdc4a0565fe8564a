"""Sessions, and the states that carry tensors from run to run."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InputError
from ._options import CPU_PROVIDER, RunOptions, SessionOptions
from ._ports import ModelMetadata, NodeArg, model_metadata, node_arg, numpy_type, to_input
from ._source import Content, File

Feed = Mapping[str, Any]


@dataclass(frozen=True)
class Settings:
    threads: int
    isa: str | None
    precision: str
    quantize: str | None
    heuristic: str | None
    carry: dict[str, str]
    open_dims: list[str]


class Runner:
    """Runs a native session or state, and picks outputs by name."""

    def __init__(self, native: _native.Session | _native.State, outputs: Iterable[str]) -> None:
        self._run = native.run
        self._positions = {name: position for position, name in enumerate(outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        run_options: RunOptions | None = None,
    ) -> list[NDArray[Any]]:
        """Compute the outputs of these names, or all of them. Other threads run meanwhile."""
        feed = input_feed if type(input_feed) is dict else dict(input_feed)
        if not output_names:
            return self._run(feed)
        try:
            positions = [self._positions[name] for name in output_names]
        except KeyError as error:
            known = ", ".join(self._positions)
            raise InputError(f'there is no output "{error.args[0]}"; there are: {known}') from None
        outputs = self._run(feed)
        return [outputs[position] for position in positions]


class InferenceSession(Runner):
    """A model, which is compiled for this CPU and for the shapes that it is run on.

    The first four arguments are ONNX Runtime's. The others are graphc's own:

    * ``isa`` caps the instruction set, as in ``"avx2"``;
    * ``precision="bf16"`` and ``quantize="w8a8"`` trade accuracy for speed;
    * ``heuristic`` is a file that ``graphc tune train`` wrote;
    * ``carry`` maps outputs to the inputs that a :class:`State` feeds them to, as in
      ``{"present.*": "past_key_values.*"}``;
    * ``open_dims`` names dimensions whose sizes will change, which saves a compilation.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        isa: str | None = None,
        precision: Literal["full", "bf16"] = "full",
        quantize: Literal["w8a8"] | None = None,
        heuristic: str | os.PathLike[str] | None = None,
        carry: Mapping[str, str] | None = None,
        open_dims: Sequence[str] = (),
    ) -> None:
        names = [name if isinstance(name, str) else name[0] for name in providers or ()]
        if others := [name for name in names if name != CPU_PROVIDER]:
            warnings.warn(f"graphc runs on the CPU, and not on {', '.join(others)}", stacklevel=2)
        threads = sess_options.intra_op_num_threads if sess_options else 0
        if threads < 0:
            raise InputError(f"intra_op_num_threads is {threads}")
        settings = Settings(
            threads=threads,
            isa=isa,
            precision=precision,
            quantize=quantize,
            heuristic=None if heuristic is None else os.path.abspath(heuristic),
            carry=dict(carry or {}),
            open_dims=[open_dims] if isinstance(open_dims, str) else list(open_dims),
        )
        if isinstance(path_or_bytes, bytes | bytearray | memoryview):
            self.__setstate__((Content(bytes(path_or_bytes)), settings))
        else:
            self.__setstate__((File(Path(path_or_bytes)), settings))

    def __getstate__(self) -> tuple[File | Content, Settings]:
        return self._source, self._settings

    def __setstate__(self, state: tuple[File | Content, Settings]) -> None:
        self._source, self._settings = state
        self._model = self._source.load()
        convert = partial(to_input, {name: dtype for name, dtype, _ in self._model.inputs()})
        self._session = _native.Session(self._model, self._settings, convert)
        super().__init__(self._session, (name for name, _, _ in self._model.outputs()))

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run needs."""
        return [node_arg(*port) for port in self._model.inputs()]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which a run gives them."""
        return [node_arg(*port) for port in self._model.outputs()]

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says of itself."""
        return model_metadata(self._model.metadata())

    def get_providers(self) -> list[str]:
        """The CPU is the only one."""
        return [CPU_PROVIDER]

    def explain(self, input_feed: Feed | None = None) -> str:
        """Say what is fused, chosen and refused for these inputs, in words that may change.

        Without inputs, every named dimension is taken to be 1.
        """
        if input_feed is None:
            input_feed = {
                name: np.zeros([1 if isinstance(n, str) else n for n in shape or ()], numpy_type(t))
                for name, t, shape in self._model.inputs()
            }
        return self._session.explain(dict(input_feed))

    def new_state(self) -> State:
        """An empty state, for the tensors that ``carry`` names."""
        return State(self, self._session.new_state())


class State(Runner):
    """Tensors that are kept from one run to the next, such as a decoder's cache.

    :meth:`InferenceSession.new_state` makes one. Its runs take only the other inputs and give only
    the other outputs, and one that fails leaves it as it was. ``copy.copy`` makes a branch.
    """

    def __init__(self, session: InferenceSession, native: _native.State) -> None:
        self._owner, self._state = session, native
        self._carried = dict(session._session.carried())
        super().__init__(native, (name for name in session._positions if name not in self._carried))

    def reset(self) -> None:
        """Forget every carried tensor."""
        self._state.reset()

    def get(self, input_name: str) -> NDArray[Any] | None:
        """A copy of what the next run gets as this input, unless it has no value yet."""
        return self._state.get(input_name)

    def set(self, input_name: str, value: Any) -> None:
        """Set what the next run gets as this input."""
        self._state.update({input_name: value})

    def __copy__(self) -> State:
        return State(self._owner, self._state.copy())

    def __getstate__(self) -> tuple[InferenceSession, dict[str, NDArray[Any]]]:
        values = ((name, self.get(name)) for name in self._carried.values())
        return self._owner, {name: value for name, value in values if value is not None}

    def __setstate__(self, state: tuple[InferenceSession, dict[str, NDArray[Any]]]) -> None:
        session, values = state
        State.__init__(self, session, session._session.new_state())
        self._state.update(values)
