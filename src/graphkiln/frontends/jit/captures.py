"""What a function reads besides its arguments, and whether any of it has changed since it was traced.

The search starts at the function, and goes through closures, globals, containers and attributes. It follows only the
names that some code on the way reads, so it does not wander through the whole program.
"""

import dis
import operator
import pickle
import random
import sys
from argparse import Namespace
from array import array as typed_array
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import UnsupportedError
from graphkiln.runtime.core.foreign import is_tensor, tensor_elements
from graphkiln.runtime.platform.memory import same_bytes

_LIBRARIES = {*sys.stdlib_module_names, "graphkiln", "numpy", "scipy", "ml_dtypes", "torch"}
_ATOMS = (int, float, complex, str, bytes, np.generic, np.dtype, np.ufunc, type(None))
# Code that has one of these names may read any attribute.
_REFLECTION = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
# Special methods that a computation does not call on an object that exists already.
_UNCALLED = {"__new__", "__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__hash__", "__getstate__"}
_WRAPPED: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    type([].append): ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_MISSING = object()
# Below this, copying an array's bytes costs less than a foreign call.
_SMALL_BYTES = 1 << 14


class Captures:
    """Made before the trace, so that a function which changes its own state is traced at every call."""

    def __init__(self, function: object, *static: object) -> None:
        self.arrays: list[Array] = []
        self._own = _package(getattr(getattr(function, "func", function), "__module__", None))
        self._bindings: list[tuple[Callable[[], object], object]] = []
        self._tests: list[Callable[[], bool]] = []
        self._generators: list[Callable[[], object]] = [random.getstate, np.random.get_state]
        self._names, self._seen, self._waiting = {"__wrapped__"}, dict[int, object](), [function, *static]
        self._classes: set[type] = set()
        self._holders: list[tuple[object, set[str]]] = []
        while self._waiting:
            while self._waiting:
                self._visit(self._waiting.pop())
            for holder, done in self._holders:
                self._watch_attributes(holder, done)
        self._random = self._random_state()

    def finish(self, met: Iterable[Array]) -> None:
        """After the trace. The arrays that it `met` count too, in case the search has missed some."""
        for array in met:
            if not any(np.may_share_memory(array, known) and array.size <= known.size for known in self.arrays):
                self._watch_array(array)
        if self._random != self._random_state():  # The function draws random numbers, and must draw others next time.
            self._tests.append(lambda: False)
        self._seen.clear()
        self._holders.clear()

    def changed(self) -> bool:
        for get, old in self._bindings:
            if (new := get()) is not old and not _same(new, old):
                return True
        return not all(map(operator.call, self._tests))

    def _is_library(self, module: object) -> bool:
        """A library's globals are its own business, unless the function is a part of it."""
        return (package := _package(module)) in _LIBRARIES or (package != self._own and _is_installed(package))

    def _random_state(self) -> bytes:
        return pickle.dumps([get() for get in self._generators])

    def _bind(self, get: Callable[[], object]) -> None:
        if not (isinstance(value := get(), ModuleType) and self._is_library(value.__name__)):
            self._bindings.append((get, value))
            self._waiting.append(value)

    def _visit(self, x: Any) -> None:
        if isinstance(x, _ATOMS) or x is _MISSING or id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if isinstance(x, np.ndarray):
            self._watch_array(x)
        elif is_tensor(x):
            with suppress(TypeError, RuntimeError, UnsupportedError):  # NumPy cannot read it, so no trace can.
                self._watch_array(tensor_elements(x))
                self._watch(x.data_ptr)
        elif isinstance(x, FunctionType):
            self._watch_function(x)
        elif type(x) in _WRAPPED:
            self._waiting += [getattr(x, name) for name in _WRAPPED[type(x)]]
        elif isinstance(x, ModuleType):
            self._holders += [] if self._is_library(x.__name__) else [(x, set())]
        elif isinstance(x, type):
            self._watch_class(x, ())
        elif isinstance(x, random.Random | np.random.RandomState | np.random.Generator):
            self._generators.append(x.random if isinstance(x, random.SystemRandom) else lambda: x)
        elif isinstance(x, bytearray | memoryview | typed_array):
            self._watch(partial(bytes, x))
        else:
            if isinstance(x, dict | list | tuple | set | frozenset | deque):
                self._watch_items(x)
            self._watch_class(type(x), _UNCALLED)
            self._holders.append((x, set()))

    def _watch(self, read: Callable[[], object]) -> None:
        old = read()
        self._tests.append(lambda: read() == old)

    def _watch_array(self, array: Array) -> None:
        self.arrays.append(array)
        if array.dtype.hasobject:
            self._waiting += array.ravel().tolist()
        owner = array.base if isinstance(array.base, np.ndarray) else array
        if not owner.flags.writeable and (owner.flags.owndata or isinstance(owner.base, bytes)):
            self._tests.append(lambda: not owner.flags.writeable)
        elif array.nbytes < _SMALL_BYTES or not array.flags.forc or array.dtype.hasobject:
            self._watch(lambda: (array.shape, array.tobytes()))
        else:
            old = array.copy("K")
            self._tests.append(lambda: array.shape == old.shape and same_bytes(array, old))

    def _watch_items(self, items: Any) -> None:
        def read() -> list[Any]:
            return [*items, *items.values()] if isinstance(items, dict) else [*items]

        self._waiting += (old := read())
        if not isinstance(items, tuple | frozenset):
            self._tests.append(
                lambda: (
                    len(new := read()) == len(old) and (all(map(operator.is_, new, old)) or all(map(_same, new, old)))
                )
            )

    def _watch_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        variables, attributes = _reads(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if name in variables:
                self._bind(partial(_contents, cell))
        if self._is_library(scope.get("__name__")):
            return
        self._names |= attributes | (variables & _REFLECTION)
        self._waiting += [function.__defaults__, function.__kwdefaults__]
        self._holders.append((function, set()))
        for name in sorted(variables.difference(code.co_freevars)):
            if name in scope:
                self._bind(partial(scope.get, name, _MISSING))
        # What it imports itself.
        self._waiting += [sys.modules[name] for name in code.co_names if name in variables and name in sys.modules]

    def _watch_class(self, kind: type, skipped: Iterable[str]) -> None:
        for base in (base for base in kind.__mro__ if not self._is_library(base.__module__)):
            special = (x for name, x in vars(base).items() if name.startswith("__") and name not in skipped)
            self._waiting += [x for x in special if isinstance(x, FunctionType)]
            if base not in self._classes:
                self._classes.add(base)
                self._holders.append((base, set()))

    def _watch_attributes(self, holder: object, done: set[str]) -> None:
        """Watch those that code reads, and that are not `done` yet."""
        kind, is_instance = type(holder), not isinstance(holder, type | ModuleType | FunctionType)
        own: Mapping[str, Any] = getattr(holder, "__dict__", {})
        is_dynamic = hasattr(kind, "__getattr__") or not self._names.isdisjoint(_REFLECTION)
        is_record = isinstance(holder, SimpleNamespace | Namespace) or not self._is_library(kind.__module__)
        if is_instance and is_dynamic and is_record:
            self._waiting += [own] if own and id(own) not in self._seen else []
        for name in sorted(self._names - done):
            done.add(name)
            inherited = getattr(kind, name, _MISSING) if is_instance else _MISSING
            if isinstance(inherited, MemberDescriptorType):
                self._bind(partial(getattr, holder, name, _MISSING))
            elif name in own or (inherited is not _MISSING and not callable(inherited)):
                self._bind(partial(own.get, name, _MISSING))


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_installed(package: str) -> bool:
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and not {"site-packages", "dist-packages"}.isdisjoint(path.split("/"))


def _same(a: object, b: object) -> bool:
    """repr tells 0.0 from -0.0, and takes one NaN for another."""
    return a is b or (type(a) is type(b) and isinstance(a, _ATOMS) and repr(a) == repr(b))


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _MISSING


@lru_cache(maxsize=1 << 10)
def _reads(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The outer variables and the attributes that code reads, with the code that is nested in it.

    A name that is only added to, as in `calls += 1` or `log.append(x)`, cannot affect a result.
    """
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    updates = {_start(x) for x in instructions if x.opname == "BINARY_OP" and x.argrepr.endswith("=")} - {None}
    variables, attributes = set[str](), set[str]()
    for instruction, following in pairwise(instructions):
        is_logged = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in ("append", "extend")
        if is_logged or _start(instruction) in updates:
            continue
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "IMPORT_NAME"):
            variables.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(instruction.argval)
    if variables & _REFLECTION:
        attributes |= {x for x in code.co_consts if isinstance(x, str) and x.isidentifier()}
    for inner in (_reads(x) for x in code.co_consts if isinstance(x, CodeType)):
        variables |= inner[0]
        attributes |= inner[1]
    return frozenset(variables), frozenset(attributes)


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    at = instruction.positions
    return None if at is None or at.col_offset is None else (at.lineno, at.col_offset)
