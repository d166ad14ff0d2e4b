"""The record of a trace. Playing it on inputs of other shapes, or on constants, makes the graph for those."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import Array, dtype_of
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.common.provenance import Provenance
from graphkiln.frontends.jit.operands import Like, Rule, Weak, changed_meaning, tensor
from graphkiln.graph import Node, Value, label_new_nodes
from graphkiln.symbolic import Dim, Expr, Symbol

Sizes = Mapping[Symbol, Dim]


@dataclass(eq=False)
class Scope:
    """The steps of a graph or of a region, and the slots from further out that they read."""

    steps: list[Step] = field(default_factory=list)
    captured: dict[Slot, None] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Slot:
    """A place for a value on a tape. `value` is what it held while tracing."""

    tape: Tape
    scope: Scope
    value: Value
    weak: bool = False


class Handle:
    """What user code holds in place of a slot. A write in place gives it another."""

    __slots__ = ()

    @property
    def _slot(self) -> Slot:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Step:
    label: str
    operator: str
    rule: Rule
    arguments: dict[str, Any]
    results: tuple[Slot, ...]


@dataclass(frozen=True, eq=False)
class Recording:
    """Steps as a function. A rule that is given one receives a function of values."""

    inputs: Sequence[Slot]
    steps: Sequence[Step]
    outputs: Sequence[Slot]

    def play(self, sizes: Sizes, provenance: Provenance, *inputs: Value) -> list[Value]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for step in self.steps:
            mark = provenance.mark()
            results = _run(step.label, step.rule, step.arguments, values.__getitem__, sizes, provenance)
            label_new_nodes(_each(results), step.label, nested=True)
            operands = [values[x] for x in slots_in(step)]
            provenance.add(step.label, step.operator, operands, {step.label: _each(results)}, mark)
            values.update(zip(step.results, _each(results), strict=True))
        return [values[slot] for slot in self.outputs]


class Tape:
    def __init__(self, labels: bool = True) -> None:
        """Without `labels`, new nodes are left for a front end to name."""
        self.scopes, self._labels = [Scope()], labels
        self._count = 0
        self._copies: dict[int, ops.Constant] = {}
        # The NumPy arrays that constants were copied from, for as long as something else holds them.
        self.sources = weakref.WeakValueDictionary[int, Array]()
        # Whether the trace has come to an update in place, and so depends on how its arguments lie in memory.
        self.has_updates = False

    def slot(self, value: Value, weak: bool = False) -> Slot:
        return Slot(self, self.scopes[-1], value, weak)

    def read(self, handle: Handle | Slot) -> Slot:
        slot = handle if isinstance(handle, Slot) else handle._slot
        if slot.tape is not self:
            raise ModelError("a value belongs to another graph, or to an earlier trace. Pass it in as an input.")
        if slot.scope not in self.scopes:
            raise ModelError("a value made inside a cond or while_loop is used outside it. Return it from there.")
        for scope in self.scopes[self.scopes.index(slot.scope) + 1 :]:
            scope.captured[slot] = None
        return slot

    @contextmanager
    def region(self) -> Iterator[Scope]:
        self.scopes.append(Scope())
        try:
            yield self.scopes[-1]
        finally:
            self.scopes.pop()

    def record(self, name: str, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], weak: bool = False) -> Any:
        """Apply a rule now, so that its errors point at the user's line. Gives a slot, or a list or tuple of them."""
        label = f"{name}_{self._count}"
        with _within(label):
            arguments = {
                key: map_leaves(partial(self._freeze, key, is_operand(rule, key)), item)
                for key, item in _bind(name, rule, args, kwargs).items()
            }
        values = _run(label, rule, arguments, lambda slot: slot.value, {}, Provenance())
        if self._labels:
            label_new_nodes(_each(values), label)
        results = map_leaves(lambda x: self.slot(x, weak), values)
        self.scopes[-1].steps.append(Step(label, name, rule, arguments, tuple(_each(results))))
        self._count += 1
        return results

    def _freeze(self, parameter: str, is_operand: bool, x: Any) -> Any:
        if isinstance(x, Handle | Slot):
            if not is_operand:
                raise UnsupportedError(
                    f"{parameter}= must be known while tracing. Give a Python value, not a traced one."
                )
            return self.read(x)
        if isinstance(x, np.ndarray | np.generic):
            return self._copy(x) if is_operand else x.tolist()
        return x

    def _copy(self, x: Array | np.generic) -> ops.Constant:
        """A weight that a loop uses many times is stored once, unless it has changed meanwhile."""
        if problem := changed_meaning(type(x)):
            raise UnsupportedError(problem)
        if isinstance(owner := x.base if isinstance(x.base, np.ndarray) else x, np.ndarray):
            self.sources[id(owner)] = owner
        array = np.array(x, dtype_of(x.dtype).numpy, order="C")
        old, bits = self._copies.get(id(x)), f"u{array.itemsize}"
        if not (old and old.array.dtype == array.dtype and np.array_equal(old.array.view(bits), array.view(bits))):
            self._copies[id(x)] = ops.Constant(array)
        return self._copies[id(x)]


@cache
def _parameters(rule: Rule) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(rule).parameters


def is_operand(rule: Rule, parameter: str) -> bool:
    return _parameters(rule)[parameter].annotation in (Value, Like)


def _bind(name: str, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = _parameters(rule)
    positional = [key for key, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
    if len(args) > len(positional):
        raise UnsupportedError(f"{name} supports only these positional arguments: {', '.join(positional)}")
    refuse_keywords(name, {key: item for key, item in kwargs.items() if key not in parameters})
    return dict(zip(positional, args)) | {key: item for key, item in kwargs.items() if key in parameters}


def refuse_keywords(name: str, kwargs: Mapping[str, Any]) -> None:
    for key, item in kwargs.items():
        if item is not None:
            advice = " Use np.where." if key == "where" else ""
            raise UnsupportedError(f"{name} does not support {key}= on traced values.{advice}")


def _run(
    label: str,
    rule: Rule,
    arguments: dict[str, Any],
    value_of: Callable[[Slot], Value],
    sizes: Sizes,
    provenance: Provenance,
) -> Any:
    def thaw(x: Any) -> Any:
        if isinstance(x, Slot):
            return Weak(value_of(x)) if x.weak else value_of(x)
        if isinstance(x, ops.Constant):
            return Node(x).outputs[0]
        if isinstance(x, Recording):
            return partial(x.play, sizes, provenance)
        return sym.substitute(x, sizes) if isinstance(x, Expr) else x

    with _within(label):
        given = map_leaves(thaw, list(arguments.values()))
        parameters = _parameters(rule)
        return rule(**{k: tensor(x) if parameters[k].annotation is Value else x for k, x in zip(arguments, given)})


@contextmanager
def _within(label: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        error.args = (f"node {label!r}: {error}",)
        raise
    except (TypeError, ValueError, OverflowError) as error:  # how Python and NumPy refuse a bad argument
        raise ModelError(f"node {label!r}: {error}") from error


def map_leaves(function: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map_leaves(function, item) for item in x)
    if isinstance(x, slice):
        return slice(*map(function, (x.start, x.stop, x.step)))
    return function(x)


def leaves_of(x: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, x)
    return found


def slots_in(step: Step) -> list[Slot]:
    """Those that it reads, in the order of its rule's parameters."""
    given = [step.arguments[name] for name in _parameters(step.rule) if name in step.arguments]
    return [x for x in leaves_of(given) if isinstance(x, Slot)]


def _each(results: Any) -> Sequence[Any]:
    return results if isinstance(results, list | tuple) else [results]
