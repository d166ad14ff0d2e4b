"""Making buffers lie side by side.

Groups that share a member, as the concatenations of (a, b) and of (b, c) do, are tied into one rigid block.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from graphkiln import symbolic as sym
from graphkiln.format import abi
from graphkiln.plan.program import Buffer, Contiguous, Launch, Program, launches
from graphkiln.symbolic import Dim

# Each buffer of a block, with its offset from a common origin.
Layout = dict[Buffer, Dim]


def side_by_side(sizes: Sequence[Dim], alignment: int = 1) -> tuple[tuple[Dim, ...], Dim]:
    """The offsets of members, each padded to the alignment, and the size of their whole."""
    ends = [0, *accumulate(sym.ceildiv(size, alignment) * alignment for size in sizes)]
    return tuple(ends[:-1]), ends[-2] + sizes[-1]


class Groups:
    """The contiguous groups of a program, as they are asked for."""

    def __init__(self, groups: Sequence[Contiguous] = ()) -> None:
        self.accepted: list[Contiguous] = []
        self.layouts: dict[Buffer, Layout] = {}
        self._wholes: set[Buffer] = set()
        for group in groups:
            assert self._accept(group), f"the group {group.whole.name} conflicts with another"

    def join(self, whole: Buffer, wanted: Sequence[Buffer], alignment: int = 1) -> tuple[Buffer, ...]:
        """Lay out a new whole, and give its members.

        Where one cannot lie there, since it lies outside the arena or another group holds it in a conflicting way, the
        member is a new buffer that the caller must copy it to, or from.
        """
        offsets, _ = side_by_side([buffer.size for buffer in wanted], alignment)
        first = {b: n for n, b in reversed(list(enumerate(wanted)))}
        members = [b if b.home == "arena" and first[b] == n else _stand_in(b) for n, b in enumerate(wanted)]
        while not self._accept(Contiguous(whole, tuple(members), offsets)):
            last = max(n for n, member in enumerate(members) if member in self.layouts)
            members[last] = _stand_in(members[last])
        return tuple(members)

    def _accept(self, group: Contiguous) -> bool:
        layout: Layout = {}
        for member, offset in ((group.whole, 0), *zip(group.members, group.offsets)):
            # A member that is there already came with all of its block.
            block = {member: 0} if member in layout else self.layouts.get(member, {member: 0})
            for buffer, at in block.items():
                if layout.setdefault(buffer, at - block[member] + offset) != at - block[member] + offset:
                    return False
        if not _is_sound(layout, {b for b in layout if b in self._wholes or b is group.whole}):
            return False
        self._wholes.add(group.whole)
        self.accepted.append(group)
        self.layouts |= dict.fromkeys(layout, layout)
        return True


def _stand_in(buffer: Buffer) -> Buffer:
    return Buffer(f"{buffer.name} (copy)", buffer.size, dtype=buffer.dtype, shape=buffer.shape)


def _is_sound(layout: Layout, wholes: set[Buffer]) -> bool:
    """Whether no two leaves overlap, and a block with a buffer of the caller's lies wholly inside that."""
    leaves = sorted((b for b in layout if b not in wholes), key=lambda b: (sym.nominal(layout[b]), sym.nominal(b.size)))
    if not all(sym.nonnegative(layout[b] - layout[a] - a.size) for a, b in pairwise(leaves)):
        return False
    hosts = [buffer for buffer in layout if buffer.home != "arena"]
    if len(hosts) != 1:
        return not hosts
    start, end = layout[hosts[0]], layout[hosts[0]] + hosts[0].size
    return all(sym.nonnegative(at - start) and sym.nonnegative(end - at - b.size) for b, at in layout.items())


def clear_together(program: Program, clear: Callable[[Buffer], Launch]) -> Program:
    """Group the buffers that must start as zero, by pool, and begin the program by clearing each group."""
    groups, traits, first = Groups(program.groups), dict(program.traits), []
    used = {buffer for launch in launches(program.tasks) for buffer in launch.arguments}
    pools: dict[str, list[Buffer]] = {}
    for buffer, own in program.traits.items():
        if own.zeroed and buffer in used:
            if buffer in groups.layouts or own.pin is not None or own.alignment > abi.ALIGNMENT:
                first.append(clear(buffer))
            else:
                pools.setdefault(own.pool, []).append(buffer)
    for pool, members in pools.items():
        whole = Buffer("zeros", side_by_side([buffer.size for buffer in members], abi.ALIGNMENT)[1])
        groups.join(whole, members, abi.ALIGNMENT)
        traits[whole] = replace(program.traits_of(whole), pool=pool)
        first.append(clear(whole))
    edges = frozenset((a + len(first), b + len(first)) for a, b in program.edges)
    return replace(program, tasks=(*first, *program.tasks), groups=tuple(groups.accepted), traits=traits, edges=edges)
