"""Grouping operators into loop nests."""

from graphkiln.fusion.grouping import Anchor, Group
from graphkiln.fusion.nest import Nest
from graphkiln.fusion.regions import Fused, fuse
from graphkiln.fusion.rules import Costs
