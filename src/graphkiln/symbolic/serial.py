"""Expressions as JSON: an int, or a list of terms, each a factor followed by its atoms."""

from typing import Any

from graphkiln.symbolic.expr import Atom, Call, Dim, Expr, Symbol
from graphkiln.symbolic.indexing import product


def to_json(x: Dim) -> Any:
    if not isinstance(x, Expr):
        return x
    return [[factor, *map(_atom_to_json, monomial)] for monomial, factor in x.ordered()]


def _atom_to_json(atom: Atom) -> list[Any]:
    if isinstance(atom, Symbol):
        return ["symbol", atom.name, atom.low, None if atom.high is None else to_json(atom.high)]
    assert isinstance(atom, Call)
    return [atom.op, to_json(atom.a), to_json(atom.b)]


def from_json(data: Any) -> Dim:
    """Data of any other form raises ValueError."""
    if type(data) is int:
        return data
    if type(data) is not list or not data:
        raise ValueError("not a list of terms")
    total: Dim = 0
    for term in data:
        if type(term) is not list or not term or type(term[0]) is not int:
            raise ValueError("not a term")
        total += term[0] * product(_atom_from_json(atom).expr for atom in term[1:])
    return total


def _atom_from_json(data: Any) -> Atom:
    match data:
        case ["symbol", str(name), low, high] if low is None or type(low) is int:
            return Symbol(name, low, None if high is None else from_json(high))
        case ["floordiv" | "mod" | "min" | "max" as op, a, b]:
            return Call(op, from_json(a), from_json(b))
    raise ValueError("not an atom")
