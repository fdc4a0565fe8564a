"""Subgraphs, sequences and optional values."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import helper

from ..draft import Draft, Oracle, Tensor, code_of
from ..dtypes import BOOL, F32, I32, I64
from ..family import family


def body(inputs: str, outputs: str, nodes: str) -> onnx.GraphProto:
    return onnx.parser.parse_graph(f"body ({inputs}) => ({outputs}) {{ {nodes} }}")


def any_of(dtype: str, rank: int) -> str:
    """A type in ONNX's text form."""
    return f"{dtype}[{','.join('?' * rank)}]" if rank else dtype


@family("If", since=11, large=0)
def branch(g: Draft, name: str) -> None:
    x = g.data(F32, g.shape(1, 3))
    result = f"{any_of('float', x.rank)} r"
    g.op(
        name,
        g.data(BOOL, g.pick([], [1]), fed=0.8),
        then_branch=body("", result, f"r = {g.pick('Neg', 'Relu', 'Identity')}({x.name})"),
        else_branch=body("", result, f"r = Concat<axis=0>({x.name}, {x.name})"),
    )


@family("Loop", since=11, large=0)
def loop(g: Draft, name: str) -> None:
    x = g.data(F32, g.shape(1, 3))
    outer, stop, tensor = (
        g.weight(F32, x.shape),
        g.constant(g.integer(0, 4)),
        any_of("float", x.rank),
    )
    g.distrust(Oracle.REFERENCE, x.rank > 1)
    goes_on = g.pick("Identity(c)", f"Less(i, {stop.name})")
    nodes = f"d = {goes_on} f = Cast<to=1>(i) s = Add(v, f) w = Mul(s, {outer.name}) each = Neg(s)"
    graph = body(f"int64 i, bool c, {tensor} v", f"bool d, {tensor} w, {tensor} each", nodes)
    g.node(name, g.constant(g.extent(4)), g.constant(True, BOOL), x, outputs=2, body=graph)


@family("Scan", since=8, large=0, share=2)
def scan(g: Draft, name: str) -> None:
    steps, shape = g.extent(4), [g.extent(4), g.extent(4)]
    tensor = any_of("float", 2)
    nodes = "t = Add(s, e) each = Mul(t, e)"
    graph = body(f"{tensor} s, {tensor} e", f"{tensor} t, {tensor} each", nodes)
    named: dict[str, Any] = {"body": graph, "num_scan_inputs": 1}
    if g.opset == 8:
        g.distrust(Oracle.REFERENCE)
        inputs = g.data(F32, [2, *shape]), g.data(F32, [2, steps, *shape])
        g.node(name, None, *inputs, outputs=2, directions=[g.integer(0, 1)], **named)
        return
    axis = g.axis(3)
    scanned = list(shape)
    scanned.insert(axis % 3, steps)
    g.node(
        name,
        *(g.data(F32, shape), g.data(F32, scanned)),
        outputs=2,
        scan_input_axes=[axis],
        scan_output_axes=g.maybe([g.axis(3)]),
        scan_input_directions=g.maybe([g.integer(0, 1)]),
        scan_output_directions=g.maybe([g.integer(0, 1)]),
        **named,
    )


@family("Optional OptionalGetElement OptionalHasElement", large=0)
def optional(g: Draft, name: str) -> None:
    g.distrust(Oracle.REFERENCE)
    x = g.data(g.pick(F32, I64, BOOL), g.shape())
    if name != "OptionalGetElement" and g.chance():
        empty = g.op("Optional", type=helper.make_tensor_type_proto(code_of(x.dtype), None))
        g.op("OptionalHasElement", empty)
    else:
        wrapped = x if g.opset >= 18 and name != "Optional" and g.chance() else g.op("Optional", x)
        g.op("OptionalGetElement" if name == "Optional" else name, wrapped)


@family(
    """ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
    SequenceLength SequenceMap""",
    large=0,
)
def sequence(g: Draft, name: str) -> None:
    """Builds a sequence, changes it, and reads it back into a tensor."""
    dtype = F32 if name == "SequenceMap" else g.dtype("SequenceConstruct")
    shape, count = g.shape(1, 3), g.integer(2, 3)

    def position(count: int, last: int) -> Tensor:
        return g.constant(g.integer(-count, last), g.pick(I32, I64))

    if name == "SequenceEmpty":
        items, count = g.op(name, dtype=code_of(dtype)), 0
    else:
        items = g.op("SequenceConstruct", *(g.data(dtype, shape, fed=0.8) for _ in range(count)))
    if name in ("SequenceInsert", "SequenceEmpty") or g.chance(0.2):
        at = g.maybe(position(count, count))
        g.distrust(Oracle.REFERENCE, at and g.arrays[at.name] == count)
        items = g.op("SequenceInsert", items, g.data(dtype, shape), at)
        count += 1
    if name == "SequenceErase":
        items, count = g.op(name, items, g.maybe(position(count, count - 1))), count - 1
    if name == "SequenceMap":
        tensor = any_of("float", len(shape))
        graph = body(f"{tensor} a, {tensor} b", f"{tensor} c", "c = Sub(a, b)")
        items = g.op(name, items, g.pick(g.data(F32, shape), items), body=graph)
    readers = ("ConcatFromSequence", "SequenceAt", "SequenceLength")
    reader, stacks = name if name in readers else g.pick(*readers[:2]), g.flag()
    at = position(count, count - 1) if reader == "SequenceAt" else None
    g.op(reader, items, at, axis=g.axis(len(shape) + bool(stacks)), new_axis=stacks)


@family("SplitToSequence", large=0)
def split_to_sequence(g: Draft, name: str) -> None:
    x = g.data(g.dtype(name), g.shape(1, 3))
    axis = g.axis(x.rank)
    first = g.integer(1, x.shape[axis])
    split = g.pick(None, g.constant(g.integer(1, 3)), g.constant([first, x.shape[axis] - first]))
    parts = g.op(name, x, split, axis=axis, keepdims=None if split else g.flag())
    g.op("SequenceLength", parts)
    g.op("SequenceAt", parts, g.constant(g.pick(0, -1)))
