"""Compare greedy tokens with transformers', in f32, on real checkpoints.

    python scripts/greedy_checkpoints.py SMOLLM2_FOLDER WHISPER_FOLDER SPEECH.wav

The speech is 16-bit mono at 16 kHz. It needs the graphc package, torch and transformers.
"""

from __future__ import annotations

import argparse
import sys
import wave
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

import graphc

CARRY = {"present.*": "past_key_values.*"}
QUESTIONS = ["What is a lighthouse?", "Write a Python function that reverses a string."]
TOKENS = 48

Step = Callable[[list[int]], Any]
"""Reads more tokens, and gives the logits that follow the last."""


def greedy(step: Step, prompt: list[int]) -> list[int]:
    tokens = [int(step(prompt).argmax())]
    while len(tokens) < TOKENS:
        tokens.append(int(step(tokens[-1:]).argmax()))
    return tokens


def reference(model: Any, name: str, **fixed: Any) -> Step:
    def step(tokens: list[int]) -> Any:
        result = model(**{name: torch.tensor([tokens])}, **fixed)
        fixed["cache"] = result.cache
        return result.logits[0, -1]

    return step


def ours(session: graphc.InferenceSession, **fixed: Any) -> Step:
    state, length = session.new_state(), 0

    def step(tokens: list[int]) -> Any:
        nonlocal length
        positions = np.arange(length, length := length + len(tokens))[None]
        others = fixed or {"position_ids": positions, "attention_mask": np.ones((1, length), "i8")}
        return state.run(["logits"], {"input_ids": np.array([tokens])} | others)[0][0, -1]

    return step


def agree(steps: tuple[Step, Step], prompt: list[int], tokenizer: Any) -> bool:
    expected, actual = (greedy(step, prompt) for step in steps)
    print("same" if actual == expected else "DIFFERENT", repr(tokenizer.decode(actual)))
    return actual == expected


def chat(folder: str) -> bool:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    session, verdicts = graphc.InferenceSession(folder, carry=CARRY), []
    for question in QUESTIONS:
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        verdicts.append(agree((reference(model, "input_ids"), ours(session)), prompt, tokenizer))
    return all(verdicts)


def transcribe(folder: str, path: str) -> bool:
    with wave.open(path) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        rate = file.getframerate()
    processor = transformers.AutoProcessor.from_pretrained(folder)
    features = np.asarray(processor(sound, sampling_rate=rate)["input_features"])
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder, dtype=torch.float32)
    encoded = model.get_encoder()(torch.from_numpy(features))
    encoder = graphc.InferenceSession(folder, part="encoder")
    decoder = graphc.InferenceSession(folder, part="decoder", carry=CARRY)
    steps = (
        reference(model, "decoder_input_ids", encoder_outputs=encoded),
        ours(decoder, encoder_hidden_states=encoder.run(None, {"input_features": features})[0]),
    )
    words = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    return agree(steps, processor.tokenizer.convert_tokens_to_ids(words), processor.tokenizer)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "decoder", "whisper", "speech":
        parser.add_argument(name)
    args = parser.parse_args()
    with torch.no_grad():
        return int(not all([chat(args.decoder), transcribe(args.whisper, args.speech)]))


if __name__ == "__main__":
    sys.exit(main())
