#!/usr/bin/env python3
"""Check the plans of published files, by counts and not by time: ``plan_counts.py CACHE_DIR``.

A lost fusion shows as more steps. Copies, interpreted ops and graph breaks are counted too. Any
count that differs from plan_counts.json fails; ``--write`` records a change that is meant.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from engines import graphc
from published_files import FILES, File
from published_files.catalogue import KOKORO
from published_files.inputs import Draw
from published_files.origins import Made

RECORD = Path(__file__).with_suffix(".json")
# Nothing may depend on the machine.
FLAGS = ("--isa", "avx2", "--threads", "1", "--default-caches")


def with_bodies(steps: list[Any]) -> Iterator[Any]:
    for step in steps:
        yield step
        for body in step.get("bodies", []):
            yield from with_bodies(body["steps"])


def is_copy(step: Any) -> bool:
    return not step["nodes"] and any(".copy." in kernel["name"] for kernel in step["kernels"])


def counts(cache: Path, file: File) -> dict[str, int]:
    path, feed = file.origin.fetch(cache), file.feed(Draw(seed=1), cache)
    if isinstance(feed, list):
        feed = {port.name: x for port, x in zip(onnx.load(path).graph.input, feed, strict=False)}
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Path(scratch, "inputs.npz")
        np.savez(inputs, allow_pickle=False, **feed)
        report = json.loads(graphc("explain", path, "--input", inputs, "--json", *FLAGS))
    steps = [step for segment in report["segments"] for step in with_bodies(segment["steps"])]
    return {
        "graph breaks": len(report["segments"]) - 1,
        "steps": len(steps),
        "attentions": sum(step["summary"].startswith("attention") for step in steps),
        "copies": sum(map(is_copy, steps)),
        "interpreted": sum(step["interpreted"] for step in steps),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    # The others take too long to make or to fetch.
    files = [file for file in FILES if not isinstance(file.origin, Made) and file.origin != KOKORO]
    for file in files:
        file.origin.fetch(args.cache)
    with ThreadPoolExecutor(2) as threads:
        rows = threads.map(partial(counts, args.cache), files)
        found = dict(zip(map(str, files), rows, strict=True))
    if args.write:
        lines = (f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in found.items())
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    recorded = json.loads(RECORD.read_bytes())
    changed = [name for name in found if found[name] != recorded.get(name)]
    for name in changed:
        print(f"{name}\n  recorded {recorded.get(name)}\n  found    {found[name]}")
    print(f"{len(found) - len(changed)} of {len(found)} plans are as recorded")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
