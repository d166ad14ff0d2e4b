"""Frozen dataclasses as JSON, led by their type annotations. Data that does not fit its type is a FileError."""

import dataclasses
import types
import typing
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, TypeAlias

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import DType, dtype_of
from graphkiln.base.errors import FileError, OptionError, UnsupportedError, within

_Decoder: TypeAlias = Callable[[Any], Any]
ADVICE = "If a newer graphkiln wrote the file, upgrade. Otherwise compile it again."


class _Deferred(Sequence[Any]):
    """What a field that is typed as a Sequence holds: its items are decoded when one is first asked for."""

    def __init__(self, kind: Any, data: list[Any]) -> None:
        self._kind, self._data = kind, data
        self._items: tuple[Any, ...] | None = None

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: Any) -> Any:
        if self._items is None:
            with within("the index of the .kiln file"):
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
    return [encode(item) for item in value] if isinstance(value, tuple | list | _Deferred) else value


def decode(kind: Any, data: Any) -> Any:
    """Rebuild a value of the type `kind`. The data must have every field, even one with a default, and no others."""
    return _decoder(kind)(data)


def _misfit(data: Any, wanted: str) -> FileError:
    return FileError(f"{repr(data)[:40]} is not {wanted}. {ADVICE}")


def _plain(wanted: str, *kinds: type) -> _Decoder:
    def check(data: Any) -> Any:
        if type(data) not in kinds:
            raise _misfit(data, wanted)
        return data

    return check


_list, _object, _text = _plain("a list", list), _plain("an object", dict), _plain("a string", str)
_SCALARS: dict[Any, _Decoder] = {
    int: _plain("a whole number", int),
    float: _plain("a number", float, int),
    bool: _plain("true or false", bool),
    str: _text,
}


@cache
def _decoder(kind: Any) -> _Decoder:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind in _SCALARS:
        return _SCALARS[kind]
    if kind is DType:
        return _dtype
    if origin is Sequence:
        return lambda data: _Deferred(parts[0], _list(data))
    if origin is tuple and parts[-1] is ...:
        return lambda data: tuple(map(_decoder(parts[0]), data)) if _list(data) else ()
    if origin is tuple:
        return lambda data: _items(parts, data)
    if origin is dict:
        return lambda data: {name: _decoder(parts[1])(value) for name, value in _object(data).items()}
    if origin is Literal:
        return lambda data: _choice(parts, data)
    if origin in (types.UnionType, typing.Union):
        return _union(parts)
    return _record(kind)


def _dtype(data: Any) -> DType:
    try:
        return dtype_of(_text(data))
    except UnsupportedError:
        raise _misfit(data, "an element type") from None


def _dim(data: Any) -> sym.Dim:
    try:
        return sym.from_json(data)
    except ValueError:
        raise _misfit(data, "an expression") from None


def _items(kinds: Sequence[Any], data: Any) -> tuple[Any, ...]:
    if len(_list(data)) != len(kinds):
        raise _misfit(data, f"a list of {len(kinds)}")
    return tuple(_decoder(kind)(item) for kind, item in zip(kinds, data))


def _choice(choices: Sequence[str], data: Any) -> Any:
    if data not in choices:
        raise _misfit(data, f"one of {', '.join(choices)}")
    return data


def _union(kinds: Sequence[Any]) -> _Decoder:
    """Of two types besides None, the second is the one that is written as a list."""
    if types.NoneType in kinds:
        present = _union([kind for kind in kinds if kind is not types.NoneType])
        return lambda data: None if data is None else present(data)
    if sym.Expr in kinds:
        return _dim
    return lambda data: _decoder(kinds[-1 if type(data) is list else 0])(data)


def _record(kind: Any) -> _Decoder:
    fields: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(kind)}
    if any(isinstance(annotation, str) for annotation in fields.values()):
        fields = {name: hint for name, hint in typing.get_type_hints(kind).items() if name in fields}

    def build(data: Any) -> Any:
        if _object(data).keys() != fields.keys():
            odd = min(data.keys() ^ fields.keys())
            raise FileError(f"the field {odd!r} is {'missing' if odd in fields else 'unknown'}. {ADVICE}")
        values = {}
        try:
            for name, value in data.items():
                values[name] = _decoder(fields[name])(value)
            return kind(**values)
        except FileError as error:
            raise FileError(f"{name}: {error}") from None
        except OptionError as error:
            raise FileError(f"{error}. {ADVICE}") from None

    return build
