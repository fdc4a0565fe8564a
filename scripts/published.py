#!/usr/bin/env python3
"""Run published ONNX files on inputs of changing size: ``published.py CACHE_DIR [PART...]``.

Each file gets one session of graphc and one of ONNX Runtime, on one thread, and every call draws
new sizes. A lead is ONNX Runtime's CPU time over graphc's on the later half of the calls, with
whatever graphc compiles in them. A PART picks the files whose source or name contains it.

The files are downloaded or converted into CACHE_DIR. Needs the graphc package besides what
``setup.sh`` installs.
"""

from __future__ import annotations

import os

# NumPy's idle threads would spin on the cores that are being timed.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import argparse
import math
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from engines import Tensors
from published_files import FILES, File
from published_files.inputs import Array, Draw

# How much further graphc may be from ONNX Runtime than that is from its own unoptimised results.
NOISE = 3


@dataclass
class Outcome:
    # Seconds in each call.
    ours: list[float]
    theirs: list[float]
    calls_that_compiled: int = 0
    # The greatest distance from ONNX Runtime, and the greatest between its own two results.
    distance: float = 0
    noise: float = 0

    def milliseconds(self) -> tuple[float, float]:
        """A mean call of graphc and of ONNX Runtime, once they have warmed up."""
        start = len(self.ours) // 2
        return 1e3 * statistics.mean(self.ours[start:]), 1e3 * statistics.mean(self.theirs[start:])


def distance(got: Array, want: Array) -> float:
    """The greatest error as a share of the greatest magnitude, or the share of wrong integers."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return math.inf
    if want.dtype.kind != "f":
        return np.count_nonzero(got != want) / max(want.size, 1)
    finite = np.isfinite(want)
    if not np.array_equal(np.isfinite(got), finite):
        return math.inf
    errors = np.abs(got[finite].astype(np.float64) - want[finite])
    return float(errors.max(initial=0) / np.abs(want[finite]).max(initial=0.01))


def reference(path: Path, optimises: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimises:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def timed_run(session: Any, feed: Tensors, seconds: list[float]) -> list[Array]:
    start = time.thread_time()
    outputs: list[Array] = session.run(None, feed)
    seconds.append(time.thread_time() - start)
    return outputs


def measure(file: File, cache: Path, calls: int) -> Outcome:
    import graphc

    path, draw, outcome = file.origin.fetch(cache), Draw(seed=1), Outcome([], [])
    ours = graphc.InferenceSession(path, graphc.SessionOptions(intra_op_num_threads=1))
    theirs, unoptimised = reference(path, optimises=True), None
    for _ in range(calls):
        feed, compilations = file.feed(draw, cache), ours.compilations()
        if isinstance(feed, list):
            feed = {port.name: x for port, x in zip(theirs.get_inputs(), feed, strict=True)}
        want = timed_run(theirs, feed, outcome.theirs)
        got = timed_run(ours, feed, outcome.ours)
        outcome.calls_that_compiled += ours.compilations() > compilations
        outcome.distance = max(outcome.distance, *map(distance, got, want))
        if not file.stand_in and outcome.distance > max(file.tolerance, NOISE * outcome.noise):
            unoptimised = unoptimised or reference(path, optimises=False)
            outcome.noise = max(outcome.noise, *map(distance, unoptimised.run(None, feed), want))
    if file.stand_in and math.isfinite(outcome.distance):
        steady = measure(replace(file, origin=file.stand_in, stand_in=None), cache, calls)
        outcome.distance, outcome.noise = steady.distance, steady.noise
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--calls", type=int, default=40, help="of each file; 0 only fetches")
    options = parser.parse_args()
    files = [file for file in FILES if any(part in str(file) for part in options.parts or [""])]
    if not files:
        parser.error("no file has such a name")
    if options.calls <= 0:
        for file in files:
            print(file.origin.fetch(options.cache), flush=True)
        return 0

    print("| file | ONNX Runtime ms | graphc ms | lead | calls that compiled | distance |")
    print("|---|---|---|---|---|---|", flush=True)
    leads, compiled = [], []
    for file in files:
        # A process for each file, so that none inherits another's heap or ends the whole run.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            job = process.submit(measure, file, options.cache, options.calls)
        if error := job.exception():
            print(f"| {file} | failed: {' '.join(repr(error).split())} |", flush=True)
            continue
        outcome = job.result()
        ours, theirs = outcome.milliseconds()
        agrees = outcome.distance <= max(file.tolerance, NOISE * outcome.noise)
        print(
            f"| {file} | {theirs:.4g} | {ours:.4g} | {theirs / ours:.2f} "
            f"| {outcome.calls_that_compiled} of {options.calls} "
            f"| {outcome.distance:.0e}{'' if agrees else ', wrong'} |",
            flush=True,
        )
        if agrees:
            leads.append(theirs / ours)
            compiled.append(outcome.calls_that_compiled)
    if leads:
        print(f"geomean lead {statistics.geometric_mean(leads):.2f}, worst {min(leads):.2f}")
        print(f"at most {max(compiled)} of {options.calls} calls compiled")
    print(f"{len(files) - len(leads)} of {len(files)} files failed or were wrong")
    return len(leads) < len(files)


if __name__ == "__main__":
    sys.exit(main())
