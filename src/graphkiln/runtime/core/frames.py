"""Image inputs at run time: what a model says of them, and turning frames into the arrays that its code reads."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.base.calls import explain_calls
from graphkiln.base.dtypes import U8, Array
from graphkiln.base.errors import InputError
from graphkiln.base.records import record
from graphkiln.format import images
from graphkiln.format.description import ImagePort, Port
from graphkiln.format.images import ImageInput


@explain_calls
@dataclass(frozen=True, eq=False)
class Frame:
    """Frames for a dynamic image input, with their settings: one for all, or a list with one for each."""

    data: Any
    settings: ImageInput | Sequence[ImageInput]


@record
class ImageSpec:
    """An image input. Sizes are (width, height). What each call decides is None."""

    mode: str
    settings: ImageInput
    format: str | None
    size_before: tuple[int, int] | None
    size_after: tuple[int, int]
    # The input as the source model declared it.
    original_layout: str
    original_dtype: np.dtype[Any]
    original_shape: tuple[int | str, ...]


def image_spec(port: ImagePort) -> ImageSpec:
    settings, shape = port.settings, tuple(n if isinstance(n, int) else str(n) for n in port.original.shape)
    after = port.size, port.layout, port.original.dtype.numpy, shape
    if settings.max_src_image_size:
        return ImageSpec("dynamic", settings, None, None, *after)
    return ImageSpec("static", settings, settings.format, images.fixed_size(settings, port.size), *after)


def unpack(item: Any, port: ImagePort, accept: Callable[[Any, Port], Array]) -> Mapping[str, Array]:
    """The arrays, by input name, for one item of a feed. `accept(item, port)` makes an array."""
    name, dynamic = port.original.name, bool(port.settings.max_src_image_size)
    if isinstance(item, Frame) != dynamic:
        advice = "give gk.Frame(data, settings)" if dynamic else "its settings are compiled in: give the data alone"
        raise InputError(f"image input {name!r} is {'dynamic' if dynamic else 'static'}, so {advice}")
    data = accept(item.data if dynamic else item, Port(name, U8, ()))
    try:
        if not dynamic:
            return {name: _batch(data, port.settings.format, images.fixed_size(port.settings, port.size))}
        return {name: data.reshape(-1), images.settings_name(name): _recipes(data, item.settings, port)}
    except ValueError as error:
        raise InputError(f"image input {name!r}: {error}") from None


def _batch(data: Array, format: str, size: tuple[int, int] | None) -> Array:
    """One frame, a batch of them or their plain bytes, as a batch."""
    shape: tuple[Any, ...] = images.frame_shape(format, *(size or (1, 1)))
    if size and data.ndim == 1:
        if data.size % (each := math.prod(shape)):
            raise ValueError(f"{data.size} bytes are not whole {format} frames of {size[0]} x {size[1]} ({each} each)")
        return data.reshape(-1, *shape)
    batch, free = data[None] if data.ndim == len(shape) else data, 0 if size else 2
    if batch.ndim != len(shape) + 1 or batch.shape[1 + free :] != shape[free:]:
        sides = shape[:2] if size else ("height * 3 / 2" if images.is_planar(format) else "height", "width")
        wanted = ", ".join(map(str, (*sides, *shape[2:])))
        raise ValueError(f"each {format} frame must have the shape [{wanted}], and the data has {list(data.shape)}")
    return batch


def _recipes(data: Array, given: Any, port: ImagePort) -> Array:
    each = list(given) if isinstance(given, list | tuple) else [given]
    if not each or not all(isinstance(settings, ImageInput) for settings in each):
        raise ValueError(f"a Frame's settings are a gk.ImageInput, or a list with one for each image, not {given!r}")
    first, most = each[0], port.settings.max_src_image_size or 0
    for settings in each:
        images.validate(settings)
        if (settings.format, settings.size) != (first.format, first.size):
            raise ValueError("the images of one call must have the same format and size")
        if settings.layout not in (None, port.layout):
            raise ValueError(f"the model's layout is {port.layout}, and a call cannot change it")
    if data.size > most:
        raise ValueError(f"the frames have {data.size} bytes, and max_src_image_size is {most}")
    # An array's shape tells its size. Plain bytes have only the settings to go by.
    stated = images.fixed_size(first, port.size) if first.size or data.ndim == 1 else None
    frames = _batch(data, first.format, stated)
    size = stated or images.frame_size(first.format, frames.shape[1:])
    recipes = [images.make_recipe(settings, size, port.size, port.channels).flat() for settings in each]
    if images.frame_shape(first.format, *size) != frames.shape[1:]:
        raise ValueError(f"an {first.format} frame has height * 3 / 2 rows, so it cannot have {frames.shape[1]}")
    if isinstance(batch := port.original.shape[0], int) and batch != len(frames):
        raise ValueError(f"the model takes a batch of {batch}, and the data holds {len(frames)} frames")
    if isinstance(given, ImageInput):
        return np.array(recipes, np.float64).repeat(len(frames), 0)
    if len(each) != len(frames):
        raise ValueError(f"there are {len(each)} settings for {len(frames)} frames")
    return np.array(recipes, np.float64)
