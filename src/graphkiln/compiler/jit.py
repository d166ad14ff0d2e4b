"""`jit`: compile a Python function of arrays for each kind of arguments that it meets."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, overload

from graphkiln.base.calls import check_keywords, explain_calls
from graphkiln.base.errors import InputError, ModelError, OptionError, suggest
from graphkiln.compiler.entry import compile
from graphkiln.frontends.jit import Graph, Traced, number_input
from graphkiln.frontends.jit.trees import Outline, flatten, rebuild
from graphkiln.runtime.executor import Executor
from graphkiln.runtime.model import Model

# The outlines of the positional arguments, and the keyword arguments as (name, outline).
_Key = tuple[tuple[Outline, ...], tuple[tuple[str, Outline], ...]]
# Options that the arguments themselves settle.
_SETTLED = ("source", "shapes", "dims", "gears", "constants")


@dataclass(frozen=True)
class _Compiled:
    model: Model
    executor: Executor
    result: Outline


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
        self._find = functools.lru_cache(cache_size)(self._compile)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        key = self._key(args, kwargs, leaves)
        if Traced in map(type, leaves):  # called from another trace, which it joins
            return self._function(*args, **kwargs)
        compiled = self._find(key)
        results = iter(compiled.executor.run(leaves).values())
        if compiled.result[0] == "array":
            return next(results)
        return rebuild(
            compiled.result, lambda _, leaf: float(next(results)) if leaf[0] == "float" else next(results), ""
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def model(self, /, *args: Any, **kwargs: Any) -> Model:
        """The Model that a call with these arguments runs. Its inputs are named after the parameters."""
        return self._find(self._key(args, kwargs, [])).model

    def cache_clear(self) -> None:
        """Forget what has been compiled, as after a change to an array that the function captures."""
        self._find.cache_clear()

    def _name(self, position: int) -> str:
        extra = position - len(self._positional)
        return self._positional[position] if extra < 0 else f"{self._rest}.{extra}"

    def _key(self, args: Sequence[Any], kwargs: dict[str, Any], leaves: list[Any]) -> _Key:
        if not kwargs and not self._static:
            return tuple([flatten(x, leaves) for x in args]), ()
        # Binding makes f(x, y=y) the same call as f(x, y).
        bound, static = self._bind(args, kwargs), self._static
        return (
            tuple([flatten(x, leaves, self._name(i).partition(".")[0] in static) for i, x in enumerate(bound.args)]),
            tuple([(name, flatten(x, leaves, name in static)) for name, x in bound.kwargs.items()]),
        )

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        try:
            return self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"the arguments do not fit {self._signature}: {error}") from None

    def _compile(self, key: _Key) -> _Compiled:
        graph = Graph()

        def declare(name: str, leaf: Outline) -> Traced:
            return number_input(graph, name) if leaf[0] == "float" else graph.input(name, *leaf[1:])

        args = [rebuild(outline, declare, self._name(position)) for position, outline in enumerate(key[0])]
        kwargs = {name: rebuild(outline, declare, name) for name, outline in key[1]}
        self._bind(args, kwargs)
        leaves: list[Any] = []
        result = flatten(self._function(*args, **kwargs), leaves)
        if not leaves:
            raise ModelError("the function returns no array. Return the results: it cannot change its arguments.")
        values = iter(leaves)
        rebuild(result, lambda name, _: graph.output(name, next(values)), "result")
        model = compile(graph, **self._options)
        return _Compiled(model, Executor(model, self._threads), result)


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
