"""One compiled graph as a function of PyTorch's tensors."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from graphkiln.compiler import compile
from graphkiln.frontends.torch.tensors import to_array, to_tensor
from graphkiln.frontends.torch.traced import KEY, Crossing, import_traced
from graphkiln.runtime.core.executor import Executor
from graphkiln.torch_backend.freezing import Call, freezing
from graphkiln.torch_backend.views import split_views


def compile_call(module: fx.GraphModule, threads: int, options: Mapping[str, Any], frozen: Sequence[int] = ()) -> Call:
    """The arguments at the positions `frozen` become constants."""
    head, tail = split_views(module)
    if not head.graph.output_node().all_input_nodes:
        return lambda arguments: list(module(*arguments))
    build = partial(_compile, head, threads=threads, options=options)
    run = freezing(build, frozen) if frozen else build({})
    return lambda arguments: list(tail.forward(*arguments, *run(arguments)))


def _compile(module: fx.GraphModule, frozen: Mapping[int, torch.Tensor], threads: int, options: Any) -> Call:
    with unset_fake_temporarily():  # The graph's constants are real tensors.
        traced = import_traced(module, frozen)
    model = compile(traced.graph, strided=[x.name for x in traced.inputs if x.strided], **options)
    executor, random = Executor(model, threads), traced.random
    inputs = [(x.name, x.position, _passing(x)) for x in traced.inputs]
    outputs = [(y.name, _wrapping(y)) for y in traced.outputs]

    def call(arguments: Sequence[Any]) -> list[Any]:
        feed = {name: convert(arguments[position]) for name, position, convert in inputs}
        if random:  # From PyTorch's generator, so that torch.manual_seed repeats a run.
            feed[KEY] = torch.randint(1 << 62, ()).numpy()
        results = executor.run(feed)
        return [convert(results[name]) for name, convert in outputs]

    return call


def _passing(crossing: Crossing) -> Callable[[Any], Any]:
    if (order := crossing.order) is None:
        return lambda number: number
    if crossing.complex:
        return lambda tensor: to_array(torch.view_as_real(tensor.detach().resolve_conj())).transpose(order)
    return to_array if list(order) == sorted(order) else lambda tensor: to_array(tensor).transpose(order)


def _wrapping(crossing: Crossing) -> Callable[[Any], Any]:
    if (order := crossing.order) is None:
        return lambda array: array.item()
    back = [order.index(axis) for axis in range(len(order))]
    if crossing.complex:
        return lambda array: torch.view_as_complex(to_tensor(array).permute(back))
    return to_tensor if back == sorted(back) else lambda array: to_tensor(array.transpose(back))
