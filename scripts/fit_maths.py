"""Fit the polynomials of graphkiln.kernel.maths. Needs mpmath, and takes a few seconds.

python scripts/fit_maths.py > src/graphkiln/kernel/maths/coefficients.py
"""

import textwrap
from collections.abc import Callable
from itertools import groupby
from typing import Any

import mpmath as mp  # type: ignore[import-untyped]
import numpy as np

Curve = Callable[[Any], Any]
Fit = tuple[list[Any], Any]

POINTS = 500
mp.mp.dps = 60


def remez(f: Curve, weight: Curve, low: Any, high: Any, terms: int) -> Fit:
    """The coefficients, lowest first, that minimise the largest weight * |p - f| on a grid, and that error."""
    grid = [low + (high - low) * (1 - mp.cospi(mp.mpf(2 * i + 1) / (2 * POINTS))) / 2 for i in range(POINTS)]
    samples = [(x, f(x), weight(x)) for x in grid]
    nodes = [i * (POINTS - 1) // terms for i in range(terms + 1)]
    for _ in range(50):
        chosen = [samples[i] for i in nodes]
        rows = [[*(x**j for j in range(terms)), (-1) ** i / w] for i, (x, _, w) in enumerate(chosen)]
        *coefficients, level = mp.lu_solve(rows, [y for _, y, _ in chosen])
        errors = [w * (mp.polyval(coefficients[::-1], x) - y) for x, y, w in samples]
        if (worst := max(map(abs, errors))) < 1.001 * abs(level):
            return coefficients, worst
        runs = groupby(enumerate(errors), lambda point: point[1] > 0)
        nodes = [max(run, key=lambda point: abs(point[1]))[0] for _, run in runs]
        while len(nodes) > terms + 1:
            nodes.pop(0 if abs(errors[nodes[0]]) < abs(errors[nodes[-1]]) else -1)
    raise ArithmeticError("the exchange did not converge")


def exp(terms: int) -> Fit:
    """(exp(r) - 1) / r for |r| <= ln(2) / 2."""
    return remez(lambda r: mp.expm1(r) / r, lambda r: abs(r) / mp.exp(r), -mp.ln2 / 2, mp.ln2 / 2, terms)


def exp_tail(terms: int) -> Fit:
    """(exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2."""
    return remez(lambda r: (mp.expm1(r) - r) / r**2, abs, -mp.ln2 / 2, mp.ln2 / 2, terms)


def coth(terms: int) -> Fit:
    """(r * coth(r / 2) - 2) / z for z = r**2 and |r| <= ln(2) / 2."""
    return remez(lambda z: (z**0.5 * mp.coth(z**0.5 / 2) - 2) / z, lambda z: z / 2, 0, mp.ln2**2 / 4, terms)


def atanh(terms: int) -> Fit:
    """(2 * atanh(s) - 2 * s) / s**3 for z = s**2 and |s| <= 3 - sqrt(8)."""
    return remez(lambda z: 2 * (mp.atanh(z**0.5) / z**0.5 - 1) / z, lambda z: z / 2, 0, mp.mpf(0.0295), terms)


def atanh_tail(terms: int) -> Fit:
    """(2 * atanh(s) - 2 * s - 2 * s**3 / 3) / s**5 for z = s**2 and |s| <= 3 - sqrt(8)."""
    return remez(
        lambda z: 2 * (mp.atanh(z**0.5) / z**0.5 - 1 - z / 3) / z**2, lambda z: z**2 / 2, 0, mp.mpf(0.0295), terms
    )


def sin(terms: int) -> Fit:
    """(sin(r) - r) / r**3 for z = r**2 and |r| <= 0.79."""
    return remez(lambda z: (mp.sinc(z**0.5) - 1) / z, lambda z: z, 0, mp.mpf(0.79) ** 2, terms)


def cos(terms: int) -> Fit:
    """(cos(r) - 1) / z for z = r**2 and |r| <= 0.79."""
    return remez(lambda z: (mp.cos(z**0.5) - 1) / z, lambda z: z, 0, mp.mpf(0.79) ** 2, terms)


def atan(terms: int) -> Fit:
    """(atan(r) - r) / r**3 for z = r**2 and |r| <= 1 / 2."""
    return remez(lambda z: (mp.atan(z**0.5) / z**0.5 - 1) / z, lambda z: z, 0, mp.mpf(0.25), terms)


def erf_near_zero(terms: int) -> Fit:
    """erf(a) / a - 1 for z = a**2 <= 1."""
    return remez(lambda z: mp.erf(z**0.5) / z**0.5 - 1, lambda z: 1, 0, mp.mpf(1), terms)


def scaled_erfc(terms: int) -> Fit:
    """(1 + 2 * a) * exp(a**2) * erfc(a) for t = (a - 4) / (a + 4) and 0 <= a <= 28.3."""

    def f(t: Any) -> Any:
        a = 4 * (1 + t) / (1 - t)
        return (1 + 2 * a) * mp.exp(a**2) * mp.erfc(a)

    return remez(f, lambda t: 1, -1, mp.mpf(0.753), terms)


def erfc_root(terms: int) -> Fit:
    """(1 - erfc(a) ** (1 / 8)) / a for 0 <= a <= 4."""
    return remez(
        lambda a: (1 - mp.erfc(a) ** 0.125) / a, lambda a: 8 * a * mp.erfc(a) ** 0.875 / mp.erf(a), 0, mp.mpf(4), terms
    )


def normal_tail_root(terms: int) -> Fit:
    """Phi(-a) ** (1 / 8) for 0 <= a <= 6."""
    # The weight gives gelu's error over max(1, a), with a floor that keeps it relatively accurate near zero.
    return remez(
        lambda a: mp.ncdf(-a) ** 0.125, lambda a: 8 * min(max(a, 0.25), 1) * mp.ncdf(-a) ** 0.875, 0, mp.mpf(6), terms
    )


# The number of terms of each polynomial, by the width of the type that evaluates it.
TERMS: dict[Callable[[int], Fit], dict[int, int]] = {
    exp: {32: 5},
    exp_tail: {64: 11},
    coth: {32: 2, 64: 5},
    atanh: {32: 3, 64: 7},
    atanh_tail: {64: 8},
    sin: {32: 3, 64: 6},
    cos: {32: 4, 64: 7},
    atan: {32: 5, 64: 12},
    erf_near_zero: {64: 12},
    scaled_erfc: {64: 23},
    erfc_root: {32: 8},
    normal_tail_root: {32: 8},
}


def main() -> None:
    print('"""Minimax polynomials, lowest power first. Written by scripts/fit_maths.py: do not edit."""\n')
    print("from graphkiln.base.dtypes import F32, F64\n\n# fmt: off")
    for fit, sizes in TERMS.items():
        print(f"\n# {fit.__doc__}\n{fit.__name__.upper()} = {{")
        for bits, terms in sizes.items():
            coefficients, error = fit(terms)
            text = " ".join(f"{np.dtype(f'float{bits}').type(float(c))!s}," for c in coefficients)
            print(f"    F{bits}: (  # weighted error {float(error):.1e}")
            print(textwrap.indent(textwrap.fill(text, 112, break_on_hyphens=False), " " * 8), "    ),", sep="\n")
        print("}")


if __name__ == "__main__":
    main()
