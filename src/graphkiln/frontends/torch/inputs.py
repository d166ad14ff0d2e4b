"""The inputs of an exported program: their sizes, within the ranges that it was exported for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64
from graphkiln.base.errors import OptionError, UnsupportedError, within
from graphkiln.frontends.common.signature import Declared, Signature, bind_inputs
from graphkiln.frontends.torch.guards import demand_guards
from graphkiln.frontends.torch.symbols import bounds_in, conform, expression_of, is_symbol, to_dim
from graphkiln.frontends.torch.tensors import check_tensor, element_type
from graphkiln.graph import Parameter, Value, label_new_nodes
from graphkiln.ops.primitives.checks import demand
from graphkiln.symbolic import Dim

# An input's name, and one of its axes.
Place = tuple[str, int]


@dataclass(frozen=True)
class Bound:
    """The model's parameters, and the value of each of the program's inputs and symbols."""

    parameters: tuple[Value, ...]
    values: list[Any]
    sizes: dict[Any, Dim]


def bind_program(
    program: ExportedProgram, examples: Mapping[str, Any], signature: Signature, scope: ops.Scope
) -> Bound:
    """An input that is a plain number, a string or None has been fixed by export, and gets no parameter."""
    tensors = {name: x for name, x in examples.items() if isinstance(x, torch.Tensor)}
    sizes = {(name, axis): expression_of(n) for name, x in tensors.items() for axis, n in enumerate(x.shape)}
    labels = _labels(tensors, sizes)

    def bind(fixed: Mapping[Place, int]) -> dict[str, Value]:
        shapes = {place: fixed.get(place, labels.get(e, e)) for place, e in sizes.items()}
        return bind_inputs([found for name, x in examples.items() if (found := _declare(name, x, shapes))], signature)

    # A size that derives from one which the options fix is fixed too.
    draft = bind({})
    roots = _roots(sizes, draft)
    untouched = {label for label in labels.values() if label not in signature.dims}
    free = [
        (name, axis)
        for (name, axis), e in sizes.items()
        if labels.get(e) in untouched and str(draft[name].shape[axis]) == labels[e]
    ]
    inputs = bind({place: n for place in free if isinstance(n := to_dim(sizes[place], roots), int)})
    roots = _roots(sizes, inputs)

    values: list[Any] = []
    for name, example in examples.items():
        value = inputs.get(name, example)
        with within(f"input {name!r}"):
            if name in tensors:
                expressions = [sizes[name, axis] for axis in range(value.rank)]
                for size, e in zip(value.shape, expressions):
                    _limit(size, _range(program, e), labels.get(e, ""), scope)
                value = conform(f"input {name!r}", value, expressions, roots, scope)
            elif name in inputs:
                span = _range(program, example.node.expr)
                (value,) = scope.measure(value, signed=span[0] < 0)
                _limit(value, span, name, scope)
        label_new_nodes([x for x in (value, *scope.measures) if isinstance(x, Value)], name)
        values.append(value)
    demand_guards(program, list(examples.values()), values, roots, scope)
    label_new_nodes(scope.measures, "guards")
    return Bound(tuple(x for x in inputs.values() if isinstance(x.op, Parameter)), values, roots)


def _declare(name: str, example: Any, shapes: Mapping[Place, int | str]) -> Declared | None:
    with within(f"input {name!r}"):
        if isinstance(example, torch.Tensor):
            check_tensor(example)
            return Declared(name, element_type(example.dtype), tuple(shapes[name, n] for n in range(example.ndim)))
        if isinstance(example, torch.SymInt):
            return Declared(name, I64, ())
        if example is None or isinstance(example, int | float | str):
            return None
        raise UnsupportedError(f"an input cannot be a {type(example).__name__}")


def _labels(tensors: Mapping[str, torch.Tensor], sizes: Mapping[Place, Any]) -> dict[Any, str]:
    """The name of each size that varies: that of the user's `Dim`, which a file does not keep, or else its place."""
    labels: dict[Any, str] = {}
    for (name, axis), e in sizes.items():
        if not isinstance(e, int) and e not in labels:
            env = tensors[name].shape[axis].node.shape_env  # type: ignore[attr-defined]
            given = (env.source_name_to_debug_name.get(source.name, "") for source in env.var_to_sources.get(e, ()))
            usable = (x for x in given if x.isidentifier() and x not in labels.values())
            labels[e] = next(usable, f"{name}.{axis}")
    return labels


def _range(program: ExportedProgram, expression: Any) -> tuple[float, float]:
    span = program.range_constraints.get(expression)
    low, high = (0, math.inf) if span is None else bounds_in(span)
    # Export assumes that a size is at least 2 only to keep from specialising on it. PyTorch too runs a size of 1.
    return 1 if low == 2 else low, high


def _limit(size: Dim, span: tuple[float, float], label: str, scope: ops.Scope) -> None:
    """The range is checked, and is not the symbol's own: the arena would be laid out for its end, however far off."""
    (low, high), (least, most) = span, sym.bounds(size)
    problem = f"the program was exported for {label} from {low} to {high}"
    if least > high or most < low:
        raise OptionError(f"{problem}, which the options rule out. Export it with a wider Dim.")
    if isinstance(low, int):
        demand(scope, sym.at_most(low, size), problem)
    if isinstance(high, int):
        demand(scope, sym.at_most(size, high), problem)


def _roots(sizes: Mapping[Place, Any], inputs: Mapping[str, Value]) -> dict[Any, Dim]:
    """The value of each of PyTorch's symbols. One that is no size itself is solved from a size that derives from it."""
    found = [(e, inputs[name].shape[axis]) for (name, axis), e in sizes.items() if not isinstance(e, int)]
    roots = {e: n for e, n in reversed(found) if is_symbol(e)}
    for e, n in found:
        symbol, *others = e.free_symbols
        if not others and symbol not in roots and (line := e.as_poly(symbol)) is not None and line.degree() == 1:
            scale, offset = line.all_coeffs()
            if scale.is_Integer and offset.is_Integer and scale > 0:
                roots[symbol] = (n - int(offset)) // int(scale)
    return roots
