"""The pipeline, from a source model to a Model."""

from graphkiln.compiler.pipeline import compile

__all__ = ["compile"]
