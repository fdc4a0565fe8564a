"""A model, the feeds of one session, and the way in which graphc gets it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .draft import Draft, Oracle, code_of
from .dtypes import FLOATS, Array
from .families import FAMILIES
from .family import extend

Feed = dict[str, Array]


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    drafts: list[Draft]
    """One for each run."""
    is_in_file: bool
    has_external_data: bool
    broods: int
    """How often processes are forked from a session that has not run, to run it side by side."""

    @property
    def feeds(self) -> list[Feed]:
        return [{x.name: g.arrays[x.name] for x in self.model.graph.input} for g in self.drafts]

    @property
    def distrusted(self) -> set[Oracle]:
        return set().union(*(g.distrusted for g in self.drafts))

    def save_model(self, folder: Path) -> Path:
        model, path = onnx.ModelProto(), folder / "model.onnx"
        model.CopyFrom(self.model)
        (folder / "weights").unlink(missing_ok=True)
        external = self.has_external_data
        onnx.save(
            model, path, save_as_external_data=external, location="weights", size_threshold=64
        )
        return path

    def save(self, folder: Path) -> None:
        """Writes what `graphc run` needs."""
        folder.mkdir(parents=True, exist_ok=True)
        self.save_model(folder)
        for run, feed in enumerate(self.feeds):
            np.savez(folder / f"inputs{run}.npz", allow_pickle=False, **feed)

    def __str__(self) -> str:
        shapes = ({name: list(x.shape) for name, x in feed.items()} for feed in self.feeds)
        lists = {k: x.tolist() for k, x in self.drafts[0].arrays.items() if x.size <= 12}
        graph = helper.printable_graph(self.model.graph)
        return "\n".join([f"opset {self.drafts[0].opset}", graph, *map(str, shapes), str(lists)])


def draw_case(name: str, seed: int) -> Case:
    """The same case for the same family and seed."""
    family = FAMILIES[name]

    def replay(run: int) -> Draft:
        g = Draft(f"{name} {seed}", run, family.opsets, family.large_share)
        family.draw(g, name)
        extend(g, g.pick(0, 0, 0, 1, 2, 4))
        return g

    first = replay(0)
    others = (replay(run) for run in range(1, first.pick(1, 1, 1, 3, 4)))
    drafts = [first, *(g for g in others if _is_same_graph(g, first))]
    model = _model(drafts)
    has_weights = any(len(weight.raw_data) >= 64 for weight in model.graph.initializer)
    is_in_file = has_weights and (first.is_large or first.chance(0.2))
    has_external_data = is_in_file and first.chance(0.8)
    is_forked = is_in_file and first.chance(0.7 if first.is_large else 0.02)
    # A race shows only now and then, and mostly among many weights.
    broods = is_forked * (6 if len(model.graph.initializer) > 100 else 1)
    return Case(model, drafts, is_in_file, has_external_data, broods)


def _is_same_graph(g: Draft, other: Draft) -> bool:
    def signature(draft: Draft) -> list[object]:
        return [(x.dtype, x.ndim) for x in draft.arrays.values()]

    return g.nodes == other.nodes and signature(g) == signature(other)


def _model(drafts: list[Draft]) -> onnx.ModelProto:
    g = drafts[0]
    graph = helper.make_graph(g.nodes, "random", [], [])
    read = {name for node in g.nodes for name in node.input}
    captured = {name for node in g.nodes for name in _captured(node)}
    names: dict[tuple[int, ...], str] = {}
    for name, array in g.arrays.items():
        if name not in read | captured:
            continue
        versions = [draft.arrays[name] for draft in drafts]
        is_fixed = all(v.shape == array.shape and v.tobytes() == array.tobytes() for v in versions)
        if is_fixed and name not in g.fed:
            graph.initializer.append(numpy_helper.from_array(array, name))
            continue
        # Extents that change together share a name.
        dims = [
            sizes[0] if len(set(sizes)) == 1 else names.setdefault(sizes, f"n{len(names)}")
            for sizes in zip(*(version.shape for version in versions), strict=True)
        ]
        graph.input.append(helper.make_tensor_value_info(name, code_of(array.dtype), dims))
    for y in g.results:
        is_plain = y.inferred_shape is not None and y.dtype in FLOATS and y.dtype.itemsize > 2
        if y.name not in read | captured or (is_plain and not g.is_closed and g.chance(0.1)):
            graph.output.add(name=y.name)
    opsets = {"": g.opset} | {node.domain: 1 for node in g.nodes if node.domain}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    version = max(4, helper.find_min_ir_version_for(imports[:1]))
    return helper.make_model(graph, opset_imports=imports, ir_version=version)


def _captured(node: onnx.NodeProto) -> list[str]:
    """What the node's subgraphs read."""
    return [name for a in node.attribute for inner in a.g.node for name in inner.input]
