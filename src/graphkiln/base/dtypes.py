"""Element types."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from graphkiln.base.errors import UnsupportedError

Array: TypeAlias = npt.NDArray[Any]


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. There is one object for each, so they compare by identity."""

    name: str
    kind: Literal["bool", "int", "uint", "float", "token"]
    bits: int

    @property
    def itemsize(self) -> int:
        return (self.bits + 7) // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def lowest(self) -> float:
        """The value below which there is none: the identity of a maximum."""
        return -np.inf if self.is_float else -(1 << self.bits - 1) if self.kind == "int" else 0

    @property
    def highest(self) -> float:
        return np.inf if self.is_float else (1 << self.bits - (self.kind == "int")) - 1

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(bool if self.kind == "token" else self.name)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return dtype_of, (self.name,)


BOOL = DType("bool", "bool", 1)
I8, I16, I32, I64 = (DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (DType(f"float{bits}", "float", bits) for bits in (16, 32, 64))
# A token holds no data. Operators with side effects take one and give one, which makes their order a data dependency.
TOKEN = DType("token", "token", 0)

_BY_NAME = {t.name: t for t in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, TOKEN)}


def dtype_of(source: DType | npt.DTypeLike) -> DType:
    """The element type for a name or a NumPy dtype."""
    if isinstance(source, DType):
        return source
    name = source if isinstance(source, str) else np.dtype(source).name
    if name not in _BY_NAME:
        raise UnsupportedError(f"the element type {name} is not supported")
    return _BY_NAME[name]
