"""Chat with a Llama-style model such as SmolLM2: ``generate.py FOLDER [TURN...]``.

FOLDER holds ``tokenizer.json``, and ``model.onnx`` or a Hugging Face checkpoint. Without turns,
each line of standard input is one. The turn ``/undo`` takes back the one before it.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import graphc

END_OF_TURN = "<|im_end|>"


@dataclass
class Conversation:
    """All that the model has read of one conversation."""

    state: graphc.State
    length: int = 0


class Decoder:
    def __init__(self, folder: Path, *, f16_cache: bool = False) -> None:
        exported = folder / "model.onnx"
        self.session = graphc.InferenceSession(
            exported if exported.exists() else folder,
            carry={"present.*": "past_key_values.*"},
            last_only=["logits"],
            kv_cache="f16" if f16_cache else "exact",
        )
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.inputs = {port.name for port in self.session.get_inputs()}

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def feed(self, start: int, tokens: list[int]) -> dict[str, Any]:
        end = start + len(tokens)
        offered = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end, dtype=np.int64)[None],
        }
        return {name: array for name, array in offered.items() if name in self.inputs}

    def read(self, batch: Sequence[tuple[Conversation, list[int]]]) -> list[int]:
        """Has each conversation read more tokens, and gives the likeliest one to follow in each."""
        steps = [(own.state, self.feed(own.length, tokens)) for own, tokens in batch]
        outputs = self.session.run_batch(steps)
        for conversation, tokens in batch:
            conversation.length += len(tokens)
        return [int(logits.argmax()) for logits, *_ in outputs]

    def begin(self, system: str) -> Conversation:
        conversation = Conversation(self.session.new_state())
        self.read([(conversation, self.encode(f"<|im_start|>system\n{system}"))])
        return conversation

    def reply(
        self, conversations: Sequence[Conversation], turns: Sequence[str], most: int
    ) -> Iterator[tuple[int, str]]:
        """Each piece of each reply, with its number. One that has ended leaves the batch."""
        # Each prompt begins by ending the turn before it.
        prompt = f"{END_OF_TURN}\n<|im_start|>user\n{{}}{END_OF_TURN}\n<|im_start|>assistant\n"
        unread = {number: self.encode(prompt.format(turn)) for number, turn in enumerate(turns)}
        streams = [DecodeStream(skip_special_tokens=True) for _ in turns]
        end = self.tokenizer.token_to_id(END_OF_TURN)
        for written in range(most + 1):
            tokens = self.read([(conversations[number], new) for number, new in unread.items()])
            pairs = zip(unread, tokens, strict=True)
            unread = {number: [token] for number, token in pairs if token != end and written < most}
            if not unread:
                return
            for number, (token,) in unread.items():
                yield number, streams[number].step(self.tokenizer, token) or ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("turns", nargs="*", metavar="TURN")
    parser.add_argument("--apart", action="store_true", help="answer each turn alone, in one batch")
    parser.add_argument("--system", default="You are a helpful assistant.", metavar="TEXT")
    parser.add_argument("--max-tokens", type=int, default=256, metavar="N")
    parser.add_argument("--f16-cache", action="store_true", help="keep keys and values in f16")
    args = parser.parse_args()
    decoder = Decoder(args.folder, f16_cache=args.f16_cache)
    conversation, turns = decoder.begin(args.system), args.turns or map(str.strip, sys.stdin)

    if args.apart:
        # The branches share the pages of what they have read so far.
        turns = list(turns)
        branches, replies = [copy.deepcopy(conversation) for _ in turns], [""] * len(turns)
        for number, piece in decoder.reply(branches, turns, args.max_tokens):
            replies[number] += piece
        print(*replies, sep="\n")
        return

    lengths: list[int] = []
    for turn in turns:
        if turn == "/undo":
            conversation.length = lengths.pop() if lengths else conversation.length
            conversation.state.truncate(conversation.length)
            continue
        lengths.append(conversation.length)
        for _, piece in decoder.reply([conversation], [turn], args.max_tokens):
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    main()
