"""Functions of single elements. The primitive takes operands of one shape; the builders here broadcast them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F4E2M1, F32, I64, STRING, U8, Array, DType, dtype_of
from graphkiln.base.errors import ModelError, RunError
from graphkiln.graph import Op, Type, Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.primitives.core import SeesStorage, apply, constant, scalar_of, sizes
from graphkiln.ops.primitives.views import broadcast_shapes, broadcast_to
from graphkiln.symbolic import Dim

DIVISION_BY_ZERO = "integer division by zero"


@dataclass(frozen=True)
class Function:
    """One function: the operands it takes, its meaning, its rough cost in instructions, and its meaning on sizes."""

    takes: Literal["any", "number", "float", "bits", "integer"]
    numpy: Callable[..., Any]
    cost: int = 1
    on_sizes: Callable[..., Dim | None] | None = None
    gives_bool: bool = False


def _precisely(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: function(*(x.astype(np.float64) for x in arrays))


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind not in "iu":
        return a / b
    # MIN // -1 wraps, as it does in the kernel.
    return (a - _remainder(a, b)) // b


def _remainder(a: Array, b: Array) -> Any:
    if a.dtype.kind in "iu" and not b.all():
        raise RunError(DIVISION_BY_ZERO)
    return np.fmod(a, b)


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind not in "iu":
        return a.astype(np.float64) ** b
    # 1 / a**n truncates to zero unless a is 1 or -1.
    return np.where(b >= 0, a ** np.maximum(b, 0), np.where(np.abs(a) == 1, a ** (b & 1), 0))


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _less(a: Dim, b: Dim) -> Dim:
    return sym.minimum(sym.maximum(b - a, 0), 1)


def _both_nonnegative(rule: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    return lambda a, b: rule(a, b) if sym.nonnegative(a) and sym.nonnegative(b) and b != 0 else None


def _on_flags(rule: Callable[..., Dim]) -> Callable[..., Dim | None]:
    return lambda *xs: rule(*xs) if all(sym.nonnegative(x) and sym.nonnegative(1 - x) for x in xs) else None


_erf, _erfc = (np.vectorize(f, otypes=[np.float64]) for f in (math.erf, math.erfc))

FUNCTIONS = {
    "copy": Function("any", lambda x: x, 0),
    "select": Function("any", np.where, 1, lambda c, a, b: c * a + (1 - c) * b),
    "add": Function("number", np.add, 1, lambda a, b: a + b),
    "sub": Function("number", np.subtract, 1, lambda a, b: a - b),
    "mul": Function("number", np.multiply, 1, lambda a, b: a * b),
    # Integer division rounds toward zero, and the remainder has the sign of the dividend.
    "div": Function("number", _divide, 6, _both_nonnegative(lambda a, b: a // b)),
    "rem": Function("number", _remainder, 30, _both_nonnegative(lambda a, b: a % b)),
    "pow": Function("number", _power, 80),
    "neg": Function("number", np.negative, 1, lambda x: -x),
    "abs": Function("number", np.abs, 1, lambda x: sym.maximum(x, -x)),
    "max": Function("any", np.maximum, 2, sym.maximum),
    "min": Function("any", np.minimum, 2, sym.minimum),
    "eq": Function("any", np.equal, 1, lambda a, b: 1 - _less(a, b) - _less(b, a), gives_bool=True),
    "lt": Function("any", np.less, 1, _less, gives_bool=True),
    "le": Function("any", np.less_equal, 1, lambda a, b: 1 - _less(b, a), gives_bool=True),
    "and": Function("bits", np.bitwise_and, 1, _on_flags(sym.minimum)),
    "or": Function("bits", np.bitwise_or, 1, _on_flags(sym.maximum)),
    "xor": Function("bits", np.bitwise_xor),
    "not": Function("bits", np.invert),
    # A count that is negative, or not below the width, shifts every bit out. A signed type shifts its sign in.
    "shl": Function("integer", np.left_shift, 2),
    "shr": Function("integer", np.right_shift, 2),
    "floor": Function("float", np.floor),
    "ceil": Function("float", np.ceil),
    "round": Function("float", np.rint),
    "sqrt": Function("float", np.sqrt, 6),
    "exp": Function("float", _precisely(np.exp), 14),
    # For operands that are never above zero, as in softmax. Results too small to be normal may be zero.
    "exp_nonpositive": Function("float", _precisely(np.exp), 10),
    "expm1": Function("float", _precisely(np.expm1), 18),
    "log": Function("float", _precisely(np.log), 20),
    "log1p": Function("float", _precisely(np.log1p), 25),
    "sin": Function("float", _precisely(np.sin), 40),
    "cos": Function("float", _precisely(np.cos), 40),
    "atan": Function("float", _precisely(np.arctan), 25),
    "tanh": Function("float", _precisely(np.tanh), 18),
    "sigmoid": Function("float", _precisely(_sigmoid), 18),
    "erf": Function("float", _erf, 18),
    "gelu": Function("float", _precisely(lambda x: x / 2 * _erfc(-x / math.sqrt(2))), 18),
    "gelu_tanh": Function(
        "float", _precisely(lambda x: x * _sigmoid((8 / math.pi) ** 0.5 * (x + 0.044715 * x**3))), 22
    ),
}
# The functions that never look at the elements that they give.
_MOVES = ("copy", "select")
_INFINITIES = (math.inf, -math.inf)
_KINDS = {
    "any": "bool int uint float string",
    "number": "int uint float",
    "float": "float",
    "bits": "bool int uint",
    "integer": "int uint",
}


@dataclass(frozen=True)
class Elementwise(Op):
    function: str

    @property
    def label(self) -> str:
        return self.function

    def infer(self, *inputs: Value) -> Type:
        function, dtype, shape = FUNCTIONS[self.function], inputs[-1].dtype, inputs[0].shape
        assert all(x.shape == shape for x in inputs), "elementwise operands are broadcast beforehand"
        expected = [BOOL, dtype, dtype] if self.function == "select" else [dtype] * len(inputs)
        if [x.dtype for x in inputs] != expected or dtype.kind not in _KINDS[function.takes].split():
            raise ModelError(f"{self.function} cannot take {' and '.join(x.dtype.name for x in inputs)}")
        assert not dtype.is_coded or self.function in _MOVES, "coded operands are widened beforehand"
        return Type(BOOL if function.gives_bool else dtype, shape)

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        function = FUNCTIONS[self.function]
        return np.asarray(function.numpy(*arrays)).astype(bool if function.gives_bool else arrays[-1].dtype, copy=False)

    def evaluate_sizes(self, *arrays: Array) -> list[Dim | None] | None:
        if (rule := FUNCTIONS[self.function].on_sizes) is None:
            return None
        items = [rule(*(n + 0 for n in operands)) for operands in zip(*(x.ravel().tolist() for x in arrays))]
        return None if None in items else items


@dataclass(frozen=True)
class Cast(Op):
    """Floats truncate toward zero and saturate into integers, with NaN as 0. Integers wrap.

    The coded types follow ml_dtypes. A float outside the range of a 2- or 4-bit integer becomes 0. Too large a
    number becomes infinity, or else NaN, or in float4, which has neither, the largest value, as NaN itself does.
    E8M0 rounds ties up, and has NaN for what is not positive.

    A cast to a half only gives a value that type. It is rounded if it comes to be stored, and Round rounds it at once.
    """

    dtype: DType

    @property
    def label(self) -> str:
        return "cast"

    def without_rounding(self) -> Op:
        return Cast(F32) if self.dtype.is_half else self

    def infer(self, *inputs: Value) -> Type:
        return Type(self.dtype, inputs[0].shape)

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        (x,), to = arrays, self.dtype
        source = dtype_of(x.dtype)
        x = x.astype(source.wide.numpy, copy=False)
        if to.is_coded and to.is_integer:
            if source.is_float:
                x = np.where((x > to.lowest - 1) & (x < to.highest + 1), x, 0)
            return np.asarray(x.astype(np.int8).view(np.uint8) & (1 << to.bits) - 1).view(to.numpy)
        if to.is_coded:
            x = x if x.dtype == np.float32 else x.astype(np.float64)
            return (np.where(np.isnan(x), np.inf, x) if to is F4E2M1 else x).astype(to.numpy)
        if not source.is_float or not to.is_integer:
            return x.astype(to.numpy)
        x = np.nan_to_num(x.astype(np.float64))
        over = x >= float(to.highest)
        inside = np.where(over, 0, np.maximum(x, to.lowest)).astype(to.numpy)
        return np.where(over, np.array(to.highest, to.numpy), inside)

    def evaluate_sizes(self, array: Array) -> list[Dim] | None:
        items = [n + 0 for n in array.ravel().tolist()]
        if self.dtype is BOOL:
            return [_less(0, n) + _less(n, 0) for n in items]
        return items if self.dtype.kind == "int" and self.dtype.bits >= 32 else None


@dataclass(frozen=True)
class Round(Cast):
    """A cast to a half whose readers see the rounded value."""

    def without_rounding(self) -> Op:
        return self


@dataclass(frozen=True)
class _LateCast(Cast):
    foldable = False


@dataclass(frozen=True)
class Bitcast(SeesStorage):
    """The same bits as another type of the same width."""

    dtype: DType

    def infer(self, *inputs: Value) -> Type:
        (x,) = inputs
        if x.dtype.bits != self.dtype.bits:
            raise ModelError(f"the bits of {x.dtype} cannot be read as {self.dtype}, which has another width")
        return Type(self.dtype, x.shape)

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        return arrays[0].view(self.dtype.numpy)


def lift(x: Operand, dtype: DType | None = None) -> Value:
    """A number or a size as a tensor of rank 0. A tensor stays as it is."""
    if isinstance(x, Value):
        return x
    if isinstance(x, sym.Expr):
        return cast(sizes([x], ()), dtype or I64)
    if not isinstance(x, Real | np.generic | np.ndarray):
        raise ModelError(f"it needs a tensor or a number, not {x!r}")
    return constant(x, dtype or (BOOL if isinstance(x, bool) else I64 if isinstance(x, int) else F32))


def elementwise(function: str, *operands: Operand) -> Value:
    """Apply one of FUNCTIONS with NumPy's broadcasting. Plain numbers take the type of the tensors."""
    conditions = [lift(operands[0])] if function == "select" else []
    rest = operands[len(conditions) :]
    dtype = (next((x for x in rest if isinstance(x, Value)), None) or lift(rest[0])).dtype
    values = [*conditions, *(x if isinstance(x, Value) else _number(x, dtype) for x in rest)]
    if dtype.is_half and FUNCTIONS[function].gives_bool and any(scalar_of(x) in _INFINITIES for x in values):
        # A guard against overflow asks whether a value is infinite in its own type.
        values = [rounded(x) for x in values]
    if dtype.is_coded and function not in _MOVES and all(x.dtype is dtype for x in values):
        result = elementwise(function, *(cast(x, dtype.wide) for x in values))
        return result if FUNCTIONS[function].gives_bool else cast(result, dtype)
    shape = broadcast_shapes(*(x.shape for x in values))
    return apply(Elementwise(function), *(broadcast_to(x, shape) for x in values))


def _number(x: Operand, dtype: DType) -> Value:
    """An attribute such as an epsilon or a scale need not fit in a half."""
    return cast(lift(x, F32), dtype) if dtype.is_half else lift(x, dtype)


def cast(x: Value, dtype: DType) -> Value:
    """For giving a result its type. A cast that the model itself asks for is `convert`. A string gives its code."""
    if STRING in (x.dtype, dtype) and x.dtype is not dtype:
        return cast(bitcast(x, I64), dtype) if x.dtype is STRING else bitcast(cast(x, I64), STRING)
    return x if x.dtype is dtype else apply(Cast(dtype), x)


def late_cast(x: Value, dtype: DType) -> Value:
    """A cast, even to its own type, that is left to the kernel that reads it. So a constant is stored as it is."""
    return apply(_LateCast(dtype), x)


def convert(x: Value, dtype: DType) -> Value:
    return apply(Round(dtype), x) if dtype.is_half and x.dtype is not dtype else cast(x, dtype)


def rounded(x: Value) -> Value:
    """`x` as memory would hold it."""
    return apply(Round(x.dtype), x) if x.dtype.is_half else x


def bitcast(x: Value, dtype: DType) -> Value:
    if x.dtype is dtype:
        return x
    # A bool is a byte in memory.
    x = cast(x, U8) if x.dtype is BOOL else x
    return cast(bitcast(x, U8), BOOL) if dtype is BOOL else apply(Bitcast(dtype), x)


def power(x: Operand, exponent: Operand) -> Value:
    n = scalar_of(exponent) if isinstance(exponent, Value) else exponent
    if isinstance(x, Value) and isinstance(n, int | float) and n in (1, 2, 3, 4):
        x = broadcast_to(x, broadcast_shapes(x.shape, lift(exponent).shape))
        if n <= 2:
            return x if n == 1 else x * x
        square = x * x
        return square * (x if n == 3 else square)
    return elementwise("pow", x, exponent)


def not_equal(a: Operand, b: Operand) -> Value:
    return ~equal(a, b)


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def clip(x: Value, low: "Operand | None", high: "Operand | None") -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _builder(function: str) -> Callable[..., Value]:
    return partial(elementwise, function)


copy, where, equal, remainder = map(_builder, ["copy", "select", "eq", "rem"])
maximum, minimum, floor, ceil, rint, sqrt = map(_builder, ["max", "min", "floor", "ceil", "round", "sqrt"])
shift_left, shift_right = map(_builder, ["shl", "shr"])
exp, expm1, log, log1p, sin, cos, atan = map(_builder, ["exp", "expm1", "log", "log1p", "sin", "cos", "atan"])
tanh, sigmoid, erf, gelu, gelu_tanh = map(_builder, ["tanh", "sigmoid", "erf", "gelu", "gelu_tanh"])

# What Python's operators mean on a Value.
OPERATORS = {name: _builder(name) for name in FUNCTIONS} | {"pow": power}
