"""The kernels of one model. Equal groups get the same kernel, so it is built and compiled once."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import U8
from graphkiln.format.schedule import Schedule
from graphkiln.fusion.axes import longest_reduced, normalise, split_reduction
from graphkiln.fusion.nest import Nest, Operand, Store, Term
from graphkiln.fusion.schedules import apply_schedule, axis_name, listing, tileable
from graphkiln.graph import Type
from graphkiln.ops.primitives.routines import Tensor
from graphkiln.plan import Kernel
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.epilogue import Tuned
from graphkiln.targets.cpu.kernel_frame import Context, KernelFrame
from graphkiln.targets.cpu.loops.elementwise import default_tile, map_kernel
from graphkiln.targets.cpu.loops.reductions import column_block, reduce_kernel
from graphkiln.targets.cpu.loops.staging import copy_the_rest

# A reduction is split when it makes fewer items than this, into pieces of about this many elements.
_FEW_ITEMS, _PIECE = 16, 1 << 16


@dataclass(frozen=True)
class Built:
    """The kernels that run a group, in turn. Operands beyond the group's own are their workspaces."""

    parts: tuple[tuple[Kernel, Nest], ...]
    listing: tuple[str, ...]
    # The schedule that was followed. A tuned kernel has none.
    order: tuple[str, ...] | None = None
    tile: str | None = None


def unless_empty(kernel: Kernel, results: Iterable[Dim]) -> Kernel:
    """With no chunks when results of these sizes are all empty. Their other axes may be too long to loop over."""
    wanted = sym.minimum(sum(results), 1)
    return kernel if wanted == 1 else replace(kernel, chunks=kernel.chunks * wanted)


class Kernels:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.tuned, self._normalise, self._loops = cache(self._tuned), cache(normalise), cache(self._build_loops)
        self.routine = cache(self._routine)

    def _routine(self, op: ops.Routine, inputs: tuple[Type, ...], outputs: tuple[Type, ...]) -> Kernel:
        types = (*inputs, *outputs)
        shell = KernelFrame(op.label, [Operand(x.dtype, sym.product(x.shape)) for x in types], self.context)
        tensors = [Tensor(pointer, x.shape) for pointer, x in zip(shell.operands, types)]
        op.emit(shell, tensors[: len(inputs)], tensors[len(inputs) :])
        return unless_empty(shell.finish("a routine of its own"), (sym.product(x.shape) for x in outputs))

    def _tuned(self, op: Tuned, views: tuple[ops.View, ...], epilogue: Nest) -> Built:
        return Built(((op.kernel(views, epilogue, self.context), epilogue),), listing(epilogue))

    def loops(self, nest: Nest, schedule: Schedule | None = None) -> Built:
        nest = self._normalise(nest)
        return self._loops(apply_schedule(nest, schedule) if schedule else nest)

    def copy(self, size: Dim) -> Kernel:
        """A kernel that copies this many bytes from its first operand to its second."""
        axis = sym.axis("#byte", size)
        load, store = Term("load", U8, 0, (axis.expr,)), Store(1, axis.expr, 0)
        return self.loops(Nest((axis,), frozenset(), (Operand(U8, size),) * 2, (load,), (store,))).parts[0][0]

    def clear(self, size: Dim) -> Kernel:
        axis = sym.axis("#byte", size)
        zero, store = Term("number", U8, b"\0"), Store(0, axis.expr, 0)
        return self.loops(Nest((axis,), frozenset(), (Operand(U8, size),), (zero,), (store,))).parts[0][0]

    def _build_loops(self, nest: Nest) -> Built:
        if not any(term.kind == "reduce" for term in nest.terms):
            nest = replace(nest, reduced=frozenset())
        *copies, main = copy_the_rest(nest)
        parts = (*copies, *self._split(main))
        kernels = tuple(((reduce_kernel if part.reduced else map_kernel)(part, self.context), part) for part in parts)
        tile = nest.tile or (
            next(iter(tileable(nest)), None) if nest.reduced else default_tile(main, self.context.target)
        )
        return Built(kernels, listing(nest), tuple(map(axis_name, nest.axes)), axis_name(tile) if tile else None)

    def _split(self, nest: Nest) -> tuple[Nest, ...]:
        """Split a long reduction with few results, by its shape alone: the sum's order is the same on any threads."""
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
