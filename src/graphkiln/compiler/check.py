"""`check`: all that keeps a model from compiling, at once and without its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphkiln.base.calls import explain_calls
from graphkiln.compiler.options import Options
from graphkiln.compiler.sources import survey_source
from graphkiln.frontends.common.findings import Problem, gather
from graphkiln.frontends.common.signature import Signature


@dataclass(frozen=True)
class Verdict:
    """`untried` of the `nodes` were looked up but not translated, since the types of their inputs are not known."""

    supported: bool
    nodes: int
    untried: int
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.supported


@explain_calls
def check(
    source: Any,
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Verdict:
    """List what `compile` would refuse in a model, given the same options. docs/commands.md has the details."""
    options = Options(shapes=shapes, dims=dims, constants=constants)
    survey = survey_source(source, Signature(options.shapes or {}, options.dims or {}, options.constants or {}))
    problems = tuple(gather(survey.findings))
    return Verdict(not problems, survey.nodes, survey.untried, problems, tuple(survey.missing_files.values()))
