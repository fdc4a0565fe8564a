"""Libraries that are built on ONNX Runtime give the same results under ``python -m graphc``."""

import json
import subprocess
import sys

import pytest

MAGIKA = """
import magika
import pathlib, pickle
texts = pathlib.Path(pickle.__file__).read_bytes(), b"a,b,c\\n" + b"1,2,3\\n" * 99
found = list(map(magika.Magika().identify_bytes, texts))
assert [it.output.label for it in found] == ["python", "csv"]
result = [it.score for it in found]
"""

FASTEMBED = """
import fastembed
name, folder = "sentence-transformers/all-MiniLM-L6-v2", sys.argv[1]
model = fastembed.TextEmbedding(name, folder, specific_model_path=folder, local_files_only=True)
vectors = model.embed(["It rains.", "The weather is wet and cold today."])
result = [float(x) for vector in vectors for x in vector]
"""

PIPER = """
from piper.tashkeel import TashkeelDiacritizer
result = TashkeelDiacritizer().diacritize("مرحبا بالعالم")
assert len(result) > 13
"""

REPORT = """
print(json.dumps([result, "onnxruntime_pybind11_state" in open("/proc/self/maps").read()]))
"""


@pytest.mark.parametrize("program", [MAGIKA, FASTEMBED, PIPER], ids=lambda text: text.split()[1])
def test_a_library_gives_the_same_result_without_onnx_runtime(program, minilm):
    def run(*launcher):
        command = [sys.executable, *launcher, "-c", f"import json, sys{program}{REPORT}", minilm]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    (wanted, had_engine), (result, has_engine) = run(), run("-m", "graphc")
    assert (had_engine, has_engine) == (True, False)
    assert result == pytest.approx(wanted, abs=1e-4)
