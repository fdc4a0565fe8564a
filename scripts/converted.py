#!/usr/bin/env python3
"""Take real models through ONNX Runtime's tools: ``converted.py CACHE_DIR [PATTERN...]``.

A variant is a model and the tools that were applied to it in turn, such as ``minilm+fuse+f16``.
graphc must load each one, and be as close to the f32 model as ONNX Runtime is on the same file,
over inputs whose shapes change within one session. The distance is the root mean square of the
difference over that of the f32 result.

The models are those of ``make_models.py``, in ``CACHE_DIR/models``. The variants are kept in
``CACHE_DIR/converted``. Needs the graphc package besides what that script needs.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import make_models
from make_models import MODEL, PARAGRAPH, SENTENCE, SEQUEL, Tensors, seeded_image

# One rounding that falls the other way changes many after it, so two right engines differ a little.
SLACK = 1.2
# What reordering f32 sums may cost.
FLOOR = 1e-5

Run = Callable[[Tensors], Tensors]
Results = Iterator[NDArray[Any]]


# Each model's calls, which yield a row of results for each token or image.


def embed(run: Run) -> Results:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(make_models.MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    for texts in [SENTENCE], [PARAGRAPH, SENTENCE, SEQUEL], PARAGRAPH.split(". "):
        batch = tokenizer.encode_batch(texts)
        mask = np.array([entry.attention_mask for entry in batch], np.int64)
        ids = np.array([entry.ids for entry in batch], np.int64)
        outputs = run({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
        yield outputs["last_hidden_state"][mask == 1]


def predict(run: Run) -> Results:
    """Read a text in two long pieces and then token by token, through a KV cache."""
    empty = np.zeros((1, 3, 0, 64), np.float32)
    cache = {f"past_key_values.{n}.{kind}": empty for n in range(30) for kind in ("key", "value")}
    for start, stop in (0, 48), (48, 77), (77, 78), (78, 79), (79, 80):
        outputs = run(make_models.smollm2_tokens(start, stop) | cache)
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        yield outputs["logits"][0]


def classify(run: Run) -> Results:
    for seed, (height, width) in enumerate([(224, 224), (160, 224), (97, 131)] * 4):
        yield run({"image": seeded_image(seed)[..., :height, :width].copy()})["logits"]


@dataclass(frozen=True)
class Subject:
    """A workload of ``make_models.py``, how to call it, and the variants to make of it."""

    workload: str
    calls: Callable[[Run], Results]
    # The transformer optimiser's model type, heads and hidden size.
    architecture: tuple[str, int, int] | None
    variants: str


SUBJECTS = {
    "minilm": Subject(
        "minilm",
        embed,
        ("bert", 12, 384),
        """save fuse f16 fuse+f16 dynamic dynamic+save fuse+dynamic qdq qdq+save qoperator
        qoperator+save 4bit 4bit+f16 4bit-qdq fuse+4bit nf4""",
    ),
    "smollm2": Subject(
        "smollm2-prefill",
        predict,
        ("qwen3", 9, 576),
        "save fuse f16 dynamic dynamic+save qdq qoperator 4bit 4bit+f16 4bit-qdq nf4",
    ),
    "resnet18": Subject(
        "resnet18",
        classify,
        None,
        "save f16 dynamic dynamic+save qdq qdq+save qoperator qoperator+save",
    ),
}


def start(engine: Any, path: Path) -> Run:
    options = engine.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if engine.__name__ == "onnxruntime":
        # Without VNNI, its products of u8 and s8 would saturate and be too easy to beat.
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = engine.InferenceSession(str(path), options)
    names = [port.name for port in session.get_outputs()]
    integers = {port.name for port in session.get_inputs() if port.type == "tensor(int32)"}

    def run(inputs: Tensors) -> Tensors:
        # The transformer optimiser narrows the token inputs.
        inputs = inputs | {name: inputs[name].astype(np.int32) for name in integers}
        return dict(zip(names, session.run(names, inputs), strict=True))

    return run


# The tools. Each reads one file and writes another.


def save_session(_: Subject, source: Path, target: Path) -> None:
    """Every optimisation but one, whose layout of weights depends on the CPU and isn't recorded."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.optimized_model_filepath = str(target)
    options.log_severity_level = 4
    ort.InferenceSession(source, options, disabled_optimizers=["NchwcTransformer"])


def fuse(subject: Subject, source: Path, target: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    assert subject.architecture
    optimize_model(str(source), *subject.architecture).save_model_to_file(str(target))


def halve(_: Subject, source: Path, target: Path) -> None:
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(target))


def quantise_dynamically(_: Subject, source: Path, target: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def upgraded(source: Path) -> onnx.ModelProto:
    """The model in an opset that has scales for each channel, and 4-bit integers."""
    model = onnx.load(source)
    if any(opset.domain for opset in model.opset_import):
        return model
    model = onnx.version_converter.convert_version(model, 21)
    model.ir_version = max(model.ir_version, 10)
    return model


def quantise_statically(subject: Subject, source: Path, target: Path, *, form: str) -> None:
    import onnxruntime as ort
    from onnxruntime import quantization

    feeds, run = [], start(ort, source)

    def record(inputs: Tensors) -> Tensors:
        feeds.append(inputs)
        return run(inputs)

    list(subject.calls(record))

    class Feeds(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Tensors | None:
            return feeds.pop() if feeds else None

    quantization.quantize_static(
        upgraded(source),
        target,
        Feeds(),
        quant_format=quantization.QuantFormat[form],
        # Eight bits can't hold both a score and its mask.
        op_types_to_quantize=["MatMul"] if subject.architecture else None,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def quantise_weights(_: Subject, source: Path, target: Path, *, form: str) -> None:
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(
        upgraded(source),
        block_size=32,
        quant_format=QuantFormat[form],
        op_types_to_quantize=("MatMul", "Gather") if form == "QOperator" else None,
    )
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def quantise_to_normal_floats(_: Subject, source: Path, target: Path) -> None:
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantiser = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, block_size=64)
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


TOOLS: dict[str, Callable[[Subject, Path, Path], None]] = {
    "save": save_session,
    "fuse": fuse,
    "f16": halve,
    "dynamic": quantise_dynamically,
    "qdq": partial(quantise_statically, form="QDQ"),
    "qoperator": partial(quantise_statically, form="QOperator"),
    "4bit": partial(quantise_weights, form="QOperator"),
    "4bit-qdq": partial(quantise_weights, form="QDQ"),
    "nf4": quantise_to_normal_floats,
}


def open_up(source: Path, target: Path) -> None:
    """Copy a model into one file, and let its images have any size."""
    model = onnx.load(source)
    model.graph.ClearField("value_info")
    for image in (port for port in model.graph.input if port.name == "image"):
        height, width = image.type.tensor_type.shape.dim[2:]
        height.dim_param, width.dim_param = "height", "width"
    onnx.save(model, target)


def build(cache: Path, variant: str) -> Path:
    """Make a variant's file unless it exists."""
    target = cache / "converted" / f"{variant}.onnx"
    if target.exists():
        return target
    subject = SUBJECTS[variant.partition("+")[0]]
    earlier, _, tool = variant.rpartition("+")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, MODEL)
        if earlier:
            with contextlib.redirect_stdout(io.StringIO()):
                TOOLS[tool](subject, build(cache, earlier), draft)
        else:
            open_up(make_models.build(subject.workload, cache / "models") / MODEL, draft)
        return draft.rename(target)


def results(engine: Any, subject: Subject, path: Path) -> NDArray[np.float64]:
    return np.concatenate(list(subject.calls(start(engine, path))), dtype=np.float64)


def judge(subject: Subject, path: Path, truth: NDArray[np.float64]) -> tuple[bool, str]:
    """Whether graphc is close enough, and the cells of the table that say so."""
    import onnxruntime as ort

    import graphc

    try:
        both = [results(engine, subject, path) for engine in (graphc, ort)]
    except graphc.Error as error:
        return False, f"{error} | | |"
    ours, theirs = (np.linalg.norm(found - truth) / np.linalg.norm(truth) for found in both)
    peaks = (f"{np.mean(found.argmax(1) == truth.argmax(1)):.0%}" for found in both)
    return bool(ours <= SLACK * theirs + FLOOR), " | ".join(
        [f"{ours:.2e}", f"{theirs:.2e}", *peaks]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description="Take real models through ONNX Runtime's tools.")
    parser.add_argument("cache", type=Path, metavar="CACHE_DIR")
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--make-only", action="store_true", help="convert, and run nothing")
    args = parser.parse_args()
    every = [f"{name}+{tools}" for name, one in SUBJECTS.items() for tools in one.variants.split()]
    for pattern in args.patterns:
        if not any(fnmatch(variant, pattern) for variant in every):
            parser.error(f"no variant matches {pattern}; there are: {' '.join(every)}")
    for folder in "models", "converted":
        (args.cache / folder).mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    chosen = [name for name in every if any(fnmatch(name, pattern) for pattern in args.patterns)]
    paths = {variant: build(args.cache, variant) for variant in chosen}
    if args.make_only:
        return 0

    import onnxruntime as ort

    print("| variant | graphc | ONNX Runtime | same top element: graphc | ONNX Runtime |")
    print("|---|---|---|---|---|")
    truths, failures = {}, []
    for variant, path in paths.items():
        name = variant.partition("+")[0]
        if name not in truths:
            truths[name] = results(ort, SUBJECTS[name], build(args.cache, name))
        passed, cells = judge(SUBJECTS[name], path, truths[name])
        print(f"| {variant} | {cells} |", flush=True)
        failures += [] if passed else [variant]
    if failures:
        print("failed:", *failures, file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
