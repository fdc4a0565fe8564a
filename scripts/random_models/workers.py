"""Judges cases in worker processes, so that an engine that crashes or hangs ends only its case."""

from __future__ import annotations

import multiprocessing
import os
import time
import traceback
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait

import numpy as np

from .case import draw_case
from .coverage import features
from .draft import Oracle
from .engines import Settings
from .judge import Ruling, Verdict, judge

PATIENCE = {None: 300.0, Oracle.RUNTIME: 30.0, Oracle.REFERENCE: 10.0}
"""The seconds that graphc and each oracle get for a case."""


@dataclass(frozen=True)
class Task:
    family: str
    seed: int
    without: frozenset[Oracle] = frozenset()
    """The oracles that have crashed on it."""


@dataclass(frozen=True)
class Report:
    task: Task
    ruling: Ruling
    features: frozenset[str] = frozenset()
    seconds: float = 0.0


def _serve(pipe: Connection, settings: Settings) -> None:
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    while True:
        task, start = pipe.recv(), time.process_time()
        try:
            case = draw_case(task.family, task.seed)
            ruling, used = judge(case, settings, set(task.without), pipe.send), features(case)
        except Exception:
            ruling, used = Ruling(Verdict.CRASHED, traceback.format_exc(-2)), frozenset()
        pipe.send(Report(task, ruling, used, time.process_time() - start))


class _Worker:
    def __init__(self, settings: Settings, task: Task) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, settings), daemon=True)
        self.process.start()
        theirs.close()
        self.begin(task)

    def begin(self, task: Task) -> None:
        self.task = task
        self.enter(None)
        self.pipe.send(task)

    def enter(self, oracle: Oracle | None) -> None:
        self.oracle, self.deadline = oracle, time.monotonic() + PATIENCE[oracle]

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def judge_all(tasks: Iterable[Task], settings: Settings, jobs: int) -> Iterator[Report]:
    """A report for each task, in the order in which they end."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    waiting = iter(tasks)
    workers = [_Worker(settings, task) for _, task in zip(range(jobs), waiting, strict=False)]
    while workers:
        ready = wait([worker.pipe for worker in workers], timeout=1)
        for worker in list(workers):
            if worker.pipe not in ready and time.monotonic() < worker.deadline:
                continue
            try:
                if worker.pipe not in ready:
                    raise TimeoutError
                message = worker.pipe.recv()
            except (EOFError, OSError) as error:
                worker.stop()
                workers.remove(worker)
                task: Task | None = worker.task
                if worker.oracle:
                    task = replace(worker.task, without=worker.task.without | {worker.oracle})
                else:
                    hung = isinstance(error, TimeoutError)
                    reason = "it hung" if hung else f"exit status {worker.process.exitcode}"
                    yield Report(worker.task, Ruling(Verdict.CRASHED, reason))
                    task = next(waiting, None)
                workers += [_Worker(settings, task)] if task else []
                continue
            if not isinstance(message, Report):
                worker.enter(message)
                continue
            if task := next(waiting, None):
                worker.begin(task)
            else:
                worker.stop()
                workers.remove(worker)
            yield message
