"""What the scripts that time whole jobs share: a process for each engine, and a table of leads."""

from __future__ import annotations

import importlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import engines  # noqa: F401 (it turns the peers' usage reports off)

T = TypeVar("T")


def in_own_process(job: Callable[[], T]) -> T:
    """No engine's threads or memory then outlast its turn."""
    with ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn")) as pool:
        return pool.submit(job).result()


def milliseconds(work: Callable[..., object], *arguments: Any) -> float:
    begin = time.perf_counter_ns()
    work(*arguments)
    return (time.perf_counter_ns() - begin) / 1e6


def open_session(package: str, path: Path, threads: int, **keywords: Any) -> Any:
    """A session of graphc or of ONNX Runtime."""
    module = importlib.import_module(package)
    options = module.SessionOptions()
    options.intra_op_num_threads = threads
    return module.InferenceSession(path, options, **keywords)


class Scoreboard:
    """Each engine's best time at each task."""

    def __init__(self) -> None:
        self.times: defaultdict[str, dict[str, float]] = defaultdict(dict)

    def add(self, task: str, engine: str, ms: float) -> None:
        self.times[task][engine] = min(ms, self.times[task].get(engine, ms))

    def print(self) -> None:
        print("| task | graphc, ms | fastest peer | its ms | lead |", "|---" * 5 + "|", sep="\n")
        leads = []
        for task, times in self.times.items():
            peers = [(ms, engine) for engine, ms in times.items() if engine != "graphc"]
            ours, cells = times["graphc"], "| |"
            if peers:
                theirs, peer = min(peers)
                leads.append(theirs / ours)
                cells = f"{peer} | {theirs:.4g} | {leads[-1]:.2f}"
            print(f"| {task} | {ours:.4g} | {cells} |")
        if leads:
            print(f"\ngeomean lead {statistics.geometric_mean(leads):.2f}, worst {min(leads):.2f}")
