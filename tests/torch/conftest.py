import logging

import pytest
import torch

from graphc._torch import backend


@pytest.fixture(autouse=True)
def fresh_start():
    """Each test compiles for itself, and gets its own warnings. An unexpected one fails it."""
    torch.compiler.reset()
    backend._said.clear()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=[False, True], ids=["default", "frozen"])
def compile_(request):
    def compile_(function, **keywords):
        options = {"freezing": request.param}
        return torch.compile(function, backend="graphc", options=options, **keywords)

    return compile_


@pytest.fixture
def reports(caplog):
    """Gives what graphc has said so far of each session that it opened."""
    caplog.set_level(logging.INFO, "graphc")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "graphc"]
