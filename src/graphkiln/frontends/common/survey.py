"""The survey behind `check`: a translation with stand-ins for the weights, which carries on past the nodes that fail.

Each front end's `survey.py` opens a model as a `Subject`, and hands its nodes to `Survey.attempt` one by one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from graphkiln import ops
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.common.findings import Finding, finding_of
from graphkiln.frontends.common.read_without_weights import Unread
from graphkiln.frontends.common.signature import with_advice
from graphkiln.graph import Parameter
from graphkiln.ops.control.measured_sizes import NotKnownError
from graphkiln.ops.control.regions import parameters_behind

Thunk: TypeAlias = Callable[[], Any]
# An element type that a file records: the name of what has it, what sort of thing that is, and a call that converts it.
RecordedType: TypeAlias = tuple[str, str, Thunk]


class NoStandInError(Exception):
    """A node has failed, and the file does not tell the type of its result."""


class Step(NamedTuple):
    """One node. `translate` is None if its operator is missing. `guess` makes stand-ins for its results."""

    node: object
    name: str
    operator: str
    translate: Thunk | None
    guess: Thunk


@dataclass(frozen=True)
class Subject:
    """What a front end tells the survey about a model."""

    name: str
    nodes: int
    missing_operators: Sequence[Finding]
    translate: Thunk
    # Of inputs and weights. Nothing is translated if one of them is not supported.
    given_types: Iterable[RecordedType] = ()
    # Of the nodes' results. They are all that is left to go by if the translation stops early.
    result_types: Iterable[RecordedType] = ()


@dataclass
class Survey:
    """What has been found. The `untried` nodes were looked up but not translated, for want of their inputs."""

    nodes: int = 0
    findings: list[Finding] = field(default_factory=list)
    untried: int = 0
    # Why each file of external data cannot be read.
    missing_files: dict[object, str] = field(default_factory=dict)
    # The steps that failed, with the error if the model is surely to blame. Nodes are known by identity, since the
    # body of a loop is translated more than once.
    _failures: dict[int, tuple[Step, ModelError | None]] = field(default_factory=dict)
    _reported: int = 0
    _tried: dict[int, object] = field(default_factory=dict)

    def examine(self, subject: Subject) -> None:
        self.nodes = subject.nodes
        self._note_types(subject.given_types)
        blocked = any(x.kind != "opset" for x in self.findings)
        self.findings += subject.missing_operators
        if blocked or not self._translate(subject):
            self.untried += max(self.nodes - len(self._tried), 0)
            self._note_types(subject.result_types)

    def attempt(
        self, step: Step, scope: ops.Scope, doubtful: bool | None = None, faults: type[ModelError] = UnsupportedError
    ) -> Any:
        """A node's results, or stand-ins if it raises one of the `faults`.

        A `doubtful` node has an operand that rests on a guess. By default, that is each node after the first failure.
        """
        self._tried[id(step.node)] = step.node
        error = None
        if step.translate:
            try:
                return step.translate()
            except faults as raised:
                doubtful = bool(self._failures) if doubtful is None else doubtful
                error = _sure_error(raised, scope, doubtful or bool(self.missing_files))
            self.untried += error is None and id(step.node) not in self._failures
        self._failures.setdefault(id(step.node), (step, error))
        try:
            return step.guess()
        except ModelError:
            raise NoStandInError from None

    def report_failures(self, explained: Iterable[tuple[ModelError, Finding]] = ()) -> None:
        """Note the failures so far. Those that the front end has `explained` more closely are not told twice."""
        told = set[str]()
        for fault, finding in explained:
            told.add(str(fault))
            self.findings.append(finding)
        for step, error in list(self._failures.values())[self._reported :]:
            if error and not any(map(str(error).endswith, told)):
                self.findings.append(finding_of(error, step.name, step.operator))
        self._reported = len(self._failures)

    @contextmanager
    def noting(self, name: str, where: str, faults: type[ModelError] = ModelError) -> Iterator[None]:
        """Around the reading of an input, an output or a weight: an error becomes a finding."""
        try:
            yield
        except faults as error:
            error.args = (str(error).removeprefix(f"{where} {name!r}: "),)
            if (finding := finding_of(error, str(name), where=where)) not in self.findings:
                self.findings.append(finding)

    def _note_types(self, types: Iterable[RecordedType]) -> None:
        for name, where, convert in types:
            with self.noting(name, where, UnsupportedError):
                convert()

    def _translate(self, subject: Subject) -> bool:
        """Whether it reached the end."""
        try:
            try:
                subject.translate()
            finally:
                self.report_failures()
            return True
        except NoStandInError:
            pass
        except ModelError as error:
            # An invalid node may be forgiven by the branch that it lies in, so only here is it known to be a fault.
            if not (self._failures or self.missing_files) or type(error) is UnsupportedError:
                self.findings.append(finding_of(error, subject.name, where="graph"))
        return False


def _sure_error(error: ModelError, scope: ops.Scope, doubtful: bool) -> ModelError | None:
    """The error, unless a stand-in may be its cause."""
    if not isinstance(error, NotKnownError):
        return None if doubtful and not isinstance(error, UnsupportedError) else error
    behind = [x.op for x in parameters_behind(error.values, scope)[0] if isinstance(x.op, Parameter)]
    if doubtful or any(isinstance(op, Unread) for op in behind):
        return None
    # The inputs of a region are not the user's to fix.
    return error if any(op.name.startswith("%") for op in behind) else with_advice(error, scope)
