"""The decisions about a matmul or a convolution that tuning may take in the place of the rules."""

from dataclasses import dataclass

from graphkiln import ops
from graphkiln.graph import Op
from graphkiln.targets.cpu.target import Target


@dataclass(frozen=True)
class Choice:
    """What tuning found best for one matmul or convolution. None leaves a matter to the rules."""

    # The width of a panel, and the side of a Winograd tile, or 0 for direct convolution.
    vectors: int | None = None
    winograd: int | None = None
    # As in `Blocks`, with a depth of 0 to take it whole.
    rows_outer: bool | None = None
    depth: int | None = None


BY_RULE = Choice()


def candidates(op: Op, target: Target) -> list[Choice]:
    """The rule, and then one change to it at a time."""
    widths = [Choice(vectors=target.registers // 8 + more) for more in (0, 1)]
    blocks = [Choice(rows_outer=True), Choice(rows_outer=False, depth=0), Choice(rows_outer=False, depth=256)]
    return [BY_RULE, *widths, *blocks, *(Choice(winograd=side) for side in (0, 2, 4) if isinstance(op, ops.Conv))]
