"""The higher-order operators: branches, loops and calls, whose operands include graphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from graphkiln import ops
from graphkiln.base.dtypes import BOOL
from graphkiln.frontends.torch.interpreter import Context, draws_from, interpret, is_random
from graphkiln.frontends.torch.registry import aten_op
from graphkiln.frontends.torch.scalars import as_number, as_tensor
from graphkiln.graph import Value

# Runs a graph inside a region, on some tensors and then the captured operands.
Run = Callable[..., list[Value]]


def _numbers(values: Sequence[Any], examples: Sequence[Any], scope: ops.Scope) -> list[Any]:
    """Only tensors cross the edge of a region. These are the numbers again that were numbers before it."""
    wanted = [isinstance(x, Value) and n is not None and not hasattr(n, "shape") for x, n in zip(values, examples)]
    return [as_number(x, n, scope) if number else x for x, n, number in zip(values, examples, wanted, strict=True)]


def _run(module: fx.GraphModule, arguments: Sequence[Any], context: Context) -> list[Value]:
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    results = interpret(module, _numbers(arguments, examples, context.scope), context)
    return [as_tensor(x) for x in results if x is not None]


def _closure(
    body: Callable[..., Sequence[Value]], graphs: Sequence[fx.GraphModule], operands: Sequence[Any], context: Context
) -> ops.Closure:
    """A region that takes (trip, *tensors) and calls `body(run, *tensors)`. Sizes stay known inside it."""
    key = context.new_key() if any(map(is_random, graphs)) else ops.lift(0)
    captured = [x for x in operands if isinstance(x, Value)]

    def traced(scope: ops.Scope, trip: Value, *items: Value) -> Sequence[Value]:
        own, (inner_key, *inside) = items[: -len(captured) - 1], items[-len(captured) - 1 :]
        rest = [inside.pop(0) if isinstance(x, Value) else x for x in operands]
        inner = replace(context, scope=scope, draw=draws_from(draws_from(inner_key)() + trip))
        return body(lambda module, *tensors: _run(module, [*tensors, *rest], inner), *own)

    return ops.Closure(traced, (key, *captured))


@aten_op("higher_order.cond")
def cond(
    pred: Any, yes: fx.GraphModule, no: fx.GraphModule, operands: Sequence[Any], *, context: Context, node: fx.Node
) -> list[Any]:
    def arm(module: fx.GraphModule) -> ops.Closure:
        closure = _closure(lambda run: run(module), [module], operands, context)
        return replace(closure, captured=(ops.lift(0), *closure.captured))

    results = iter(ops.choose(context.scope, ops.cast(as_tensor(pred), BOOL), [arm(no), arm(yes)]))
    examples = node.meta["val"] if isinstance(node.meta["val"], list | tuple) else [node.meta["val"]]
    return _numbers([None if x is None else next(results) for x in examples], examples, context.scope)


@aten_op("higher_order.while_loop")
def while_loop(
    test: fx.GraphModule,
    step: fx.GraphModule,
    carried: Sequence[Any],
    operands: Sequence[Any],
    *,
    context: Context,
    node: fx.Node,
) -> list[Any]:
    def body(run: Run, *state: Value) -> list[Value]:
        following = run(step, *state)
        return [*run(test, *following), *following]

    (go,) = _run(test, [*carried, *operands], context)
    closure = _closure(body, [test, step], operands, context)
    finals, _ = ops.repeat(context.scope, closure, [as_tensor(x) for x in carried], go=go)
    return _numbers(finals, node.meta["val"], context.scope)


@aten_op("higher_order.scan")
def scan(
    step: fx.GraphModule, first: Sequence[Value], xs: Sequence[Value], operands: Sequence[Any], *, context: Context
) -> list[Value]:
    closure = _closure(lambda run, *tensors: run(step, *tensors), [step], operands, context)

    def body(scope: ops.Scope, *items: Value) -> Any:
        return closure.body(scope, items[len(first)], *items[: len(first)], *items[len(first) + 1 :])

    finals, outputs = ops.scan(context.scope, replace(closure, body=body), first, [ops.iota(xs[0].shape[:1]), *xs])
    return [*finals, *outputs]


@aten_op("higher_order.map_impl")
def map_rows(step: fx.GraphModule, xs: Sequence[Value], operands: Sequence[Any], *, context: Context) -> list[Value]:
    return scan(step, [], xs, operands, context=context)


@aten_op("higher_order.invoke_subgraph")
def call(module: fx.GraphModule, identifier: str, *operands: Any, context: Context) -> list[Any]:
    return interpret(module, operands, context)
