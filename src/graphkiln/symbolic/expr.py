"""Canonical integer polynomials over symbols and floordiv, mod, min and max terms.

A result that is constant is always a plain `int`. Equal expressions are one object, so `==` compares structure
and costs nothing. `nonnegative` proves.

Divisors are never negative, and dividing by zero divides by one, so that empty tensors need no special case.
Simplifications and proofs take a symbolic divisor to be positive, as in n*m // m == n and i % m < m: where it is
zero, an expression still evaluates, but to no particular value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import pairwise
from operator import attrgetter, floordiv, mod
from typing import Any, Literal, TypeAlias

from graphkiln.base import limits
from graphkiln.base.interned import Interned
from graphkiln.base.once import once
from graphkiln.symbolic import polyline
from graphkiln.symbolic.polyline import Polyline

Monomial: TypeAlias = "tuple[Atom, ...]"
Bounds: TypeAlias = tuple[float, float]

# A minimum or maximum with more atoms than this is rewritten if it has a shorter form. Short ones stay as they were
# spelt, so that the lengths of neighbouring slices still add up to the whole.
_AS_SPELT = 6
_PROOF_DEPTH = 8
_KEY = attrgetter("key")
# The points at which a claim is tried before it is proved: how far above its lowest value (a size, an index) lies.
_SAMPLES = ((0, 0), (0, 1 << 30), (37, 0), (37, 1 << 30), (1 << 12, 0), (1 << 12, 1 << 30))
_OPERATORS: dict[str, Callable[[int, int], int]] = {"floordiv": floordiv, "mod": mod, "min": min, "max": max}


class Expr:
    """A sum of integer multiples of products of atoms."""

    __slots__ = ("__weakref__", "_bounds", "free", "terms")
    terms: dict[Monomial, int]
    free: frozenset[Symbol]
    _bounds: Bounds | None

    def __new__(cls, terms: dict[Monomial, int]) -> Expr:
        key = tuple(sorted([(factor, *map(id, monomial)) for monomial, factor in terms.items()]))
        if found := _EXPRS.get(key):
            return found
        self, free = object.__new__(cls), _NO_SYMBOLS
        for monomial in terms:
            for atom in monomial:
                free = atom.free if free <= atom.free else free | atom.free
        self.terms, self.free, self._bounds = terms, free, None
        return _EXPRS.add(key, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, _DIM) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, _DIM) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __sub__(self, other: Dim) -> Dim:
        return _subtract(self, other) if isinstance(other, _DIM) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return _subtract(other, self) if isinstance(other, _DIM) else NotImplemented

    def __floordiv__(self, other: Dim) -> Dim:
        return divide(self, other)[0]

    def __rfloordiv__(self, other: Dim) -> Dim:
        return divide(other, self)[0]

    def __mod__(self, other: Dim) -> Dim:
        return divide(self, other)[1]

    def __rmod__(self, other: Dim) -> Dim:
        return divide(other, self)[1]

    def ordered(self) -> Sequence[tuple[Monomial, int]]:
        """The terms in an order that does not depend on how the expression was built."""
        return _ordered(self) if len(self.terms) > 1 else [*self.terms.items()]

    def __repr__(self) -> str:
        return _spell(self)


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
_DIM, _NO_SYMBOLS = (int, Expr), frozenset["Symbol"]()


class Atom:
    """A factor of a monomial. `key` identifies it and orders it among the others."""

    key: str
    free: frozenset[Symbol]
    length, depth = 1, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)  # type: ignore[attr-defined]

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    @once
    def expr(self) -> Expr:
        return Expr({(self,): 1})


@dataclass(init=False, eq=False, repr=False)
class Symbol(Atom):
    """An unknown in [low, high]. A loop index has a `high` that may itself be symbolic."""

    name: str
    low: int | None
    high: Dim | None

    def __new__(cls, name: str, low: int | None = 0, high: Dim | None = None) -> Symbol:
        if found := _SYMBOLS.get(key := f"{name!r}[{low}:{_key(high)}]"):
            return found
        self = object.__new__(cls)
        self.name, self.low, self.high, self.key, self.free = name, low, high, key, frozenset([self])
        return _SYMBOLS.add(key, self)

    def __repr__(self) -> str:
        return self.name


@dataclass(init=False, eq=False, repr=False)
class Call(Atom):
    op: Literal["floordiv", "mod", "min", "max"]
    a: Dim
    b: Dim

    def __new__(cls, op: Literal["floordiv", "mod", "min", "max"], a: Dim, b: Dim) -> Call:
        if found := _CALLS.get(key := f"{op}({_key(a)},{_key(b)})"):
            return found
        self = object.__new__(cls)
        self.op, self.a, self.b, self.key, self.free = op, a, b, key, symbols(a, b)
        (in_a, under_a), (in_b, under_b) = complexity(a), complexity(b)
        self.length, self.depth = 1 + in_a + in_b, 1 + max(under_a, under_b)
        return _CALLS.add(key, self)

    def __repr__(self) -> str:
        if self.op in ("min", "max"):
            return f"{self.op}({self.a}, {self.b})"
        a, b = (str(x) if isinstance(x, int) or _atom(x) else f"({x})" for x in (self.a, self.b))
        return f"({a} {'//' if self.op == 'floordiv' else '%'} {b})"


# Their keys hold no atom, which would keep its expression alive.
_EXPRS, _SYMBOLS, _CALLS = Interned[Expr](), Interned[Symbol](), Interned[Call]()


def symbols(*dims: Dim) -> frozenset[Symbol]:
    free = _NO_SYMBOLS
    for x in dims:
        if isinstance(x, Expr):
            free = free | x.free if free else x.free
    return free


def symbol(name: str, low: int | None = 0, high: Dim | None = None) -> Expr:
    return Symbol(name, low, high).expr


@lru_cache(maxsize=1 << 12)
def complexity(x: Dim) -> tuple[int, int]:
    """How many atoms `x` has when it is written out, and how deep they nest."""
    atoms = [atom for monomial in x.terms for atom in monomial] if isinstance(x, Expr) else []
    return sum(atom.length for atom in atoms), max((atom.depth for atom in atoms), default=0)


def is_short(x: Dim) -> bool:
    """Whether one more operator, which may repeat `x` several times, is sure to keep within the limits on formulas."""
    length, depth = complexity(x)
    return 16 * length <= limits.FORMULA_LENGTH and 2 * depth <= limits.FORMULA_DEPTH


def is_modest(x: Dim) -> bool:
    """Whether to go on computing with `x` as a formula. Each step may double it, or numbers that must wrap round."""
    (length, depth), fits = complexity(x), all(n.bit_length() < 64 for n in _terms(x).values())
    return fits and 4 * length <= limits.FORMULA_LENGTH and 2 * depth <= limits.FORMULA_DEPTH


@lru_cache(maxsize=1 << 12)
def _key(x: Dim | None) -> str:
    if not isinstance(x, Expr):
        return str(x)
    return "+".join(sorted(f"{c}*" + "*".join(atom.key for atom in m) for m, c in x.terms.items()))


def _terms(x: Dim) -> dict[Monomial, int]:
    return x.terms if isinstance(x, Expr) else {(): x} if x else {}


def _atom(x: Dim) -> Atom | None:
    if isinstance(x, Expr) and len(x.terms) == 1:
        ((monomial, factor),) = x.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def _times(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=_KEY)) if a and b else a or b


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [atom.key for atom in monomial]


@lru_cache(maxsize=1 << 12)
def _ordered(x: Expr) -> Sequence[tuple[Monomial, int]]:
    return sorted(x.terms.items(), key=lambda term: (not term[0], -abs(term[1]), _rank(term[0])))


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    if not all(total.values()):
        total = {m: c for m, c in total.items() if c}
    return Expr(total) if any(total) else total.get((), 0)


# Layers repeat the same few shapes and indices, so nearly every result is one that has been worked out before.
@lru_cache(maxsize=1 << 15)
def _add(a: Expr, b: Dim) -> Dim:
    return a if b == 0 else _collect([*a.terms.items(), *_terms(b).items()])


@lru_cache(maxsize=1 << 14)
def _subtract(a: Dim, b: Dim) -> Dim:
    return a if b == 0 else _collect([*_terms(a).items(), *[(m, -c) for m, c in _terms(b).items()]])


@lru_cache(maxsize=1 << 15)
def _multiply(a: Expr, b: Dim) -> Dim:
    if isinstance(b, int):
        return a if b == 1 else Expr({m: c * b for m, c in a.terms.items()}) if b else 0
    return _collect([(_times(m, n), c * d) for m, c in a.terms.items() for n, d in b.terms.items()])


@lru_cache(maxsize=1 << 12)
def _spell(x: Expr) -> str:
    parts = []
    for monomial, factor in x.ordered():
        names = [repr(atom) for atom in monomial]
        factors = names if abs(factor) == 1 and names else [str(abs(factor)), *names]
        parts.append(("- " if factor < 0 else "+ ") + "*".join(factors))
    text = " ".join(parts)
    return text[2:] if text[0] == "+" else "-" + text[2:]


def sum_of(parts: Iterable[Dim]) -> Dim:
    """Like `sum`, which takes quadratic time."""
    return _collect(term for part in parts for term in _terms(part).items())


def rename(x: Dim, new: Callable[[Symbol], Symbol]) -> Dim:
    """`x` in other symbols, and otherwise as it is written."""

    def renamed(atom: Atom) -> Atom:
        if isinstance(atom, Symbol):
            return new(atom)
        assert isinstance(atom, Call)
        return Call(atom.op, rename(atom.a, new), rename(atom.b, new))

    if not isinstance(x, Expr):
        return x
    return _collect([(tuple(sorted(map(renamed, monomial), key=_KEY)), factor) for monomial, factor in x.ordered()])


# Ranges and proofs


def bounds(x: Dim) -> Bounds:
    """An interval that holds every value of `x`. Its ends are ints or infinite."""
    if not isinstance(x, Expr):
        return x, x
    if x._bounds is None:
        low: float = 0
        high: float = 0
        for monomial, factor in x.terms.items():
            term: Bounds = factor, factor
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in term for b in _atom_bounds(atom)]
                term = min(corners), max(corners)
            low, high = low + term[0], high + term[1]
        x._bounds = low, high
    return x._bounds


@lru_cache(maxsize=1 << 14)
def _atom_bounds(atom: Atom) -> Bounds:
    if isinstance(atom, Symbol):
        low = -math.inf if atom.low is None else atom.low
        return low, math.inf if atom.high is None else max(low, bounds(atom.high)[1])
    assert isinstance(atom, Call)
    (a, b), (c, d) = bounds(atom.a), bounds(atom.b)
    if atom.op in ("min", "max"):
        pick = min if atom.op == "min" else max
        return pick(a, c), pick(b, d)
    c, d = max(c, 1), max(d, 1)
    if atom.op == "mod":
        return 0, min(d - 1, b) if a >= 0 else d - 1
    corners = [x if math.isinf(x) else -(x < 0) if math.isinf(y) else x // y for x in (a, b) for y in (c, d)]
    return min(corners), max(corners)


def split_linear(x: Dim, atom: Atom) -> tuple[Dim, Dim]:
    """(slope, rest) with x == slope * atom + rest. Both may still hold `atom` inside other atoms, or squared."""
    slope, rest = [], []
    for monomial, factor in _terms(x).items():
        if atom in monomial:
            at = monomial.index(atom)
            slope.append((monomial[:at] + monomial[at + 1 :], factor))
        else:
            rest.append((monomial, factor))
    return _collect(slope), _collect(rest)


@lru_cache(maxsize=1 << 14)
def nonnegative(x: Dim, depth: int = _PROOF_DEPTH) -> bool:
    """Whether x >= 0 can be proved. False means "not proved"."""
    low, high = bounds(x)
    if low >= 0 or high < 0 or not isinstance(x, Expr) or not depth:
        return low >= 0
    # Most claims are false, and a search for a proof is longest when it fails.
    if any(value is not None and value < 0 for value in _samples(x)):
        return False
    if depth == _PROOF_DEPTH and any(map(_is_extreme, (a for m in x.terms for a in m))) and (found := _as_polyline(x)):
        if min(value for _, value in found[1]) >= 0:
            return True
        if isinstance(base := _atom(found[0]), Symbol) and not isinstance(base.high, Expr):
            return False
    # Put one atom at its worst case and try again, outermost atom first.
    for atom in sorted({a for m in x.terms for a in m}, key=lambda a: (-len(a.key), a.key)):
        slope, rest = split_linear(x, atom)
        rising, falling = bounds(slope)[0] >= 0, bounds(slope)[1] <= 0
        if isinstance(atom, Symbol):
            if falling and isinstance(atom.high, Expr):
                return nonnegative(slope * atom.high + rest, depth - 1)
        elif isinstance(atom, Call) and (rising or falling):
            if atom.op in ("min", "max"):
                quantifier = all if rising == (atom.op == "min") else any
                return quantifier(nonnegative(slope * side + rest, depth - 1) for side in (atom.a, atom.b))
            if atom.op == "floordiv" and isinstance(atom.b, int):
                return nonnegative(slope * (atom.a - rising * (atom.b - 1)) + (rest + 1) * atom.b - 1, depth - 1)
            if atom.op == "floordiv" and falling and nonnegative(atom.a) and nonnegative(atom.b + slope, depth - 1):
                if nonnegative(rest - atom.a, depth - 1):  # since b * (a // b) <= a
                    return True
            if atom.op == "mod" and falling:
                return nonnegative(slope * (atom.b - 1) + rest, depth - 1)
    return False


def _samples(x: Dim) -> list[int | None]:
    """The value at each sample point, or None where a range is empty or a divisor is zero."""
    totals: list[int | None] = [0] * len(_SAMPLES)
    for monomial, factor in _terms(x).items():
        term: list[int | None] = [factor] * len(_SAMPLES)
        for atom in monomial:
            term = [None if a is None or b is None else a * b for a, b in zip(term, _atom_samples(atom))]
        totals = [None if a is None or b is None else a + b for a, b in zip(totals, term)]
    return totals


@lru_cache(maxsize=1 << 14)
def _atom_samples(atom: Atom) -> list[int | None]:
    if isinstance(atom, Symbol):
        low = -(1 << 16) if atom.low is None else atom.low
        wanted = (low + point[isinstance(atom.high, Expr)] for point in _SAMPLES)
        highs = _samples(1 << 62 if atom.high is None else atom.high)
        return [None if high is None or high < low else min(value, high) for value, high in zip(wanted, highs)]
    assert isinstance(atom, Call)
    apply, divides = _OPERATORS[atom.op], not _is_extreme(atom)
    pairs = zip(_samples(atom.a), _samples(atom.b))
    return [None if a is None or b is None or (divides and b <= 0) else apply(a, b) for a, b in pairs]


@lru_cache(maxsize=1 << 12, typed=True)
def minimum(a: Dim, b: Dim) -> Dim:
    return _shortest(a if nonnegative(b - a) else b if nonnegative(a - b) else _extreme("min", a, b))


@lru_cache(maxsize=1 << 12, typed=True)
def maximum(a: Dim, b: Dim) -> Dim:
    return _shortest(b if nonnegative(b - a) else a if nonnegative(a - b) else _extreme("max", a, b))


def never(*margins: Dim) -> bool:
    """Whether it can be proved that the margins are never all zero or more at once."""
    return nonnegative(-1 - reduce(lambda a, b: Call("min", a, b).expr, margins))


def _extreme(op: Literal["min", "max"], a: Dim, b: Dim) -> Dim:
    # max(max(x, 0) - 1, 0) is max(x - 1, 0), so a chain of crops does not nest.
    if isinstance(a, Expr) and isinstance(b, int) and len(a.terms) == 2 and (shift := a.terms.get(())):
        inner, pick = _atom(a - shift), min if op == "min" else max
        if isinstance(inner, Call) and inner.op == op:
            for fixed, other in ((inner.a, inner.b), (inner.b, inner.a)):
                if isinstance(fixed, int) and pick(fixed + shift, b) == b:
                    a = other + shift
    return Call(op, *sorted((a, b), key=_key)).expr


# Piecewise linear expressions


def _is_extreme(atom: Atom) -> bool:
    return isinstance(atom, Call) and atom.op in ("min", "max")


@lru_cache(maxsize=1 << 12)
def _as_polyline(x: Expr) -> tuple[Expr, Polyline] | None:
    """(base, f) with x == f(base), if `x` is made of one base by sums, minima and maxima.

    The base may be anything, such as n, past + n or n // 2. So is the length after any chain of crops and pads.
    """
    # x is a sum of products of extremes, each times a polynomial in the other atoms.
    groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
    inner = {a: found for m in x.terms for a in m if (found := _extreme_as_polyline(a))}
    for monomial, factor in x.terms.items():
        others = tuple(atom for atom in monomial if atom not in inner)
        groups.setdefault(tuple(atom for atom in monomial if atom in inner), []).append((others, factor))
    lines = {extremes: _as_line(_collect(terms)) for extremes, terms in groups.items()}
    bases = {base for base, _ in inner.values()} | {base for base, _, _ in lines.values() if base is not None}
    if len(bases) != 1:
        return None
    domain = bounds(base := bases.pop())
    total = polyline.line(0, 0, *domain)
    for extremes, (_, slope, offset) in lines.items():
        term = polyline.line(slope, offset, *domain)
        for atom in extremes:
            if (product := polyline.multiply(term, inner[atom][1])) is None:
                return None
            term = product
        total = polyline.add(total, term)
    return base, total


def _as_line(x: Dim) -> tuple[Expr | None, int, int]:
    """(base, slope, offset) with x == slope * base + offset. All multiples of an expression get the same base."""
    if not isinstance(x, Expr):
        return None, 0, x
    terms = {m: c for m, c in x.terms.items() if m}
    slope = math.gcd(*terms.values()) * (1 if terms[max(terms, key=_rank)] > 0 else -1)
    return Expr({m: c // slope for m, c in terms.items()}), slope, x.terms.get((), 0)


@lru_cache(maxsize=1 << 12)
def _extreme_as_polyline(atom: Atom) -> tuple[Expr, Polyline] | None:
    if not isinstance(atom, Call) or not _is_extreme(atom):
        return None
    sides = [_as_polyline(side) for side in (atom.a, atom.b) if isinstance(side, Expr)]
    found = [side for side in sides if side]
    if len(found) < len(sides) or len({base for base, _ in found}) != 1:
        return None
    base = found[0][0]
    fixed = [polyline.line(0, side, *bounds(base)) for side in (atom.a, atom.b) if isinstance(side, int)]
    return base, polyline.extreme(min if atom.op == "min" else max, *(f for _, f in found), *fixed)


def _shortest(x: Dim) -> Dim:
    """`x` in a form whose length depends on how many corners it has, and not on how many steps made it."""
    if not isinstance(x, Expr) or complexity(x)[0] <= _AS_SPELT or (found := _as_polyline(x)) is None:
        return x
    base, f = found
    pieces, corners = polyline.pieces(f), [t for t, _ in f[1:-1]]
    if any(n.bit_length() > 62 for n in (*corners, *(n for piece in pieces for n in piece))):
        return x
    lines = [slope * base + offset for slope, offset in pieces]
    bends = [right - left for (left, _), (right, _) in pairwise(pieces)]
    forms = [lines[-1] + sum_of(bend * (t - _extreme("min", base, t)) for bend, t in zip(bends, corners))]
    if 0 < len(corners) <= 2:
        # A few lines are shorter as nested extremes, provided that none cuts into another.
        nested = lines[0]
        for bend, line in zip(bends, lines[1:]):
            nested = _extreme("max" if bend > 0 else "min", nested, line)
        forms += [nested] * (isinstance(nested, Expr) and _as_polyline(nested) == found)
    return min([x, *forms], key=complexity)


# Division


def ceildiv(a: Dim, b: Dim) -> Dim:
    return divide(a + b - 1, b)[0] if b != 0 else 0


@lru_cache(maxsize=1 << 14)
def divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Floor quotient and remainder, as simple as the ranges of the symbols allow."""
    if b in (0, 1):
        return a, 0
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    whole, rest = _long_division(a, b)
    if rest == 0 or (nonnegative(rest) and nonnegative(b - 1 - rest)):
        return whole, rest
    if isinstance(b, Expr):
        # A clamp to range(b) is in it only where b is positive, and there this slack is zero.
        if any(isinstance(atom, Call) for monomial in _terms(rest) for atom in monomial) and bounds(b)[0] < 1:
            slack = Call("max", 0, 1 - b).expr
            if nonnegative(rest + slack) and nonnegative(Call("max", 0, b - 1).expr - rest):
                return whole, rest
        return whole + Call("floordiv", rest, b).expr, Call("mod", rest, b).expr
    low, high = bounds(rest)
    if math.isfinite(high - low) and low // b == high // b:
        return whole + int(low // b), rest - int(low // b) * b
    # (g*x + y) // (g*h) == x // h when y is a digit below g.
    for g in sorted({math.gcd(factor, b) for m, factor in _terms(rest).items() if m} - {1}, reverse=True):
        upper, digit = _long_division(rest, g)
        if nonnegative(digit) and nonnegative(g - 1 - digit):
            quotient, remainder = divide(upper, b // g)
            return whole + quotient, remainder * g + digit
    quotient, remainder = Call("floordiv", rest, b).expr, Call("mod", rest, b).expr
    inner = _atom(rest)
    if isinstance(inner, Call) and isinstance(inner.b, int):
        if inner.op == "floordiv":
            quotient = divide(inner.a, inner.b * b)[0]
        elif inner.op == "mod" and inner.b % b == 0:
            quotient, remainder = divide(inner.a, b)
            quotient = divide(quotient, inner.b // b)[1]
    return whole + quotient, remainder


def _long_division(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """(whole, rest) with a == whole * b + rest, taking out of `a` each term that b's leading term divides."""
    if isinstance(b, int):
        terms = _terms(a).items()
        whole = _collect((m, c // b) for m, c in terms if not m or c % b == 0)
        return whole, a - whole * b
    lead = max(b.terms, key=_rank)
    whole = 0
    while True:
        for monomial in sorted(_terms(a), key=_rank, reverse=True):
            left = list(monomial)
            factor, spare = divmod(_terms(a)[monomial], b.terms[lead])
            if not spare and all(left.count(atom) >= lead.count(atom) for atom in lead):
                for atom in lead:
                    left.remove(atom)
                step = _collect([(tuple(left), factor)])
                whole, a = whole + step, a - step * b
                break
        else:
            return whole, a
