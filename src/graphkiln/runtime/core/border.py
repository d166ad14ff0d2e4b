"""Strings, sequences, maps and optionals as inputs and outputs, and the plain arrays that stand for them in a run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.base.dtypes import F32, STRING, Array, DType
from graphkiln.base.errors import InputError
from graphkiln.format.description import Container, Description, Port
from graphkiln.runtime.core.feed import Feed, accept, arrange, read_strings
from graphkiln.runtime.core.ports import public_inputs
from graphkiln.runtime.core.strings import Strings


class Crossing:
    """Takes the feeds and results of one model across its border."""

    def __init__(self, description: Description) -> None:
        assert description.border
        self._border, self._ports = description.border, {port.name: port for port in description.inputs}
        self._own = np.array(self._border.strings, object)
        self._codes = {text: code for code, text in enumerate(self._border.strings)}
        self._outer = public_inputs(description)
        self._plain = {x.name for x in self._border.outputs if x.ports == (x.name,)}
        self._plain -= {port.name for port in description.outputs if port.dtype is STRING}

    def enter(self, feed: Feed, out: object) -> tuple[dict[str, Any], Strings]:
        """A feed of the arrays that generated code reads, and the strings that their codes stand for."""
        if out is not None and not (isinstance(out, Mapping) and self._plain.issuperset(out)):
            raise InputError(f"for this model, out= is a mapping that may name the tensors of numbers {self._plain}")
        absent = dict.fromkeys([port.name for port in self._outer if port.default], _DEFAULT)
        if isinstance(feed, Mapping):
            feed = {**{x.name: None for x in self._border.inputs if x.optional}, **feed}
        arrays, strings = dict[str, Any](), Strings(self._own, self._codes)
        for x, item in zip(self._border.inputs, arrange(feed, self._outer, absent)[0]):
            if item is not _DEFAULT:
                arrays.update(zip(x.ports, self._flatten(x, item, strings), strict=True))
        return {name: array for name, array in arrays.items() if name in self._ports}, strings

    def _flatten(self, x: Container, item: Any, strings: Strings) -> Sequence[Any]:
        def tensor(item: Any, dtype: DType) -> Array:
            if dtype is not STRING:
                return accept(item, Port(x.name, dtype, ()))
            texts = read_strings(item, x.name)
            return strings.encode(texts.flat).reshape(texts.shape).view(STRING.numpy)

        # What `constants=` has fixed has no port.
        ports = [self._ports.get(name, Port(name, F32, ())) for name in x.ports[x.optional :]]
        present = [item is not None] * x.optional
        if item is None:
            if not x.optional:
                raise InputError(f"input {x.name!r} is not optional, so it cannot be None")
            shapes = ([n if isinstance(n, int) else 0 for n in port.shape] for port in ports)
            return [False, *(np.zeros(shape, port.dtype.numpy) for shape, port in zip(shapes, ports))]
        if x.kind == "tensor":
            return [*present, tensor(item, STRING) if ports[0].dtype is STRING else item]
        if x.kind == "map":
            # ONNX Runtime takes a list of one as well, which is a batch of one to scikit-learn.
            item = item[0] if isinstance(item, list | tuple) and len(item) == 1 else item
            if not isinstance(item, Mapping):
                raise InputError(f"input {x.name!r} is a map, so it takes a dict, not {type(item).__name__}")
            return [tensor([*part], port.dtype) for part, port in zip((item, item.values()), ports)]
        if not isinstance(item, list | tuple):
            raise InputError(f"input {x.name!r} is a sequence, so it takes a list of arrays, not {type(item).__name__}")
        if x.dtype:
            return [*present, *_to_table(x.name, [tensor(part, x.dtype) for part in item], ports[0].shape[1])]
        if len(item) != len(ports):
            raise InputError(f"input {x.name!r} was compiled for {len(ports)} tensors, and cannot have {len(item)}")
        return [*present, *(tensor(y, STRING) if port.dtype is STRING else y for y, port in zip(item, ports))]

    def leave(self, arrays: Mapping[str, Array], strings: Strings) -> dict[str, Any]:
        return {x.name: _unflatten(x, [arrays[name] for name in x.ports], strings) for x in self._border.outputs}


_DEFAULT: Any = object()


def _to_table(name: str, tensors: Sequence[Array], width: object) -> tuple[Array, Array]:
    """A row for each tensor, with its position in the heap and its sizes, and that heap."""
    assert isinstance(width, int)
    if odd := [x for x in tensors if x.ndim != width - 1]:
        raise InputError(f"the tensors of input {name!r} must have rank {width - 1}, not {odd[0].ndim}")
    parts = [_in_heap(x).reshape(-1).view(np.uint8) for x in tensors]
    starts = np.cumsum([0, *map(len, parts)])
    rows = np.array([(start, *x.shape) for start, x in zip(starts, tensors)], np.int64).reshape(-1, width)
    return rows, np.concatenate([np.empty(0, np.uint8), *parts])


def _in_heap(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype.name in ("float16", "bfloat16") else x


def _unflatten(x: Container, arrays: list[Array], strings: Strings) -> Any:
    if x.kind == "nothing" or (x.optional and not arrays.pop(0)):
        return None
    if x.dtype:
        (rows, heap), stored, arrays = arrays, (F32 if x.dtype.is_half else x.dtype).numpy, []
        for start, *sizes in rows.tolist():
            shape = [n for n in sizes if n >= 0]
            with np.errstate(over="ignore"):
                data = heap[start : start + math.prod(shape) * stored.itemsize].view(stored)
                arrays.append(data.reshape(shape).astype(x.dtype.numpy))
    arrays = [strings.decode(array.view(np.int64)) if array.dtype == STRING.numpy else array for array in arrays]
    if x.kind in ("map", "maps"):
        keys, values = (array.tolist() for array in arrays)
        return dict(zip(keys, values)) if x.kind == "map" else [dict(zip(keys, row)) for row in values]
    return arrays[0] if x.kind == "tensor" else arrays
