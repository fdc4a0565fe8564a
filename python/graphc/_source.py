"""Where a model comes from, in a form that can be sent to another machine."""

from __future__ import annotations

import hashlib
import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from . import _native
from ._errors import FileError


@dataclass(frozen=True)
class Source:
    """All that a pickle says of a model."""

    content: bytes
    is_gir: bool = False
    path: str | None = None
    """Where the file was, since its external data lies beside it."""
    digests: dict[str, str] | None = None
    """The SHA-256 of each file of external data, by name. Pickles of version 0 have none."""

    def load(self) -> Loaded:
        """Load the file if the very same is here, and otherwise the bytes."""
        if self.path is None or not _holds(Path(self.path), self.content):
            return Loaded(_parse(self.content, self.is_gir), self)
        loaded = Loaded(_native.Model.load(Path(self.path)))
        for name, digest in (self.digests or {}).items():
            if loaded.digests.get(name) != digest:
                raise FileError(
                    f"{name}, beside {self.path}, holds other weights than were pickled"
                )
        if not _holds(Path(self.path), self.content) or loaded.model.changed_file():
            raise FileError(f"{self.path} or its data changed while it was loaded")
        return loaded


class Loaded:
    """A model, which is of its own file unless `source` is given."""

    def __init__(self, model: _native.Model, source: Source | None = None) -> None:
        self.model, self._source = model, source

    @cached_property
    def digests(self) -> dict[str, str]:
        return {name: _digest(path) for name, path in self.model.data_files().items()}

    def source(self) -> Source:
        """What was loaded. The file is read again, so that a session need not keep its bytes."""
        if self._source is not None:
            return self._source
        path = self.model.file()
        assert path is not None
        try:
            return Source(path.read_bytes(), _is_gir(path), str(path), self.digests)
        finally:
            if changed := self.model.changed_file():
                raise pickle.PicklingError(f"{changed} has changed since the session was opened")


def _is_gir(path: Path) -> bool:
    return path.suffix.lower() == ".gir"


def _parse(content: bytes, is_gir: bool) -> _native.Model:
    return _native.Model.from_gir(content.decode()) if is_gir else _native.Model.from_onnx(content)


def _holds(path: Path, content: bytes) -> bool:
    try:
        return path.is_file() and path.read_bytes() == content
    except OSError:
        return False


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


# Pickles of version 0 name these two.


def received(path: str, content: bytes) -> Source:
    return Source(content, _is_gir(Path(path)), path)


class Content:
    content: bytes
    is_gir: bool

    def load(self) -> Loaded:
        return Source(self.content, is_gir=self.is_gir).load()
