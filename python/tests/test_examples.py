"""The examples, and the code in the manual."""

import re
import runpy
import subprocess
import sys

import numpy as np
from checkpoints import DECODERS, WHISPERS

WHISPER = next(iter(WHISPERS.values()))
SENTENCES = ["it rains", "the weather is wet", "sun", "the sun shines it is not wet"]


def test_the_embedding_script_differs_from_onnx_runtimes_by_its_import(
    encoder, tmp_path, pytestconfig
):
    ours, theirs = pytestconfig.rootpath / "python/examples/embed.py", tmp_path / "theirs.py"
    theirs.write_text(ours.read_text().replace("import graphc as", "import onnxruntime as"))
    vectors = [runpy.run_path(path)["Embedder"](encoder)(SENTENCES) for path in (ours, theirs)]
    np.testing.assert_allclose(*vectors, atol=1e-6)


def test_two_dask_workers_embed_a_file(encoder, tmp_path, pytestconfig):
    examples, lines = pytestconfig.rootpath / "python/examples", SENTENCES * 30
    text, vectors = tmp_path / "lines.txt", tmp_path / "vectors.npy"
    text.write_text("\n".join(lines))
    command = [sys.executable, examples / "embed_on_dask.py", encoder, text, vectors]
    subprocess.run([*command, "--workers", "2"], check=True, timeout=300)
    wanted = runpy.run_path(examples / "embed.py")["Embedder"](encoder)(lines)
    np.testing.assert_allclose(np.load(vectors), wanted, atol=1e-6)


def test_a_chat_takes_turns_back_and_answers_in_a_batch_as_alone(tmp_path, pytestconfig):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = "[UNK] <|im_start|> <|im_end|> system user assistant a b c d e f g h i j k l m".split()
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(words[1:3])
    tokenizer.save(str(DECODERS["llama"].write(tmp_path) / "tokenizer.json"))

    def replies(*arguments):
        script = pytestconfig.rootpath / "python/examples/generate.py"
        command = [sys.executable, script, tmp_path, *arguments, "--max-tokens", "6"]
        return subprocess.check_output(command, text=True, timeout=300).splitlines()

    in_turn = replies("a b c", "/undo", "k l m h d")
    assert len(set(in_turn)) == 2
    assert replies("a b c", "k l m h d", "--apart") == in_turn


def test_the_manuals_code_runs(pytestconfig, model_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "model.onnx": """g (float[batch, 3, 224, 224] image) => (float[batch, 3] logits) {
            axes = Constant<value_ints = [2, 3]>()
            logits = ReduceMean<keepdims = 0>(image, axes)
        }""",
        "decoder.onnx": """g (int64[1, n] input_ids, int64[1, all] attention_mask,
                int64[1, past] "past_key_values.0") => (float[1, n, 9] logits, int64 "present.0") {
            "present.0" = Concat<axis = 1>("past_key_values.0", input_ids)
            depth = Constant<value_int = 9>()
            values = Constant<value_floats = [0.0, 1.0]>()
            logits = OneHot(input_ids, depth, values)
        }""",
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(model_of(text))
    for name, checkpoint in ("SmolLM2-135M", DECODERS["llama"]), ("whisper-tiny", WHISPER):
        (tmp_path / name).mkdir()
        checkpoint.write(tmp_path / name)
    for page in ("README.md", "docs/python.md", "docs/checkpoints.md"):
        text = (pytestconfig.rootpath / page).read_text(encoding="utf-8")
        snippets = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
        assert snippets
        # `install()` needs a process of its own, which test_install.py gives it.
        exec("\n".join(code for code in snippets if "install()" not in code), {})
