"""Picture files as frames for a model's image inputs."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import FileError, InputError, OptionError
from graphkiln.format.images import STANDARDS, ImageInput, is_planar
from graphkiln.format.kinds import Kind, read_file
from graphkiln.runtime.core.feed import Feed
from graphkiln.runtime.core.frames import Frame, ImageSpec

_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"})


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def add_pictures(feed: Feed, files: Iterable[tuple[str | None, Path]], inputs: Mapping[str, ImageSpec]) -> Feed:
    """The feed, with frames from these files. A dynamic input gets the settings that were stored in the model."""
    for name, path in files:
        name, frame = _read_picture(path, name, inputs)
        if not isinstance(feed, Mapping):
            raise OptionError("say which input the .npy file is for, as --input NAME=FILE")
        if name in feed:
            raise OptionError(f"input {name!r} is given twice")
        feed = {**feed, name: frame}
    if not isinstance(feed, Mapping):
        if len(inputs) != 1:
            return feed
        feed = dict(zip(inputs, feed))
    dynamic = {name: spec.settings for name, spec in inputs.items() if spec.mode == "dynamic"}
    return {name: Frame(item, dynamic[name]) if name in dynamic else item for name, item in feed.items()}


def _read_picture(path: Path, name: str | None, inputs: Mapping[str, ImageSpec]) -> tuple[str, Array]:
    """The input that a picture is for, and the picture as a camera would have delivered it to that input."""
    if not inputs or (name is not None and name not in inputs):
        raise OptionError(f"{path} is a picture, which needs an image input. Compile the model with --aipp FILE.")
    if name is None and len(inputs) > 1:
        raise OptionError(f"say which input {path} is for, as --input NAME={path}")
    spec = inputs[name := name or next(iter(inputs))]
    rgb, settings = _decode(path), spec.settings
    height, width = rgb.shape[:2]
    if spec.size_before and spec.size_before != (width, height):
        wanted = " x ".join(map(str, spec.size_before))
        raise InputError(f"{path} is {width} x {height}, and input {name!r} is compiled for frames of {wanted}")
    if is_planar(settings.format) and (width % 2 or height % 2):
        raise InputError(f"{path} is {width} x {height}, and {settings.format} frames need an even width and height")
    return name, _encode(rgb, settings)


def _decode(path: Path) -> Array:
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise OptionError(f"reading {path} needs Pillow: pip install pillow") from None
    try:
        with Image.open(io.BytesIO(read_file(path, Kind.PICTURE))) as file:
            picture = ImageOps.exif_transpose(file)
            if picture.mode.startswith("I;16"):  # Pillow would clip these, not scale them
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            elif picture.mode in ("I", "F"):
                raise ValueError("its pixels have 32 bits, and no known range. Save it with 8 or 16.")
            return np.asarray(picture.convert("RGBA"))[..., :3]
    except UnidentifiedImageError:
        raise FileError(f"cannot read {path} as a picture: it is in no format that Pillow knows") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FileError(f"cannot read {path} as a picture: {getattr(error, 'strerror', None) or error}") from error


def _encode(rgb: Array, settings: ImageInput) -> Array:
    if settings.format == "grey":
        return _bytes(rgb @ np.array([0.299, 0.587, 0.114]))
    if not is_planar(settings.format):
        return rgb[..., ["rgb".find(channel) for channel in settings.format]]
    # A matrix from an AIPP file tells its standard by its rows, in whatever order.
    named = (s for s in STANDARDS.values() if sorted(s.to_rgb) == sorted(settings.matrix or ()))
    standard = next(named, STANDARDS[settings.standard])
    yuv = rgb @ np.linalg.inv(np.array(standard.to_rgb) / 256).T + standard.bias
    height, width = rgb.shape[:2]
    chroma = yuv[..., 1:].reshape(height // 2, 2, width // 2, 2, 2).mean((1, 3))
    chroma = chroma[..., ::-1] if settings.format == "nv21" else chroma
    return _bytes(np.concatenate([yuv[..., 0], chroma.reshape(-1, width)]))


def _bytes(x: Any) -> Array:
    return np.asarray(np.rint(x).clip(0, 255), np.uint8)
