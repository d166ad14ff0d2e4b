"""Tying a program to its measured sizes.

Each Measure starts a phase. What has a size that mentions its symbols, and no later ones, gets its memory from the
host when the Measure runs. Such buffers form a pool, planned like any arena that is laid out at entry.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.format.description import Check, Phase
from graphkiln.graph import Graph, Node
from graphkiln.plan import Program, launches
from graphkiln.symbolic import Dim, Symbol


def measured_symbols(graph: Graph) -> tuple[Symbol, ...]:
    own = [symbol for node in graph.nodes if isinstance(node.op, ops.Measure) for symbol in node.op.symbols]
    inner = [s for node in graph.nodes for region in node.op.regions for s in measured_symbols(region)]
    return tuple(dict.fromkeys([*own, *inner]))


def _size_checks(graph: Graph) -> dict[Dim, Check]:
    """That no tensor has too many elements, in memory or not, where the bounds of the symbols leave that open."""
    shapes = {x.shape: node for node in reversed(graph.nodes) for x in node.outputs}
    largest: dict[Dim, tuple[int, sym.Shape]] = {}
    for shape in reversed(shapes):
        fixed = math.prod(max(n, 1) for n in shape if isinstance(n, int))
        rest = sym.product(sym.maximum(n, 1) for n in shape if not isinstance(n, int))
        if fixed * sym.bounds(rest)[1] > limits.ELEMENTS and fixed > largest.get(rest, (0,))[0]:
            largest[rest] = fixed, shape
    checks = {}
    for rest, (fixed, shape) in largest.items():
        text = f"a tensor of shape {list(shape)} to have at most {limits.ELEMENTS:,} elements"
        condition = replace(sym.at_most(rest, limits.ELEMENTS // fixed), text=text)
        checks[rest] = Check(condition, shapes[shape].origin or shapes[shape].op.label, "that is graphkiln's limit")
    return checks


@dataclass
class Phases:
    measured: tuple[Symbol, ...]
    nodes: list[Node] = field(default_factory=list)
    # By phase, with -1 for the entry.
    checks: dict[int, list[Check]] = field(default_factory=dict)
    _numbers: dict[Symbol, int] = field(default_factory=dict)

    def declare(self, graph: Graph) -> list[Check]:
        """Number a region's phases and give them its checks. Those that none takes hold from its start."""
        first = len(self.nodes)
        for node in (node for node in graph.nodes if isinstance(node.op, ops.Measure)):
            self._numbers |= dict.fromkeys(node.op.symbols, len(self.nodes))  # type: ignore[attr-defined]
            self.nodes.append(node)
        at_start: list[Check] = []
        for check in graph.checks:
            phase = self.of(*(margin for margins in check.condition.alternatives for margin in margins))
            (self.checks.setdefault(phase, []) if phase >= first else at_start).append(check)
        # The host tests these, whatever region they are of, since its integers cannot overflow.
        for size, check in _size_checks(graph).items():
            self.checks.setdefault(self.of(size), []).append(check)
        return at_start

    def of(self, *sizes: Dim) -> int:
        """The phase in which these become known, or -1 if they are at entry."""
        return max((self._numbers.get(symbol, -1) for symbol in sym.symbols(*sizes)), default=-1)

    def scratch_bytes(self, program: Program, phase: int) -> Dim:
        sizes = dict.fromkeys(launch.kernel.scratch_bytes for launch in launches(program.tasks))
        return reduce(sym.maximum, [*(size for size in sizes if self.of(size) == phase), 0])

    def with_pools(self, program: Program) -> Program:
        """Put each temporary whose size is measured into the pool of its phase."""
        traits = dict(program.traits)
        for buffer in (buffer for launch in launches(program.tasks) for buffer in launch.arguments if self.nodes):
            if buffer.home == "arena" and (phase := self.of(buffer.size)) >= 0:
                traits[buffer] = replace(program.traits_of(buffer), pool=_pool(phase))
        return replace(program, traits=traits)

    def describe(self, program: Program, outputs: Sequence[sym.Shape]) -> tuple[Phase, ...]:
        return tuple(
            Phase(
                node=node.origin or node.op.label,
                symbols=tuple(n for n, symbol in enumerate(self.measured) if self._numbers[symbol] == phase),
                checks=tuple(self.checks.get(phase, ())),
                pool=_pool(phase),
                outputs=tuple(n for n, shape in enumerate(outputs) if self.of(*shape) == phase),
                scratch_bytes=self.scratch_bytes(program, phase),
            )
            for phase, node in enumerate(self.nodes)
        )


def _pool(phase: int) -> str:
    return f"measured {phase}"
