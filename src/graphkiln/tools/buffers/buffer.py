"""Buffers and groups as the user describes them. Every range leaves out its upper end."""

from typing import NamedTuple


class Gap(NamedTuple):
    """During [lower, upper), only the buffer's bytes [first, last) are in use: by default, none."""

    lower: int
    upper: int
    first: int = 0
    last: int = 0


class Buffer(NamedTuple):
    """Its gaps are in order of time, apart from each other, and inside its lifetime."""

    id: str
    lower: int
    upper: int
    size: int
    alignment: int
    pin: int | None
    gaps: tuple[Gap, ...]
    pool: str
    place: str  # such as "line 7"

    def __str__(self) -> str:
        return f"{self.id!r} ({self.place})"


class Group(NamedTuple):
    """Buffers of one pool that lie side by side in this order, padded to their alignments unless `tight`."""

    members: tuple[Buffer, ...]
    tight: bool
