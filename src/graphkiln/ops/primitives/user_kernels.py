"""Users' kernels: the part of the kernel language that is public, with every mistake turned into an error."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import BOOL, U64, Array, DType
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.graph import Type, Value
from graphkiln.kernel import Pointer, Reg, minimum
from graphkiln.ops.primitives.core import SeesStorage, concrete
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.ops.primitives.user_numbers import Blocks, Number, plain_type
from graphkiln.symbolic import Dim, Expr, Shape

_OUTSIDE_ITEMS = "a kernel that uses k.items must write its outputs inside that loop, since every thread runs the rest"


@contextmanager
def blaming(function: Callable[..., Any]) -> Iterator[None]:
    """Whatever a user's function raises becomes a ModelError, to which callers add the node."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        name = getattr(function, "__name__", type(function).__name__)
        raise ModelError(f"the function {name} raised {type(error).__name__}: {error}") from error


def sizes_from(shape: Any) -> Shape:
    sizes = [n if isinstance(n, Expr) else operator.index(n) for n in (shape if np.iterable(shape) else [shape])]
    if any(isinstance(n, int) and not 0 <= n <= limits.ELEMENTS for n in sizes):
        raise ModelError(f"{sizes} is not a possible shape")
    return tuple(sym.maximum(n, 0) for n in sizes)


@dataclass(frozen=True, eq=False)
class UserKernel(Routine, SeesStorage):
    function: Callable[..., object]
    types: tuple[Type, ...]
    reference: Callable[..., Any] | None
    checked: bool

    @property
    def label(self) -> str:
        return "kernel"

    @property
    def foldable(self) -> bool:  # type: ignore[override]
        return self.reference is not None

    def infer(self, *inputs: Value) -> tuple[Type, ...]:
        for type_ in (*(x.type for x in inputs), *self.types):
            plain_type(type_.dtype.numpy)
        return self.types

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> tuple[Array, ...]:
        if self.reference is None:
            raise UnsupportedError("this kernel has no meaning in NumPy. Give call_kernel a reference=.")
        with blaming(self.reference):
            given = self.reference(*(array.copy() for array in arrays))
            given = given if len(self.types) > 1 else [given]
            results = tuple(np.array(x, type_.dtype.numpy) for x, type_ in zip(given, self.types, strict=True))
        for x, type_ in zip(results, self.types):
            if x.shape != concrete(type_.shape, sizes):
                raise ModelError(f"the reference gives the shape {list(x.shape)} for an output that is {type_}")
        return results

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k = Kernel(context, self.checked)
        tensors = [
            Buffer(k, x.data, x.shape, role, f"{role} {number}")
            for role, group in (("input", inputs), ("output", outputs))
            for number, x in enumerate(group)
        ]
        with blaming(self.function):
            result = self.function(k, *tensors)
        if len(k._blocks.open) > 1:
            raise ModelError("Python's break or return left a loop of the kernel half built. Use k.break_if.")
        if result is not None:
            raise ModelError("a kernel writes into its outputs, and returns nothing")


class Kernel:
    """What a user's function builds its code with. docs/extending.md describes the methods."""

    def __init__(self, context: KernelContext, checked: bool) -> None:
        self._context, self._k, self._checked, self._blocks = context, context.k, checked, Blocks(context)
        self._loops, self._shared, self._written, self._in_items = 0, False, False, False

    @property
    def lanes(self) -> int:
        return self._context.lanes

    def items(self, *counts: Dim, work: Dim = 1) -> Iterator[Any]:
        if self._shared or len(self._blocks.open) > 1:
            raise ModelError("k.items can be used only once, as the outermost loop")
        if self._written:
            raise ModelError(_OUTSIDE_ITEMS)
        self._shared = True
        for index in self._context.items(sizes_from(counts), *sizes_from([work])):
            with self._block():
                numbers = tuple(self._blocks.wrap(self._k.value(i)) for i in index)
                self._in_items = True
                yield numbers[0] if len(numbers) == 1 else numbers
                self._in_items = False

    def range(self, start: Any, stop: Any = None, step: int = 1) -> Iterator[Number]:
        if not isinstance(step, int) or not step:
            raise ModelError(f"the step of k.range must be a Python integer other than 0, not {step!r}")
        first, end = (self._blocks.scalar(x, "a bound") for x in ((0, start) if stop is None else (start, stop)))
        counter = self._k.variable(first)
        with self._k.loop(), self._block():
            position = counter.value
            self._k.break_if(position >= end if step > 0 else position <= end)
            self._loops += 1
            yield self._blocks.wrap(position)
            self._loops -= 1
            counter.value = position + step

    def tiles(self, size: Any) -> Iterator[tuple[Number, Any]]:
        end = self._blocks.wrap(self._blocks.scalar(size, "a size"))
        whole = end // self.lanes * self.lanes
        for start in self.range(0, whole, self.lanes):
            yield start, self.lanes
        with self.when((whole < end) & (end > 0)):
            yield whole, end - whole

    def break_if(self, condition: Any) -> None:
        if not self._loops:
            raise ModelError("k.break_if must be inside a k.range")
        self._k.break_if(self._blocks.scalar(condition, "a condition", BOOL))

    def when(self, condition: Any) -> AbstractContextManager[None]:
        return self._arm(self._k.when(self._blocks.scalar(condition, "a condition", BOOL)))

    def require(self, condition: Any, message: str) -> None:
        self._k.require(self._blocks.register(condition, BOOL), str(message))

    def variable(self, first: Any, dtype: Any = None, *, vector: bool = False) -> Variable:
        register = self._blocks.register(first, None if dtype is None else plain_type(dtype))
        return Variable(self, self._k.value(register, lanes=self.lanes if vector else 1))

    def scratch(self, dtype: Any, shape: Any) -> Buffer:
        if self._shared or len(self._blocks.open) > 1:
            raise ModelError("k.scratch must come before k.items, outside any loop or branch")
        sizes = sizes_from(shape)
        return Buffer(self, self._context.tile(plain_type(dtype), sym.product(sizes)), sizes, "scratch", "scratch")

    @contextmanager
    def _arm(self, branch: AbstractContextManager[None]) -> Iterator[None]:
        with branch, self._block():
            yield

    @contextmanager
    def _block(self) -> Iterator[None]:
        """A body that Python abandons stays open, and so is found out."""
        self._blocks.open.append(object())
        yield
        self._blocks.open.pop()


class Variable:
    """Carries a value round a loop, or out of a branch."""

    def __init__(self, kernel: Kernel, first: Reg) -> None:
        blocks = kernel._blocks
        self._blocks, self._block, self._first, self._cell = blocks, blocks.open[-1], first, first.k.variable(first)
        # For a variable from outside k.items: whether an item has set it, and whether it has read it before that.
        self._kernel, self._is_set, self._is_inherited = kernel, False, False

    def _in_item(self) -> bool:
        return self._block is self._blocks.open[0] and self._kernel._in_items

    @property
    def value(self) -> Number:
        self._blocks.check(self._block)
        self._is_inherited |= self._in_item() and not self._is_set
        return self._blocks.wrap(self._cell.value)

    @value.setter
    def value(self, new: Any) -> None:
        self._blocks.check(self._block)
        if self._blocks.register(new).dtype.is_float and not self._first.dtype.is_float:
            raise ModelError(f"a variable of {self._first.dtype} cannot take a float. Give k.variable a dtype.")
        if (register := self._blocks.register(new, self._first.dtype)).lanes > self._first.lanes:
            raise ModelError("a scalar variable cannot take a vector. Make it with vector=True.")
        if self._is_inherited and self._in_item():
            raise ModelError("threads share out k.items, so no variable can go from item to item. Make it inside.")
        self._cell.value, self._is_set = register, self._is_set or self._in_item()


class Buffer:
    """An input, an output or scratch memory, in row-major order."""

    def __init__(self, kernel: Kernel, data: Pointer, shape: Shape, role: str, name: str) -> None:
        self._kernel, self._blocks, self._data, self._role, self._name = kernel, kernel._blocks, data, role, name
        self.shape, self.size, self.dtype = shape, sym.product(shape), data.dtype.numpy

    @property
    def flat(self) -> Buffer:
        return Buffer(self._kernel, self._data, (self.size,), self._role, self._name)

    # Or Python would index it for ever.
    __iter__ = None

    def __getitem__(self, index: Any) -> Number:
        return self._blocks.wrap(self._data[self._offset(index, 1)])

    def __setitem__(self, index: Any, value: Any) -> None:
        if (register := self._to_store(value, self._data.dtype)).lanes > 1:
            raise ModelError(f"one element of {self._name} cannot take a vector. Use store.")
        self._data[self._offset(index, 1)] = register

    def load(self, index: Any, count: Any = None) -> Number:
        count = self._count(count)
        return self._blocks.wrap(self._data.load(self._offset(index, count), self._kernel.lanes, count))

    def store(self, index: Any, value: Any, count: Any = None) -> None:
        register, count = self._to_store(value, self._data.dtype), self._count(count)
        self._data.store(self._offset(index, count), register.k.value(register, lanes=self._kernel.lanes), count)

    def _to_store(self, value: Any, dtype: DType) -> Reg:
        if self._role == "input":
            raise ModelError(f"a kernel cannot write into its {self._name}")
        if self._role == "output":
            if self._kernel._shared and len(self._blocks.open) == 1:
                raise ModelError(_OUTSIDE_ITEMS)
            self._kernel._written = True
        return self._blocks.register(value, dtype)

    def _count(self, count: Any) -> int | Reg:
        lanes = self._kernel.lanes
        if count is None or (isinstance(count, int) and count > 0):
            return min(count or lanes, lanes)
        register = minimum(self._blocks.scalar(count, "a count"), lanes)
        register.k.require(register >= 0, f"a count for {self._name} is negative")
        return register

    def _offset(self, index: Any, count: int | Reg) -> Reg:
        """`count` elements along the last axis must lie inside."""
        k, index = self._kernel._k, index if isinstance(index, tuple) else (index,)
        if len(index) != len(self.shape) or not (index or (isinstance(count, int) and count == 1)):
            raise ModelError(f"{self._name} has {len(self.shape)} axes, and needs an index for each. Or use .flat.")
        offset = k.value(0)
        for axis, (i, size) in enumerate(zip(index, map(k.value, self.shape)), 1):
            at, reach = self._blocks.scalar(i, "an index"), count if axis == len(index) else 1
            if self._kernel._checked:
                inside = (at.bitcast(U64) <= size.bitcast(U64)) & (size - at >= reach)
                k.require(inside, f"an index into {self._name} is out of bounds")
            offset = offset * size + at
        return offset
