"""Embed each line of a text file on a Dask cluster, and save the vectors as a .npy file.

The model travels to the workers inside its pickled session, so they need the packages and no files.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster
from embed import Embedder

BATCH = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds model.onnx and tokenizer.json")
    parser.add_argument("text", type=Path)
    parser.add_argument("vectors", type=Path)
    parser.add_argument("--scheduler", help="its address (default: start local workers)")
    parser.add_argument("--workers", type=int, default=2, help="how many local ones")
    args = parser.parse_args()
    lines = args.text.read_text(encoding="utf-8-sig").splitlines()
    if not lines:
        parser.error(f"{args.text} is empty")

    cluster = args.scheduler or LocalCluster(
        n_workers=args.workers, threads_per_worker=1, dashboard_address=None
    )
    with Client(cluster) as client:
        client.upload_file(str(Path(__file__).with_name("embed.py")))
        # Dask has a thread for each core already.
        embedder = client.scatter(Embedder(args.folder, threads=1), broadcast=True, hash=False)
        batches = (lines[start : start + BATCH] for start in range(0, len(lines), BATCH))
        parts = [client.submit(Embedder.__call__, embedder, batch, pure=False) for batch in batches]
        np.save(args.vectors, np.concatenate(client.gather(parts)))
    if isinstance(cluster, LocalCluster):
        cluster.close()


if __name__ == "__main__":
    main()
