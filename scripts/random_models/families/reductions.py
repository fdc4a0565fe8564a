"""Reductions, norms and losses."""

from __future__ import annotations

from typing import Any

from ..draft import Draft, Tensor
from ..dtypes import F32, FLOATS, I32, I64
from ..family import family, step


@step("ReduceL1 ReduceSum ReduceSumSquare")
@step("ReduceMax ReduceMin", extremes=True)
@step("ReduceMean ReduceL2 ReduceLogSumExp", among=FLOATS, empty=False)
def reduce(g: Draft, name: str, x: Tensor) -> None:
    axes = g.maybe(g.axes(x.rank), 0.8) if x.rank else None
    g.op(name, x, axes=axes, keepdims=g.flag(), noop_with_empty_axes=g.flag())


@family("ReduceLogSum ReduceProd")
def reduce_near_one(g: Draft, name: str) -> None:
    dtype = g.dtype(name, among=FLOATS if name == "ReduceLogSum" else (*FLOATS, I32, I64))
    shape = [g.extent(3) for _ in range(g.integer(0, 3))]
    reduce(g, name, g.data(dtype, shape, within=(0.5, 1.6) if dtype in FLOATS else (-2, 2)))


@family("integer-reduction", large=0)
def integer_reduction(g: Draft, _: str) -> None:
    name = g.pick("ReduceMean", "ReduceL2")
    reduce(g, name, g.data(g.pick(I32, I64), g.shape(1)))


@step("ArgMax ArgMin", least_rank=1, jumps=True, empty=False)
def arg_extreme(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, axis=g.maybe(g.axis(x.rank)), keepdims=g.flag(), select_last_index=g.flag())


@step("CumSum", least_rank=1)
def cumulate(g: Draft, name: str, x: Tensor) -> None:
    axis = g.constant(g.axis(x.rank), g.pick(I32, I64))
    g.op(name, x, axis, exclusive=g.flag(), reverse=g.flag())


@family("CumProd", large=0)
def cumulative_product(g: Draft, name: str) -> None:
    dtype = g.dtype(name)
    within = (0.6, 1.4) if dtype in FLOATS else (-2, 2)
    cumulate(g, name, g.data(dtype, g.shape(1), within=within))


@step("Softmax LogSoftmax", least_rank=2, trusted_since=13, empty=False, share=2)
@step("LogCumSumExp", least_rank=1)
@step("Hardmax", least_rank=2, trusted_since=13, jumps=True, empty=False)
def along_an_axis(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, axis=g.maybe(g.axis(x.rank), 0.7))


@step("LpNormalization", least_rank=1, empty=False)
def lp_norm(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, axis=g.maybe(g.axis(x.rank)), p=g.pick(None, 1, 2))


def epsilon(g: Draft) -> float | None:
    return g.pick(None, 1e-6, 1e-3, 0.1)


@step("LayerNormalization RMSNormalization", least_rank=1, empty=False, share=2)
def layer_norm(g: Draft, name: str, x: Tensor) -> None:
    axis = g.maybe(g.axis(x.rank))
    shape = x.shape[-1 if axis is None else axis :]
    is_centred = name == "LayerNormalization"
    scale = g.weight(x.dtype, g.pick(shape, shape, shape[-1:]) if "Simp" not in name else shape)
    bias = g.maybe(g.weight(x.dtype, scale.shape)) if is_centred else None
    outputs = g.pick(1, 1, 3) if is_centred else 1
    named: dict[str, Any] = {"axis": axis, "epsilon": epsilon(g), "stash_type": g.maybe(1)}
    g.node(name, x, scale, bias, outputs=outputs, **named)


@family("SimplifiedLayerNormalization")
def simplified_layer_norm(g: Draft, name: str) -> None:
    layer_norm(g, name, g.data(F32, g.shape(1), g.magnitude))


def per_channel(g: Draft, x: Tensor, count: int) -> list[Tensor]:
    return [g.weight(x.dtype, x.shape[1:2]) for _ in range(count)]


@step("BatchNormalization", least_rank=2, trusted_since=14, empty=False, share=2)
def batch_norm(g: Draft, name: str, x: Tensor) -> None:
    inputs = [x, *per_channel(g, x, 3), g.weight(x.dtype, x.shape[1:2], within=(0.1, 3))]
    training = g.pick(None, 0, 1) if g.opset >= 14 else None
    named: dict[str, Any] = {"epsilon": epsilon(g), "momentum": g.maybe(0.8), "spatial": g.maybe(1)}
    g.node(name, *inputs, outputs=3 if training else 1, training_mode=training, **named)


@step("InstanceNormalization", least_rank=3, empty=False)
def instance_norm(g: Draft, name: str, x: Tensor) -> None:
    g.op(name, x, *per_channel(g, x, 2), epsilon=epsilon(g))


@family("GroupNormalization", since=21)
def group_norm(g: Draft, name: str) -> None:
    groups = g.size(4, 32)
    shape = [g.extent(2), groups * g.size(3, 8), *(g.extent(5, 32) for _ in range(g.integer(1, 2)))]
    x = g.data(g.dtype(name), shape, g.magnitude)
    named = {"num_groups": groups, "epsilon": epsilon(g), "stash_type": g.maybe(1)}
    g.op(name, x, *per_channel(g, x, 2), **named)


@family("MeanVarianceNormalization")
def mean_variance_norm(g: Draft, name: str) -> None:
    x = g.data(g.dtype(name), [n + 2 for n in g.shape(4, 4)])
    g.op(name, x, axes=g.maybe(sorted(axis % 4 for axis in g.axes(4))), epsilon=epsilon(g))


@family("LRN", large=0)
def local_response_norm(g: Draft, name: str) -> None:
    named = {key: g.maybe(g.real(0.3, 2)) for key in ("alpha", "beta", "bias")}
    g.op(name, g.data(g.dtype(name), g.shape(4, 4)), size=g.integer(1, 6), **named)


@family("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", large=0)
def loss(g: Draft, name: str) -> None:
    dtype, classes = g.dtype(name), g.size(6) + 1
    batch, *rest = g.shape(1, 3)
    scores = g.data(dtype, [batch, classes, *rest])
    labels = g.data(g.pick(I32, I64), [batch, *rest], within=(0, classes - 1))
    weights = g.maybe(g.weight(dtype, [classes], within=(0.2, 2)))
    named: dict[str, Any] = {
        "ignore_index": g.pick(None, 0, -100),
        "reduction": g.pick(None, "none", "sum", "mean"),
    }
    outputs = g.integer(1, 2) if name.startswith("Softmax") else 1
    g.node(name, scores, labels, weights, outputs=outputs, **named)
