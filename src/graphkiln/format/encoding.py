"""Frozen dataclasses as JSON, led by their type annotations."""

import dataclasses
import types
import typing
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import DType, dtype_of


class _Deferred(Sequence[Any]):
    """What a field that is typed as a Sequence holds: its items are decoded when one is first asked for."""

    def __init__(self, kind: Any, data: list[Any]) -> None:
        self._kind, self._data = kind, data
        self._items: tuple[Any, ...] | None = None

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: Any) -> Any:
        if self._items is None:
            self._items = tuple(map(_decoder(self._kind), self._data))
        return self._items[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)


def encode(value: Any) -> Any:
    if isinstance(value, DType):
        return value.name
    if isinstance(value, sym.Expr):
        return sym.to_json(value)
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return [encode(item) for item in value] if isinstance(value, tuple | _Deferred) else value


def decode(kind: Any, data: Any) -> Any:
    """Rebuild a value of the type `kind`. A field that the data lacks takes its default."""
    return _decoder(kind)(data)


@cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is DType:
        return dtype_of
    if origin is Sequence:
        return lambda data: _Deferred(parts[0], data)
    if origin is tuple:
        return lambda data: tuple(map(_decoder(parts[0]), data)) if data else ()
    if origin in (types.UnionType, typing.Union):
        return lambda data: None if data is None else (sym.from_json if sym.Expr in parts else _decoder(parts[0]))(data)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        fields = {field.name: _decoder(hints[field.name]) for field in dataclasses.fields(kind)}
        return lambda data: kind(**{name: fields[name](value) for name, value in data.items()})
    return lambda data: data
