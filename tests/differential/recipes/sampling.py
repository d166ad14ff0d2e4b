"""Resizing, sampling on grids, and boxes."""

import numpy as np
from differential.arrays import F32, FLOATS, I64
from differential.builder import in_feed, least
from differential.recipes import recipe
from differential.recipes.windows import image
from differential.undefined import require


@recipe("Resize", 2.5)
@recipe("Upsample", 0.5)
def resize(g, op):
    x = (
        image(g, "Conv", g.one(4, 4, 4, 3, 5), 500)
        if g.chance(0.8)
        else g.pick(op, [2], lambda x: x.is_full and x.size < 500)
    )
    count, modern = min(x.rank - 2, 3) or 2, g.opset >= 11
    mode = g.one("nearest", "linear", *["cubic"] * (modern and count == 2)) if x.dtype in FLOATS else "nearest"
    choices = (1, 2, 2, 3, 1.5, 1.25) if op == "Upsample" else (1, 2, 2, 3, 1.5, 0.5, 0.75)
    factors = [max(g.choice(choices), 1 if least(size) < 2 else 0) for size in x.shape[-count:]]
    axes = (
        [g.signed(axis, x.rank) for axis in range(x.rank - count, x.rank)] if g.opset >= 18 and g.chance(0.3) else None
    )
    kept = 0 if axes else x.rank - count
    scales, sizes = np.array([1] * kept + factors, F32), None
    if not modern:
        # ONNX Runtime just copies if no size changes, whatever the scales.
        require(all(f <= 1 or int(least(size) * f) > least(size) for f, size in zip(factors, x.shape[-count:])))
        g.op(op, x, scales=scales, mode=mode)
        return
    if g.chance(0.4):
        scales, sizes = None if g.opset >= 13 else np.zeros(0, F32), g.sizes(x.shape[:kept] + g.shape(count, 300, 1))
    ways = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    way = g.maybe(*ways[: 5 if sizes and x.dtype in FLOATS else 4], *["half_pixel_symmetric"] * (g.opset >= 19))
    region = [0] * kept + [g.one(0, 0.25, -0.125)] * count + [1] * kept + [g.one(1, 0.75, 1.125)] * count
    smooth = mode != "nearest" and way != "tf_crop_and_resize" and g.chance(0.25)
    g.op(
        op,
        x,
        roi=np.array(region, F32) if way == "tf_crop_and_resize" else None if g.opset >= 13 else np.zeros(0, F32),
        scales=scales,
        sizes=sizes,
        axes=axes,
        mode=mode,
        coordinate_transformation_mode=way,
        nearest_mode=g.maybe("round_prefer_ceil", "floor", "ceil"),
        cubic_coeff_a=g.maybe(-0.5),
        exclude_outside=g.maybe(0, 1) if mode == "cubic" else None,
        extrapolation_value=g.maybe(7.0),
        antialias=1 if smooth else None,
        keep_aspect_ratio_policy=g.maybe("not_larger", "not_smaller") if sizes and axes else None,
    )


@recipe("GridSample", 0.6)
def grid_sample(g, op):
    x = image(g, "Conv", g.one(4, 4, 5) if g.opset >= 20 else 4, 500)
    grid = g.fresh(x.dtype, [x.shape[0], *g.shape(x.rank - 2, 60, 1), x.rank - 2], "plain")
    prefix = "bi" if g.opset < 20 else ""
    mode = g.maybe("nearest", f"{prefix}linear", *[f"{prefix}cubic"] * (x.rank == 4))
    g.op(op, x, grid, mode=mode, padding_mode=g.maybe("border", "reflection"), align_corners=g.maybe(0, 1))


@recipe("AffineGrid", 0.3)
def affine_grid(g, op):
    batch, rank = g.size(3, 1), g.one(2, 3)
    theta = g.fresh(g.dtype(op), [batch, rank, rank + 1], "plain")
    g.op(op, theta, g.sizes([batch, 3, *g.shape(rank, 200, 2)]), align_corners=g.maybe(0, 1))


def _boxes(g, shape, extent, dtype, first=None):
    """Corners in order. `first` gives the values of a column before them."""

    def make(feed):
        sizes = [in_feed(size, feed) for size in shape]
        corners = np.sort(g.numpy.random((*sizes, 2, 2)) * extent, -2).reshape(*sizes, 4)
        if first:
            corners = np.concatenate([g.numpy.integers(0, first, (*sizes, 1)), corners], -1)
        return corners.astype(dtype)

    return g.given(make)


@recipe("RoiAlign MaxRoiPool", 0.3)
def regions(g, op):
    x, count, bins = image(g, op, 4, 500), g.size(5, 1), [g.one(1, 2, 3), g.one(1, 2, 4)]
    extent, scale = min(map(least, x.shape[2:])) + 1, g.maybe(0.5)
    if op == "MaxRoiPool":
        g.op(
            op,
            x,
            _boxes(g, [count], extent, x.dtype, max(least(x.shape[0]), 1)),
            pooled_shape=bins,
            spatial_scale=scale,
        )
        return
    g.op(
        op,
        x,
        _boxes(g, [count], extent, x.dtype),
        g.integers([count], 0, x.shape[0]),
        output_height=bins[0],
        output_width=bins[1],
        sampling_ratio=g.maybe(1, 2),
        spatial_scale=scale,
        mode=g.maybe("avg", "max"),
        coordinate_transformation_mode=g.maybe("half_pixel", "output_half_pixel"),
    )


@recipe("NonMaxSuppression", 0.3)
def suppress(g, op):
    batch, count = g.size(2, 1), g.size(40)
    g.op(
        op,
        _boxes(g, [batch, count], 10, F32),
        g.fresh(F32, [batch, g.size(3, 1), count], "plain", True),
        max_output_boxes_per_class=np.array([g.one(0, 1, 3, 1000)], I64),
        iou_threshold=g.maybe(np.array([g.one(0.1, 0.5)], F32)),
        score_threshold=g.maybe(np.array([0.2], F32)),
        center_point_box=g.maybe(0, 1),
    )
