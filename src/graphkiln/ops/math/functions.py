"""Elementwise functions by the names that most frameworks give them. A front end looks up those that it means alike."""

import operator
from collections.abc import Callable

from graphkiln.graph import Value
from graphkiln.ops.math import arithmetic, special, trigonometry
from graphkiln.ops.primitives import elementwise

_BY_MODULE = {
    operator: "abs add mul neg sub",
    elementwise: "atan cos erf exp expm1 log log1p maximum minimum rint sigmoid sin sqrt tanh",
    trigonometry: "acos acosh asin asinh atanh cosh sinh tan",
    arithmetic: "atan2 copysign fmax fmin hypot logaddexp trunc",
    special: "digamma erfc",
}
_FUNCTIONS = {name: getattr(module, name) for module, names in _BY_MODULE.items() for name in names.split()} | {
    "ceil": arithmetic.round_up,
    "erfinv": special.erf_inverse,
    "exp2": lambda x: 2**x,
    "floor": arithmetic.round_down,
    "isfinite": arithmetic.is_finite,
    "isinf": arithmetic.is_inf,
    "isnan": elementwise.is_nan,
    "lgamma": special.log_gamma,
    "log10": arithmetic.logarithm(10),
    "log2": arithmetic.logarithm(2),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / elementwise.sqrt(x),
    "square": lambda x: x * x,
}


def named(names: str) -> dict[str, Callable[..., Value]]:
    """For names divided by spaces, in any case, and with "arc" or "a" for an inverse."""
    return {name: _FUNCTIONS[name.lower().replace("arc", "a")] for name in names.split()}
