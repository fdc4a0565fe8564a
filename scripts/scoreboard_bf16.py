#!/usr/bin/env python3
"""Compare ``--precision bf16`` with OpenVINO's bf16 mode: ``scoreboard_bf16.py FOLDER...``.

The error is the relative L2 distance of the first output from the f32 model's. It fails
unless graphc is ahead on every workload, with no larger error.
"""

from __future__ import annotations

import argparse
import math
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from engines import Tensors, load, openvino, run_graphc
from scoreboard import distance, median_ms, time_graphc


def error(folder: Path, got: Tensors) -> float:
    name, want = next(iter(load(folder / "expected.npz").items()))
    return distance(got[name], want)


def measure_peer(folder: Path, threads: int, seconds: float) -> tuple[float, float]:
    """Return OpenVINO's milliseconds and error. Call it in a process of its own."""
    call = openvino(folder / "model.onnx", load(folder / "inputs.npz"), threads, "bf16")
    return median_ms(call, seconds), error(folder, call())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0)
    args = parser.parse_args()
    flags = ["--threads", str(args.threads), "--precision", "bf16"]

    print("| workload | OpenVINO ms | graphc ms | lead | OpenVINO error | graphc error |")
    print("|---|---|---|---|---|---|")
    losses = 0
    for folder in args.folders:
        outputs = run_graphc(folder / "model.onnx", load(folder / "inputs.npz"), flags)
        own_ms, own_error = math.inf, error(folder, outputs)
        peer_ms, peer_error = math.inf, math.inf
        for _ in range(args.rounds):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                job = process.submit(measure_peer, folder, args.threads, args.seconds)
            peer_ms, peer_error = min((peer_ms, peer_error), job.result())
            own_ms = min(own_ms, time_graphc(folder, flags, args.seconds))
        times = f"{peer_ms:.4g} | {own_ms:.4g} | {peer_ms / own_ms:.2f}"
        print(f"| {folder.name} | {times} | {peer_error:.2g} | {own_error:.2g} |", flush=True)
        losses += not (own_ms < peer_ms and own_error <= peer_error)
    return int(losses > 0)


if __name__ == "__main__":
    sys.exit(main())
