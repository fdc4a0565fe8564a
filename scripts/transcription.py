#!/usr/bin/env python3
"""Time Whisper beside CTranslate2: ``transcription.py CHECKPOINT CTRANSLATE2_FOLDER``.

Both encode 30 seconds of random features, and then pick 64 tokens greedily. The checkpoint must be
multilingual, with 80 mel bands.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from side_by_side import Scoreboard, in_own_process, milliseconds, open_session

FEATURES = 0.4 * np.random.default_rng(1).standard_normal((1, 80, 3000), np.float32)
# The start of an English transcript without timestamps, and the token that would end it.
PROMPT, END = [50258, 50259, 50359, 50363], 50257
TOKENS, ROUNDS = 64, 4


def on_graphc(path: Path, threads: int) -> Callable[[], object]:
    encoder = open_session("graphc", path, threads, part="encoder")
    carry = {"present.*": "past_key_values.*"}
    decoder = open_session("graphc", path, threads, part="decoder", carry=carry, last_only="logits")

    def transcribe() -> None:
        (frames,) = encoder.run(None, {"input_features": FEATURES})
        state, new = decoder.new_state(), PROMPT
        for _ in range(TOKENS):
            (logits,) = state.run(["logits"], {"input_ids": [new], "encoder_hidden_states": frames})
            new = [int(logits.argmax())]

    return transcribe


def on_ctranslate2(path: Path, threads: int) -> Callable[[], object]:
    import ctranslate2

    model = ctranslate2.models.Whisper(str(path), intra_threads=threads)
    # It gives at most half of `max_length`.
    settings = {"beam_size": 1, "max_length": 2 * TOKENS, "suppress_tokens": [END]}
    features = ctranslate2.StorageView.from_array(FEATURES)
    return lambda: model.generate(features, [PROMPT], **settings)


def best_time(prepare: Callable[[], Callable[[], object]]) -> float:
    transcribe = prepare()
    return min(milliseconds(transcribe) for _ in range(ROUNDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    args, board = parser.parse_args(), Scoreboard()
    turns = ("graphc", on_graphc, args.checkpoint), ("CTranslate2", on_ctranslate2, args.peer)
    for name, engine, path in turns:
        ms = in_own_process(partial(best_time, partial(engine, path, args.threads)))
        board.add(args.checkpoint.name, name, ms)
    board.print()


if __name__ == "__main__":
    main()
