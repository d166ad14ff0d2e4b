"""Inputs for the tools to run a model on: made-up ones, or given ones made ready."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import STRING, U8
from graphkiln.base.errors import OptionError, suggest
from graphkiln.format.description import ImagePort, Port
from graphkiln.format.images import fixed_size, frame_shape
from graphkiln.format.speech import DECODER
from graphkiln.runtime.core.attachments import language_of, speech_of
from graphkiln.runtime.core.compiled import package_of
from graphkiln.runtime.core.feed import Feed, accept, arrange, name_shapes, read_strings
from graphkiln.runtime.core.frames import Frame
from graphkiln.runtime.core.model import Model
from graphkiln.runtime.core.ports import public_inputs
from graphkiln.tools.models import Options, Progress, is_compiled, open_model

Shapes: TypeAlias = Mapping[str, Sequence[int | str]]
Dims: TypeAlias = Mapping[str, int | tuple[int, int]]
# What a network that halves its input five times can still take.
_USUAL_SIZE = 32


def open_sized(
    path: Path, feed: Feed | None, options: Options, progress: Progress | None = None
) -> tuple[Model, dict[str, Any]]:
    """The model, and the arguments for its made-up inputs: for a .kiln file, sizes can be meant only for those."""
    names = ("shapes", "dims") if feed is None and is_compiled(path) else ()
    model = open_model(path, {name: value for name, value in options.items() if name not in names}, progress)
    return model, {name: options[name] for name in names if name in options}


def sample_sizes(model: Model, shapes: Shapes | None = None, dims: Dims | None = None) -> dict[str, int]:
    """A value for each of the inputs' symbols. One that neither argument fixes takes its upper bound, or else 1."""
    ports = _ports(model)
    symbols = sym.symbols(*(size for port in ports.values() for size in port.shape))
    sizes = {s.name: s.high if isinstance(s.high, int) else max(s.low or 0, 1) for s in symbols}
    for name, size in (dims or {}).items():
        if name not in sizes:
            raise OptionError(f"the model has no free size {name!r}. {suggest(name, sorted(sizes))}")
        sizes[name] = size if isinstance(size, int) else size[1]
    for name, shape in name_shapes(shapes or {}, list(ports)).items():
        if name not in ports:
            raise OptionError(f"the model has no input {name!r}. {suggest(name, ports)}")
        declared = ports[name].shape
        if len(shape) != len(declared) or any(isinstance(a, int) and a != b for a, b in zip(declared, shape)):
            raise OptionError(f"input {name!r} has the shape {list(declared)}, so it cannot be {list(shape)}")
        sizes |= {s.name: n for size, n in zip(declared, shape) if isinstance(n, int) for s in sym.symbols(size)}
    return sizes


def sample_feed(model: Model, shapes: Shapes | None = None, dims: Dims | None = None) -> dict[str, Any]:
    """Random floats, and ones for the rest: 1 is a valid index, a valid divisor and an open mask."""
    ports, sizes = _ports(model), sample_sizes(model, shapes, dims)
    images = {port.original.name: port for port in package_of(model).description.images}
    random, feed = np.random.default_rng(0), dict[str, Any]()
    for name, port in ports.items():
        extents = [sym.evaluate(size, sizes) for size in port.shape]
        try:
            if name in images:
                feed[name] = _frames(images[name], extents[0], random)
                continue
            if port.dtype is STRING:
                feed[name] = _words(model, name, extents, random)
                continue
            if speech_of(model) and name == "stage":
                feed[name] = np.array(DECODER)
                continue
            if language_of(model) or speech_of(model):  # the first token of one sequence, in the first page
                feed[name] = np.zeros(extents, port.dtype.numpy)
                continue
            values = random.standard_normal(extents, np.float32) if port.dtype.is_float else np.ones(extents, bool)
            feed[name] = np.asarray(values, port.dtype.numpy)
        except (MemoryError, ValueError) as error:
            raise OptionError(f"input {name!r} does not fit in memory with the shape {extents}") from error
    return feed


def varied_feeds(model: Model) -> Iterator[dict[str, Any]]:
    """Feeds that would show a fault, and then ever duller ones, for a model that takes no such values or sizes."""
    ports, random = _ports(model).values(), np.random.default_rng(0)
    leading = sym.symbols(*(port.shape[0] for port in ports if len(port.shape) > 1))
    free = [s for s in sym.symbols(*(size for port in ports for size in port.shape)) if not isinstance(s.high, int)]
    plain = sample_feed(model, dims={s.name: max(s.low or 0, 2 if s in leading else _USUAL_SIZE) for s in free})
    varied = dict(plain)
    for port in (port for port in ports if port.dtype.kind not in ("float", "string") and plain[port.name].size > 1):
        # A mask must leave something in each row, or what comes of the row is not defined.
        values = random.integers(0, 256 if port.dtype is U8 else 2, plain[port.name].shape)
        values[..., 0] = 1
        varied[port.name] = values.astype(port.dtype.numpy)
    yield from (varied, plain, sample_feed(model))


def named_arrays(model: Model, feed: Feed) -> dict[str, Any]:
    """A feed by name, with each item converted as a run would convert it."""
    ports = [port for port in public_inputs(package_of(model).description) if not port.default or port.name in feed]
    items = zip(arrange(feed, ports, {})[0], ports)
    return {port.name: _converted(x, port) for x, port in items}


def _converted(x: Any, port: Port) -> Any:
    if port.dtype is STRING:
        return read_strings(x, port.name)
    return x if isinstance(x, Frame) else accept(x, port)


def _words(model: Model, name: str, shape: Sequence[int], random: np.random.Generator) -> Any:
    """Some of the model's own strings, among which are the categories that it knows."""
    border = package_of(model).description.border
    assert border
    if any(x.name == name and x.kind != "tensor" for x in border.inputs):
        raise OptionError(f"input {name!r} is a sequence or a map, which can be given only from Python")
    return np.array(random.choice(np.array(border.strings, object), shape), object)


def _ports(model: Model) -> dict[str, Port]:
    description = package_of(model).description
    ports = {port.name: port for port in public_inputs(description) if not port.default}
    return ports | {port.original.name: port.original for port in description.images}


def _frames(port: ImagePort, batch: int, random: np.random.Generator) -> Any:
    """Noise. Where any size will do, it has the model's, or as much more as the crop needs."""
    settings, (width, height) = port.settings, port.size
    left, top, w, h = settings.crop or (0, 0, 0, 0)
    size = fixed_size(settings, port.size) or [n + n % 2 for n in (left + (w or width), top + (h or height))]
    data = random.integers(0, 256, (batch, *frame_shape(settings.format, *size)), np.uint8)  # type: ignore[arg-type]
    return Frame(data, settings) if settings.max_src_image_size else data
