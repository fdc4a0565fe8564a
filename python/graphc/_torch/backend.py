"""What ``torch.compile`` calls for each graph that Dynamo captures."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule, Node

from .. import _native
from .._errors import Error, InputError
from .partition import partition
from .sizes import settled

_OPTIONS = ("cache_dir", "cache_limit", "freezing", "heuristic", "isa", "precision", "quantize")

_said: set[str] = set()


def _warn_once(message: str) -> None:
    # Dynamo resets the filters' own memory as it compiles.
    if message not in _said:
        _said.add(message)
        warnings.warn(message, stacklevel=2)


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Any:
    """Compile a graph for inference. ``mode`` and ``name`` change no result, and are unused."""
    host, freezes = _read_options(options or {})
    if _records_gradients(module):
        return _for_training(module, example_inputs)
    if freezes and any(map(_is_unversioned_weight, example_inputs)):
        freezes = False
        _warn_once(
            "graphc does not freeze weights that were made under torch.inference_mode(), since "
            "they have no version counter. Load the model outside it."
        )
    compiler = aot_autograd(
        fw_compiler=lambda *given: make_boxed_func(_for_training(*given)),
        inference_compiler=partial(_for_inference, host, freezes),
    )
    return compiler(module, example_inputs)


def _read_options(options: Mapping[str, Any]) -> tuple[_native.Host, bool]:
    if unknown := [key for key in options if key not in _OPTIONS]:
        raise InputError(f"graphc has no option {unknown[0]!r}; it has: {', '.join(_OPTIONS)}")
    given = {key: value for key, value in options.items() if value is not None}
    freezes = given.pop("freezing", False)
    if freezes not in (True, False):
        raise InputError(f"freezing is {freezes!r}, and not True or False")
    if "quantize" in given and not freezes:
        raise InputError('quantize is for constant weights, and so needs "freezing": True')
    entries = [(f"graphc.{key}", str(value)) for key, value in given.items()]
    return _native.Host(torch.Tensor, torch._C.__file__, entries), freezes


def _records_gradients(module: GraphModule) -> bool:
    ops = [node for node in module.graph.nodes if node.op != "placeholder"]
    enables = any(it.target is torch._C._set_grad_enabled and it.args[0] for it in ops)
    results = (node.meta.get("example_value") for node in ops)
    return (torch.is_grad_enabled() or enables) and any(
        getattr(result, "grad_fn", None) is not None for result in results
    )


def _for_training(module: GraphModule, example_inputs: Sequence[Any]) -> Any:
    _warn_once(
        "graphc is an inference backend: with gradients on, the model runs in eager mode. "
        "Call it under torch.no_grad() or torch.inference_mode()."
    )
    return module.forward


def _is_unversioned_weight(tensor: Any) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and bool(tensor.is_inference())


def _weights(module: GraphModule) -> set[Node]:
    """The parameters and buffers that have fixed shapes, and that the graph does not write to."""
    known = torch._guards.TracingContext.get().fw_metadata
    inputs = module.graph.find_nodes(op="placeholder")[len(known.tokens) :]
    static = {inputs[index] for index in known.static_input_indices}
    mutated = [getattr(it, "mutated_input", None) for it in module.graph.output_node().meta["desc"]]
    written = {node for node in static if node.meta["desc"] in mutated}
    tensors = (node for node in static - written if isinstance(node.meta["val"], torch.Tensor))
    return {
        node
        for node in tensors
        if all(isinstance(settled(size), int) for size in node.meta["val"].shape)
    }


def _for_inference(
    host: _native.Host, freezes: bool, module: GraphModule, example_inputs: Sequence[Any]
) -> Any:
    weights = _weights(module) if freezes else set()
    compiled, eager_ops = partition(module, host, weights)
    if eager_ops:
        _warn_once(f"graphc leaves these ops to eager mode: {', '.join(sorted(eager_ops))}")
    return make_boxed_func(_with_fallback(compiled.forward, module.forward))


def _with_fallback(compiled: Callable[..., Any], eager: Callable[..., Any]) -> Callable[..., Any]:
    """The graph changes none of its inputs, so after a failure it can run again."""

    def run(*arguments: Any) -> Any:
        nonlocal compiled
        try:
            return compiled(*arguments)
        except Error as error:
            failure = str(error)
        # If the data is at fault, as with an index out of range, this raises torch's own error.
        results = eager(*arguments)
        compiled = eager
        _warn_once(f"graphc failed, and leaves a graph to eager mode: {failure}")
        return results

    return run
