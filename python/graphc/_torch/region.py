"""A run of ops that becomes one graph of the IR."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_arg

from .builder import Builder, Value
from .layout import Layout
from .sizes import SYMBOLIC, Unsupported, expression
from .translate import Translator, check_tensor, literal


@dataclass(frozen=True)
class Port:
    """An input or an output, which the IR sees through its layout."""

    node: Node
    layout: Layout
    value: Value


@dataclass(frozen=True)
class Text:
    """A region in the text form."""

    source: str
    owners: list[Node | None]
    """The node that each line translates."""
    inputs: list[Port]
    sizes: list[Any]
    """The dimensions that are no axis of those. Each has an input ``u8[0, size]`` after them."""
    scalars: dict[Any, Value]
    """The last inputs."""
    outputs: list[Port]


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def is_view(node: Node) -> bool:
    """Whether its result shares the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    is_undeclared = str(node.target).startswith("aten.unsafe_split")
    return is_undeclared or bool(getattr(node.target, "is_view", False))


class Region:
    """It grows by one node at a time."""

    def __init__(self, has_constant_weights: bool) -> None:
        self.nodes: dict[Node, Any] = {}
        """The value of each, or the list of them."""
        self._builder = Builder(has_constant_weights)
        self._inputs: dict[Node, tuple[Port, Value]] = {}
        self._lines: dict[Node, list[str]] = {}

    def add(self, node: Node) -> bool:
        """Translate ``node`` and the nodes that pick its results, if that can be done."""
        picks = [user for user in node.users if user.target is operator.getitem]
        try:
            result = self._translate(node)
            picked = {pick: result[pick.args[1]] for pick in picks}
            if None in [value for pick, value in picked.items() if pick.users]:
                return False
        except (Unsupported, GuardOnDataDependentSymNode):
            return False
        self.nodes |= {node: result, **picked}
        return True

    def _translate(self, node: Node) -> Any:
        builder, sources = self._builder, node.all_input_nodes
        if node.target is torch.ops.aten.lift_fresh_copy.default and sources[0].op == "get_attr":
            self._start_lines(node)
            check_tensor(node.meta["val"])
            return literal(
                builder, operator.attrgetter(sources[0].target)(node.graph.owning_module)
            )
        translator = Translator(builder)
        for source in sources:
            if not is_number(source):
                translator.define(source.meta.get("val"), self._value(source))
        self._start_lines(node)
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
        return translator.translate(node.target, args, kwargs, node.meta.get("val"))

    def _start_lines(self, node: Node) -> None:
        self._builder.lines = self._lines[node] = []

    def _value(self, node: Node) -> Value:
        if node in self.nodes:
            value: Value = self.nodes[node]
            return value
        if node not in self._inputs:
            tensor = node.meta.get("val")
            check_tensor(tensor)
            self._start_lines(node)
            layout = Layout.of(tensor)
            stored = self._builder.new_value(tensor.dtype, layout.stored_shape(tensor.shape))
            self._inputs[node] = (Port(node, layout, stored), layout.restored(stored, tensor.shape))
        return self._inputs[node][1]

    def text(self, results: Collection[Node]) -> Text:
        """The graph that gives these of its nodes."""
        builder, live = self._builder, self._ancestors(results)
        outputs = []
        for node in results:
            builder.lines = self._lines.setdefault(node, [])
            layout = Layout(Layout.of(node.meta["val"]).order, ())
            outputs.append(Port(node, layout, self.nodes[node].permute(layout.order)))
        inputs = [port for node, (port, _) in self._inputs.items() if node in live]
        ports = [*(port.value for port in inputs), *builder.scalars.values()]
        declared = [f"input {value.name[1:]} : {builder.type_of(value)}" for value in ports]

        axes = {expression(size) for port in inputs for size in port.value.shape}
        sizes = {it: name for it, name in builder.dimensions.names.items() if it not in axes}
        declared[len(inputs) : len(inputs)] = [f"input {x} : u8[0, {x}]" for x in sizes.values()]
        dims = [f"dim {name} = {hint}" for name, hint in builder.dimensions.hints.items()]
        lines: list[tuple[str, Node | None]] = [(it, None) for it in ["gir 1", *dims, *declared]]
        for node in filter(live.__contains__, [*self._inputs, *self.nodes]):
            lines += [(f'{line} @"{node.name}"', node) for line in self._lines.get(node, ())]
        lines += [(f'output "{port.node.name}" = {port.value.name}', None) for port in outputs]
        source, owners = "\n".join(line for line, _ in lines), [owner for _, owner in lines]
        return Text(source, owners, inputs, list(sizes), builder.scalars, outputs)

    def _ancestors(self, results: Iterable[Node]) -> set[Node]:
        live = set(results)
        for node in reversed(self.nodes):
            if node in live:
                live.update(node.all_input_nodes)
        return live
