"""Branches and loops over trees. Only the leaves that differ between arms or trips cross a region's border."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import UnsupportedError
from graphkiln.frontends.mindir.machine import Machine, describe
from graphkiln.frontends.mindir.trees import (
    Choice,
    Function,
    Partial,
    Path,
    Range,
    Slot,
    Stale,
    Token,
    as_choice,
    leaves,
    map_leaves,
    select,
    with_leaves,
)
from graphkiln.graph import Value
from graphkiln.ops.control.flow import join_arms, trace_arms
from graphkiln.ops.control.items import Closure, Pattern
from graphkiln.ops.control.measured_sizes import is_measured
from graphkiln.ops.control.region_values import stand_in
from graphkiln.ops.control.variables import DRAWS

Run: TypeAlias = Callable[[Machine, Partial], Any]


@dataclass(frozen=True, eq=False)
class _Hole:
    """A leaf that crosses as a tensor. One that was a host integer becomes one again."""

    is_size: bool

    @staticmethod
    def of(*items: Any) -> "_Hole":
        return _Hole(all(type(x) is int or isinstance(x, sym.Expr) for x in items))

    def receive(self, scope: ops.Scope, x: Any) -> Any:
        return scope.measure(x, signed=True)[0] if self.is_size else x


def _fill(template: Any, scope: ops.Scope, crossed: Mapping[_Hole, Any]) -> Any:
    return map_leaves(template, lambda _, x: x.receive(scope, crossed[x]) if isinstance(x, _Hole) else x)


def _send(machine: Machine, x: Any, others: Sequence[Any] = ()) -> Value:
    """A leaf as a tensor. A host number takes the type of the `others` that may stand in its place."""
    if isinstance(x, Slot):
        machine.chosen.add(x.key)
    if not isinstance(x, Slot | Stale | Value | int | float | sym.Expr):
        raise UnsupportedError(f"a value that depends on control flow must be a tensor or a number, not {describe(x)}")
    return machine.tensor(x, next((y.dtype for y in others if isinstance(y, Value)), None))


def _unused(like: Value) -> Value:
    return stand_in(Pattern(like.dtype, tuple(None if is_measured(n) else n for n in like.shape)))


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and bool(a == b))


def _outside(x: Any, outer: Mapping[Value, Value]) -> tuple[bool, Any]:
    """Whether a leaf has a meaning outside its region, and what that is."""
    if isinstance(x, Value):
        return x in outer or (ops.is_constant(x) and not is_measured(*x.shape)), outer.get(x, x)
    sizes = (x.start, x.length) if isinstance(x, Range) else (x,) if isinstance(x, sym.Expr) else ()
    return not is_measured(*sizes), Token() if isinstance(x, Token) else x


def _enter(machine: Machine, functions: Any) -> tuple[list[str], Any]:
    """The variables that some functions can reach, and one tree of the functions and those variables' values."""
    found, program = leaves(functions), machine.program
    keys = {DRAWS, *(x.key for x in found.values() if isinstance(x, Slot))}
    for body in program.functions.values():
        if body is not program.main:
            keys.update(program.keys[name] for name in body.mentions & program.keys.keys())
    reached = [key for key in machine.variables if key in keys]
    fresh = with_leaves(functions, {path: Token() for path, x in found.items() if isinstance(x, Token)})
    return reached, (fresh, tuple(machine.variables[key] for key in reached))


def _tensors(tree: Any) -> dict[Path, Value]:
    return {path: x for path, x in leaves(tree).items() if isinstance(x, Value)}


def branch(machine: Machine, choice: Choice, run: Run) -> Any:
    """What `run` gives for the option that is chosen."""
    keys, entry = _enter(machine, choice.options)
    captured, machines, results = _tensors(entry), dict[int, Machine](), dict[int, Any]()

    def arm(number: int) -> Closure:
        def body(scope: ops.Scope, *inside: Value) -> list[Value]:
            options, values = with_leaves(entry, dict(zip(captured, inside)))
            inner = machines[number] = replace(machine, scope=scope, variables=dict(zip(keys, values)))
            results[number] = run(inner, options[number]), tuple(inner.variables.values())
            return []

        return Closure(body, list(captured.values()))

    regions, operands, _ = trace_arms(machine.scope, [arm(number) for number in range(len(choice.options))])
    merger = _Merger(machines, {inner: x for region in regions for x, inner in region.inside.items()})
    machine.overwritten += [merger.outer[x] for x in machine.overwritten if x in merger.outer]
    template = merger.merge(results)
    columns = merger.columns.values()
    sent = {n: [column.get(n) or _unused(next(iter(column.values()))) for column in columns] for n in results}
    # An invalid arm must fail when it is chosen, even if no result needs the branch.
    mark = [ops.lift(0)] * (len(results) < len(regions))
    received: Sequence[Any] = []
    if columns or mark:
        received = join_arms(machine.scope, choice.index, regions, operands, {n: x + mark for n, x in sent.items()})
    if mark:
        machine.scope.measure(received[-1])
    result, values = _fill(template, machine.scope, dict(zip(merger.columns, received)))
    machine.variables = {**machine.variables, **dict(zip(keys, values))}
    return result


@dataclass(frozen=True)
class _Merger:
    """Makes one tree of those that the arms give. `columns` has what each arm sends through each of its holes."""

    machines: Mapping[int, Machine]
    outer: Mapping[Value, Value]
    columns: dict[_Hole, dict[int, Value]] = field(default_factory=dict)

    def merge(self, trees: Mapping[int, Any]) -> Any:
        items = list(trees.values())
        if all(isinstance(x, tuple) and len(x) == len(items[0]) for x in items):
            return tuple(self.merge(dict(zip(trees, parts))) for parts in zip(*items))
        if all(isinstance(x, Function) for x in items):
            return self._merge_functions({arm: as_choice(x) for arm, x in trees.items()})
        meanings = [_outside(x, self.outer) for x in items]
        if all(exists and not isinstance(x, tuple | Function) and _same(x, meanings[0][1]) for exists, x in meanings):
            return meanings[0][1]
        self.columns[hole := _Hole.of(*items)] = {arm: _send(self.machines[arm], x, items) for arm, x in trees.items()}
        return hole

    def _merge_functions(self, choices: Mapping[int, Choice]) -> Function:
        """A choice among all the functions that any arm gives. Arms share the arguments of those that they share."""
        arguments: dict[tuple[str | None, int], dict[int, Any]] = {}
        indices = {}
        for arm, choice in choices.items():
            seen, numbers = Counter[str | None](), []
            for option in choice.options:
                seen[option.function] += 1
                arguments.setdefault(key := (option.function, seen[option.function]), {})[arm] = option.arguments
                numbers.append(list(arguments).index(key))
            indices[arm] = _renumber(choice.index, numbers)
        options = tuple(Partial(function, self.merge(each)) for (function, _), each in arguments.items())
        return options[0] if len(options) == 1 else Choice(self.merge(indices), options)


def _renumber(index: Value, numbers: Sequence[int]) -> Value:
    result = ops.lift(numbers[0])
    for old, new in enumerate(numbers[1:], 1):
        result = ops.where(ops.equal(index, old), ops.lift(new), result)
    return result


class _RetraceError(Exception):
    """A loop turns out to carry more than it was thought to."""


def loop(machine: Machine, header: Partial, run: Run) -> Function:
    """Call `header` until it leads elsewhere, and give where. `run` makes one trip, and gives the next call."""
    keys, entry = _enter(machine, header)
    first = leaves(entry)
    # What the loop carries, with its first values: the leaves that trips change, and those of the call that ends it.
    changing: dict[Path, tuple[_Hole, Value]] = {}
    leaving: dict[Path, Value] = {}
    last: list[Any] = []

    def trip(scope: ops.Scope, _: Value, *inside: Value) -> list[Value]:
        count = len(changing) + len(leaving)
        now = {path: hole.receive(scope, x) for (path, (hole, _)), x in zip(changing.items(), inside)}
        now = first | now | dict(zip(captured, inside[count:]))
        (call, values), start = with_leaves(entry, now), len(machine.overwritten)
        inner = replace(machine, scope=scope, variables=dict(zip(keys, values)))
        go, again, exits = _divide(as_choice(run(inner, call)), header)
        machine.overwritten += [x for path, x in _tensors(entry).items() if now[path] in machine.overwritten[start:]]
        following = leaves((again or call, tuple(inner.variables.values())))
        if following.keys() != first.keys():
            raise UnsupportedError("a loop cannot change the length of a tuple, or build up a function")
        for path, x in following.items():
            if path not in changing and not _same(x, now[path]):
                changing[path] = _Hole.of(first[path], x), _send(machine, first[path], [x])
        outer, sent = dict(zip(inside[count:], captured.values())), dict(zip(leaving, inside[len(changing) : count]))
        holes: dict[Path, _Hole] = {}

        def leave(path: Path, x: Any) -> Any:
            exists, meaning = _outside(x, outer)
            if exists:
                return meaning
            sent[path] = _send(inner, x)
            leaving.setdefault(path, _unused(sent[path]))
            return holes.setdefault(path, _Hole.of(x))

        last[:] = exits and map_leaves(exits, leave), holes
        if len(changing) + len(leaving) > count:
            raise _RetraceError
        return [
            go,
            *(_send(inner, following[p], [x]) for p, (_, x) in changing.items()),
            *map(sent.__getitem__, leaving),
        ]

    while True:
        captured = {path: x for path, x in _tensors(entry).items() if path not in changing}
        carried = [*(x for _, x in changing.values()), *leaving.values()]
        with suppress(_RetraceError):
            finals, _ = ops.repeat(machine.scope, Closure(trip, list(captured.values())), carried, go=ops.lift(True))
            break
    template, holes = last
    if template is None:
        raise UnsupportedError("the loop never ends")
    _, values = with_leaves(entry, dict(zip(changing, finals)))
    machine.variables = {**machine.variables, **dict(zip(keys, values))}
    crossed = {holes[path]: x for path, x in zip(leaving, finals[len(changing) :]) if path in holes}
    following: Function = _fill(template, machine.scope, crossed)
    return following


def _divide(choice: Choice, header: Partial) -> tuple[Value, Partial | None, Function | None]:
    """Whether the choice is of the header, that call, and the choice among the others."""
    others = [option for option in choice.options if option.function != header.function]
    if len(others) == len(choice.options):
        return ops.lift(False), None, select(choice.index, others)
    if len(others) < len(choice.options) - 1:
        raise UnsupportedError("a loop can go round again by only one call at a time")
    number = [option.function for option in choice.options].index(header.function)
    index = ops.lift(0) if len(others) == 1 else ops.where(choice.index > number, choice.index - 1, choice.index)
    return ops.equal(choice.index, number), choice.options[number], select(index, others) if others else None
