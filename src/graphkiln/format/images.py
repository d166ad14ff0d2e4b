"""The settings of an image input, and the arithmetic that they come to. Unsuitable settings raise ValueError."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.calls import explain_calls
from graphkiln.base.errors import suggest
from graphkiln.symbolic import Dim, Shape

# These keep every offset in a frame, and every sum of a conversion, within 32 bits.
MAX_SIDE, _MAX_COEFFICIENT = 1 << 14, (1 << 15) - 1

# The bytes of a pixel, in order. The last two have a plane of Y, and then the pairs that 2 x 2 pixels share.
FORMATS = {name: name for name in ("rgb", "bgr", "xrgb", "xbgr", "rgbx", "bgrx")}
FORMATS |= {"grey": "y", "nv12": "yuv", "nv21": "yvu"}

Matrix = tuple[tuple[int, ...], ...]
IDENTITY: Matrix = ((256, 0, 0), (0, 256, 0), (0, 0, 256))


class Standard(NamedTuple):
    to_rgb: Matrix
    to_yuv: Matrix
    bias: tuple[int, ...]


STANDARDS = {
    "bt601": Standard(
        ((298, 0, 409), (298, -100, -208), (298, 516, 0)),
        ((66, 129, 25), (-38, -74, 112), (112, -94, -18)),
        (16, 128, 128),
    ),
    "bt709": Standard(
        ((298, 0, 459), (298, -55, -136), (298, 541, 0)),
        ((47, 157, 16), (-26, -86, 112), (112, -102, -10)),
        (16, 128, 128),
    ),
    "jpeg": Standard(
        ((256, 0, 359), (256, -88, -183), (256, 454, 0)),
        ((77, 150, 29), (-43, -85, 128), (128, -107, -21)),
        (0, 128, 128),
    ),
}


@explain_calls
@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """How uint8 frames become an input of a model. The steps run in the order of the fields."""

    # One of rgb, bgr, xrgb, xbgr, rgbx, bgrx, grey, nv12 and nv21.
    format: str = "rgb"
    # The frame's (width, height), where 0 is the model's. None is any size if frames are cropped or resized.
    size: tuple[int, int] | None = None
    # (left, top, width, height). A width or height of 0 is the model's.
    crop: tuple[int, int, int, int] | None = None
    # What the model wants: rgb, bgr, yuv or grey. None is rgb for three channels, and grey for one.
    channels: str | None = None
    # What YUV means: bt601 or bt709, both of narrow range, or jpeg.
    standard: str = "bt601"
    # In place of those two: ((matrix . (pixel - input_bias)) >> 8) + output_bias, on (R, G, B) or (Y, U, V).
    matrix: Matrix | None = None
    input_bias: tuple[int, ...] = (0, 0, 0)
    output_bias: tuple[int, ...] = (0, 0, 0)
    # "bilinear" stretches the picture to fit. "letterbox" keeps its proportions, centres it and pads the rest.
    resize: str | None = None
    # (pixel - mean) * scale, with pixels from 0 to 255. One number, or one for each of the model's channels.
    mean: float | tuple[float, ...] = 0.0
    scale: float | tuple[float, ...] = 1.0
    # (left, top, right, bottom), filled with `padding_value`, which is not normalised.
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    padding_value: float | tuple[float, ...] = 0.0
    # The axes of the model's input, nchw or nhwc. None tells them from its shape.
    layout: str | None = None
    # Chooses dynamic mode, in which each call brings its settings, and at most this many bytes of frames.
    max_src_image_size: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _plain(getattr(self, field.name)))


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


class Recipe(NamedTuple):
    """All that the kernel does to one frame. In dynamic mode it reads these numbers, flattened, from a tensor."""

    # Bytes from one pixel to the next, whether a plane of chroma follows, and each channel's bit in a pixel's word.
    step: Dim
    planar: Dim
    shifts: Shape
    size: Shape
    # Two boxes, as (left, top, width, height): the part of the frame, and where it goes in the result.
    source: Shape
    destination: Shape
    # Three rows of three, and what is added to each row's sum before the shift, which has both biases in it.
    matrix: Shape
    offsets: Shape
    mean: tuple[Any, ...]
    scale: tuple[Any, ...]
    fill: tuple[Any, ...]

    def flat(self) -> list[Any]:
        return [self.step, self.planar, *(number for part in self[2:] for number in part)]


# The lengths of a recipe's tuples, and of the whole when flat.
RECIPE_PARTS = (3, 2, 4, 4, 9, 3, 3, 3, 3)
RECIPE_LENGTH = 2 + sum(RECIPE_PARTS)


def settings_name(name: str) -> str:
    """The hidden input that holds a recipe for each frame of a dynamic image input."""
    return f"{name}#settings"


def is_planar(format: str) -> bool:
    return format in ("nv12", "nv21")


def frame_shape(format: str, width: Dim, height: Dim) -> Shape:
    if is_planar(format):
        return height * 3 // 2, width
    return (height, width) if format == "grey" else (height, width, len(format))


def frame_size(format: str, shape: Shape) -> tuple[Dim, Dim]:
    """The (width, height) of one frame of this shape."""
    return shape[1], shape[0] // 3 * 2 if is_planar(format) else shape[0]


def validate(settings: ImageInput) -> None:
    """Refuse what is wrong whatever the model."""
    choices: dict[str, list[str | None]] = {
        "format": [*FORMATS],
        "channels": [None, "rgb", "bgr", "yuv", "grey"],
        "standard": [*STANDARDS],
        "resize": [None, "bilinear", "letterbox"],
        "layout": [None, "nchw", "nhwc"],
    }
    for name, known in choices.items():
        if (value := getattr(settings, name)) not in known:
            raise ValueError(f"{name} cannot be {value!r}. {suggest(str(value).lower(), filter(None, known))}")
    for name, count in (("size", 2), ("crop", 4), ("padding", 4), ("input_bias", 3), ("output_bias", 3)):
        value, high = getattr(settings, name), 255 if count == 3 else MAX_SIDE
        if not _integers(value, count, 0, high) and (value is not None or name not in ("size", "crop")):
            raise ValueError(f"{name} must be {count} whole numbers from 0 to {high}, not {value!r}")
    if (rows := settings.matrix) is not None:
        low, high = -_MAX_COEFFICIENT - 1, _MAX_COEFFICIENT
        if not isinstance(rows, tuple) or len(rows) != 3 or not all(_integers(row, 3, low, high) for row in rows):
            raise ValueError(f"matrix must be 3 rows of 3 whole numbers from {low} to {high}, not {rows!r}")
        if settings.channels:
            raise ValueError("give either channels or matrix, since the rows of a matrix are the channels")
    elif any(settings.input_bias) or any(settings.output_bias):
        raise ValueError("input_bias and output_bias need a matrix")
    for name in ("mean", "scale", "padding_value"):
        numbers = value if isinstance(value := getattr(settings, name), tuple) else (value,)
        if len(numbers) not in (1, 3) or not all(type(x) in (int, float) and abs(x) < 3e38 for x in numbers):
            raise ValueError(f"{name} must be a finite number, or one for each channel, not {value!r}")
    if (most := settings.max_src_image_size) is not None and not _integers((most,), 1, 1, 1 << 40):
        raise ValueError(f"max_src_image_size must be a positive number of bytes, not {most!r}")


def _integers(value: Any, count: int, low: int, high: int) -> bool:
    return isinstance(value, tuple) and len(value) == count and all(type(n) is int and low <= n <= high for n in value)


def _room(settings: ImageInput, result: tuple[int, int]) -> tuple[int, int]:
    left, top, right, bottom = settings.padding
    width, height = result[0] - left - right, result[1] - top - bottom
    if width < 1 or height < 1:
        raise ValueError(f"the padding {settings.padding} leaves nothing of the model's {result[0]} x {result[1]}")
    return width, height


def fixed_size(settings: ImageInput, result: tuple[int, int]) -> tuple[int, int] | None:
    """The (width, height) that frames must have to become a `result` of that size, unless any will do."""
    if settings.size is None and (settings.resize or settings.crop):
        return None
    (width, height), usual = settings.size or (0, 0), result if settings.crop else _room(settings, result)
    return width or usual[0], height or usual[1]


def make_recipe(settings: ImageInput, size: tuple[Dim, Dim], result: tuple[int, int], channels: int) -> Recipe:
    """For valid settings. Where `size` is symbolic, the caller must see to its evenness and to the crop's fit."""
    (width, height), planar, room = size, is_planar(settings.format), _room(settings, result)
    if any(isinstance(n, int) and not 1 <= n <= MAX_SIDE for n in size):
        raise ValueError(f"a frame's sides must be from 1 to {MAX_SIDE}, not {width} x {height}")
    if planar and any(isinstance(n, int) and n % 2 for n in size):
        raise ValueError(f"an {settings.format} frame needs an even width and height, not {width} x {height}")
    left, top, w, h = settings.crop or (0, 0, width, height)
    w, h = room[0] if w == 0 else w, room[1] if h == 0 else h
    if sym.at_most(left + w, width).refuted or sym.at_most(top + h, height).refuted:
        raise ValueError(f"the crop of {w} x {h} at ({left}, {top}) reaches outside the {width} x {height} frame")
    if not settings.resize and (w, h) != room:
        padded = " inside the padding" if any(settings.padding) else ""
        raise ValueError(
            f"the {'crop' if settings.crop else 'frame'} is {w} x {h}, and the model takes {room[0]} x {room[1]}"
            f"{padded}. Crop, pad or resize it to fit."
        )
    fitted: Shape = room
    if settings.resize == "letterbox":
        nearest = (2 * w * room[1] + h) // (2 * h), (2 * h * room[0] + w) // (2 * w)
        fitted = tuple(sym.maximum(sym.minimum(n, most), 1) for n, most in zip(nearest, room))
    corner = (before + (most - n) // 2 for before, most, n in zip(settings.padding, room, fitted))
    order = FORMATS[settings.format]
    shifts = (0, 0, 0) if order == "y" else tuple(8 * order.index(c) for c in ("yuv" if planar else "rgb"))
    matrix, before, after = _conversion(settings, channels)
    offsets = tuple(256 * bias - sum(m * b for m, b in zip(row, before)) for row, bias in zip(matrix, after))
    mean, scale, fill = (_each(settings, name, channels) for name in ("mean", "scale", "padding_value"))
    step, boxes = 1 if planar else len(order), ((left, top, w, h), (*corner, *fitted))
    return Recipe(step, int(planar), shifts, size, *boxes, sum(matrix, ()), offsets, mean, scale, fill)


def _each(settings: ImageInput, name: str, channels: int) -> tuple[float, ...]:
    numbers = value if isinstance(value := getattr(settings, name), tuple) else (value,)
    if len(set(numbers)) > channels and not settings.matrix and settings.channels != "yuv":
        raise ValueError(f"{name} has three values, and the model takes one channel")
    return tuple(map(float, numbers * 3))[:3]


def _conversion(settings: ImageInput, count: int) -> tuple[Matrix, tuple[int, ...], tuple[int, ...]]:
    """The matrix, and the biases before and after it. A model of one channel takes the first row."""
    if settings.matrix:
        return settings.matrix, settings.input_bias, settings.output_bias
    wanted, none = settings.channels or ("rgb" if count == 3 else "grey"), (0, 0, 0)
    if count == 1 and wanted in ("rgb", "bgr"):
        raise ValueError(f"the model takes one channel, so it cannot be given {wanted}")
    to_rgb, to_yuv, bias = STANDARDS[settings.standard]
    if wanted == "yuv":
        return (IDENTITY, none, none) if is_planar(settings.format) else (to_yuv, none, bias)
    if is_planar(settings.format):
        colours, grey = to_rgb, (to_rgb[0][0], 0, 0)
    else:
        colours, bias = IDENTITY, none
        grey = IDENTITY[0] if settings.format == "grey" else STANDARDS["jpeg"].to_yuv[0]  # type: ignore[assignment]
    return {"rgb": colours, "bgr": colours[::-1], "grey": (grey,) * 3}[wanted], bias, none
