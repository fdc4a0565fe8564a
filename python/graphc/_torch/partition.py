"""Cuts a graph into compiled regions, and the ops between them that run in eager mode."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from .._errors import Error
from .._native import Host
from .kernel import Kernel
from .region import Region, Text, is_number, is_view
from .sizes import SYMBOLIC, evaluator, expression, free_symbols


class _Refusal(Exception):
    """The IR does not take the translations of these nodes."""

    def __init__(self, nodes: Collection[Node]) -> None:
        self.nodes = nodes


def partition(module: GraphModule, host: Host, weights: set[Node]) -> tuple[GraphModule, set[str]]:
    """A module that calls kernels where it can, and the names of the ops that are left."""
    shapes = torch._guards.TracingContext.get().fake_mode.shape_env
    refused: set[Node] = set()
    while True:
        known = len(shapes.replacements)
        # A guard may fix a size that earlier ops took to be symbolic. All then begins again.
        try:
            cut = _Partition(module, host, weights, refused)
            if len(shapes.replacements) == known:
                return GraphModule(module, cut.graph), cut.eager_ops
        except _Refusal as refusal:
            if len(shapes.replacements) == known:
                refused.update(refusal.nodes)


def _calling(function: Callable[..., Any]) -> Callable[..., Any]:
    """fx calls only what has a name."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    return call


class _Partition:
    """Ops join one open region until an eager op needs a result of it. Others go ahead of it."""

    def __init__(
        self, module: GraphModule, host: Host, weights: set[Node], refused: set[Node]
    ) -> None:
        self.graph = Graph()
        self.eager_ops: set[str] = set()
        self._host, self._weights, self._region = host, weights, Region(bool(weights))
        self._copies: dict[Node, Node] = {}
        self._symbols: dict[Any, tuple[Node, int | None]] = {}
        """The node that gives each symbol: as its value, or as the size of an axis."""
        for node in module.graph.nodes:
            if node in self._region.nodes or self._is_formula(node):
                continue
            is_op = node.op == "call_function"
            if is_op and node not in refused and self._region.add(node):
                continue
            if self._follows_region(node):
                self._close_region()
            self._copy(node)
            if is_op and not _is_bookkeeping(node):
                self.eager_ops.add(str(node.target).removesuffix(".default"))

    def _follows_region(self, node: Node) -> bool:
        writes = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
        reads = any(source in self._region.nodes for source in node.all_input_nodes)
        return node.op == "output" or writes or reads

    def _is_formula(self, node: Node) -> bool:
        """Whether it is a number that follows from known symbols, and so needs no tensor."""
        if node.op != "call_function" or not is_number(node):
            return False
        return all(it in self._symbols for it in free_symbols([expression(node.meta["val"])]))

    def _copy(self, node: Node) -> None:
        copy = self._copies[node] = self.graph.node_copy(node, self._result)
        value = node.meta.get("val")
        if isinstance(value, SYMBOLIC):
            self._symbols.setdefault(expression(value), (copy, None))
        elif isinstance(value, torch.Tensor) and not value.is_nested:
            for axis, size in enumerate(map(expression, value.shape)):
                if isinstance(size, sympy.Symbol):
                    self._symbols.setdefault(size, (copy, axis))

    def _result(self, node: Node) -> Node:
        if node not in self._copies:
            formula = expression(node.meta["val"])
            symbols = free_symbols([formula])
            self._copies[node] = self._call(evaluator(symbols, formula), [], symbols)
        return self._copies[node]

    def _call(self, function: Callable[..., Any], nodes: list[Node], symbols: list[Any]) -> Node:
        arguments = [self._copies[node] for node in nodes]
        for source, axis in map(self._symbols.__getitem__, symbols):
            arguments.append(
                source if axis is None else self.graph.call_method("size", (source, axis))
            )
        return self.graph.call_function(_calling(function), tuple(arguments))

    def _close_region(self) -> None:
        region, self._region = self._region, Region(bool(self._weights))
        # A view that is read outside is taken outside, so that it shares memory as in eager mode.
        wanted: set[Node] = set()
        for node in reversed(region.nodes):
            outside = (it for it in node.users if it not in region.nodes)
            if not all(map(self._is_formula, outside)) or any(
                user in wanted and is_view(user) for user in node.users
            ):
                wanted.add(node)
        if results := [it for it in region.nodes if it in wanted and not is_view(it)]:
            text = region.text(results)
            kernel = self._kernel(text, region)
            call = self._call(kernel, [port.node for port in text.inputs], kernel.symbols)
            for index, node in enumerate(results):
                self._copies[node] = self.graph.call_function(operator.getitem, (call, index))
        for node in region.nodes:
            if node in wanted and is_view(node):
                self._copy(node)

    def _kernel(self, text: Text, region: Region) -> Kernel:
        try:
            kernel = Kernel(text, self._host, self._weights)
        except Error as error:
            line = re.match(r"\D*(\d+)", str(error))
            owner = text.owners[int(line[1]) - 1] if line else None
            raise _Refusal([owner] if owner in region.nodes else region.nodes) from error
        if not all(symbol in self._symbols for symbol in kernel.symbols):
            raise _Refusal(region.nodes)
        return kernel


def _is_bookkeeping(node: Node) -> bool:
    """Whether it only picks a result, or computes or checks a number."""
    if node.target is operator.getitem or str(node.target).startswith("aten.sym_"):
        return True
    return (is_number(node) or not node.users) and all(map(is_number, node.all_input_nodes))
