"""Running a model's graphs on symbolic values. Tuples, monads and calls vanish, and tensor operators remain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import BOOL, I64
from graphkiln.base.errors import ModelError, UnsupportedError, within
from graphkiln.frontends.mindir import flow
from graphkiln.frontends.mindir.binding import translate
from graphkiln.frontends.mindir.machine import Machine, describe
from graphkiln.frontends.mindir.reader import Body, Node
from graphkiln.frontends.mindir.registry import mindir_op
from graphkiln.frontends.mindir.trees import Choice, Function, Partial, Range, Slot, Stale, Token, bind, leaves, select
from graphkiln.graph import Value, label_new_nodes
from graphkiln.ops.primitives.checks import checked

# These only report on a run. A compiled model does not.
_SILENT = ("Print", "TensorDump", "ScalarSummary", "TensorSummary", "ImageSummary", "HistogramSummary")


@dataclass(frozen=True)
class Place:
    """Where a call is made: within the calls on `stack`, and perhaps as the last act of a trip of some loops.

    Such a call is put off if it is of one of their `headers`, or leaves the `members` of the innermost. The trip then
    gives that call in place of a result.
    """

    stack: tuple[str, ...] = ()
    headers: frozenset[str] = frozenset()
    members: frozenset[str] = frozenset()
    # The node that makes the call. The branches and loops that come of it are called after that.
    caller: str = "main"


def call(machine: Machine, function: Function, place: Place) -> Any:
    label = _labeller(machine, place.caller)
    if isinstance(function, Choice):
        return label(flow.branch(machine, function, partial(call, place=place)))
    name = function.function
    if place.headers and (name in place.headers or name not in place.members):
        return function
    if name is None:
        return function.arguments[0]
    if name in place.stack:
        raise UnsupportedError(
            f"the graph {name!r} calls itself and then uses the result. General recursion is not supported: use a loop."
        )
    limits.check_depth(calls=len(place.stack))
    inner = replace(place, stack=(*place.stack, name))
    if not (members := machine.program.cycle(name, place.headers)):
        return _run(machine, function, inner)
    inner = replace(inner, headers=place.headers | {name}, members=frozenset(members))
    return call(machine, label(flow.loop(machine, function, partial(_run, place=inner))), place)


def _labeller(machine: Machine, origin: str) -> Callable[[Any], Any]:
    """A function that passes a result through, and gives this origin to the nodes that have been made since now."""
    before, measured = machine.variables, len(machine.scope.measures)

    def label(result: Any) -> Any:
        changed = () if machine.variables is before else machine.variables.values()
        label_new_nodes([*_tensors(result), *changed, *machine.scope.measures[measured:]], origin, nested=True)
        return result

    return label


def _tensors(tree: Any) -> list[Value]:
    return [x for x in leaves(tree).values() if isinstance(x, Value)]


def _run(machine: Machine, function: Partial, place: Place) -> Any:
    body = machine.program.functions[function.function or ""]
    if len(function.arguments) != len(body.inputs):
        raise ModelError(f"{body.name!r} takes {len(body.inputs)} arguments, but is given {len(function.arguments)}")
    values, start = dict(zip(body.inputs, function.arguments)), Token(machine.variables)

    def look_up(name: str) -> Any:
        x = values[name] if name in values else machine.shared(name)
        return start if isinstance(x, Token) and x.variables is None else x

    def evaluate(node: Node, place: Place) -> Any:
        label, mark, overwritten = _labeller(machine, node.origin), machine.provenance.mark(), len(machine.overwritten)
        with within(node.place):
            limits.count_node()
            inputs = [look_up(name) for name in node.inputs]
            if node.operator is None:
                result = call(machine, _partial(machine, *inputs), replace(place, caller=node.origin))
                if lost := set(machine.overwritten[overwritten:]):
                    values.update({name: Stale() for name, x in values.items() if isinstance(x, Value) and x in lost})
            elif node.operator in STRUCTURAL:
                result = _apply(STRUCTURAL[node.operator], machine, inputs)
            else:
                work = partial(translate, machine, node, inputs, partial(_assign, machine, body, values, node))
                result = machine.attempt(node, machine.scope, work) if machine.attempt else work()
        operands = machine.tensors_in(tuple(inputs))
        machine.provenance.add(node.origin, node.operator or "call", operands, {node.name: _tensors(result)}, mark)
        return label(result)

    tail, later = body.tail
    for node in body.nodes.values():
        if node.name not in later:
            values[node.name] = evaluate(node, Place(place.stack))
    return evaluate(tail, place) if tail else call(machine, Partial(None, (look_up(body.output),)), place)


def _assign(machine: Machine, body: Body, values: dict[str, Any], node: Node, number: int, value: Value) -> None:
    """Write to a node's input: a parameter, or a tensor that is changed in place under each of its names."""

    def root(name: str) -> str:
        while (maker := body.nodes.get(name)) and maker.inputs and _is_alias(maker.operator or ""):
            name = maker.inputs[0]
        return name

    name = root(node.inputs[number])
    if isinstance(target := values[name] if name in values else machine.shared(name), Slot):
        return machine.write(target.key, value)
    names = {other for other in (name, *values) if root(other) == name}
    views = [x for x in body.nodes.values() if (x.operator or "").endswith("View")]
    if any(names.intersection([x.name, *x.inputs[:1]]) for x in views):
        raise UnsupportedError("writing in place to a view, or to a tensor that has one, is not supported")
    if machine.chosen:
        raise UnsupportedError("writing in place to what may be a parameter that control flow chose is not supported")
    if name in body.inputs and isinstance(target, Value):
        machine.overwritten.append(target)
        # Another argument may be the same tensor, or only equal to it, so its value is no longer known.
        values.update(
            {other: Stale() for other in body.inputs if values[other] is target and not ops.is_constant(target)}
        )
    values.update(dict.fromkeys(names, value))


def _is_alias(operator: str) -> bool:
    return operator in ("Depend", "Load") or operator.startswith("Inplace")


def _apply(rule: Callable[..., Any], machine: Machine, inputs: Sequence[Any]) -> Any:
    if len(inputs) < rule.__code__.co_argcount - 1:
        raise ModelError(f"it has {len(inputs)} inputs, but the operator needs {rule.__code__.co_argcount - 1}")
    return rule(machine, *inputs)


def _load(machine: Machine, x: Any, token: Any, *_: Any) -> Any:
    if not isinstance(token, Token):
        raise ModelError(f"it needs a monad, not {describe(token)}")
    return machine.read(x, token.variables) if isinstance(x, Slot) else x


def _partial(machine: Machine, function: Any, *arguments: Any) -> Function:
    if not isinstance(function, Function):
        raise ModelError(f"it needs a function, not {describe(function)}")
    return bind(function, arguments)


def _pick(machine: Machine, index: Value, items: Sequence[Any]) -> Any:
    if all(isinstance(x, Function) for x in items):
        return select(index, items)
    return call(machine, select(index, [Partial(None, (x,)) for x in items]), Place())


def _switch(machine: Machine, condition: Any, if_true: Any, if_false: Any, *_: Any) -> Any:
    flag = ops.cast(ops.reshape(machine.tensor(condition), ()), BOOL)
    return _pick(machine, ops.cast(flag, I64), [if_false, if_true])


def _position(items: Any, index: Any) -> int | None:
    """An index into a tuple, if it is known."""
    if not isinstance(items, tuple) or not items:
        raise ModelError(f"it needs a tuple with something in it, not {describe(items)}")
    known = ops.scalar_of(index) if isinstance(index, Value) and index.size == 1 else index
    if isinstance(known, int) and not -len(items) <= known < len(items):
        raise ModelError(f"the index {known} is out of range for {describe(items)}")
    return known if isinstance(known, int) else None


def _size(machine: Machine, x: Any) -> sym.Dim:
    return machine.scope.measure(ops.reshape(machine.tensor(x), ()), signed=True)[0]


def _range(machine: Machine, first: Any, *rest: Any) -> Any:
    start, stop, step, *_ = (*(_size(machine, x) for x in ((first, *rest) if rest else (0, first))), 1)
    if not isinstance(step, int) or not step:
        raise UnsupportedError("the step of a range must be known at compile time, and not zero")
    length = sym.maximum(sym.ceildiv(stop - start if step > 0 else start - stop, abs(step)), 0)
    return Range(start, step, length)


def _length(machine: Machine, items: Any, *_: Any) -> sym.Dim:
    if not isinstance(items, tuple | Range):
        raise ModelError(f"it needs a tuple, not {describe(items)}")
    return items.length if isinstance(items, Range) else len(items)


def _get_item(machine: Machine, items: Any, index: Any, *_: Any) -> Any:
    if isinstance(items, Range):
        place = _size(machine, index)
        return items.start + (place + items.length if isinstance(place, int) and place < 0 else place) * items.step
    if (known := _position(items, index)) is not None:
        return items[known]
    number, count = ops.cast(ops.reshape(machine.tensor(index), ()), I64), len(items)
    number = checked(number, (number >= -count) & (number < count), f"an index is out of range for {count} choices")
    return _pick(machine, ops.where(number < 0, number + count, number), items)


def _set_item(machine: Machine, items: Any, index: Any, item: Any, *_: Any) -> Any:
    if (known := _position(items, index)) is None:
        raise UnsupportedError("the index must be known at compile time")
    return tuple(item if number == known % len(items) else x for number, x in enumerate(items))


# The operators that need no adapter, since they move values about and compute none.
STRUCTURAL: dict[str, Callable[..., Any]] = {
    "Load": _load,
    "UpdateState": lambda machine, *_: Token(machine.variables),
    "Depend": lambda machine, x, *_: x,
    "TensorMove": lambda machine, x, *_: machine.tensor(x),
    "Partial": _partial,
    "make_range": _range,
    "sequence_len": _length,
    "Switch": _switch,
    "switch_layer": lambda machine, index, functions, *_: _get_item(machine, functions, index),
    **dict.fromkeys(("MakeTuple", "make_list", "MakeList"), lambda machine, *items: items),
    **dict.fromkeys(("TupleGetItem", "RealTupleGetItem", "list_getitem", "ListGetItem"), _get_item),
    **dict.fromkeys(("tuple_setitem", "list_setitem"), _set_item),
    **dict.fromkeys(_SILENT, lambda machine, *_: None),
}


def is_supported(node: Node) -> bool:
    operator = node.operator
    return (
        operator is None
        or operator in STRUCTURAL
        or bool(mindir_op.find(operator) or mindir_op.find(operator, "training"))
    )
