"""The translation of each operator into ops. Importing a module registers its operators."""

from graphkiln.frontends.onnx.operators import activations, arithmetic, indexing, nn, reductions, shapes, windows

__all__ = ["activations", "arithmetic", "indexing", "nn", "reductions", "shapes", "windows"]
