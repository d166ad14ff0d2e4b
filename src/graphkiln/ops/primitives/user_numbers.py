"""The values of users' kernels: registers that follow NumPy's rules, and refuse what would be no valid code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from graphkiln.base.dtypes import BOOL, I64, DType, dtype_of
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.kernel import Reg, select
from graphkiln.ops.primitives.elementwise import DIVISION_BY_ZERO
from graphkiln.ops.primitives.routines import KernelContext
from graphkiln.symbolic import Expr

# By the name of NumPy's ufunc.
_FUNCTIONS = {
    **{name: name for name in ("add", "floor", "ceil", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh")},
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "power": "pow",
    "negative": "neg",
    "absolute": "abs",
    "maximum": "max",
    "minimum": "min",
    "rint": "round",
    "arctan": "atan",
    "left_shift": "shl",
    "right_shift": "shr",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "invert": "not",
}
_COMPARISONS = {"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt"}
_COMPARISONS |= {"greater_equal": "ge"}


def plain_type(dtype: Any) -> DType:
    if (found := dtype_of(np.dtype(dtype))).is_coded:
        raise UnsupportedError(f"a kernel cannot work on {found}. Convert it with astype, outside the kernel.")
    return found


@dataclass(eq=False)
class Blocks:
    """The loops and branches that are open while a kernel is built. A value ends with the block that made it."""

    context: KernelContext
    open: list[object] = field(default_factory=lambda: [object()])

    def wrap(self, register: Reg) -> Number:
        return Number(self, register, self.open[-1])

    def check(self, block: object) -> None:
        if not any(block is other for other in self.open):
            raise ModelError("a value is used outside the loop or branch that made it. Carry it out in k.variable.")

    def register(self, x: Any, dtype: DType | None = None) -> Reg:
        k = self.context.k
        if isinstance(x, Number):
            self.check(x._block)
            register = x._register
        elif isinstance(x, Expr):
            register = k.value(x)
        elif isinstance(x, int | float | np.number | np.bool_):
            array = np.asarray(x, dtype.numpy if dtype and type(x) in (int, float) else None)
            register = k.constant(array.item(), plain_type(array.dtype))
        else:
            advice = " Use its .value." * hasattr(type(x), "value")
            raise ModelError(f"a kernel computes with numbers, not with a {type(x).__name__}.{advice}")
        return register.to(dtype or register.dtype)

    def scalar(self, x: Any, role: str, dtype: DType = I64) -> Reg:
        register = self.register(x)
        if register.lanes > 1 or (dtype is I64 and register.dtype.kind not in ("int", "uint")):
            given = "a vector" if register.lanes > 1 else register.dtype
            raise ModelError(f"{role} must be a single {'integer' if dtype is I64 else 'value'}, not {given}")
        return register.to(dtype)


def _kind(x: Any) -> Any:
    """Python's numbers and sizes take the type of what they meet."""
    if isinstance(x, Expr) or type(x) in (int, float):
        return float if type(x) is float else int
    return x.dtype if isinstance(x, Number) else np.asarray(x).dtype


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *others: self._apply(ufunc, [*others, self] if reflected else [self, *others])


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(ufunc), _operator(ufunc, reflected=True)


class Number:
    """A scalar or a vector that is known at run time."""

    def __init__(self, blocks: Blocks, register: Reg, block: object) -> None:
        self._blocks, self._register, self._block = blocks, register, block

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._register.dtype.numpy

    def astype(self, dtype: Any) -> Number:
        return self._blocks.wrap(self._blocks.register(self, plain_type(dtype)))

    def sum(self) -> Number:
        """Of a vector's lanes."""
        register = self._blocks.register(self, I64 if self._register.dtype is BOOL else None)
        return self._blocks.wrap(register.k.fold(Reg.__add__, register))

    def __bool__(self) -> NoReturn:
        raise ModelError("a kernel's value is unknown until run time. Use `with k.when(...)` or np.where.")

    def __index__(self) -> NoReturn:
        raise ModelError("a kernel's value cannot become a Python number. Use k.range, and np.exp for math.exp.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Number:
        if method != "__call__" or keywords:
            raise UnsupportedError(f"in a kernel, {ufunc.__name__} takes only its operands")
        return self._apply(ufunc, [x[()] if isinstance(x, np.ndarray) else x for x in operands])

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Number:
        if function is not np.where or len(args) != 3:
            raise _unsupported(function.__name__)
        dtype = plain_type(np.result_type(*(kind() if isinstance(kind := _kind(x), type) else kind for x in args[1:])))
        operands = map(self._blocks.register, args, (BOOL, dtype, dtype))
        return self._blocks.wrap(self._blocks.context.compute("select", *operands))

    def _apply(self, ufunc: np.ufunc, operands: Sequence[Any]) -> Number:
        blocks, name = self._blocks, ufunc.__name__
        if name not in (*_FUNCTIONS, *_COMPARISONS, "floor_divide", "remainder"):
            raise _unsupported(name)
        for x in operands:
            blocks.register(x)
        dtypes = ufunc.resolve_dtypes((*map(_kind, operands), None))[:-1]
        dtype, k = plain_type(np.result_type(*dtypes)), blocks.context.k
        if dtype is BOOL and not name.startswith(("bitwise", "invert", "equal", "not_equal")):
            raise ModelError(f"a kernel has no {name} of bool. Convert it with astype.")
        registers = k.unify(*(blocks.register(x, dtype) for x in operands))
        if name in _COMPARISONS:
            return blocks.wrap(k.compare(_COMPARISONS[name], *registers))
        if name in ("floor", "ceil") and not dtype.is_float:
            return self
        if name in _FUNCTIONS:
            return blocks.wrap(blocks.context.compute(_FUNCTIONS[name], *registers))
        return blocks.wrap(_floor_division(blocks.context, *registers)[name == "remainder"])

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.remainder)
    __pow__, __rpow__ = _operators(np.power)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __xor__, __rxor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__ = _operators(np.right_shift)
    __neg__, __abs__, __invert__ = _operator(np.negative), _operator(np.absolute), _operator(np.invert)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__: Any = _operator(np.equal)
    __ne__: Any = _operator(np.not_equal)


def _floor_division(context: KernelContext, a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """The quotient rounded down, and its remainder. The hardware rounds toward zero."""
    if not a.dtype.is_float:
        context.k.require(b != 0, DIVISION_BY_ZERO)
    rest = context.compute("rem", a, b)
    quotient, past = context.compute("div", a - rest, b), (rest != 0) & ((rest < 0) != (b < 0))
    quotient = context.compute("round", quotient) if a.dtype.is_float else quotient
    return select(past, quotient - 1, quotient), select(past, rest + b, rest)


def _unsupported(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name} is not supported in a kernel. docs/extending.md lists what is.")
