"""Where a model comes from, in a form that can be sent to another machine."""

from __future__ import annotations

import hashlib
import os
import pickle
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from . import _native
from ._errors import FileError, InputError


@dataclass(frozen=True)
class Source:
    """All that a pickle says of a model."""

    content: bytes
    is_gir: bool = False
    path: str | None = None
    """Where the file was, since its external data lies beside it."""
    digests: dict[str, str] | None = None
    """The SHA-256 of each file of external data, by name. Pickles of version 0 have none."""
    folder: str | None = None
    """Where the external data lies, for a model that was given as bytes."""
    part: str | None = None
    """Only a checkpoint has one. Its file is then its ``config.json``."""

    def load(self) -> Loaded:
        """Load the file if the very same is here, and otherwise the bytes."""
        if self.path is None or not _holds(Path(self.path), self.content):
            if self.part is not None:
                raise FileError(f"{self.path} is missing, or is not the file that was pickled")
            loaded = Loaded(self._parse(), self)
            if self.folder is not None:
                self._check(loaded, f"in {self.folder}")
            return loaded
        loaded = Loaded(_native.Model.load(Path(self.path), self.part))
        self._check(loaded, f"beside {self.path}")
        if not _holds(Path(self.path), self.content):
            raise FileError(f"{self.path} changed while it was loaded")
        return loaded

    def _parse(self) -> _native.Model:
        if self.is_gir:
            return _native.Model.from_gir(self.content.decode())
        return _native.Model.from_onnx(self.content, self.folder)

    def _check(self, loaded: Loaded, place: str) -> None:
        for name, digest in (self.digests or {}).items():
            if loaded.digests.get(name) != digest:
                raise FileError(f"{name}, {place}, holds other weights than were pickled")
        if changed := loaded.model.changed_file():
            raise FileError(f"{changed} changed while it was loaded")


def load(
    model: str | bytes | os.PathLike[str], data_folder: str | None, part: str | None
) -> Loaded:
    """Load a file or its bytes. Its external data lies in `data_folder`, or else beside it."""
    if isinstance(model, bytes | bytearray | memoryview):
        if part is not None:
            raise InputError(f"only a checkpoint's folder has the part {part!r}, and no bytes do")
        content = bytes(model)
    elif not data_folder or part is not None:
        return Loaded(_native.Model.load(Path(model), part))
    else:
        try:
            content = Path(model).read_bytes()
        except OSError as error:
            raise FileError(f"can't read {model}: {error.strerror}") from error
    return Source(content, folder=os.path.abspath(data_folder) if data_folder else None).load()


class Loaded:
    """A model, which is of its own file unless `source` is given."""

    def __init__(self, model: _native.Model, source: Source | None = None) -> None:
        self.model, self._source = model, source

    @cached_property
    def digests(self) -> dict[str, str]:
        return {name: _digest(path) for name, path in self.model.data_files().items()}

    def origin(self) -> str | bytes:
        """Its file, or else its bytes."""
        return str(self.model.file()) if self._source is None else self._source.content

    def source(self) -> Source:
        """What was loaded. The file is read again, so that a session need not keep its bytes."""
        try:
            if self._source is not None:
                return replace(self._source, digests=self._source.digests or self.digests)
            path = self.model.file()
            assert path is not None
            part = self.model.metadata().get("part")
            return Source(path.read_bytes(), _is_gir(path), str(path), self.digests, part=part)
        finally:
            if changed := self.model.changed_file():
                raise pickle.PicklingError(f"{changed} has changed since the session was opened")


def _is_gir(path: Path) -> bool:
    return path.suffix.lower() == ".gir"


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
