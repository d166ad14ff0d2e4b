"""The state of the interpreter within one region."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import DType
from graphkiln.base.errors import ModelError, UnsupportedError, within
from graphkiln.frontends.common.provenance import WEIGHT, Provenance
from graphkiln.frontends.mindir.literals import read_literal
from graphkiln.frontends.mindir.reader import Node, Program
from graphkiln.frontends.mindir.trees import Partial, Range, Slot, Stale, leaves
from graphkiln.graph import Value, label_new_nodes
from graphkiln.ops.control.variables import DRAWS


@dataclass
class Machine:
    """`variables` is replaced and never changed, so a token can keep it. Only the `writable` ones may be assigned."""

    program: Program
    scope: ops.Scope
    variables: Mapping[str, Value]
    writable: Set[str]
    # The rest are shared by all regions. `chosen` has the parameters that were read early, to pass through one.
    written: set[str] = field(default_factory=set)
    chosen: set[str] = field(default_factory=set)
    # The tensors that calls were given and have written in place.
    overwritten: list[Value] = field(default_factory=list)
    known: dict[str | Slot, Any] = field(default_factory=dict)
    provenance: Provenance = field(default_factory=Provenance)
    # Makes each operator's translation in the interpreter's place, as `check` does to carry on past a failure.
    attempt: Callable[[Node, ops.Scope, Callable[[], Any]], Any] | None = None

    def shared(self, name: str) -> Any:
        """What a name that all graphs can use stands for."""
        if name in self.program.keys:
            return Slot(self.program.keys[name])
        if name in self.program.functions:
            return Partial(name)
        if name not in self.known:
            with within(f"constant {name!r}"):
                self.known[name] = read_literal(self.program.constants[name], self.program.storage)
        return self.known[name]

    def read(self, slot: Slot, variables: Mapping[str, Value] | None = None) -> Value:
        if slot.key in self.variables:
            return (variables or self.variables)[slot.key]
        if slot not in self.known:
            self.known[slot] = ops.constant(self.program.parameters[slot.key])
            label_new_nodes([self.known[slot]], slot.key)
            self.provenance.add_given(slot.key, WEIGHT, [self.known[slot]])
        constant: Value = self.known[slot]
        return constant

    def write(self, key: str, value: Value) -> None:
        if key not in self.writable or key not in self.variables:
            raise ModelError(f"the parameter {key!r} cannot be assigned here")
        self.written.add(key)
        self.variables = {**self.variables, key: value}

    def draw(self) -> Value:
        key = self.variables[DRAWS]
        self.write(DRAWS, key + 1)
        return key

    def present(self, x: Any) -> Any:
        """A leaf that is about to be used. A parameter is read now."""
        if isinstance(x, Stale):
            raise UnsupportedError(
                "a branch or loop writes this tensor in place, and must return it: write `x = x + y`"
            )
        return self.read(x) if isinstance(x, Slot) else x

    def tensors_in(self, tree: Any) -> list[Value]:
        """Its tensors, and the values of those of its parameters that have been read."""
        found = (
            self.variables.get(x.key, self.known.get(x)) if isinstance(x, Slot) else x for x in leaves(tree).values()
        )
        return [x for x in found if isinstance(x, Value)]

    def tensor(self, x: Any, dtype: DType | None = None) -> Value:
        """A tensor, a parameter's present value, or a host number lifted to `dtype`."""
        if not isinstance(x := self.present(x), Value | int | float | sym.Expr):
            raise ModelError(f"it needs a tensor, not {describe(x)}")
        return ops.lift(x, dtype)


def describe(x: Any) -> str:
    match x:
        case Value():
            return f"a tensor of {x.type}"
        case tuple():
            return f"a tuple of {len(x)}"
        case None | int() | float() | str() | sym.Expr() | DType():
            return repr(x)
        case Range():
            return "a range whose length is dynamic"
        case Slot():
            return f"the parameter {x.key!r}"
    return "a function or a monad"
