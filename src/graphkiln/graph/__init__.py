"""The graph IR: typed SSA with symbolic shapes, regions and variables."""

from graphkiln.graph.ir import (
    Declaration,
    Graph,
    Node,
    Op,
    Parameter,
    Source,
    SourceRole,
    Type,
    Value,
    label_new_nodes,
    parameter,
    readers,
    walk,
)
from graphkiln.graph.printer import print_graph
from graphkiln.graph.verifier import verify
