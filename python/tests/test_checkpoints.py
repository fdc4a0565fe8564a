"""Hugging Face checkpoints, against what transformers gave for the same ones."""

from __future__ import annotations

import json
import pickle
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from checkpoints import (
    CHANNEL,
    DECODERS,
    EXPECTED,
    IDS,
    MASK,
    PACKED,
    POSITIONS,
    STEPS,
    TOKEN,
    WHISPERS,
    Checkpoint,
    compressed,
    decoder,
    draw,
    integers,
    llama,
    rope,
)

import graphc

CARRY = {"present.*": "past_key_values.*"}
LLAMA, W8A8, W4A16 = (DECODERS[name] for name in ("llama", "w8a8 by token", "w4a16"))
NORM, QUERY = "model.norm.weight", "model.layers.0.self_attn.q_proj"


def feed(step: slice) -> dict[str, Any]:
    mask = MASK[:, : step.stop]
    return {"input_ids": IDS[:, step], "attention_mask": mask, "position_ids": POSITIONS[:, step]}


def decode(session: graphc.InferenceSession) -> Any:
    state = session.new_state()
    return np.concatenate([state.run(["logits"], feed(step))[0] for step in STEPS], 1)


def errors(actual: Any, name: str) -> Any:
    """The relative error of each token's row."""
    with np.load(EXPECTED) as stored:
        expected = stored[name]
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def assert_close(errors: Any, name: str) -> None:
    if "a8" in name:
        # A last bit can move an activation by a whole step, which the later tokens then see.
        assert errors.max() < 0.03 and np.quantile(errors, 0.2) < 2e-5
    else:
        assert errors.max() < 2e-5


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_gives_the_logits_of_transformers(name: str, tmp_path: Path) -> None:
    dims = ["sequence_length", "past_sequence_length"]
    session = graphc.InferenceSession(DECODERS[name].write(tmp_path), carry=CARRY, open_dims=dims)
    logits = decode(session)
    assert np.isfinite(logits).all()
    assert_close(errors(logits, name)[MASK == 1], name)


def test_a_decoder_has_the_ports_of_an_export_and_needs_no_state(tmp_path: Path) -> None:
    session = graphc.InferenceSession(LLAMA.write(tmp_path))
    slots = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    past = {f"past_key_values.{slot}": np.zeros((2, 2, 0, 8), np.float32) for slot in slots}
    assert [port.name for port in session.get_inputs()] == [*feed(STEPS[0]), *past]
    assert [port.name for port in session.get_outputs()[1:]] == [f"present.{x}" for x in slots]
    logits = []
    for step in STEPS:
        own, *present = session.run(None, feed(step) | past)
        past = dict(zip(past, present, strict=True))
        logits.append(own)
    assert_close(errors(np.concatenate(logits, 1), "llama")[MASK == 1], "llama")
    with pytest.raises(graphc.InputError, match="attention_mask"):
        session.run(None, feed(STEPS[0]) | past)


@pytest.mark.parametrize("name", WHISPERS)
def test_whisper_gives_the_logits_of_transformers(name: str, tmp_path: Path) -> None:
    checkpoint = WHISPERS[name]
    encoder = graphc.InferenceSession(checkpoint.write(tmp_path), part="encoder")
    (heard,) = encoder.run(["last_hidden_state"], {"input_features": checkpoint.features()})
    assert_close(errors(heard, f"{name}, encoded"), name)

    state = graphc.InferenceSession(tmp_path, part="decoder", carry=CARRY).new_state()
    with np.load(EXPECTED) as stored:
        heard, logits = stored[f"{name}, encoded"], []
    for step in STEPS:
        logits += state.run(["logits"], {"input_ids": IDS[:, step], "encoder_hidden_states": heard})
        # Only the first step may read it.
        heard = np.full_like(heard, np.nan)
    assert_close(errors(np.concatenate(logits, 1), name), name)
    with pytest.raises(graphc.InputError):
        state.run(None, {"input_ids": IDS[:, :1], "encoder_hidden_states": heard})


@pytest.mark.parametrize(("name", "scheme"), [("llama", "w8a8"), ("w4a16", "a8")])
def test_a_checkpoint_is_quantised_on_request(name: str, scheme: Any, tmp_path: Path) -> None:
    session = graphc.InferenceSession(DECODERS[name].write(tmp_path), carry=CARRY, quantize=scheme)
    assert 1e-3 < errors(decode(session), name)[MASK == 1].max() < 0.1


def test_a_folder_of_links_opens_and_its_session_is_pickled(tmp_path: Path) -> None:
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for at, file in enumerate(sorted(DECODERS["f16 in shards"].write(tmp_path / "a").iterdir())):
        (tmp_path / f"blobs{at}").mkdir()
        file.rename(tmp_path / f"blobs{at}" / "0123")
        (snapshot / file.name).symlink_to(f"../blobs{at}/0123")
    pickled = pickle.dumps(graphc.InferenceSession(snapshot, carry=CARRY))
    assert_close(errors(decode(pickle.loads(pickled)), "f16 in shards")[MASK == 1], "")
    (snapshot / "config.json").unlink()
    with pytest.raises(graphc.FileError, match=r"config\.json"):
        pickle.loads(pickled)


def test_a_part_is_chosen_by_name(tmp_path: Path) -> None:
    folder = WHISPERS["whisper"].write(tmp_path)
    for part in None, "middle":
        with pytest.raises(graphc.InputError, match='"encoder" or "decoder"'):
            graphc.InferenceSession(folder, part=part)
    for model in b"", folder / "model.safetensors":
        with pytest.raises(graphc.InputError, match="part"):
            graphc.InferenceSession(model, part="encoder")
    copy = pickle.loads(pickle.dumps(graphc.InferenceSession(folder, part="encoder")))
    assert [port.name for port in copy.get_inputs()] == ["input_features"]


def changed(checkpoint: Checkpoint = LLAMA, **settings: Any) -> tuple[Checkpoint, dict[str, Any]]:
    """A checkpoint, and settings that are written over its own once its tensors are made."""
    return checkpoint, settings


def scheme(*arguments: Any, **settings: Any) -> tuple[Checkpoint, dict[str, Any]]:
    return changed(W8A8, quantization_config=compressed(*arguments or (CHANNEL, TOKEN), **settings))


def group(**settings: Any) -> tuple[Checkpoint, dict[str, Any]]:
    own = {"targets": ["Linear"], "weights": CHANNEL, "input_activations": TOKEN} | settings
    return scheme(config_groups={"group_0": own})


REFUSALS = {
    "gemma": changed(model_type="gemma"),
    "model_type": changed(model_type=None),
    "LlamaForSequenceClassification": changed(architectures=["LlamaForSequenceClassification"]),
    "auto_map": changed(auto_map={"AutoModel": "own.Model"}),
    "is_causal": changed(is_causal=False),
    "per_layer_config": changed(per_layer_config={"1": {"rms_norm_eps": 1.0}}),
    "attn_logit_softcapping": changed(attn_logit_softcapping=30.0),
    "xielu": changed(hidden_act="xielu"),
    "hidden_size": changed(hidden_size="32"),
    "num_attention_heads": changed(num_attention_heads=0),
    "num_key_value_heads": changed(num_key_value_heads=3),
    "head_dim": changed(head_dim=7),
    "partial_rotary_factor": changed(partial_rotary_factor=0.5),
    "rope_parameters.partial_rotary_factor": changed(rope("default", partial_rotary_factor=0.5)),
    "longrope": changed(rope("longrope")),
    "rope_parameters.factor": changed(rope("linear")),
    "mrope_section": changed(rope("default", mrope_section=[2, 2])),
    "rope_parameters.full_attention": changed(rope_parameters={"full_attention": {}}),
    "linear_attention": changed(layer_types=["linear_attention"] * 2),
    "2 layers": changed(layer_types=["full_attention"]),
    "sliding_window": changed(layer_types=["sliding_attention"] * 2),
    # Tensors.
    "model.layers.2.input_layernorm.weight": changed(num_hidden_layers=10**7),
    "model.layers.1.input_layernorm.weight": changed(num_hidden_layers=1),
    f"{QUERY}.bias": changed(attention_bias=True),
    "k_proj.bias": changed(DECODERS["attention biases"], attention_bias=False),
    "lm_head.weight": changed(DECODERS["tied"], tie_word_embeddings=False),
    "has the shape [64, 32], but config.json implies [48, 32]": changed(intermediate_size=48),
    f'"{NORM}" is i32[32]': changed(replace(LLAMA, added={NORM: np.ones(32, np.int32)})),
    "score.weight": changed(replace(LLAMA, added={"score.weight": draw("score", 2, 32)})),
    # Quantisation.
    f'"{QUERY}.weight" is i8': changed(W8A8, quantization_config=None),
    f'"{QUERY}.weight" is f32': changed(quantization_config=compressed(CHANNEL, TOKEN)),
    "gptq": scheme(quant_method="gptq"),
    "float-quantized": scheme(format="float-quantized"),
    "calibration": scheme(quantization_status="calibration"),
    "kv_cache_scheme": scheme(kv_cache_scheme=integers("tensor")),
    "sparsity_config": scheme(sparsity_config={"format": "sparse-24-bitmask"}),
    "transform_config": scheme(transform_config={"config_groups": {"u": {"type": "hadamard"}}}),
    "quantization_config.novelty": scheme(novelty=1),
    "re:(": scheme(ignore=["re:("]),
    "config_groups.W8A8": scheme(config_groups={"W8A8": ["Linear"]}),
    "output_activations": group(output_activations=TOKEN),
    "input_activations is": group(weights=None),
    "LlamaAttention": group(targets=["Linear", "LlamaAttention"]),
    "model.embed_tokens": group(targets=["Linear", "Embedding"]),
    "weights.type": scheme(integers("channel", type="float")),
    "weights.num_bits": scheme(integers("channel", 3)),
    "input_activations.num_bits": scheme(CHANNEL, integers("token", 4)),
    "weights.strategy": scheme(integers("block", block_structure=[8, 8])),
    "input_activations.strategy": scheme(CHANNEL, integers("group", group_size=8, dynamic=True)),
    "actorder": scheme(integers("group", 4, group_size=32, actorder="group"), None, PACKED),
    "group_size of 24": scheme(integers("group", group_size=24)),
    "input_scale": scheme(CHANNEL, integers("tensor")),
    "weight_zero_point": changed(llama(integers("channel", symmetric=False), TOKEN), **W8A8.config),
    "weight_g_idx": changed(replace(W4A16, added={f"{QUERY}.weight_g_idx": np.zeros(32, "i4")})),
    "weight_shape": changed(replace(W4A16, added={f"{QUERY}.weight_shape": np.array([32, 31])})),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_is_not_understood_is_named(name: str, tmp_path_factory: Any) -> None:
    checkpoint, settings = REFUSALS[name]
    folder = checkpoint.write(tmp_path_factory.mktemp("x"))
    (folder / "config.json").write_text(json.dumps(checkpoint.config | settings))
    with pytest.raises((graphc.ModelError, graphc.UnsupportedError), match=re.escape(name)):
        graphc.InferenceSession(folder)


def test_a_setting_without_effect_gets_a_warning(tmp_path: Path) -> None:
    Checkpoint(decoder(sliding_window=3, eos_token_id=[1, 2])).write(tmp_path)
    with pytest.warns(UserWarning, match="architecture: sliding_window$"):
        session = graphc.InferenceSession(tmp_path, carry=CARRY)
    assert_close(errors(decode(session), "llama")[MASK == 1], "llama")


def test_an_early_file_of_compressed_tensors_opens(tmp_path: Path) -> None:
    name = "w8a8 static"
    zeros = {f"{QUERY}.{side}_zero_point": np.zeros(1, np.int8) for side in ("input", "weight")}
    config = dict(DECODERS[name].config)
    replace(DECODERS[name], added=zeros).write(tmp_path)
    early = {"quantization_status": "frozen", "sparsity_config": {"format": "dense"}}
    config["compression_config"] = config.pop("quantization_config") | early
    (tmp_path / "config.json").write_text(json.dumps(config))
    logits = decode(graphc.InferenceSession(tmp_path, carry=CARRY))
    assert_close(errors(logits, name)[MASK == 1], name)


def test_a_fault_in_one_part_stops_the_other_too(tmp_path: Path) -> None:
    name = "model.decoder.layers.0.encoder_attn.k_proj.bias"
    replace(WHISPERS["whisper"], added={name: draw(name, 32)}).write(tmp_path)
    with pytest.raises(graphc.ModelError, match=name):
        graphc.InferenceSession(tmp_path, part="encoder")


def test_a_file_that_is_missing_or_damaged_is_named(tmp_path: Path) -> None:
    def assert_refused(text: str) -> None:
        with pytest.raises(graphc.Error, match=re.escape(text)):
            graphc.InferenceSession(tmp_path)

    assert_refused("config.json")
    Checkpoint(decoder(), shards=2).write(tmp_path)
    (adapter := tmp_path / "adapter_config.json").write_text("{}")
    assert_refused(adapter.name)
    adapter.unlink()

    first, second = sorted(tmp_path.glob("*.safetensors"))
    index, content = tmp_path / "model.safetensors.index.json", second.read_bytes()
    second.write_bytes(first.read_bytes())
    assert_refused("in another shard")
    second.write_bytes(content[:-1])
    assert_refused(second.name)
    second.unlink()
    assert_refused(second.name)
    index.write_text(json.dumps({"weight_map": {"absent": first.name}}))
    assert_refused('"absent"')
    index.write_text(json.dumps({"weight_map": {NORM: f"../{tmp_path.name}/{first.name}"}}))
    assert_refused("outside")
    index.unlink()
    assert_refused("model.safetensors")
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    assert_refused("pickle")
    (tmp_path / "config.json").write_text("{")
    assert_refused("config.json")
