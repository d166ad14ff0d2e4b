"""Piecewise linear functions of one integer, with exact arithmetic.

A polyline is its corners (t, value) in order of t, the two ends of its domain included. It is linear between them, with
whole slopes, and no corner lies in line with its neighbours. So equal functions have equal polylines.
"""

import operator
from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import TypeAlias

Polyline: TypeAlias = tuple[tuple[int, int], ...]

# Stands for an end that is not bounded. Sizes and indices have 64 bits.
FAR = 1 << 128


def line(slope: int, offset: int, low: float, high: float) -> Polyline:
    ends = {int(min(max(end, -FAR), FAR)) for end in (low, high)}
    return tuple((t, slope * t + offset) for t in sorted(ends))


def pieces(f: Polyline) -> list[tuple[int, int]]:
    """The slope and the offset of each line, from left to right."""
    slopes = [(v - u) // (t - s) for (s, u), (t, v) in pairwise(f)] or [0]
    return [(slope, value - slope * t) for slope, (t, value) in zip(slopes, f)]


def add(f: Polyline, g: Polyline) -> Polyline:
    return _pointwise(operator.add, f, g)


def multiply(f: Polyline, g: Polyline) -> Polyline | None:
    """None if the product is curved, as it is wherever both slope for more than one step."""
    for s, t in pairwise(_corners(f, g)):
        if t - s > 1 and _at(f, s) != _at(f, t) and _at(g, s) != _at(g, t):
            return None
    return _pointwise(operator.mul, f, g)


def extreme(pick: Callable[[int, int], int], f: Polyline, g: Polyline) -> Polyline:
    """The `min` or the `max`. Where they cross between two integers, both become corners."""
    crossings: list[int] = []
    for (s, u), (t, v) in pairwise(_pointwise(operator.sub, f, g)):
        if u * v < 0:
            before = s + u * (t - s) // (u - v)
            crossings += before, before + 1
    return _pointwise(pick, f, g, crossings)


def _corners(f: Polyline, g: Polyline, more: Iterable[int] = ()) -> list[int]:
    return sorted({*(t for t, _ in f + g), *more})


def _at(f: Polyline, t: int) -> int:
    end, value = f[number := bisect_left(f, (t,))]
    start, first = f[number - 1]
    return value if t == end else first + (value - first) // (end - start) * (t - start)


def _pointwise(function: Callable[[int, int], int], f: Polyline, g: Polyline, more: Iterable[int] = ()) -> Polyline:
    points: list[tuple[int, int]] = []
    for t in _corners(f, g, more):
        value = function(_at(f, t), _at(g, t))
        if len(points) > 1:
            (r, u), (s, v) = points[-2:]
            if (v - u) * (t - s) == (value - v) * (s - r):
                points.pop()
        points.append((t, value))
    return tuple(points)
