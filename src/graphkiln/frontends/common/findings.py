"""What keeps a model from compiling, gathered so that it can be told all at once."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphkiln.base.errors import KilnError, UnsupportedError

Kind: TypeAlias = Literal["opset", "operator", "type", "attribute", "other"]

# How many of the places that share a problem a message names.
_NAMED = 3
_TYPE = re.compile(r"the element type (\w+) is not supported$")
ADVICE = "graphkiln.register_op can supply them."


@dataclass(frozen=True)
class Finding:
    """One problem in one place. `where` says what has that `name`: a node, an input, an output or a weight."""

    kind: Kind
    what: str
    name: str
    where: str = "node"


@dataclass(frozen=True)
class Problem:
    """All the places of one sort that have the same problem."""

    kind: Kind
    what: str
    where: str
    count: int
    names: tuple[str, ...]

    @property
    def places(self) -> str:
        names = ", ".join([*map(repr, self.names[:_NAMED]), *["..."] * (self.count > _NAMED)])
        return f"{self.count} {self.where}{'s' * (self.count > 1)} ({names})"


def finding_of(error: KilnError, name: str, operator: str = "", where: str = "node", kind: Kind = "other") -> Finding:
    if match := _TYPE.search(str(error)):
        return Finding("type", match[1], name, where)
    return Finding(kind, f"{operator}: {error}" if operator else str(error), name, where)


def gather(findings: Iterable[Finding]) -> list[Problem]:
    """The commonest first."""
    names: dict[tuple[Kind, str, str], list[str]] = {}
    for x in findings:
        names.setdefault((x.kind, x.what, x.where), []).append(x.name)
    return sorted((Problem(*key, len(each), tuple(each)) for key, each in names.items()), key=lambda x: -x.count)


def refuse_operators(findings: Iterable[Finding]) -> None:
    """Raise one error for all these operators, if there are any."""
    if lines := [f"  {problem.what}: {problem.places}" for problem in gather(findings)]:
        advice = f"{ADVICE} `graphkiln check` also lists unsupported types and attributes."
        raise UnsupportedError("\n".join(["the model uses operators that are not supported:", *lines, advice]))
