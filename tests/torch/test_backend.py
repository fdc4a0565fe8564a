"""What goes in and comes out, and what is left to eager mode."""

import os
import re
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graphc


def compiled(function, **keywords):
    return torch.compile(function, backend="graphc", **keywords)


def test_the_manuals_example(pytestconfig, reports):
    page, names = (pytestconfig.rootpath / "docs/torch.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    x = torch.randn(8, 64)
    assert_close(names["fast"](x), names["model"](x))
    assert reports()


def test_a_fresh_process_without_a_compiler(tmp_path):
    script = """
        import glob, os, sys
        import graphc
        assert "torch" not in sys.modules
        import torch
        torch.set_num_threads(2)
        torch.set_grad_enabled(False)
        model, x = torch.nn.Linear(512, 512), torch.randn(256, 512)
        expected = model(x)
        function = torch.compile(model, backend="graphc")
        torch.testing.assert_close(function(x), expected)
        if sys.platform == "linux":
            names = [open(path).read() for path in glob.glob("/proc/self/task/*/comm")]
            assert not any(name.startswith("graphc") for name in names), "it has workers of its own"
            # A forked child has none of torch's threads, and must not wait for them.
            if not os.fork():
                os._exit(int(abs(function(x).numpy() - expected.numpy()).max() > 1e-5))
            assert os.wait()[1] == 0
    """
    environment = os.environ | {"PATH": str(tmp_path), "CXX": "absent", "CC": "absent"}
    command = [sys.executable, "-W", "error:graphc", "-c", textwrap.dedent(script)]
    subprocess.run(command, env=environment, check=True, timeout=120)


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "permuted": lambda x: x.permute(3, 0, 2, 1),
    "with gaps": lambda x: x[:, 1:, ::2],
    "offset": lambda x: x[1:],
    "expanded": lambda x: x[:1].expand(4, -1, -1, -1),
    "empty": lambda x: x[:0],
    "scalar": lambda x: x[0, 0, 0, 1],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_have_eager_modes_strides(layout, dynamic):
    def function(x):
        return x.exp() + 1, x > 0

    x = LAYOUTS[layout](torch.randn(3, 4, 5, 6))
    assert_close(compiled(function, dynamic=dynamic)(x), function(x), check_stride=True)


@pytest.mark.parametrize("layout", ["channels last", "permuted", "offset", "expanded"])
def test_an_input_without_gaps_is_not_copied(layout):
    function, x = compiled(lambda x: x * 2), LAYOUTS[layout](torch.randn(3, 4, 5, 6))
    function(x)
    with torch.profiler.profile() as profile:
        function(x)
    names = {event.name for event in profile.events()}
    assert "aten::empty_strided" in names and not names & {"aten::copy_", "aten::mul"}


def test_results_share_memory_exactly_where_they_do_in_eager_mode():
    def function(x):
        y = x + 1
        return y, y.t()[1:], y.clone(), x.view(-1), x.clone()

    x = torch.zeros(2, 3)
    results = compiled(function)(x)
    results[0].add_(1)
    x.add_(5)
    assert [it.unique().tolist() for it in results] == [[2], [2], [1], [5], [0]]


def test_inputs_and_buffers_are_mutated(compile_):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x[0]
            x[1].mul_(2)
            return x + self.total

    counter, x = Counter(), torch.ones(2, 3)
    function = compile_(counter)
    assert [function(x)[:, 0].tolist() for _ in range(2)] == [[2, 3], [3, 6]]
    assert counter.total.tolist() == [2] * 3 and x[:, 0].tolist() == [1, 4]


def test_one_graph_serves_all_sizes(reports):
    def function(x, start):
        rows = x.shape[0]
        y = torch.cat([x, x[: rows // 2]])[start:] / rows**0.5
        return y.reshape(-1)[: rows * rows // start] + (rows % 3 - start)

    dynamic = compiled(function, dynamic=True)
    for rows, start in [(8, 2), (11, 3), (20, 4)]:
        x = torch.randn(rows, 64)
        assert_close(dynamic(x, start), function(x, start))
    assert len(reports()) == 1


def test_numbers_may_change_between_calls():
    function, x = compiled(lambda x, n, f: (x + n) * f), torch.arange(4.0)
    for n, f in [(2, 0.5), (3, 1.5), (-7, -2.0), (0, 3.0), (2**40, 1.0)]:
        assert_close(function(x, n, f), (x + n) * f)


def test_unknown_ops_run_in_eager_mode_between_compiled_ones(reports):
    def function(x):
        return (torch.fft.fft(x.sin()).real * 2).lgamma().cos() + x

    x = torch.randn(4, 8)
    with pytest.warns(UserWarning, match=r"to eager mode: aten._fft_r2c, .*aten.lgamma") as said:
        assert_close(compiled(function)(x), function(x))
    assert len(said) == 1 and len(reports()) == 3


def test_sizes_that_data_gives_are_left_to_eager_mode():
    def function(x):
        return x[x.exp() > 1].sum() * x + (x > 0).sum().item()

    with pytest.warns(UserWarning, match="to eager mode"):
        whole = compiled(function, fullgraph=True)
        for x in torch.randn(3, 9):
            assert_close(whole(x), function(x))


def test_random_numbers_are_eager_modes():
    def function(x):
        return nn.functional.dropout(x.exp()) + torch.randn_like(x)

    x, results = torch.ones(50), []
    with pytest.warns(UserWarning, match="randn_like"):
        for form in (function, compiled(function)):
            torch.manual_seed(1)
            results.append(form(x))
    assert_close(*results)


@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (lambda i: nn.functional.embedding(i, torch.eye(3)), -1, IndexError),
        (lambda i: torch.eye(3)[i], 3, IndexError),
        (lambda i: torch.eye(3)[i * 0, i], 3, IndexError),
        (lambda i: torch.eye(3).gather(1, i[None]), 3, RuntimeError),
        (lambda i: 7 // i, 0, RuntimeError),
    ],
)
def test_bad_data_gets_eager_modes_error(function, bad, error):
    form, good = compiled(function), torch.tensor([1, 2])
    with pytest.raises(error):
        form(torch.tensor([1, bad]))
    assert_close(form(good), function(good))


def test_masked_rows_of_attention_are_zeros_and_nan_is_not():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    q[0, 0, 2, 0], mask = torch.nan, torch.ones(4, 4, dtype=torch.bool).tril(-1)
    result = compiled(lambda *it: nn.functional.scaled_dot_product_attention(*it))(q, k, v, mask)
    assert (result[:, :, 0] == 0).all() and result[0, 0, 2].isnan().all()
    assert_close(result[0, 1], nn.functional.scaled_dot_product_attention(q, k, v, mask)[0, 1])


def test_gradients_are_eager_modes_and_it_says_so_once(compile_):
    model, gradients = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    inputs = [torch.randn(rows, 4) for rows in (2, 3)]
    with torch.enable_grad(), pytest.warns(UserWarning, match="inference backend") as said:
        for form in (model, compile_(model)):
            loss = sum(form(x).square().sum() for x in inputs)
            gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*gradients, rtol=0, atol=0)
    assert len(said) == 1


def test_with_gradients_on_what_needs_none_is_compiled(reports):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.enable_grad():
        result = compiled(torch.no_grad()(lambda x: model(x)))(x)
        assert torch.is_grad_enabled()
    assert_close(result, model(x))
    assert not result.requires_grad and len(reports()) == 1


def test_it_follows_the_number_of_threads(reports):
    function, x, before = compiled(lambda x: x @ x), torch.randn(96, 96), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert_close(function(x), x @ x)
            assert f"and {threads} thread" in reports()[-1]
    finally:
        torch.set_num_threads(before)


def test_options_reach_the_compiler(reports):
    options = {"isa": "reference", "freezing": True, "quantize": "w8a8"}
    model, x = nn.Linear(64, 32), torch.randn(8, 64)
    assert_close(compiled(model, options=options)(x), model(x), rtol=0, atol=0.03)
    assert "compiled for reference" in reports()[0] and "quantize_rows" in reports()[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": True}, "no option 'frozen'; it has: .*freezing"),
        ({"freezing": "no"}, "not True or False"),
        ({"isa": "z80"}, "not an instruction set"),
        ({"quantize": "w8a8"}, "needs .freezing"),
    ],
)
def test_a_bad_option_is_an_error(options, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message) as raised:
        compiled(lambda x: x + 1, options=options)(torch.ones(2))
    assert isinstance(raised.value.inner_exception, graphc.InputError)
