"""Importing the packages that only some users install."""

from importlib import import_module
from typing import Any

from graphkiln.base.errors import KilnError


class MissingExtraError(KilnError, ImportError):
    """A package of one of graphkiln's extras is not installed."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        advice = f"In graphkiln's checkout, run: pip install '.[{extra}]'"
        raise MissingExtraError(f"this needs {error.name}, which the extra {extra!r} has. {advice}") from None
