"""Fusion as a stage: the groups of a graph, and those of every region inside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphkiln.fusion.concat import Join, find_joins
from graphkiln.fusion.grouping import Group, find_groups
from graphkiln.fusion.rules import Costs
from graphkiln.graph import Graph


@dataclass(frozen=True)
class Fused:
    """`groups` are in an order in which they can run. `joins` are the concatenations that may need no kernel."""

    graph: Graph
    groups: Sequence[Group]
    joins: Mapping[Group, Join]
    regions: Mapping[Graph, Fused]
    # If not, each operator has a group to itself, and must get a launch to itself.
    enabled: bool


def fuse(graph: Graph, costs: Costs, enabled: bool = True) -> Fused:
    groups = find_groups(graph, costs, enabled)
    regions = {region: fuse(region, costs, enabled) for node in graph.nodes for region in node.op.regions}
    return Fused(graph, groups, find_joins(groups, graph.outputs) if enabled else {}, regions, enabled)
