#!/usr/bin/env python3
"""Memory of four workers, and time to the first result: ``workers.py MODEL.onnx INPUTS.npz``.

The memory is the PSS of the workers, with that of a parent that has loaded the model. The
time runs from opening the session to its first result, in a new process and on one thread.
"""

from __future__ import annotations

import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np

import graphc

WORKERS = 4
ROUNDS = 9


def open_session(model: str, cache: str) -> graphc.InferenceSession:
    options = graphc.SessionOptions(intra_op_num_threads=1)
    return graphc.InferenceSession(model, options, cache_dir=cache)


def serve(
    session: graphc.InferenceSession | None, model: str, inputs: str, cache: str, barrier: Barrier
) -> None:
    session = session or open_session(model, cache)
    session.run(None, dict(np.load(inputs)))
    barrier.wait()
    barrier.wait()


def pss(process: int | None) -> float:
    text = Path(f"/proc/{process}/smaps_rollup").read_text()
    return int(re.findall(r"^Pss: *(\d+)", text, re.MULTILINE)[0]) / 1024


def memory(model: str, inputs: str, cache: str) -> float:
    """MiB. The workers start apart if there is a cache, and are forked otherwise."""
    spawn, fork = multiprocessing.get_context("spawn"), multiprocessing.get_context("fork")
    session, barrier = None if cache else open_session(model, ""), spawn.Barrier(WORKERS + 1)
    arguments = session, model, inputs, cache, barrier
    start = spawn.Process if cache else fork.Process
    workers = [start(target=serve, args=arguments) for _ in range(WORKERS)]
    for worker in workers:
        worker.start()
    barrier.wait(timeout=600)
    total = sum(pss(worker.pid) for worker in workers) + (pss(os.getpid()) if session else 0)
    barrier.wait()
    for worker in workers:
        worker.join()
    return total


def first_result(model: str, inputs: str, cache: str) -> float:
    """Milliseconds."""
    feed, start = dict(np.load(inputs)), time.perf_counter()
    session = open_session(model, cache)
    session.run(None, feed)
    return 1e3 * (time.perf_counter() - start)


def in_new_process(model: str, inputs: str, cache: str) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_result, model, inputs, cache).result()


def main(model: str, inputs: str) -> None:
    size = os.path.getsize(model) / 2**20
    with tempfile.TemporaryDirectory() as cache:
        for kind, folder in ("forked", ""), ("started apart on an empty cache", cache):
            total = memory(model, inputs, folder)
            print(f"{kind}: {total:.0f} MiB, {total / size:.2f} times the file")
        rounds = [[in_new_process(model, inputs, it) for it in ("", cache)] for _ in range(ROUNDS)]
    plain, warm = map(statistics.median, zip(*rounds, strict=True))
    print(f"first result: {plain:.0f} ms, or {warm:.0f} on a warm cache: {plain / warm:.1f} times")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
