"""Sessions, and the states that carry tensors from run to run."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InputError, UnsupportedError
from ._members import IGNORED_KEYWORDS, Arrays, Feed, Session, warn_of_providers, write_files
from ._options import RunOptions, SessionOptions, default_seed, stops
from ._ports import to_input
from ._source import Content, Loaded, Source, load
from ._types import numpy_type

PICKLE_VERSION = 1
"""Pickles of version 0 hold a tuple, and later ones a dictionary that states its version."""

_tickets = itertools.count()


@dataclass(frozen=True)
class Settings:
    threads: int
    isa: str | None
    precision: str
    quantize: str | None
    heuristic: str | None
    carry: dict[str, str]
    open_dims: list[str]
    seed: int | None = None
    entries: tuple[tuple[str, str], ...] = ()
    kv_cache: str = "exact"
    padding_mask: str | None = None
    last_only: tuple[str, ...] = ()


def _check_version(pickled: Mapping[str, Any]) -> None:
    if pickled["version"] > PICKLE_VERSION:
        raise UnsupportedError(
            f"the pickle has version {pickled['version']}, and this graphc reads up to "
            f"{PICKLE_VERSION}; upgrade graphc"
        )


class Picker:
    """Picks outputs by name from those of a native run, which has each name once."""

    def __init__(self, listed: Iterable[str]) -> None:
        self.listed = list(listed)
        self._positions = {name: at for at, name in enumerate(dict.fromkeys(self.listed))}
        self._all = [self._positions[name] for name in self.listed]

    def all(self, outputs: Arrays) -> Arrays:
        return [outputs[position] for position in self._all]

    def run(
        self,
        native: Callable[[list[str] | None, dict[str, Any]], Arrays],
        names: Sequence[str] | None,
        feed: Feed,
    ) -> Arrays:
        positions, wanted = self._all, None
        if names and names != self.listed:
            try:
                wanted = sorted(set(names), key=self._positions.__getitem__)
            except KeyError as error:
                message = f'there is no output "{error.args[0]}"; there are: '
                raise InputError(message + ", ".join(self._positions)) from None
            positions = list(map(dict(zip(wanted, itertools.count())).__getitem__, names))
        outputs = native(wanted, feed if type(feed) is dict else dict(feed))
        return [outputs[position] for position in positions]


class Opened:
    """All that is graphc's in a session. It has one attribute there, out of a subclass's way."""

    def __init__(self, loaded: Loaded, settings: Settings) -> None:
        self.loaded, self.model, self.settings = loaded, loaded.model, settings
        self.native = _native.Session(self.model, settings, partial(to_input, self.model.types()))
        self.picker = Picker(name for name, _, _ in self.model.outputs())


class InferenceSession(Session):
    """A model, which is compiled for this CPU and for the shapes that it is run on.

    The first four arguments are ONNX Runtime's. The others are graphc's own:

    * ``part`` is ``"encoder"`` or ``"decoder"``, for the folder of a Whisper checkpoint;
    * ``isa`` caps the instruction set, as in ``"avx2"``;
    * ``precision="bf16"``, and ``quantize="w8a8"`` or ``"a8"``, trade accuracy for speed;
    * ``heuristic`` is a file that ``graphc tune train`` wrote;
    * ``carry`` maps outputs to the inputs that a :class:`State` feeds them to, as in
      ``{"present.*": "past_key_values.*"}``;
    * ``kv_cache="f16"`` halves the keys and values that a state holds;
    * ``padding_mask`` names an input: outputs are not read where it is 0, and are zeros there;
    * ``last_only`` names outputs that are to hold only their last position;
    * ``open_dims`` names dimensions whose sizes will change, which saves a compilation;
    * ``seed`` makes random operators repeat their draws in each session;
    * ``cache_dir`` is a folder for up to ``cache_limit`` bytes of packed weights, which processes
      share.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        part: str | None = None,
        isa: str | None = None,
        precision: Literal["full", "bf16"] = "full",
        quantize: Literal["w8a8", "a8"] | None = None,
        heuristic: str | os.PathLike[str] | None = None,
        carry: Mapping[str, str] | None = None,
        kv_cache: Literal["exact", "f16"] = "exact",
        padding_mask: str | None = None,
        last_only: Sequence[str] = (),
        open_dims: Sequence[str] = (),
        seed: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | None = None,
        **others: object,
    ) -> None:
        options = sess_options or SessionOptions()
        warn_of_providers(providers)
        if unknown := sorted(others.keys() - IGNORED_KEYWORDS):
            warnings.warn(f"graphc ignores the keyword {', '.join(unknown)}", stacklevel=2)
        seed = default_seed() if seed is None else seed
        if seed is not None and not 0 <= seed < 2**64:
            raise InputError(f"seed is {seed}, and not from 0 to 2**64 - 1")
        entries = dict(options._entries)
        if cache_dir is not None:
            entries["graphc.cache_dir"] = os.fspath(cache_dir) and os.path.abspath(cache_dir)
        if cache_limit is not None:
            entries["graphc.cache_limit"] = str(cache_limit)
        settings = Settings(
            threads=max(options.intra_op_num_threads, 0),
            entries=tuple(entries.items()),
            isa=isa,
            precision=precision,
            quantize=quantize,
            heuristic=None if heuristic is None else os.path.abspath(heuristic),
            carry=dict(carry or {}),
            kv_cache=kv_cache,
            padding_mask=padding_mask,
            last_only=(last_only,) if isinstance(last_only, str) else tuple(last_only),
            open_dims=[open_dims] if isinstance(open_dims, str) else list(open_dims),
            seed=seed,
        )
        loaded = load(path_or_bytes, options._entries.get(_native.DATA_FOLDER_KEY), part)
        self._graphc = Opened(loaded, settings)
        Session.__init__(self, path_or_bytes, options, loaded.model)
        write_files(options, loaded)

    def __copy__(self) -> InferenceSession:
        """Another session of the model that was loaded, whatever has become of its file."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._graphc = Opened(self._graphc.loaded, self._graphc.settings)
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> InferenceSession:
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        source, settings = asdict(self._graphc.loaded.source()), asdict(self._graphc.settings)
        return {"version": PICKLE_VERSION, "source": source, "settings": settings}

    def __setstate__(self, pickled: dict[str, Any] | tuple[Source | Content, Settings]) -> None:
        if isinstance(pickled, tuple):
            source, settings = pickled
        else:
            _check_version(pickled)
            source, settings = Source(**pickled["source"]), Settings(**pickled["settings"])
        self._graphc = Opened(source.load(), settings)
        options = SessionOptions(intra_op_num_threads=settings.threads)
        options._entries.update(settings.entries)
        Session.__init__(self, self._graphc.loaded.origin(), options, self._graphc.model)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        run_options: RunOptions | None = None,
    ) -> Arrays:
        """Compute only the outputs of these names, or all. Other threads run meanwhile."""
        run = partial(self._graphc.native.run, stops(run_options))
        return self._graphc.picker.run(run, output_names, input_feed)

    _graphc_run = run

    def run_batch(
        self, steps: Iterable[tuple[State, Feed]], run_options: RunOptions | None = None
    ) -> list[Arrays]:
        """Run each of several states on its feed, and read the weights only once for them all.

        Each gets the very outputs that :meth:`State.run` would give it. If one raises, all are
        left as they were.
        """
        ticket, pairs = next(_tickets), list(steps)
        try:
            natives = [(state._state, dict(feed)) for state, feed in pairs]
            results = self._graphc.native.run_batch(ticket, stops(run_options), natives)
            return [state._picker.all(own) for (state, _), own in zip(pairs, results, strict=True)]
        except BaseException:
            for state, _ in pairs:
                state._state.undo(ticket)
            raise

    def explain(self, input_feed: Feed | None = None) -> str:
        """Say what is fused, chosen and refused for these inputs, in words that may change.

        Without inputs, every named dimension is taken to be 1.
        """
        if input_feed is None:
            input_feed = {
                name: np.zeros([1 if isinstance(n, str) else n for n in shape or ()], numpy_type(t))
                for name, t, shape in self._graphc.model.inputs()
            }
        return self._graphc.native.explain(stops(None), dict(input_feed))

    def compilations(self) -> int:
        """How many times the session has compiled its model so far."""
        return self._graphc.native.compilations()

    def new_state(self) -> State:
        """An empty state, for the tensors that ``carry`` names."""
        return State(self, self._graphc.native.new_state())


class State:
    """Tensors that are kept from one run to the next, such as a decoder's KV cache.

    :meth:`InferenceSession.new_state` makes one. Its runs take only the other inputs and give only
    the other outputs, and one that raises leaves it as it was. A copy is a branch.
    """

    def __init__(self, session: InferenceSession, native: _native.State) -> None:
        self._owner, self._state = session, native
        self._carried = dict(session._graphc.native.carried())
        listed = session._graphc.picker.listed
        self._picker = Picker(name for name in listed if name not in self._carried)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        run_options: RunOptions | None = None,
    ) -> Arrays:
        """As :meth:`InferenceSession.run`."""
        ticket = next(_tickets)
        try:
            run = partial(self._state.run, ticket, stops(run_options))
            return self._picker.run(run, output_names, input_feed)
        except BaseException:
            # A signal's handler may raise just after the native run has ended.
            self._state.undo(ticket)
            raise

    def explain(self, input_feed: Feed) -> str:
        """As :meth:`InferenceSession.explain`, for the next run. That then compiles nothing."""
        return self._state.explain(stops(None), dict(input_feed))

    def truncate(self, length: int) -> None:
        """Go back to the first ``length`` positions."""
        if length < 0:
            raise InputError(f"length is {length}")
        self._state.truncate(length)

    def reset(self) -> None:
        """Forget every tensor."""
        self._state.reset()

    def get(self, input_name: str) -> NDArray[Any] | None:
        """A copy of what the next run gets as this input, unless it has no value yet."""
        return self._state.get(input_name)

    def set(self, input_name: str, value: Any) -> None:
        """Set what the next run gets as this input."""
        self._state.set(input_name, value)

    def __copy__(self) -> State:
        return State(self._owner, self._state.copy())

    def __deepcopy__(self, memo: dict[int, Any]) -> State:
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        # Another thread may run the state meanwhile, but not a branch of it.
        branch = self._state.copy()
        values = ((name, branch.get(name)) for name in self._carried.values())
        tensors = {name: value for name, value in values if value is not None}
        return {"version": PICKLE_VERSION, "session": self._owner, "tensors": tensors}

    def __setstate__(self, pickled: dict[str, Any] | tuple[InferenceSession, Feed]) -> None:
        if isinstance(pickled, tuple):
            session, tensors = pickled
        else:
            _check_version(pickled)
            session, tensors = pickled["session"], pickled["tensors"]
        State.__init__(self, session, session._graphc.native.new_state())
        for name, value in tensors.items():
            self.set(name, value)
