"""Variables while a graph is built. Between one read at the start and one write at the end, they are plain values."""

from dataclasses import dataclass, field, replace

import numpy as np

from graphkiln.base.dtypes import Array, dtype_of
from graphkiln.base.errors import ModelError
from graphkiln.format.description import Strides
from graphkiln.graph import Declaration, Graph, Node, Type, Value, label_new_nodes, walk
from graphkiln.ops.control.measured_sizes import Rank
from graphkiln.ops.control.primitives import Read, Start, Write
from graphkiln.ops.primitives.core import apply, apply_many
from graphkiln.ops.primitives.elementwise import rounded
from graphkiln.ops.primitives.views import broadcast_to

# Random numbers follow from these two variables. A checkpoint holds them, so a resumed run draws the same ones.
DRAWS, SEED = "random.draws", "random.seed"
# Odd, and far from any small multiple of each other, so that no two seeds or ranks share a stretch of keys.
_PER_SEED, _PER_RANK = 0x2545F4914F6CDD1D, 0x369DEA0F31A53F85


@dataclass(eq=False)
class State:
    """Maps each variable's name to its current value. Assign to an item to change it.

    Without a `seed`, each init draws one.
    """

    seed: int | None = None
    _declared: dict[str, Declaration] = field(default_factory=dict)
    _read: dict[str, Value] = field(default_factory=dict)
    _current: dict[str, Value] = field(default_factory=dict)
    _token: Value = field(default_factory=lambda: apply(Start()))
    _stream: Value | None = None

    def declare(self, name: str, first: Array, auxiliary: bool = False, random: bool = False) -> Value:
        """A new variable, which init sets to `first`. Zeros take no room in the model."""
        self._add(name, Declaration(first, auxiliary=auxiliary, random=random))
        value, self._token = apply_many(Read(name, Type(dtype_of(first.dtype), first.shape)), self._token)
        label_new_nodes([value], name)
        self._read[name], self._current[name] = value, value
        return value

    def alias(self, name: str, original: str, first: Array, layout: Strides | None = None) -> None:
        """Show a variable, or a view of it, to the user under a second name too."""
        self._add(name, Declaration(first, original, layout))

    def _add(self, name: str, declaration: Declaration) -> None:
        if self._declared.setdefault(name, declaration) is not declaration:
            raise ModelError(f"two variables are called {name!r}")

    def __contains__(self, name: str) -> bool:
        return name in self._declared

    def __getitem__(self, name: str) -> Value:
        return self._current[name]

    def __setitem__(self, name: str, value: Value) -> None:
        old = self._read[name]
        if value.dtype is not old.dtype:
            raise ModelError(f"cannot assign {value.type} to the variable {name!r}, which is {old.type}")
        self._current[name] = broadcast_to(value if value is old else rounded(value), old.shape)

    def stream(self) -> Value:
        """The int64 from which this seed's and this rank's keys count up."""
        if self._stream is None:
            self.declare(DRAWS, np.zeros((), np.int64), auxiliary=True)
            first = np.array((self.seed or 0) % (1 << 64), np.uint64).view(np.int64)
            seed = self.declare(SEED, first, auxiliary=True, random=self.seed is None)
            self._stream = seed * _PER_SEED + apply(Rank()) * _PER_RANK
            label_new_nodes([self._stream], SEED)
        return self._stream

    def draw(self) -> Value:
        """An int64 key for random numbers, which no other draw gets in this run or a later one."""
        key = self.stream() + self[DRAWS]
        self[DRAWS] += 1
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
        return replace(graph, effects=(token,), variables=dict(self._declared)) if self._declared else graph
