"""Weights that change behind a graph, and those in narrow types."""

import copy
import gc
import re
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchao import quantization

from graphc._torch import freezing

FROZEN = {"backend": "graphc", "options": {"freezing": True}}


def layers():
    return nn.Sequential(nn.Linear(96, 128), nn.GELU(), nn.Linear(128, 64)).eval()


def optimise(model, **keywords):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), lr=0.1, **keywords).step()


def replace_data_twice(model):
    for _ in range(2):
        model[0].weight.data = torch.randn(128, 96)


VISIBLE = {
    "in place": lambda model: model[0].weight.mul_(2),
    "state dict": lambda model: model.load_state_dict(layers().state_dict()),
    "assigned": lambda model: model.load_state_dict(layers().state_dict(), assign=True),
    "new data": replace_data_twice,
    "new parameter": lambda model: setattr(
        model[2], "bias", nn.Parameter(model[2].bias.data.add_(1))
    ),
    "optimiser": optimise,
}
INVISIBLE = {
    "through data": lambda model: model[0].weight.data.mul_(2),
    "through numpy": lambda model: model[2].bias.detach().numpy().fill(1),
    "fused optimiser": lambda model: optimise(model, fused=True),
}


@pytest.mark.parametrize(
    ("keywords", "changes"), [({"backend": "graphc"}, VISIBLE | INVISIBLE), (FROZEN, VISIBLE)]
)
def test_changes_are_seen(keywords, changes):
    model, x = layers(), torch.randn(5, 96)
    function = torch.compile(model, **keywords)
    for name, change in changes.items():
        before = function(x)
        change(model)
        after = function(x)
        assert not torch.equal(before, after), name
        assert (after - model(x)).norm() < 1e-5 * after.norm(), name


def test_modules_that_share_a_graph_stay_apart_and_are_packed_once(reports):
    models, x = [layers(), layers()], torch.randn(5, 96)
    functions = [torch.compile(model, **FROZEN) for model in models]
    for _ in range(3):
        assert_close([function(x) for function in functions], [model(x) for model in models])
    assert len(reports()) == 2
    assert not any(".pack." in report.partition("Choices")[0] for report in reports())


def test_graphs_share_their_copies_and_those_go_with_the_module():
    model = layers()
    function = torch.compile(model, **FROZEN)
    function(torch.randn(1, 96))
    copies = [weakref.ref(freezing._COPIES[it.data_ptr()]) for it in model.parameters()]
    function(torch.randn(2, 96))
    assert [it() for it in copies] == [freezing._COPIES[it.data_ptr()] for it in model.parameters()]
    del model, function
    gc.collect()
    assert [it() for it in copies] == [None] * 4


def test_a_new_graph_has_the_weights_as_they_are():
    model = layers()
    function = torch.compile(model, **FROZEN)
    for rows in (1, 2):
        x = torch.randn(rows, 96)
        assert_close(function(x), model(x))
        INVISIBLE["through data"](model)


def test_weights_without_a_version_are_not_frozen():
    with torch.inference_mode(), pytest.warns(UserWarning, match="no version counter"):
        model, x = layers(), torch.randn(5, 96)
        function = torch.compile(model, **FROZEN)
        function(x)
        model[0].weight.mul_(2)
        assert_close(function(x), model(x))


def test_a_buffer_may_become_an_inference_tensor():
    model, x = nn.BatchNorm1d(4).eval(), torch.randn(5, 4)
    function = torch.compile(model, **FROZEN)
    with torch.inference_mode():
        assert_close(function(x), model(x))
        model.running_mean = torch.ones(4)
        for _ in range(2):
            assert_close(function(x), model(x))
            model.running_mean.add_(1)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_buffer_that_keeps_changing_becomes_an_input(reports, is_in_place):
    model, x = nn.BatchNorm1d(4).eval(), torch.randn(5, 4)
    function = torch.compile(model, **FROZEN)
    for _ in range(6):
        assert_close(function(x), model(x))
        model.running_mean = model.running_mean.add_(1) if is_in_place else torch.randn(4)
    assert len(reports()) == 3


def test_a_buffer_that_the_graph_writes_to_is_not_frozen(reports):
    model, x = nn.Sequential(nn.Linear(96, 4), nn.BatchNorm1d(4)), torch.randn(5, 96)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    twin, function = copy.deepcopy(model), torch.compile(model, **FROZEN)
    for _ in range(3):
        assert_close(function(x), twin(x))
    assert_close(model[1].state_dict(), twin[1].state_dict())
    assert len(reports()) == 1


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_bf16(compile_, is_autocast, rows):
    dtype = torch.float32 if is_autocast else torch.bfloat16
    model, x = layers().to(dtype), torch.randn(rows, 96, dtype=dtype)
    with torch.autocast("cpu", enabled=is_autocast):
        result, expected = compile_(model)(x), model(x)
    assert result.dtype == torch.bfloat16
    assert_close(result, expected, rtol=2**-7, atol=2**-9)


@pytest.mark.parametrize(
    ("config", "nodes", "kernel"),
    [
        (
            quantization.Int8DynamicActivationInt8WeightConfig,
            "matmul, cast, mul, mul, add",
            r"[iu]\d",
        ),
        (quantization.Int8WeightOnlyConfig, "quantized_matmul, mul, add", r"f32x\d+\.scaled8"),
    ],
)
def test_torchao_reaches_the_int8_kernels(compile_, reports, config, nodes, kernel):
    model, x = nn.Sequential(nn.Linear(96, 128)), torch.randn(2, 20, 96)
    quantization.quantize_(model, config())
    assert_close(compile_(model)(x), model(x))
    kernels = re.findall(rf"nodes +{nodes}\n +kernels +(.*)", reports()[0])[0].split(", ")
    assert any(re.search(rf"\.gemm\.{kernel}", name) for name in kernels)
    # No other kernel is left to apply a scale or the bias.
    assert all(re.search(r"\.(gemm|widen)\.", name) for name in kernels)
