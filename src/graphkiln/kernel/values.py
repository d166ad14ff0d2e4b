"""What kernels compute with: scalars and vectors, pointers, and variables. Operators append instructions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from graphkiln.base.dtypes import BOOL, F16, F32, F64, I32, I64, DType
from graphkiln.kernel import ir
from graphkiln.symbolic import Dim, Expr

if TYPE_CHECKING:
    from graphkiln.kernel.builder import Builder

OUT_OF_BOUNDS = "memory access out of bounds"


@dataclass(frozen=True, eq=False)
class Reg:
    """A scalar or a vector in a register. Scalars and Python numbers stretch to fit the other operand.

    Integer `//` and `%` round toward zero, as the hardware does, and the divisor must be valid.
    """

    k: Builder
    operand: ir.Operand

    @property
    def dtype(self) -> DType:
        return self.operand.type.dtype

    @property
    def lanes(self) -> int:
        return self.operand.type.lanes

    def to(self, dtype: DType) -> Reg:
        """Convert by value. Floats truncate and saturate into integers, with NaN as 0; integers wrap."""
        if dtype is self.dtype:
            return self
        if self.dtype is F64 and dtype is F16:
            return round_to_odd(self).to(F16)
        return self != 0 if dtype is BOOL else self.k.pure("convert", ir.Type(dtype, self.lanes), self)

    def bitcast(self, dtype: DType) -> Reg:
        """The same bits as another type. The lanes follow from its width."""
        if dtype is self.dtype:
            return self
        return self.k.pure("bitcast", ir.Type(dtype, self.lanes * self.dtype.bits // dtype.bits), self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is unknown until run time: use `with k.when(...)` or `select`")

    def __neg__(self) -> Reg:
        return self.k.arithmetic("neg", self) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Reg:
        return self.k.arithmetic("abs", self) if self.dtype.kind in ("float", "int") else self

    def __invert__(self) -> Reg:
        return self ^ -1

    def __add__(self, other: Operand) -> Reg:
        return self.k.arithmetic("add", self, other)

    def __radd__(self, other: Operand) -> Reg:
        return self.k.arithmetic("add", other, self)

    def __sub__(self, other: Operand) -> Reg:
        return self.k.arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> Reg:
        return self.k.arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> Reg:
        return self.k.arithmetic("mul", self, other)

    def __rmul__(self, other: Operand) -> Reg:
        return self.k.arithmetic("mul", other, self)

    def __truediv__(self, other: Operand) -> Reg:
        return self.k.arithmetic("div", self, other)

    def __rtruediv__(self, other: Operand) -> Reg:
        return self.k.arithmetic("div", other, self)

    def __floordiv__(self, other: Operand) -> Reg:
        return self.k.arithmetic("div", self, other)

    def __mod__(self, other: Operand) -> Reg:
        return self.k.arithmetic("rem", self, other)

    def __lshift__(self, other: Operand) -> Reg:
        return self.k.arithmetic("shl", self, other)

    def __rlshift__(self, other: Operand) -> Reg:
        return self.k.arithmetic("shl", other, self)

    def __rshift__(self, other: Operand) -> Reg:
        return self.k.arithmetic("shr", self, other)

    def __and__(self, other: Operand) -> Reg:
        return self.k.arithmetic("and", self, other)

    def __or__(self, other: Operand) -> Reg:
        return self.k.arithmetic("or", self, other)

    def __xor__(self, other: Operand) -> Reg:
        return self.k.arithmetic("xor", self, other)

    def __lt__(self, other: Operand) -> Reg:
        return self.k.compare("lt", self, other)

    def __le__(self, other: Operand) -> Reg:
        return self.k.compare("le", self, other)

    def __gt__(self, other: Operand) -> Reg:
        return self.k.compare("gt", self, other)

    def __ge__(self, other: Operand) -> Reg:
        return self.k.compare("ge", self, other)

    def __eq__(self, other: Operand) -> Reg:  # type: ignore[override]
        return self.k.compare("eq", self, other)

    def __ne__(self, other: Operand) -> Reg:  # type: ignore[override]
        return self.k.compare("ne", self, other)


Operand: TypeAlias = Reg | Expr | float
Index: TypeAlias = Reg | Dim


def round_to_odd(x: Reg) -> Reg:
    """float64 as a float32 that rounds on to a narrower type as `x` itself would. No instruction does it at once."""
    near = x.to(F32)
    bits = near.bitcast(I32) - (abs(near.to(F64)) > abs(x)).to(I32)
    return (bits | (near.to(F64) != x).to(I32)).bitcast(F32)


def _builder(*operands: Operand) -> Builder:
    return next(x.k for x in operands if isinstance(x, Reg))


def select(condition: Reg, a: Operand, b: Operand) -> Reg:
    k = condition.k
    x, y = k.unify(a, b, lanes=condition.lanes)
    return k.pure("select", x.operand.type, condition, x, y)


def fma(a: Operand, b: Operand, c: Operand) -> Reg:
    """a * b + c, rounded once."""
    k = _builder(a, b, c)
    x, y, z = k.unify(a, b, c)
    return k.arithmetic("fma", x, y, z) if x.dtype.is_float else x * y + z


def maximum(a: Operand, b: Operand) -> Reg:
    """The larger of two values, or NaN if either is."""
    return _extreme("gt", a, b)


def minimum(a: Operand, b: Operand) -> Reg:
    """The smaller of two values, or NaN if either is."""
    return _extreme("lt", a, b)


def _extreme(order: str, a: Operand, b: Operand) -> Reg:
    k = _builder(a, b)
    x, y = k.unify(a, b)
    if isinstance(y.operand, ir.Literal):
        x, y = y, x
    # This select is one instruction and passes y's NaN on. The test of x folds away when x is a constant.
    best = select(k.compare(order, x, y), x, y)
    return select(x != x, x, best) if x.dtype.is_float else best


def sqrt(x: Reg) -> Reg:
    return x.k.arithmetic("sqrt", x)


def floor(x: Reg) -> Reg:
    return x.k.arithmetic("floor", x)


def ceil(x: Reg) -> Reg:
    return x.k.arithmetic("ceil", x)


def rint(x: Reg) -> Reg:
    """Round to the nearest integer, ties to even."""
    return x.k.arithmetic("roundeven", x)


def copysign(magnitude: Operand, sign: Reg) -> Reg:
    return sign.k.arithmetic("copysign", magnitude, sign)


class Variable:
    """A register that can be assigned again, to carry a value round a loop or out of a branch."""

    def __init__(self, first: Reg) -> None:
        self._k, self._type = first.k, first.operand.type
        self._cell = self._k.emit("variable", ir.Type(ir.ADDRESS), detail=self._type)
        self.value = first

    @property
    def value(self) -> Reg:
        return self._k.emit("get", self._type, self._cell)

    @value.setter
    def value(self, new: Operand) -> None:
        self._k.effect("set", self._cell, self._k.value(new, self._type.dtype, self._type.lanes))


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element. `span` is the byte range of its buffer, which checked mode enforces."""

    address: Reg
    dtype: DType
    span: tuple[Reg, Reg] | None = None

    def __add__(self, index: Index) -> Pointer:
        if isinstance(index, int) and index == 0:
            return self
        k = self.address.k
        step = k.value(index).to(I64)
        address = k.pure("offset", ir.Type(ir.ADDRESS, step.lanes), self.address, step, detail=self.dtype.itemsize)
        return Pointer(address, self.dtype, self.span)

    def viewed(self, dtype: DType) -> Pointer:
        return replace(self, dtype=dtype)

    def within(self, elements: Index) -> Pointer:
        """The same address, as the start of a buffer of this many elements."""
        return replace(self, span=(self.address, (self + elements).address)) if self.address.k.checked else self

    def __getitem__(self, index: Index) -> Reg:
        """One element, or a gather for a vector of indices."""
        return self.load(index, index.lanes if isinstance(index, Reg) else 1)

    def __setitem__(self, index: Index, value: Operand) -> None:
        self.store(index, value)

    def load(self, index: Index, lanes: int, count: Index | None = None) -> Reg:
        """Adjacent elements, or a gather. Lanes from `count` on are zero, and their memory is not touched."""
        at = self + index
        return at._access("load" if at.address.lanes == 1 else "gather", lanes, count)

    def store(self, index: Index, value: Operand, count: Index | None = None) -> None:
        """Write the first `count` lanes side by side, or scatter them for a vector of indices."""
        at = self + index
        lanes = max(at.address.lanes, value.lanes if isinstance(value, Reg) else 1)
        stored = self.address.k.value(value, self.dtype, lanes)
        if isinstance(count, int) and count < lanes and at.address.lanes == 1:
            # A few plain stores: AMD's masked ones take dozens of cycles.
            for bit in (1 << n for n in reversed(range(count.bit_length())) if count >> n & 1):
                start = count & -2 * bit
                at.store(start, self.address.k.shuffle(stored, stored, range(start, start + bit)))
        else:
            at._access("store" if at.address.lanes == 1 else "scatter", lanes, count, stored)

    def prefetch(self, index: Index = 0, level: int = 1) -> None:
        """Ask for a line in the cache of this level. Any address will do."""
        self.address.k.effect("prefetch", (self + index).address, detail=level)

    def atomic_load(self, index: Index = 0) -> Reg:
        return self.address.k.emit("atomic_load", ir.Type(self.dtype), (self + index).address)

    def atomic_store(self, index: Index, value: Operand, *, fence: bool = False) -> None:
        """Publish earlier writes. With `fence`, later loads also stay behind this store."""
        k = self.address.k
        k.effect("atomic_store", (self + index).address, k.value(value, self.dtype), detail=fence)

    def atomic_add(self, index: Index, value: Operand) -> Reg:
        """Add, and give the old value."""
        k = self.address.k
        return k.emit("atomic_add", ir.Type(self.dtype), (self + index).address, k.value(value, self.dtype))

    def compare_exchange(self, index: Index, expected: Operand, new: Operand) -> Reg:
        """Store `new` if the element equals `expected`, and say whether it did."""
        k = self.address.k
        values = k.value(expected, self.dtype), k.value(new, self.dtype)
        return k.emit("compare_exchange", ir.Type(BOOL), (self + index).address, *values)

    def _access(self, op: str, lanes: int, count: Index | None, stored: Reg | None = None) -> Reg:
        k = self.address.k
        if isinstance(count, int) and count >= lanes:
            count = None
        mask = [] if count is None or lanes == 1 else [k.first_lanes(count, lanes)]
        if self.span:
            used = 1 if self.address.lanes > 1 else lanes if count is None else minimum(k.value(count), lanes)
            first, (begin, end) = self.address.bitcast(I64), (x.bitcast(I64) for x in self.span)
            inside = (first >= begin) & (first + k.value(used) * self.dtype.itemsize <= end)
            k.require(inside | ~mask[0] if mask else inside, OUT_OF_BOUNDS)
        if stored is None:
            return k.emit(op, ir.Type(self.dtype, lanes), self.address, *mask)
        k.effect(op, self.address, stored, *mask)
        return stored
