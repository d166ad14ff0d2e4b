"""Facts about sizes that cannot be proved at compile time, and are checked when a run starts."""

from collections.abc import Mapping
from functools import lru_cache

from graphkiln.base.records import record
from graphkiln.symbolic.expr import Dim, nonnegative
from graphkiln.symbolic.indexing import evaluate


@record
class Condition:
    """Holds when every expression of some alternative is zero or more. `text` states it for people."""

    alternatives: tuple[tuple[Dim, ...], ...]
    text: str

    @property
    def proved(self) -> bool:
        return any(all(map(nonnegative, margins)) for margins in self.alternatives)

    @property
    def refuted(self) -> bool:
        return all(any(nonnegative(-1 - margin) for margin in margins) for margins in self.alternatives)


def at_most(a: Dim, b: Dim) -> Condition:
    return Condition(((b - a,),), f"{a} <= {b}")


@lru_cache(maxsize=1 << 12, typed=True)
def equal(a: Dim, b: Dim) -> Condition:
    return Condition(((a - b, b - a),), f"{a} == {b}")


def one_of(*conditions: Condition) -> Condition:
    return Condition(tuple(a for c in conditions for a in c.alternatives), " or ".join(c.text for c in conditions))


def holds(condition: Condition, sizes: Mapping[str, int]) -> bool:
    return any(all(evaluate(margin, sizes) >= 0 for margin in margins) for margins in condition.alternatives)
