"""Frozen dataclasses that cost next to nothing to define.

`dataclass` compiles six methods for each class, which for the runtime's few dozen was half of its start-up.
"""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T", bound=type)


def _init(self: Any, *values: Any, **named: Any) -> None:
    fields = self.__dataclass_fields__
    if len(values) == len(fields) and not named:
        return self.__dict__.update(zip(fields, values))  # type: ignore[no-any-return]
    state = dict(zip(fields, values), **named)
    complete = state.keys() <= fields.keys() and all(name in state or hasattr(self, name) for name in fields)
    if not complete or len(state) < len(values) + len(named):
        raise TypeError(f"{type(self).__name__} takes {', '.join(fields)}")
    # A field that is left out is found on the class, which holds its default.
    self.__dict__.update(state)


def _values(self: Any) -> tuple[Any, ...]:
    return tuple(getattr(self, name) for name in self.__dataclass_fields__)


def _repr(self: Any) -> str:
    return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in self.__dataclass_fields__)})"


def _refuse(self: Any, name: str, *value: Any) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot change the field {name!r}")


_METHODS = {
    "__init__": _init,
    "__eq__": lambda self, other: _values(self) == _values(other) if type(other) is type(self) else NotImplemented,
    "__hash__": lambda self: hash(_values(self)),
    "__repr__": _repr,
    "__setattr__": _refuse,
    "__delattr__": _refuse,
}


@dataclass_transform(frozen_default=True)
def record(cls: T) -> T:
    """Like `dataclass(frozen=True)`, for a class whose defaults are plain values and that has no `__post_init__`."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or else `dataclass` takes its time to write one
    dataclasses.dataclass(cls, init=False, repr=False, eq=False)
    for name, method in _METHODS.items():
        setattr(cls, name, method)
    return cls
