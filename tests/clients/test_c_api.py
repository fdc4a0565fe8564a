"""Clients of the C API: C++, Rust's `ort` and sherpa-onnx.

GRAPHC_C names graphc's library, and ORT_INCLUDE the folder of ONNX Runtime's headers.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

ROOT = Path(__file__).parents[2]
LIBRARY = Path(os.environ["GRAPHC_C"]).absolute()

SQUARE = """square (float[n, 2] x, float[1] bias) => (float[n, 2] y, float[2, n] turned) {
    product = MatMul(x, w)
    y = Add(product, bias)
    turned = Transpose(x)
}"""
COUNTING = """counting (float x) => (float y) <float zero = {0}, float one = {1}, bool yes = {1}> {
    trips = Cast<to = 7>(x)
    y = Loop(trips, yes, zero) <body = b (int64 i, bool go, float a) => (bool on, float next) {
        on = Identity(go)
        next = Add(a, one)
    }>
}"""


def output_of(*command, cwd=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True, timeout=600)


def compiled(source, folder, *flags):
    linking = [f"-L{LIBRARY.parent}", "-lgraphc_c", f"-Wl,-rpath,{LIBRARY.parent}"]
    headers = ["-isystem", os.environ["ORT_INCLUDE"]]
    output_of("c++", "-std=c++17", *flags, *headers, source, *linking, "-o", folder / "program")
    return folder / "program"


def test_the_api_under_address_sanitizer(tmp_path):
    square, counting = (
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')
        for text in (SQUARE, COUNTING)
    )
    for name, value in ("w", [[1, 2], [3, 4]]), ("bias", [0]):
        square.graph.initializer.append(numpy_helper.from_array(np.float32(value), name))
    square.model_version = 7
    onnx.helper.set_model_props(square, {"labels": "a, b"})
    onnx.save(square, tmp_path / "square.onnx")
    onnx.save(counting, tmp_path / "counting.onnx")
    (tmp_path / "apart").mkdir()
    onnx.save(square, tmp_path / "apart/square.onnx", save_as_external_data=True, size_threshold=0)
    shutil.copy(ROOT / "heuristics/tests/samples/heuristic-1.json", tmp_path / "trees.json")

    program = compiled(Path(__file__).with_name("api.cpp"), tmp_path, "-fsanitize=address")
    assert output_of(program, cwd=tmp_path) == "passed\n"


@pytest.mark.parametrize("client", ["c++", "ort"])
def test_minilm_gives_onnx_runtimes_vector(client, minilm, tmp_path):
    ids = np.int64([[101, 2009, 15811, 1012, 102]])
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    (states,) = onnxruntime.InferenceSession(minilm / "model.onnx").run(None, feed)
    if client == "ort":
        manifest, target = ROOT / "c/examples/ort/Cargo.toml", LIBRARY.parents[1] / "ort"
        command = ["cargo", "run", "-q", "--locked", "--manifest-path", manifest]
        command += ["--target-dir", target]
    else:
        command = [compiled(ROOT / "c/examples/embed.cpp", tmp_path)]
    lines = output_of(*command, minilm / "model.onnx", *map(str, ids[0]), ORT_DYLIB_PATH=LIBRARY)
    np.testing.assert_allclose(np.float32(lines.split()), states[0].mean(0), atol=1e-5, strict=True)


SHERPA = """
import sys
import numpy as np, sherpa_onnx
config = sherpa_onnx.VadModelConfig(sample_rate=16000)
config.silero_vad.model = sys.argv[1]
detector = sherpa_onnx.VoiceActivityDetector(config, buffer_size_in_seconds=30)
for window in np.load(sys.argv[2]).reshape(-1, 512):
    detector.accept_waveform(window)
detector.flush()
while not detector.empty():
    print(detector.front.start, len(detector.front.samples))
    detector.pop()
print("libgraphc_c" in open("/proc/self/maps").read())
"""


def package(name):
    return Path(importlib.util.find_spec(name).origin).parent


def syllables():
    """A second of silence on each side of something like a voice: a falling buzz, with formants."""
    time = np.arange(64 * 512) / 16000
    pitch, vowel = 150 - 25 * time, np.sin(2 * np.pi * 2 * time)
    phase, voice = 2 * np.pi * np.cumsum(pitch) / 16000, 0
    for harmonic in range(1, 30):
        formants = 550 + 200 * vowel, 1500 - 400 * vowel, 2600
        gain = sum(1 / (1 + ((harmonic * pitch - formant) / 90) ** 2) for formant in formants)
        voice += gain / harmonic * np.sin(harmonic * phase)
    return np.pad(0.3 * voice * np.sin(2 * np.pi * 2 * time) ** 2, 32 * 512).astype(np.float32)


def test_sherpa_onnx_finds_the_same_speech(tmp_path):
    np.save(tmp_path / "sound.npy", syllables())
    arguments = package("silero_vad") / "data/silero_vad.onnx", tmp_path / "sound.npy"
    wanted = output_of(sys.executable, "-c", SHERPA, *arguments).splitlines()

    for folder in package("sherpa_onnx").parent.glob("sherpa_onnx*"):
        shutil.copytree(folder, tmp_path / folder.name)
    own = tmp_path / "sherpa_onnx/lib/libonnxruntime.so"
    own.unlink()
    own.symlink_to(LIBRARY)
    found = output_of(sys.executable, "-c", SHERPA, *arguments, cwd=tmp_path).splitlines()
    assert len(wanted) > 1 and wanted[-1] == "False" and found == [*wanted[:-1], "True"]
