#!/usr/bin/env python3
"""Time a decoder's prompts and tokens: ``chat.py MODEL [PEER...]``.

MODEL is what graphc opens: an ONNX file or a checkpoint. Each PEER is the same model as a .gguf
file for llama.cpp, or a folder for onnxruntime-genai or CTranslate2. graphc computes only the last
logits and keeps an f16 cache, as llama.cpp does. A figure is the best of the rounds.
"""

from __future__ import annotations

import argparse
import copy
import json
import resource
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from side_by_side import Scoreboard, in_own_process, milliseconds, open_session

Read = Callable[[list[int]], Any]
"""A conversation, which reads more tokens."""
Times = dict[str, float]

CARRY = {"present.*": "past_key_values.*"}
PROMPTS = (128, 1024)
# So many tokens are timed at each context.
TOKENS = 32
CONVERSATIONS = 8


def text(start: int, stop: int) -> list[int]:
    return [300 + position * 7919 % 20000 for position in range(start, stop)]


class Conversation:
    def __init__(self, session: Any) -> None:
        self.state, self.length = session.new_state(), 0
        self.takes_positions = any(port.name == "position_ids" for port in session.get_inputs())

    def feed(self, tokens: list[int]) -> dict[str, Any]:
        self.length += len(tokens)
        feed = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, self.length), int)}
        positions = np.arange(self.length - len(tokens), self.length)[None]
        return feed | {"position_ids": positions} if self.takes_positions else feed

    def __call__(self, tokens: list[int]) -> Any:
        return self.state.run(["logits"], self.feed(tokens))[0]

    def branch(self) -> Conversation:
        other = copy.copy(self)
        other.state = copy.copy(self.state)
        return other


def time_conversations(begin: Callable[[], Read], contexts: list[int]) -> Times:
    # Two conversations of other lengths get every compilation done.
    for length in 9, 14:
        read = begin()
        for count in length, 2, 1, 1, 1:
            read(text(0, count))
    times = {f"prompt of {n}": milliseconds(begin(), text(0, n)) for n in PROMPTS}
    read, length = begin(), 0
    for context in contexts:
        for start in range(length, context, max(PROMPTS)):
            read(text(start, min(context, start + max(PROMPTS))))
        steps = [milliseconds(read, [token]) for token in text(context, context + TOKENS)]
        times[f"token at {context}"], length = statistics.median(steps), context + TOKENS
    return times


def on_graphc(path: Path, threads: int, contexts: list[int]) -> Times:
    session = open_session("graphc", path, threads, carry=CARRY, last_only="logits", kv_cache="f16")
    times = time_conversations(partial(Conversation, session), contexts)
    print(f"graphc's peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")

    batch = [Conversation(session)]
    batch[0](text(0, 100))
    batch += [batch[0].branch() for _ in range(CONVERSATIONS - 1)]
    for index, conversation in enumerate(batch):
        conversation(text(index, 2 + 9 * index))
    alone, together = [], []
    for token in text(0, TOKENS):
        alone.append(milliseconds(batch[CONVERSATIONS // 2], [token]))
        steps = [(x.state, x.feed([token])) for x in batch]
        together.append(milliseconds(session.run_batch, steps))
    return times | {
        "token of one conversation": statistics.median(alone),
        f"token of {CONVERSATIONS}, for each": statistics.median(together) / CONVERSATIONS,
    }


def on_llama_cpp(path: Path, threads: int, contexts: list[int], *, flash: bool) -> Times:
    from llama_cpp import Llama

    size = max(*contexts, *PROMPTS) + 2 * TOKENS
    counts = {"n_threads": threads, "n_threads_batch": threads, "n_ctx": size}
    model = Llama(str(path), flash_attn=flash, verbose=False, **counts)

    def begin() -> Read:
        model.reset()
        return lambda tokens: model.eval(tokens)

    return time_conversations(begin, contexts)


def on_genai(path: Path, threads: int, contexts: list[int]) -> Times:
    import onnxruntime_genai as genai

    config, settings = genai.Config(str(path)), {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": settings}}}))
    model = genai.Model(config)
    search = genai.GeneratorParams(model)
    search.set_search_options(max_length=max(*contexts, *PROMPTS) + 2 * TOKENS)

    def begin() -> Read:
        generator = genai.Generator(model, search)
        return lambda tokens: (generator.append_tokens(tokens), generator.get_logits())

    return time_conversations(begin, contexts)


def on_ctranslate2(path: Path, threads: int, contexts: list[int]) -> Times:
    """It has no call that adds tokens to a conversation, so only its prompts are timed."""
    import ctranslate2

    model = ctranslate2.Generator(str(path), intra_threads=threads)
    vocabulary = json.loads((path / "vocabulary.json").read_text(encoding="utf-8"))

    def first_token(length: int) -> None:
        list(model.generate_tokens([vocabulary[x] for x in text(0, length)], max_length=1))

    first_token(9)
    return {f"prompt of {length}": milliseconds(first_token, length) for length in PROMPTS}


def engines_for(path: Path) -> list[tuple[str, Callable[..., Times]]]:
    if path.suffix == ".gguf":
        return [("llama.cpp", partial(on_llama_cpp, flash=flash)) for flash in (False, True)]
    is_genai = (path / "genai_config.json").exists()
    return [("onnxruntime-genai", on_genai) if is_genai else ("CTranslate2", on_ctranslate2)]


def check(path: Path, context: int) -> bool:
    """Whether an exact cache gives the logits of one run on the whole text."""
    session = open_session("graphc", path, 0, last_only="logits")
    feed = Conversation(session).feed(text(0, context))
    for port in session.get_inputs():
        if port.name.startswith("past_key_values."):
            _, heads, _, width = port.shape
            feed[port.name] = np.zeros((1, heads, 0, width), np.float32)
    (expected,) = session.run(["logits"], feed)
    results = {}
    for threads, cuts in (1, [context - 1]), (2, [context - 1]), (2, [1, 257, 700, context - 3]):
        read = Conversation(open_session("graphc", path, threads, carry=CARRY, last_only="logits"))
        pieces = zip([0, *cuts], [*cuts, context], strict=True)
        logits = results[threads, len(cuts)] = [read(text(*piece)) for piece in pieces][-1]
        distance = np.abs(logits - expected).max() / np.abs(expected).max()
        print(f"context {context}, {threads} thread(s), cut at {cuts}: distance {distance:.1e}")
        if not distance < 1e-4:
            return False
    return np.array_equal(results[1, 1], results[2, 1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("peers", nargs="*", type=Path, metavar="PEER")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048], metavar="N")
    parser.add_argument("--check", type=int, metavar="N", help="time nothing, but compare the "
                        "logits at this context with those of a run without a state")  # fmt: skip
    args = parser.parse_args()
    if args.check:
        return int(not check(args.model, args.check))
    turns = [(*engine, path) for path in args.peers for engine in engines_for(path)]
    board = Scoreboard()
    for name, job, path in args.rounds * [("graphc", on_graphc, args.model), *turns]:
        times = in_own_process(partial(job, path, args.threads, sorted(args.contexts)))
        for task, ms in times.items():
            board.add(task, name, ms)
    board.print()
    return 0


if __name__ == "__main__":
    sys.exit(main())
