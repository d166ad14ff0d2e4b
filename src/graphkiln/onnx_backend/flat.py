"""Sequences and optionals at a model's border, as the plain tensors that compiled code takes and gives."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, TypeProto, numpy_helper

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import InputError, UnsupportedError
from graphkiln.format.description import Port
from graphkiln.frontends.common.signature import Declared
from graphkiln.frontends.onnx.importer import declare
from graphkiln.graph import Value
from graphkiln.ops import Scope
from graphkiln.ops.control import lists
from graphkiln.ops.control.items import Item, Listed, Maybe, Table, tensors_in
from graphkiln.ops.control.measured_sizes import cell_type
from graphkiln.ops.control.region_values import Form
from graphkiln.runtime.core.feed import convert_numbers

# An input or output as the caller sees it.
Argument: TypeAlias = Array | list[Array] | None


def _unwrapped(type_: TypeProto) -> TypeProto:
    return type_.optional_type.elem_type if type_.HasField("optional_type") else type_


def element_of(name: str, type_: TypeProto) -> Declared:
    """What an input declares of its tensors."""
    type_ = _unwrapped(type_)
    element = type_.sequence_type.elem_type if type_.HasField("sequence_type") else type_
    if element.WhichOneof("value") in ("sequence_type", "optional_type"):
        raise UnsupportedError(f"input {name!r}: nested sequences and optionals are not supported")
    return declare(name, element)


def read_argument(name: str, type_: TypeProto, given: Any) -> Argument:
    def array(x: Any) -> Array:
        if isinstance(x, np.ndarray | np.generic):
            return np.asarray(x)
        try:
            if isinstance(x, TensorProto):
                return numpy_helper.to_array(x)
            read = np.asarray(x)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"input {name!r} is not an array: {error}") from None
        return read if hasattr(x, "dtype") else convert_numbers(read, x, Port(name, element_of(name, type_).dtype, ()))

    if given is None:
        if not type_.HasField("optional_type"):
            raise InputError(f"input {name!r} is not optional, so it cannot be None")
        return None
    if not _unwrapped(type_).HasField("sequence_type"):
        return array(given)
    if not isinstance(given, list | tuple):
        raise InputError(f"input {name!r} is a sequence, so it takes a list of arrays, not {type(given).__name__}")
    return [array(x) for x in given]


def arrays_of(name: str, argument: Argument) -> dict[str, Array]:
    if isinstance(argument, list):
        return {f"{name}[{number}]": x for number, x in enumerate(argument)}
    return {} if argument is None else {name: argument}


def declare_arrays(name: str, type_: TypeProto, argument: Argument) -> Iterator[Declared]:
    """A declaration for each array of an argument, with its rank."""
    element = element_of(name, type_)
    for part, array in arrays_of(name, argument).items():
        shape = element.shape
        # The tensors of a sequence share no symbols, and need not even share a rank.
        if isinstance(argument, list) and shape is not None:
            shape = tuple(n if isinstance(n, int) else None for n in shape) if len(shape) == array.ndim else None
        yield replace(element, name=part, shape=(None,) * array.ndim if shape is None else shape)


def item_of(name: str, type_: TypeProto, argument: Argument, bound: Mapping[str, Value]) -> Item:
    if isinstance(argument, list):
        return Listed(element_of(name, type_).dtype, tuple(bound[part] for part in arrays_of(name, argument)))
    return None if argument is None else bound[name]


def tensors_of(x: Item, scope: Scope) -> list[Value]:
    """The outputs that stand for an item. A table comes with the heap that it points into."""
    content = x.content if isinstance(x, Maybe) else x
    return [*tensors_in([x]), *([lists.heap_of(scope, content)] if isinstance(content, Table) else [])]


def result_of(form: Form, arrays: Iterator[Array]) -> Argument:
    """The reverse of `tensors_of`. It takes only as many arrays as it needs."""
    present = next(arrays) if form.optional else form.kind != "nothing"
    parts = [next(arrays) for _ in form.parts]
    if form.kind == "table":
        assert form.element is not None
        heap, dtype, rows, parts = next(arrays), cell_type(form.element.dtype).numpy, parts[0].tolist(), []
        for position, *sizes in rows:
            shape = [n for n in sizes if n >= 0]
            data = heap[position : position + math.prod(shape) * dtype.itemsize]
            with np.errstate(over="ignore"):
                parts.append(data.copy().view(dtype).reshape(shape).astype(form.element.dtype.numpy, copy=False))
    if not present:
        return None
    return parts[0] if form.kind == "tensor" else parts
