"""AIPP configurations: protobuf text with an `aipp_op` block for each image input."""

import json
import os
import re
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

from graphkiln.base.errors import OptionError, suggest
from graphkiln.format.images import ImageInput, is_planar
from graphkiln.format.kinds import Kind, read_file

_FORMATS = {"YUV420SP_U8": "nv12", "XRGB8888_U8": "rgbx", "RGB888_U8": "rgb", "YUV400_U8": "grey"}
_ENUMS = {"aipp_mode": ("static", "dynamic"), "input_format": tuple(_FORMATS)}
_CROP = ("load_start_pos_w", "load_start_pos_h", "crop_size_w", "crop_size_h")
_PADDING = tuple(f"{side}_padding_size" for side in ("left", "top", "right", "bottom"))
# The manual reserves these. They pass while they are switched off.
_RESERVED = {"resize": "bool", "support_rotation": "bool", "rotation_angle": "double"}
_RESERVED |= {"resize_output_w": "int32", "resize_output_h": "int32"}
_KEYS = {
    **dict.fromkeys(_ENUMS, "enum"),
    **dict.fromkeys(("related_input_rank", "max_src_image_size", "src_image_size_w", "src_image_size_h"), "uint32"),
    **dict.fromkeys(("rbuv_swap_switch", "ax_swap_switch", "crop", "csc_switch", "padding"), "bool"),
    **dict.fromkeys((*_CROP, *_PADDING), "uint32"),
    **{f"matrix_r{row}c{column}": "int32" for row in range(3) for column in range(3)},
    **{f"{side}_bias_{i}": "int32" for side in ("input", "output") for i in range(3)},
    **{f"{name}_chn_{i}": "double" for name in ("mean", "min", "var_reci") for i in range(4)},
    "padding_value": "double",
    **_RESERVED,
}


def read_aipp(path: str | os.PathLike[str]) -> dict[int, ImageInput]:
    """The settings in a file, by the number of the input that they are for."""
    data = read_file(path, Kind.AIPP)
    text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), errors="replace"))
    if "\0" in text:
        raise OptionError(f"{path} is not text. Save the AIPP configuration as UTF-8.")
    try:
        blocks = text_format.Parse(text, _message_class()()).aipp_op
    except text_format.ParseError as error:
        raise OptionError(f"{path}, line {error.GetLine()}: {_explain(str(error))}") from None
    if not blocks:
        raise OptionError(f"{path} has no aipp_op block")
    found: dict[int, ImageInput] = {}
    for number, block in enumerate(blocks):
        where = f"{path}, line {_line(text, 'aipp_op', number)}"
        for key in (key for key in _RESERVED if getattr(block, key)):
            line = _line(text, key, sum(earlier.HasField(key) for earlier in blocks[:number]))
            raise OptionError(
                f"{path}, line {line}: {key} is not supported, as AIPP only reserves resizing and rotation. "
                "To resize, use gk.ImageInput(resize=...)."
            )
        if block.related_input_rank in found:
            raise OptionError(f"{where}: a second block for input {block.related_input_rank}. Set related_input_rank.")
        found[block.related_input_rank] = _settings(block, where)
    return found


def _explain(error: str) -> str:
    if unknown := re.search(r'has no field named "(.*)"', error):
        return f"unknown key {unknown[1]!r}. {suggest(unknown[1], ['aipp_op'] if 'Configuration' in error else _KEYS)}"
    if unknown := re.search(r'Enum type "(\w+)_values" has no value \w+ (.*)\.', error):
        return f"{unknown[1]} cannot be {unknown[2]}. Choose from {', '.join(_ENUMS[unknown[1]])}."
    return re.sub(r"^\d+:\d+ : ", "", error)


def _line(text: str, key: str, occurrence: int) -> int:
    """The parser keeps no positions, so look for the key again."""
    lines = enumerate(text.split("\n"), 1)
    numbers = [number for number, line in lines for _ in re.findall(rf"\b{key}\b", line.partition("#")[0])]
    return numbers[min(occurrence, len(numbers) - 1)]


def _settings(block: Any, where: str) -> ImageInput:
    def needed(key: str) -> int:
        if not (value := getattr(block, key)):
            raise OptionError(f"{where}: this aipp_op block needs {key}")
        return int(value)

    def three(prefix: str, defaults: tuple[float, ...] = (0, 0, 0)) -> tuple[Any, ...]:
        return tuple(
            getattr(block, f"{prefix}{i}") if block.HasField(f"{prefix}{i}") else defaults[i] for i in range(3)
        )

    if _ENUMS["aipp_mode"][needed("aipp_mode") - 1] == "dynamic":
        return ImageInput(max_src_image_size=needed("max_src_image_size"))
    format = _FORMATS[_ENUMS["input_format"][needed("input_format") - 1]]
    if format == "nv12" and block.rbuv_swap_switch:
        format = "nv21"
    if format == "rgbx" and block.ax_swap_switch:
        format = "xrgb"
    # Frames that are declared as RGB stay so, and the swap becomes a part of the conversion.
    swapped, colour = "rgb" in format and block.rbuv_swap_switch, dict[str, Any]()
    if block.csc_switch:
        colour["matrix"] = tuple(three(f"matrix_r{row}c")[:: -1 if swapped else 1] for row in range(3))
        if not any(map(any, colour["matrix"])):
            raise OptionError(f"{where}: csc_switch needs a matrix, in matrix_r0c0 to matrix_r2c2")
        bias = "input_bias" if is_planar(format) else "output_bias"
        colour[bias] = three(f"{bias}_", (16, 128, 128))
    elif format != "grey":
        colour["channels"] = "yuv" if is_planar(format) else "bgr" if swapped else "rgb"
    mean = tuple(a + b for a, b in zip(three("mean_chn_"), three("min_chn_")))
    scale = three("var_reci_chn_", (1, 1, 1))
    single = format == "grey" and not any(block.HasField(key) for key in _KEYS if key.endswith(("chn_1", "chn_2")))
    return ImageInput(
        format=format,
        size=(block.src_image_size_w, block.src_image_size_h),
        crop=tuple(getattr(block, key) for key in _CROP) if block.crop else None,
        mean=mean[0] if single else mean,
        scale=scale[0] if single else scale,
        padding=tuple(getattr(block, key) for key in _PADDING) if block.padding else (0, 0, 0, 0),
        padding_value=block.padding_value,
        **colour,
    )


@cache
def _message_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="aipp.proto", syntax="proto2")
    for key, names in _ENUMS.items():
        enum = file.enum_type.add(name=f"{key}_values")
        for number, name in enumerate((f"no_{key}", *names)):
            enum.value.add(name=name, number=number)
    block = file.message_type.add(name="aipp_op")
    for number, (key, kind) in enumerate(_KEYS.items(), 1):
        named = {"type_name": f".{key}_values"} if kind == "enum" else {}
        block.field.add(name=key, number=number, type=f"TYPE_{kind.upper()}", label="LABEL_OPTIONAL", **named)
    whole = file.message_type.add(name="Configuration")
    whole.field.add(name="aipp_op", number=1, type="TYPE_MESSAGE", label="LABEL_REPEATED", type_name=".aipp_op")
    return message_factory.GetMessages([file])["Configuration"]
