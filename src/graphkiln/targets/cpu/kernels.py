"""The kernels of one model. Equal groups get the same kernel, so it is built and compiled once."""

from collections.abc import Callable
from dataclasses import replace

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import U8
from graphkiln.fusion.axes import longest_reduced, normalise, split_reduction
from graphkiln.fusion.nest import Nest, Operand, Store, Term
from graphkiln.plan import Kernel
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.epilogue import Tuned
from graphkiln.targets.cpu.maps import map_kernel
from graphkiln.targets.cpu.reductions import column_block, reduce_kernel
from graphkiln.targets.cpu.shell import Context

# A reduction is split when it makes fewer items than this, into pieces of about this many elements.
_FEW_ITEMS, _PIECE = 16, 1 << 16


class Kernels:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._built: dict[object, list[tuple[Kernel, Nest]]] = {}

    def tuned(self, op: Tuned, views: tuple[ops.View, ...], epilogue: Nest) -> list[tuple[Kernel, Nest]]:
        return self._once((op, views, epilogue), lambda: [(op.kernel(views, epilogue, self.context), epilogue)])

    def loops(self, nest: Nest) -> list[tuple[Kernel, Nest]]:
        """The kernels that run a nest, one after another. Operands beyond the nest's own are their workspaces."""

        def build() -> list[tuple[Kernel, Nest]]:
            parts = self._split(normalise(nest))
            return [((reduce_kernel if part.reduced else map_kernel)(part, self.context), part) for part in parts]

        return self._once(nest, build)

    def copy(self, size: Dim) -> Kernel:
        """A kernel that copies this many bytes from its first operand to its second."""
        axis = sym.axis("#byte", size)
        load, store = Term("load", U8, 0, (axis.expr,)), Store(1, axis.expr, 0)
        return self.loops(Nest((axis,), frozenset(), (Operand(U8, size),) * 2, (load,), (store,)))[0][0]

    def _once(self, key: object, build: Callable[[], list[tuple[Kernel, Nest]]]) -> list[tuple[Kernel, Nest]]:
        if key not in self._built:
            self._built[key] = build()
        return self._built[key]

    def _split(self, nest: Nest) -> tuple[Nest, ...]:
        """Split a long reduction with few results, by its shape alone: the sum's order is the same on any threads."""
        if nest.reduced and not any(term.kind == "reduce" for term in nest.terms):
            return (replace(nest, reduced=frozenset()),)
        if not nest.reduced:
            return (nest,)
        elements, items = (max(sym.nominal(sym.product(map(sym.extent, a))), 1) for a in (nest.axes, nest.kept))
        if nest.axes[-1] not in nest.reduced:
            items = -(-items // column_block(nest, self.context.target))
        long, pieces = sym.extent(longest_reduced(nest)), elements // (items * _PIECE)
        if items >= _FEW_ITEMS or (pieces < 2 and sym.bounds(long)[1] <= _PIECE):
            return (nest,)
        length = max(_PIECE * items * sym.nominal(long) // elements // 64, 1) * 64
        return (None if sym.nonnegative(length - long) else split_reduction(nest, length)) or (nest,)
