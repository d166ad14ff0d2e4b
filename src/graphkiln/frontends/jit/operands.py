"""What a rule is given, and NumPy's promotion of it.

A rule is a function from values to values, with the parameters of the NumPy function that it stands for. One annotated
`Value` arrives as a tensor, and one annotated `Like` as it was written. Any other must be known while tracing.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import DType, dtype_of
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.symbolic import Dim, Expr, Shape

Like: TypeAlias = Annotated[Any, "a Value, a Weak, a size, a Python number, or a sequence of them"]
Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)


@dataclass(frozen=True)
class Weak:
    """A Python float that is known only at run time. Like any Python number, it takes the type of the arrays."""

    value: Value


class Rules(dict[Callable[..., Any], Rule]):
    """A module's rules for NumPy functions that are no ufuncs. It is their decorator, as in `@implements(np.sum)`."""

    def __call__(self, *functions: Callable[..., Any]) -> Callable[[R], R]:
        def register(rule: R) -> R:
            self.update(dict.fromkeys(functions, rule))
            return rule

        return register


def changed_meaning(kind: type) -> str | None:
    """What is wrong with a subclass of ndarray whose arithmetic is its own, as a masked array's and a matrix's is."""
    methods = ("__array_ufunc__", "__array_function__", "__add__", "__mul__", "__pow__", "__matmul__", "sum")
    if not issubclass(kind, np.ndarray) or all(getattr(kind, name) is getattr(np.ndarray, name) for name in methods):
        return None
    advice = "Pass its .filled() and its mask as two arrays." if hasattr(kind, "filled") else "Use np.asarray of it."
    return f"a {kind.__name__} computes otherwise than a plain array, and a trace cannot follow that. {advice}"


def element_type(dtype: Any) -> DType:
    try:
        return dtype_of(np.dtype(dtype))
    except TypeError:
        raise ModelError(f"{dtype!r} is not an element type. Give one of NumPy's, such as 'float32'.") from None


def weak_type(x: Like) -> type[int] | type[float] | None:
    """The kind of Python number that `x` is, in the sense of NEP 50."""
    if isinstance(x, Weak) or type(x) is float:
        return float
    return int if isinstance(x, Expr) or type(x) is int else None


def tensor(x: Like, dtype: DType | None = None) -> Value:
    if isinstance(x, Weak):
        x = x.value
    elif isinstance(x, Expr):
        x = ops.lift(x)
    elif not isinstance(x, Value):
        if np.asarray(x).dtype.kind not in "biuf" and type(x) is not int:
            raise ModelError(f"a {type(x).__name__} cannot be an operand here. Join traced values with np.stack.")
        x = ops.constant(x, dtype if weak_type(x) else None)
    return ops.cast(x, dtype) if dtype else x


def promote(*operands: Like) -> list[Value]:
    dtype = np.result_type(*(kind() if (kind := weak_type(x)) else tensor(x).dtype.numpy for x in operands))
    return [tensor(x, dtype_of(dtype)) for x in operands]


def size_of(n: Any) -> Dim:
    return n if isinstance(n, Expr) else operator.index(n)


def shape_of(shape: Any) -> Shape:
    return tuple(map(size_of, shape if isinstance(shape, tuple | list | range) else [shape]))


def axes_of(axis: Any, rank: int) -> list[int]:
    """One axis, several, or all of them for None."""
    given = range(rank) if axis is None else axis if isinstance(axis, tuple | list | range) else [axis]
    axes = [ops.normalize_axis(operator.index(a), rank) for a in given]
    if len(set(axes)) < len(axes):
        raise ModelError(f"the axes {list(given)} repeat")
    return axes


def flat_if_none(x: Value, axis: int | None) -> tuple[Value, int]:
    """NumPy's convention that no axis means the only axis of the flattened array."""
    return (ops.reshape(x, [x.size]), 0) if axis is None else (x, ops.normalize_axis(operator.index(axis), x.rank))
