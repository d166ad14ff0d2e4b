"""Contiguous groups: who is in them, and where each member lies."""

import math
from collections.abc import Iterable, Sequence

from graphkiln.base.errors import OptionError, suggest
from graphkiln.tools.buffers.buffer import Buffer, Group

Ids = Iterable[Iterable[object]]


def find_groups(buffers: Sequence[Buffer], padded: Ids, tight: Ids) -> list[Group]:
    by_id = {buffer.id: buffer for buffer in buffers}
    groups, taken = [], set()
    for option, lists in (("groups", padded), ("tight_groups", tight)):
        for ids in lists if isinstance(lists, Iterable) else [lists]:
            if isinstance(ids, str | set | frozenset) or not isinstance(ids, Iterable):
                raise OptionError(f"{option} takes lists of ids in order, such as [['a', 'b']], but found {ids!r}")
            members: list[Buffer] = []
            for name in map(str, ids):
                if name not in by_id:
                    raise OptionError(f"{option} names {name!r}, which is not a buffer. {suggest(name, by_id)}")
                if name in taken:
                    raise OptionError(f"{by_id[name]} is named twice in the groups, but can lie in only one place")
                if members and members[0].pool != by_id[name].pool:
                    raise OptionError(f"{members[0]} and {by_id[name]} are in one group, but in different pools")
                taken.add(name)
                members.append(by_id[name])
            if members:
                groups.append(Group(tuple(members), option == "tight_groups"))
    return groups


def starts(group: Group) -> list[int]:
    """Each member's distance from the group's first byte."""
    found, end = [], 0
    for member in group.members:
        padding = -end % member.alignment
        if padding and group.tight:
            raise OptionError(
                f"{member} lies {end} bytes into a tight group, which breaks its alignment of {member.alignment}. "
                "Pad the group, or lower that alignment."
            )
        found.append(end + padding)
        end += padding + member.size
    return found


def alignment(group: Group) -> int:
    return math.lcm(*(member.alignment for member in group.members))


def implied_pins(group: Group) -> dict[str, int]:
    """The offset of every member, if one of them is pinned."""
    placed = list(zip(group.members, starts(group)))
    bases = {member.pin - start: member for member, start in placed if member.pin is not None}
    if not bases:
        return {}
    (base, pinned), *others = bases.items()
    if others:
        raise OptionError(f"the offsets of {pinned} and {others[0][1]} do not fit their places in their group")
    if base < 0 or base % alignment(group):
        raise OptionError(
            f"the offset of {pinned} would start its group at {base}, "
            f"but that must be 0 or more, and a multiple of {alignment(group)}"
        )
    return {member.id: base + start for member, start in placed}
