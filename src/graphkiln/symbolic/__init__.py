"""Integer algebra for shapes and loop indices."""

from graphkiln.symbolic.conditions import Condition, at_most, equal, holds, one_of
from graphkiln.symbolic.expr import (
    Atom,
    Call,
    Dim,
    Expr,
    Shape,
    Symbol,
    bounds,
    ceildiv,
    complexity,
    is_modest,
    is_short,
    maximum,
    minimum,
    never,
    nonnegative,
    rename,
    symbol,
    symbols,
)
from graphkiln.symbolic.indexing import (
    axis,
    calls,
    evaluate,
    extent,
    flatten,
    linear,
    nominal,
    product,
    recombine,
    row_major,
    substitute,
    unflatten,
)
from graphkiln.symbolic.serial import from_json, to_json
