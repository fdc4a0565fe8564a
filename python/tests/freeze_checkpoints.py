"""Store what transformers gives for the tests' checkpoints, so that the tests need no torch.

Run it after changing ``checkpoints.py``. It needs torch, transformers 5.27 and compressed-tensors.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from checkpoints import DECODERS, EXPECTED, IDS, MASK, POSITIONS, STEPS, WHISPERS, Checkpoint
from transformers import AutoModelForCausalLM, AutoModelForSpeechSeq2Seq


def load(loader: Any, checkpoint: Checkpoint) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        model, report = loader.from_pretrained(
            checkpoint.write(Path(folder)), dtype=torch.float32, output_loading_info=True
        )
    assert not any(report.values()), (checkpoint.config, report)
    return model


def decode(checkpoint: Checkpoint) -> torch.Tensor:
    """The logits, step by step, since dynamic scaling depends on the steps."""
    model, cache, logits = load(AutoModelForCausalLM, checkpoint), None, []
    for step in STEPS:
        result = model(
            input_ids=torch.tensor(IDS[:, step]),
            attention_mask=torch.tensor(MASK[:, : step.stop]),
            position_ids=torch.tensor(POSITIONS[:, step]),
            cache=cache,
        )
        cache = result.cache
        logits.append(result.logits)
    return torch.cat(logits, 1)


@torch.no_grad()
def main() -> None:
    expected = {name: decode(checkpoint) for name, checkpoint in DECODERS.items()}
    for name, checkpoint in WHISPERS.items():
        model = load(AutoModelForSpeechSeq2Seq, checkpoint)
        result = model(torch.tensor(checkpoint.features()), decoder_input_ids=torch.tensor(IDS))
        expected[name] = result.logits
        expected[f"{name}, encoded"] = result.encoder_last_hidden_state
    np.savez_compressed(EXPECTED, **{name: x.numpy() for name, x in expected.items()})


if __name__ == "__main__":
    main()
