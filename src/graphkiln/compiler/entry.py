"""`compile`: a model from the cache, or else from the pipeline."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from graphkiln.base.calls import check_keywords, explain_calls
from graphkiln.base.forks import no_fork
from graphkiln.compiler.cache import find_entry, kernel_store
from graphkiln.compiler.options import Options
from graphkiln.runtime.core.model import Model

P = ParamSpec("P")


def _keywords(
    gather: Callable[P, Options],
) -> Callable[[Callable[[Any, Options], Model]], Callable[Concatenate[Any, P], Model]]:
    """Let callers, `help` and type checkers see each option as a keyword of its own."""

    def decorate(function: Callable[[Any, Options], Model]) -> Callable[Concatenate[Any, P], Model]:
        @functools.wraps(function)
        def call(source: Any, **keywords: Any) -> Model:
            check_keywords(call, keywords)
            return function(source, Options(**keywords))

        own = inspect.signature(function)
        parameters = [own.parameters["source"], *inspect.signature(gather).parameters.values()]
        call.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        return explain_calls(call)  # type: ignore[return-value]

    return decorate


@_keywords(Options)
def compile(source: Any, options: Options) -> Model:
    """Compile the path of a model, an `onnx.ModelProto`, a `torch.export.ExportedProgram` or a `gk.Graph`.

    docs/options.md describes the options.
    """
    entry = find_entry(source, options)
    if entry and (model := entry.load()):
        return model
    with no_fork():
        from graphkiln.compiler.pipeline import build_model  # here, since importing it takes longer than a hit does
        from graphkiln.llvm import compiling

    with compiling(kernel_store(options)):
        model, external_files = build_model(source, options)
    if entry:
        entry.store(model, external_files)
    return model
