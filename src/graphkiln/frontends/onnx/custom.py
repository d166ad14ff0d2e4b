"""The nodes whose operators a user has registered."""

from collections.abc import Sequence
from typing import Any

from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.common.adapters import OVERRIDES, Adapter
from graphkiln.frontends.common.custom import onnx_name
from graphkiln.frontends.common.files import Storage
from graphkiln.frontends.onnx.standard import AttributeProto, NodeProto, SparseTensorProto, TensorProto, attribute_value
from graphkiln.frontends.onnx.tensors import read_tensor
from graphkiln.graph import Value
from graphkiln.ops.control.items import Item


def find_registered(node: NodeProto) -> Adapter | None:
    return OVERRIDES["onnx"].get((onnx_name(node.domain, node.op_type), None))


def call_registered(adapter: Adapter, node: NodeProto, inputs: Sequence[Item], storage: Storage) -> list[Value]:
    """The outputs that have names."""
    given = list(inputs)
    while given and given[-1] is None:
        given.pop()
    if not all(x is None or isinstance(x, Value) for x in given):
        raise UnsupportedError("a registered operator takes tensors, not sequences or optionals")
    results = adapter(given, {x.name: _decode(x, storage) for x in node.attribute})
    results = results if isinstance(results, tuple) else (results,)
    if any(node.output[len(results) :]) or not all(isinstance(x, Value) for x in results):
        raise ModelError(f"the registered function must return {len(node.output)} arrays, one for each output")
    return [x for name, x in zip(node.output, results) if name]


def _decode(attribute: AttributeProto, storage: Storage) -> Any:
    def decode(x: Any) -> Any:
        if isinstance(x, list):
            return tuple(map(decode, x))
        if isinstance(x, TensorProto | SparseTensorProto):
            return read_tensor(x, storage)
        if not isinstance(x, int | float | bytes):
            raise UnsupportedError(f"a registered operator cannot take the attribute {attribute.name!r} of this type")
        return x.decode(errors="replace") if isinstance(x, bytes) else x

    if attribute.ref_attr_name:
        raise ModelError(f"the attribute {attribute.name!r} refers to a function's, outside any function")
    return decode(attribute_value(attribute))
