"""Runs a case on graphc and on ONNX Runtime."""

from __future__ import annotations

import ctypes
import os
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import helper

import graphc

from .case import Case, Feed
from .draft import code_of
from .dtypes import BF16, Array

Outcome = list[Array] | Exception
"""The outputs of one run, or why there are none."""


@dataclass(frozen=True)
class Settings:
    threads: int
    isa: str | None
    asks_both: bool
    """Whether the reference runs even where graphc and ONNX Runtime agree."""


def attempt(run: Callable[[Feed], list[Array]], feeds: list[Feed]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for feed in feeds:
        try:
            outcomes.append(run(feed))
        except Exception as error:
            outcomes.append(error)
    return outcomes


def run_graphc(case: Case, settings: Settings) -> list[list[Outcome]]:
    """The outcome of each run, once for each way in which the processes that run it differ."""
    options = graphc.SessionOptions(intra_op_num_threads=settings.threads)
    with tempfile.TemporaryDirectory() as folder:
        source = (
            case.save_model(Path(folder)) if case.is_in_file else case.model.SerializeToString()
        )
        try:
            session = graphc.InferenceSession(source, options, isa=settings.isa)
        except graphc.Error as error:
            return [[error] * len(case.drafts)]

        def run() -> list[Outcome]:
            return attempt(lambda feed: session.run(None, feed), case.feeds)

        if not case.broods:
            return [run()]
        reports = (report for _ in range(case.broods) for report in _in_children(run))
        return [pickle.loads(report) for report in dict.fromkeys(reports)]


def _in_children(run: Callable[[], list[Outcome]]) -> list[bytes]:
    """Forks four children that start to run at the same moment, and gives their pickled results."""
    gate, opener = os.pipe()
    children: list[tuple[int, int]] = []
    for _ in range(4):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                for end in (opener, reader, *(end for _, end in children)):
                    os.close(end)
                os.read(gate, 1)
                with open(writer, "wb") as pipe:
                    pickle.dump(run(), pipe)
            finally:
                os._exit(0)
        os.close(writer)
        children.append((child, reader))
    os.close(opener)
    os.close(gate)
    reports = []
    for child, reader in children:
        with open(reader, "rb") as pipe:
            reports.append(pipe.read())
        os.waitpid(child, 0)
    if not all(reports):
        raise ChildProcessError("a forked process died")
    return reports


def run_runtime(case: Case) -> list[Outcome]:
    """ONNX Runtime's optimiser is off, as its rewrites may lower the precision."""
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    # Otherwise sums of byte products saturate on CPUs without VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        session = onnxruntime.InferenceSession(
            case.model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
        )
    except Exception as error:
        return [error] * len(case.drafts)

    def run(feed: Feed) -> list[Array]:
        values = {name: _to_runtime(array) for name, array in feed.items()}
        return [_from_runtime(value) for value in session.run_with_ort_values(None, values)]

    return attempt(run, case.feeds)


def _to_runtime(array: Array) -> onnxruntime.OrtValue:
    if array.dtype != BF16:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(np.uint16)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, code_of(BF16))


def _from_runtime(value: onnxruntime.OrtValue) -> Array:
    """Copies the bytes, since ONNX Runtime makes no NumPy arrays of bf16."""
    size = value.tensor_size_in_bytes()
    content = ctypes.string_at(value.data_ptr(), size) if size else b""
    dtype = helper.tensor_dtype_to_np_dtype(value.element_type())
    return np.frombuffer(content, dtype).reshape(value.shape())
