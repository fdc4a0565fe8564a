"""Weights as constants, for as long as nothing shows that they have changed."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from operator import attrgetter
from threading import Lock
from typing import Any, NamedTuple

import torch

from .. import _native
from .program import Program
from .region import Text

_version = attrgetter("_version")

_COPIES: weakref.WeakValueDictionary[int, _native.Weight] = weakref.WeakValueDictionary()
"""By the address of their source. The graphs that share a copy also share its packed forms."""


def _copy_of(tensor: Any, host: _native.Host) -> _native.Weight:
    copy = _COPIES[tensor.data_ptr()] = host.copy(tensor, _COPIES.get(tensor.data_ptr()))
    return copy


def _state(tensors: Sequence[Any]) -> list[int]:
    return [*map(torch.Tensor.data_ptr, tensors), *map(_version, tensors)]


class _Entry(NamedTuple):
    state: list[int]
    program: Program
    copies: Collection[_native.Weight]
    references: list[Any]


class Freezer:
    """The programs of one region: one for each module that shares it."""

    def __init__(self, text: Text, host: _native.Host, places: list[int]) -> None:
        """``places`` are those of the weights among the region's inputs."""
        self._text, self._host, self._places = text, host, places
        self._entries: dict[tuple[int, ...], _Entry] = {}
        self._lock = Lock()
        self._recent: dict[int, tuple[Any, list[int], bool]] = {}
        """If the last call froze: each buffer, its state, and whether it had just changed."""

    def program_for(self, arguments: Sequence[Any]) -> Program:
        with self._lock:
            weights = [arguments[at] for at in self._places]
            entry = self._entries.get(tuple(map(id, weights)))
            if entry is not None and entry.state == _state(weights):
                self._recent.clear()
                return entry.program
            self._thaw_buffers(arguments)
            return self._freeze([arguments[at] for at in self._places])

    def _thaw_buffers(self, arguments: Sequence[Any]) -> None:
        """One that changes in call after call, or whose changes can't be seen, stays an input."""
        thawed, before = set(), self._recent.copy()
        for at in self._places:
            tensor = arguments[at]
            if tensor.is_inference():
                thawed.add(at)
            elif not isinstance(tensor, torch.nn.Parameter):
                now = (weakref.ref(tensor), _state([tensor]), False)
                old, state, had_changed = before.get(at, now)
                # Another tensor that is still alive belongs to another module.
                has_changed = old() is None or (old() is tensor and state != now[1])
                self._recent[at] = (*now[:2], has_changed)
                if had_changed and has_changed:
                    thawed.add(at)
        if thawed:
            self._places = [at for at in self._places if at not in thawed]
            self._entries.clear()

    def _freeze(self, weights: Sequence[Any]) -> Program:
        key, this = tuple(map(id, weights)), weakref.ref(self)

        def forget(_: object) -> None:
            if freezer := this():
                freezer._entries.pop(key, None)

        copies = {
            at: _copy_of(self._text.inputs[at].layout.stored(tensor), self._host)
            for at, tensor in zip(self._places, weights, strict=True)
        }
        program = Program(self._text, self._host, copies)
        # An id or an address says nothing once the tensor or its storage is gone.
        owners = [*weights, *(tensor.untyped_storage() for tensor in weights)]
        references = [weakref.ref(owner, forget) for owner in owners]
        self._entries[key] = _Entry(_state(weights), program, copies.values(), references)
        return program
