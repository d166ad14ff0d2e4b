"""Element types."""

import importlib
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from graphkiln.base.errors import UnsupportedError
from graphkiln.base.once import once

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Array: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[Any]]


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. There is one object for each, so they compare by identity.

    A coded type is one that neither NumPy nor the processor has. Its arrays are those of ml_dtypes, with at least a
    byte for each element, and arithmetic on it is done in its `wide` type. A string is coded too: see `ops/text.py`.
    """

    name: str
    kind: Literal["bool", "int", "uint", "float", "string", "token"]
    bits: int
    is_coded: bool = False

    @property
    def itemsize(self) -> int:
        return (self.bits + 7) // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_half(self) -> bool:
        """float16 or bfloat16, whose values stay in float32 from one operator to the next."""
        return self.is_float and self.bits == 16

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

    @property
    def storage(self) -> "DType":
        """The type in which generated code moves an element: a coded one as its raw bits."""
        return self if not self.is_coded else {64: I64, 16: U16}.get(self.bits, U8)

    @property
    def wide(self) -> "DType":
        """The narrowest type with arithmetic of its own that holds every value of this one."""
        return {"float": F32, "int": I8, "uint": U8, "string": I64}[self.kind] if self.is_coded else self

    @property
    def largest(self) -> float:
        """The largest finite value of a coded float."""
        return float(_ml_dtypes().finfo(self.numpy).max)

    @once
    def numpy(self) -> np.dtype[Any]:
        if self.kind == "string":
            return np.dtype(_STRING_CODES)
        scalar: type | str = getattr(_ml_dtypes(), self.name) if self.is_coded else self.name
        return np.dtype(bool if self.kind == "token" else scalar)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return dtype_of, (self.name,)


def _ml_dtypes() -> Any:
    """Imported at first use, since loading and running a model of ordinary types needs NumPy alone."""
    return importlib.import_module("ml_dtypes")


BOOL = DType("bool", "bool", 1)
I8, I16, I32, I64 = (DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (DType(f"float{bits}", "float", bits) for bits in (16, 32, 64))
BF16 = DType("bfloat16", "float", 16, is_coded=True)
F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, F8E8M0 = (
    DType(f"float8_{name}", "float", 8, is_coded=True) for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
)
F4E2M1 = DType("float4_e2m1fn", "float", 4, is_coded=True)
I2, I4 = (DType(f"int{bits}", "int", bits, is_coded=True) for bits in (2, 4))
U2, U4 = (DType(f"uint{bits}", "uint", bits, is_coded=True) for bits in (2, 4))
CODED = (BF16, F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, F8E8M0, F4E2M1, I2, I4, U2, U4)
STRING = DType("string", "string", 64, is_coded=True)
# An array of codes must not pass for one of numbers, so it has an int64 type of NumPy's that nobody has a use for.
_STRING_CODES = "timedelta64[7as]"
# A token holds no data. Operators with side effects take one and give one, which makes their order a data dependency.
TOKEN = DType("token", "token", 0)

_BY_NAME = {t.name: t for t in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, *CODED, STRING, TOKEN)}
_BY_NAME[_STRING_CODES] = STRING


@lru_cache
def _name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # which NumPy works out afresh each time, in Python


def dtype_of(source: "DType | DTypeLike") -> DType:
    """The element type for a name or a NumPy dtype."""
    if isinstance(source, DType):
        return source
    name = source if isinstance(source, str) else _name(np.dtype(source))
    if name not in _BY_NAME:
        raise UnsupportedError(f"the element type {name} is not supported")
    return _BY_NAME[name]
