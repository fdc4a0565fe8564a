"""Resizing, and sampling between pixels."""

from __future__ import annotations

import numpy as np

from ..draft import Draft, Oracle
from ..dtypes import F16, F32, I8, I32, I64, U8
from ..family import family
from ..tolerance import EXACT, SUMMED, Error

SCALES = (2, 2, 3, 4, 0.5, 0.25, 1.5, 1 / 3, 2 / 3, 0.2, 0.8, 0.6, 0.7, 1.1, 1.2, 2.5, 1)
PLACEMENTS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "asymmetric")


def interpolated(extent: int) -> Error:
    """A position is rounded at the size of the extent, and the result moves with it."""
    return Error(SUMMED.roundings + 4 * extent, "peak", steps=1, is_single=True)


@family("Resize", share=8)
def resize(g: Draft, name: str) -> None:
    is_early = g.opset < 11
    mode = g.pick(None, "nearest", "linear", "linear" if is_early else "cubic")
    is_nearest = mode in (None, "nearest")
    g.distrust(Oracle.REFERENCE, is_nearest or is_early)
    dtype = g.pick(F32, F32, F16, U8, I32) if is_nearest or is_early else g.float_type(name)
    if mode == "linear" and g.chance(0.15):
        dtype = g.pick(U8, I8, I32)
    side = 40 if is_nearest else 9
    x = g.data(
        dtype, [g.extent(2, 1), g.size(2, 8), g.extent(side, 128) + 4, g.extent(side, 128) + 4]
    )
    scales = [g.pick(*SCALES, g.real(0.3, 3)) for _ in range(2)]
    # The reference multiplies by a scale in f64, which can make an extent one less.
    extents = np.array(x.shape[2:], F32)
    sizes_in_f32 = np.floor(extents * np.array(scales, F32))
    is_inexact = any(sizes_in_f32 != np.floor(x.shape[2:] * np.array(scales, F32)))
    g.distrust(Oracle.REFERENCE, is_inexact or all(sizes_in_f32 == extents))
    error = EXACT if is_nearest else interpolated(max(x.shape))
    if is_early:
        g.op(name, x, g.constant([1, 1, *scales], F32), mode=mode, error=error)
        return

    own = {11: ["tf_half_pixel_for_nn"], 13: [], 18: []}.get(g.opset, ["half_pixel_symmetric"])
    placement = g.pick(None, *PLACEMENTS, "tf_crop_and_resize", *own)
    g.distrust(Oracle.REFERENCE, placement == "tf_half_pixel_for_nn")
    axes = g.pick(None, None, [2, 3], [3, 2], [-1, -2]) if g.opset >= 18 else None

    def listed(leading: list[float], spatial: list[float]) -> list[float]:
        return leading + spatial if axes is None else [spatial[axis % 4 - 2] for axis in axes]

    nothing = g.constant([], F32, fed=0) if g.opset < 13 else None
    region, sizes, policy = nothing, None, None
    if placement == "tf_crop_and_resize":
        starts, ends = ([g.real(*span) for _ in range(2)] for span in ((-0.2, 0.4), (0.6, 1.2)))
        region = g.constant(listed([0, 0], starts) + listed([1, 1], ends), F32)
        g.distrust(Oracle.RUNTIME, any(sizes_in_f32 == extents))
    factors = g.constant(listed([1, 1], scales), F32)
    if g.chance(0.4):
        wanted = [max(1.0, n * scale // 1) for n, scale in zip(x.shape[2:], scales, strict=True)]
        sizes = g.constant(listed(list(x.shape[:2]), wanted))
        policy = g.pick(None, "stretch", "not_larger", "not_smaller") if axes else None
        g.distrust(Oracle.RUNTIME, policy and axes and axes[0] < 0)
    g.op(
        name,
        x,
        region,
        nothing if sizes else factors,
        sizes,
        mode=mode,
        coordinate_transformation_mode=placement,
        nearest_mode=g.pick(
            None, "round_prefer_floor", "round_prefer_ceil", "floor", "floor", "ceil"
        ),
        cubic_coeff_a=g.maybe(-0.5),
        exclude_outside=g.flag() if mode == "cubic" else None,
        antialias=None if is_nearest else g.flag(),
        extrapolation_value=g.maybe(7.0),
        keep_aspect_ratio_policy=policy,
        axes=axes,
        error=error,
    )


@family("Upsample")
def upsample(g: Draft, name: str) -> None:
    x = g.data(F32, [g.extent(2), g.size(3), g.extent(9, 64), g.extent(9, 64)])
    scales = [1.0, 1.0, *(float(g.pick(*(s for s in SCALES if s >= 1))) for _ in range(2))]
    mode = g.pick(None, "nearest", "linear")
    g.distrust(Oracle.REFERENCE)
    error = interpolated(max(x.shape)) if mode == "linear" else EXACT
    if g.has(name, "scales"):
        g.op(name, x, scales=scales, mode=mode, error=error)
    else:
        g.op(name, x, g.constant(scales, F32), mode=mode, error=error)


@family("AffineGrid")
def affine_grid(g: Draft, name: str) -> None:
    axes, batch = g.pick(2, 3), g.extent(3)
    size = [batch, 2, *(g.extent(6, 32) + 1 for _ in range(axes))]
    g.op(name, g.data(g.dtype(name), [batch, axes, axes + 1]), size=size, align_corners=g.flag())


@family("GridSample", share=2)
def grid_sample(g: Draft, name: str) -> None:
    dtype, batch = g.float_type(name), g.extent(2)
    modes = ("linear", "cubic") if g.opset >= 20 else ("bilinear", "bicubic")
    mode = g.pick(None, "nearest", *modes)
    axes = g.pick(2, 2, 3) if g.opset >= 20 and mode != "cubic" and not g.is_large else 2
    x = g.data(dtype, [batch, g.size(2, 16), *(g.extent(6, 64) + 1 for _ in range(axes))])
    shape = [batch, *(g.extent(3, 64) for _ in range(axes)), axes]
    # Multiples of 1/64 are placed without rounding, so that ties are ties in every engine.
    points = g.rng().integers(-110, 110, shape) / 64
    if mode != "nearest":
        points = points + g.rng().random(shape) / 64
    padding = g.pick(None, "zeros", "border", "reflection")
    g.distrust(Oracle.REFERENCE, mode == modes[1] and padding in ("border", "reflection"))
    named = {"align_corners": g.flag(), "padding_mode": padding}
    error = interpolated(max(x.shape[2:]))
    g.op(name, x, g.constant(points, dtype, fed=0.8), mode=mode, error=error, **named)


@family("RoiAlign", large=0)
def roi_align(g: Draft, name: str) -> None:
    dtype, count, scale = g.dtype(name), g.extent(3), g.pick(None, 0.5, 0.25)
    x = g.data(dtype, [g.size(2), g.size(2), g.extent(8) + 3, g.extent(8) + 3])
    g.distrust(Oracle.REFERENCE, g.opset < 16)
    corners = np.sort(g.rng().uniform(-1.5, 10, (count, 2, 2)), 1).reshape(count, 4)
    g.op(
        name,
        x,
        g.constant(corners / (scale or 1), dtype, fed=0.9),
        g.data(I64, [count], within=(0, x.shape[0] - 1)),
        mode=g.pick(None, "avg", "max"),
        output_height=g.maybe(g.size(3), 0.8),
        output_width=g.maybe(g.size(3), 0.8),
        sampling_ratio=g.pick(None, 0, 1, 2),
        spatial_scale=scale,
        coordinate_transformation_mode=g.pick(None, "half_pixel", "output_half_pixel"),
        error=interpolated(12),
    )
