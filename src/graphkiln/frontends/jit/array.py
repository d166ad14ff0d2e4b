"""The array that stands for a value while tracing, and hands NumPy's calls to their rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NoReturn

import numpy as np

from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.jit import assignment, indexing, products, reductions, shapes, ufuncs
from graphkiln.frontends.jit.memory import Place, new_place
from graphkiln.frontends.jit.operands import Rule, weak_type
from graphkiln.frontends.jit.sharing import places_of
from graphkiln.frontends.jit.tape import Handle, Slot, Tape, map_leaves, refuse_keywords
from graphkiln.symbolic import Dim, Shape

_RULES = {f: rule for m in (indexing, products, reductions, shapes, ufuncs) for f, rule in m.implements.items()}
_REDUCTIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_or: np.any,
    np.logical_and: np.all,
}


class _NoSuchAttribute(UnsupportedError, AttributeError):
    """An AttributeError too, for `hasattr`."""


def record(
    tape: Tape, name: str, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], weak: bool = False
) -> Any:
    slots = tape.record(name, rule, args, kwargs, weak)
    given = map_leaves(lambda x: x._place if isinstance(x, Traced) else x, [args, list(kwargs.values())])
    arrays = map(Traced, places_of(tape.scopes[-1].steps[-1], given[0], dict(zip(kwargs, given[1]))))
    return next(arrays) if isinstance(slots, Slot) else type(slots)(arrays)


def _update(target: Any, name: str, rule: Rule, *args: Any) -> Any:
    """Write to an array what a rule makes of it."""
    if not isinstance(target, Traced):
        raise UnsupportedError(
            "a NumPy array cannot take traced values, by out= or by a += x. Write a = a + x, make the array with "
            "np.zeros_like of a traced one, or pass it in as an argument."
        )
    (tape := target._slot.tape).has_updates = True
    if target._place.is_scalar:
        raise ModelError(f"{target!r} is a scalar, which cannot be written to")
    target._place.write(tape.record(name, rule, args, {}))
    return target


def _store(out: Any, result: Traced, where: Any = True) -> Any:
    return result if out is None else _update(out, "out", assignment.write_result, out, result, where)


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Traced]:
    def method(self: Traced, *others: Any) -> Any:
        operands = [*others, self] if reflected else [self, *others]
        if any(x is None or isinstance(x, str) for x in others):
            return NotImplemented
        # Python's arithmetic on its own numbers gives one of them, whereas a NumPy function gives a typed scalar.
        numbers = all(x._slot.weak if isinstance(x, Traced) else weak_type(x) or type(x) is bool for x in operands)
        weak = numbers and ufunc.__name__ not in ufuncs.COMPARISONS
        return record(self._slot.tape, ufunc.__name__, ufuncs.apply_ufunc, (ufunc, operands), {}, weak)

    return method


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Traced], Callable[..., Traced], Callable[..., Traced]]:
    """The plain, reflected and in-place forms."""
    plain = _operator(ufunc)

    def in_place(self: Traced, other: Any) -> Any:
        if self._place.is_scalar:
            self._slot.tape.has_updates = True  # An argument of rank 0 may be an array next time.
            return plain(self, other)
        return _update(self, ufunc.__name__, ufuncs.apply_in_place, ufunc, self, other)

    return plain, _operator(ufunc, reflected=True), in_place


def _method(function: Callable[..., Any]) -> Callable[..., Traced]:
    def method(self: Traced, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(function, (), (self, *args), kwargs)

    return method


def _refusal(message: str) -> Callable[..., NoReturn]:
    def method(self: Traced, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"{self!r} {message}")

    return method


class Traced(Handle):
    """An array with a dtype and a shape, but no elements yet."""

    __slots__ = ("_key", "_place")

    def __init__(self, place: Place | Slot) -> None:
        self._place = new_place(place) if isinstance(place, Slot) else place
        # The index that made it, if one did.
        self._key: Any = self._place

    @property
    def _slot(self) -> Slot:
        return self._place.read()

    @property
    def shape(self) -> Shape:
        return self._place.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._place.held.value.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return self._place.held.value.size

    @property
    def T(self) -> Traced:
        return self.transpose()

    @property
    def mT(self) -> Traced:
        return self.swapaxes(-1, -2)

    def __repr__(self) -> str:
        return f"<traced {self._place.held.value.type}>"

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise ModelError(f"{self!r} has no fixed length. Use x.shape, whose sizes may be symbols.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Traced:
        result: Traced = record(self._slot.tape, "index", indexing.index, (self, key), {})
        result._key = key
        return result

    def __setitem__(self, key: Any, new: Any) -> None:
        # Python ends x[key] += y by assigning the view, which has been written to already, to its own place.
        link = new._place.link if isinstance(new, Traced) and new._key is key else None
        if not (link and link.parent is self._place and self._place.writable):
            _update(self, "assign", assignment.write_items, self, key, new)

    def __copy__(self) -> Traced:
        return _method(np.copy)(self) if self.ndim or not self._place.is_scalar else self

    def __deepcopy__(self, memo: object) -> Traced:
        return self.__copy__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        raise _NoSuchAttribute(f"ndarray.{name} is not supported on traced values. docs/python.md lists what is.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        if method == "reduce" and ufunc in _REDUCTIONS:
            return self.__array_function__(_REDUCTIONS[ufunc], (), inputs, {"axis": 0} | kwargs)
        if method != "__call__" or name not in ufuncs.UFUNCS:
            raise _unsupported(name if method == "__call__" else f"{name}.{method}")
        dtype, out = kwargs.pop("dtype", None), kwargs.pop("out", None)
        where = kwargs.pop("where", True) if out else True
        refuse_keywords(name, kwargs)
        results = record(self._slot.tape, name, ufuncs.apply_ufunc, (ufunc, inputs, dtype), {})
        if not out:
            return results
        return _store(out[0], results, where) if ufunc.nout == 1 else tuple(map(_store, out, results, repeat(where)))

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if function in (np.shape, np.ndim, np.size) and len(args) + len(kwargs) == 1:
            return getattr(self, function.__name__)
        if function is np.result_type:
            return np.result_type(*((0.0 if x._slot.weak else x.dtype) if isinstance(x, Traced) else x for x in args))
        if function is np.einsum:  # A rule has a fixed number of parameters.
            args = args[0], args[1:]
        if function is np.copyto:
            return _copy_to(*args, **kwargs)
        if function not in _RULES:
            raise _unsupported(f"{function.__module__}.{function.__name__}")
        out, kwargs = kwargs.get("out"), {name: x for name, x in kwargs.items() if name != "out"}
        result = record(self._slot.tape, function.__name__, _RULES[function], args, kwargs)
        may_skip = function is np.asarray or (function is np.astype and not kwargs.get("copy", True))
        if (
            may_skip
            and args
            and isinstance(x := args[0], Traced)
            and x.dtype == result.dtype
            and not x._place.is_scalar
        ):
            return x
        return _store(out[0] if isinstance(out, tuple) else out, result)

    def copy(self) -> Traced:
        """Unlike np.copy, it lays the elements out by rows."""
        return Traced(new_place(_method(np.copy)(self)._slot, is_array=not self._place.is_scalar))

    def flatten(self) -> Traced:
        return Traced(self.ravel()._slot)

    def fill(self, value: Any) -> None:
        self[...] = value

    def reshape(self, *shape: Any, **kwargs: Any) -> Traced:
        return _method(np.reshape)(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Traced:
        return _method(np.transpose)(self, axes[0] if len(axes) == 1 else axes or None)

    astype, clip, round = _method(np.astype), _method(np.clip), _method(np.round)
    ravel, squeeze = _method(np.ravel), _method(np.squeeze)
    swapaxes, repeat, take, dot = _method(np.swapaxes), _method(np.repeat), _method(np.take), _method(np.dot)
    cumsum, cumprod, argsort = _method(np.cumsum), _method(np.cumprod), _method(np.argsort)
    sum, prod, mean, var, std = _method(np.sum), _method(np.prod), _method(np.mean), _method(np.var), _method(np.std)
    max, min, argmax, argmin = _method(np.max), _method(np.min), _method(np.argmax), _method(np.argmin)
    any, all = _method(np.any), _method(np.all)

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __divmod__, __rdivmod__ = _operator(np.divmod), _operator(np.divmod, reflected=True)
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__: Any = _operator(np.equal)
    __ne__: Any = _operator(np.not_equal)

    __bool__ = _refusal(
        "has no value yet, so Python's if, while, and, or, max and min cannot look at it. "
        "Use np.where(condition, a, b), & and |, np.maximum, or the cond and while_loop of a gk.Graph. "
        "If it comes from a float argument, name that in jit's static=."
    )
    __int__ = __float__ = __complex__ = __index__ = __round__ = item = tolist = _refusal(
        "has no value yet, so it cannot become a Python number. Use astype, and np.sqrt in place of math.sqrt. "
        "If it comes from a float argument, name that in jit's static=."
    )
    __array__ = _refusal(
        "has no elements yet, so it cannot become a NumPy array. Use it as it is, and join values with np.stack. "
        "To index a NumPy array by it, write np.asarray(table, like=indices)[indices]."
    )


def _copy_to(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    _update(dst, "copyto", assignment.write_result, dst, src, where, casting)


def _unsupported(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name} is not supported on traced values. docs/python.md lists what is.")
