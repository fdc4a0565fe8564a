"""Where a file comes from. Each origin puts it in the cache folder once, and gives its path."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile


@dataclass(frozen=True)
class Wheel:
    """A file inside a wheel, which is unpacked and never installed."""

    source: str
    name: str

    def fetch(self, cache: Path) -> Path:
        folder = cache / "wheels" / self.source
        if not any(folder.glob("*.whl")):
            flags = ["--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
            subprocess.run(
                [sys.executable, "-m", "pip", "download", *flags, self.source], check=True
            )
        with ZipFile(min(folder.glob("*.whl"))) as wheel:
            inner = [path for path in wheel.namelist() if path.endswith(f"/{self.name}")][0]
            if not (folder / inner).exists():
                wheel.extract(inner, folder)
        return folder / inner


@dataclass(frozen=True)
class Hub:
    """A file in a repository of the model hub."""

    source: str
    name: str

    def fetch(self, cache: Path) -> Path:
        from huggingface_hub import hf_hub_download

        folder = cache / "hub" / self.source
        if not (folder / self.name).exists():
            hf_hub_download(self.source, self.name, local_dir=folder)
        return folder / self.name


@dataclass(frozen=True)
class Made:
    """A file that `convert(cache, target)` writes."""

    source: str
    name: str
    convert: Callable[[Path, Path], None]

    def fetch(self, cache: Path) -> Path:
        target = cache / "made" / self.name
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            # An interrupted converter must leave nothing that looks finished.
            unfinished = target.with_suffix(".part.onnx")
            self.convert(cache, unfinished)
            unfinished.rename(target)
        return target


Origin = Wheel | Hub | Made
