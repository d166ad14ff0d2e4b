"""Handing a source to the front end that reads it."""

import os
import sys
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
    if isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".mindir"):
        from graphkiln.frontends.mindir.importer import import_model

        return import_model(source, signature)
    if _is_pytorch(source):
        try:
            from graphkiln.frontends import torch
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise ModelError(f"{source}: reading it needs PyTorch. Run: pip install torch") from None
        return torch.import_program(source, signature)
    from graphkiln.frontends import onnx

    if isinstance(source, str | os.PathLike) or onnx.is_model_proto(source):
        return onnx.import_model(source, signature)
    raise ModelError(
        f"cannot compile a {type(source).__name__}. "
        "Give the path of a model, an onnx.ModelProto, a torch.export.ExportedProgram or a gk.Graph."
    )


def _is_pytorch(source: object) -> bool:
    """Checkpoints and modules count too, since that front end can say what to do with them."""
    if isinstance(source, str | os.PathLike):
        return os.path.splitext(source)[1].lower() in (".pt2", ".pt", ".pth")
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.export.ExportedProgram | torch.nn.Module)
