"""Weights as constants, for as long as nothing shows that they have changed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar

import torch

from .. import _native
from .layout import Layout
from .region import Port

T = TypeVar("T")

_version = attrgetter("_version")


class _Copy:
    """One state of a weight. The graphs that read it share this, and so its packed forms."""

    def __init__(self, weight: _native.Weight, tensor: Any) -> None:
        self.weight = weight
        # An id or an address says nothing once its owner is gone.
        self._owners = [weakref.ref(tensor), weakref.ref(tensor.untyped_storage())]

    def is_alive(self) -> bool:
        return all(owner() is not None for owner in self._owners)


_COPIES: weakref.WeakValueDictionary[Any, _Copy] = weakref.WeakValueDictionary()


def _copy_of(tensor: Any, layout: Layout, host: _native.Host) -> _Copy:
    key = (id(tensor), tensor.data_ptr(), tensor._version, tensor.dtype, tensor.shape, layout)
    copy = _COPIES.get(key)
    if copy is None or not copy.is_alive():
        copy = _COPIES[key] = _Copy(host.copy(layout.stored(tensor)), tensor)
    return copy


class Frozen(Generic[T]):
    """What one region is compiled to for each module that shares it."""

    def __init__(
        self,
        host: _native.Host,
        source: str,
        ports: Mapping[int, Port],
        prepare: Callable[[_native.Program], T],
    ) -> None:
        """``ports`` are the weights, by their places among the arguments."""
        self._host, self._source, self._prepare = host, source, prepare
        self._places = list(ports)
        self._ports = [(port.value.name[1:], port.layout) for port in ports.values()]
        self._entries: dict[tuple[int, ...], tuple[list[int], T, object]] = {}

    def compiled_for(self, arguments: Sequence[Any]) -> T:
        weights = [arguments[at] for at in self._places]
        key = tuple(map(id, weights))
        state = [*map(torch.Tensor.data_ptr, weights), *map(_version, weights)]
        entry = self._entries.get(key)
        if entry is None or entry[0] != state:
            # The copies of the weights that are unchanged are taken over from the old entry.
            entry = self._entries[key] = (state, *self._freeze(key, weights))
        return entry[1]

    def _freeze(self, key: tuple[int, ...], weights: Sequence[Any]) -> tuple[T, object]:
        """What is compiled, and what must live as long as that."""
        copies = {
            name: _copy_of(tensor, layout, self._host)
            for (name, layout), tensor in zip(self._ports, weights, strict=True)
        }
        program = self._host.load(self._source, {name: it.weight for name, it in copies.items()})
        this = weakref.ref(self)

        def forget(_: object) -> None:
            if frozen := this():
                frozen._entries.pop(key, None)

        owners = [*weights, *(tensor.untyped_storage() for tensor in weights)]
        return self._prepare(program), (copies, [weakref.ref(it, forget) for it in owners])
