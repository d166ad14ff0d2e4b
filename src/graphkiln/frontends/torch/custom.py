"""Calling a user's function with the arguments of one of PyTorch's operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from graphkiln.base.errors import ModelError
from graphkiln.frontends.common.custom import UserAdapter
from graphkiln.frontends.torch.tensors import element_type
from graphkiln.graph import Value


def call_registered(adapter: UserAdapter, node: fx.Node, convert: Callable[[Any], Any], dropped: set[str]) -> Any:
    """Arguments go in the schema's order while the function has places for them, and then by name.

    PyTorch leaves out those that have their default values. The function gets them if it has a use for them.
    """
    if not isinstance(node.target, torch._ops.OpOverload):
        return adapter(convert(node.args), {name: convert(x) for name, x in node.kwargs.items()})
    schema = node.target._schema.arguments
    given = dict(zip((x.name for x in schema), node.args)) | dict(node.kwargs)
    inputs, attributes = list[Any](), dict[str, Any]()
    for argument in (x for x in schema if x.name not in dropped):
        value = convert(given.get(argument.name, argument.default_value))
        own = adapter.signature.parameters.get(argument.name)
        by_name = argument.kwarg_only or attributes or (own is not None and own.kind is own.KEYWORD_ONLY)
        if not by_name and adapter.has_place(len(inputs)):
            inputs.append(value)
        elif adapter.takes(argument.name) or given.get(argument.name, argument.default_value) != argument.default_value:
            attributes[argument.name] = value
    results = adapter(inputs, attributes)
    _check(results, node.meta.get("val"))
    return results


def _check(given: Any, example: Any) -> None:
    """Later nodes were traced for what the operator's fake implementation gives."""
    if isinstance(example, list | tuple):
        if not isinstance(given, tuple) or len(given) != len(example):
            raise ModelError(f"the registered function must return {len(example)} arrays")
        for pair in zip(given, example):
            _check(*pair)
    elif isinstance(example, torch.Tensor):
        if not isinstance(given, Value):
            raise ModelError("the registered function must return one array")
        sizes, dtype = zip(given.shape, example.shape), element_type(example.dtype)
        clash = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
        if clash or given.rank != example.ndim or given.dtype is not dtype:
            raise ModelError(
                f"the registered function gives {given.type}, but PyTorch has {dtype}{list(example.shape)}"
            )
