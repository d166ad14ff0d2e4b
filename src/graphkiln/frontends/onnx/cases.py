"""Nodes whose result has a rank that the feed decides, such as an If whose arms differ in rank.

A graph has fixed ranks, so it is built for one case of each such node, and a run for which that case is wrong fails.
Most often only one case leads to a valid graph. It is found by reading the model again until it gets through.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.format.description import Case, next_cases
from graphkiln.ops.control.measured_sizes import NotKnownError

T = TypeVar("T")
# Takes the error that says what is not known, and a word that tells apart the questions of one node. Each has two
# answers, and the translation must see to it that a run fails with the case's `problem` if the other is right.
Decide: TypeAlias = Callable[[NotKnownError, str], Case]
_MOST_READINGS = 64


class _ReadAgain(Exception):
    def __init__(self, wanted: Mapping[str, int] | None) -> None:
        self.wanted = wanted


@dataclass
class Cases:
    """Those of one reading. With `backtrack`, a failure makes it start again with others."""

    wanted: Mapping[str, int] = field(default_factory=dict)
    backtrack: bool = False
    # Whether even an arm must be valid, although its failure could be put off until it runs.
    strict: bool = False
    # The node at which to give up, with its own error.
    refused: str | None = None
    _log: list[Case] = field(default_factory=list)

    @property
    def met(self) -> tuple[Case, ...]:
        return tuple(dict.fromkeys(self._log))

    def decide(self, node: str, doubt: NotKnownError, question: str) -> Case:
        if not question:  # Its subgraphs were read to no purpose, and the one that is taken will be read again.
            self._log = [case for case in self._log if not case.node.startswith(f"{node}/")]
        if (node := f"{node} ({question})" if question else node) == self.refused:
            raise doubt
        self._log.append(case := Case(node, self.wanted.get(node, 0), 2))
        return case

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Around the reading of a graph, whose own cases are to blame if it is not valid."""
        start = len(self._log)
        try:
            yield
        except ModelError as error:
            if self.backtrack and (own := self._log[start:]) and not isinstance(error, UnsupportedError):
                if self.strict or any(case.taken + 1 < case.count for case in own):
                    raise _ReadAgain(next_cases(self.met)) from None
            raise


def settle(read: Callable[[Cases], tuple[T, bool]], start: Mapping[str, int] | None) -> tuple[T, tuple[Case, ...]]:
    """The first valid reading from `start` on, or with None the only one. `read` also says if it is as declared."""
    found = _search(read, start or {}, strict=False)
    if found is None:  # For the error that the likeliest cases give.
        return read(cases := Cases(start or {}))[0], cases.met
    best = found
    while start is None and (wanted := next_cases(found[2])) and (found := _search(read, wanted, strict=True)):
        if found[1] and not best[1]:
            best = found
        elif found[1] == best[1]:
            doubtful = next(a.node for a, b in zip(best[2], found[2]) if a != b)
            read(Cases({case.node: case.taken for case in best[2]}, refused=doubtful))
    return best[0], best[2]


def _search(
    read: Callable[[Cases], tuple[T, bool]], wanted: Mapping[str, int] | None, strict: bool
) -> tuple[T, bool, tuple[Case, ...]] | None:
    for _ in range(_MOST_READINGS):
        if wanted is None:
            break
        cases = Cases(wanted, backtrack=True, strict=strict)
        try:
            return *read(cases), cases.met
        except _ReadAgain as again:
            wanted = again.wanted
        except ModelError as error:
            if not strict and (isinstance(error, UnsupportedError) or not any(case.taken for case in cases.met)):
                raise
            break
    return None
