"""The casts that float16 converters put round an operator which they leave in float32."""

from collections.abc import Mapping

from graphkiln.frontends.onnx.names import reads
from graphkiln.frontends.onnx.standard import GraphProto, NodeProto, TensorProto


def closing_casts(graph: GraphProto) -> dict[str, str]:
    """The result of each Cast that closes such a pair, and the tensor that the opening Cast read.

    The three nodes spell one operator of that tensor's type, so they ask for no more rounding than it would. A result
    that is cast again at once is left out: that is how a model asks for rounding.
    """
    makers = {name: node for node in graph.node for name in node.output}
    casts = [node for node in graph.node if _is_cast(node)]
    cast_again = {node.input[0] for node in casts}
    closing = {node.output[0]: makers.get(node.input[0]) for node in casts if node.output[0] not in cast_again}
    return {name: source for name, node in closing.items() if node and (source := _widened_operand(node, makers))}


def _is_cast(node: NodeProto) -> bool:
    return node.op_type == "Cast" and len(node.input) == len(node.output) == 1


def _widened_operand(node: NodeProto, makers: Mapping[str, NodeProto]) -> str | None:
    for maker in (makers[name] for name in reads(node) if name in makers and not _is_cast(node)):
        if _is_cast(maker) and any(x.name == "to" and x.i == TensorProto.FLOAT for x in maker.attribute):
            return str(maker.input[0])
    return None
