#!/usr/bin/env python3
"""Build small networks of the less common layers: ``make_layers.py OUT_DIR [NAME...]``.

The folders have the format of ``make_models.py``. The weights are seeded and random, and the
shapes are those of real vision, speech and text models.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import make_models
from make_models import Tensors
from make_other_models import export


class Applied(nn.Module):
    """A function of the input and of some layers."""

    def __init__(self, function: Callable[..., Any], *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Any:
        return self.function(x, *self.layers)


def workload(make: Callable[[], nn.Module], shape: tuple[int, ...], folder: Path) -> Tensors:
    torch.manual_seed(0)
    module, x = make(), np.random.default_rng(0).standard_normal(shape, np.float32)
    # One pass in training mode gives batch norms their statistics, so activations stay near 1.
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            nn.init.uniform_(layer.weight, 0.3, 0.6)
    with torch.no_grad():
        module.train()(torch.randn(2, *shape[1:]) if shape[0] == 1 else torch.randn(shape))
    return export(module, {"image" if shape == IMAGE else "x": x}, folder, dynamo=False)


def classifier(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def unet_level(x: Tensor, down: nn.Module, middle: nn.Module, up: nn.Module) -> Any:
    return up(torch.cat([x, middle(down(x))], 1))


def unet(norm: Callable[[int], nn.Module], enlarge: Callable[[int], nn.Module]) -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), norm(outputs), nn.SiLU())

    inner = block(128, 128)
    for width in (64, 32):
        down = nn.Sequential(nn.MaxPool2d(2), block(width, 2 * width))
        middle = nn.Sequential(inner, enlarge(2 * width))
        inner = Applied(unet_level, down, middle, block(3 * width, width))
    return nn.Sequential(block(3, 32), inner, nn.Conv2d(32, 3, 1))


def style_transfer() -> nn.Module:
    def block(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, kernel, stride)
        norm = nn.InstanceNorm2d(outputs, affine=True)
        return [nn.ReflectionPad2d(kernel // 2), conv, norm, nn.ReLU()]

    down = [*block(3, 32, 9), *block(32, 64, 3, 2), *block(64, 64, 3)]
    return nn.Sequential(*down, nn.Upsample(scale_factor=2), *block(64, 32, 3), *block(32, 3, 9))


def vocoder() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv1d(80, 256, 7, padding=3)]
    for width, stride in [(128, 8), (64, 8), (32, 2)]:
        enlarge = nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2)
        dilated = nn.Conv1d(width, width, 7, dilation=3, padding=9)
        residual = Applied(lambda x, conv: x + conv(functional.leaky_relu(x, 0.1)), dilated)
        layers += [nn.LeakyReLU(0.1), enlarge, residual]
    return nn.Sequential(*layers, nn.Conv1d(32, 1, 7, padding=3), nn.Tanh())


def video() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, pool in [(3, 32, nn.MaxPool3d), (32, 64, nn.AvgPool3d)]:
        layers += [nn.Conv3d(inputs, outputs, 3, padding=1), nn.ReLU(), pool(2)]
    return nn.Sequential(*layers)


def recurrent(cell: type[nn.LSTM | nn.GRU], *sizes: int, both: bool) -> nn.Module:
    return Applied(lambda x, layer: layer(x)[0], cell(*sizes, bidirectional=both))


def resize(mode: str, size: int) -> nn.Module:
    return Applied(partial(functional.interpolate, size=size, mode=mode))


def shuffled(*shape: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).random(shape).argsort())


def long_depthwise() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 64, 8, 8), nn.Conv2d(64, 64, 19, padding=9, groups=64))


def warped(x: Tensor) -> Tensor:
    return functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1) / 2, align_corners=False)


def transposed(width: int) -> nn.Module:
    return nn.ConvTranspose2d(width, width, 2, 2)


IMAGE = (1, 3, 224, 224)
LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "mobilenet-v2": (partial(classifier, "mobilenetv2_100"), IMAGE),
    "mobilenet-v3": (partial(classifier, "mobilenetv3_large_100"), IMAGE),
    "efficientnet-b0": (partial(classifier, "efficientnet_b0"), IMAGE),
    "regnet-y": (partial(classifier, "regnety_008"), IMAGE),
    "resnext": (partial(classifier, "resnext26ts"), IMAGE),
    "convnext": (partial(classifier, "convnext_atto"), IMAGE),
    "densenet": (partial(classifier, "densenet121"), IMAGE),
    "unet-transposed": (partial(unet, nn.BatchNorm2d, transposed), (1, 3, 128, 128)),
    "unet-group-norm": (
        partial(
            unet, partial(nn.GroupNorm, 8), lambda _: nn.Upsample(scale_factor=2, mode="bilinear")
        ),
        (1, 3, 128, 128),
    ),
    "style-transfer": (style_transfer, (1, 3, 128, 128)),
    "vocoder": (vocoder, (1, 80, 64)),
    "video": (video, (1, 3, 8, 56, 56)),
    "lstm": (partial(recurrent, nn.LSTM, 128, 256, 2, both=True), (100, 1, 128)),
    "gru": (partial(recurrent, nn.GRU, 128, 256, 1, both=False), (100, 16, 128)),
    "resize-linear": (partial(resize, "bilinear", 256), (1, 21, 64, 64)),
    "resize-cubic": (partial(resize, "bicubic", 224), (1, 3, 480, 480)),
    "resize-nearest": (partial(resize, "nearest", 80), (1, 128, 40, 40)),
    "grid-sample": (partial(Applied, warped), (1, 32, 96, 96)),
    "narrow-groups": (partial(nn.Conv2d, 128, 128, 3, padding=1, groups=32), (1, 128, 56, 56)),
    "long-depthwise": (long_depthwise, IMAGE),
    "pad-reflect": (partial(nn.ReflectionPad2d, 3), (1, 32, 128, 128)),
    "top-k": (partial(Applied, lambda x: x.topk(50)[0]), (4, 50_000)),
    "arg-max": (partial(Applied, lambda x: x.argmax(-1).float()), (16, 50_000)),
    "arg-max-channels": (partial(Applied, lambda x: x.argmax(1).float()), (1, 21, 256, 256)),
    "softmax-channels": (partial(nn.Softmax, 1), (1, 21, 256, 256)),
    "log-softmax": (partial(nn.LogSoftmax, -1), (16, 32_000)),
    "cumulative-sum": (partial(Applied, lambda x: x.cumsum(1) + x.cumsum(2)), (8, 128, 128)),
    "triangle": (partial(Applied, torch.tril), (8, 256, 256)),
    "einsum": (
        partial(Applied, lambda x: torch.einsum("bihd,bjhd->bhij", x, x)),
        (2, 128, 8, 64),
    ),
    "gather-elements": (partial(Applied, lambda x: x.gather(1, shuffled(256, 512))), (256, 512)),
    "scatter-elements": (
        partial(Applied, lambda x: x.scatter(1, shuffled(256, 512), x)),
        (256, 512),
    ),
}

if __name__ == "__main__":
    builders = {name: partial(workload, *how) for name, how in LAYERS.items()}
    for name in ("mobilenet-v2", "efficientnet-b0", "long-depthwise"):
        builders[f"{name}-int8"] = partial(make_models.static_int8, source=name)
    make_models.WORKLOADS.update(builders)
    make_models.main(list(builders))
