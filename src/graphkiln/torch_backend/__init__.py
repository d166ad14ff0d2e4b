"""The backend behind `torch.compile(module, backend="graphkiln")`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._functorch.partitioners import min_cut_rematerialization_partition

from graphkiln.base.errors import KilnError, OptionError, suggest
from graphkiln.frontends.torch.decompositions import decompositions
from graphkiln.frontends.torch.registry import aten_op
from graphkiln.torch_backend.calls import Settings
from graphkiln.torch_backend.freezing import worth_freezing
from graphkiln.torch_backend.graphs import compile_graph
from graphkiln.torch_backend.refusals import WHOLE_GRAPH, Fallback, fallbacks, note, reason_of, unreadable

__all__ = ["Fallback", "backend", "fallbacks"]

# The options of gk.compile that name no input or output.
_PASSED_ON = ("target", "streams", "priority", "memory_limit", "fuse", "reuse_memory", "checked", "cache")
_OPTIONS = ("fallback", "freeze", "threads", *_PASSED_ON)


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
    settings = Settings(threads, options.pop("fallback", True), options)

    def compiler(graph: fx.GraphModule, examples: Sequence[Any], freeze: bool = False) -> Callable[..., Any]:
        call = compile_graph(graph, settings, worth_freezing(graph) if freeze else ())
        call._boxed_call = True  # type: ignore[attr-defined]
        return call

    try:
        return aot_autograd(
            fw_compiler=compiler,
            inference_compiler=partial(compiler, freeze=freeze),
            decompositions=dict(_decompositions(frozenset(aten_op.names))),
            partition_fn=min_cut_rematerialization_partition,
        )(module, example_inputs)
    except (KilnError, RestartAnalysis, SkipFrame):
        raise
    except Exception as error:
        note([(WHOLE_GRAPH, f"AOTAutograd cannot trace it: {reason_of(error)}")], settings.fallback)
        return module.forward


@lru_cache(1)
def _decompositions(adapters: frozenset[str]) -> dict[Any, Callable[..., Any]]:
    """Gathering them takes as long as compiling a small graph. They change when a user registers an operator."""
    return {op: partial(_decompose, rule) for op, rule in decompositions().items()}


def _decompose(rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An operator stays whole if it is bound for PyTorch anyway, or if its rule cannot take these operands."""
    if not unreadable((args, kwargs)):
        with suppress(RuntimeError, TypeError, ValueError, LookupError, AssertionError):
            return rule(*args, **kwargs)
    return NotImplemented
