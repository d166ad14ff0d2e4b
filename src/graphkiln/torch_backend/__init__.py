"""The backend behind `torch.compile(module, backend="graphkiln")`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from graphkiln.base.errors import OptionError, suggest
from graphkiln.frontends.torch.decompositions import decompositions
from graphkiln.torch_backend.calls import compile_call

__all__ = ["backend"]

# The options of gk.compile that name no input or output.
_PASSED_ON = ("target", "streams", "priority", "memory_limit", "fuse", "reuse_memory", "checked", "cache")
_OPTIONS = ("freeze", "threads", *_PASSED_ON)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs, and its backward pass if it needs one. `mode` is Inductor's, and is ignored."""
    options = dict(options or {})
    for name in options:
        if name not in _OPTIONS:
            raise OptionError(f"the graphkiln backend has no option {name!r}. {suggest(name, _OPTIONS)}")
    freeze, threads = options.pop("freeze", False), options.pop("threads", torch.get_num_threads())

    def compiler(graph: fx.GraphModule, examples: Sequence[Any], freeze: bool = False) -> Callable[..., Any]:
        call = compile_call(graph, threads, options, _unchanging(graph) if freeze else ())
        call._boxed_call = True  # type: ignore[attr-defined]
        return call

    return aot_autograd(
        fw_compiler=compiler,
        inference_compiler=partial(compiler, freeze=freeze),
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )(module, example_inputs)


def _unchanging(graph: fx.GraphModule) -> list[int]:
    """The positions of the parameters and buffers that the graph does not write to."""
    facts, nodes = TracingContext.get().fw_metadata, graph.graph.find_nodes(op="placeholder")
    assert facts is not None
    return [n for n in facts.static_input_indices if nodes[n].users and not facts.input_info[n].mutates_data]
