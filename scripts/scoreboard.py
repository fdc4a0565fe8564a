#!/usr/bin/env python3
"""Time graphc beside ONNX Runtime and OpenVINO: ``scoreboard.py FOLDER...``.

Each FOLDER comes from make_models.py or make_operators.py; $GRAPHC names the binary.
Engines take turns, each in a process of its own, and an engine's figure is the best of
its rounds' medians. "lead" is the fastest peer's time over graphc's. A workload with a
wrong output gets no figure, and fails the run.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines import PEERS, Crashed, Refused, graphc, load, run_graphc


def distance(got: NDArray[Any], want: NDArray[Any]) -> float:
    """Relative L2 error."""
    if got.shape != want.shape:
        return math.inf
    return float(np.linalg.norm(got - want.astype(np.float64)) / np.linalg.norm(want))


def verify(folder: Path, flags: list[str]) -> None:
    """Raise ValueError unless graphc computes the workload's outputs."""
    got = run_graphc(folder / "model.onnx", load(folder / "inputs.npz"), flags)
    want = load(folder / "expected.npz")
    if missing := want.keys() - got.keys():
        raise ValueError(f"output {min(missing)} is missing")
    twin = folder.with_name(folder.name.replace("-w8a8", "").replace("-int8", ""))
    exact = load(twin / "expected.npz")
    for name, value in want.items():
        if twin == folder:
            limit = 1e-4 if value.dtype.kind == "f" else 1e-3
        elif "decode" in folder.name:
            limit = 0.2  # one token is too small a sample for the rule below
        else:
            # One flipped rounding spreads through a quantised network, so correct
            # engines disagree. They do stay about equally near the f32 model.
            slack = 1.25 if name == next(iter(want)) else 2.0
            limit = slack * distance(value, exact[name])
        error = distance(got[name], exact[name])
        if not error <= limit:
            raise ValueError(f"{name}: error {error:.2g} is over {limit:.2g}")


def time_peer(peer: str, folder: Path, threads: int, seconds: float) -> float:
    call = PEERS[peer](folder / "model.onnx", load(folder / "inputs.npz"), threads)
    return median_ms(call, seconds)


def median_ms(call: Callable[[], object], seconds: float) -> float:
    call()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def time_graphc(folder: Path, flags: list[str], seconds: float) -> float:
    files = (folder / "model.onnx", "--input", folder / "inputs.npz")
    start = time.perf_counter()
    text = graphc("bench", *files, *flags, "--seconds", str(seconds), "--json")
    wall_ms, report = 1e3 * (time.perf_counter() - start), json.loads(text)
    claimed_ms = report["runs"] * report["median_ms"]
    if not 500 * seconds <= claimed_ms <= 1.25 * wall_ms:
        raise ValueError(f"its runs add up to {claimed_ms:.0f} ms, in {wall_ms:.0f} ms")
    return float(report["median_ms"])


def measure(folder: Path, args: argparse.Namespace) -> dict[str, float]:
    flags = ["--threads", str(args.threads), *(["--isa", args.isa] if args.isa else [])]
    best = dict.fromkeys([*PEERS, "graphc"], math.inf)
    if not args.peers_only:
        verify(folder, flags)
    for _ in range(args.rounds):
        for peer in PEERS:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                job = process.submit(time_peer, peer, folder, args.threads, args.seconds)
            if job.exception():
                raise ValueError(f"{peer} failed: {job.exception()}")
            best[peer] = min(best[peer], job.result())
        if not args.peers_only:
            best["graphc"] = min(best["graphc"], time_graphc(folder, flags, args.seconds))
    return best


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--isa", help="caps graphc alone, not the peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--peers-only", action="store_true")
    parser.add_argument("--mean", type=float, default=0, help="least geomean lead")
    parser.add_argument("--worst", type=float, default=0, help="least single lead")
    args = parser.parse_args()

    print("| workload | ONNX Runtime ms | OpenVINO ms | graphc ms | lead |")
    print("|---|---|---|---|---|")
    leads, failures = [], 0
    for folder in args.folders:
        try:
            best = measure(folder, args)
        except (Refused, Crashed, ValueError) as error:
            failures += 1
            print(f"| {folder.name} | | | {error} | |", flush=True)
            continue
        leads.append(min(best[peer] for peer in PEERS) / best["graphc"])
        cells = " | ".join(f"{ms:.4g}" for ms in best.values())
        print(f"| {folder.name} | {cells} | {leads[-1]:.2f} |", flush=True)
    if args.peers_only:
        return int(failures > 0)
    mean = statistics.geometric_mean(leads) if leads else 0.0
    worst = min(leads, default=0.0)
    print(f"\ngeomean lead {mean:.2f}, worst {worst:.2f}, {failures} wrong or not run")
    return int(failures > 0 or mean < args.mean or worst < args.worst)


if __name__ == "__main__":
    sys.exit(main())
