"""What the standard's node tests leave out: old opsets, symbolic sizes and corners."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import graphkiln as gk


def model_of(opset, body, shape, **weights):
    """A model from x to y."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g () => () {{ {body} }}')
    model.graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
    model.graph.output.add(name="y")
    for name, value in weights.items():
        array = np.asarray(value)
        model.graph.initializer.append(
            numpy_helper.from_array(array.astype("f4") if array.dtype == "f8" else array, name)
        )
    return model


def run(model, x):
    return gk.compile(model, checked=True).run({"x": x})["y"]


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)


AGAINST_REFERENCE = [
    (7, "y = Clip<min=-0.5, max=0.25>(x)", {}),
    (7, "y = Clip<max=0.25>(x)", {}),
    (7, "y = Slice<starts=[1, -3], ends=[1000, -1], axes=[1, 3]>(x)", {}),
    (7, "y = Pad<pads=[0, 0, 1, 2, 0, 1, 0, 3], value=1.5>(x)", {}),
    (7, 'y = Pad<pads=[0, 0, 1, 2, 0, 1, 0, 3], mode="reflect">(x)', {}),
    (7, "a, y = Split<axis=1, split=[1, 3]>(x)", {}),
    (7, "y = Dropout<ratio=0.3>(x)", {}),
    (11, "a, y = Split<axis=1>(x)", {}),
    (11, "t = Unsqueeze<axes=[0, 3]>(x) y = Squeeze<axes=[0]>(t)", {}),
    (11, "y = ReduceSum<axes=[1, -1], keepdims=0>(x)", {}),
    (11, "y = ReduceMean(x)", {}),
    (13, "y = ReduceL2<axes=[2]>(x)", {}),
    (11, "y = ArgMax<axis=-2>(x)", {}),
    (11, "y = DepthToSpace<blocksize=2>(x)", {}),
    (13, "y = SpaceToDepth<blocksize=2>(x)", {}),
    (13, "y = Flatten<axis=-1>(x)", {}),
    (13, "y = Tile(x, r)", {"r": [2, 1, 1, 3]}),
    (13, "y = Slice(x, s, e, a, t)", {"s": [-1], "e": [-(2**63)], "a": [3], "t": [-2]}),
    (13, "y = Gather<axis=2>(x, i)", {"i": [[0, -1], [3, 3]]}),
    (14, "y = Trilu<upper=0>(x, k)", {"k": 1}),
    (11, "y = Conv<group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]>(x, w)", {"w": noise(6, 2, 3, 2)}),
    (11, 'y = Conv<auto_pad="SAME_UPPER">(x, w, b)', {"w": noise(3, 4, 2, 3), "b": noise(3)}),
    (12, "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(x)", {}),
    (19, "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)", {}),
    (19, "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], count_include_pad=1>(x)", {}),
    (7, "y = InstanceNormalization(x, g, b)", {"g": noise(4), "b": noise(4) * 2}),
    (13, "s = Shape(x) y = ConstantOfShape(s)", {}),
    (13, "s = Shape(x) n = Gather(s, i) y = Range(z, n, d)", {"i": 3, "z": 1, "d": 3}),
    (13, "n = Size(x) f = Cast<to=1>(n) y = Range(z, f, d)", {"z": 0.0, "d": 7.0}),
    (13, "s = Shape(x) m = Mod(s, k) y = ConstantOfShape(m)", {"k": 5}),
    (15, "s = Shape<end=2>(x) t = Concat<axis=0>(s, m) y = Reshape(x, t)", {"m": [-1]}),
    (
        13,
        "s = Shape(x) t = Concat<axis=0>(m, s) e = Equal(t, m) u = Where(e, one, t) y = Expand(x, u)",
        {"m": [-1], "one": 1},
    ),
]


@pytest.mark.parametrize("declared", [(2, 4, 6, 8), ("n", 4, "h", "w")], ids=["fixed", "symbolic"])
@pytest.mark.parametrize(("opset", "body", "weights"), AGAINST_REFERENCE, ids=[case[1] for case in AGAINST_REFERENCE])
def test_against_the_reference_evaluator(opset, body, weights, declared):
    model, x = model_of(opset, body, declared, **weights), noise(2, 4, 6, 8)
    close(run(model, x), ReferenceEvaluator(model).run(None, {"x": x})[0])


def test_old_softmax_flattens():
    x = noise(2, 3, 4)
    want = np.exp(x) / np.exp(x).sum((1, 2), keepdims=True)
    close(run(model_of(11, "y = Softmax(x)", ("n", 3, "w")), x), want)
    close(run(model_of(11, "y = LogSoftmax<axis=-2>(x)", x.shape), x), np.log(want))


def test_batch_norm_that_is_not_spatial():
    x, g, b, m = noise(2, 3, 4), noise(3, 4), noise(3, 4) * 2, noise(3, 4) * 3
    model = model_of(7, "y = BatchNormalization<spatial=0>(x, g, b, m, v)", x.shape, g=g, b=b, m=m, v=g * g)
    close(run(model, x), (x - m) / np.sqrt(g * g + 1e-5) * g + b)


def test_old_group_norm_has_one_gain_a_group():
    x, g = noise(2, 6, 5), noise(2)
    groups = x.reshape(2, 2, 15)
    want = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5) * g[:, None]
    model = model_of(18, "y = GroupNormalization<num_groups=2>(x, g, b)", x.shape, g=g, b=g * 0)
    close(run(model, x), want.reshape(x.shape))


def test_max_pool_indices_count_channels_and_skip_padding():
    x = np.array([[[-np.inf, -np.inf, 1], [3, 3, 2]]], np.float32)
    model = model_of(12, "m, y = MaxPool<kernel_shape=[2], pads=[1, 0]>(x)", x.shape)
    assert run(model, x).tolist() == [[[0, 0, 2], [3, 3, 4]]]


def test_ceil_mode_never_counts_the_cells_that_it_adds():
    body = "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1>(x)"
    close(run(model_of(19, body, (1, 1, "w")), np.ones((1, 1, 4), np.float32)), np.float32([[[2 / 3, 1, 1 / 2]]]))


@pytest.mark.parametrize("declared", [3, "n"])
@pytest.mark.parametrize(("start", "end", "want"), [(-10, -10, [0]), (-1, 2**63 - 1, []), (2**63 - 1, 0, [2, 1])])
def test_backward_slices_clamp_as_the_standard_says(start, end, want, declared):
    model = model_of(13, "y = Slice(x, s, e, a, t)", [declared], s=[start], e=[end], a=[0], t=[-1])
    assert run(model, np.arange(3, dtype=np.float32)).tolist() == want


def test_log_sum_exp_keeps_infinities():
    x = np.array([[-np.inf, -np.inf], [np.inf, 0], [1000, -np.inf]], np.float32)
    model = model_of(13, "y = ReduceLogSumExp<axes=[1], keepdims=0>(x)", x.shape)
    assert run(model, x).tolist() == [-np.inf, np.inf, 1000]


def test_what_cannot_be_proved_is_checked():
    model = model_of(13, "y = Squeeze(x, a)", ("n", 2), a=[0])
    assert run(model, noise(1, 2)).shape == (2,)
    with pytest.raises(gk.InputError, match="n == 1"):
        run(model, noise(3, 2))


def test_the_exported_phase_of_a_negative_real_bin_is_pi():
    """The body is how PyTorch exports `stft(x).angle()`, which at an imaginary part of zero would give -pi."""
    body = """s = STFT(x, step, window)  re = Gather<axis=3>(s, first)  im = Gather<axis=3>(s, second)
        slope = Div(im, re)  angle = Atan(slope)  above = Greater(im, zero)  left = Less(re, zero)
        up = Add(angle, pi)  down = Sub(angle, pi)  turned = Where(above, up, down)  y = Where(left, turned, angle)"""
    x, window = noise(1, 60), np.hanning(20)
    model = model_of(17, body, x.shape, step=5, window=window, first=0, second=1, zero=0.0, pi=np.pi)
    spectra = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, 20, 1)[:, ::5] * window)
    assert (spectra[..., [0, 10]].real < 0).any(1).all()
    np.testing.assert_allclose(run(model, x), np.angle(spectra), atol=1e-4)
