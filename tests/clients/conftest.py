"""Other people's programs on graphc. `.ci/run clients` installs them, and runs these tests."""

import os
from pathlib import Path

import pytest

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(scope="session")
def minilm(tmp_path_factory):
    """A folder with the published model and its tokenizer."""
    from huggingface_hub import hf_hub_download

    folder = tmp_path_factory.mktemp("minilm")
    names = "onnx/model.onnx config.json tokenizer.json tokenizer_config.json"
    for name in [*names.split(), "special_tokens_map.json"]:
        (folder / Path(name).name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))
    return folder
