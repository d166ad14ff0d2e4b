"""One pool's buffers as a problem for the solver, and its answer as offsets."""

from collections.abc import Iterator, Mapping, Sequence

from graphkiln.plan.packing import Block, Piece, Problem, solve
from graphkiln.tools.buffers.buffer import Buffer, Group
from graphkiln.tools.buffers.groups import alignment, starts


def pack(
    buffers: Sequence[Buffer], groups: Sequence[Group], pins: Mapping[str, int], capacity: int | None, seconds: float
) -> tuple[dict[str, int], str]:
    """The solver's outcome, with the offsets if it is a success. Pins cover a group's members all or none."""
    grouped = {member.id for group in groups for member in group.members}
    alone = [buffer for buffer in buffers if buffer.id not in grouped]
    blocks = [Block(x.size, tuple(_pieces(x, 0)), x.alignment, pins.get(x.id)) for x in alone]
    layouts = [list(zip(group.members, starts(group))) for group in groups]
    for group, layout in zip(groups, layouts):
        pieces = tuple(piece for member, start in layout for piece in _pieces(member, start))
        size = max(start + member.size for member, start in layout)
        blocks.append(Block(size, pieces, alignment(group), pins.get(group.members[0].id)))
    solution = solve(Problem(tuple(blocks)), capacity=capacity, seconds=seconds)
    if solution.outcome in ("impossible", "not found"):
        return {}, solution.outcome
    offsets = {buffer.id: int(offset) for buffer, offset in zip(alone, solution.offsets)}
    for layout, base in zip(layouts, solution.offsets[len(alone) :]):
        offsets |= {member.id: int(base) + start for member, start in layout}
    return offsets, solution.outcome


def _pieces(buffer: Buffer, start: int) -> Iterator[Piece]:
    if not buffer.size:
        return
    upper = buffer.upper
    for gap in reversed(buffer.gaps):
        if gap.upper < upper:
            yield Piece(gap.upper, upper, start, buffer.size)
        if gap.first < gap.last:
            yield Piece(gap.lower, gap.upper, start + gap.first, gap.last - gap.first)
        upper = gap.lower
    if buffer.lower < upper:
        yield Piece(buffer.lower, upper, start, buffer.size)
