"""Image inputs, against preprocessing that is written out pixel by pixel."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, helper, save
from oracle import both_widths, graph_of, steps
from PIL import Image
from typer.testing import CliRunner

import graphkiln as gk
from graphkiln import ImageInput, ops
from graphkiln.cli.commands import app
from graphkiln.compiler.images import choose_images, take_frames
from graphkiln.runtime.core.feed import Intake

BT601 = np.array([[298, 0, 409], [298, -100, -208], [298, 516, 0]])
NORMAL = {"mean": (120, 110.5, 100), "scale": (0.02, 0.03, 0.04)}
AIPP = """# A camera's frames
aipp_op {
  aipp_mode: static
  input_format: YUV420SP_U8
  src_image_size_w: 20
  src_image_size_h: 12
  crop: true
  load_start_pos_w: 3
  load_start_pos_h: 1
  crop_size_w: 9
  crop_size_h: 6
  csc_switch: true
  matrix_r0c0: 298 matrix_r0c1: 0 matrix_r0c2: 409
  matrix_r1c0: 298 matrix_r1c1: -100 matrix_r1c2: -208
  matrix_r2c0: 298 matrix_r2c1: 516 matrix_r2c2: 0
  mean_chn_0: 120 mean_chn_1: 110 min_chn_1: 0.5 mean_chn_2: 100
  var_reci_chn_0: 0.02 var_reci_chn_1: 0.03 var_reci_chn_2: 0.04
  padding: true left_padding_size: 2 bottom_padding_size: 1 padding_value: 7
  resize: false
}
"""
AS_SETTINGS = ImageInput(format="nv12", crop=(3, 1, 9, 6), padding=(2, 0, 0, 1), padding_value=7, **NORMAL)


def identity(shape, kind=TensorProto.FLOAT):
    x, y = (helper.make_tensor_value_info(name, kind, shape) for name in "xy")
    return helper.make_model(helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "identity", [x], [y]))


def frames(format, width, height, batch=1):
    shape = {"nv": (height * 3 // 2, width), "gr": (height, width)}.get(format[:2], (height, width, len(format)))
    return np.random.default_rng(width).integers(0, 256, (batch, *shape), np.uint8)


def expected(frame, s, width=11, height=7):
    """One frame as RGB, channels first."""
    planar = s.format.startswith("nv")
    rows = len(frame) * 2 // 3 if planar else len(frame)
    left, top, w, h = s.crop or (0, 0, frame.shape[1], rows)

    def pixel(x, y):
        x, y = left + min(x, w - 1), top + min(y, h - 1)
        if not planar:
            return np.array([frame[y, x] if s.format == "grey" else frame[y, x, s.format.index(c)] for c in "rgb"])
        u, v = frame[rows + y // 2, x // 2 * 2 :][:2][:: 1 if s.format == "nv12" else -1]
        return np.clip(BT601 @ (np.array([frame[y, x], u, v], int) - [16, 128, 128]) >> 8, 0, 255)

    room = np.array([width - s.padding[0] - s.padding[2], height - s.padding[1] - s.padding[3]])
    fit = np.maximum(np.floor(np.array([w, h]) * min(room / [w, h]) + 0.5), 1) if s.resize == "letterbox" else room
    (x0, y0), result = (s.padding[:2] + (room - fit) // 2).astype(int), np.full((height, width, 3), 0.0)
    result[:] = s.padding_value
    for j, i in np.ndindex(int(fit[1]), int(fit[0])):
        (x, a), (y, b) = (divmod(max((n + 0.5) * old / new - 0.5, 0), 1) for n, old, new in zip((i, j), (w, h), fit))
        taps = ((dx, dy, (a if dx else 1 - a) * (b if dy else 1 - b)) for dx in (0, 1) for dy in (0, 1))
        value = sum(weight * pixel(int(x) + dx, int(y) + dy) for dx, dy, weight in taps)
        result[y0 + j, x0 + i] = (value - s.mean) * np.array(s.scale)
    return result.transpose(2, 0, 1)


def build(settings, shape=("n", 3, 7, 11), kind=TensorProto.FLOAT, **options):
    return gk.compile(identity(shape, kind), image_inputs={"x": settings}, checked=True, **options)


def assert_right(actual, data, settings, **size):
    each = settings if isinstance(settings, list) else [settings] * len(data)
    np.testing.assert_allclose(actual, [expected(*pair, **size) for pair in zip(data, each)], atol=1e-4)


@pytest.fixture(scope="module")
def dynamic():
    return build(ImageInput(max_src_image_size=4000))


@pytest.mark.parametrize("format", ["nv12", "nv21", "rgb", "bgr", "xrgb", "bgrx", "grey"])
def test_each_format_in_both_modes(format, dynamic):
    settings, data = replace(AS_SETTINGS, format=format, size=(12, 8), crop=(3, 2, 9, 6)), frames(format, 12, 8, 2)
    model = build(settings)
    assert len(steps(model)) == 1
    assert_right(model.run([data])["y"], data, settings)
    assert_right(model.run([data[0].tobytes()])["y"], data[:1], settings)
    assert_right(dynamic.run([gk.Frame(data.tobytes(), settings)])["y"], data, settings)


@both_widths
@pytest.mark.parametrize(("format", "resize"), [("nv12", "letterbox"), ("bgr", "bilinear"), ("grey", "letterbox")])
def test_frames_of_any_size_are_resized(format, resize, target):
    settings = ImageInput(format=format, resize=resize, padding_value=(1, 2, 3), **NORMAL)
    model = build(settings, ("n", 7, 19, 3), target=target)
    for size in [(50, 8), (4, 30), (2, 2), (200, 2), *[(1, 1), (3, 1)] * (format != "nv12")]:
        data = frames(format, *size)
        assert_right(model.run({"x": data[0]})["y"].transpose(0, 3, 1, 2), data, settings, width=19)


def test_each_image_has_its_own_settings(dynamic):
    data = frames("nv12", 20, 12, 3)
    each = [
        AS_SETTINGS,
        ImageInput(format="nv12", resize="letterbox"),
        replace(AS_SETTINGS, resize="bilinear", crop=None),
    ]
    assert_right(dynamic.run({"x": gk.Frame(data, each)})["y"], data, each)


@pytest.mark.parametrize("most", [None, 999])
def test_the_evaluator_agrees(most):
    settings, data = replace(AS_SETTINGS, resize="letterbox", padding=(0, 1, 0, 0)), frames("nv12", 20, 12)
    graph = graph_of(lambda x: x, [np.zeros((1, 3, 7, 11), np.float32)])
    ports = choose_images({"x0": replace(settings, max_src_image_size=most)}, graph, ())
    model = gk.compile(graph, image_inputs={"x0": ports[0].settings})
    arrays, _ = Intake(model._package.description, ()).take([gk.Frame(data, settings) if most else data])
    assert_right(ops.evaluate(take_frames(graph, ports), arrays)[0], data, settings)


def test_other_types_and_channels():
    data = frames("rgb", 11, 7)
    planes = data.transpose(0, 3, 1, 2)
    signed = build({"channels": "bgr", "mean": 100}, kind=TensorProto.INT8).run([data])["y"]
    np.testing.assert_array_equal(signed, np.minimum(planes[:, ::-1].astype(int) - 100, 127))
    for kind in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
        np.testing.assert_array_equal(build({}, kind=kind).run([data])["y"].astype(int), planes)
    for settings, shape, mode in [
        ({}, (1, 1, 7, 11), "L"),
        ({"channels": "yuv", "standard": "jpeg"}, (1, 7, 11, 3), "YCbCr"),
    ]:
        theirs = Image.fromarray(data[0]).convert(mode)
        np.testing.assert_allclose(build(settings, shape).run([data])["y"].squeeze(), theirs, atol=2)


def test_a_network_with_gears_takes_frames():
    graph = graph_of(lambda x, y: x * 2 + y, [np.zeros((1, 3, 7, 11), np.float32)] * 2, [("n", 3, 7, 11)] * 2)
    model = gk.compile(graph, image_inputs={"x0": {"max_src_image_size": 9999}}, gears=[{"n": 2}])
    for batch in (1, 2):
        data = frames("nv12", 20, 12, batch)
        result = model.run([gk.Frame(data, AS_SETTINGS), np.ones((batch, 3, 7, 11), np.float32)])["y0"]
        assert_right((result - 1) / 2, data, AS_SETTINGS)


def test_queries_survive_saving(tmp_path, dynamic):
    settings = replace(AS_SETTINGS, size=[20, 12], matrix=BT601, input_bias=(16, 128, 128))
    build(settings).save(tmp_path / "m.kiln")
    spec = gk.load(tmp_path / "m.kiln").image_inputs["x"]
    assert (spec.mode, spec.settings, spec.format) == ("static", settings, "nv12")
    assert (spec.size_before, spec.size_after, spec.original_layout) == ((20, 12), (11, 7), "nchw")
    copy = pickle.loads(pickle.dumps(dynamic))
    assert [x.name for x in copy.inputs] == ["x"]
    assert (copy.image_inputs["x"].mode, copy.image_inputs["x"].settings.max_src_image_size) == ("dynamic", 4000)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"crop": (12, 0, 9, 6)}, "outside the 20 x 12 frame"),
        ({"crop": (-1, 0, 9, 6)}, "crop must be"),
        ({"crop": None}, "the frame is 20 x 12"),
        ({"format": "NV12"}, "Did you mean 'nv12'"),
        ({"size": (21, 12)}, "even width|must have the shape"),
        ({"padding": (6, 0, 5, 0)}, "leaves nothing"),
        ({"mean": (1, 2)}, "mean must be"),
        ({"scale": float("nan")}, "scale must be"),
        ({"matrix": [[1, 2, 3]]}, "matrix must be"),
    ],
)
def test_bad_settings(change, message, dynamic):
    settings = replace(AS_SETTINGS, **{"size": (20, 12), **change})
    with pytest.raises(gk.InputError, match=message):
        dynamic.run([gk.Frame(frames("nv12", 20, 12), settings)])
    with pytest.raises(gk.OptionError, match=message):
        build(settings)


def test_bad_frames(dynamic):
    any_size = build(AS_SETTINGS)
    for model, item, message in [
        (dynamic, frames("rgb", 11, 7), "gk.Frame"),
        (dynamic, gk.Frame(frames("nv12", 100, 100), AS_SETTINGS), "max_src_image_size is 4000"),
        (dynamic, gk.Frame(frames("nv12", 20, 12), [AS_SETTINGS] * 2), "2 settings for 1 frames"),
        (dynamic, gk.Frame(bytes(230), ImageInput()), "not whole rgb frames"),
        (dynamic, gk.Frame(np.zeros((19, 20), np.uint8), AS_SETTINGS), "cannot have 19"),
        (any_size, np.zeros((19, 20), np.uint8), "even width and height"),
        (any_size, frames("nv12", 10, 12), "crop reaches outside"),
        (any_size, np.zeros((18, 20), np.float32), "must be uint8"),
    ]:
        with pytest.raises(gk.InputError, match=message):
            model.run([item])


def test_an_aipp_file_from_windows(tmp_path):
    (path := tmp_path / "aipp.cfg").write_bytes(AIPP.replace("\n", "\r\n").encode("utf-8-sig"))
    data = frames("nv12", 20, 12)
    for option in (path, {"x": str(path)}):
        assert_right(gk.compile(identity((1, 3, 7, 11)), image_inputs=option).run([data])["y"], data, AS_SETTINGS)


def test_aipp_swaps(tmp_path):
    text = "aipp_op { aipp_mode: static input_format: XRGB8888_U8 ax_swap_switch: true rbuv_swap_switch: true }"
    (path := tmp_path / "aipp.cfg").write_text(text)
    data = frames("xrgb", 11, 7)
    np.testing.assert_array_equal(build(path, (1, 7, 11, 3)).run([data])["y"], data[..., :0:-1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("resize: false", "resize: true", "line 19: resize is not supported"),
        ("crop_size_w", "crop_sise_w", "line 10: unknown key 'crop_sise_w'. Did you mean 'crop_size_w'"),
        ("YUV420SP_U8", "YUYV_U8", "line 4: input_format cannot be YUYV_U8"),
        ("aipp_mode: static", "", "line 2: this aipp_op block needs aipp_mode"),
        ("static", "dynamic", "needs max_src_image_size"),
        ("crop: true", "related_input_rank: 1", "related_input_rank is 1"),
        ("0.02", "0,02", "line 17"),
    ],
)
def test_bad_aipp_files(tmp_path, old, new, message):
    (path := tmp_path / "aipp.cfg").write_text(AIPP.replace(old, new))
    with pytest.raises(gk.OptionError, match=message):
        gk.compile(identity((1, 3, 7, 11)), image_inputs=path)


def command(*words):
    CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.mark.parametrize("most", [None, 999])
def test_run_reads_pictures(tmp_path, most):
    build({"format": "bgrx", "max_src_image_size": most}, (1, 7, 11, 3)).save(model := tmp_path / "m.kiln")
    upright, turned = Image.fromarray(frames("rgb", 11, 7)[0]), Image.Exif()
    turned[0x0112] = 6
    deep = Image.fromarray(np.asarray(upright.convert("L")).astype(np.uint16) * 257)
    cases = [(upright.convert(mode), upright.convert(mode), {}) for mode in ("P", "RGBA", "L")]
    cases += [(upright.rotate(90, expand=True), upright, {"exif": turned}), (deep, upright.convert("L"), {})]
    for stored, seen, options in cases:
        stored.save(tmp_path / "p.PNG", **options)
        command("run", model, "-i", tmp_path / "p.PNG", "-o", tmp_path / "y.npy")
        np.testing.assert_array_equal(np.load(tmp_path / "y.npy")[0], seen.convert("RGB"))
    command("bench", model, "--seconds", 0.01)
    (tmp_path / "bad.png").write_text("not a picture")
    with pytest.raises(gk.FileError, match="as a picture"):
        command("run", model, "-i", tmp_path / "bad.png")


def test_run_makes_nv12_of_a_picture(tmp_path):
    save(identity((1, 3, 7, 11)), source := tmp_path / "m.onnx")
    (aipp := tmp_path / "aipp.cfg").write_text(AIPP)
    Image.new("RGB", (20, 12), (200, 90, 30)).save(tmp_path / "p.png")
    command("run", source, "--aipp", aipp, "-i", f"x={tmp_path / 'p.png'}", "-o", tmp_path / "y.npy")
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npy")[0, :, 3, 5] / NORMAL["scale"] + NORMAL["mean"], [200, 90, 30], atol=2
    )
    Image.new("RGB", (22, 12)).save(tmp_path / "p.png")
    with pytest.raises(gk.InputError, match="compiled for frames of 20 x 12"):
        command("run", source, "--aipp", aipp, "-i", tmp_path / "p.png")
