"""Whether arithmetic or memory bounds a kernel, by the roofline model."""

from typing import Literal

Bound = Literal["arithmetic", "memory"]

# The ridge of a processor's roofline, in operations for each byte moved, lies between these.
_LOWEST_RIDGE, _HIGHEST_RIDGE = 2, 64


def bound_by(flops: float, bytes_moved: float, ridge: float | None = None) -> Bound | None:
    """Which would take longer at its peak. With no measured `ridge`, only if all processors would agree."""
    if flops > (ridge or _HIGHEST_RIDGE) * bytes_moved:
        return "arithmetic"
    return "memory" if bytes_moved and flops <= (ridge or _LOWEST_RIDGE) * bytes_moved else None
