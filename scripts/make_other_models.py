#!/usr/bin/env python3
"""Build more real models: ``make_other_models.py OUT_DIR [NAME...]``.

The folders have the format of ``make_models.py``. They show whether speed and coverage carry
over to files that graphc was not tuned on: both PyTorch exporters, and ONNX Runtime's own
optimiser and quantisers.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

import make_models
from make_models import (
    MODEL,
    PARAGRAPH,
    Tensors,
    build,
    load_tensors,
    save,
    seeded_image,
    static_int8,
)


class FirstOutput(torch.nn.Module):
    """Calls a transformers model with keyword arguments, and keeps its main result."""

    def __init__(self, model: torch.nn.Module, names: Sequence[str], **fixed: Any) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, list(names), fixed

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.fixed)[0]


def export(module: torch.nn.Module, inputs: Tensors, folder: Path, *, dynamo: bool) -> Tensors:
    """Export with the torch.export-based exporter, or with the TorchScript one."""
    example = tuple(torch.from_numpy(array) for array in inputs.values())
    if dynamo:
        make_models.export(module, example, folder, list(inputs), ["y"])
    else:
        names: dict[str, Any] = {"input_names": list(inputs), "output_names": ["y"]}
        torch.onnx.export(module.eval(), example, folder / MODEL, dynamo=False, **names)
    return inputs


def tokens(name: str, length: int) -> Tensors:
    from transformers import AutoTokenizer

    ids = np.array([AutoTokenizer.from_pretrained(name)(PARAGRAPH).input_ids[:length]], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def whisper_decoder(folder: Path) -> Tensors:
    """Sixteen tokens that attend to the encoder's result."""
    from transformers import WhisperModel

    encoded = load_tensors(build("whisper-tiny-encoder", folder.parent) / "expected.npz")
    inputs = {
        "input_ids": np.array([[50258, 50259, 50359, 50363, *range(400, 412)]], np.int64),
        "encoder_hidden_states": encoded["last_hidden_state"],
    }
    decoder = WhisperModel.from_pretrained(make_models.WHISPER, dtype=torch.float32).decoder
    return export(FirstOutput(decoder, list(inputs), use_cache=False), inputs, folder, dynamo=True)


def distilgpt2(folder: Path) -> Tensors:
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    model, inputs = AutoModelForCausalLM.from_pretrained(name), tokens(name, 32)
    return export(FirstOutput(model, list(inputs), use_cache=False), inputs, folder, dynamo=True)


def dinov2(folder: Path) -> Tensors:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small")
    inputs = {"pixel_values": seeded_image(0)}
    return export(FirstOutput(model, list(inputs)), inputs, folder, dynamo=False)


def resnet50(folder: Path) -> Tensors:
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    return export(model, {"image": seeded_image(0)}, folder, dynamo=False)


def detr(folder: Path) -> Tensors:
    """A detector: ResNet-50 with its batch norms spelled out, an encoder and a decoder."""
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    inputs = {"pixel_values": seeded_image(0)}
    return export(FirstOutput(model, list(inputs)), inputs, folder, dynamo=True)


def t5(folder: Path) -> Tensors:
    """Sixteen tokens of the decoder, on 64 of the encoder."""
    from transformers import T5ForConditionalGeneration

    name = "google-t5/t5-small"
    model, inputs = T5ForConditionalGeneration.from_pretrained(name), tokens(name, 64)
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :16].copy()
    return export(FirstOutput(model, list(inputs), use_cache=False), inputs, folder, dynamo=True)


def wav2vec2(folder: Path) -> Tensors:
    """Two seconds of seeded noise, through 1-D and grouped convs and a transformer."""
    from transformers import Wav2Vec2ForCTC

    model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    inputs = {"input_values": np.random.default_rng(0).standard_normal((1, 32_000), np.float32)}
    return export(FirstOutput(model, list(inputs)), inputs, folder, dynamo=False)


def minilm_optimised(folder: Path) -> Tensors:
    """MiniLM with ONNX Runtime's fused transformer operators."""
    from onnxruntime.transformers.optimizer import optimize_model

    origin = build("minilm", folder.parent)
    optimised = optimize_model(str(origin / MODEL), "bert", num_heads=12, hidden_size=384)
    save(optimised.model, folder)
    return load_tensors(origin / "inputs.npz")


def dynamic_int8(folder: Path, *, source: str) -> Tensors:
    """8-bit weights, and activations that are quantised as they come."""
    from onnxruntime.quantization import quantize_dynamic

    origin = build(source, folder.parent)
    model = onnx.load(origin / MODEL)
    model.graph.ClearField("value_info")
    quantize_dynamic(model, folder / MODEL, op_types_to_quantize=["MatMul", "Gemm"])
    return load_tensors(origin / "inputs.npz")


def smollm2_four_bits(folder: Path) -> Tensors:
    """One decoding step with 4-bit weights, from ONNX Runtime's quantiser."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    origin = build("smollm2-decode", folder.parent)
    quantiser = MatMulNBitsQuantizer(onnx.load(origin / MODEL), block_size=32)
    quantiser.process()
    quantiser.model.topological_sort()
    save(quantiser.model.model, folder)
    return load_tensors(origin / "inputs.npz")


OTHERS: dict[str, make_models.Builder] = {
    "whisper-tiny-decoder": whisper_decoder,
    "minilm-optimised": minilm_optimised,
    "resnet50": resnet50,
    "dinov2-small": dinov2,
    "smollm2-q4-decode": smollm2_four_bits,
    "distilgpt2": distilgpt2,
    "wav2vec2": wav2vec2,
    "detr": detr,
    "t5-small": t5,
    "resnet50-int8": partial(static_int8, source="resnet50", form="QOperator"),
    "distilgpt2-int8": partial(dynamic_int8, source="distilgpt2"),
}

if __name__ == "__main__":
    make_models.WORKLOADS.update(OTHERS)
    make_models.main(list(OTHERS))
