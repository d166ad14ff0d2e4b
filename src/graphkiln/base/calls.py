"""Python's own complaints about the arguments of a call, as errors that offer the nearest keyword."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from graphkiln.base.errors import OptionError, suggest

F = TypeVar("F", bound=Callable[..., Any])


class CallError(OptionError, TypeError):
    """A call has an unknown keyword, or too many or too few arguments."""


def explain_calls(target: F) -> F:
    """Decorate a public function, method or class. Nothing is inspected until a call fails."""
    if isinstance(target, type):
        target.__init__ = explain_calls(target.__init__)  # type: ignore[misc]
        return cast(F, target)

    @functools.wraps(target)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return target(*args, **kwargs)
        except TypeError as error:
            # If the function was entered, its frame follows this one, and the fault is not in the arguments.
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            problem = str(error).replace(".__init__", "")
        check_keywords(target, kwargs)
        raise CallError(problem)

    return cast(F, call)


def check_keywords(function: Callable[..., Any], given: Iterable[str], also: Iterable[str] = ()) -> None:
    """Refuse a keyword that is neither one of the function's own nor in `also`."""
    known = [*_keywords_of(function), *also]
    for name in given:
        if name not in known:
            title = function.__qualname__.removesuffix(".__init__")
            raise CallError(f"{title} has no option {name!r}. {suggest(name, known)}")


def _keywords_of(function: Callable[..., Any]) -> list[str]:
    import inspect  # here, since a program that makes no mistake should not wait for it

    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name != "self"]
