"""Calling an adapter on a node, as its signature asks, and holding its result to the type in the file."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError, UnsupportedError, last_resort, within
from graphkiln.frontends.common.adapters import Adapter, Mode
from graphkiln.frontends.common.custom import UserAdapter
from graphkiln.frontends.mindir.literals import Recorded, read_literal
from graphkiln.frontends.mindir.machine import Machine, describe
from graphkiln.frontends.mindir.reader import Node
from graphkiln.frontends.mindir.registry import Ints, Ref, Shape, Values, mindir_op
from graphkiln.frontends.mindir.trees import Token, map_leaves
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.control.measured_sizes import NotKnownError
from graphkiln.symbolic import Dim

_MODES: tuple[Mode, ...] = ("inference", "training")
_NUMBERS: dict[type, str] = {int: "an integer", float: "a number", bool: "true or false"}


@cache
def _parameters(adapter: Adapter) -> list[inspect.Parameter]:
    if isinstance(adapter, UserAdapter):
        return [p.replace(annotation=p.empty) for p in adapter.signature.parameters.values() if p.name != "draw"]
    return list(inspect.signature(adapter, eval_str=True).parameters.values())


def _all_parameters(operator: str | None) -> list[list[inspect.Parameter]]:
    tables, keys = (mindir_op.overrides, mindir_op.adapters), [(operator or "", mode) for mode in (*_MODES, None)]
    return [_parameters(table[key]) for table in tables for key in keys if key in table]


def may_draw(operator: str | None) -> bool:
    return any(p.name == "draw" for parameters in _all_parameters(operator) for p in parameters)


def may_write(operator: str | None) -> bool:
    return any(_kind(p)[0] is Ref for parameters in _all_parameters(operator) for p in parameters)


def translate(machine: Machine, node: Node, inputs: Sequence[Any], assign: Callable[[int, Value], None]) -> Any:
    """A primitive's result. `assign` is told the number and the new value of each input that it writes."""
    numbers = [number for number, x in enumerate(inputs) if not isinstance(x, Token)]
    given = [inputs[number] for number in numbers]
    mode = _mode(machine, node, given, has_monad=len(given) < len(inputs))
    if (adapter := mindir_op.find(node.operator or "", mode)) is None:
        raise UnsupportedError(f"the operator is not supported for {mode}")
    if isinstance(adapter, UserAdapter):
        return _conform(_call_registered(machine, adapter, node, given), node.recorded)
    with last_resort():
        arguments = _arguments(machine, _parameters(adapter), given)
        refs = [(number, x, x.value) for number, x in zip(numbers, arguments) if isinstance(x, Ref)]
        result = adapter(*arguments, **_keywords(machine, _parameters(adapter), node))
    for number, ref, before in refs:
        if ref.value is not before:
            assign(number, ref.value)
    return _conform(tuple(result) if isinstance(result, list) else result, node.recorded)


def _call_registered(machine: Machine, adapter: UserAdapter, node: Node, given: Sequence[Any]) -> Any:
    """MindSpore notes much on a primitive, so a user's function gets only the attributes that it asks for."""
    inputs = _read(machine, tuple(given))
    filled = [p.name for p in adapter.signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD][: len(given)]
    attributes = {}
    for name in (name for name in node.attributes if adapter.takes(name) and name not in filled):
        with within(f"attribute {name!r}"), nullcontext() if adapter.names(name) else suppress(UnsupportedError):
            x = read_literal(node.attributes[name], machine.program.storage)
            attributes[name] = ops.array_of(x) if isinstance(x, Value) else x
    result = adapter(inputs, attributes)
    if isinstance(node.recorded, Recorded | tuple) and isinstance(result, tuple) != isinstance(node.recorded, tuple):
        wanted = "one array" if isinstance(result, tuple) else "a tuple"
        raise ModelError(f"the registered function must return {wanted}")
    return result


def _mode(machine: Machine, node: Node, given: Sequence[Any], has_monad: bool) -> Mode:
    flags = [x for each in _all_parameters(node.operator) for p, x in zip(each, given) if p.name == "is_training"]
    if "is_training" in node.attributes and not flags:
        flags.append(read_literal(node.attributes["is_training"], machine.program.storage))
    training = any(x is True for x in flags) if flags else has_monad and node.operator == "BatchNorm"
    return "training" if training else "inference"


def _arguments(machine: Machine, parameters: Sequence[inspect.Parameter], given: Sequence[Any]) -> list[Any]:
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = [p for p in parameters if p.kind is p.VAR_POSITIONAL]
    if len(given) < (needed := sum(p.default is p.empty for p in named)):
        raise ModelError(f"it has {len(given)} inputs, but the operator needs {needed}")
    if len(given) > len(named) and not rest:
        raise ModelError(f"it has {len(given)} inputs, but the operator takes at most {len(named)}")
    arguments = []
    for number, (parameter, x) in enumerate(zip(named + rest * len(given), given)):
        with within(f"input {number} (`{parameter.name}`)"):
            arguments.append(_convert(machine, parameter, x))
    return arguments


def _keywords(machine: Machine, parameters: Sequence[inspect.Parameter], node: Node) -> dict[str, Any]:
    facts, storage = {"scope": machine.scope, "draw": machine.draw}, machine.program.storage
    keywords: dict[str, Any] = {}
    for p in parameters:
        if p.kind is p.KEYWORD_ONLY and p.name in facts:
            keywords[p.name] = facts[p.name]
        elif p.kind is p.KEYWORD_ONLY and p.name in node.attributes:
            with within(f"attribute {p.name!r}"):
                keywords[p.name] = _convert(machine, p, read_literal(node.attributes[p.name], storage))
        elif p.kind is p.KEYWORD_ONLY and p.default is p.empty:
            raise ModelError(f"the attribute {p.name!r} is missing")
    return keywords


def _read(machine: Machine, x: Any) -> Any:
    return map_leaves(x, lambda _, leaf: machine.present(leaf))


def _kind(parameter: inspect.Parameter) -> tuple[Any, bool]:
    """A parameter's annotation less any `| None`, and whether it had that."""
    if parameter.annotation == Operand:
        return float, False
    if get_origin(kind := parameter.annotation) not in (Union, UnionType) or NoneType not in get_args(kind):
        return kind, False
    return Union[tuple(x for x in get_args(kind) if x is not NoneType)], True  # noqa: UP007


def _convert(machine: Machine, parameter: inspect.Parameter, x: Any) -> Any:
    kind, optional = _kind(parameter)
    if x is None and optional:
        return None
    x = _read(machine, x)
    if kind in (Value, Ref):
        return machine.tensor(x) if kind is Value else Ref(machine.tensor(x))
    items = x if isinstance(x, tuple) else (x,)
    if kind == Values:
        if not items:
            raise ModelError("it needs at least one tensor")
        return tuple(map(machine.tensor, items))
    if kind in (Ints, Shape):
        sizes = tuple(n for item in items for n in _sizes(machine, item))
        if kind == Ints and sym.symbols(*sizes):
            raise NotKnownError("it must be known at compile time", [ops.sizes(sizes)])
        return sizes
    if kind == Dim:
        return _sizes(machine, ops.reshape(x, ()) if isinstance(x, Value) else x)[0]
    if kind in (int, float, bool):
        return _number(x, kind)
    classes = tuple(get_args(kind)) if get_origin(kind) in (Union, UnionType) else (get_origin(kind) or kind,)
    if kind not in (Any, parameter.empty) and not isinstance(x, (*classes, int) if float in classes else classes):
        raise ModelError(f"it cannot be {describe(x)}")
    return x


def _number(x: Any, kind: type) -> Any:
    if isinstance(x, Value | sym.Expr):
        if (array := ops.array_of(ops.reshape(ops.lift(x), ()))) is None:
            raise NotKnownError("it must be known at compile time", [ops.lift(x)])
        x = array.item()
    if kind is bool and isinstance(x, int | None):
        return bool(x)
    if kind is float and isinstance(x, int | float):
        return x
    if isinstance(x, int) or (isinstance(x, float) and x.is_integer()):
        return kind(x)
    raise ModelError(f"it needs {_NUMBERS[kind]}, not {describe(x)}")


def _sizes(machine: Machine, x: Any) -> Shape:
    if isinstance(x, Value):
        return machine.scope.measure(x, signed=True)
    if not isinstance(x, int | sym.Expr):
        raise ModelError(f"it needs integers, not {describe(x)}")
    return (int(x) if isinstance(x, bool) else x,)


def _conform(result: Any, recorded: Any) -> Any:
    """Refuse a result of another type than MindSpore's, since the operator has then been misread."""
    # Only the first of several results is held to it. The others are often work space, laid out as each engine likes.
    if isinstance(result, tuple) and isinstance(recorded, tuple) and result and recorded:
        return _conform(result[0], recorded[0]), *result[1:]
    if not isinstance(recorded, Recorded) or recorded.is_host:
        return result
    if isinstance(result, int | float | sym.Expr):
        result = ops.lift(result, recorded.dtype)
    if isinstance(result, Value):
        shape = result.shape if recorded.shape is None else recorded.shape
        if result.size == 1 and all(n == 1 for n in shape):
            result = ops.reshape(result, [1] * len(shape))
        clash = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(shape, result.shape))
        if clash or len(shape) != result.rank or result.dtype is not recorded.dtype:
            stated = ", ".join("?" if n is None else str(n) for n in shape)
            raise ModelError(f"it gives {result.type}, but the file records {recorded.dtype}[{stated}]")
    return result
