"""What every pass must leave true. A failure here is a fault of the compiler, not of the model."""

from graphkiln.base.dtypes import TOKEN
from graphkiln.graph.ir import Graph, Parameter, readers


def verify(graph: Graph) -> None:
    inputs = set(graph.inputs)
    assert all(isinstance(value.op, Parameter) for value in inputs), "an input is not a parameter"
    assert all(value.dtype is TOKEN for value in graph.effects), "an effect is not a token"
    users = readers(graph)
    for value in (value for node in graph.nodes for value in node.outputs):
        assert not isinstance(value.op, Parameter) or value in inputs, f"{value} belongs to another graph"
        assert all(type(n) is not bool and not hasattr(n, "dtype") for n in value.shape), f"{value} has a NumPy size"
        assert value.dtype is not TOKEN or len(users[value]) <= 1, f"the order of effects forks at {value}"
    for node in graph.nodes:
        for region in node.op.regions:
            verify(region)
