"""The packing problem: give each block an offset, so that bytes in use at the same time never overlap."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Piece:
    """The bytes [start, start + size) of a block, in use during [lower, upper)."""

    lower: int
    upper: int
    start: int
    size: int


@dataclass(frozen=True)
class Block:
    """Pieces that move as one: a buffer with gaps in its use, or a contiguous group. They may overlap each other."""

    size: int
    pieces: tuple[Piece, ...]
    alignment: int = 1
    pin: int | None = None


@dataclass(frozen=True)
class Problem:
    blocks: tuple[Block, ...]
    # Pairs of blocks that may share no byte at all, whatever their times say. Streams give rise to these.
    conflicts: tuple[tuple[int, int], ...] = ()
