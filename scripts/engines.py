"""One way to call graphc and its peers, and one way to compare their outputs."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Both peers report usage by default.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

Tensors = dict[str, NDArray[Any]]
GRAPHC = shlex.split(os.environ.get("GRAPHC", "target/release/graphc"))


class Refused(Exception):
    """The engine declined the model or its inputs, with a message."""


class Crashed(Exception):
    """The engine panicked, hung or died of a signal."""


def load(path: Path) -> Tensors:
    with np.load(path) as archive:
        return dict(archive)


def graphc(*args: str | Path, timeout: float = 600) -> str:
    """Run the CLI and return its standard output. Status 1 is a refusal."""
    try:
        done = subprocess.run(
            [*GRAPHC, *args], capture_output=True, text=True, timeout=timeout, check=False
        )
    except subprocess.TimeoutExpired as error:
        raise Crashed(f"no answer in {timeout:.0f} s") from error
    message = " ".join(done.stderr.split())[:200]
    if done.returncode == 1:
        raise Refused(message)
    if done.returncode != 0:
        raise Crashed(f"status {done.returncode}: {message}")
    return done.stdout


def run_graphc(model: Path, inputs: Tensors, flags: Sequence[str] = ()) -> Tensors:
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "in.npz"), Path(scratch, "out.npz")
        np.savez(source, allow_pickle=False, **inputs)
        graphc("run", model, "--input", source, "--output", target, *flags)
        return load(target)


def onnxruntime(model: Path, inputs: Tensors, threads: int) -> Callable[[], Tensors]:
    """Prepare ONNX Runtime with every graph optimisation on."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    unsigned = model.with_suffix(".u8.onnx")
    session = ort.InferenceSession(unsigned if unsigned.exists() else model, options)
    names = [output.name for output in session.get_outputs()]
    return lambda: dict(zip(names, session.run(names, inputs), strict=True))


def openvino(
    model: Path, inputs: Tensors, threads: int, precision: str = "f32"
) -> Callable[[], Tensors]:
    """Prepare OpenVINO with static shapes, in f32 unless told (its default may be bf16)."""
    import openvino as ov

    core = ov.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(value.shape) for name, value in inputs.items()})
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    compiled = core.compile_model(graph, "CPU", config)
    request = compiled.create_infer_request()
    request.infer(inputs)
    views = {
        name: request.get_tensor(port).data
        for port in compiled.outputs
        for name in port.get_names()
    }

    def call() -> Tensors:
        request.infer(share_outputs=True)
        return views

    return call


Peer = Callable[[Path, Tensors, int], Callable[[], Tensors]]
PEERS: dict[str, Peer] = {"onnxruntime": onnxruntime, "openvino": openvino}


def mismatch(got: Tensors, want: Tensors, rtol: float, atol: float) -> str | None:
    """Say how the outputs differ, if they do. Integers must match exactly."""
    for name, right in want.items():
        if name not in got:
            return f"{name} is missing"
        value = got[name]
        if (value.dtype, value.shape) != (right.dtype, right.shape):
            return f"{name} is {value.dtype}{value.shape}, not {right.dtype}{right.shape}"
        if right.dtype.kind == "f":
            same = np.isclose(value, right, rtol, atol, equal_nan=True)
        else:
            same = value == right
        if not np.all(same):
            at = np.unravel_index(np.argmin(same), right.shape)
            return f"{name}{[int(i) for i in at]} is {value[at]}, not {right[at]}"
    return None
