"""Tiny checkpoints from a seed, with every setting that graphc follows.

``freeze_checkpoints.py`` has transformers run them, and stores what it gives in ``EXPECTED``.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

EXPECTED = Path(__file__).parent / "samples" / "checkpoints.npz"
VOCABULARY, WIDTH, HIDDEN, LAYERS = 19, 32, 64, 2

Json = dict[str, Any]
Tensors = dict[str, NDArray[Any]]

# The second sequence is padded on the left. The positions have gaps, and reach far.
IDS = np.array([[3, 14, 15, 9, 2, 6, 5, 3, 18], [0, 0, 7, 1, 8, 2, 8, 17, 4]])
MASK = np.array([[1] * 9, [0, 0] + [1] * 7])
POSITIONS = np.array([[0, 1, 2, 3, 20, 21, 50, 51, 90], [0, 0, 0, 1, 2, 3, 4, 5, 6]])
STEPS = [slice(0, 5), slice(5, 6), slice(6, 9)]


def draw(name: str, *shape: int) -> NDArray[np.float32]:
    """Normal numbers that depend on the name alone, from the generator that NumPy never changes."""
    return np.random.RandomState(zlib.crc32(name.encode())).randn(*shape).astype(np.float32)


def save(path: Path, tensors: Tensors) -> None:
    header, end = {"__metadata__": {"format": "pt"}}, 0
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    for name, x in tensors.items():
        kind = "BF" if x.dtype == ml_dtypes.bfloat16 else x.dtype.kind.upper()
        offsets = [end, end := end + x.nbytes]
        header[name] = {
            "dtype": f"{kind}{8 * x.itemsize}",
            "shape": x.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = b"".join(x.tobytes() for x in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def pack(q: NDArray[Any], bits: int) -> NDArray[np.int32]:
    """Rows of signed integers as compressed-tensors packs them."""
    per_word = 32 // bits
    q = np.pad(q.astype(np.int64) + 2 ** (bits - 1), [(0, 0), (0, -q.shape[1] % per_word)])
    words = (q.reshape(len(q), -1, per_word) << (bits * np.arange(per_word))).sum(2)
    return words.astype(np.uint32).view(np.int32)


@dataclass
class Checkpoint:
    config: Json
    dtype: Any = np.float32
    shards: int = 1
    biases: str = ""
    """The first letters of the projections that have one."""
    heads: tuple[int, int, int] = (4, 2, 8)
    """The query heads, the key heads and their size, that the configuration implies."""
    dropped: tuple[str, ...] = ()
    added: Tensors = field(default_factory=dict)
    has_prefix: bool = True
    group_of: Callable[[str], str | None] = lambda name: None if "head" in name else "group_0"
    """The group of ``quantization_config`` that a linear module belongs to."""

    def linear(self, name: str, n: int, k: int, has_bias: bool) -> Tensors:
        w = draw(name, n, k) / k**0.5
        tensors = {"bias": draw(name + "b", n) / 2} if has_bias else {}
        whole = self.config.get("quantization_config")
        if whole and (group := self.group_of(name)):
            tensors |= quantised(name, w, whole["config_groups"][group], whole["format"])
        else:
            tensors["weight"] = w
        return {f"{name}.{key}": x for key, x in tensors.items()}

    def decoder(self) -> Tensors:
        heads, key_heads, size = self.heads
        hidden = self.config["intermediate_size"]
        tensors = {"model.embed_tokens.weight": draw("tokens", VOCABULARY, WIDTH)}
        tensors |= self.linear("lm_head", VOCABULARY, WIDTH, False) | norm("model.norm")
        for layer in (f"model.layers.{index}" for index in range(LAYERS)):
            shapes = {
                "self_attn.q": (heads * size, WIDTH),
                "self_attn.k": (key_heads * size, WIDTH),
                "self_attn.v": (key_heads * size, WIDTH),
                "self_attn.o": (WIDTH, heads * size),
                "mlp.gate": (hidden, WIDTH),
                "mlp.up": (hidden, WIDTH),
                "mlp.down": (WIDTH, hidden),
            }
            for name, (n, k) in shapes.items():
                has_bias = name.split(".")[1][0] in self.biases
                tensors |= self.linear(f"{layer}.{name}_proj", n, k, has_bias)
            tensors |= norm(f"{layer}.input_layernorm") | norm(f"{layer}.post_attention_layernorm")
            if self.config["model_type"] == "qwen3":
                for letter in "qk":
                    tensors |= norm(f"{layer}.self_attn.{letter}_norm", size)
        return tensors

    def whisper(self) -> Tensors:
        config = self.config
        tensors = {"model.decoder.embed_tokens.weight": draw("tokens", VOCABULARY, WIDTH) / 4}
        tensors |= self.linear("proj_out", VOCABULARY, WIDTH, False)
        for name, channels in ("conv1", config["num_mel_bins"]), ("conv2", WIDTH):
            tensors[f"model.encoder.{name}.weight"] = draw(name, WIDTH, channels, 3) / channels**0.5
            tensors[f"model.encoder.{name}.bias"] = draw(name + "b", WIDTH)
        parts = {"encoder": ("source", ["self"]), "decoder": ("target", ["self", "encoder"])}
        for part, (side, attentions) in parts.items():
            positions = draw(part, config[f"max_{side}_positions"], WIDTH)
            tensors[f"model.{part}.embed_positions.weight"] = positions
            tensors |= norm(f"model.{part}.layer_norm", has_bias=True)
            for layer in (f"model.{part}.layers.{i}" for i in range(config[f"{part}_layers"])):
                for module in (f"{layer}.{kind}_attn" for kind in attentions):
                    tensors |= norm(f"{module}_layer_norm", has_bias=True)
                    for name in "q", "k", "v", "out":
                        tensors |= self.linear(f"{module}.{name}_proj", WIDTH, WIDTH, name != "k")
                tensors |= self.linear(f"{layer}.fc1", config[f"{part}_ffn_dim"], WIDTH, True)
                tensors |= self.linear(f"{layer}.fc2", WIDTH, config[f"{part}_ffn_dim"], True)
                tensors |= norm(f"{layer}.final_layer_norm", has_bias=True)
        return tensors

    def features(self) -> NDArray[np.float32]:
        bins, frames = self.config["num_mel_bins"], self.config["max_source_positions"]
        return draw("features", len(IDS), bins, 2 * frames)

    def write(self, folder: Path) -> Path:
        made = self.whisper() if "d_model" in self.config else self.decoder()
        tensors = {
            name if self.has_prefix else name.removeprefix("model."): (
                x.astype(self.dtype) if x.dtype.kind == "f" else x
            )
            for name, x in (made | self.added).items()
            if name not in self.dropped
        }
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        if self.shards == 1:
            save(folder / "model.safetensors", tensors)
            return folder
        files = [f"model-{i + 1:05}-of-{self.shards:05}.safetensors" for i in range(self.shards)]
        places = {name: files[at % self.shards] for at, name in enumerate(tensors)}
        for file in files:
            save(folder / file, {name: x for name, x in tensors.items() if places[name] == file})
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder


def norm(name: str, width: int = WIDTH, has_bias: bool = False) -> Tensors:
    bias = {f"{name}.bias": draw(name + "b", width) / 4} if has_bias else {}
    return {f"{name}.weight": 1 + draw(name, width) / 4} | bias


def quantised(name: str, w: NDArray[Any], group: Json, stored: str) -> Tensors:
    """The tensors of a module. Its integers reach both ends of their range."""
    own, (n, k) = group["weights"], w.shape
    half, size = 2 ** (own["num_bits"] - 1), own.get("group_size") or k
    shape = (1,) if own["strategy"] == "tensor" else (n, k // size)
    scale = (2 + np.tanh(draw(name + "s", *shape))) / (half * k**0.5)
    zero = np.round(np.tanh(draw(name + "z", *shape)) * half / 3).astype(np.int8)
    zero *= not own["symmetric"]
    spread = [x if x.ndim == 1 else x.repeat(size, 1) for x in (scale, zero)]
    q = np.clip(np.round(w / spread[0]) + spread[1], -half, half - 1).astype(np.int8)
    q[0, 0] = -half
    tensors: Tensors = {"weight_scale": scale}
    if group.get("format", stored) == "pack-quantized":
        tensors |= {"weight_packed": pack(q, own["num_bits"]), "weight_shape": np.array([n, k])}
        zero = zero if zero.ndim == 1 else pack(zero.T, own["num_bits"]).T
    else:
        tensors["weight"] = q
    if not own["symmetric"]:
        tensors["weight_zero_point"] = zero
    if (inputs := group.get("input_activations")) and not inputs["dynamic"]:
        # Some activations saturate.
        tensors["input_scale"] = (2 + np.tanh(draw(name + "i", 1))) / 128
        if not inputs["symmetric"]:
            tensors["input_zero_point"] = (np.tanh(draw(name + "j", 1)) * 40).astype(np.int8)
    return tensors


def decoder(kind: str = "llama", /, without: str = "", **settings: Any) -> Json:
    config = {
        "model_type": kind,
        "architectures": [f"{kind.title()}ForCausalLM"],
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    return {key: value for key, value in (config | settings).items() if key != without}


def whisper(**settings: Any) -> Json:
    return {
        "model_type": "whisper",
        "architectures": ["WhisperForConditionalGeneration"],
        "vocab_size": VOCABULARY,
        "d_model": WIDTH,
        "num_mel_bins": 10,
        "max_source_positions": 6,
        "max_target_positions": 9,
        "encoder_layers": 2,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 48,
        "decoder_layers": 1,
        "decoder_attention_heads": 4,
        "decoder_ffn_dim": HIDDEN,
        "pad_token_id": 0,
    } | settings


def integers(strategy: str, bits: int = 8, **settings: Any) -> Json:
    usual = {"type": "int", "symmetric": True, "dynamic": strategy == "token"}
    return {"num_bits": bits, "strategy": strategy} | usual | settings


def compressed(
    weights: Json, inputs: Json | None = None, stored: str = "int-quantized", **settings: Any
) -> Json:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": stored,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    } | settings


def rope(kind: str, **settings: Any) -> Checkpoint:
    return Checkpoint(decoder(rope_parameters={"rope_type": kind, "rope_theta": 100.0} | settings))


def llama(*scheme: Any, **settings: Any) -> Checkpoint:
    config = decoder(quantization_config=compressed(*scheme, **settings), attention_bias=True)
    return Checkpoint(config, biases="qkvo")


TRAINED = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ALTERNATING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
SLIDING = {"use_sliding_window": True, "sliding_window": 3}
PACKED, TOKEN, CHANNEL = "pack-quantized", integers("token"), integers("channel")
MIXED = {
    "wide": {"targets": ["Linear"], "weights": CHANNEL, "format": PACKED},
    "narrow": {
        "targets": [r"re:(?!.*down).*\.mlp"],
        "weights": integers("group", 4, group_size=32),
        "format": PACKED,
    },
    "one": {
        "targets": ["model.layers.1.mlp.up_proj"],
        "weights": integers("tensor"),
        "input_activations": integers("tensor"),
        "format": "int-quantized",
    },
}


def mixed_group(name: str) -> str | None:
    if name.startswith("model.layers.0.self_attn"):
        return None
    is_narrow = "mlp" in name and "down" not in name
    return "one" if name.endswith("1.mlp.up_proj") else "narrow" if is_narrow else "wide"


DECODERS = {
    "llama": Checkpoint(decoder()),
    "f16 in shards": Checkpoint(decoder(torch_dtype="float16"), np.float16, shards=3),
    "bf16": Checkpoint(decoder(dtype="bfloat16", rms_norm_eps=0.1), ml_dtypes.bfloat16),
    "tied": Checkpoint(decoder(tie_word_embeddings=True), dropped=("lm_head.weight",)),
    "tied to the head": Checkpoint(
        decoder(tie_word_embeddings=True), dropped=("model.embed_tokens.weight",)
    ),
    "tied, yet apart": Checkpoint(decoder(tie_word_embeddings=True)),
    "saved without a head": Checkpoint(
        decoder(tie_word_embeddings=True), dropped=("lm_head.weight",), has_prefix=False
    ),
    "stored frequencies": Checkpoint(
        decoder(), added={"model.layers.0.self_attn.rotary_emb.inv_freq": draw("old", 4)}
    ),
    "attention biases": Checkpoint(decoder(attention_bias=True), biases="qkvo"),
    "mlp biases": Checkpoint(decoder(mlp_bias=True, hidden_act="relu2"), biases="gud"),
    "head_dim": Checkpoint(decoder(head_dim=6, hidden_act="gelu"), heads=(4, 2, 6)),
    "all heads have keys": Checkpoint(
        decoder(without="num_key_value_heads", hidden_act="gelu_pytorch_tanh"), heads=(4, 4, 8)
    ),
    "mistral": Checkpoint(decoder("mistral", sliding_window=3)),
    "mistral's defaults": Checkpoint(
        decoder("mistral", without="num_key_value_heads", num_attention_heads=16), heads=(16, 8, 2)
    ),
    "mistral without a window": Checkpoint(decoder("mistral", sliding_window=None, head_dim=None)),
    "mistral by layer": Checkpoint(decoder("mistral", head_dim=8, **ALTERNATING)),
    "qwen2": Checkpoint(decoder("qwen2", sliding_window=3, max_window_layers=0), biases="qkv"),
    "qwen2 slides late": Checkpoint(decoder("qwen2", max_window_layers=1, **SLIDING), biases="qkv"),
    "qwen2 with null heads": Checkpoint(
        decoder("qwen2", num_key_value_heads=None, **SLIDING), biases="qkv", heads=(4, 4, 8)
    ),
    "qwen3": Checkpoint(decoder("qwen3"), heads=(4, 2, 128)),
    "qwen3 by layer": Checkpoint(
        decoder("qwen3", head_dim=16, attention_bias=True, **SLIDING | ALTERNATING),
        biases="qkvo",
        heads=(4, 2, 16),
    ),
    "theta as in 4": Checkpoint(decoder(rope_theta=50, rope_scaling=None)),
    "theta as in 5": Checkpoint(decoder(rope_theta=7, rope_parameters={"rope_theta": 50})),
    "linear as in 4": Checkpoint(
        decoder(rope_scaling={"type": "linear", "factor": 3}, rope_parameters={"rope_theta": 50})
    ),
    "dynamic": Checkpoint(
        decoder(rope_scaling={"type": "dynamic", "factor": 2.0}, max_position_embeddings=21)
    ),
    "llama3": rope("llama3", **LLAMA3 | TRAINED),
    "llama3 trained at the top": Checkpoint(
        decoder(rope_theta=100, rope_scaling=LLAMA3 | TRAINED, original_max_position_embeddings=32)
    ),
    "yarn": rope("yarn", factor=4.0, **TRAINED),
    "yarn without a factor": rope("yarn", factor=None, mscale=0.5, mscale_all_dim=2.0, **TRAINED),
    "yarn in full": rope(
        "yarn", factor=3.0, attention_factor=0.8, beta_fast=200, beta_slow=20, truncate=False
    ),
    "w4a16": llama(integers("group", 4, group_size=32, actorder="weight"), None, PACKED),
    "w4a16 asymmetric": Checkpoint(
        decoder(
            quantization_config=compressed(
                integers("group", 4, group_size=16, symmetric=False), None, PACKED, ignore=[]
            )
        ),
        ml_dtypes.bfloat16,
        group_of=lambda name: "group_0",
    ),
    "w4a16 in ragged words": Checkpoint(
        decoder(
            intermediate_size=44,
            quantization_config=compressed(integers("channel", 4, symmetric=False), None, PACKED),
        )
    ),
    "w4a16 by tensor": llama(integers("tensor", 4, symmetric=False), None, PACKED),
    "w8a16": llama(integers("channel", symmetric=False), None, PACKED),
    "w8a8 by token": llama(CHANNEL, TOKEN),
    "w8a8 by token, asymmetric": llama(CHANNEL, integers("token", symmetric=False)),
    "w8a8 static": llama(integers("tensor"), integers("tensor")),
    "w8a8 static, asymmetric": llama(
        integers("channel", symmetric=False), integers("tensor", symmetric=False)
    ),
    "w4a8": llama(integers("group", 4, group_size=16), TOKEN, PACKED),
    "mixed schemes": Checkpoint(
        decoder(
            quantization_config=compressed(
                CHANNEL, None, "mixed-precision", config_groups=MIXED, ignore=[r"re:.*\.0\.self"]
            )
        ),
        group_of=mixed_group,
    ),
}

TIED = ("proj_out.weight",)
WHISPERS = {
    "whisper": Checkpoint(whisper(), dropped=TIED),
    "whisper untied": Checkpoint(
        whisper(tie_word_embeddings=False, activation_function="relu", scale_embedding=True),
        np.float16,
        shards=2,
    ),
    "whisper w8a8": Checkpoint(
        whisper(quantization_config=compressed(CHANNEL, TOKEN, ignore=["proj_out"])),
        dropped=TIED,
        group_of=lambda name: None if name == "proj_out" else "group_0",
    ),
}
