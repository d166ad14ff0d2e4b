"""Variables while a graph is built. Between one read at the start and one write at the end, they are plain values."""

from dataclasses import dataclass, field, replace

import numpy as np

from graphkiln.base.dtypes import Array, dtype_of
from graphkiln.base.errors import ModelError
from graphkiln.graph import Graph, Node, Type, Value, label_new_nodes, walk
from graphkiln.ops.control import Read, Start, Write
from graphkiln.ops.core import apply, apply_many
from graphkiln.ops.elementwise import rounded
from graphkiln.ops.views import broadcast_to

# The variable that counts draws of random numbers. A checkpoint holds it, so a resumed run draws the same ones.
DRAWS = "random.draws"


@dataclass(eq=False)
class State:
    """Maps each variable's name to its current value. Assign to an item to change it."""

    _first: dict[str, Array] = field(default_factory=dict)
    _read: dict[str, Value] = field(default_factory=dict)
    _current: dict[str, Value] = field(default_factory=dict)
    _aliases: dict[str, str] = field(default_factory=dict)
    _token: Value = field(default_factory=lambda: apply(Start()))

    def declare(self, name: str, first: Array) -> Value:
        """A new variable, which init sets to `first`. Zeros take no room in the model."""
        if name in self._first:
            raise ModelError(f"two variables are called {name!r}")
        value, self._token = apply_many(Read(name, Type(dtype_of(first.dtype), first.shape)), self._token)
        label_new_nodes([value], name)
        self._first[name], self._read[name], self._current[name] = first, value, value
        return value

    def alias(self, name: str, original: str) -> None:
        """Show a variable to the user under a second name too."""
        self._first[name], self._aliases[name] = self._first[original], original

    def __contains__(self, name: str) -> bool:
        return name in self._first

    def __getitem__(self, name: str) -> Value:
        return self._current[name]

    def __setitem__(self, name: str, value: Value) -> None:
        old = self._read[name]
        if value.dtype is not old.dtype:
            raise ModelError(f"cannot assign {value.type} to the variable {name!r}, which is {old.type}")
        self._current[name] = broadcast_to(value if value is old else rounded(value), old.shape)

    def draw(self) -> Value:
        """An int64 key for random numbers, which no other draw gets in this run or a later one."""
        key = self[DRAWS] if DRAWS in self else self.declare(DRAWS, np.zeros((), np.int64))
        self[DRAWS] = key + 1
        return key

    def close(self, graph: Graph) -> Graph:
        """The graph with these variables, and a write of each that has changed."""
        changed = {name: value for name, value in self._current.items() if value is not self._read[name]}
        depths: dict[Node, int] = {}
        for node in walk(changed.values()):
            depths[node] = 0 if isinstance(node.op, Read) else 1 + max((depths[x.node] for x in node.inputs), default=0)
        token = self._token
        # Kernels run in about this order. With the shallowest first, each gradient is used as soon as it exists.
        for name in sorted(changed, key=lambda name: depths[changed[name].node]):
            token = apply(Write(name), token, changed[name])
            label_new_nodes([token], name)
        stateful = replace(graph, effects=(token,), variables=dict(self._first), aliases=dict(self._aliases))
        return stateful if self._first else graph
