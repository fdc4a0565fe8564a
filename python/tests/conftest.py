import os
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

# ONNX Runtime, which some tests compare with, reports usage by default.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def build(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    return model


@pytest.fixture
def model_of():
    """Turns a graph in ONNX's text form, and its constants, into bytes."""
    return lambda text, **constants: build(text, **constants).SerializeToString()


@pytest.fixture
def weights():
    return np.random.default_rng(0).standard_normal((64, 48), np.float32)


@pytest.fixture
def linear(tmp_path, weights):
    """The file of `y = relu(x @ weights)`, which also gives the product."""
    model = build(
        """linear (float[batch, 64] x) => (float[batch, 48] y, float[batch, 48] product) {
            product = MatMul(x, w)
            y = Relu(product)
        }""",
        w=weights,
    )
    model.producer_name, model.model_version = "tests", 7
    onnx.helper.set_model_props(model, {"labels": "cat, dog"})
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def x():
    return np.random.default_rng(1).standard_normal((300, 64), np.float32)


@pytest.fixture
def encoder(tmp_path):
    """A folder with a tiny sentence encoder and its tokenizer."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = "[PAD] [UNK] it rains the weather is wet sun shines".split()
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    folder, rng = tmp_path / "encoder", np.random.default_rng(2)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    model = build(
        """encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask)
                => (float[batch, length, 16] states) {
            rows = Gather(table, input_ids)
            mixed = MatMul(rows, w)
            states = Tanh(mixed)
        }""",
        table=rng.standard_normal((len(words), 8), np.float32),
        w=rng.standard_normal((8, 16), np.float32),
    )
    onnx.save(model, folder / "model.onnx")
    return folder


PRELUDE = """
import multiprocessing, os, resource, threading, time
import numpy as np
import graphc

def open_model(**keywords):
    options = graphc.SessionOptions(intra_op_num_threads=1)
    return graphc.InferenceSession("model.onnx", options, **keywords)

def in_children(count, work):
    def start():
        if child := os.fork():
            return child
        try:
            os.write(1, f"{work()}\\n".encode())
        finally:
            os._exit(0)
    for child in [start() for _ in range(count)]:
        os.waitpid(child, 0)

def allow_only(more_bytes):
    pages = int(open("/proc/self/statm").read().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + more_bytes, -1))
"""


@pytest.fixture
def python(tmp_path):
    """The lines that a program prints. It must end well; the time limit is for a deadlock."""

    def python(program):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return python
