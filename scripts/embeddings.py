#!/usr/bin/env python3
"""Time sentence encoders on padded batches, beside ONNX Runtime: ``embeddings.py MODEL...``.

graphc is told of the padding mask. ONNX Runtime gets the same batches, and also each text alone.
The first model is the one in f32, from whose vectors each engine's distance is printed.
"""

from __future__ import annotations

import argparse
import itertools
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from side_by_side import Scoreboard, in_own_process, milliseconds, open_session

BATCH = 32
# A lognormal length with this median leaves about 70% of a batch as padding.
MEDIAN_TOKENS, SPREAD, MOST_TOKENS = 28, 0.85, 200
WARM_UP, TIMED = 2 * BATCH, 4 * BATCH


def feeds(size: int) -> list[dict[str, NDArray[np.int64]]]:
    rng = np.random.default_rng(1)
    lengths = (MEDIAN_TOKENS * rng.lognormal(0, SPREAD, WARM_UP + TIMED)).clip(4, MOST_TOKENS)
    texts = [rng.integers(2000, 12000, int(length)) for length in lengths]
    batches = []
    for first in range(0, len(texts), size):
        rows = itertools.zip_longest(*texts[first : first + size], fillvalue=0)
        ids = np.array(list(rows), np.int64).T.copy()
        mask = np.sign(ids)
        batches.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
    return batches


def embed(package: str, path: Path, threads: int, size: int) -> tuple[float, NDArray[Any]]:
    """The time for all but the first texts, and every text's vector."""
    keywords = {"padding_mask": "attention_mask"} if package == "graphc" else {}
    session, batches, sums = open_session(package, path, threads, **keywords), feeds(size), []

    def run(feed: dict[str, NDArray[np.int64]]) -> None:
        weights = feed["attention_mask"][:, None].astype(np.float32)
        sums.extend((weights @ session.run(None, feed)[0])[:, 0])

    times = [milliseconds(run, feed) for feed in batches]
    return sum(times[WARM_UP // size :]), sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    _, exact = in_own_process(partial(embed, "onnxruntime", args.models[0], args.threads, 1))
    board, ways = Scoreboard(), {BATCH: "the same batches", 1: "the peer unbatched"}
    for path in args.models:
        name, distances = path.parent.name, {}
        for package, size in args.rounds * [("graphc", BATCH), *(("onnxruntime", n) for n in ways)]:
            ms, vectors = in_own_process(partial(embed, package, path, args.threads, size))
            distance = np.linalg.norm(vectors - exact, axis=1).mean()
            distances[f"{package} on {size}"] = f"{distance:.2g}"
            for way in ways.values() if package == "graphc" else [ways[size]]:
                board.add(f"{name}, {way}", package, ms)
        print(f"{name}: mean distance from the f32 vectors: {distances}")
    board.print()


if __name__ == "__main__":
    main()
