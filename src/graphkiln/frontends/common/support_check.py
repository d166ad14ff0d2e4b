"""Translating with stand-ins, for weights and for the results of nodes that fail."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import DType
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.common.findings import Survey, finding_of
from graphkiln.frontends.common.signature import with_advice
from graphkiln.graph import Node, Parameter, Type, Value
from graphkiln.ops.control.measured_sizes import NotKnownError
from graphkiln.ops.control.regions import parameters_behind

# Tensors of up to this many bytes are read. Shapes, axes and scales are far smaller.
SMALL = 4096
Thunk: TypeAlias = Callable[[], Any]


@dataclass(frozen=True, eq=False)
class Unread(Parameter):
    """A tensor of which only the type is known. It is no constant, so nothing folds it."""


def unread(name: str, dtype: DType, shape: Iterable[object]) -> Value:
    """A stand-in. Each size that is not a number becomes a symbol of its own."""
    sizes = tuple(n if isinstance(n, int) else sym.symbol(f"{name}.{axis}") for axis, n in enumerate(shape))
    return Node(Unread(name, Type(dtype, sizes))).outputs[0]


def sure_error(error: ModelError, scope: ops.Scope, doubtful: bool) -> ModelError | None:
    """The error, unless a stand-in may be its cause. A `doubtful` node has an operand that rests on a guess."""
    if not isinstance(error, NotKnownError):
        return None if doubtful and not isinstance(error, UnsupportedError) else error
    behind = [x.op for x in parameters_behind(error.values, scope)[0] if isinstance(x.op, Parameter)]
    if doubtful or any(isinstance(op, Unread) for op in behind):
        return None
    # The inputs of a region are not the user's to fix.
    return error if any(op.name.startswith("%") for op in behind) else with_advice(error, scope)


class NoStandInError(Exception):
    """A node has failed, and the file does not tell the type of its result."""


@dataclass
class DryRun:
    """Sees a front end's own interpreter through a file that records the type of every result."""

    survey: Survey
    doubtful: bool = False
    finished: bool = False
    # By identity, since the body of a loop is traced more than once.
    _tried: set[int] = field(default_factory=set)

    def attempt(self, node: object, names: tuple[str, str], scope: ops.Scope, translate: Thunk, guess: Thunk) -> Any:
        """The result of a node, or else `guess()`. `names` are the node's and its operator's."""
        first = id(node) not in self._tried
        self._tried.add(id(node))
        try:
            return translate()
        except UnsupportedError as error:
            if first and (sure := sure_error(error, scope, self.doubtful)):
                self.survey.findings.append(finding_of(sure, *names))
        return self.skip(node, guess)

    def skip(self, node: object, guess: Thunk) -> Any:
        self._tried.add(id(node))
        self.doubtful = True
        try:
            return guess()
        except ModelError:
            raise NoStandInError from None

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        """An invalid node may be forgiven by the branch that it lies in, so only here is it known to be a fault."""
        try:
            yield
            self.finished = True
        except NoStandInError:
            pass
        except ModelError as error:
            if not self.doubtful or type(error) is UnsupportedError:
                self.survey.findings.append(finding_of(error, name, where="graph"))
        if not self.finished:
            self.survey.untried = max(self.survey.nodes - len(self._tried), 0)
