"""Files that ONNX Runtime's tools and PyTorch's exporter make, and edited copies."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .inputs import Draw
from .origins import Hub

MINILM = Hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm(form: str, cache: Path, target: Path) -> None:
    """MiniLM in one of the forms that its repository offers."""
    import onnx
    from onnxruntime import quantization
    from onnxruntime.quantization import matmul_bnb4_quantizer, matmul_nbits_quantizer
    from onnxruntime.transformers import float16

    if form == "uint8":
        unsigned = quantization.QuantType.QUInt8
        original = MINILM.fetch(cache)
        quantization.quantize_dynamic(original, target, per_channel=True, weight_type=unsigned)
        return
    model = onnx.load(MINILM.fetch(cache))
    quantiser = None
    if form == "bnb4":
        quantiser = matmul_bnb4_quantizer.MatMulBnb4Quantizer(model, quant_type=1, block_size=64)
    elif form.startswith("q4"):
        quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(
            model, block_size=32, is_symmetric=True
        )
    if quantiser:
        quantiser.process()
        model = quantiser.model.model
    if form.endswith("16"):
        model = float16.convert_float_to_float16(model, keep_io_types=True)
    onnx.save(model, target)


def steady_phases(original: Hub, cache: Path, target: Path) -> None:
    """Adds 2 to the real parts of a model's STFT, which keeps them from where a phase jumps."""
    import onnx

    model = onnx.load(original.fetch(cache))
    nodes = model.graph.node
    [at] = [at for at, node in enumerate(nodes) if node.op_type == "STFT"]
    nodes.insert(at + 1, onnx.helper.make_node("Add", ["spectrum", "shift"], nodes[at].output))
    nodes[at].output[0] = "spectrum"
    model.graph.initializer.append(
        onnx.helper.make_tensor("shift", onnx.TensorProto.FLOAT, [2], [2, 0])
    )
    onnx.save(model, target)


def _export(module: Any, target: Path, inputs: dict[str, tuple[Any, dict[int, str]]]) -> None:
    """`inputs` has an example of each input, and the names of its axes that may change."""
    import torch

    torch.onnx.export(
        module.eval(),
        tuple(torch.as_tensor(example) for example, _ in inputs.values()),
        str(target),
        input_names=list(inputs),
        dynamic_axes={name: axes for name, (_, axes) in inputs.items()},
        opset_version=17,
        dynamo=False,
    )


def embedding_bag(cache: Path, target: Path) -> None:
    import torch

    inputs = {"ids": ([7, 8, 9], {0: "n"}), "offsets": ([0, 1], {0: "bags"})}
    _export(torch.nn.EmbeddingBag(1000, 32), target, inputs)


def detector(architecture: str, cache: Path, target: Path) -> None:
    """One of torchvision's detectors, with random weights."""
    import torch
    from torchvision.models import get_model

    torch.manual_seed(0)
    draw = Draw(0)
    module = get_model(architecture, weights=None, weights_backbone=None, num_classes=5)
    # With their default statistics, the batch norms would let the activations die out.
    photographs = torch.as_tensor(4 * draw.photograph(4, 320, 320) - 2)
    torch.optim.swa_utils.update_bn([photographs], module.backbone)
    _export(module, target, {"image": (draw.photograph(1, 240, 320), {2: "height", 3: "width"})})
