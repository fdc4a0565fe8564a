"""Each op against eager mode, on PyTorch's own operator samples. None may be left to eager mode.

By default, each op gets a few samples in f32, and some get another type or symbolic sizes too.
With GRAPHC_ALL_SAMPLES=1, each op gets many samples in every way.
"""

import os
from itertools import filterfalse
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

IS_THOROUGH = bool(os.environ.get("GRAPHC_ALL_SAMPLES"))
OPS = {op.full_name: op for op in op_db}
ATTENTION = torch.nn.functional.scaled_dot_product_attention
WAYS = {
    "f32": (torch.float32, False),
    "symbolic": (torch.float32, True),
    "bf16": (torch.bfloat16, False),
    "i64": (torch.int64, False),
    "u8": (torch.uint8, False),
    "bool": (torch.bool, False),
}

# The samples that ask for what eager mode is left to do, or that are random.
LEFT_OUT = {
    "narrow": lambda it: torch.is_tensor(it.args[1]),
    "nn.functional.embedding": lambda it: it.kwargs.get("max_norm"),
    "nn.functional.max_pool2d": lambda it: it.kwargs["return_indices"],
    "nn.functional.adaptive_max_pool2d": lambda it: it.args[1],
    "nn.functional.conv_transpose2d": lambda it: it.kwargs.get("dilation", 1) != 1,
    "nn.functional.scaled_dot_product_attention": lambda it: it.kwargs.get("dropout_p"),
}

# PyTorch's own tolerance for this op's f32 samples, whose scores reach the hundreds.
TOLERANCES = {("nn.functional.scaled_dot_product_attention", torch.float32): (5e-6, 5e-5)}


def cases():
    lines = Path(__file__).with_name("ops.txt").read_text().splitlines()
    for number, (name, *left_out) in enumerate(it.split() for it in lines if it[0] != "#"):
        ways = [
            way
            for way, (dtype, _) in WAYS.items()
            if OPS[name].supports_dtype(dtype, "cpu") and way not in left_out
        ]
        others = ways[1:] if IS_THOROUGH else ways[1:][number % 20 :][:1]
        yield from ((name, way) for way in [ways[0], *others])


def in_f64(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def strides(tensor):
    """Those that an element's address depends on."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel()]


@pytest.mark.filterwarnings("ignore:(?!graphc)")
@pytest.mark.parametrize(("name", "way"), list(cases()))
def test_op(name, way):
    op, (dtype, dynamic) = OPS[name], WAYS[way]
    samples = filterfalse(LEFT_OUT.get(name, lambda _: False), op.sample_inputs("cpu", dtype))
    samples = [(it.input, it.args, it.kwargs) for it in samples]
    most = 24 if IS_THOROUGH else 3
    samples = samples[:: -(len(samples) // most + 1)]
    # OpInfo wraps attention to seed the generator, which Dynamo can't trace.
    function = ATTENTION if name.endswith(ATTENTION.__name__) else op.op

    def apply(samples):
        return [function(first, *args, **kwargs) for first, args, kwargs in samples]

    results = torch.compile(apply, backend="graphc", dynamic=dynamic, fullgraph=True)(samples)
    for index, (result, expected) in enumerate(
        zip(tree_leaves(results), tree_leaves(apply(samples)), strict=True)
    ):
        rtol, atol = TOLERANCES.get((name, dtype), (None, None))
        try:
            assert_close(result, expected, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError:
            # Eager mode's own rounding may exceed the tolerance. Then ours must be no worse.
            if (result.dtype, expected.dtype) != (torch.float32, torch.float32):
                raise
            exact = tree_leaves(apply(tree_map_only(torch.Tensor, in_f64, samples)))[index]
            assert (result - exact).norm() <= (expected - exact).norm()
        assert strides(result) == strides(expected)


SPECIAL = [0.0, -0.0, 1e-20, -1e-5, 0.5, -1.0, 2.5, -3.0, 8.0, 1e3, -1e15, torch.inf, -torch.inf]


@pytest.mark.parametrize(
    "names",
    [
        "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor frac log log2",
        "log10 log1p reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc isinf",
        "add div floor_divide fmod remainder pow maximum minimum eq ne lt ge logical_and logaddexp",
    ],
)
def test_special_values(names):
    x = torch.tensor([*SPECIAL, torch.nan])
    operands = (x[:, None], x) if names.startswith("add") else (x,)

    def apply():
        return {name: getattr(torch, name)(*operands) for name in names.split()}

    assert_close(torch.compile(apply, backend="graphc")(), apply(), equal_nan=True)
