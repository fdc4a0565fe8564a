#!/usr/bin/env python3
"""Fill fuzz/corpus/ with small valid files, for the fuzzer to damage."""

from __future__ import annotations

import copy
import json
import random
import shutil
from pathlib import Path

import numpy as np
import onnx

from conformance import in_scope

ROOT = Path(__file__).resolve().parent.parent
LARGEST_MODEL = 3000


def folder(target: str, *patterns: str) -> Path:
    """The target's corpus, with a copy of the repository's files that match."""
    corpus = ROOT / "fuzz" / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    for path in (path for pattern in patterns for path in ROOT.glob(pattern)):
        shutil.copy(path, corpus / f"{path.parent.name}-{path.name}")
    return corpus


def operator_cases(corpus: Path) -> None:
    """Each case with its integers as constants, so that axes and shapes get damaged too."""
    for case, original, inputs, _ in in_scope():
        model = copy.deepcopy(original)
        for position, (name, array) in enumerate(inputs.items()):
            if position > 0 and (array.dtype.kind != "f" or array.size <= 8):
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        if len(case.name) % 3 == 0 and model.graph.input:
            for dim in model.graph.input[0].type.tensor_type.shape.dim[:1]:
                dim.dim_param = "n"
        for output in model.graph.output:
            output.ClearField("type")
        model.ClearField("producer_name")
        model.graph.ClearField("name")
        if model.ByteSize() <= LARGEST_MODEL:
            (corpus / f"{case.name}.onnx").write_bytes(model.SerializeToString())


def timings_that_grow_a_tree(corpus: Path) -> None:
    generator = random.Random(0)
    rows = ["version,cpu,isa,question,features,choice,nanoseconds"]
    for cycles in range(1000, 25000, 1500):
        for choice, time in (("one", cycles), ("all", 10000)):
            noisy = time * generator.uniform(1, 1.1)
            rows.append(f"1,c,avx2,threads,cycles={cycles} units=2,{choice},{noisy:.1f}")
    (corpus / "tree.csv").write_text("\n".join(rows))
    (corpus / "semicolons.csv").write_text("\r\n".join(rows).replace(",", ";").replace(".", ","))
    others = {
        "pad-mm": ("m=3 k=9 n=7", "none", "pad"),
        "gemm-tile": ("n=70 lanes=8", "6x16", "4x24"),
        "gemm-blocking": ("m=9 k=64 l2=9", "8x64", "4x32"),
    }
    for topic, (shape, *choices) in others.items():
        lines = [f"1,c,avx2,{topic},{shape},{choice},{9 + i}" for i, choice in enumerate(choices)]
        (corpus / f"{topic}.csv").write_text("\n".join([rows[0], *lines]))


def small_tensors(corpus: Path) -> None:
    array = np.arange(6, dtype=np.int16).reshape(2, 3)
    np.savez(corpus / "stored.npz", x=array)
    np.savez_compressed(corpus / "deflated.npz", x=array.T, y=array.astype(">f4"))
    header = json.dumps({"x": {"dtype": "I16", "shape": [2, 3], "data_offsets": [0, 12]}}).encode()
    contents = len(header).to_bytes(8, "little") + header + array.tobytes()
    (corpus / "small.safetensors").write_bytes(contents)


if __name__ == "__main__":
    folder("gir", "examples/*.gir", "tests/regressions/*", "*/tests/*/*.gir")
    folder("heuristic", "heuristics/tests/samples/*.json")
    timings_that_grow_a_tree(folder("timings", "heuristics/tests/samples/*.csv"))
    small_tensors(folder("tensors", "tests/cli/data/*"))
    operator_cases(folder("onnx"))
