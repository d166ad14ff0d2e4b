"""Transposed convolution, resizing, sampling, einsum and spectra, beyond the standard's node tests."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from oracle import assert_close, normal

import graphkiln as gk
from graphkiln import ops
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.onnx import import_model
from graphkiln.graph import walk


def model_of(body, feed, symbolic=False, opset=22, **weights):
    """A model from the arrays of `feed` to y. If it is symbolic, so is every size of x but its second."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g () => () {{ {body} }}')
    for name, x in feed.items():
        shape = [f"n{a}" if symbolic and name == "x" and a != 1 else n for a, n in enumerate(x.shape)]
        model.graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape))
    model.graph.output.add(name="y")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def compiled(body, feed, **options):
    return gk.compile(model_of(body, feed, **options), checked=True).run(feed)["y"]


def evaluated(body, feed, **options):
    return ops.evaluate(import_model(model_of(body, feed, **options), Signature()), list(feed.values()))[0]


def reference(body, feed, **options):
    return ReferenceEvaluator(model_of(body, feed, **options)).run(None, feed)[0]


def floats(*items):
    return np.array(items, np.float32)


def spread(x, w, groups, stride, dilation, before, length):
    """A transposed convolution along one axis, by its definition."""
    full = np.zeros((len(x), groups * w.shape[1], 100), np.float32)
    for c, m, t, i in np.ndindex(*w.shape, x.shape[2]):
        full[:, c // (len(w) // groups) * w.shape[1] + m, i * stride + t * dilation] += x[:, c, i] * w[c, m, t]
    return full[..., before : before + length]


@pytest.mark.parametrize("symbolic", [False, True])
def test_conv_transpose_with_every_stride_dilation_and_padding(symbolic):
    x = normal(1, 4, 7)
    for k, s, d, (before, after, extra) in itertools.product([1, 2, 5], [1, 2, 3], [1, 2], [(0, 0, 1), (4, 1, 0)]):
        w, b = normal(4, 2, k), normal(4)
        attributes = f"strides=[{s}], dilations=[{d}], pads=[{before}, {after}], output_padding=[{extra}]"
        got = evaluated(f"y = ConvTranspose<group=2, {attributes}>(x, w, b)", {"x": x}, symbolic=symbolic, w=w, b=b)
        length = 6 * s + (k - 1) * d + 1 + extra - before - after
        assert_close(got, spread(x, w, 2, s, d, before, length) + b[:, None])


IMAGE = {"x": normal(2, 4, 5, 7)}
BOXES = {"r": floats([0, 0, 6, 4], [-9, -30, 40, 3], [2, 2, 2, 2], [5, 4, 1, 1]), "i": np.array([1, 0, 1, 0])}
AGAINST_REFERENCE = [
    ("y = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w)", {}, {"w": normal(4, 3, 4, 4)}),
    ('y = ConvTranspose<strides=[2, 3], auto_pad="SAME_LOWER">(x, w)', {"w": normal(4, 3, 3, 4)}, {}),
    ('y = Resize<mode="linear">(x, , s)', {}, {"s": floats(1, 1, 2, 1.5)}),
    ('y = Resize<mode="linear", antialias=1, axes=[2, 3]>(x, , , s)', {}, {"s": np.array([2, 3])}),
    ('y = Resize<mode="cubic", exclude_outside=1, axes=[-1]>(x, , s)', {}, {"s": floats(1.3)}),
    ('y = Resize<axes=[2, 3], keep_aspect_ratio_policy="not_smaller">(x, , , s)', {}, {"s": np.array([8, 8])}),
    ('y = GridSample<padding_mode="reflection">(x, g)', {"g": 3 * normal(2, 3, 2, 2)}, {}),
    ("y = RoiAlign<output_height=2>(x, r, i)", BOXES, {}),
    ('y = RoiAlign<mode="max", output_width=2>(x, r, i)', BOXES, {}),
    (
        "y = DeformConv<group=2, offset_group=2, strides=[2, 2]>(x, w, o)",
        {"o": normal(2, 24, 2, 3)},
        {"w": normal(6, 2, 2, 3)},
    ),
    ("y = LRN<size=4, alpha=0.5>(x)", {}, {}),
    ("y = CenterCropPad<axes=[2, 3]>(x, s)", {}, {"s": np.array([8, 4])}),
]


@pytest.mark.parametrize(("body", "feed", "weights"), AGAINST_REFERENCE, ids=[case[0] for case in AGAINST_REFERENCE])
def test_symbolic_sizes(body, feed, weights):
    feed = IMAGE | feed
    # Compiling is slow, so only those with the most intricate index arithmetic run as generated code.
    run = compiled if "DeformConv" in body or "SAME_LOWER" in body else evaluated
    assert_close(run(body, feed, symbolic=True, **weights), reference(body, feed, **weights))


def test_col2im_with_strides_that_overlap_or_leave_gaps():
    body = "y = Col2Im<strides=[2, 3], dilations=[1, 2], pads=[1, 0, 2, 1]>(x, i, b)"
    feed, sizes = {"x": normal(2, 12, 12)}, {"i": np.array([6, 8]), "b": np.array([3, 2])}
    assert_close(evaluated(body, feed, **sizes), reference(body, feed, **sizes))


@pytest.mark.parametrize(
    ("opset", "body"), [(7, "y = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)"), (19, "y = Resize(x, , s)")]
)
def test_whole_nearest_factors_are_a_view(opset, body):
    graph = import_model(model_of(body, IMAGE, symbolic=True, opset=opset, s=floats(1, 1, 2, 3)), Signature())
    assert not any(isinstance(node.op, ops.Gather) for node in walk(graph.outputs))
    assert_close(ops.evaluate(graph, [IMAGE["x"]])[0], IMAGE["x"].repeat(2, 2).repeat(3, 3))


@pytest.mark.parametrize("symbolic", [False, True])
def test_rounding_ties_are_exact(symbolic):
    body, feed = 'y = Resize<nearest_mode="round_prefer_ceil">(x, , , s)', {"x": np.arange(20, dtype=np.float32)}
    assert compiled(body, feed, symbolic=symbolic, s=[6]).tolist() == [1, 5, 8, 11, 15, 18]


def test_a_scale_is_only_as_exact_as_float32():
    feed = {"x": np.arange(10, dtype=np.float32)}
    body = 'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , s)'
    assert evaluated(body, feed, s=floats(1 / 3)).tolist() == [0, 3, 6]
    assert evaluated(body, feed, s=floats(0.7)).shape == (7,)


def test_opset_10_rounds_up_only_where_it_shrinks():
    feed = {"x": floats([1, 2, 3, 4], [5, 6, 7, 8])}
    assert evaluated("y = Resize(x, s)", feed, opset=10, s=floats(1.5, 0.6)).tolist() == [[1, 3], [1, 3], [5, 7]]


def test_a_feature_map_is_resized_with_its_channels_last():
    body, feed = 'y = Resize<mode="linear">(x, , s)', {"x": normal(1, 9, 3, 4)}
    assert_close(evaluated(body, feed, s=floats(1, 1, 2, 2)), reference(body, feed, s=floats(1, 1, 2, 2)))


def test_scales_as_data():
    feed = {"x": floats(1, np.inf, 3), "s": floats(1)}
    model = gk.compile(model_of('y = Resize<mode="linear">(x, , s)', feed), checked=True)
    with pytest.raises(gk.KilnError):
        model.run(feed | {"s": floats(-1)})
    assert model.run(feed | {"s": floats(0.1)})["y"].shape == (0,)
    assert_close(model.run(feed)["y"], feed["x"])


def test_a_grid_of_infinities_reads_nothing_outside():
    feed = {"x": floats([[1, 2, 3]]), "g": floats([[np.inf], [-1e30], [np.nan], [0]])}
    assert_close(compiled("y = GridSample(x, g)", feed), floats([[0, 0, np.nan, 2]]))


def test_boxes_may_be_huge_or_absent_but_not_of_a_missing_image():
    source = model_of("y = RoiAlign(x, r, i)", IMAGE | BOXES)
    for boxes in source.graph.input[1:]:
        boxes.type.tensor_type.shape.dim[0].dim_param = "boxes"
    model = gk.compile(source, checked=True)
    with pytest.raises(gk.KilnError, match="out of range"):
        model.run(IMAGE | BOXES | {"i": np.array([0, 0, -1, 0])})
    assert model.run(IMAGE | {name: x[:0] for name, x in BOXES.items()})["y"].shape == (0, 4, 1, 1)
    assert abs(model.run(IMAGE | {"r": floats([0, 0, 1e15, 1e15]), "i": np.array([0])})["y"]).max() < 1e-20


def test_max_roi_pool():
    feed = {"x": np.arange(24, dtype=np.float32).reshape(1, 1, 4, 6), "r": floats([0, 1, 0, 5, 4], [0, 8, 1, 16, 3])}
    got = compiled("y = MaxRoiPool<pooled_shape=[1, 2], spatial_scale=0.5>(x, r)", feed)
    assert got.tolist() == [[[[14, 15]]], [[[17, 0]]]]


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ab,cd,bc,d", [(2, 3), (4, 5), (3, 4), (5,)]),
        ("i...i,...->...", [(3, 2, 1, 3), (4,)]),
        ("bA,Ac", [(2, 1), (3, 4)]),
        ("aB,->Ba", [(2, 3), ()]),
        ("ij,jk->", [(2, 0), (0, 3)]),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_einsum(equation, shapes, symbolic):
    feed = {name: normal(*shape) for name, shape in zip("xabc", shapes)}
    got = evaluated(f'y = Einsum<equation="{equation}">({", ".join(feed)})', feed, symbolic=symbolic)
    assert_close(got, np.asarray(np.einsum(equation, *feed.values())))


@pytest.mark.parametrize(("n", "symbolic"), [(9, True), (1200, False), (521, False)])
def test_dft_of_symbolic_composite_and_prime_lengths(n, symbolic):
    x = normal(n, 1)
    spectrum = evaluated("y = DFT<onesided=1>(x)", {"x": x}, symbolic=symbolic)
    assert_close(spectrum, np.fft.rfft(x, axis=0).astype(np.complex64).view(np.float32))
    assert_close(evaluated("y = DFT<onesided=1, inverse=1>(x, n)", {"x": spectrum}, symbolic=symbolic, n=n), x)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ('y = Einsum<equation="abc->a">(x)', "does not fit"),
        ('y = Einsum<equation="abcc->a">(x)', "diagonal|broadcast"),
        ('y = Einsum<equation="a.b">(x)', "not letters"),
        ("y = Resize(x)", "either"),
        ("y = Resize(x, , s)", "4 elements"),
        ("y = Resize<axes=[2, -2]>(x, , s)", "repeat"),
        ("y = Resize<axes=[2, 3]>(x, , s)", "factor of 0"),
        ("y = ConvTranspose<pads=[9, 0, 9, 0]>(x, w)", "padding leaves"),
        ("y = GridSample(x, w)", "cannot sample"),
        ("y = DFT(x)", "not a signal"),
    ],
)
def test_bad_nodes_are_refused(body, problem):
    with pytest.raises(gk.ModelError, match=problem):
        evaluated(body, IMAGE, s=floats(0, 2), w=normal(4, 1, 2, 2))
