"""The inputs of an exported program: their sizes, within the ranges that it was exported for."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64
from graphkiln.base.errors import OptionError, UnsupportedError, within
from graphkiln.frontends.signature import Declared, Signature, bind_inputs
from graphkiln.frontends.torch.symbols import bounds_in, conform, expression_of, is_symbol, to_dim
from graphkiln.frontends.torch.tensors import check_tensor, element_type
from graphkiln.graph import Parameter, Value, label_new_nodes
from graphkiln.ops.regions import demand
from graphkiln.symbolic import Dim

# Stands for no upper bound, which `dims=` cannot say.
_ENDLESS = 1 << 40
# An input's name, and one of its axes.
Place = tuple[str, int]


def bind_program(
    program: ExportedProgram, examples: Mapping[str, Any], signature: Signature, scope: ops.Scope
) -> tuple[tuple[Value, ...], list[Any]]:
    """The model's parameters, and the value of each of the program's inputs. Export has fixed those that are plain."""
    tensors = {name: x for name, x in examples.items() if isinstance(x, torch.Tensor)}
    sizes = {(name, axis): expression_of(n) for name, x in tensors.items() for axis, n in enumerate(x.shape)}
    ranges = {e: _range(program, e) for e in sizes.values() if not isinstance(e, int)}
    labels = _labels(tensors, sizes)

    def bind(fixed: Mapping[Place, int], dims: Mapping[str, Any]) -> dict[str, Value]:
        shapes = {place: fixed.get(place, labels.get(e, e)) for place, e in sizes.items()}
        declared = [found for name, x in examples.items() if (found := _declare(name, x, shapes))]
        return bind_inputs(declared, replace(signature, dims={**signature.dims, **dims}))

    # What the options make of each size shows which ranges are left to apply, and which derived sizes are fixed.
    draft = bind({}, {})
    roots, dims = _roots(sizes, draft), dict[str, Any]()
    fixed: dict[Place, int] = {}
    for (name, axis), e in sizes.items():
        if e in ranges:
            size, derived = draft[name].shape[axis], to_dim(e, roots)
            if isinstance(derived, int) and str(size) == labels[e] and labels[e] not in signature.dims:
                size = fixed[name, axis] = derived
            dims |= _narrowed(size, ranges[e], labels[e], dims)
    inputs = bind(fixed, dims)
    roots = _roots(sizes, inputs)

    values: list[Any] = []
    for name, example in examples.items():
        value = inputs.get(name, example)
        with within(f"input {name!r}"):
            if name in tensors:
                value = conform(name, value, [sizes[name, axis] for axis in range(value.rank)], roots, scope)
            elif name in inputs:
                value = _measure(value, _range(program, example.node.expr), name, scope)
        label_new_nodes([x for x in (value, *scope.measures) if isinstance(x, Value)], name)
        values.append(value)
    return tuple(x for x in inputs.values() if isinstance(x.op, Parameter)), values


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


def _narrowed(size: Dim, span: tuple[float, float], label: str, dims: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """The bounds of a symbol that suit both the options and the program."""
    wanted = dims.get(str(size)) or sym.bounds(size)
    low, high = max(wanted[0], span[0]), min(wanted[1], span[1])
    if low > high:
        raise OptionError(
            f"the program was exported for {label} from {span[0]} to {span[1]}, so it cannot be "
            f"{size if isinstance(size, int) else tuple(wanted)}. Export it with a wider Dim."
        )
    return {} if (low, high) == tuple(wanted) else {str(size): (int(low), int(min(high, _ENDLESS)))}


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


def _measure(x: Value, span: tuple[float, float], name: str, scope: ops.Scope) -> Dim:
    (size,), (low, high) = scope.measure(x, signed=span[0] < 0), span
    problem = f"the program was exported for {name} from {low} to {high}"
    if isinstance(low, int):
        demand(scope, sym.at_most(low, size), problem)
    if isinstance(high, int):
        demand(scope, sym.at_most(size, high), problem)
    return size
