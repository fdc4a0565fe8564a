"""Embed sentences: ``embed.py FOLDER SENTENCE...`` prints the cosine similarity of each pair.

FOLDER holds a sentence transformer's ``model.onnx`` and ``tokenizer.json``. But for one import,
this is an ONNX Runtime script; only graphc heeds ``padding_mask``, and skips the padding.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import graphc as ort

MOST_TOKENS = 256


class Embedder:
    """Turns sentences into vectors of length 1."""

    def __init__(self, folder: Path, threads: int = 0) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = ort.InferenceSession(
            folder / "model.onnx", options, padding_mask="attention_mask"
        )
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(MOST_TOKENS)

    def __call__(self, sentences: Sequence[str]) -> NDArray[np.float32]:
        encodings = self.tokenizer.encode_batch(list(sentences))
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        offered = {
            "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(mask),
        }
        feed = {port.name: offered[port.name] for port in self.session.get_inputs()}
        states = self.session.run(None, feed)[0]
        sums = np.einsum("std,st->sd", states, mask.astype(np.float32))
        lengths = np.linalg.norm(sums, axis=1, keepdims=True)
        return np.asarray(sums / np.maximum(lengths, 1e-12), np.float32)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    vectors = Embedder(Path(sys.argv[1]))(sys.argv[2:])
    print(np.round(vectors @ vectors.T, 3))
