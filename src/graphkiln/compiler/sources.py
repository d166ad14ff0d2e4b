"""Handing a source to the front end that reads it."""

import os
from collections.abc import Mapping

from graphkiln.base.errors import ModelError, OptionError
from graphkiln.frontends import jit
from graphkiln.frontends.signature import Signature
from graphkiln.graph import Graph


def read_source(source: object, signature: Signature) -> Graph:
    for option in ("shapes", "dims", "constants"):
        if not isinstance(value := getattr(signature, option), Mapping):
            raise OptionError(f"{option}= takes a mapping by name, not {type(value).__name__}")
    if isinstance(source, Graph):
        return source
    if isinstance(source, jit.Graph):
        return jit.import_graph(source, signature)
    from graphkiln.frontends import onnx

    if isinstance(source, str | os.PathLike) or onnx.is_model_proto(source):
        return onnx.import_model(source, signature)
    raise ModelError(
        f"cannot compile a {type(source).__name__}. Give the path of a model, an onnx.ModelProto or a gk.Graph."
    )
