"""The option image_inputs=: putting raw frames, and their preprocessing, in the place of a graph's inputs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, F64, U8
from graphkiln.base.errors import ModelError, OptionError, suggest
from graphkiln.format import images
from graphkiln.format.description import ImagePort, Port
from graphkiln.format.images import MAX_SIDE, ImageInput
from graphkiln.graph import Graph, Parameter, Type, Value, label_new_nodes, parameter
from graphkiln.ops.vision.preprocessing import Preprocess
from graphkiln.passes import rewrite


def choose_images(option: Any, graph: Graph, others: Sequence[Any]) -> tuple[ImagePort, ...]:
    """The inputs that the option asks for. `others` are the options, each a list of names, that frames rule out."""
    inputs = {name: x for name, x in _inputs(graph).items() if name not in graph.defaults}
    names = list(inputs)
    if isinstance(option, str | os.PathLike):
        blocks = _read_aipp(option)
        if (last := max(blocks)) >= len(names):
            raise OptionError(f"{option}: related_input_rank is {last}, and the model's inputs, from 0, are {names}")
        option = {names[number]: settings for number, settings in blocks.items()}
    if not isinstance(option, Mapping):
        raise OptionError(f"image_inputs= takes {{input name: gk.ImageInput}} or an AIPP file's path, not {option!r}")
    ports = []
    for name, given in option.items():
        if name not in inputs:
            raise OptionError(f"image_inputs= names {name!r}, which is not an input. {suggest(name, names)}")
        if any(name in other for other in others if isinstance(other, list | tuple | set | frozenset)):
            raise OptionError(f"input {name!r} takes frames, so it cannot be strided or mapped")
        try:
            settings, x = _settings(given, names.index(name)), inputs[name]
            images.validate(settings)
            ports.append(ImagePort(Port(name, x.dtype, x.shape), settings, *_geometry(x, settings.layout)))
        except ValueError as error:
            raise OptionError(f"image input {name!r}: {error}") from None
    return tuple(ports)


def take_frames(graph: Graph, ports: Sequence[ImagePort]) -> Graph:
    if not ports:
        return graph
    inputs, parameters, results = _inputs(graph), dict[Value, list[Value]](), dict[Value, Value]()
    for port in ports:
        x = inputs[name := port.original.name]
        try:
            parameters[x], results[x] = _preprocess(x, port)
        except (ValueError, ModelError) as error:
            raise OptionError(f"image input {name!r}: {error}") from None
        label_new_nodes([results[x]], name)
    changed = rewrite(graph, lambda node, old: results.get(old.outputs[0]) if old.outputs else None)
    return replace(changed, inputs=tuple(new for x in graph.inputs for new in parameters.get(x, [x])))


def _inputs(graph: Graph) -> dict[str, Value]:
    return {x.op.name: x for x in graph.inputs if isinstance(x.op, Parameter)}


def _read_aipp(path: str | os.PathLike[str]) -> dict[int, ImageInput]:
    from graphkiln.frontends.common.aipp import read_aipp  # it brings in protobuf

    return read_aipp(path)


def _settings(given: Any, number: int) -> ImageInput:
    if isinstance(given, str | os.PathLike):
        blocks = _read_aipp(given)
        if len(blocks) > 1 and number not in blocks:
            raise ValueError(f"{given} has several blocks, and none with related_input_rank {number}")
        return blocks.get(number) or next(iter(blocks.values()))
    if isinstance(given, Mapping):
        known = [field.name for field in fields(ImageInput)]
        for key in (key for key in given if key not in known):
            raise ValueError(f"there is no setting {key!r}. {suggest(key, known)}")
        return ImageInput(**given)
    if not isinstance(given, ImageInput):
        raise ValueError(f"give a gk.ImageInput, a dict of its fields or an AIPP file's path, not {given!r}")
    return given


def _geometry(x: Value, layout: str | None) -> tuple[str, tuple[int, int], int]:
    """The layout, (width, height) and channels of the model's input."""
    if x.rank != 4 or not (x.dtype.is_float or x.dtype.is_integer):
        raise ValueError(f"the model takes {x.type}, and an image input must be numbers along four axes")
    fitting = [name for name in ([layout] if layout else ["nchw", "nhwc"]) if x.shape[name.index("c")] in (1, 3)]
    if len(fitting) > 1:
        raise ValueError(f"{list(x.shape)} could be nchw or nhwc. Say which with layout=.")
    channels, height, width = (x.shape[(fitting or ["nchw"])[0].index(axis)] for axis in "chw")
    if not (isinstance(channels, int) and isinstance(height, int) and isinstance(width, int)):
        raise ValueError(f"only the batch of {list(x.shape)} may vary. Fix the other sizes with shapes= or dims=.")
    if not fitting:
        raise ValueError(f"{list(x.shape)} does not have 1 or 3 channels as {layout or 'nchw or nhwc'}")
    return fitting[0], (width, height), channels


def _preprocess(x: Value, port: ImagePort) -> tuple[list[Value], Value]:
    """The new parameters, and what they give in the place of `x`."""
    name, settings, batch, recipe = port.original.name, port.settings, x.shape[0], None
    if settings.max_src_image_size:
        frames = parameter(name, U8, [sym.symbol(f"{name}.bytes", 0, settings.max_src_image_size)])
        parameters = operands = [frames, parameter(images.settings_name(name), F64, [batch, images.RECIPE_LENGTH])]
    else:
        planar, fixed = images.is_planar(settings.format), images.fixed_size(settings, port.size)
        shape = images.frame_shape(settings.format, *(fixed or (1, 1)))
        if not fixed:
            rows = ("rows", 3, MAX_SIDE * 3 // 2) if planar else ("height", 1, MAX_SIDE)
            shape = (sym.symbol(f"{name}.{rows[0]}", *rows[1:]), sym.symbol(f"{name}.width", 1, MAX_SIDE), *shape[2:])
        width, height = size = fixed or images.frame_size(settings.format, shape)
        recipe = images.make_recipe(settings, size, port.size, port.channels)
        parameters = [frames := parameter(name, U8, [batch, *shape])]
        left, top, w, h = recipe.source
        for condition in (sym.at_most(left + w, width), sym.at_most(top + h, height)):
            frames = ops.require(frames, condition, "the crop reaches outside the frame")
        for rest in (width % 2, shape[0] % 3) if planar else ():
            problem = f"an {settings.format} frame has an even width and height, in height * 3 / 2 rows"
            frames = ops.require(frames, sym.equal(rest, 0), problem)
        operands = [frames]
    op = Preprocess(Type(F32 if x.dtype.is_coded else x.dtype, x.shape), port.layout == "nhwc", recipe)
    return parameters, ops.cast(ops.apply(op, *operands), x.dtype)
