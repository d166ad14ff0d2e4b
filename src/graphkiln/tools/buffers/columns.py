"""What the columns of a table mean."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from graphkiln.tools.buffers.buffer import Buffer, Gap
from graphkiln.tools.buffers.numbers import whole_number
from graphkiln.tools.buffers.table import ROLES, Table

_NUMERIC = ("lower", "upper", "size", "alignment", "offset")
_GAP = re.compile(r"(-?\d{1,18})-(-?\d{1,18})(?:@(\d{1,18}):(\d{1,18}))?")


def with_plain_numbers(table: Table) -> Table:
    """The table with its numbers in bare digits, which is all that minimalloc reads."""
    columns = [
        _plain(table, heading, cells) if ROLES.get(heading) in _NUMERIC else cells
        for heading, cells in zip(table.headings, table.columns)
    ]
    return replace(table, columns=columns)


def read_buffers(table: Table) -> list[Buffer]:
    """A buffer for each row of a table with plain numbers."""
    given = {ROLES[heading]: cells for heading, cells in zip(table.headings, table.columns) if heading in ROLES}
    for heading, cells in zip(table.headings, table.columns):
        if ROLES.get(heading) in ("id", "lower", "upper", "size") and "" in cells:
            raise table.error(cells.index(""), f"the {heading!r} cell is empty")
    blank = [""] * len(table.places)
    columns = [given.get(role, blank) for role in ("id", *_NUMERIC, "gaps", "pool")]
    # Under the heading `end`, a lifetime and each of its gaps include their last step.
    extra = int("end" in table.headings)
    buffers: dict[str, Buffer] = {}
    for name, lower, upper, size, alignment, pin, gaps, pool, place in zip(*columns, table.places):
        buffer = Buffer(
            name,
            int(lower),
            int(upper) + extra,
            int(size),
            int(alignment or 1),
            int(pin) if pin else None,
            (),
            pool,
            place,
        )
        try:
            if name in buffers:
                raise ValueError(f"the id {name!r} is already used on {buffers[name].place}. Give each buffer its own.")
            _check(buffer, extra)
            buffers[name] = buffer._replace(gaps=_gaps(gaps, buffer, extra)) if gaps else buffer
        except ValueError as error:
            raise table.error(len(buffers), str(error)) from None
    return list(buffers.values())


def split_pools(table: Table, buffers: Sequence[Buffer]) -> dict[str, list[Buffer]]:
    """Pools overlay each other, so a slip in a name would be an unsafe plan: names that look alike are refused."""
    pools: dict[str, list[Buffer]] = {}
    looks: dict[str, Buffer] = {}
    for row, buffer in enumerate(buffers):
        if buffer.pool not in pools:
            first = looks.setdefault(unicodedata.normalize("NFKC", buffer.pool).casefold().rstrip("."), buffer)
            if first is not buffer:
                raise table.error(
                    row, f"the pool {buffer.pool!a} looks like {first.pool!a} on {first.place}. Spell them alike."
                )
            pools[buffer.pool] = []
        pools[buffer.pool].append(buffer)
    return pools


def doubts(table: Table, buffers: Sequence[Buffer]) -> Iterator[str]:
    """What is legal, but gives the wrong plan if the user meant something else."""
    if unknown := [heading for heading in table.headings if heading and heading not in ROLES]:
        yield f"These columns have no effect on the plan: {', '.join(map(repr, unknown))}."
    if empty := next((buffer for buffer in buffers if buffer.lower == buffer.upper and buffer.size), None):
        yield (
            f"A buffer with lower = upper, such as {empty}, is never live and may overlap any other. "
            "If lifetimes include their last step, name that column 'end'."
        )
    if buffers and buffers[-1].id.casefold() == "total" and 2 * buffers[-1].size == sum(x.size for x in buffers):
        yield f"{buffers[-1]} looks like a row of totals, but counts as a buffer."


def _plain(table: Table, heading: str, cells: Sequence[str]) -> Sequence[str]:
    digits = "".join(cells)
    if digits.isascii() and digits.isdigit() and max(map(len, cells)) <= 18:  # nearly every file, so keep it quick
        return cells
    plain = []
    for row, cell in enumerate(cells):
        try:
            plain.append(cell and str(whole_number(cell)))
        except ValueError as error:
            raise table.error(row, f"the {heading} {cell!r} {error}") from None
    return plain


def _check(buffer: Buffer, extra: int) -> None:
    if buffer.size < 0:
        raise ValueError(f"the size of {buffer.id!r} is negative: {buffer.size}")
    if buffer.upper - extra < buffer.lower:
        raise ValueError(
            f"the lifetime of {buffer.id!r} is reversed: it starts at {buffer.lower} and ends at {buffer.upper - extra}"
        )
    if buffer.alignment < 1:
        raise ValueError(f"the alignment of {buffer.id!r} must be 1 or more, not {buffer.alignment}")
    if buffer.pin is not None and buffer.pin < 0:
        raise ValueError(f"the offset of {buffer.id!r} is negative: {buffer.pin}. An empty cell leaves it free.")


def _gaps(cell: str, buffer: Buffer, extra: int) -> tuple[Gap, ...]:
    gaps = []
    for text in cell.split():
        if not (match := _GAP.fullmatch(text)):
            raise ValueError(f"the gap {text!r} cannot be read. Write gaps such as 3-5 7-9@0:64, parted by spaces.")
        lower, upper, first, last = map(int, match.groups("0"))
        if not buffer.lower <= lower <= upper <= buffer.upper - extra:
            raise ValueError(f"the gap {text!r} is reversed, or outside the lifetime of {buffer.id!r}")
        if not first <= last <= buffer.size:
            raise ValueError(f"the bytes of the gap {text!r} are reversed, or beyond the size of {buffer.id!r}")
        if lower < upper + extra:
            gaps.append(Gap(lower, upper + extra, first, last))
    gaps.sort()
    for before, after in pairwise(gaps):
        if after.lower < before.upper:
            raise ValueError(f"two gaps of {buffer.id!r} overlap at time {after.lower}")
    return tuple(gaps)
