"""Reading a model's own description of its inputs and outputs, and replacing its weights."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import ModelError, OptionError, within
from graphkiln.base.external_data import Serialised
from graphkiln.format.interface import Argument, Interface, Size
from graphkiln.frontends.common.read_without_weights import ITSELF
from graphkiln.frontends.onnx.importer import metadata_of, open_model, optional_inputs
from graphkiln.frontends.onnx.names import initializers, text_of
from graphkiln.frontends.onnx.reader import Source, parse_model, read_model, skim_model
from graphkiln.frontends.onnx.standard import TensorProto, TypeProto, ValueInfoProto, whole_package


def read_interface(source: Source) -> Interface:
    """It refuses a model that no feed could make valid."""
    with within(os.fspath(source)) if isinstance(source, str | os.PathLike) else nullcontext():
        model, storage = skim_model(source)
        open_model(model, storage)
        graph, stored, optional = model.graph, initializers(model.graph), optional_inputs(model)
        inputs = [_argument(x) for x in graph.input if x.name not in stored]
        inputs += [_argument(x, has_default=True) for x in optional]
        places = (entry for x in graph.initializer for entry in x.external_data if entry.key == "location")
        return Interface(
            tuple(inputs),
            tuple(map(_argument, graph.output)),
            any(entry.value != ITSELF for entry in places),
            text_of(model.producer_name),
            text_of(model.domain),
            model.model_version if model.HasField("model_version") else (1 << 63) - 1,
            text_of(model.doc_string),
            text_of(graph.name),
            text_of(graph.doc_string),
            metadata_of(model),
        )


def _argument(x: ValueInfoProto, has_default: bool = False) -> Argument:
    if not isinstance(x.name, str):
        raise ModelError(f"{x.name!r} is not a valid name")
    inner = x.type
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    sizes = (
        Size(n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else None, *map(text_of, texts))
        for n in inner.tensor_type.shape.dim
        for texts in [(n.dim_param, n.denotation)]
    )
    return Argument(x.name, _spell(x.type), tuple(sizes) if inner.tensor_type.HasField("shape") else None, has_default)


def _spell(type_: TypeProto) -> str:
    def element(code: int) -> str:
        return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else "undefined"

    match type_.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element(type_.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_spell(type_.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spell(type_.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(type_.map_type.key_type)},{_spell(type_.map_type.value_type)})"
    return ""


def with_initializers(source: str | Serialised, arrays: Mapping[str, Array]) -> Serialised:
    """The model with other values for some of its initializers, each of the same type and shape as before."""
    path = source.path if isinstance(source, Serialised) else Path(source)
    model = parse_model(source.data) if isinstance(source, Serialised) else read_model(Path(source))
    stored = {x.name: x for x in model.graph.initializer}
    for name, array in arrays.items():
        new, old = whole_package().numpy_helper.from_array(array, name), stored.get(name)
        if old is None or (old.data_type, old.dims) != (new.data_type, new.dims):
            raise OptionError(f"the model has no initializer {name!r} of {array.dtype}{list(array.shape)} to replace")
        old.CopyFrom(new)
    return Serialised(model.SerializeToString(), path)
