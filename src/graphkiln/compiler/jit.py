"""`jit`: compile a Python function of arrays for each kind of arguments that it meets."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, overload

from graphkiln.base.calls import check_keywords, explain_calls
from graphkiln.base.errors import InputError, OptionError, suggest
from graphkiln.compiler.entry import compile
from graphkiln.frontends.jit import Traced
from graphkiln.frontends.jit.arguments import storage_of
from graphkiln.frontends.jit.calls import Call, Effects, trace
from graphkiln.frontends.jit.captures import Captures
from graphkiln.frontends.jit.lifting import Template, lift, template_of
from graphkiln.frontends.jit.trees import Outline, flatten
from graphkiln.runtime.core.executor import Executor
from graphkiln.runtime.core.model import Model

# The outlines of the positional arguments, and the keyword arguments as (name, outline).
_Key = tuple[tuple[Outline, ...], tuple[tuple[str, Outline], ...]]
# Options that the arguments themselves settle.
_SETTLED = ("source", "shapes", "dims", "gears", "constants")


@dataclass(frozen=True)
class _Compiled:
    """`lifted` has the numbers of the template's operands that are further inputs of the model."""

    model: Model
    executor: Executor
    effects: Effects
    captures: Captures
    template: Template
    lifted: list[int]


class Jitted:
    """A function that runs as native code. Threads may share it."""

    def __init__(
        self,
        function: Callable[..., Any],
        threads: int | None,
        static: Iterable[str],
        cache_size: int,
        options: dict[str, Any],
    ) -> None:
        if not callable(function):
            raise OptionError(f"jit takes a function, not {type(function).__name__}. Give options by keyword.")
        if not isinstance(cache_size, int) or cache_size < 1:
            raise OptionError(f"cache_size must be a whole number from 1 up, not {cache_size!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._threads, self._options = function, threads, options
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            raise OptionError(f"jit cannot tell the parameters of {function!r}. Wrap it in a lambda.") from None
        names = list(static) if isinstance(static, Iterable) and not isinstance(static, str) else [static]
        if not all(isinstance(name, str) for name in names):
            raise OptionError(f"static= takes the names of parameters, not {static!r}")
        self._static = frozenset(names)
        parameters = self._signature.parameters
        self._positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._rest = next((name for name, p in parameters.items() if p.kind is p.VAR_POSITIONAL), "args")
        for name in self._static:
            if name not in parameters:
                raise OptionError(f"static= names {name!r}, which is not a parameter. {suggest(name, parameters)}")
        # Threads that miss at once may each compile, and one result is kept: a hit never waits for a compilation.
        # A function that writes in place has a version for each way that its arguments lie in memory.
        self._versions: Any = functools.lru_cache(cache_size)(lambda key: {})
        self._cache_size = cache_size

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, key = self._take(args, kwargs)
        if Traced in map(type, call.leaves):  # called from another trace, which it joins
            return self._function(*args, **kwargs)
        compiled, feed = self._find(call, key, may_lift=True), call.leaves
        if compiled.lifted:
            feed = [*feed, *(compiled.template.operands[n] for n in compiled.lifted)]
        if (effects := compiled.effects).writes or effects.edits:
            effects.check(call, compiled.captures.arrays)
        return effects.apply(call, list(compiled.executor.run(feed).values()))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def model(self, /, *args: Any, **kwargs: Any) -> Model:
        """The Model for a call with these arguments. Its inputs are named after the parameters."""
        return self._find(*self._take(args, kwargs), may_lift=False).model

    def cache_clear(self) -> None:
        """Forget what has been compiled."""
        self._versions.cache_clear()

    def _name(self, position: int) -> str:
        extra = position - len(self._positional)
        return self._positional[position] if extra < 0 else f"{self._rest}.{extra}"

    def _take(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call, _Key]:
        leaves: list[Any] = []
        if not kwargs and not self._static:
            return Call(args, kwargs, leaves), (tuple([flatten(x, leaves) for x in args]), ())
        # Binding makes f(x, y=y) the same call as f(x, y).
        bound, static = self._bind(args, kwargs), self._static
        args, kwargs = bound.args, bound.kwargs
        return Call(args, kwargs, leaves), (
            tuple([flatten(x, leaves, self._name(i).partition(".")[0] in static) for i, x in enumerate(args)]),
            tuple([(name, flatten(x, leaves, name in static)) for name, x in kwargs.items()]),
        )

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            return self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"the arguments do not fit {self._signature}: {error}") from None

    def _find(self, call: Call, key: _Key, may_lift: bool) -> _Compiled:
        versions: dict[object, _Compiled] = self._versions(key)
        old = versions.get(None) or versions.get(storage_of(call.leaves))
        if old and (may_lift or not old.lifted) and not old.captures.changed():
            return old
        self._bind(call.args, call.kwargs)
        named = [*((self._name(position), outline) for position, outline in enumerate(key[0])), *key[1]]
        graph, effects, captures = trace(self._function, call, named)
        versions.pop(None, None)
        for surplus in list(versions)[: max(len(versions) + 1 - self._cache_size, 0)]:
            versions.pop(surplus, None)
        storage, template = storage_of(call.leaves) if graph._tape.has_updates else None, template_of(graph)
        # After a change to what the function captures, the last model may still serve.
        changed = template.differences(old.template) if old and may_lift else None
        lifted = sorted(changed.union(old.lifted)) if old and changed is not None else []
        if old and changed is not None and lifted == old.lifted:
            model, executor = old.model, old.executor
        else:
            lift(graph, lifted)
            executor = Executor(model := compile(graph, **self._options), self._threads)
        versions[storage] = compiled = _Compiled(model, executor, effects, captures, template, lifted)
        return compiled


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> Jitted: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
@explain_calls
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    threads: int | None = None,
    static: Iterable[str] = (),
    cache_size: int = 64,
    **options: Any,
) -> Jitted | Callable[[Callable[..., Any]], Jitted]:
    """Trace a function written with NumPy, and compile it once for each set of dtypes and shapes.

    Arrays and floats may change from call to call. Other arguments, and the parameters named in `static`, are fixed in
    the code, so a new value compiles again. `options` are those of `compile`. docs/python.md is the guide.
    """
    check_keywords(jit, options, [name for name in inspect.signature(compile).parameters if name not in _SETTLED])

    def decorate(function: Callable[..., Any]) -> Jitted:
        return Jitted(function, threads, static, cache_size, options)

    return decorate if function is None else decorate(function)
