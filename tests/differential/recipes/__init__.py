"""Recipes: each adds an operator, or a pattern of them, to a Builder, or raises UndefinedError."""

import importlib
import pkgutil
from functools import partial

from differential.undefined import UndefinedError

# By the operator's or pattern's name: the function, and how often to choose it.
RECIPES = {}
# The names. Light recipes compile quickly, and their faults lie in combinations and in types, so they get most graphs.
ALL, LIGHT, HEAVY = [], [], []
_LIGHT_MODULES, _HEAVY_ANYWAY = (
    ("pointwise", "shapes", "sizes", "indexing", "reductions"),
    ("MatMul", "Gemm", "TfIdfVectorizer"),
)


def recipe(names, weight=1.0):
    def register(function):
        for name in names.split():
            RECIPES[name] = partial(function, op=name), weight
            ALL.append(name)
            (LIGHT if function.__module__.endswith(_LIGHT_MODULES) and name not in _HEAVY_ANYWAY else HEAVY).append(
                name
            )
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
