"""The pipeline, from a source model to a Model."""

from graphkiln.compiler.entry import compile

__all__ = ["compile"]
