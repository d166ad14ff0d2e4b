"""Which traced arrays share memory, so that a write to one shows in the others as it does in NumPy.

Values never change. A write gives the array that owns the memory a new value, and each view is taken again when it is
next read. Strides are followed only because they decide whether NumPy's reshape makes a view or a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.common.provenance import Provenance
from graphkiln.frontends.jit.assignment import read_view, write_shared, write_view
from graphkiln.frontends.jit.tape import Recording, Scope, Slot, Step, slots_in
from graphkiln.graph import Node, Parameter, Value, parameter
from graphkiln.ops.primitives.movement import Gather
from graphkiln.ops.primitives.views import View, index_of
from graphkiln.symbolic import Shape


@dataclass(eq=False)
class Memory:
    scope: Scope
    writes: int = 0
    # Other arguments that lie on some of the same bytes.
    overlaps: list[Overlap] = field(default_factory=list)
    # Memories that may or may not be this one, by a layout that NumPy does not promise. A write leaves them in doubt.
    suspects: set[Memory] = field(default_factory=set)
    in_doubt: bool = False

    def note_write(self) -> None:
        self.writes += 1
        for other in self.suspects - {self}:
            other.in_doubt = True


@dataclass(frozen=True)
class Overlap:
    """`find` gives the flat positions of the common elements in the other array and in this one, or None for all."""

    other: Place
    find: Callable[[], tuple[Array, Array] | None]


@dataclass(frozen=True)
class Link:
    """How a view comes from its parent. `view` takes that and then `others`, which are traced indices."""

    parent: Place
    view: Recording
    others: Sequence[Slot]


@dataclass(eq=False)
class Place:
    """An array or a scalar. `held` was its value after `seen` writes. Strides count elements, and may be unknown."""

    held: Slot
    memory: Memory
    strides: Shape | None
    is_scalar: bool = False
    writable: bool = True
    link: Link | None = None
    seen: int = 0

    @property
    def shape(self) -> Shape:
        return self.held.value.shape

    @property
    def is_contiguous(self) -> bool:
        if self.strides is None:
            return False
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, row_major(self.shape)))

    @property
    def is_ordered(self) -> bool:
        """Whether NumPy lays out what it computes from this array by rows."""
        if self.strides is None or self.is_contiguous:
            return self.is_contiguous
        steps = [abs(s) if isinstance(s, int) else 0 for n, s in zip(self.shape, self.strides) if n != 1]
        return all(steps) and steps == sorted(steps, reverse=True)

    def read(self) -> Slot:
        if self.memory.in_doubt:
            raise UnsupportedError(
                "an array is used after a write to another that may share its memory. That depends on the layout "
                "that NumPy picks for a result before reshape or ravel. Take a .copy() of it first."
            )
        tape, link = self.held.tape, self.link
        if link and (self.seen != self.memory.writes or self.held.scope not in tape.scopes):
            self.held = tape.record("view", read_view, (link.parent.read(), link.view, link.others), {})
            self.seen = self.memory.writes
        return self.held

    def write(self, new: Slot) -> None:
        """`new` has this array's type and shape."""
        tape, memory, place = new.tape, self.memory, self
        if not self.writable:
            raise ModelError("an array that is read-only cannot be changed in place. Take a .copy() of it first.")
        if memory.scope is not tape.scopes[-1]:
            raise UnsupportedError(
                "a cond or while_loop cannot change an array from outside it in place. Return the new value."
            )
        while link := place.link:
            whole = tape.record("assign", write_view, (link.parent.read(), link.view, link.others, new), {})
            place.held, place.seen = new, memory.writes + 1
            place, new = link.parent, whole
        place.held = new
        memory.note_write()
        for overlap in memory.overlaps:
            other = overlap.other
            if (positions := overlap.find()) is None:
                other.held = new
            else:
                theirs, own = positions
                other.held = tape.record("assign", write_shared, (other.read(), theirs, new, own), {})
            other.memory.note_write()


def row_major(shape: Shape) -> Shape:
    return tuple(sym.product(shape[axis + 1 :]) for axis in range(len(shape)))


def new_place(slot: Slot, ordered: bool = True, is_array: bool = False) -> Place:
    """In memory of its own. A result of rank 0 is a scalar, which nothing changes, unless it `is_array`."""
    shape = slot.value.shape
    known = ordered or sum(n != 1 for n in shape) < 2
    return Place(slot, Memory(slot.scope), row_major(shape) if known else None, not shape and not is_array)


def views_of(parent: Place, step: Step) -> list[Place]:
    """The results of a step that only rearranges its first operand."""
    inputs = list(dict.fromkeys(slots_in(step)))
    strides: Sequence[Shape | None] = [None] * len(step.results)
    if parent.strides is not None:
        offset = sum(i * stride for i, stride in zip(index_of(parent.shape), parent.strides))
        probe = Node(View(parent.shape, offset), [parameter("", inputs[0].value.dtype, ())]).outputs[0]
        shown = Recording(inputs, [step], step.results).play({}, Provenance(), probe, *(x.value for x in inputs[1:]))
        strides = [_strides(x) for x in shown]
    links = (Link(parent, Recording(inputs, [step], [slot]), inputs[1:]) for slot in step.results)
    return [
        Place(slot, parent.memory, found, False, parent.writable, link, parent.memory.writes)
        for slot, found, link in zip(step.results, strides, links)
    ]


def _strides(x: Value) -> Shape | None:
    if 0 in (shape := x.shape):
        return row_major(shape)
    offset = sym.flatten(index_of(shape), shape)
    while not isinstance(op := x.op, Parameter):
        if isinstance(op, View | Gather):
            offset = View(op.shape, op.offset).at(sym.unflatten(offset, op.shape))
        x = x.node.inputs[0]
    return found[1] if (found := View(shape, offset).strides) else None


def reshaped(parent: Place, step: Step, needs_contiguous: bool) -> Place:
    """A view if the strides allow one, and otherwise a copy. ravel needs more of them than reshape does."""
    (view,) = views_of(parent, step)
    if parent.is_contiguous:
        view.strides = row_major(view.shape)
        return view
    same_axes = [n for n in parent.shape if n != 1] == [n for n in view.shape if n != 1]
    if not needs_contiguous and (view.strides is not None or same_axes):
        return view
    copy = new_place(view.held, is_array=True)
    if parent.strides is None or sym.symbols(*parent.shape):
        parent.memory.suspects |= {parent.memory, copy.memory}
        copy.memory.suspects = parent.memory.suspects
    return copy
