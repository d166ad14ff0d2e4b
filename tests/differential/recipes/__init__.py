"""Recipes: each adds an operator, or a pattern of them, to a Builder, or raises UndefinedError."""

import importlib
import pkgutil
from functools import partial

from differential.undefined import UndefinedError

# By the operator's or pattern's name: the function, and how often to choose it.
RECIPES = {}


def recipe(names, weight=1.0):
    def register(function):
        RECIPES.update({name: (partial(function, op=name), weight) for name in names.split()})
        return function

    return register


def grow(g, count, names):
    """Apply random recipes until `count` have worked."""
    for name in g.choices(names, [RECIPES[name][1] for name in names], k=8 * count):
        try:
            with g.attempt():
                RECIPES[name][0](g)
        except UndefinedError:
            continue
        if not (count := count - 1):
            return


for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")

ALL = sorted(RECIPES)
# Those that compile quickly. Their faults lie in combinations and in types, so they need the most graphs.
_LIGHT_MODULES = ("pointwise", "shapes", "indexing", "reductions")
LIGHT = [
    name
    for name in ALL
    if RECIPES[name][0].func.__module__.endswith(_LIGHT_MODULES) and name not in ("MatMul", "Gemm", "TfIdfVectorizer")
]
HEAVY = [name for name in ALL if name not in LIGHT]
