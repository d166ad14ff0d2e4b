"""Grouping operators into loop nests."""

from graphkiln.fusion.grouping import Anchor, Group, fuse
from graphkiln.fusion.nest import Nest

__all__ = ["Anchor", "Group", "Nest", "fuse"]
