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
    if isinstance(data, int):
        return data
    total: Dim = 0
    for factor, *atoms in data:
        total += factor * product(_atom_from_json(*atom).expr for atom in atoms)
    return total


def _atom_from_json(kind: Any, *parts: Any) -> Atom:
    if kind == "symbol":
        name, low, high = parts
        return Symbol(name, low, None if high is None else from_json(high))
    return Call(kind, *map(from_json, parts))
