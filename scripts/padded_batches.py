#!/usr/bin/env python3
"""Check ``padding_mask`` and ``last_only`` on exports of many architectures, beside ONNX Runtime.

Each is a small model of transformers with random weights, from both of PyTorch's exporters and
after ONNX Runtime's optimiser. A cell of the table counts the GEMMs that skip rows, and gives the
greatest distance from ONNX Runtime. It needs torch and transformers.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import graphc

SIZES = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 96, "pad_token_id": 0}
DECODER = {"num_key_value_heads": 2, "use_cache": False}
# Each name gives a model type, the head on it, and its settings.
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "bert": ("bert", "", {}),
    "bert-pooled": ("bert", "mean", {}),
    "bert-classifier": ("bert", "ForSequenceClassification", {}),
    "roberta": ("roberta", "", {}),
    "distilbert": ("distilbert", "", {"hidden_dim": 96}),
    "albert": ("albert", "", {"embedding_size": 32}),
    "mpnet": ("mpnet", "", {}),
    "deberta": ("deberta-v2", "", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "modernbert": ("modernbert", "", {"local_attention": 8, "bos_token_id": 1, "eos_token_id": 2}),
    "t5": ("t5", "ForTextEncoding", {"d_kv": 16, "d_ff": 96}),
    "gpt2": ("gpt2", "ForCausalLM", {"use_cache": False}),
    "llama": ("llama", "ForCausalLM", DECODER),
    "mistral": ("mistral", "ForCausalLM", DECODER | {"sliding_window": 6}),
    "convbert": ("convbert", "", {"embedding_size": 64}),
    "mobilebert": ("mobilebert", "", {"embedding_size": 32, "intra_bottleneck_size": 32}),
    "fnet": ("fnet", "", {}),
}
INPUTS = ["input_ids", "attention_mask"]
PADDING: dict[str, Any] = {"padding_mask": "attention_mask"}
LAST: dict[str, Any] = {"last_only": ["y"]}
TOLERANCE = 1e-4


def export(name: str, dynamo: bool, path: Path) -> None:
    import torch
    import transformers

    kind, head, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings, initializer_range=0.1)
    model = getattr(transformers, f"AutoModel{head.removeprefix('mean')}").from_config(config)

    class Main(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            y = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
            if head != "mean":
                # An exporter drops an input that nothing reads.
                return y + 0 * attention_mask[..., None] if kind == "fnet" else y
            weights = attention_mask.unsqueeze(-1).expand(y.size()).float()
            return (y * weights).sum(1) / weights.sum(1).clamp(min=1e-9)

    is_kept = torch.arange(11) < torch.tensor([[11], [5], [8]])
    example = torch.randint(3, 300, (3, 11)), is_kept.long()
    axes = {0: "batch", 1: "length"}
    shapes: dict[str, Any] = {"dynamic_axes": dict.fromkeys(INPUTS, axes), "opset_version": 17}
    if dynamo:
        shapes = {"dynamic_shapes": [axes, axes], "external_data": False, "verbose": False}
    names: dict[str, Any] = {"input_names": INPUTS, "output_names": ["y"]}
    torch.onnx.export(Main().eval(), example, path, dynamo=dynamo, **names, **shapes)


def optimise(source: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", num_heads=4, hidden_size=64).save_model_to_file(str(path))


def files(folder: Path, names: list[str]) -> Iterator[Path]:
    """Makes the files that are missing. One that its tool can't make is left out."""
    for name in names:
        script, dynamo, fused = (folder / f"{name}.{x}.onnx" for x in ("script", "dynamo", "fused"))
        for path in script, dynamo, fused:
            try:
                if path == fused and not path.exists():
                    optimise(script if script.exists() else dynamo, path)
                elif not path.exists():
                    export(name, path == dynamo, path)
            except Exception as error:
                print(f"{path.stem} can't be made: {str(error)[:100]!r}", file=sys.stderr)
            else:
                yield path


def feeds() -> Iterator[dict[str, NDArray[np.int64]]]:
    """Padding on the right, on the left, with holes, with a blank row, and none."""
    rng = np.random.default_rng(0)
    for batch, length in (4, 19), (3, 64), (1, 7), (5, 33):
        right = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
        holes = right & (rng.random((batch, length)) < 0.7)
        blank = right & (np.arange(batch) != batch // 2)[:, None]
        for mask in right, right[:, ::-1], holes, blank, np.ones_like(right):
            ids = np.where(mask, rng.integers(3, 300, (batch, length)), 0)
            yield dict(zip(INPUTS, (ids, mask.astype(np.int64)), strict=True))


def as_read(y: NDArray[Any], mask: NDArray[Any], options: dict[str, Any]) -> NDArray[Any]:
    """What the options are to make of the model's own result."""
    if y.ndim < 3:
        return y
    is_kept = mask != 0 if "padding_mask" in options else np.ones_like(mask, bool)
    y = np.where(is_kept[..., None], y, 0)
    last = (is_kept * np.arange(mask.shape[1])).max(1)
    return y[np.arange(len(y)), last, None] if "last_only" in options else y


def judge(path: Path, options: dict[str, Any]) -> tuple[bool, str]:
    """Whether every result is ONNX Runtime's, and a cell of the table."""
    peer, ours = onnxruntime.InferenceSession(path), graphc.InferenceSession(path, **options)
    if "last_only" in options and peer.run(None, next(feeds()))[0].ndim < 3:
        return True, ""
    distances, shapes = [], set()
    for feed in feeds():
        expected = as_read(peer.run(None, feed)[0], feed["attention_mask"], options)
        actual = ours.run(None, feed)[0]
        shapes.add(feed["input_ids"].shape)
        if actual.shape != expected.shape or (np.isnan(actual) > np.isnan(expected)).any():
            return False, "wrong"
        distances.append(np.nan_to_num(np.abs(actual - expected)).max())
    counts = re.findall(r"all but .*, in (\d+) GEMM", ours.explain(feed))
    is_right = max(distances) <= TOLERANCE and ours.compilations() <= len(shapes)
    cell = f"{sum(map(int, counts))}, {max(distances):.0e}"
    return is_right, cell if is_right else f"wrong: {cell}, {ours.compilations()} compilations"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the exports are kept")
    parser.add_argument("names", nargs="*", default=list(MODELS), metavar="NAME")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    onnxruntime.set_default_logger_severity(3)
    print("| file | no option | padding_mask | last_only | both |\n|---|---|---|---|---|")
    verdicts = []
    for path in files(args.folder, args.names):
        row = [judge(path, options) for options in ({}, PADDING, LAST, PADDING | LAST)]
        print("|", path.stem, "|", " | ".join(cell for _, cell in row), "|", flush=True)
        verdicts += [is_right for is_right, _ in row]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
