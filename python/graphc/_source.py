"""Where a model comes from, in a form that can be sent to another machine."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import _native


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Content:
    """A model's bytes."""

    content: bytes
    is_gir: bool = False

    def load(self) -> _native.Model:
        if self.is_gir:
            return _native.Model.from_gir(self.content.decode())
        return _native.Model.from_onnx(self.content)


class File:
    """A model's file. It is pickled with its bytes, as the receiver may not have it."""

    def __init__(self, path: Path) -> None:
        self.given, self.path, self.stamp = path, path.absolute(), _stamp(path)

    def load(self) -> _native.Model:
        # Messages name the file as it was given, unless the working directory has changed since.
        return _native.Model.load(self.given if self.given.absolute() == self.path else self.path)

    def __reduce__(self) -> tuple[Callable[[str, bytes], File | Content], tuple[str, bytes]]:
        if _stamp(self.path) != self.stamp:
            raise pickle.PicklingError(f"{self.path} has changed since the session was opened")
        return received, (str(self.path), self.path.read_bytes())


def received(name: str, content: bytes) -> File | Content:
    """The file if the very same is here, since its weights may lie beside it."""
    path = Path(name)
    try:
        if path.read_bytes() == content:
            return File(path)
    except OSError:
        pass
    return Content(content, is_gir=path.suffix.lower() == ".gir")
